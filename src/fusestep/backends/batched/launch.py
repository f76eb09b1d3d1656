"""Runs the jobs of each program together, pass by pass."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...rule.ir import BLOCK_SIZE, Buffer
from .. import reference
from ..job import BEGUN, FINISHED, Job, Memory, passes_of
from ..transfer import capturing, keep_for_replays
from .code import USERS_ROLES
from .gather import GatheredRows
from .passes import COMMON_LEVELS, TiledPass, tiled_passes
from .runner import TileRunner
from .tables import Tables
from .tiles import Bucket, buckets_of, tile_size, tiles_of
from .workspace import Workspace, current_workspace


class _Work(NamedTuple):
    """One pass on one bucket."""

    jobs: range
    runners: list[TileRunner]
    writes: bool  # whether it writes the user's tensors
    last: bool  # whether it is its jobs' last pass in this run


def _size_order(job: Job) -> tuple[int, ...]:
    return *(size.bit_length() for size in job.extents), *job.extents


class _Batch:
    """The jobs of one program."""

    def __init__(self, numbered: list[tuple[int, Job]], device: torch.device) -> None:
        numbered = sorted(numbered, key=lambda each: _size_order(each[1]))
        self._numbers = [number for number, _ in numbered]  # their places among the launcher's jobs
        self._jobs = [job for _, job in numbered]
        self._program = self._jobs[0].program
        self._offsets = {buffer: i for i, buffer in enumerate(self._program.tensors)}
        self._blocks = any(each.uses_blocks for each in self._program.passes)
        self._limit = tile_size(device)
        widest = reference.widest_float(device)
        self._passes = tiled_passes(self._program, widest == torch.float64)
        # A row that is shorter than a block gets no more lanes than it needs, unless its codes are packed.
        least = BLOCK_SIZE if any(buffer.storage == "u4" for buffer in self._program.tensors) else 1
        extents = [(*job.extents[:2], max(least, job.extents[2])) for job in self._jobs]
        self._buckets = list(buckets_of(extents, self._blocks, self._limit))
        self.tables = Tables(self._jobs, self._buckets, self._passes, widest, device)
        self._results: dict[
            tuple[int, Buffer], tuple[Tensor, Tensor]
        ] = {}  # each with its base: (base, view)
        self._plans: dict[tuple[int | None, bool], list[_Work]] = {}

    def forget_workspace(self) -> None:
        self._plans.clear()

    def plan(self, phase: int | None, skippable: bool, workspace: Workspace) -> list[_Work]:
        if (phase, skippable) not in self._plans:
            passes = [each for each in self._passes if each.source in passes_of(self._program, phase)]
            everything = Bucket(range(len(self._jobs)), (1, 1, BLOCK_SIZE))
            self._plans[phase, skippable] = [
                self._work(tiled, bucket, tiled is passes[-1], skippable, workspace)
                for tiled in passes
                for bucket in ([everything] if tiled.pass_.level in COMMON_LEVELS else self._buckets)
            ]
        return self._plans[phase, skippable]

    def _work(
        self, tiled: TiledPass, bucket: Bucket, last: bool, skippable: bool, workspace: Workspace
    ) -> _Work:
        jobs = self._jobs[bucket.jobs.start : bucket.jobs.stop]
        writes = any(buffer.role in USERS_ROLES for buffer, _ in tiled.pass_.stores)
        tiles = tiles_of(len(jobs), bucket.extents, tiled.pass_.level, self._blocks, self._limit)
        runners = [
            TileRunner(tiled, skippable and writes, bucket, tile, jobs, self.tables, workspace)
            for tile in tiles
        ]
        return _Work(bucket.jobs, runners, writes, last)

    def run(self, plan: list[_Work], memory: Memory, progress: "_Progress") -> None:
        absent = [job.is_absent(memory) for job in self._jobs]
        if not plan or all(absent):
            progress.finish(self._numbers)
            return
        self.tables.refresh(memory)
        if not self._program.picks:
            self._run(plan, memory, progress, absent)
            return
        picked = [GatheredRows(job, memory) for job, away in zip(self._jobs, absent, strict=True) if not away]
        copies = memory._replace(tensors=list(memory.tensors), progress=memory.progress[:])
        for each in picked:
            each.gather(copies.tensors)
        writes = any(work.writes for work in plan)
        if writes:  # counts of steps are written in place
            progress.begin(max(self._numbers))
        self._run(plan, copies, _Progress(copies, max(self._numbers) + 1), absent)
        if writes:
            for each in picked:
                each.scatter(copies.tensors)
        progress.finish(self._numbers)

    def _run(self, plan: list[_Work], memory: Memory, progress: "_Progress", absent: list[bool]) -> None:
        for work in plan:
            if present := [i for i in work.jobs if not absent[i]]:
                if work.writes:
                    progress.begin(max(self._numbers[i] for i in present))
                tensors_of = functools.partial(self._tensors, memory, present)
                within = [i - work.jobs.start for i in present]
                for runner in work.runners:
                    runner.run(within, tensors_of, memory.skip)
            if work.last:
                progress.finish(self._numbers[work.jobs.start : work.jobs.stop])

    def _tensors(self, memory: Memory, present: list[int], buffer: Buffer) -> list[Tensor]:
        if buffer.role == "result":
            return [self._result(memory, i, buffer) for i in present]
        if buffer.role == "matrix":
            return [self._shared(memory, i, buffer) for i in present]
        offset = self._offsets[buffer]
        tensors = [memory.tensors[self._jobs[i].first + offset] for i in present]
        return [torch.view_as_real(x) if x.is_complex() else x for x in tensors]

    def _shared(self, memory: Memory, i: int, buffer: Buffer) -> Tensor:
        job = self._jobs[i]
        return job.tensor(buffer, memory.tensors).view(job.shape(buffer.level))

    def _result(self, memory: Memory, i: int, buffer: Buffer) -> Tensor:
        base = memory.tensors[self._jobs[i].results[0]]
        if (i, buffer) not in self._results or self._results[i, buffer][0] is not base:
            self._results[i, buffer] = base, self._shared(memory, i, buffer)
        return self._results[i, buffer][1]


class _Progress:
    """Updates `Memory.progress`. Jobs run out of order, so all before a begun one count as begun too."""

    def __init__(self, memory: Memory, count: int) -> None:
        self._counts = memory.progress
        self._finished = bytearray(count + 1)

    def begin(self, number: int) -> None:
        self._counts[BEGUN] = max(self._counts[BEGUN], number + 1)

    def finish(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._finished[number] = True
        self._counts[FINISHED] = self._finished.index(False)


class Launcher:
    atomic = False

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self._device, self._count = device, len(jobs)
        by_program = defaultdict(list)
        for number, job in enumerate(jobs):
            by_program[job.program].append((number, job))
        self._batches = [_Batch(numbered, device) for numbered in by_program.values()]
        self._workspace: Workspace | None = None

    def run(self, memory: Memory, phase: int | None) -> None:
        # Only inference mode may write both to weights that require gradients and to inference tensors.
        # Autocast needs no care, because it ignores calls with `out=`.
        with torch.inference_mode():
            workspace = current_workspace(self._device)
            if workspace is not self._workspace:
                for batch in self._batches:
                    batch.forget_workspace()
                self._workspace = workspace
            # Planning allocates, so a lack of memory shows before anything has moved.
            plans = [batch.plan(phase, memory.skip is not None, workspace) for batch in self._batches]
            progress = _Progress(memory, self._count)
            for batch, plan in zip(self._batches, plans, strict=True):
                if capturing(self._device):
                    keep_for_replays(*batch.tables.tensors())
                batch.run(plan, memory, progress)
