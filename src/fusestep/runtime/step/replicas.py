"""Checks that the weights which a step counts once, as replicas, are the same on every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..launch.tensors import kind_fault
from ..params import Param
from ..ranks.collectives import RankGroup, rank_groups
from ..ranks.shards import is_dtensor, local, shard_of
from ..ranks.wrappers import inside

_TOLERANCE = 0.02  # of the norm. Replicas may differ by rounding, and experts differ by about their norm.


def _fingerprint(tensor: Any, weight: Any, label: str) -> list[float]:
    """This rank's share of the sum and of the sum of squares, such that a DTensor's ranks add up to them."""
    alike = getattr(tensor, "placements", None) == getattr(weight, "placements", None)
    if tensor is None or not alike or kind_fault(tensor):
        return [0.0, 0.0]
    piece = inside(local(tensor)).detach()
    piece = torch.view_as_real(piece) if piece.is_complex() else piece
    wide = torch.promote_types(piece.dtype, torch.float32)
    share = shard_of(weight, label).pieces / weight.device_mesh.size() if is_dtensor(weight) else 1
    norm = torch.linalg.vector_norm(piece, dtype=wide).item()
    return [piece.sum(dtype=wide).item() * share, norm * norm * share]


def check_replicas(params: Sequence[Param], groups: Sequence[RankGroup]) -> bool:
    """Raises on every rank if one of these weights, or its gradient, differs along one of the `groups`.

    It waits for the device. Returns false if a value was not finite, so that nothing could be told.
    """
    rows: list[Tensor] = []
    for param in params:
        weight: Any = param.tensor
        pair = [_fingerprint(x, weight, param.label) for x in (weight, weight.grad)]
        row = torch.tensor(pair, dtype=torch.float64, device="cpu")
        for ranks in rank_groups([weight.device_mesh]) if is_dtensor(weight) else ():
            row = ranks.all_reduce(row, "sum")
        rows.append(row)
    if not rows:
        return True
    sums, squares = torch.stack(rows).unbind(-1)
    bounds = torch.stack([sums, squares.sqrt(), -sums, -squares.sqrt()])
    for ranks in groups:
        bounds = ranks.all_reduce(bounds, "max")
    if not bounds.isfinite().all():
        return False
    spread = (bounds[:2] + bounds[2:]).amax(0)  # the largest less the least, for each weight and gradient
    for index, is_gradient in (spread > _TOLERANCE * bounds[1]).nonzero().tolist()[:1]:
        raise ValueError(
            f"{'the gradient of ' * is_gradient}{params[index].label} differs between ranks, where this step "
            "takes it for a replica. If each rank holds its own expert, put those weights in a group with "
            '"experts": True, and pass expert_mesh. Otherwise start all ranks from the same weights, and '
            "average the gradients"
        )
    return True
