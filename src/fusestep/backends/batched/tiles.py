"""Packs small jobs side by side and cuts large ones, so that one torch call gets a tile of bounded size."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...rule.ir import AXES, BLOCK_SIZE, Level
from ..job import shape_at
from .emitter import BYTE_AXIS, DIMS

Extents = tuple[int, ...]  # batches, rows, columns
# On a CPU, two threads' temporaries should fit their L2 caches. Elsewhere a call should outlast its launch.
CPU_TILE, DEVICE_TILE = 2**17, 2**22


def tile_size(device: torch.device) -> int:
    """The most elements in a tile."""
    pairs = max(1, torch.get_num_threads() // 2)
    return min(CPU_TILE * pairs, DEVICE_TILE) if device.type == "cpu" else DEVICE_TILE


class Bucket(NamedTuple):
    """Jobs that are padded to the same extents. If there are several, they fit in one tile."""

    jobs: range
    extents: tuple[int, int, int]


class Tile(NamedTuple):
    """The same box of each job of a bucket: whole matrices, whole rows, or a part of one row."""

    jobs: int
    origin: Extents
    extents: Extents
    blocks: bool

    def dims(self, axes: int) -> tuple[int, ...]:
        """The five dimensions of a value that varies over `axes`."""
        batches, rows, columns = self.extents
        lanes = min(columns, BLOCK_SIZE) if self.blocks else columns
        sizes = self.jobs, batches, rows, columns // lanes, lanes
        dims = [size if axis & axes else 1 for axis, size in zip(DIMS, sizes, strict=True)]
        return (*dims[:4], BLOCK_SIZE // 2) if axes & BYTE_AXIS else tuple(dims)

    def start(self, axis: int) -> int:
        """Its first index along one of `DIMS`."""
        batch, row, column = self.origin
        starts = (0, batch, row, column // BLOCK_SIZE, 0) if self.blocks else (0, batch, row, 0, column)
        return starts[DIMS.index(axis)]

    def slice_of(self, axes: int, extents: Extents) -> tuple[int, Extents]:
        """Its share of one job's buffer: the flat index of the first entry, and the extents."""
        ends = [min(o + size, n) for o, size, n in zip(self.origin, self.extents, extents, strict=True)]
        first, last, whole = (_entries(axes, each) for each in (self.origin, ends, extents))
        start, sizes = 0, []
        for axis, begin, end, size in zip(AXES, first, last, whole, strict=True):
            if axes & axis.value:
                start = start * size + begin
            sizes.append(end - begin if axes & axis.value else 1)
        return start, tuple(sizes)


def _entries(axes: int, counts: Sequence[int]) -> Extents:
    """Counts of batches, rows and columns, with the columns in a buffer's own entries."""
    batches, rows, columns = counts
    if not axes & Level.LANE_AXIS.value:
        columns = -(-columns // BLOCK_SIZE) * (BLOCK_SIZE // 2 if axes & BYTE_AXIS else 1)
    return batches, rows, columns


def _padded(extents: Extents, blocks: bool) -> tuple[int, int, int]:
    """Extents in whole blocks. They are never 0, so an empty job's reductions need no code of their own."""
    batches, rows, columns = (max(1, each) for each in extents)
    return batches, rows, columns + -columns % BLOCK_SIZE if blocks and columns > BLOCK_SIZE else columns


def buckets_of(extents: Sequence[Extents], blocks: bool, limit: int) -> Iterator[Bucket]:
    """Groups neighbouring jobs into buckets. The jobs must be sorted by size."""
    first, shared, filled = 0, (1, 1, 1), 0
    for i, each in enumerate(extents):
        own = _padded(each, blocks)
        wider = _padded(tuple(map(max, shared, own)), blocks)
        size = (i + 1 - first) * math.prod(wider)
        # Some padding costs less than another bucket's calls.
        if i > first and size > min(limit, (filled + math.prod(own)) * 5 // 4 + limit // 16):
            yield Bucket(range(first, i), shared)
            first, wider, filled = i, own, 0
        shared, filled = wider, filled + math.prod(own)
    yield Bucket(range(first, len(extents)), shared)


@functools.lru_cache(maxsize=4096)
def tiles_of(count: int, extents: tuple[int, int, int], level: Level, blocks: bool, limit: int) -> list[Tile]:
    """The tiles of a pass over a bucket of `count` jobs. `limit` is whole blocks."""
    whole = shape_at(level, extents)
    columns = min(whole[2], limit)
    rows = min(whole[1], limit // columns)
    steps = min(whole[0], limit // (rows * columns)), rows, columns
    if rows < whole[1] or columns < whole[2]:
        steps = 1, rows, columns
    tiles = []
    for origin in itertools.product(*(range(0, n, step) for n, step in zip(whole, steps, strict=True))):
        sizes = tuple(min(step, n - start) for n, step, start in zip(whole, steps, origin, strict=True))
        tiles.append(Tile(count, origin, sizes, blocks))
    return tiles
