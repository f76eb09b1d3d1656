"""Brings gradients that are `Partial`, or split in another way, to their weights' split."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..members import Member
from .collectives import RankGroup
from .shards import is_dtensor, local, shard_of


def is_split_otherwise(member: Member, grad: Any) -> bool:
    param: Any = member.param
    if not (is_dtensor(param) and is_dtensor(grad)) or _torch.dtensor_spec(grad) is _torch.dtensor_spec(
        param
    ):
        return False
    if grad.device_mesh != param.device_mesh:
        raise ValueError(
            f"{member.label} is on {param.device_mesh}, but its gradient is on {grad.device_mesh}"
        )
    # A weight that is itself partial is refused by the planner.
    return grad.placements != param.placements and not any(x.is_partial() for x in param.placements)


def _pending_sums(param: Any, grad: Any) -> tuple[tuple[int, str], ...]:
    """The mesh's dimensions, with "sum" or "avg", if all-reducing along them gives the weight's split."""
    sums = []
    for axis, (wanted, found) in enumerate(zip(param.placements, grad.placements, strict=True)):
        if type(found).__name__ == "Partial" and found.reduce_op in ("sum", "avg") and wanted.is_replicate():
            sums.append((axis, found.reduce_op))
        elif wanted != found:
            return ()
    return tuple(sums)


def split_like_weights(members: Sequence[Member], grads: Sequence[Any]) -> list[Tensor]:
    """The gradients, with new ones for those that are split in another way.

    Sequence parallelism gives every norm a `Partial` gradient, so those share an all-reduce.
    """
    result = list(grads)
    alike = defaultdict(list)
    for i, (member, grad) in enumerate(zip(members, grads, strict=True)):
        param: Any = member.param
        if not is_split_otherwise(member, grad):
            continue
        if sums := _pending_sums(param, grad):
            alike[grad.device_mesh, sums, grad.dtype, local(grad).device].append(i)
        else:
            result[i] = grad.detach().redistribute(placements=param.placements)
    for (mesh, sums, *_), places in alike.items():
        pieces = [local(grads[i]).detach() for i in places]
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        for axis, op in sums:
            ranks = RankGroup.of(mesh, axis)
            flat = ranks.all_reduce(flat / ranks.size if op == "avg" else flat, "sum")
        for i, old, new in zip(places, pieces, flat.split([x.numel() for x in pieces]), strict=True):
            result[i] = shard_of(members[i].param, members[i].label).wrap(new.view(old.shape))
    return result


def check_local_shape(member: Member, grad: Tensor) -> None:
    if is_dtensor(member.param) and is_dtensor(grad):
        held, expected = local(grad).shape, local(member.param).shape
        if held != expected and (held.numel() or expected.numel()):
            raise ValueError(
                f"{member.label} has a local shape of {tuple(expected)}, but its gradient has {tuple(held)}"
            )
