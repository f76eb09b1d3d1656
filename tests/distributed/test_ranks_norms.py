"""Each weight's norms, clipping and skipping on shards, against one process."""

import math

import pytest
import torch
from helpers import build, set_gradients, weights
from spread import Twins, collectives, every_placement, spread_like, whole
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import fusestep

SHAPES = [(), (13,), (1, 9), (7, 5)]


def table(optimizer):
    return torch.stack([optimizer.norms.grad, optimizer.norms.weight, optimizer.norms.update])


def assert_same_norms(ours, alone):
    torch.testing.assert_close(ours, alone, rtol=1e-6, atol=0, equal_nan=True)


def twins_of(mesh, how, name="AdamW", **options):
    if how == "shard_state":
        cases = [(shape, None) for shape in SHAPES]
        return Twins(mesh, name, cases, lr=0.1, shard_state=mesh, shard_min_bytes=40, **options)
    return Twins(mesh, name, every_placement(mesh, SHAPES), lr=0.1, **options)


def with_a_bad_step(mesh, how, options):
    twins = twins_of(mesh, how, track_norms=True, **options)
    for step in range(3):
        twins.set_gradients(step)
        if step == 1 and options:  # in one rank's piece alone
            twins.wholes[-1].grad[-1, -1] = math.inf
            twins.params[-1].grad = spread_like(twins.wholes[-1].grad, twins.params[-1])
        twins.ours.step(), twins.alone.step()
        assert_same_norms(table(twins.ours), table(twins.alone))
    twins.assert_close()
    assert twins.ours.skipped_steps == (options.get("skip_nonfinite") is True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(skip_nonfinite=True),
        dict(skip_nonfinite="weight", max_grad_norm=9.0, max_grad_norm_per_weight=1.0),
    ],
)
@pytest.mark.parametrize(("mesh", "how"), [("3", "dtensor"), ("2x2", "dtensor"), ("3", "shard_state")])
def test_shards_give_what_one_process_does(ranks, mesh, how, options):
    ranks.run(with_a_bad_step, mesh, how, options)


def counted(mesh, name):
    counts = []
    for tracks in (False, True):
        twins = twins_of(mesh, "dtensor", name, track_norms=tracks).train(1)
        with collectives() as calls:
            twins.ours.step()
        counts.append(len(calls))
        reduced = [size for kind, size in calls if kind == "all-reduce"]
        assert (
            not reduced or f"{len(reduced)} all-reduce, with {sum(reduced):,} bytes" in twins.ours.explain()
        )
    return counts[1] - counts[0]


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_tracking_adds_one_all_reduce(ranks, name):
    assert ranks.run(counted, "2", name) == [1, 1]


def experts(mesh):
    across, within = (mesh[each] for each in mesh.mesh_dim_names)
    wholes, own = weights([(6, 5)] * 3), [0, 1 + across.get_local_rank()]

    def placed(tensors):
        pairs = zip(own, (mesh, within), strict=True)
        return [
            distribute_tensor(tensors[i].detach(), on, [Shard(0)] * on.ndim, src_data_rank=None)
            for i, on in pairs
        ]

    ours = list(map(torch.nn.Parameter, placed(wholes)))
    options = dict(track_norms=True, max_grad_norm=1.0, skip_nonfinite="weight")
    groups = [{"params": ours[:1]}, {"params": ours[1:], "experts": True}]
    optimizer, alone = (
        build("AdamW", groups, expert_mesh=across, **options),
        build("AdamW", wholes, **options),
    )
    for step in range(2):
        set_gradients(wholes, step)
        wholes[2].grad[0, 0] *= math.inf if step else 1
        for p, grad in zip(ours, placed([x.grad for x in wholes]), strict=True):
            p.grad = grad
        optimizer.step(), alone.step()
        assert_same_norms(table(optimizer), table(alone)[:, own])
        assert_same_norms(optimizer.grad_norm, alone.grad_norm)


def test_each_rank_has_its_own_experts_norms(ranks):
    ranks.run(experts, "2x2")


def in_backward(mesh):
    runs = []
    for sharded in (True, False):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
        net = fully_shard(net, mesh=mesh) if sharded else net
        optimizer = fusestep.AdamW(net.parameters(), lr=0.1, track_norms=True, max_grad_norm_per_weight=0.1)
        if sharded:
            optimizer.step_in_backward()
        for _ in range(2):
            net(torch.ones(5)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        runs.append((table(optimizer), list(map(whole, net.parameters()))))
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-7)


def test_in_backward_under_fsdp2(ranks):
    ranks.run(in_backward, "2")
