"""One device's share of a launch: its jobs, and what happens between their phases."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import backends
from ...backends.job import LAST_PHASE, Job, Launcher, Memory, matrix_starts, result_starts
from ...backends.reference import widest_float
from ...backends.transfer import capturing, keep_for_replays, upload
from ...rule.ir import Buffer
from ...rule.passes import Program
from ..params import Groups, Param
from ..ranks.all_reduces import AllReduce, all_reduces_of
from . import counts, owners
from .calls import Context, Site, context_of, readings_of
from .numbers import Numbers
from .pointers import Arguments
from .rounds import Round, batches_of
from .task import Task

SHARED_TENSORS = 3  # numbers, results and matrices


class Write(NamedTuple):
    """A run that writes weights and state: its weights in order, and its `Memory.progress`."""

    params: Sequence[Param]
    progress: "array[int]"


@dataclass
class Run:
    """What one run of a device's jobs holds between their phases."""

    memory: Memory
    contexts: dict[Param, Context] = field(default_factory=dict)  # of the weights that have calls
    renewed: owners.Renewed = field(default_factory=dict)


class Device:
    def __init__(
        self, device: torch.device, tasks: list[tuple[Task, int]], shared: int, wanted: backends.Backend
    ) -> None:
        """Each task comes with its first place in the arguments. The shared tensors go from `shared` on."""
        self.device, self._shared = device, shared
        self.params = [task.param for task, _ in tasks]
        self._numbers: list[tuple[int, Buffer]] = []
        self._number_starts: dict[tuple[int, Program], int] = {}
        self._result_size = self._shard_size = 0
        sites = [Site(task, self._job(task, first)) for task, first in tasks]
        self.numbers = Numbers(self._numbers, device)
        self.results = torch.zeros(self._result_size, dtype=widest_float(device), device=device)
        self._calling = [site for site in sites if site.task.program.stops]
        self._callers = list(dict.fromkeys((task.param.group, task.program) for task, _ in self._calling))
        self._counting = [site for site in self._calling if site.task.program.counts]
        self._readings: dict[tuple[int, Program], Any] = {}

        self._joins = self._find_joins([site for site in sites if site.task.sharded])
        self._sharded = [site for site in self._calling if site.task.sharded]
        self._meetings = owners.meetings_of(self._sharded)
        backend = backends.settle(wanted, [job for _, job in sites], device)
        whole = [site for site in self._calling if not site.task.sharded]
        rounds = [Round(batch, self._shard_size, backend, device) for batch in batches_of(whole, device)]
        # Largest first, so that a lack of memory shows before anything has moved.
        self._rounds = sorted(rounds, key=lambda each: -each.end)
        together = [site for site in sites if site.task.sharded or not site.task.program.stops]
        self._together = [task.param for task, _ in together]
        self._launcher = backends.prepare(backend, [job for _, job in together], device)
        self.communicates = bool(self._joins or self._meetings)
        # The phases that only read, if the runtime has work between them.
        self.reading_phases = (
            max(len(job.program.phases) - 1 for _, job in together) if self.communicates else 0
        )
        self.atomic = self._launcher.atomic and not self._calling

    def _job(self, task: Task, first: int) -> Job:
        program, signature, group = task.program, task.signature, task.param.group
        if (group, program) not in self._number_starts:
            self._number_starts[group, program] = len(self._numbers)
            self._numbers += [(group, buffer) for buffer in program.numbers]
        job = Job(
            program,
            signature.extents,
            {**task.geometry.facts, **signature.facts, "parameter": task.param.index},
            signature.ndim,
            first,
            numbers=(self._shared, self._number_starts[group, program]),
            results=(self._shared + 1, self._result_size),
            matrix=(self._shared + 2, self._shard_size),
        )
        self._result_size += result_starts(program, job.extents)[-1]
        if task.sharded:  # the rounds' matrices come after these
            self._shard_size += matrix_starts(program, job.extents)[-1]
        return job

    def _find_joins(self, sharded: list[Site]) -> dict[AllReduce, Tensor]:
        """Each all-reduce, with the places of the results that it completes."""
        places = defaultdict(list)
        for task, job in sharded:
            starts = result_starts(job.program, job.extents)
            for join, result in all_reduces_of(job.program, task.geometry):
                start = job.results[1] + starts[job.program.results.index(result)]
                places[join].append(torch.arange(start, start + job.size(result.level), device="cpu"))
        return {join: upload(torch.cat(parts), self.device) for join, parts in places.items()}

    def refresh(self, groups: Groups, settings: Mapping[str, Any]) -> None:
        """Reads the options. A bad one raises."""
        self.numbers.refresh(groups, settings)
        if self._calling:
            self._readings = {(i, program): readings_of(program, groups[i]) for i, program in self._callers}
        if self._counting and capturing(self.device):
            raise RuntimeError(
                f"the step of {self._counting[0].task.param.label} differs with its count, as a call() with "
                "`every` does, so a CUDA graph cannot hold it. Step outside the graph"
            )

    @property
    def counts(self) -> bool:
        """Whether the host has to know which steps are taken."""
        return bool(self._counting)

    def begin(self, arguments: Arguments, skip: Tensor | None) -> Run:
        """Adds the shared tensors to the arguments. Whatever else a run allocates is torch's own."""
        if skip is not None:
            skip = skip.to(self.device, non_blocking=self.device.type != "cpu")
        memory = Memory(
            arguments.tensors, arguments.addresses, skip, array("q", [0, 0]), self.numbers.residues
        )
        shared = [self.numbers.tensor, self.results]
        if self._calling:
            size = next((each.end for each in self._rounds if not each.is_absent(memory)), self._shard_size)
            # Kernels that skip a step fill in nothing, and its calls run all the same.
            allocate = torch.empty if skip is None or skip.is_cpu else torch.zeros
            shared.append(allocate(size, dtype=torch.uint8, device=self.device))
        for place, tensor in enumerate(shared, self._shared):
            memory.tensors[place], memory.addresses[place] = tensor, tensor.data_ptr()
        if self._joins and capturing(self.device):
            keep_for_replays(*self._joins.values())
        return Run(memory, self._contexts(memory) if self._calling else {})

    def _contexts(self, memory: Memory) -> dict[Param, Context]:
        """Weights that have equal ones share one."""
        contexts, made = {}, {}
        for site in self._calling:
            if not site.job.is_absent(memory):
                param, program = site.task.param, site.task.program
                step = counts.read(site.state("step", memory)) + 1 if program.counts else 0
                if (key := (param.group, program, step)) not in made:
                    made[key] = context_of(program, self._readings[param.group, program], step)
                contexts[param] = made[key]
        return contexts

    def read(self, run: Run, phase: int) -> None:
        if phase < self.reading_phases:
            self._launcher.run(run.memory, phase)

    def communicate(self, run: Run, phase: int) -> None:
        for join, places in self._joins.items():
            if join.phase == phase:
                partial = self.results.index_select(0, places)
                self.results.index_copy_(0, places, join.ranks.all_reduce(partial, join.op))
        for when, meeting in self._meetings:
            if when == phase:
                meeting.run(run.memory, run.contexts, run.renewed)

    def write(self, run: Run, log: list[Write]) -> None:
        """Runs what is left of every job, and notes in `log` how far that gets."""
        memory = run.memory
        for each in self._rounds:
            if not each.is_absent(memory):
                if batches := each.read(memory, run.contexts):
                    _log_begun(each.params, log)
                for batch in batches:
                    batch.keep()
                _run_logged(each.launcher, each.params, memory, LAST_PHASE, log)
        if run.renewed:
            _log_begun([site.task.param for site in self._sharded], log)
            owners.keep(self._sharded, memory, run.contexts, run.renewed)
        _run_logged(self._launcher, self._together, memory, LAST_PHASE if self.communicates else None, log)
        for site in self._counting:
            if site.task.param in run.contexts:
                counts.note(site.state("step", memory), run.contexts[site.task.param].step)


def _log_begun(params: list[Param], log: list[Write]) -> None:
    log.append(Write(params, array("q", [len(params), 0])))


def _run_logged(
    launcher: Launcher, params: list[Param], memory: Memory, phase: int | None, log: list[Write]
) -> None:
    progress = array("q", [0, 0])
    log.append(Write(params, progress))
    launcher.run(memory._replace(progress=progress), phase)
