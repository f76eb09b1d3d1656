"""Each way to save, with each way to load that can take it, compared on every rank."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import build, raw
from spread import held, whole
from test_ranks_checkpoint import NARROW, Run
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

import fusestep

FORMATS = {"default": {}, "narrow": NARROW}
FLAT = dict(flatten_optimizer_state_dict=True)
WHOLE = dict(full_state_dict=True)


def whole_on_rank_0(run, path):
    saved = run.state(StateDictOptions(**WHOLE, cpu_offload=True))
    if dist.get_rank() == 0:
        torch.save(saved, path)


def own_files(run, path):
    run.optimizer.allow_per_rank_checkpoints()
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


def by_our_call(run, path):
    run.optimizer.load_distributed_checkpoint(run.model, path, "state")


# For each way to save, the ways to load. Each also converts formats.
LOADS = {
    "folder": [Run.load, lambda run, path: run.load(path, StateDictOptions(**WHOLE)), by_our_call],
    "flattened folder": [lambda run, path: run.load(path, StateDictOptions(**FLAT)), by_our_call],
    "folder of whole tensors": [Run.load, by_our_call],
    "one file": [
        lambda run, path: run.set(torch.load(path), StateDictOptions(**WHOLE)),
        from_rank_0,
        lambda run, path: run.optimizer.load_state_dict(torch.load(path)["state"]),
    ],
    "own files": [
        lambda run, path: run.optimizer.load_state_dict(torch.load(f"{path}{dist.get_rank()}")["state"])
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
        for i, load in enumerate(LOADS[way]):
            for target in FORMATS:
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
@pytest.mark.halved
def test_every_way_goes_on_with_the_same_bits_on_every_rank(ranks, tmp_path, how, formats):
    assert ranks.run(saved_and_loaded, "4", how, formats, tmp_path) == [22] * 4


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


def frozen_layer(mesh, how, path):
    def build(seed):
        return Run(mesh, how, "AdamW", torch.bfloat16, seed, ema_decay=0.5, **NARROW)

    source = build(0).train(2, spare=True)
    source.params[2].requires_grad_(False)
    for way, save in SAVES.items():
        save(source, path / way)
        dist.barrier()
        for i, load in enumerate(LOADS[way]):
            run = build(1)
            run.params[2].requires_grad_(False)
            load(run, path / way)
            weights_from(source, run)
            assert held(run.optimizer) == held(source.optimizer), (way, i)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_every_way_keeps_the_state_of_a_layer_that_was_frozen(ranks, tmp_path, how):
    ranks.run(frozen_layer, "4", how, tmp_path)


def into_fp32(mesh, how):
    source = Run(mesh, how, "SGD", torch.bfloat16).train(2)
    run = Run(mesh, how, "SGD", seed=1).set(source.state())
    assert run.decoded()[0] == source.decoded()[0]
    run.optimizer.param_groups[0]["lr"] = 0.0
    assert [raw(whole(p)) for p in run.train(1).params] == source.decoded()[0]


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_fp32_weights_take_in_the_low_bits_of_every_rank(ranks, how):
    ranks.run(into_fp32, "3", how)


def model_only_on_rank_0(mesh):
    run = Run(mesh, "fsdp", "AdamW").train(1)
    saved = run.state(StateDictOptions(**WHOLE))
    saved = saved if dist.get_rank() == 0 else {"weights": {}, "state": {}}
    with pytest.raises(ValueError, match="set_model_state_dict and set_optimizer_state_dict"):
        run.set(saved, StateDictOptions(**WHOLE, broadcast_from_rank0=True))


def test_set_state_dict_raises_on_every_rank_where_it_would_hang(ranks):
    ranks.run(model_only_on_rank_0, "4")


def saved_unasked(mesh, how):
    optimizer = Run(mesh, how, "AdamW").train(1).optimizer
    saves = [
        lambda: torch.save(optimizer.state_dict(), io.BytesIO()),
        lambda: torch.save(tree_map_only(torch.Tensor, torch.clone, optimizer.state_dict()), io.BytesIO()),
        lambda: torch.save(copy.deepcopy(optimizer.state_dict()), io.BytesIO()),
        lambda: pickle.dumps(optimizer),
    ]
    for save in saves:
        with pytest.raises(RuntimeError, match=r"only its own shards.*allow_per_rank_checkpoints"):
            save()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # in memory, nothing is lost
    optimizer.allow_per_rank_checkpoints()
    for save in saves:
        save()


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_one_ranks_pieces_are_saved_only_if_the_user_asks(ranks, how):
    ranks.run(saved_unasked, "2", how)


def rank_0s_file(mesh, how, path):
    run = Run(mesh, how, "AdamW").train(2)
    run.optimizer.allow_per_rank_checkpoints()
    if dist.get_rank() == 0:
        torch.save(run.optimizer.state_dict(), path)
    dist.barrier(mesh.get_group())
    before = held(run.train(1, 2).optimizer)
    if how == "plain ddp":
        run.optimizer.load_state_dict(torch.load(path))
        assert held(run.optimizer) != before
        return
    reason = r"another rank's shard.*full_state_dict=True" if dist.get_rank() else "another rank has refused"
    with pytest.raises(ValueError, match=reason):
        run.optimizer.load_state_dict(torch.load(path))
    assert held(run.optimizer) == before


@pytest.mark.parametrize("how", ["fsdp", "ddp", "plain ddp"])
def test_every_rank_refuses_a_file_that_holds_one_ranks_pieces(ranks, tmp_path, how):
    ranks.run(rank_0s_file, "2", how, tmp_path / "optimizer.pt")


def whole_state(checkpoint):
    """With its matrix in place of each projector object of GaLore's and APOLLO's."""
    opened = tree_map_only(
        lambda x: hasattr(x, "ortho_matrix"), lambda x: x.ortho_matrix, checkpoint["state"]
    )
    return tree_map_only(torch.Tensor, whole, opened)


def for_the_peer(mesh, how, name):
    """Three ranks split hardly any of the weights evenly."""
    run, alone = (Run(where, how, name).train(2) for where in (mesh, None))
    saved, expected = run.optimizer.torch_state_dict(), alone.optimizer.torch_state_dict()
    ours, theirs = map(whole_state, (saved, expected))
    shapes = [[getattr(x, "shape", None) for x in tree_leaves(each)] for each in (ours, theirs)]
    assert shapes[0] == shapes[1] != []
    if how == "ddp":  # the peer's weights are whole
        assert not any(hasattr(x, "placements") for x in tree_leaves(saved))
    again = Run(mesh, how, name)
    again.optimizer.load_state_dict(saved)
    back = whole_state(again.optimizer.torch_state_dict())
    torch.testing.assert_close(back, ours, rtol=0, atol=0)


def convolution_for_the_peer(mesh, name):
    layer = fully_shard(torch.nn.Conv2d(4, 7, 3, bias=False), mesh=mesh)
    optimizer = build(name, layer.parameters())
    optimizer.minimize(layer(torch.ones(1, 4, 5, 5)).square().sum())
    saved = optimizer.torch_state_dict()
    optimizer.load_state_dict(saved)
    pair = (tree_map_only(torch.Tensor, whole, x["state"]) for x in (saved, optimizer.torch_state_dict()))
    torch.testing.assert_close(*pair, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["NorMuon", "Prodigy", "SOAP", "AdaMuon"])
def test_a_peer_that_reshapes_its_state_gets_that_of_an_uneven_convolution(ranks, name):
    ranks.run(convolution_for_the_peer, "3", name)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
@pytest.mark.parametrize("name", fusestep.names())
@pytest.mark.halved
def test_uneven_shards_are_converted_for_the_peer_and_back(ranks, how, name):
    ranks.run(for_the_peer, "3", how, name)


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
