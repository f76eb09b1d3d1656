"""What cannot be served raises on every rank, before anything is written."""

import pytest
import torch
import torch.distributed as dist
from helpers import build, set_gradients, weights
from spread import Twins, held, spread
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def refused(optimizer, message, kind=ValueError):
    before = held(optimizer)
    with pytest.raises(kind, match=message):
        optimizer.step()
    assert held(optimizer) == before


def wrapped(mesh, placements, held=(4, 4), shape=(4, 4)):
    return DTensor.from_local(torch.ones(held), mesh, placements, shape=shape, stride=(shape[1], 1))


def over(value, grad=None, **options):
    param = torch.nn.Parameter(value)
    param.grad = value.clone() if grad is None else grad
    return build("SGD", [("layer.weight", param)], **options)


def placements(mesh):
    line = mesh["tp"]
    refused(over(wrapped(line, [Partial()])), r"'layer.weight' has the placement Partial")
    gaps = wrapped(line, [_StridedShard(0, split_factor=2)], (2, 4))
    refused(over(gaps), r"'layer.weight' has the placement _StridedShard.*not contiguous")
    refused(over(wrapped(line, [Shard(0)], (3, 4))), r"'layer.weight' has a local shape of \(3, 4\)")

    weight = wrapped(line, [Shard(0)], (2, 4))
    refused(over(weight, shard_state=line), "'layer.weight' is a DTensor.*Drop shard_state")
    refused(over(weight, wrapped(line, [Shard(0)], (1, 4))), r"local shape of \(2, 4\).*\(1, 4\)")
    refused(over(weight, wrapped(mesh["dp"], [Shard(0)], (2, 4))), "its gradient is on DeviceMesh")
    refused(over(weight, torch.ones(4, 4)), "is a DTensor, and the other is not", TypeError)
    refused(over(torch.ones(4, 4), weight), "is a DTensor, and the other is not", TypeError)
    with pytest.raises(ValueError, match="1-D DeviceMesh"):
        over(torch.ones(4), shard_state=mesh)

    optimizer = over(weight)
    optimizer.step()
    (state,) = optimizer.state.values()
    state["momentum_buffer"] = wrapped(line, [Shard(0)], (1, 4))
    refused(optimizer, r"local shape of \(1, 4\)")


def test_placements_that_cannot_be_served(ranks):
    ranks.run(placements, "2x2")


def cut_blocks(mesh):
    for shape, dim in (((64, 96), 1), ((64, 3, 32), 1), ((64, 2, 64), 2), ((64, 100), 1)):
        twins = Twins(mesh, "SGD", [(shape, (Shard(dim),))], state_format="int4")
        twins.set_gradients(0)
        refused(twins.ours, 'cuts through the 32-element blocks.*"bf16"')


def test_a_shard_that_would_cut_a_block(ranks):
    ranks.run(cut_blocks, "2")


def differing(mesh, what, sharded_state):
    odd = dist.get_rank() == 1
    shapes = [(6, 4), (4, 6) if odd and what == "shape" else (6, 4), *[(3,)] * (odd and what == "count")]
    params = weights(shapes)
    if not sharded_state:
        placement = Replicate() if odd and what == "placement" else Shard(0)
        params = [torch.nn.Parameter(spread(x, mesh, [placement])) for x in params]
    options = {"lr": {"lr": 0.5}, "seed": {"seed": 1}, "clip": {"max_grad_norm": None}}.get(what, {})
    options = (options if odd else {}) | ({"shard_state": mesh} if sharded_state else {})
    optimizer = build("Lars" if odd and what == "class" else "Lamb", params, **options)
    for param in params[odd and what == "gradients" :]:
        param.grad = torch.ones_like(param)
    expected = {"shape": "parameters", "count": "parameters", "placement": "parameters", "class": "class"}
    expected["gradients"] = "parameters that have gradients"
    refused(optimizer, f"differ in their {expected.get(what, 'options')}", RuntimeError)


@pytest.mark.parametrize("what", ["shape", "count", "placement", "gradients", "lr", "seed", "clip", "class"])
def test_ranks_that_differ_get_an_error_at_the_first_step(ranks, what):
    ranks.run(differing, "3", what, False)
    if what != "placement":
        ranks.run(differing, "3", what, True)


def differing_later(mesh):
    first, second = weights([(4,), (4,)])
    optimizer = build("SGD", [first], shard_state=mesh)
    set_gradients([first, second], 0)
    optimizer.step()
    optimizer.add_param_group({"params": [second], "lr": 0.1 * (1 + dist.get_rank())})
    refused(optimizer, "differ in their options", RuntimeError)


def test_a_group_that_is_added_later_is_compared_too(ranks):
    ranks.run(differing_later, "2")


def experts(mesh, name, how, lacking):
    """After a step in agreement, the ranks give different weights of one size gradients."""
    options = dict(shard_state=mesh, shard_min_bytes=0) if how == "rows" else {}
    twins = Twins(mesh, name, [((6, 4), None if how == "rows" else (Shard(0),))] * 2, **options).train(1)
    twins.set_gradients(1)
    for i in lacking[dist.get_rank()]:
        twins.params[i].grad = None
    refused(twins.ours, "differ in their parameters that have gradients", RuntimeError)
    twins.train(1, first=1).assert_close()


@pytest.mark.parametrize("lacking", [([0], [1]), ([], [1]), ([0, 1], [])])
@pytest.mark.parametrize(("name", "how"), [("AdamW", "rows"), ("Lamb", "dtensor"), ("Muon", "dtensor")])
def test_ranks_whose_gradients_differ_later_all_get_an_error(ranks, name, how, lacking):
    ranks.run(experts, "2", name, how, lacking)


def pieces_alone(mesh):
    """An elementwise rule sends nothing of a weight, so each piece goes by its own gradient, as in torch."""
    twins = Twins(mesh, "AdamW", [((6, 4), (Shard(0),))] * 2, max_grad_norm=1e9).train(1)
    twins.set_gradients(1)
    if dist.get_rank():
        twins.ours.zero_grad()
        twins.alone.zero_grad()
    twins.ours.step()
    twins.alone.step()
    twins.assert_same_bits()


def test_a_rank_without_gradients_still_takes_part_in_the_norm(ranks):
    ranks.run(pieces_alone, "2")


def partial_later(mesh):
    twins = Twins(mesh, "SGD", [((6, 4), (Replicate(),))] * 2).train(1)
    twins.ours.zero_grad()
    twins.params[dist.get_rank()].grad = wrapped(mesh, [Partial()], (6, 4), (6, 4))
    refused(twins.ours, "differ in their parameters that have gradients", RuntimeError)


def test_partial_gradients_of_different_weights_are_not_added_up(ranks):
    ranks.run(partial_later, "2")


def odd_meshes(mesh):
    shuffled, others = DeviceMesh("cpu", [0, 2, 1, 3]), DeviceMesh("cpu", [0, 1])
    twins = Twins(mesh, "SGD", [((8, 3), None)], shard_state=shuffled, shard_min_bytes=0)
    twins.set_gradients(0)
    if dist.get_process_group_ranks(shuffled.get_group()) == shuffled.mesh.tolist():
        twins.train(2).assert_same_bits()
    else:
        refused(twins.ours, "another order")
    if dist.get_rank() > 1:
        refused(over(torch.ones(4), shard_state=others), "a mesh that this rank is not part of")


def test_a_shuffled_mesh_and_a_mesh_of_other_ranks(ranks):
    ranks.run(odd_meshes, "4")
