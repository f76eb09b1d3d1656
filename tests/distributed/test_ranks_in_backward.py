"""Stepping in backward, with the wrappers that average gradients."""

import pytest
import torch
import torch.distributed as dist
from helpers import build, raw
from rank_pool import LOOPBACK
from spread import local
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from wrapped_models import batch, data_rank, model, wrap

import fusestep


def both_ways(mesh, how):
    for name, options in [("AdamW", {}), ("Lamb", {"max_grad_norm": None}), ("SGD", {})]:
        results = []
        for early in (True, False):
            net, _ = wrap(model(), mesh, how)
            initial = [local(p).detach().clone() for p in net.parameters()]
            optimizer = build(name, net.parameters(), **options)
            handle = optimizer.step_in_backward() if early else None
            for step in range(4):
                with optimizer.accumulate(step % 2 == 0):
                    net(batch(step, data_rank(mesh, how))).backward()
                if step % 2:
                    if handle:
                        assert handle.updated
                        assert all(p.grad is None for p in net.parameters() if isinstance(p, DTensor))
                        with pytest.raises(RuntimeError, match="too late"):
                            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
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
