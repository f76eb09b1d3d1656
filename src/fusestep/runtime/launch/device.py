"""One device's share of a launch: its jobs, and what happens between their phases."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ... import backends
from ...backends.job import LAST_PHASE, Job, Launcher, Memory, result_starts
from ...backends.reference import widest_float
from ...backends.transfer import capturing, keep_for_replays, upload
from ...rule.ir import Buffer, Level
from ...rule.passes import MATRIX, Program
from ..members import Member
from ..ranks.exchange import Exchange
from ..ranks.joins import Join, joins_of, matrix_phases
from .numbers import Numbers
from .orthogonalize import Iteration, orthogonalize_
from .pointers import Arguments
from .task import Task

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

SHARED_TENSORS = 3  # numbers, results and matrices
Iterations = Mapping[int, Iteration]  # by group
_Pairs = list[tuple[Task, Job]]


class Write(NamedTuple):
    """A run that writes weights and state: its members in order, and its `Memory.progress`."""

    members: Sequence[Member]
    progress: "array[int]"


class _Solo(NamedTuple):
    """A whole matrix that goes through torch. They run one at a time, so one copy's memory serves all."""

    task: Task
    job: Job
    launcher: Launcher


class Device:
    def __init__(
        self, device: torch.device, tasks: list[tuple[Task, int]], shared: int, wanted: backends.Backend
    ) -> None:
        """Each task comes with its first place in the arguments. The shared tensors go from `shared` on."""
        self.device, self._shared = device, shared
        self.members = [task.member for task, _ in tasks]
        self._numbers: list[tuple[int, Buffer]] = []
        self._number_starts: dict[tuple[int, Program], int] = {}
        self._result_size = self._shard_size = 0
        pairs = [(task, self._job(task, first)) for task, first in tasks]
        self.numbers = Numbers(self._numbers, device)
        self.results = torch.zeros(self._result_size, dtype=widest_float(device), device=device)
        self.matrix_groups = {task.member.group for task, _ in pairs if MATRIX in task.program.written}

        sharded = [(task, job) for task, job in pairs if task.sharded]
        self._joins, self._exchanges = self._find_joins(sharded), self._find_exchanges(sharded)
        backend = backends.settle(wanted, [job for _, job in pairs], device)
        together: _Pairs = []
        self._solos: list[_Solo] = []
        for task, job in pairs:
            if MATRIX in task.program.written and not task.sharded:
                job = job._replace(matrix=(job.matrix[0], self._shard_size))  # after the sharded pieces
                self._solos.append(_Solo(task, job, backends.prepare(backend, [job], device)))
            else:
                together.append((task, job))
        # Largest first, so that a lack of memory shows before anything has moved.
        self._solos.sort(key=lambda solo: -solo.job.size(Level.ELEMENT))
        self._together = [task.member for task, _ in together]
        self._launcher = backends.prepare(backend, [job for _, job in together], device)
        self.communicates = bool(self._joins or self._exchanges)
        # The phases that only read, if the runtime has work between them.
        self.reading_phases = (
            max(len(job.program.phases) - 1 for _, job in together) if self.communicates else 0
        )
        self.atomic = self._launcher.atomic and not self._solos

    def _job(self, task: Task, first: int) -> Job:
        program, signature, group = task.program, task.signature, task.member.group
        if (group, program) not in self._number_starts:
            self._number_starts[group, program] = len(self._numbers)
            self._numbers += [(group, buffer) for buffer in program.numbers]
        job = Job(
            program,
            signature.extents,
            {**task.geometry.facts, **signature.facts, "parameter": task.member.index},
            signature.ndim,
            first,
            numbers=(self._shared, self._number_starts[group, program]),
            results=(self._shared + 1, self._result_size),
            matrix=(self._shared + 2, self._shard_size),
        )
        self._result_size += result_starts(program, job.extents)[-1]
        if task.sharded and MATRIX in program.written:
            self._shard_size += -(-job.size(Level.ELEMENT) // 8) * 8
        return job

    def _find_joins(self, sharded: _Pairs) -> dict[Join, Tensor]:
        """Each all-reduce, with the places of the results that it completes."""
        places = defaultdict(list)
        for task, job in sharded:
            starts = result_starts(job.program, job.extents)
            for join, result in joins_of(job.program, task.geometry):
                start = job.results[1] + starts[job.program.results.index(result)]
                places[join].append(torch.arange(start, start + job.size(result.level), device="cpu"))
        return {join: upload(torch.cat(parts), self.device) for join, parts in places.items()}

    @staticmethod
    def _find_exchanges(sharded: _Pairs) -> list[tuple[int, Exchange, _Pairs]]:
        matrices: dict[tuple[int, DeviceMesh], _Pairs] = defaultdict(list)
        for task, job in sharded:
            assert task.geometry.shard.mesh is not None
            for phase in matrix_phases(job.program):
                matrices[phase, task.geometry.shard.mesh].append((task, job))
        return [
            (phase, Exchange([task.geometry for task, _ in pairs], mesh), pairs)
            for (phase, mesh), pairs in matrices.items()
        ]

    def memory(self, arguments: Arguments, skip: Tensor | None) -> Memory:
        """Adds the shared tensors to the arguments. Whatever else a run allocates is torch's own."""
        if skip is not None:
            skip = skip.to(self.device, non_blocking=self.device.type != "cpu")
        memory = Memory(
            arguments.tensors, arguments.addresses, skip, array("q", [0, 0]), self.numbers.residues
        )
        shared = [self.numbers.tensor, self.results]
        if self.matrix_groups:
            present = (solo.job for solo in self._solos if not solo.job.is_absent(memory))
            size = self._shard_size + max((job.size(Level.ELEMENT) for job in present), default=0)
            shared.append(torch.empty(size, dtype=torch.bfloat16, device=self.device))
        for place, tensor in enumerate(shared, self._shared):
            memory.tensors[place], memory.addresses[place] = tensor, tensor.data_ptr()
        if self._joins and capturing(self.device):
            keep_for_replays(*self._joins.values())
        return memory

    def read(self, memory: Memory, phase: int) -> None:
        if phase < self.reading_phases:
            self._launcher.run(memory, phase)

    def communicate(self, memory: Memory, phase: int, iterations: Iterations) -> None:
        for join, places in self._joins.items():
            if join.phase == phase:
                partial = self.results.index_select(0, places)
                self.results.index_copy_(0, places, join.ranks.all_reduce(partial, join.op))
        for when, exchange, pairs in self._exchanges:
            if when == phase:
                pieces = [job.tensor(MATRIX, memory.tensors) for _, job in pairs]
                exchange.run(pieces, functools.partial(_transform, pairs, iterations))

    def write(self, memory: Memory, iterations: Iterations, log: list[Write]) -> None:
        """Runs what is left of every job, and notes in `log` how far that gets."""
        for task, job, launcher in self._solos:
            if not job.is_absent(memory):
                for phase in range(len(job.program.phases) - 1):
                    launcher.run(memory, phase)
                    if phase in matrix_phases(job.program):
                        whole = job.tensor(MATRIX, memory.tensors).view(task.geometry.local_shape)
                        orthogonalize_(whole, task.geometry.view, iterations[task.member.group])
                _run_logged(launcher, [task.member], memory, LAST_PHASE, log)
        _run_logged(self._launcher, self._together, memory, LAST_PHASE if self.communicates else None, log)


def _transform(pairs: _Pairs, iterations: Iterations, i: int, whole: Tensor) -> None:
    task = pairs[i][0]
    orthogonalize_(whole, task.geometry.view, iterations[task.member.group])


def _run_logged(
    launcher: Launcher, members: list[Member], memory: Memory, phase: int | None, log: list[Write]
) -> None:
    progress = array("q", [0, 0])
    log.append(Write(members, progress))
    launcher.run(memory._replace(progress=progress), phase)
