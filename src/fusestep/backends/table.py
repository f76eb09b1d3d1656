"""The work table of a compiled backend: one row of int64 for each job.

A row holds no address. For each buffer it has an index into a separate list of addresses, and a byte
offset, so a moved tensor changes only that list. The first address is that of the backend's scratch.
A row's first word, its *gate*, is the index of an address. The job is skipped while that one is `ABSENT`.
"""

import functools
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..rule.ir import AXES, Buffer, Level
from ..rule.passes import Pass, Program, Reduction
from .job import (
    ITEM_BYTES,
    Job,
    Memory,
    is_strided,
    matrix_starts,
    result_starts,
    shape_at,
    size_at,
    stride_fact,
)

EXTENTS = ("batches", "rows", "columns")
TILES = ("tile_batches", "tile_rows", "tile_columns")
_HEAD = ("gate", *EXTENTS, *TILES)
_MEMORIES = ("tensors", "numbers", "results", "matrix", "scratch")
_CACHE_LINE = 64
_NUMBER_BYTES = ITEM_BYTES["f64"]

Extents = tuple[int, int, int]
Tile = tuple[int, ...]


def partial_buffer(reduction: Reduction) -> Buffer:
    """Where a pass's tiles leave their parts of a reduction: one copy of the result for each part.

    Parts are numbered in row-major order of the tiles along the axes that are reduced.
    """
    level = reduction.result.level
    # Parts of column sums are the largest scratch there is, and each adds few values: fp32 will do.
    storage = reduction.value.dtype if level == Level.COLUMN else "f64"
    return Buffer("scratch", f"parts of {reduction.result.name}", storage, level)


def parts(extents: Extents, pass_: Pass, reduction: Reduction, tile: Tile) -> int:
    """How many tiles contribute to each entry of the result."""
    count = 1
    for axis, tiles in zip(AXES, tile_counts(extents, pass_.level, tile), strict=True):
        count *= 1 if axis & reduction.result.level else tiles
    return count


def tile_counts(extents: Extents, level: Level, tile: Tile) -> list[int]:
    """Tiles along each axis. An empty axis has one, which writes its reductions' starting values."""
    return [max(1, -(-extent // size)) for extent, size in zip(shape_at(level, extents), tile, strict=True)]


@dataclass(frozen=True, eq=False)
class Columns:
    """The column of each extent, fact and buffer, in the rows of one program's jobs."""

    facts: Sequence[str]
    numbers: Mapping[str, int]
    buffers: Mapping[Buffer, int]  # the address's index; the byte offset is in the next column


@functools.cache
def columns(program: Program, ndim: int) -> Columns:
    facts = [*program.facts, *(f"size{d}" for d in range(ndim))]
    facts += [stride_fact(each, d) for each in program.buffers if is_strided(each) for d in range(ndim)]
    names = [*_HEAD, *facts]
    partials = [partial_buffer(each) for pass_ in program.passes for each in pass_.reductions]
    return Columns(
        facts,
        {name: i for i, name in enumerate(names)},
        {buffer: len(names) + 2 * i for i, buffer in enumerate([*program.buffers, *partials])},
    )


class _Place(NamedTuple):
    """Where a buffer is, counted from a job's own start in one kind of memory."""

    memory: str  # one of `_MEMORIES`
    tensor: int = 0
    byte: int = 0


def _aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Layout(NamedTuple):
    """A job's buffers, as an index and a byte offset for each, in the order of their columns."""

    words: list[int]  # counted from the job's own starts
    starts: Callable[[tuple[int, ...]], Any]  # picks each word's start from a pair for each of `_MEMORIES`
    scratch_bytes: int


@functools.lru_cache(maxsize=4096)
def _layout(program: Program, extents: Extents, tiles: tuple[Tile, ...]) -> _Layout:
    matrices = zip(program.matrices, matrix_starts(program, extents), strict=False)
    places = {each: _Place("matrix", 0, start) for each, start in matrices}
    places |= {each: _Place("tensors", i) for i, each in enumerate(program.tensors)}
    places |= {each: _Place("numbers", 0, i * _NUMBER_BYTES) for i, each in enumerate(program.numbers)}
    for result, start in zip(program.results, result_starts(program, extents), strict=False):
        places[result] = _Place("results", 0, start * _NUMBER_BYTES)

    end = 0
    for buffer in program.buffers:
        if buffer.role == "scratch":
            size = size_at(buffer.level, extents) * ITEM_BYTES[buffer.storage]
            start = _aligned(end, _CACHE_LINE if size >= _CACHE_LINE else 8)
            places[buffer], end = _Place("scratch", 0, start), start + size

    shared = end = _aligned(end, _CACHE_LINE)
    for pass_, tile in zip(program.passes, tiles, strict=True):
        start = shared  # a tensor's passes run in turn, so their parts share the space
        for reduction in pass_.reductions:
            partial, count = partial_buffer(reduction), parts(extents, pass_, reduction, tile)
            if count == 1 and partial.storage == "f64":
                places[partial] = places[reduction.result]
            else:
                places[partial] = _Place("scratch", 0, start)
                size = count * size_at(partial.level, extents) * ITEM_BYTES[partial.storage]
                start += _aligned(size, _CACHE_LINE)
        end = max(end, start)
    ordered = [places[buffer] for buffer in columns(program, 0).buffers]
    picks = [2 * _MEMORIES.index(place.memory) + i for place in ordered for i in (0, 1)]
    words = [word for place in ordered for word in (place.tensor, place.byte)]
    return _Layout(words, operator.itemgetter(*picks or [0, 1]), end)


class Table:
    """Builds the rows of some jobs, and lays out the scratch that they point to."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.words = array("q")
        self.scratch_bytes = 0
        shared = {place for job in jobs for place, _ in (job.numbers, job.results, job.matrix)}
        self._shared = {place: 1 + i for i, place in enumerate(sorted(shared))}
        self._start = min((job.first for job in jobs), default=0)
        self._stop = max((job.first + max(1, len(job.program.tensors)) for job in jobs), default=0)
        self.address_count = 1 + len(shared) + self._stop - self._start

    def add(self, job: Job, tile: Tile, tiles: tuple[Tile, ...]) -> int:
        """Appends a job's row, which records `tile`, and returns its start. `tiles` has each pass's tile."""
        program, extents, facts, ndim, first, numbers, results, matrix, _ = job
        layout, shared = _layout(program, extents, tiles), self._shared
        gate = 1 + len(shared) + first - self._start
        starts = (
            *(gate, 0),
            *(shared[numbers[0]], numbers[1] * _NUMBER_BYTES),
            *(shared[results[0]], results[1] * _NUMBER_BYTES),
            *(shared[matrix[0]], matrix[1]),
            *(0, self.scratch_bytes),
        )
        head = gate, *extents, *tile, *map(facts.__getitem__, columns(program, ndim).facts)
        row = [*head, *map(operator.add, layout.words, layout.starts(starts))]
        self.scratch_bytes += layout.scratch_bytes
        self.words.fromlist(row)
        return len(self.words) - len(row)

    def addresses(self, memory: Memory, scratch: int) -> "array[int]":
        """The list of addresses that the rows index."""
        shared = [memory.addresses[place] for place in self._shared]
        return array("q", [scratch, *shared]) + memory.addresses[self._start : self._stop]
