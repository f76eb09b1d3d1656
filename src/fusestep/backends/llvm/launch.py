"""Cuts jobs into tiles and orders them into one queue for the thread pool."""

import functools
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...rule.ir import Level
from ...rule.passes import Program
from ..job import Job, Memory, has_short_rows, passes_of
from ..table import Table, tile_counts
from . import jit, pool
from .render import function_names, render
from .target import Target, host

# Tiles depend on the shape alone, so sums have the same bits on any number of threads.
_TILE = 1 << 16
# With column sums, a tile keeps its part in the L1 cache, and is tall enough to keep the parts small.
_COLUMN_TILE = (128, 4096)
_ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not pay for waking a thread
_HANDOVER = 1024  # elements' worth of time that a tensor loses on another core than the checks' (Zen 3)
_WAVE_TILES_PER_THREAD = 4
_WHOLE = (1 << 62,) * 3


@functools.cache
def _compile(program: Program, ndim: int, target: Target, short_rows: bool) -> "array[int]":
    """The addresses of the program's functions, in order."""
    names = itertools.chain(*function_names(program))
    return array("q", jit.link(render(program, ndim, target, short_rows), names, target).values())


def _tile(program: Program, extents: tuple[int, int, int]) -> tuple[int, int, int]:
    _, rows, columns = (max(1, extent) for extent in extents)
    least_rows, most_columns = _COLUMN_TILE if Level.COLUMN in program.levels else (1, _TILE)
    columns = min(columns, most_columns)
    rows = min(rows, max(least_rows, _TILE // columns))
    return max(1, _TILE // (rows * columns)), rows, columns


class _Turn(NamedTuple):
    """Functions that run back to back on each tile. A job's next turn waits for all of these tiles."""

    first: int  # where the first function's address is kept
    end: int
    tiles: int


class _Work:
    """What the jobs of one program, layout and size have in common."""

    def __init__(self, program: Program, extents: tuple[int, int, int], ndim: int, target: Target) -> None:
        self._program = program
        self._functions = _compile(program, ndim, target, has_short_rows(program, extents))
        self.tile = _tile(program, extents)
        self.tiles = tuple(self.tile if each.level == Level.ELEMENT else _WHOLE for each in program.passes)
        self.count = math.prod(tile_counts(extents, Level.ELEMENT, self.tile))
        self._turns: dict[int | None, list[_Turn]] = {}

    def turns(self, phase: int | None) -> list[_Turn]:
        """A tensor of one tile takes one turn, on one thread."""
        if phase not in self._turns:
            starts = [0, *itertools.accumulate(map(len, function_names(self._program)))]
            turns: list[_Turn] = []
            for i in passes_of(self._program, phase):
                for function in range(starts[i], starts[i + 1]):
                    tiled = function == starts[i] and self._program.passes[i].level == Level.ELEMENT
                    tiles = self.count if tiled else 1
                    first = pool.address_of(self._functions, function)
                    if turns and turns[-1].tiles == tiles == 1:
                        first = turns.pop().first
                    turns.append(_Turn(first, pool.address_of(self._functions, function + 1), tiles))
            self._turns[phase] = turns
        return self._turns[phase]


_work = functools.lru_cache(maxsize=4096)(_Work)


class Launcher:
    atomic = True

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        target = host()
        self._table = Table(jobs)
        self._work = [_work(job.program, job.extents, job.ndim, target) for job in jobs]
        self._rows = [
            self._table.add(job, work.tile, work.tiles) for job, work in zip(jobs, self._work, strict=True)
        ]
        self._scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        self._zeros = array("q", [0]) * len(jobs)
        self._counters = self._zeros[:]
        shared = sum(max(0, math.prod(job.extents) - _HANDOVER) for job in jobs)
        self._useful_threads = max(1, shared // _ELEMENTS_PER_THREAD)
        self._queues: dict[tuple[int | None, int], array[int]] = {}

    def _waves(self, threads: int) -> Iterator[list[int]]:
        """Runs of tensors that are just large enough to keep every thread busy."""
        enough = _WAVE_TILES_PER_THREAD * threads
        wave: list[int] = []
        tiles = 0
        for i, work in enumerate(self._work):
            if tiles >= enough or work.count >= enough:
                yield wave
                wave, tiles = [], 0
            wave.append(i)
            tiles += work.count
        yield wave

    def _queue(self, phase: int | None, threads: int) -> "array[int]":
        """All passes of a wave run back to back, each starting where the last one left the cache."""
        items = array("q")
        for wave in self._waves(threads):
            turns = {i: self._work[i].turns(phase) for i in wave}
            done = dict.fromkeys(wave, 0)
            backwards = True
            for depth in range(max(map(len, turns.values()), default=0)):
                now = {i: its[depth] for i, its in turns.items() if depth < len(its)}
                backwards ^= any(turn.tiles > 1 for turn in now.values())
                for i, (first, end, tiles) in now.items():
                    row = pool.address_of(self._table.words, self._rows[i])
                    counter = pool.address_of(self._counters, i)
                    for tile in reversed(range(tiles)) if backwards else range(tiles):
                        items.extend((row, tile, counter, done[i], first, end))
                    done[i] += tiles
        return items

    def run(self, memory: Memory, phase: int | None) -> None:
        if memory.skip is not None and memory.skip:
            return
        threads = min(torch.get_num_threads(), self._useful_threads)
        if (phase, threads) not in self._queues:
            self._queues[phase, threads] = self._queue(phase, threads)
        self._counters[:] = self._zeros
        addresses = self._table.addresses(memory, self._scratch.data_ptr())
        pool.run(self._queues[phase, threads], addresses, threads, memory.progress, len(self._work))
