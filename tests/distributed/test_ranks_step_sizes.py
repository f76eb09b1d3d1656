"""Prodigy finds one d on all ranks, and the weights' average is sharded like other state."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import build, planned, raw
from spread import Twins, collectives, local, piece, spread_like, whole
from test_ranks_checkpoint import Run
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from wrapped_models import batch, model, wrap

import fusestep
from fusestep.runtime.traffic import traffic

SHAPES = [(2,), (7, 5), (134, 35), (3, 4)]


def towards_one(params, twins):
    for param, twin in zip(params, twins, strict=True):
        twin.grad = twin.detach() - 1
        param.grad = spread_like(twin.grad, param)


def finding_d(mesh, name, how):
    placements = [(Shard(0),), (Shard(1),), (Replicate(),), None] if how == "mixed" else [None] * 4
    options = dict(shard_state=mesh, shard_min_bytes=100) if how == "shard_state" else {}
    twins = Twins(mesh, name, list(zip(SHAPES[::-1], placements, strict=True)), d0=1e-3, **options)
    optimizer = inner = twins.ours
    if how == "zero":
        optimizer = ZeroRedundancyOptimizer(twins.params, type(inner), mesh.get_group(), lr=1.0, d0=1e-3)
        inner = optimizer.optim
    for step in range(8):
        towards_one(twins.params, twins.wholes)
        for i in (0, 2, 3) if step == 3 else ():  # under ZeRO, two ranks then have no gradient
            twins.params[i].grad = twins.wholes[i].grad = None
        optimizer.step()
        twins.alone.step()
    for param, twin in twins.pairs():
        torch.testing.assert_close(local(param), piece(twin, param), rtol=1e-5, atol=1e-7)
    return inner.param_groups[0]["d"], twins.alone.param_groups[0]["d"]


@pytest.mark.parametrize("how", ["mixed", "shard_state", "zero"])
@pytest.mark.parametrize("name", ["Prodigy", "DAdaptAdam", "ProdigyPlusScheduleFree"])
def test_three_ranks_find_the_d_of_one_process(ranks, name, how):
    (ours, alone), *others = ranks.run(finding_d, "3", name, how)
    assert ours == pytest.approx(alone, rel=1e-6) and ours > (
        1e-3 if "Free" in name else 5e-3
    )  # its d has a limiter
    assert all(each == ours for each, _ in others)


def summing(mesh, name="Prodigy"):
    twins = Twins(mesh, name, [(shape, (Shard(0),)) for shape in SHAPES]).train(2)
    with collectives() as calls:
        twins.ours.step()
    assert calls == traffic(*planned(twins.ours))
    return calls


def test_the_sums_cost_one_all_reduce(ranks):
    assert ranks.run(summing, "3")[0] == ranks.run(summing, "3", "DAdaptAdam")[0] == [("all-reduce", 32)]


def sampling(mesh):
    """Compact samples, split between rows and between blocks, and samples of a split that cuts blocks."""
    weights = [((70, 100), (Shard(0),)), ((50, 96), (Shard(1),)), ((50, 100), (Shard(1),))]
    twins = Twins(mesh, "ProdigyPlusScheduleFree", weights)
    for step in range(4):
        if step == 2:
            twins.ours.load_state_dict(twins.alone.state_dict())
        towards_one(twins.params, twins.wholes)
        for param in twins.params:
            twins.ours.step_parameter(param)
            param.grad = None
        twins.ours.step()
        twins.alone.step()
    keys = ("d", "d_numerator", "d_denom")
    return [[each.param_groups[0][key] for key in keys] for each in (twins.ours, twins.alone)]


def test_ranks_sample_the_elements_that_one_process_does_also_weight_by_weight(ranks):
    (ours, alone), *others = ranks.run(sampling, "3")
    assert ours == pytest.approx(alone, rel=1e-5) and all(each == ours for each, _ in others)


def averaging(mesh, how):
    (ours, options), alone = wrap(model(), mesh, how), model()
    optimizer = build("AdamW", ours.parameters(), ema_decay=0.8, **options)
    other = build("AdamW", alone.parameters(), ema_decay=0.8)
    for step in range(3):
        ours(batch(step, dist.get_rank())).backward()
        for param, twin in zip(ours.parameters(), alone.parameters(), strict=True):
            twin.grad = None if param.grad is None else whole(param.grad)
        optimizer.step()
        other.step()
        optimizer.zero_grad()
    up = dict(getattr(ours, "module", ours).named_parameters())["up.weight"]
    (average,) = (x for key, x in optimizer.state[up].items() if "ema" in key and x.ndim)
    assert local(average).numel() < 0.4 * up.numel()
    saved, expected = (fusestep.master_state_dict(*x, ema=True) for x in ((ours, optimizer), (alone, other)))
    assert {key: raw(whole(x)) for key, x in saved.items()} == {key: raw(x) for key, x in expected.items()}
    averaged = copy.deepcopy(alone)
    averaged.load_state_dict(expected)
    with torch.no_grad():
        ours(batch(9))  # FSDP2 leaves the root's weights gathered
        with optimizer.ema_weights():
            torch.testing.assert_close(ours(batch(9)), averaged(batch(9)))
        torch.testing.assert_close(ours(batch(9)), alone(batch(9)))
        assert not torch.allclose(averaged(batch(9)), alone(batch(9)))


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_the_average_is_sharded_and_handed_out(ranks, how):
    ranks.run(averaging, "3", how)


def leg(mesh, how, path, saving):
    run = Run(mesh, how, "Prodigy", torch.bfloat16, seed=int(not saving), ema_decay=0.8, d_coef=50.0)
    if saving:
        run.train(1).train(1).train(1).save(path)
    else:
        run.load(path)
    run.train(2, 3)
    averages = fusestep.master_state_dict(run.model, run.optimizer, ema=True)
    return run.optimizer.param_groups[0]["d"], [whole(x).tolist() for x in averages.values()]


def test_d_and_the_average_survive_resharding(ranks, tmp_path):
    d, averages = ranks.run(leg, "2", "fsdp", tmp_path, True)[0]
    for resumed, others in ranks.run(leg, "3", "ddp", tmp_path, False):
        assert resumed == pytest.approx(d, rel=1e-6) and d > 0.01
        for x, y in zip(others, averages, strict=True):
            torch.testing.assert_close(torch.tensor(x), torch.tensor(y))


def masking(mesh, name):
    options = dict(caution=True, cautious_weight_decay=True, weight_decay=0.5)
    Twins(mesh, name, [(shape, (Shard(0),)) for shape in SHAPES], **options).train(3).assert_close()


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_caution_counts_the_whole_weight(ranks, name):
    ranks.run(masking, "3", name)
