"""Reaches a tile's share of a job's tensor: in place, or by copies to and from the workspace."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...rule.ir import Buffer
from ..job import Job
from .emitter import axes_of
from .tiles import Tile


def _pieces(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """A few views that hold a stretch of the elements, in their logical order."""
    if stop - start == tensor.numel():
        yield tensor
        return
    inner = tensor.numel() // len(tensor)
    while start < stop:
        index, offset = divmod(start, inner)
        whole = 0 if offset else (stop - start) // inner
        end = start + whole * inner if whole else min(stop, (index + 1) * inner)
        if whole:
            yield tensor[index : index + whole]
        else:
            yield from _pieces(tensor[index], offset, end - index * inner)
        start = end


class TileView:
    """One buffer on one tile. It keeps views of the workspace, and none of a job's tensors."""

    def __init__(self, buffer: Buffer, tile: Tile, jobs: Sequence[Job], memory: Tensor) -> None:
        self._tile, self._jobs, self._memory = tile, jobs, memory
        self._device = memory.device  # offloaded state is on another, and is copied
        self._axes = axes_of(buffer)
        self._dims = tile.dims(self._axes)
        self._strides = [math.prod(self._dims[dim + 1 :]) for dim in range(len(self._dims))]
        self._start, extents = tile.slice_of(self._axes, jobs[0].extents)
        self._size = math.prod(extents)
        self._unpadded = len(jobs) == 1 and self._size == math.prod(self._dims)
        self._job_views: dict[int, Tensor] = {}

    def in_place(self, tensor: Tensor) -> Tensor | None:
        """The tile as a view of its first job's tensor, where that is possible."""
        if not (self._unpadded and tensor.is_contiguous() and tensor.device == self._device):
            return None
        return tensor.as_strided(self._dims, self._strides, int(tensor.storage_offset()) + self._start)

    def copies(self, present: Sequence[int], tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the workspace, and the parts of the tensors that they stand for."""
        if len(self._jobs) == 1 and self._size < tensors[0].numel():
            return self._partial_copies(tensors[0])
        for i, tensor in zip(present, tensors, strict=True):
            if i not in self._job_views:
                self._job_views[i] = self._job_view(i, tensor.dtype).view(tensor.shape)
        return [self._job_views[i] for i in present], tensors

    def _job_view(self, i: int, dtype: torch.dtype) -> Tensor:
        """The entries of one job, without its padding."""
        batches, rows, columns = self._tile.slice_of(self._axes, self._jobs[i].extents)[1]
        boxes = self._memory.view(dtype).view(*self._dims[:3], -1)
        return boxes[i, :batches, :rows, :columns]

    def _partial_copies(self, tensor: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        lines = self._job_view(0, tensor.dtype).flatten(0, 1)
        rest = lines[0] if len(lines) == 1 else lines  # of several rows, each piece is whole rows
        pieces = list(_pieces(tensor, self._start, self._start + self._size))
        parts = rest.split([piece.numel() // rest[0].numel() for piece in pieces])
        return [part.view(piece.shape) for part, piece in zip(parts, pieces, strict=True)], pieces
