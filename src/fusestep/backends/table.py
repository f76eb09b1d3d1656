"""The work table of a compiled backend: one row of int64 for each job.

A row holds no address. For each buffer it has an index into a separate list of addresses, and a byte
offset, so a moved tensor changes only that list. The first address is that of the backend's scratch.
A row's first word is the index of its gate's address; a job with no gate has the scratch there.
"""

import functools
import operator
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..rule.ir import AXES, Buffer, Level
from ..rule.passes import Pass, Program, Reduction
from .job import ITEM_BYTES, Job, Memory, is_strided

EXTENTS = ("batches", "rows", "columns")
TILES = ("tile_batches", "tile_rows", "tile_columns")

# The tile of each level's passes. A pass may have one of its own.
Tiles = Mapping[Level, tuple[int, ...]] | Mapping[Level | Pass, tuple[int, ...]]


def partial_buffer(reduction: Reduction) -> Buffer:
    """Where a pass's tiles leave their parts of a reduction: one copy of the result for each part.

    Parts are numbered in row-major order of the tiles along the axes that are reduced.
    """
    level = reduction.result.level
    # Parts of column sums are the largest scratch there is, and each adds few values: fp32 will do.
    storage = reduction.value.dtype if level == Level.COLUMN else "f64"
    return Buffer(f"partial_{reduction.result.name}", storage, level, scratch=True)


def parts(job: Job, step: Pass, reduction: Reduction, tile: tuple[int, ...]) -> int:
    """How many tiles contribute to each entry of the result."""
    count = 1
    for axis, tiles in zip(AXES, tile_counts(job, step.level, tile), strict=True):
        count *= 1 if axis & reduction.result.level else tiles
    return count


def tile_counts(job: Job, level: Level, tile: tuple[int, ...]) -> list[int]:
    """Tiles along each axis. An empty axis has one, which writes its reductions' starting values."""
    return [max(1, -(-extent // size)) for extent, size in zip(job.shape(level), tile, strict=True)]


@dataclass(frozen=True, eq=False)
class Columns:
    """Where each thing is in the rows of one kind of job."""

    numbers: Mapping[str, int]
    buffers: Mapping[Buffer, int]  # the address's index; the byte offset is in the next column

    @property
    def width(self) -> int:
        return len(self.numbers) + 2 * len(self.buffers)


@functools.cache
def columns(program: Program, rank: int) -> Columns:
    names = ["gate", *EXTENTS, *TILES, *program.facts, *(f"size{d}" for d in range(rank))]
    names += [f"{each.name}.stride{d}" for each in program.buffers if is_strided(each) for d in range(rank)]
    partials = [partial_buffer(each) for step in program.passes for each in step.reductions]
    return Columns(
        {name: i for i, name in enumerate(names)},
        {buffer: len(names) + 2 * i for i, buffer in enumerate([*program.buffers, *partials])},
    )


class Table:
    """Builds the rows, and lays out the scratch that they point to."""

    def __init__(self) -> None:
        self.words = array("q")
        self.scratch_bytes = 0
        self._used: dict[int, int] = {-1: 0}

    def _allocate(self, size: int) -> int:
        alignment = 64 if size >= 64 else 8
        start = -(-self.scratch_bytes // alignment) * alignment
        self.scratch_bytes = start + size
        return start

    def add(self, job: Job, tiles: Tiles) -> int:
        """Appends a job's row and returns where it starts."""
        layout = columns(job.program, job.rank)
        numbers = {**job.facts, **dict(zip(EXTENTS + TILES, job.extents + tiles[Level.ELEMENT], strict=True))}
        numbers["gate"] = 0 if job.gate is None else self._used.setdefault(job.gate, len(self._used))
        places: dict[str, tuple[int, int]] = {}
        for buffer in job.program.buffers:
            if buffer.scratch:
                places[buffer.name] = (0, self._allocate(job.size(buffer.level) * ITEM_BYTES[buffer.storage]))
            else:
                index, start = job.operands[buffer.name]
                offset = (start or 0) * ITEM_BYTES[buffer.storage]
                places[buffer.name] = (self._used.setdefault(index, len(self._used)), offset)
        self._place_partials(job, tiles, places)
        row = len(self.words)
        self.words.extend([numbers[name] for name in layout.numbers])
        self.words.extend([word for buffer in layout.buffers for word in places[buffer.name]])
        return row

    def _place_partials(
        self, job: Job, tiles: Mapping[Any, tuple[int, ...]], places: dict[str, tuple[int, int]]
    ) -> None:
        offsets: dict[str, int] = {}
        largest = 0
        for step in job.program.passes:
            size = 0  # a tensor's passes run in turn, so they share the space
            for reduction in step.reductions:
                partial = partial_buffer(reduction)
                count = parts(job, step, reduction, tiles.get(step) or tiles[step.level])
                if count == 1 and partial.storage == "f64":
                    places[partial.name] = places[reduction.result.name]
                else:
                    offsets[partial.name] = size
                    size += -(-count * job.size(partial.level) * ITEM_BYTES[partial.storage] // 64) * 64
            largest = max(largest, size)
        start = self._allocate(largest)
        places.update((name, (0, start + offset)) for name, offset in offsets.items())

    @property
    def address_count(self) -> int:
        return len(self._used)

    def addresses(self, memory: Memory, scratch: int) -> "array[int]":
        """The list that the rows index."""
        # The scratch's key, -1, picks some address, which is then replaced.
        addresses = array("q", operator.itemgetter(*self._used, -1)(memory.addresses)[:-1])
        addresses[0] = scratch
        return addresses
