"""Stepping in backward, with the wrappers that average gradients."""

import types

import pytest
import torch
import torch.distributed as dist
from helpers import build, raw
from rank_pool import LOOPBACK
from spread import local
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from wrapped_models import batch, data_rank, model, wrap

import fusestep
from fusestep.runtime.in_backward import driver
from fusestep.runtime.in_backward.requirements import wait_for_offload


def both_ways(mesh, how):
    for name, options in [("AdamW", {}), ("Lamb", {"max_grad_norm": None}), ("SGD", {})]:
        results = []
        for early in (True, False):
            net, _ = wrap(model(), mesh, how)
            initial = [local(p).detach().clone() for p in net.parameters()]
            optimizer = build(name, net.parameters(), **options)
            handle = optimizer.step_in_backward() if early else None
            for step in range(6):
                with optimizer.accumulate(step % 2 == 0):
                    net(batch(step, data_rank(mesh, how))).backward()
                if step % 2:
                    if handle:
                        assert handle.updated
                        sharded = [
                            p for p in net.parameters() if isinstance(p, DTensor) and p.grad is not None
                        ]
                        assert set(map(id, handle.updated)) == set(map(id, sharded)) != set()
                        with pytest.raises(RuntimeError, match="too late"):
                            torch.nn.utils.clip_grad_norm_(sharded, 1.0)
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=name == "Lamb")
            results.append([local(p).detach() for p in net.parameters()])
        for ours, theirs, start in zip(*results, initial, strict=True):
            if name == "SGD":  # it sums the micro-batches in another order, which may flip a last bit
                torch.testing.assert_close(ours - start, theirs - start, rtol=1e-5, atol=2**-22)
            else:
                assert raw(ours) == raw(theirs), name


@pytest.mark.parametrize(("mesh", "how"), [("3", "fsdp"), ("2x2", "hsdp"), ("2", "tp")])
def test_sharded_models_step_in_backward(ranks, mesh, how):
    ranks.run(both_ways, mesh, how)


def replicated(mesh):
    net = DistributedDataParallel(model(), process_group=mesh.get_group())
    with pytest.raises(RuntimeError, match="before DistributedDataParallel has averaged"):
        fusestep.AdamW(net.parameters()).step_in_backward()
    with pytest.raises(RuntimeError, match="replicated weights"):
        fusestep.AdamW(model().parameters()).step_in_backward()
    with pytest.raises(ValueError, match="shard_state"):
        fusestep.AdamW(net.parameters(), shard_state=mesh).step_in_backward()


def test_replicated_weights_are_refused_at_set_up(ranks):
    ranks.run(replicated, "2")


def test_ddp_that_comes_later_is_refused_before_any_update(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    net = torch.nn.Linear(3, 2)
    optimizer = fusestep.AdamW(net.parameters())
    handle = optimizer.step_in_backward()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(net)
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            wrapped(torch.ones(3)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert handle.updated == []


def gathered_again(mesh):
    for graph in ("retained", "earlier", "later", "checkpoint"):
        torch.manual_seed(0)
        generator, critic = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        optimizer = fusestep.SGD(fully_shard(critic, mesh=mesh).parameters(), lr=0.1)
        optimizer.step_in_backward()
        x = generator(torch.ones(3, 4))
        first = checkpoint(critic, x, use_reentrant=False) if graph == "checkpoint" else critic(x)
        second = critic(x) if graph == "earlier" else first
        first.sum().backward(retain_graph=True)
        assert type(nn.Parameter(critic[0].weight)) is DTensor
        with pytest.raises(RuntimeError, match="has already updated"):
            torch.autograd.grad((critic(x) if graph == "later" else second).sum(), generator.weight)


def test_a_graph_cannot_gather_a_moved_weight(ranks):
    ranks.run(gathered_again, "2")


def pipelined(mesh):
    stages, replicas = (mesh[name] for name in mesh.mesh_dim_names)
    results = []
    for early, held in [(False, False), (True, False), (True, True)]:
        torch.manual_seed(0)
        layer, (x, y) = fully_shard(nn.Linear(4, 4), mesh=replicas), torch.randn(2, 8, 4)
        optimizer = fusestep.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        if early:
            optimizer.step_in_backward()
        number = stages.get_local_rank()
        stage = PipelineStage(layer, number, 2, torch.device("cpu"), group=stages.get_group())
        schedule = Schedule1F1B(stage, 4, nn.MSELoss())
        for _ in range(2):
            with optimizer.accumulate(held):
                schedule.step(x) if number == 0 else schedule.step(target=y)
            optimizer.step()
            optimizer.zero_grad()
        results.append(raw(local(layer.weight)))
    assert results[0] == results[1] == results[2]


def test_a_pipeline_steps_on_the_scaled_sum(ranks):
    ranks.run(pipelined, "2x2")


@pytest.mark.parametrize(("mesh_device", "waits"), [("cuda", 1), ("cpu", 0)])
def test_an_offloaded_gradient_is_awaited_before_its_weight_moves(mesh_device, waits, monkeypatch):
    weight, seen = nn.Parameter(torch.zeros(1)), []
    stream = types.SimpleNamespace(synchronize=lambda: seen.append(weight.item()))

    def as_if_offloaded(grad):
        grad.device_mesh = types.SimpleNamespace(device_type=mesh_device)
        wait_for_offload(grad)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(driver, "wait_for_offload", as_if_offloaded)
    optimizer = fusestep.SGD([weight], lr=1.0)
    optimizer.step_in_backward()
    weight.sum().backward()
    assert seen == [0] * waits and weight.item() == -1
