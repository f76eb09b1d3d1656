"""Ranks that hold different experts."""

import pytest
import torch
import torch.distributed as dist
from helpers import build, weights
from spread import OWN_DATA, whole
from torch.distributed.tensor import Shard, distribute_tensor

import fusestep

SHAPE = (6, 5)


def groups(dense, experts):
    return [{"params": [dense]}, {"params": experts, "experts": True}]


def beside_one_process(mesh, name, how):
    """On a 2×2 mesh, whose first dimension tells the experts apart."""
    across, within = (mesh[each] for each in mesh.mesh_dim_names)
    dense, *experts = weights([SHAPE] * 3)
    own = across.get_local_rank()

    def placed(x, on):
        spread = distribute_tensor(x.detach(), on, [Shard(0)] * on.ndim, **OWN_DATA)
        return x.detach().clone() if how == "plain" else spread

    ours = [torch.nn.Parameter(placed(*each)) for each in ((dense, mesh), (experts[own], within))]
    optimizer = build(name, groups(ours[0], ours[1:]), max_grad_norm=1.0, expert_mesh=across)
    alone = build(name, groups(dense, experts), max_grad_norm=1.0)
    for step in range(6):
        for i, p in enumerate((dense, *experts), 1):
            p.grad = i * (p.detach() - 1)
        if how == "plain" and step % 3 == 0:  # no token has gone there
            experts[1].grad = None
        for p, twin, on in zip(ours, (dense, experts[own]), (mesh, within), strict=True):
            p.grad = None if twin.grad is None else placed(twin.grad, on)
        optimizer.step()
        alone.step()
        assert optimizer.grad_norm.item() == pytest.approx(alone.grad_norm.item(), rel=1e-6)
    for p, twin in zip(ours, (dense, experts[own]), strict=True):
        torch.testing.assert_close(whole(p), twin.detach(), rtol=1e-5, atol=1e-7)
    return optimizer.grad_norm.item()


@pytest.mark.parametrize("how", ["plain", "sharded"])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Prodigy"])
def test_the_norm_and_the_sums_count_each_expert_once(ranks, name, how):
    assert len(set(ranks.run(beside_one_process, "2x2", name, how))) == 1


def mistakes(mesh):
    (plain,) = weights([SHAPE])
    spread = torch.nn.Parameter(distribute_tensor(plain.detach(), mesh, [Shard(0)]))
    for params, options, message in (
        ([plain], {}, "needs a parameter group"),
        (groups(plain, [spread]), {}, "a DTensor across the ranks"),
        ([plain], {"shard_state": mesh}, "rules out expert_mesh"),
    ):
        with pytest.raises(ValueError, match=message):
            fusestep.AdamW(params, expert_mesh=mesh, **options).step()
    dist.barrier(mesh.get_group())


def test_a_mistaken_declaration_is_refused(ranks):
    ranks.run(mistakes, "2")
