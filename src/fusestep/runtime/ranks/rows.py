"""Under `shard_state`, gives every rank the rows of each weight that the others have updated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import collectives
from .collectives import RankGroup
from .wrappers import inside

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def buckets(weights: Sequence[Tensor], ranks: int) -> Iterator[tuple[list[Tensor], list[int]]]:
    """The weights of each all-gather, and the bytes that every rank sends of each one."""
    bucket: list[Tensor] = []
    sizes: list[int] = []
    total = 0
    for weight in weights:
        if weight.numel():
            piece_bytes = math.ceil(weight.shape[0] / ranks) * (weight.nbytes // weight.shape[0])
            size = math.ceil(piece_bytes / 16) * 16  # so that each piece can be viewed in its own dtype
            if bucket and (total + size) * ranks > collectives.BUCKET_BYTES:
                yield bucket, sizes
                bucket, sizes, total = [], [], 0
            bucket.append(weight)
            sizes.append(size)
            total += size
    if bucket:
        yield bucket, sizes


class RowGather:
    """The all-gathers of one step. The constructor allocates, so that no weight has moved if that fails."""

    def __init__(self, weights: Sequence[Tensor], mesh: DeviceMesh) -> None:
        self._ranks, self._rank = RankGroup.of(mesh), mesh.get_local_rank()
        count = self._ranks.size
        self._buckets = list(buckets([inside(each).data for each in weights], count)) if count > 1 else []
        staged = [sum(sizes) for bucket, sizes in self._buckets if not self._in_place(bucket)]
        device = self._ranks.device_for(weights[0].device)
        self._staging = torch.empty(count * max(staged, default=0), dtype=torch.uint8, device=device)

    def _in_place(self, bucket: list[Tensor]) -> bool:
        first = bucket[0]
        even = first.shape[0] % self._ranks.size == 0
        reachable = first.device == self._ranks.device_for(first.device)
        return len(bucket) == 1 and even and reachable and first.is_contiguous()

    def run(self) -> None:
        for bucket, sizes in self._buckets:
            if self._in_place(bucket):
                self._ranks.all_gather(bucket[0].view(-1).view(torch.uint8).view(self._ranks.size, -1))
            else:
                self._run_staged(bucket, sizes)

    def _run_staged(self, bucket: list[Tensor], sizes: list[int]) -> None:
        count, rank = self._ranks.size, self._rank
        received = self._staging[: count * sum(sizes)].view(count, -1)
        pieces = []
        for raw, weight in zip(received.split(sizes, 1), bucket, strict=True):
            shape = (math.ceil(weight.shape[0] / count), *weight.shape[1:])
            piece = raw.view(weight.dtype)[:, : math.prod(shape)].unflatten(1, shape)
            mine = weight[rank * shape[0] : (rank + 1) * shape[0]]
            piece[rank, : mine.shape[0]] = mine
            pieces.append(piece)
        self._ranks.all_gather(received)
        for piece, weight in zip(pieces, bucket, strict=True):
            chunk = piece.shape[1]
            full, rest = divmod(weight.shape[0], chunk)
            weight[: full * chunk].unflatten(0, (full, chunk)).copy_(piece[:full])
            if rest:
                weight[full * chunk :] = piece[full, :rest]
