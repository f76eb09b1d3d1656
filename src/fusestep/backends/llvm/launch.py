"""Orders the jobs' tiles into one queue for each thread."""

import functools
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...rule.ir import Level
from ...rule.passes import Program
from ..job import ITEM_BYTES, Job, Memory, passes_of
from ..table import Extents, Table, tile_counts
from . import jit, layouts, pool
from .kernel import Variant
from .render import function_names, render
from .target import host
from .tiling import line_of, tile_of, variant_of

_ELEMENTS_PER_THREAD = 1 << 15  # less work than this does not pay for waking a thread
_HANDOVER_COST = 1024  # what moving a tensor's work to another core costs, in elements (Zen 3)
_WAVE_TILES_PER_THREAD = 4
_UNTILED = (1 << 62,) * 3


@functools.cache
def _compile(program: Program, variant: Variant) -> "array[int]":
    """The addresses of the program's functions, in order."""
    copies: dict[str, int] = {}
    for buffer in variant.reordered:
        copies |= layouts.functions(ITEM_BYTES[buffer.storage], variant.line, variant.target)
    names = itertools.chain(*function_names(program))
    return array("q", jit.link(render(program, variant), names, variant.target, copies).values())


class _Segment(NamedTuple):
    """Functions that run back to back on each tile. A job's next segment waits for all of its tiles."""

    first: int  # where the first function's address is kept
    end: int
    tiles: int


class _Work:
    """What the jobs of one program, layout and size have in common."""

    def __init__(self, program: Program, extents: Extents, variant: Variant, line: int) -> None:
        self._program = program
        self._functions = _compile(program, variant)
        self.tile = tile_of(program, extents, variant, line)
        self.tiles = tuple(self.tile if each.level == Level.ELEMENT else _UNTILED for each in program.passes)
        self.count = math.prod(tile_counts(extents, Level.ELEMENT, self.tile))
        self.cost = 1 + math.prod(extents) // self.count  # of one tile
        self.shareable = max(0, math.prod(extents) - _HANDOVER_COST)
        size = math.prod(map(min, self.tile, extents))
        self.staging = sum(size * ITEM_BYTES[each.storage] + layouts.CACHE_LINE for each in variant.reordered)
        self._segments: dict[int | None, list[_Segment]] = {}

    def segments(self, phase: int | None) -> list[_Segment]:
        """A phase's segments. Neighbours with one tile merge, so a small tensor stays on one thread."""
        if phase not in self._segments:
            starts = [0, *itertools.accumulate(map(len, function_names(self._program)))]
            segments: list[_Segment] = []
            for i in passes_of(self._program, phase):
                for function in range(starts[i], starts[i + 1]):
                    tiled = function == starts[i] and self._program.passes[i].level == Level.ELEMENT
                    tiles = self.count if tiled else 1
                    first = pool.address_of(self._functions, function)
                    if segments and segments[-1].tiles == tiles == 1:
                        first = segments.pop().first
                    segments.append(_Segment(first, pool.address_of(self._functions, function + 1), tiles))
            self._segments[phase] = segments
        return self._segments[phase]


_work = functools.lru_cache(maxsize=4096)(_Work)


class Launcher:
    atomic = True

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        target = host()
        self._table = Table(jobs)
        self._work = [_work(job.program, job.extents, variant_of(job, target), line_of(job)) for job in jobs]
        self._rows = [
            self._table.add(job, work.tile, work.tiles) for job, work in zip(jobs, self._work, strict=True)
        ]
        self._scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        self._staging = max((work.staging for work in self._work), default=0)
        self._zeros = array("q", [0]) * len(jobs)
        self._counters = self._zeros[:]
        shared = sum([work.shareable for work in self._work])
        self._useful_threads = max(1, shared // _ELEMENTS_PER_THREAD)
        self._queues: dict[tuple[int | None, int], pool.Queues] = {}

    def _waves(self, threads: int) -> Iterator[list[int]]:
        """Cuts the jobs into waves, each just large enough to keep every thread busy."""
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

    def _owners(self, wave: list[int], threads: int) -> dict[int, list[int]]:
        """The thread of each tile. Each gets one stretch of the wave, and keeps it through all passes."""
        if threads == 1:
            return {i: [0] * self._work[i].count for i in wave}
        total, before, owners = sum(self._work[i].count * self._work[i].cost for i in wave), 0, {}
        for i in wave:
            count, cost = self._work[i].count, self._work[i].cost
            owners[i] = [(before + tile * cost + cost // 2) * threads // total for tile in range(count)]
            before += count * cost
        return owners

    def _order(self, phase: int | None, threads: int) -> pool.Queues:
        """Runs a wave's passes back to back, in alternating directions, so each starts on cached data."""
        queues = [array("q") for _ in range(threads)]
        rows, counters, word = (
            *map(pool.address_of, (self._table.words, self._counters)),
            self._zeros.itemsize,
        )
        for wave in self._waves(threads):
            segments, owners = {i: self._work[i].segments(phase) for i in wave}, self._owners(wave, threads)
            done = dict.fromkeys(wave, 0)
            backwards = True
            for depth in range(max(map(len, segments.values()), default=0)):
                now = {i: its[depth] for i, its in segments.items() if depth < len(its)}
                backwards ^= any(segment.tiles > 1 for segment in now.values())
                for i, (first, end, tiles) in now.items():
                    row, counter = rows + self._rows[i] * word, counters + i * word
                    for tile in reversed(range(tiles)) if backwards else range(tiles):
                        queues[owners[i][tile]].extend((row, tile, counter, done[i], first, end))
                    done[i] += tiles
        return pool.Queues(queues)

    def run(self, memory: Memory, phase: int | None) -> None:
        if memory.skip is not None and memory.skip:
            return
        threads = min(torch.get_num_threads(), self._useful_threads)
        if (phase, threads) not in self._queues:
            self._queues[phase, threads] = self._order(phase, threads)
        self._counters[:] = self._zeros
        addresses = self._table.addresses(memory, self._scratch.data_ptr())
        self._queues[phase, threads].run(addresses, self._staging, memory.progress, len(self._work))
