"""What ranks tell each other. The engine is torch.distributed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

BUCKET_BYTES = 1 << 27  # the most that one all-gather of weights receives, unless one weight is larger


def all_reduce(values: Tensor, op: str, mesh: DeviceMesh, axis: int) -> Tensor:
    """Joins `values`, which it may overwrite, along one dimension of a mesh."""
    if mesh.size(axis) == 1:
        return values
    sent = values.to(mesh.device_type)  # offloaded weights are on the CPU under a GPU mesh
    if op == "max":
        # Whether a transport's maximum passes NaN on depends on the order of the ranks.
        sent = torch.stack([sent, sent.isnan().to(sent.dtype)])
    dist.all_reduce(sent, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, mesh.get_group(axis))
    if op == "max":
        sent = sent[0].masked_fill(sent[1] > 0, math.nan)
    return sent.to(values.device)


def check_agreement(description: Mapping[str, object], meshes: Sequence[DeviceMesh]) -> None:
    """Raises on every rank if any part of the description differs between ranks."""
    digests = [hashlib.sha256(repr(part).encode()).digest()[:7] for part in description.values()]
    codes = torch.tensor([int.from_bytes(each, "little") for each in digests], device="cpu")
    bounds = torch.stack([codes, -codes])
    for mesh in meshes:
        for axis in range(mesh.ndim):
            bounds = bounds.to(mesh.device_type)
            dist.all_reduce(bounds, dist.ReduceOp.MAX, mesh.get_group(axis))
    if differing := [name for name, gap in zip(description, bounds.sum(0).tolist(), strict=True) if gap]:
        raise RuntimeError(
            f"the ranks' optimizers differ in their {' and '.join(differing)}. "
            "Build the optimizer in the same way, over the same parameters, on every rank"
        )


def _buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for weight in weights:
        if bucket and size + weight.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.nbytes
    if bucket:
        yield bucket


def share_rows(weights: Sequence[Tensor], mesh: DeviceMesh) -> None:
    """Gives every rank the rows of each weight that the others have updated."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    for bucket in _buckets([each.data for each in weights if each.numel()]):
        chunks = [-(-len(weight) // ranks) for weight in bucket]
        # Padded to 16 bytes, so that each piece can be viewed in its own dtype.
        sizes = [
            -(-chunk * weight[0].nbytes // 16) * 16 for chunk, weight in zip(chunks, bucket, strict=True)
        ]
        received = torch.empty(ranks, sum(sizes), dtype=torch.uint8, device=mesh.device_type)
        pieces = [
            raw[:, : chunk * weight[0].nbytes].view(weight.dtype).unflatten(1, (chunk, *weight.shape[1:]))
            for raw, chunk, weight in zip(received.split(sizes, 1), chunks, bucket, strict=True)
        ]
        for piece, chunk, weight in zip(pieces, chunks, bucket, strict=True):
            mine = weight[rank * chunk : (rank + 1) * chunk]
            piece[rank, : len(mine)] = mine
        dist.all_gather(list(received), received[rank].clone(), mesh.get_group())
        for piece, chunk, weight in zip(pieces, chunks, bucket, strict=True):
            full, rest = divmod(len(weight), chunk)
            weight[: full * chunk].unflatten(0, (full, chunk)).copy_(piece[:full])
            if rest:
                weight[full * chunk :] = piece[full, :rest]
