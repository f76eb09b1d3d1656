"""What ranks tell each other. The engine is torch.distributed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

BUCKET_BYTES = 1 << 27  # the most of weights or matrices that one collective gathers, unless one is larger


@dataclass(frozen=True)
class Line:
    """This rank and those in line with it along one dimension of a mesh. Meshes may share a line."""

    group: dist.ProcessGroup
    size: int
    device_type: str

    @classmethod
    def of(cls, mesh: DeviceMesh, axis: int = 0) -> Line:
        return cls(mesh.get_group(axis), mesh.size(axis), mesh.device_type)

    def device_for(self, device: torch.device) -> torch.device:
        """Where to put what is sent from `device`: offloaded weights are on the CPU under a GPU mesh."""
        return device if device.type == self.device_type else torch.device(self.device_type)

    def all_reduce(self, values: Tensor, op: str) -> Tensor:
        """The sum or maximum of every rank's `values`, which it may overwrite."""
        sent = values.to(self.device_for(values.device))
        if op == "sum":
            dist.all_reduce(sent, dist.ReduceOp.SUM, self.group)
            return sent.to(values.device)
        # Whether a transport's maximum passes NaN on depends on the order of the ranks.
        sent = torch.stack([sent, sent.isnan().to(sent.dtype)])
        dist.all_reduce(sent, dist.ReduceOp.MAX, self.group)
        return sent[0].masked_fill(sent[1] > 0, math.nan).to(values.device)

    def all_gather(self, rows: Tensor) -> None:
        """Fills in the other ranks' rows of a contiguous tensor that has one for each rank."""
        # torch 2.13 renamed it, and warns of the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(rows.view(-1), rows[dist.get_rank(self.group)], self.group)


def lines_of(meshes: Iterable[DeviceMesh | None]) -> list[Line]:
    """Each line with more than one rank, once."""
    distinct = [mesh for mesh in dict.fromkeys(meshes) if mesh is not None]
    lines = (Line.of(mesh, axis) for mesh in distinct for axis in range(mesh.ndim) if mesh.size(axis) > 1)
    return list(dict.fromkeys(lines))


def check_agreement(description: Mapping[str, object], meshes: Sequence[DeviceMesh]) -> None:
    """Raises on every rank if any part of the description differs between ranks."""
    digests = [hashlib.sha256(repr(part).encode()).digest()[:7] for part in description.values()]
    codes = [int.from_bytes(each, "little") for each in digests]
    # Pieces go by the place in the mesh and collectives by the rank in the group.
    shuffled = any(
        mesh.get_local_rank(axis) != place
        for mesh in meshes
        for axis, place in enumerate(mesh.get_coordinate() or ())
    )
    bounds = torch.tensor([int(shuffled), *codes, *(-code for code in codes)], device="cpu")
    for line in lines_of(meshes):
        bounds = bounds.to(line.device_for(bounds.device))
        dist.all_reduce(bounds, dist.ReduceOp.MAX, line.group)
    shuffled, *codes = bounds.tolist()
    if shuffled:
        raise ValueError("a mesh lists its ranks in another order than its process groups do. Sort them")
    gaps = map(int.__add__, codes, codes[len(description) :])
    if differing := [name for name, gap in zip(description, gaps, strict=True) if gap]:
        raise RuntimeError(
            f"the ranks' optimizers differ in their {' and '.join(differing)}. "
            "Build the optimizer in the same way, over the same parameters, on every rank"
        )


def buckets(weights: Sequence[Tensor], ranks: int) -> Iterator[tuple[list[Tensor], list[int]]]:
    """The weights of each all-gather, and the bytes that every rank sends of each one."""
    bucket: list[Tensor] = []
    sizes: list[int] = []
    total = 0
    for weight in weights:
        if weight.numel():
            rows = weight.shape[0]
            # Padded to 16 bytes, so that each piece can be viewed in its own dtype.
            size = -(-(-(-rows // ranks) * weight.nbytes // rows) // 16) * 16
            if bucket and (total + size) * ranks > BUCKET_BYTES:
                yield bucket, sizes
                bucket, sizes, total = [], [], 0
            bucket.append(weight)
            sizes.append(size)
            total += size
    if bucket:
        yield bucket, sizes


def share_rows(weights: Sequence[Tensor], mesh: DeviceMesh) -> None:
    """Gives every rank the rows of each weight that the others have updated."""
    line, rank = Line.of(mesh), mesh.get_local_rank()
    for bucket, sizes in buckets([each.data for each in weights], line.size) if line.size > 1 else ():
        first = bucket[0]
        device = line.device_for(first.device)
        even = first.shape[0] % line.size == 0
        if len(bucket) == 1 and even and first.is_contiguous() and first.device == device:
            line.all_gather(first.view(-1).view(torch.uint8).view(line.size, -1))  # with no copy
            continue
        received = torch.empty(line.size, sum(sizes), dtype=torch.uint8, device=device)
        pieces = []
        for raw, weight in zip(received.split(sizes, 1), bucket, strict=True):
            shape = (-(-weight.shape[0] // line.size), *weight.shape[1:])
            piece = raw.view(weight.dtype)[:, : math.prod(shape)].unflatten(1, shape)
            mine = weight[rank * shape[0] : (rank + 1) * shape[0]]
            piece[rank, : mine.shape[0]] = mine
            pieces.append(piece)
        line.all_gather(received)
        for piece, weight in zip(pieces, bucket, strict=True):
            chunk = piece.shape[1]
            full, rest = divmod(weight.shape[0], chunk)
            weight[: full * chunk].unflatten(0, (full, chunk)).copy_(piece[:full])
            if rest:
                weight[full * chunk :] = piece[full, :rest]
