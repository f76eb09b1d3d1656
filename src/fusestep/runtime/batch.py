"""Runs programs over many tensors: one launch for each device, with collectives between phases."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import backends
from ..backends.job import ABSENT, Job, Launch, Memory, is_strided
from ..backends.reference import widest_float
from ..backends.transfer import capturing, keep_for_replays, upload
from ..rule.ir import Buffer, Level
from ..rule.passes import MATRIX, Program
from ..rule.trace import OptionPath, number_path
from .checks import Watch
from .exchange import Exchange
from .geometry import Geometry
from .joins import Join, joins_of, matrix_phases
from .numbers import Groups, Numbers
from .orthogonalize import orthogonalize_

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Task:
    """A program to run over one weight's tensors."""

    program: Program
    geometry: Geometry
    tensors: Mapping[str, int]  # for each buffer that the caller supplies, its place in the list
    group: int = 0
    parameter: int = 0

    def addressing(self, strides: Mapping[str, tuple[int, ...]]) -> tuple[int, dict[str, int]]:
        return _addressing(self.program, self.geometry.alone, tuple(strides.items()))


@functools.lru_cache(maxsize=4096)
def _addressing(
    program: Program, geometry: Geometry, strides: tuple[tuple[str, tuple[int, ...]], ...]
) -> tuple[int, dict[str, int]]:
    unordered = not program.ordered and bool(strides)
    return geometry.addressing(
        dict(strides), unordered and program.flat, unordered and bool(geometry.local_shape)
    )


@functools.cache
def _roles(program: Program) -> tuple[dict[str, OptionPath], list[Buffer], list[str]]:
    """A program's numbers, its reductions' results, and the buffers that may be strided."""
    numbers = {each.name: path for each in program.buffers if (path := number_path(each))}
    results = [each.result for step in program.passes for each in step.reductions]
    return numbers, results, [each.name for each in program.buffers if is_strided(each)]


def known_to_skip(skip: Tensor | None) -> bool:
    """Whether an update is skipped, as far as the host can tell without waiting for a device."""
    return skip is not None and skip.is_cpu and bool(skip)


