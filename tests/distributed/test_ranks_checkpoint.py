"""Distributed Checkpoint: save on some ranks, load on others."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import build, raw
from spread import held, spread_like, whole
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._pytree import keystr, tree_leaves_with_path
from wrapped_models import model, wrap

import fusestep

NARROW = dict(weight_format="master24", state_format="int8")


class Run:
    """A model and its optimizer. With no mesh, it is one process that has no process group."""

    def __init__(self, mesh, how, name, dtype=torch.float32, seed=0, **options):
        self.model, sharding = wrap(model(dtype, seed), mesh, how) if mesh else (model(dtype, seed), {})
        self.params = list(self.model.parameters())
        self.optimizer = build(name, self.params, **options, **sharding)
        # Checkpoints of a 2×2 mesh go through the default group, which holds the same ranks.
        group = mesh.get_group() if mesh and mesh.ndim == 1 else None
        self._group = group

    def train(self, steps, first=0, spare=False):
        for step in range(first, first + steps):
            generator = torch.Generator().manual_seed(step)
            for param in self.params if spare else self.params[:-2]:
                param.grad = spread_like(torch.randn(param.shape, generator=generator).to(param.dtype), param)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, options=None):
        weights, state = get_state_dict(self.model, self.optimizer, options=options)
        return {"weights": weights, "state": state}

    def set(self, saved, options=None):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=saved["weights"],
            optim_state_dict=saved["state"],
            options=options,
        )
        return self

    def save(self, path, options=None):
        dcp.save(self.state(options), checkpoint_id=path, process_group=self._group)
        return self

    def load(self, path, options=None):
        saved = self.state(options)
        dcp.load(saved, checkpoint_id=path, process_group=self._group)
        return self.set(saved, options)

    def decoded(self):
        """The whole masters and decoded state, as bytes. State that is all zeros is as good as none."""
        masters = [raw(whole(self.optimizer.master_weight(p))) for p in self.params]
        saved = self.optimizer.torch_state_dict()["state"]
        state = {keystr(at): raw(whole(x)) for at, x in tree_leaves_with_path(saved) if torch.is_tensor(x)}
        return masters, {key: x for key, x in state.items() if any(x)}


def first_leg(mesh, how, name, dtype, options, path):
    return Run(mesh, how, name, dtype, **options).train(2).save(path).decoded()


def second_leg(mesh, how, name, dtype, options, source, target):
    return Run(mesh, how, name, dtype, seed=1, **options).load(source).save(target).decoded()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("first", "second", "name", "dtype", "options"),
    [
        (("2", "fsdp"), ("3", "fsdp"), "AdamW", torch.bfloat16, NARROW),
        (("2", "ddp"), ("3", "ddp"), "AdamW", torch.bfloat16, NARROW),
        (("2x2", "fsdp+tp"), ("3", "ddp"), "SGD", torch.float32, dict(state_format="int4")),
        (("2", "tp"), ("2x2", "hsdp"), "CAME", torch.float32, {}),
        (("3", "ddp"), ("2x2", "fsdp+tp"), "Adafactor", torch.float32, {}),
        (("3", "fsdp"), ("2x2", "fsdp+tp"), "SOAP", torch.bfloat16, NARROW),
        (("2", "tp"), ("3", "ddp"), "SOAP", torch.float32, {}),
        (("2", "fsdp"), ("3", "ddp"), "NorMuon", torch.float32, {}),
    ],
)
@pytest.mark.halved
def test_resharding_keeps_every_decoded_bit(ranks, tmp_path, first, second, name, dtype, options):
    saved = ranks.run(first_leg, *first, name, dtype, options, tmp_path / "a")
    moved = ranks.run(second_leg, *second, name, dtype, options, tmp_path / "a", tmp_path / "b")
    alone = Run(None, None, name, dtype, seed=2, **options).load(tmp_path / "b")
    assert len(saved[0][1]) >= 8
    assert all(each == alone.decoded() for each in (*saved, *moved))
    if name in ("AdamW", "SGD"):  # with no reductions, the whole run has the bits of one process
        straight = Run(None, None, name, dtype, **options).train(3)
        assert alone.train(1, first=2).decoded() == straight.decoded()


def resumed(mesh, name):
    """The spare layer gets its first gradient only after the checkpoint."""
    straight = Run(mesh, "fsdp", name).train(2)
    again = Run(mesh, "fsdp", name, seed=1)
    again.state()  # the priming step, as before a load
    again.set(straight.state())
    assert held(again.train(2, 2, spare=True).optimizer) == held(straight.train(2, 2, spare=True).optimizer)

    primed = Run(mesh, "fsdp", name)
    before = held(primed.optimizer)[0]
    primed.state()
    assert held(primed.optimizer)[0] == before
    assert held(primed.train(2).train(2, 2, spare=True).optimizer) == held(straight.optimizer)


@pytest.mark.parametrize("name", fusestep.names())
def test_neither_priming_nor_resuming_changes_a_bit(ranks, name):
    ranks.run(resumed, "2", name)


def resumed_from_disk(mesh, how, flat, path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    straight = Run(mesh, how, "AdamW", torch.bfloat16, **NARROW).train(2).save(path, options)
    again = Run(mesh, how, "AdamW", torch.bfloat16, seed=1, lr=0.5, **NARROW).load(path, options)
    assert held(again.train(2, 2, spare=True).optimizer) == held(straight.train(2, 2, spare=True).optimizer)
    chunks = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    return [tuple(x.sizes) for x in chunks["state.state.down.weight.exp_avg_int8"].chunks]


@pytest.mark.parametrize(("how", "flat"), [("fsdp", False), ("ddp", False), ("fsdp", True)])
def test_resuming_on_the_same_ranks_is_bit_exact_and_the_split_is_recorded(ranks, tmp_path, how, flat):
    assert sorted(ranks.run(resumed_from_disk, "2", how, flat, tmp_path)[0]) == [(17, 128), (18, 128)]


def through_whole_tensors(mesh, how):
    options = StateDictOptions(full_state_dict=True)
    straight = Run(mesh, how, "AdamW", torch.bfloat16, **NARROW).train(2)
    saved = straight.state(options)
    assert all(type(x) is torch.Tensor for each in saved["state"]["state"].values() for x in each.values())
    again = Run(mesh, how, "AdamW", torch.bfloat16, seed=1, **NARROW).set(saved, options)
    assert again.decoded() == straight.decoded()

    # A single process's ordinary checkpoint, read on every rank.
    alone = Run(None, None, "AdamW", torch.bfloat16, **NARROW).train(3)
    straight.train(1, 2).optimizer.state.clear()
    straight.optimizer.load_state_dict(alone.optimizer.state_dict())
    assert straight.train(1, 3).decoded() == alone.train(1, 3).decoded()


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_checkpoints_of_whole_tensors(ranks, how):
    ranks.run(through_whole_tensors, "4", how)


def converted(mesh):
    runs = []
    for where in (mesh, None):
        source = Run(where, "fsdp", "SGD").train(2)
        runs.append(Run(where, "fsdp", "SGD", state_format="int4").set(source.state()).decoded())
        assert runs[-1][1] != source.decoded()[1]
    assert runs[0] == runs[1]


def test_loading_converts_shards_to_another_format(ranks):
    ranks.run(converted, "3")
