"""Lays jobs out as a table and a list of launches. Nothing here needs Triton or a device."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...rule.ir import Level
from ...rule.passes import Pass, Reduction
from ..job import LAST_PHASE, Job, size_at
from ..table import Extents, Table, columns, partial_buffer, parts, tile_counts
from .combine import combine, entries_per_item
from .render import render
from .text import Source
from .tiling import Kind, kind_of, tiling

_NO_TILE = (0, 0, 0)  # the kernels have their tiles built in, so the table's columns for them go unread
_Rows = list[tuple[Job, int]]  # jobs, and where their rows start


@dataclass(frozen=True)
class Grid:
    """One kernel, with one GPU program for each of `count` items."""

    source: Source
    phase: int
    start: int  # of the items, in `Schedule.words`
    count: int


class Schedule:
    """`words` is all that the device needs apart from addresses: the table's rows, then the items."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.table = Table(jobs)
        self.grids: list[Grid] = []
        kinds: dict[Kind, _Rows] = defaultdict(list)
        for job in jobs:
            kind = kind_of(job)
            kinds[kind].append((job, self.table.add(job, _NO_TILE, _tiles(kind))))
        self._pieces = [_words(self.table.words)]
        self._length = len(self.table.words)
        for kind, rows in kinds.items():
            self.grids += self._grids(kind, rows)
        self.words = torch.cat(self._pieces)
        del self._pieces

    def _append(self, items: Tensor) -> tuple[int, int]:
        start = self._length
        self._pieces.append(items.flatten())
        self._length += items.numel()
        return start, len(items)

    def _grids(self, kind: Kind, rows: _Rows) -> Iterator[Grid]:
        tiled: dict[tuple[Level, tuple[int, ...]], tuple[int, int]] = {}
        for number, passes in enumerate(kind.program.phases):
            phase = LAST_PHASE if passes == kind.program.phases[-1] else number
            for pass_ in (kind.program.passes[i] for i in passes):
                tile = tiling(kind, pass_).tile
                if (pass_.level, tile) not in tiled:
                    counts = [math.prod(tile_counts(job.extents, pass_.level, tile)) for job, _ in rows]
                    tiled[pass_.level, tile] = self._append(_numbered([(row,) for _, row in rows], counts))
                yield Grid(render(kind, pass_), phase, *tiled[pass_.level, tile])
                for source, items in _combinations(kind, pass_, rows).items():
                    yield Grid(source, phase, *self._append(items))


@functools.cache
def _tiles(kind: Kind) -> tuple[tuple[int, ...], ...]:
    return tuple(tiling(kind, pass_).tile for pass_ in kind.program.passes)


def _words(values: Sequence[int] | Sequence[tuple[int, ...]]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _numbered(heads: list[tuple[int, ...]], counts: list[int], stride: int = 1) -> Tensor:
    """Each head `count` times, followed by 0, `stride`, 2 * `stride`, ..."""
    repeats = _words(counts)
    owners = torch.repeat_interleave(repeats)
    numbers = torch.arange(len(owners), device="cpu") - (repeats.cumsum(0) - repeats)[owners]
    return torch.cat([_words(heads)[owners], stride * numbers[:, None]], 1)


def _parts(kind: Kind, pass_: Pass, reduction: Reduction, extents: Extents) -> int:
    return parts(extents, pass_, reduction, tiling(kind, pass_).tile)


def _combiner(kind: Kind, pass_: Pass, reduction: Reduction, extents: Extents) -> Source | None:
    partial, size = partial_buffer(reduction), size_at(reduction.result.level, extents)
    if not size or (_parts(kind, pass_, reduction, extents) == 1 and partial.storage == "f64"):
        return None  # there is no result, or the only part is written straight to it
    return combine(reduction.op, partial.dtype, entries_per_item(size))


@functools.lru_cache(maxsize=4096)
def sources_of(kind: Kind, extents: Extents) -> list[Source]:
    """Every kernel that a job is launched with."""
    passes = kind.program.passes
    combiners = (_combiner(kind, pass_, each, extents) for pass_ in passes for each in pass_.reductions)
    return [*(render(kind, pass_) for pass_ in passes), *filter(None, combiners)]


def _combinations(kind: Kind, pass_: Pass, rows: _Rows) -> dict[Source, Tensor]:
    """The kernels that finish a pass's reductions, and their items."""
    places = columns(kind.program, kind.ndim).buffers
    work: dict[tuple[Source, int], list[tuple[int, ...]]] = defaultdict(list)
    for each in pass_.reductions:
        partial = partial_buffer(each)
        for job, row in rows:
            if source := _combiner(kind, pass_, each, job.extents):
                size, count = job.size(partial.level), _parts(kind, pass_, each, job.extents)
                head = row, places[partial], places[each.result], size, count
                work[source, entries_per_item(size)].append(head)
    return {
        source: _numbered(heads, [-(-size // entries) for *_, size, _ in heads], entries)
        for (source, entries), heads in work.items()
    }
