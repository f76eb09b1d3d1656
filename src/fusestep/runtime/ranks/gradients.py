"""Brings gradients that are `Partial`, or split in another way, to their weights' split."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..params import Param
from .collectives import RankGroup
from .shards import is_dtensor, local, shard_of


def is_split_otherwise(param: Param, grad: Any) -> bool:
    tensor: Any = param.tensor
    if not (is_dtensor(tensor) and is_dtensor(grad)) or _torch.dtensor_spec(grad) is _torch.dtensor_spec(
        tensor
    ):
        return False
    if grad.device_mesh != tensor.device_mesh:
        raise ValueError(
            f"{param.label} is on {tensor.device_mesh}, but its gradient is on {grad.device_mesh}"
        )
    # A weight that is itself partial is refused by the planner.
    return grad.placements != tensor.placements and not any(x.is_partial() for x in tensor.placements)


def _pending_sums(tensor: Any, grad: Any) -> tuple[tuple[int, str], ...]:
    """The mesh's dimensions, with "sum" or "avg", if all-reducing along them gives the weight's split."""
    sums = []
    for axis, (wanted, found) in enumerate(zip(tensor.placements, grad.placements, strict=True)):
        if type(found).__name__ == "Partial" and found.reduce_op in ("sum", "avg") and wanted.is_replicate():
            sums.append((axis, found.reduce_op))
        elif wanted != found:
            return ()
    return tuple(sums)


def split_like_weights(params: Sequence[Param], grads: Sequence[Any]) -> list[Tensor]:
    """The gradients, with new ones for those that are split in another way.

    Sequence parallelism gives every norm layer a `Partial` gradient, so those share one all-reduce.
    """
    result = list(grads)
    alike = defaultdict(list)
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        tensor: Any = param.tensor
        if not is_split_otherwise(param, grad):
            continue
        if sums := _pending_sums(tensor, grad):
            alike[grad.device_mesh, sums, grad.dtype, local(grad).device].append(i)
        else:
            result[i] = grad.detach().redistribute(placements=tensor.placements)
    for (mesh, sums, *_), places in alike.items():
        pieces = [local(grads[i]).detach() for i in places]
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        for axis, op in sums:
            ranks = RankGroup.of(mesh, axis)
            flat = ranks.all_reduce(flat / ranks.size if op == "avg" else flat, "sum")
        for i, old, new in zip(places, pieces, flat.split([x.numel() for x in pieces]), strict=True):
            result[i] = shard_of(params[i].tensor, params[i].label).wrap(new.view(old.shape))
    return result


def check_local_shape(param: Param, grad: Tensor) -> None:
    if is_dtensor(param.tensor) and is_dtensor(grad):
        held, expected = local(grad).shape, local(param.tensor).shape
        if held != expected and (held.numel() or expected.numel()):
            raise ValueError(
                f"{param.label} has a local shape of {tuple(expected)}, but its gradient has {tuple(held)}"
            )
