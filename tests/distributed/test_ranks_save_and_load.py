"""Each way to save, with each way to load that can take it, compared on every rank."""

import pytest
import torch
import torch.distributed as dist
from spread import held, whole
from test_ranks_checkpoint import NARROW, Run
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

FORMATS = {"default": {}, "narrow": NARROW}
FLAT = dict(flatten_optimizer_state_dict=True)
WHOLE = dict(full_state_dict=True)


def whole_on_rank_0(run, path):
    saved = run.state(StateDictOptions(**WHOLE, cpu_offload=True))
    if dist.get_rank() == 0:
        torch.save(saved, path)


def own_files(run, path):
    saved = {"weights": run.model.state_dict(), "state": run.optimizer.state_dict()}
    torch.save(saved, f"{path}{dist.get_rank()}")


def weights_from(source, run):
    for p, q in zip(run.params, source.params, strict=True):
        p.data.copy_(q.data)


def from_rank_0(run, path):
    """Not by `set_state_dict`: it skips the model on the ranks that give it no weights, and so hangs."""
    saved = torch.load(path)["state"] if dist.get_rank() == 0 else {}
    options = StateDictOptions(**WHOLE, broadcast_from_rank0=True)
    set_optimizer_state_dict(run.model, run.optimizer, saved, options=options)


def flattened_whole(source, run):
    """torch fails to load any optimizer with both options."""
    saved = source.state(both := StateDictOptions(**WHOLE, **FLAT))["state"]
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict alone"):
        set_optimizer_state_dict(run.model, run.optimizer, saved, options=both)
    set_optimizer_state_dict(run.model, run.optimizer, saved, options=StateDictOptions(**FLAT))
    weights_from(source, run)


SAVES = {
    "folder": lambda run, path: run.save(path),
    "flattened folder": lambda run, path: run.save(path, StateDictOptions(**FLAT)),
    "folder of whole tensors": lambda run, path: run.save(path, StateDictOptions(**WHOLE)),
    "one file": whole_on_rank_0,
    "own files": own_files,
}
BY_OUR_CALL = (True, lambda run, path: run.optimizer.load_distributed_checkpoint(run.model, path, "state"))
# For each way to save, the ways to load: whether one converts formats, and what it does.
LOADS = {
    "folder": [
        (False, lambda run, path: run.load(path)),
        (False, lambda run, path: run.load(path, StateDictOptions(**WHOLE))),
        BY_OUR_CALL,
    ],
    "flattened folder": [(False, lambda run, path: run.load(path, StateDictOptions(**FLAT))), BY_OUR_CALL],
    "folder of whole tensors": [(False, lambda run, path: run.load(path)), BY_OUR_CALL],
    "one file": [
        (True, lambda run, path: run.set(torch.load(path), StateDictOptions(**WHOLE))),
        (True, from_rank_0),
        (True, lambda run, path: run.optimizer.load_state_dict(torch.load(path)["state"])),
    ],
    "own files": [
        (
            True,
            lambda run, path: run.optimizer.load_state_dict(torch.load(f"{path}{dist.get_rank()}")["state"]),
        )
    ],
}


def saved_and_loaded(mesh, how, formats, path):
    def build(formats, seed=0):
        return Run(mesh, how, "AdamW", torch.bfloat16, seed, lr=0.01 + seed, **FORMATS[formats])

    source = build(formats).train(2, spare=True)
    expected = {}
    for each in FORMATS:
        run = build(each)
        weights_from(source, run)
        run.optimizer.load_state_dict(source.optimizer.state_dict())
        expected[each] = held(run.train(1, 2, spare=True).optimizer)
    count = 0
    for way, save in SAVES.items():
        save(source, path / way)
        dist.barrier()
        for i, (converts, load) in enumerate(LOADS[way]):
            for target in FORMATS if converts else [formats]:
                run = build(target, seed=1)
                load(run, path / way)
                weights_from(source, run)
                assert held(run.train(1, 2, spare=True).optimizer) == expected[target], (way, i, target)
                count += 1
    run = build(formats, seed=1)
    flattened_whole(source, run)
    assert held(run.train(1, 2, spare=True).optimizer) == expected[formats]
    assert held(source.train(1, 2, spare=True).optimizer) == expected[formats]
    return count


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("how", ["fsdp", "ddp", "plain ddp"])
def test_every_way_goes_on_with_the_same_bits_on_every_rank(ranks, tmp_path, how, formats):
    assert ranks.run(saved_and_loaded, "4", how, formats, tmp_path) == [18] * 4


def whole_of_version_1(mesh):
    """Its low bits are int16, which torch's broadcast cannot carry, so every rank is given it."""
    source, run = (Run(mesh, "fsdp", "AdamW", torch.bfloat16, seed) for seed in (0, 1))
    saved = source.train(2, spare=True).state(StateDictOptions(**WHOLE))
    for state in saved["state"]["state"].values():
        state["weight_master32"] = state["weight_master32"].to(torch.int16)
    saved["state"]["param_groups"][0]["fusestep_version"] = 1
    return held(run.set(saved, StateDictOptions(**WHOLE)).optimizer) == held(source.optimizer)


def test_a_whole_state_dict_of_version_1_loads_without_a_broadcast(ranks):
    assert ranks.run(whole_of_version_1, "4") == [True] * 4


def rank_0s_file(mesh, how, path):
    run = Run(mesh, how, "AdamW").train(2)
    if dist.get_rank() == 0:
        torch.save(run.optimizer.state_dict(), path)
    dist.barrier(mesh.get_group())
    before = held(run.optimizer)
    if dist.get_rank() and how != "plain ddp":
        with pytest.raises(ValueError, match=r"another rank's piece.*full_state_dict=True"):
            run.optimizer.load_state_dict(torch.load(path))
    else:
        run.optimizer.load_state_dict(torch.load(path))
    assert held(run.optimizer) == before


@pytest.mark.parametrize("how", ["fsdp", "ddp", "plain ddp"])
def test_no_rank_takes_another_ranks_piece_for_its_own(ranks, tmp_path, how):
    ranks.run(rank_0s_file, "2", how, tmp_path / "optimizer.pt")


def edited(mesh, how):
    runs = [Run(where, how, "AdamW", state_format="int8").train(2) for where in (mesh, None)]
    for run in runs:
        state = run.optimizer.state[run.params[2]]
        assert whole(state["exp_avg_sq"]).shape == run.params[2].shape
        state["exp_avg"].mul_(-2)
    assert runs[0].train(1, 2).decoded() == runs[1].train(1, 2).decoded()


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_sharded_codes_are_read_and_edited_as_whole_ones(ranks, how):
    ranks.run(edited, "3", how)
