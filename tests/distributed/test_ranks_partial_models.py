"""Wrappers that give each rank only some weights, and copies of the weights that others keep."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from helpers import USUAL, movement_error, raw, set_gradients, train, weights
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import fusestep

SHAPES = [(8, 8), (9, 3)]


def zero_and_whole(mesh, name, **options):
    ours, whole = weights(SHAPES), weights(SHAPES)
    cls, options = getattr(fusestep, name), USUAL[name] | options
    return ours, ZeroRedundancyOptimizer(ours, cls, mesh.get_group(), **options), whole, cls(whole, **options)


def spans_the_ranks(mesh):
    for name, options in [
        ("Lamb", {}),
        ("BertAdam", {}),
        ("SGD", dict(max_grad_norm=1.0)),
        ("AdamW", dict(skip_nonfinite=True)),
        ("Prodigy", dict(max_grad_norm=1.0)),
    ]:
        ours, zero, whole, alone = zero_and_whole(mesh, name, **options)
        zero.optim.step()  # the wrapper is known from the start, and not from who calls
        for step in range(6):
            for params, optimizer in ((ours, zero), (whole, alone)):
                set_gradients(params, step, 0.01)
                params[0].grad *= (
                    math.inf if "skip_nonfinite" in options and step == 2 else 1000 ** (step % 2)
                )
                optimizer.step()
            assert zero.optim.step_skipped == alone.step_skipped
        assert movement_error(ours, whole, weights(SHAPES)) < 1e-5, name


@pytest.mark.parametrize("mesh", ["2", "3"])  # the third rank has no weight
def test_zero_redundancy_clips_skips_and_sums_over_all_ranks(ranks, mesh):
    ranks.run(spans_the_ranks, mesh)


def shows_the_whole_average(mesh):
    ours, zero, whole, alone = zero_and_whole(mesh, "AdamW", ema_decay=0.5)
    train(zero, ours, 3)
    train(alone, whole, 3)
    with zero.optim.ema_weights(), alone.ema_weights():
        assert list(map(raw, ours)) == list(map(raw, whole))
    assert list(map(raw, ours)) == list(map(raw, whole))
    with pytest.raises(ValueError, match="only a part of the model"):
        fusestep.master_state_dict(nn.ParameterList(ours), zero.optim, ema=True)


def test_zero_redundancy_shows_every_ranks_averages(ranks):
    ranks.run(shows_the_whole_average, "2")


def first_fsdp(mesh, use_orig_params):
    def build(name, **options):
        torch.manual_seed(0)
        model = FullyShardedDataParallel(
            nn.Linear(8, 8), mesh.get_group(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        optimizer = fusestep.create(name, model.parameters(), lr=0.1, **options)
        model(torch.ones(8)).sum().backward()
        return list(model.parameters()), optimizer

    for name, options in [
        ("Lamb", dict(max_grad_norm=None)),
        ("Adafactor", {}),
        ("SGD", dict(max_grad_norm=1)),
    ]:
        with pytest.raises(ValueError, match="FSDP1 gives this optimizer only flat pieces"):
            build(name, **options)[1].step()
    params, optimizer = build("AdamW", skip_nonfinite=True)
    if mesh.get_rank() == 0:
        params[0].grad.fill_(math.inf)
    optimizer.step()
    assert optimizer.step_skipped


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_first_fsdp_skips_together_and_refuses_norms(ranks, use_orig_params):
    ranks.run(first_fsdp, "4", use_orig_params)


def first_fsdp_saves(mesh, use_orig_params):
    group = mesh.get_group()
    model = FullyShardedDataParallel(
        nn.Linear(512, 512), group, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    optimizer = fusestep.AdamW(model.parameters(), state_format="int8")
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    for p, state in optimizer.state.items():  # `optim_state_dict` gathers and unflattens them as it does `p`
        assert {x.shape for x in state.values()} == {(), p.shape}


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_first_fsdp_gets_state_that_it_can_save(ranks, use_orig_params):
    ranks.run(first_fsdp_saves, "2", use_orig_params)


def undeclared_experts(mesh, differing):
    def build(name, **options):
        torch.manual_seed(0)
        shared, expert = fully_shard(nn.Linear(4, 4), mesh=mesh).weight, nn.Parameter(torch.randn(64))
        shared.grad, expert.grad = torch.ones_like(shared), torch.randn(64)
        values = expert.data if differing == "weight" else expert.grad
        values.copy_(torch.randn(64, generator=torch.Generator().manual_seed(dist.get_rank() + 1)))
        return expert, fusestep.create(name, [shared, expert], **options)

    for name, options in [("SGD", dict(max_grad_norm=1.0)), ("Prodigy", {})]:
        expert, optimizer = build(name, **options)
        before = raw(expert)
        with pytest.raises(ValueError, match=r"parameter 1 of group 0 differs between ranks.*expert_mesh"):
            optimizer.step()
        assert raw(expert) == before
    expert, optimizer = build("AdamW")
    optimizer.step()  # nothing spans the weights, so each rank's own update is right
    with pytest.raises(ValueError, match="expert_mesh"):
        optimizer.clip_grad_norm_(1.0)


@pytest.mark.parametrize("differing", ["weight", "gradient"])
def test_experts_that_look_like_replicas_are_refused(ranks, differing):
    ranks.run(undeclared_experts, "2", differing)


def gathered_copies(mesh):
    torch.manual_seed(0)
    model, other = (fully_shard(nn.Linear(8, 8), mesh=mesh, reshard_after_forward=False) for _ in range(2))
    optimizer, x = fusestep.SGD(model.parameters(), lr=1.0, ema_decay=0.5), torch.ones(2, 8)
    optimizer.minimize(model(x).sum())
    other.unshard()
    gc.freeze()
    try:
        with torch.no_grad():
            own = model(x)
            with optimizer.ema_weights():
                averaged = model(x)
            assert torch.equal(model(x), own) and not torch.equal(averaged, own)
    finally:
        gc.unfreeze()
    assert (x @ other.weight).shape == (2, 8)  # it is still gathered


def test_fsdp2_gathers_the_average_and_leaves_other_models_alone(ranks):
    ranks.run(gathered_copies, "2")
