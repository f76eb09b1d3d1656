"""Cuts jobs into tiles and orders them into one queue for the thread pool."""

import ctypes
import functools
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...rule.ir import Level
from ...rule.passes import Program
from ..job import Job, Memory
from ..table import Table, tile_counts
from . import jit, pool
from .render import function_names, render
from .target import Target, host

# Tiles depend on the shape alone, so sums have the same bits on any number of threads.
_TILE = 1 << 16
# With column sums, a tile keeps its part in the L1 cache, and is tall enough to keep the parts small.
_COLUMN_TILE = (128, 4096)
_ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not pay for waking a thread
_WAVE_TILES_PER_THREAD = 4
_WHOLE = (1 << 62,) * 3


@dataclass(frozen=True)
class _Code:
    functions: "array[int]"
    starts: list[int]  # each pass's first function, and the end


@functools.cache
def _compile(program: Program, rank: int, target: Target, short_rows: bool) -> _Code:
    names = function_names(program)
    addresses = jit.link(render(program, rank, target, short_rows), itertools.chain(*names), target)
    return _Code(array("q", addresses.values()), [0, *itertools.accumulate(map(len, names))])


def _tile(job: Job) -> tuple[int, int, int]:
    _, rows, columns = (max(1, extent) for extent in job.extents)
    least_rows, most_columns = _COLUMN_TILE if Level.COLUMN in job.program.levels else (1, _TILE)
    columns = min(columns, most_columns)
    rows = min(rows, max(least_rows, _TILE // columns))
    return max(1, _TILE // (rows * columns)), rows, columns


@dataclass(frozen=True)
class _Work:
    job: Job
    code: _Code
    row: int
    tiles: int

    def stages(self, phase: int | None) -> list[tuple[int, int, int]]:
        """(first function, end, tiles) of each stage. A tensor of one tile is one stage, for one thread."""
        stages: list[tuple[int, int, int]] = []
        for i in self.job.passes(phase):
            for function in range(self.code.starts[i], self.code.starts[i + 1]):
                tiled = function == self.code.starts[i] and self.job.program.passes[i].level == Level.ELEMENT
                tiles = self.tiles if tiled else 1
                first = stages.pop()[0] if stages and stages[-1][2] == tiles == 1 else function
                stages.append((first, function + 1, tiles))
        return stages


class Launcher:
    def __init__(self, jobs: Sequence[Job], device: torch.device, phased: bool) -> None:
        self._table = Table()
        self._work = []
        target = host()
        for job in jobs:
            tiles = {step.level: _WHOLE for step in job.program.passes} | {Level.ELEMENT: _tile(job)}
            count = math.prod(tile_counts(job, Level.ELEMENT, tiles[Level.ELEMENT]))
            self._work.append(
                _Work(
                    job,
                    _compile(job.program, job.rank, target, job.short_rows),
                    self._table.add(job, tiles),
                    count,
                )
            )
        self._scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        self._counters = array("q", bytes(8 * len(jobs)))
        self._useful_threads = max(1, sum(math.prod(job.extents) for job in jobs) // _ELEMENTS_PER_THREAD)
        self._queues: dict[tuple[int | None, int], array[int]] = {}
        self._bound: list[int] | None = None

    def _waves(self, threads: int) -> Iterator[list[int]]:
        """Runs of tensors that are just large enough to keep every thread busy."""
        enough = _WAVE_TILES_PER_THREAD * threads
        wave: list[int] = []
        tiles = 0
        for i, work in enumerate(self._work):
            if tiles >= enough or work.tiles >= enough:
                yield wave
                wave, tiles = [], 0
            wave.append(i)
            tiles += work.tiles
        yield wave

    def _queue(self, phase: int | None, threads: int) -> "array[int]":
        """All passes of a wave run back to back, each starting where the last one left the cache."""
        items = array("q")
        for wave in self._waves(threads):
            stages = {i: self._work[i].stages(phase) for i in wave}
            done = dict.fromkeys(wave, 0)
            backwards = True
            for depth in range(max(map(len, stages.values()), default=0)):
                backwards ^= any(its[depth][2] > 1 for its in stages.values() if depth < len(its))
                for i in wave:
                    if depth < len(stages[i]):
                        work, (first, end, tiles) = self._work[i], stages[i][depth]
                        row, counter = (
                            pool.address_of(self._table.words, work.row),
                            pool.address_of(self._counters, i),
                        )
                        functions = [pool.address_of(work.code.functions, each) for each in (first, end)]
                        for tile in reversed(range(tiles)) if backwards else range(tiles):
                            items.extend((row, tile, counter, done[i], *functions))
                        done[i] += tiles
        return items

    def run(self, memory: Memory, phase: int | None) -> None:
        if memory.skip is not None and memory.skip:
            return
        if memory.addresses is not self._bound:
            self._addresses = self._table.addresses(memory, self._scratch.data_ptr())
            self._bound = memory.addresses
        threads = min(torch.get_num_threads(), self._useful_threads)
        if (phase, threads) not in self._queues:
            self._queues[phase, threads] = self._queue(phase, threads)
        ctypes.memset(pool.address_of(self._counters), 0, 8 * len(self._counters))
        pool.run(self._queues[phase, threads], self._addresses, threads)