class _Device:
    """The tasks on one device. Its numbers, results and matrices follow the caller's tensors in the list."""

    def __init__(
        self, device: torch.device, tasks: list[Task], tensors: list[Tensor], wanted: backends.Backend
    ):
        self.device = device
        self._first = len(tensors)
        self._numbers: dict[tuple[int, OptionPath], int] = {}
        self._result_size = self._shard_size = 0
        self._joins: dict[Join, list[Tensor]] = defaultdict(list)
        self._sharded_matrices: dict[tuple[int, DeviceMesh], list[tuple[Task, Job]]] = defaultdict(list)
        jobs = [self._job(task, tensors) for task in tasks]
        self.numbers = Numbers(list(self._numbers), device)
        self.results = torch.zeros(self._result_size, dtype=widest_float(device), device=device)
        self._indices = {key: upload(torch.cat(parts), device) for key, parts in self._joins.items()}
        self._exchanges = [
            (phase, Exchange([task.geometry for task, _ in pairs], mesh), pairs)
            for (phase, mesh), pairs in self._sharded_matrices.items()
        ]

        backend = backends.choose(wanted, device)[0]
        alone = [MATRIX in task.program.written and task.geometry.shard.mesh is None for task in tasks]
        self._solos: list[tuple[Task, Job, Launch]] = [
            (task, job, backends.prepare(backend, [job], device, True))
            for task, job in itertools.compress(zip(tasks, jobs, strict=True), alone)
        ]
        together = [job for job, solo in zip(jobs, alone, strict=True) if not solo]
        phased = bool(self._joins or self._sharded_matrices)
        self._launch = backends.prepare(backend, together, device, phased)
        self._phases = range(max(len(job.program.phases) for job in together)) if phased else [None]
        self._matrix_size = max([self._shard_size, *(job.size(Level.ELEMENT) for _, job, _ in self._solos)])
        self._bound: tuple[list[int], int] | None = None

    def _job(self, task: Task, tensors: list[Tensor]) -> Job:
        program, geometry = task.program, task.geometry
        numbers, results, strided = _roles(program)
        dense = torch.empty(geometry.local_shape, device="meta").stride() if MATRIX in program.written else ()
        strides = {
            name: dense if name == MATRIX.name else tensors[task.tensors[name]].stride() for name in strided
        }
        rank, layout = task.addressing(strides if geometry.flat_extents[2] else {})
        operands: dict[str, tuple[int, int | None]] = {name: (i, None) for name, i in task.tensors.items()}
        facts = {**geometry.facts, **layout, "parameter": task.parameter}
        extents = geometry.flat_extents if program.flat else geometry.extents
        job = Job(program, extents, operands, facts, rank, gate=task.tensors.get("grad"))
        for name, path in numbers.items():
            operands[name] = self._first, self._numbers.setdefault((task.group, path), len(self._numbers))
        starts = {}
        for result in results:
            starts[result] = self._result_size
            operands[result.name] = self._first + 1, self._result_size
            self._result_size += job.size(result.level)
        mesh = geometry.shard.mesh
        if MATRIX in program.written:
            operands[MATRIX.name] = self._first + 2, 0 if mesh is None else self._shard_size
        if mesh is not None:
            for join, result in joins_of(program, geometry):
                start = starts[result]
                self._joins[join].append(torch.arange(start, start + job.size(result.level), device="cpu"))
            for phase in matrix_phases(program):
                self._sharded_matrices[phase, mesh].append((task, job))
                self._shard_size += -(-job.size(Level.ELEMENT) // 8) * 8
        return job

    def run(self, tensors: list[Tensor], addresses: list[int], groups: Groups, skip: Tensor | None) -> None:
        own = [self.numbers.tensor, self.results]
        if self._matrix_size or self._solos or self._sharded_matrices:
            own.append(torch.empty(self._matrix_size, dtype=torch.bfloat16, device=self.device))
        if self._bound is None or self._bound[0] is not addresses or self._bound[1] != own[-1].data_ptr():
            self._bound = addresses, own[-1].data_ptr()
            self._addresses = addresses + [each.data_ptr() for each in own]
        if skip is not None:
            skip = skip.to(self.device, non_blocking=self.device.type != "cpu")
        if self._indices and capturing(self.device):
            keep_for_replays(*self._indices.values())
        memory = Memory(tensors + own, self._addresses, skip)

        def matrix(job: Job) -> Tensor:
            return own[2].narrow(0, job.operands[MATRIX.name][1] or 0, job.size(Level.ELEMENT))

        def transform(pairs: list[tuple[Task, Job]], i: int, whole: Tensor) -> None:
            task = pairs[i][0]
            orthogonalize_(whole, task.geometry.view, groups[task.group])

        for phase in self._phases:
            self._launch.run(memory, phase)
            for join, indices in self._indices.items():
                if join.phase == phase:
                    partial = self.results.index_select(0, indices)
                    self.results.index_copy_(0, indices, join.line.all_reduce(partial, join.op))
            for when, exchange, pairs in self._exchanges:
                if when == phase:
                    exchange.run([matrix(job) for _, job in pairs], functools.partial(transform, pairs))
        for task, job, launch in self._solos:
            if job.is_absent(memory):
                continue
            for phase in range(len(job.program.phases)):
                launch.run(memory, phase)
                if phase in matrix_phases(job.program):
                    transform([(task, job)], 0, matrix(job).view(task.geometry.local_shape))


class Batch:
    """Tasks compiled for a list of tensors. It can run on any list that its `watch` says fits."""

    def __init__(
        self, tasks: Sequence[Task], tensors: list[Tensor], labels: Sequence[str], backend: backends.Backend
    ) -> None:
        written = {
            task.tensors[x.name] for task in tasks for x in task.program.written if x.name in task.tensors
        }
        twins = {
            t.tensors["grad"]: t.tensors["weight"] for t in tasks if {"grad", "weight"} <= t.tensors.keys()
        }
        self.watch = Watch(tensors, labels, written, twins)
        self.watch.addresses(tensors)
        self._gates = [task.tensors.get("grad") for task in tasks]
        by_device = defaultdict(list)
        for task in tasks:
            by_device[tensors[next(iter(task.tensors.values()))].device].append(task)
        self.tasks: dict[torch.device, list[Task]] = dict(by_device)
        # An inference tensor could not be written once inference mode has ended.
        with torch.inference_mode(False):
            self._devices = [_Device(device, its, tensors, backend) for device, its in by_device.items()]

    def run(
        self,
        tensors: list[Tensor],
        groups: Groups = (),
        extras: Mapping[str, Any] | None = None,
        skip: Tensor | None = None,
        absent: Sequence[int] = (),
    ) -> None:
        """Whatever can be wrong is found before the first launch.

        A true `skip` writes nothing. `absent` lists tasks to leave out; their results are zero.
        """
        addresses = self.watch.addresses(tensors)
        if absent:
            gates = {self._gates[i] for i in absent}
            addresses = [ABSENT if i in gates else address for i, address in enumerate(addresses)]
            for results in self.results():
                results.zero_()
        for device in self._devices:
            device.numbers.refresh(groups, extras or {})
        if not known_to_skip(skip):
            for device in self._devices:
                device.run(tensors, addresses, groups, skip)

    def results(self) -> list[Tensor]:
        """For each device in `tasks`, the results of its tasks' reductions, in order."""
        return [device.results for device in self._devices]
