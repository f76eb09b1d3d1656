"""One device's share of a launch: its jobs, and the collectives and calls between their phases."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import backends
from ...backends.job import LAST_PHASE, Job, Memory, matrix_starts, result_starts
from ...backends.reference import widest_float
from ...backends.transfer import capturing, keep_for_replays, needs_pinning, upload
from ...rule.ir import Buffer
from ...rule.passes import CHECKED, Program
from ..params import Groups, Param
from ..ranks.all_reduces import AllReduce, all_reduces_of
from . import counts
from .calls import Context, GroupValues, context_of, read_group
from .executor import Bucket, Executor, TaskAndJob, batches_of
from .numbers import Numbers
from .pointers import Arguments
from .task import Task

SHARED_TENSORS = 3  # the options' vector, the reductions' results, and the calls' scratch


class Write(NamedTuple):
    """An entry in a step's log: the weights that a launcher was to write, and its `Memory.progress`."""

    params: Sequence[Param]
    progress: "array[int]"


class Run(NamedTuple):
    """What one run of a device's jobs holds between their phases."""

    memory: Memory
    contexts: dict[Param, Context]  # of the weights that have calls
    buckets: list[Bucket]  # of the main round


class _Round:
    """Weights that go through their phases together. Their calls use the scratch from `start` to `end`."""

    def __init__(
        self,
        weights: Iterable[tuple[Task, Job]],
        start: int,
        backend: str,
        device: torch.device,
        pauses: bool = True,
    ) -> None:
        """`pauses` is whether anything happens between the phases. If not, all of them are one launch."""
        self.params: list[Param] = []
        self._jobs: list[Job] = []
        calling, self.end = [], start
        for task, job in weights:
            if task.program.stops:
                job = job._replace(matrix=(job.matrix[0], self.end))
                self.end += matrix_starts(task.program, job.extents)[-1]
                calling.append(TaskAndJob(task, job))
            self.params.append(task.param)
            self._jobs.append(job)
        self._calling = [each.task.param for each in calling]
        self.executor = Executor(calling)
        self.launcher = backends.prepare(backend, self._jobs, device)
        self.reading_phases = max(len(job.program.phases) - 1 for job in self._jobs) if pauses else 0

    def is_absent(self, memory: Memory) -> bool:
        return all(job.is_absent(memory) for job in self._jobs)

    def write(self, memory: Memory, buckets: list[Bucket], log: list[Write]) -> None:
        """Stores new opaque state, and runs the phases that are left."""
        if buckets and any(bucket.new_state for bucket in buckets):
            log.append(Write(self._calling, array("q", [len(self._calling), 0])))  # all begun, none finished
            for bucket in buckets:
                bucket.commit()
        progress = array("q", [0, 0])
        log.append(Write(self.params, progress))
        self.launcher.run(memory._replace(progress=progress), LAST_PHASE if self.reading_phases else None)


class Device:
    """Runs its weights in rounds.

    Whole weights with calls get a round for each batch, and those rounds reuse one scratch, which bounds it.
    All other weights are the main round, so that sharded ones share their collectives.
    """

    def __init__(
        self, device: torch.device, tasks: dict[int, Task], shared: int, wanted: backends.Backend
    ) -> None:
        """The tasks' keys are their first places in the arguments. The shared tensors go from `shared` on."""
        self.device, self._shared = device, shared
        self.params = [task.param for task in tasks.values()]
        # Whether its kernels may still be using the CPU's memory when they have been launched.
        self.uses_host = needs_pinning(device) and any(x.signature.offloaded for x in tasks.values())
        self._numbers: list[tuple[int, Buffer]] = []
        self._number_starts: dict[tuple[int, Program], int] = {}
        self._result_size = 0
        jobs = list(map(self._job, tasks.values(), tasks))
        # Those that do more than run kernels.
        weights = [
            TaskAndJob(task, job)
            for task, job in zip(tasks.values(), jobs, strict=True)
            if task.program.stops or task.sharded
        ]
        self.numbers = Numbers(self._numbers, device)
        self.results = torch.zeros(self._result_size, dtype=widest_float(device), device=device)
        self._single_results = self._find_single_results(jobs) if self._result_size else None
        self._calling = [each for each in weights if each.task.program.stops]
        self.calls = bool(self._calling)
        self._callers = list(dict.fromkeys((task.param.group, task.program) for task, _ in self._calling))
        self._counting = [each for each in self._calling if each.task.program.counts]
        self._group_values: dict[tuple[int, Program], GroupValues] = {}
        self._seed = 0
        sharded = [each for each in weights if each.task.sharded]
        self._all_reduces = self._find_all_reduces(sharded) if sharded else {}
        self.communicates = bool(self._all_reduces) or any(each.task.sharded for each in self._calling)

        backend = backends.choose_validated(wanted, jobs, device)
        whole = [each for each in self._calling if not each.task.sharded]
        pairs = zip(tasks.values(), jobs, strict=True)
        main = (x for x in pairs if x[0].sharded or not x[0].program.stops) if whole else pairs
        self._main = _Round(main, 0, backend, device, pauses=self.communicates)
        batches = batches_of(whole, device) if whole else ()
        rounds = [_Round(batch, self._main.end, backend, device) for batch in batches]
        # Largest first, so that running out of memory happens before any weight has moved.
        self._rounds = sorted(rounds, key=lambda each: -each.end)
        self.reading_phases = self._main.reading_phases  # each is followed by `communicate`
        self.atomic = self._main.launcher.atomic and not self._calling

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
            (self._shared, self._number_starts[group, program]),
            (self._shared + 1, self._result_size),
            (self._shared + 2, 0),  # its round sets the offset
            bool(signature.offloaded),
        )
        if program.results:
            self._result_size += result_starts(program, job.extents)[-1]
        return job

    def _find_single_results(self, jobs: list[Job]) -> Tensor | None:
        """The indices of the results that are one number for a tensor, or None if all are."""
        if not any(each.level for program in {job.program for job in jobs} for each in program.results):
            return None
        indices = [
            job.results[1] + start
            for job in jobs
            for each, start in zip(job.program.results, result_starts(job.program, job.extents), strict=False)
            if not each.level
        ]
        return upload(torch.tensor(indices, dtype=torch.int64, device="cpu"), self.device)

    def tensor_results(self) -> Tensor:
        """The jobs' results, without those for each row, column or matrix."""
        if self._single_results is None:
            return self.results
        if capturing(self.device):
            keep_for_replays(self._single_results)
        return self.results[self._single_results]

    def _find_all_reduces(self, sharded: list[TaskAndJob]) -> dict[AllReduce, Tensor]:
        """Each all-reduce, with the indices of the results that it completes."""
        indices = defaultdict(list)
        for task, job in sharded:
            starts = result_starts(job.program, job.extents)
            for all_reduce, result in all_reduces_of(job.program, task.geometry):
                start = job.results[1] + starts[job.program.results.index(result)]
                indices[all_reduce].append(torch.arange(start, start + job.size(result.level), device="cpu"))
        return {all_reduce: upload(torch.cat(parts), self.device) for all_reduce, parts in indices.items()}

    def refresh(self, groups: Groups, numbers: Mapping[str, Any]) -> None:
        """Reads the options. A bad one raises."""
        self.numbers.refresh(groups, numbers)
        if self._calling:
            self._group_values = {
                (i, program): read_group(program, groups[i]) for i, program in self._callers
            }
        if self._counting:
            self._seed = numbers["seed"]
        if self.uses_host and capturing(self.device):
            raise RuntimeError(
                "a step with offload_state synchronizes with the GPU, so a CUDA graph cannot hold it. Step "
                "outside the graph, or keep the state on the device"
            )
        if self._counting and capturing(self.device):
            raise RuntimeError(
                f"the step of {self._counting[0].task.param.label} differs with its count, as a call() with "
                "`every` does, so a CUDA graph cannot hold it. Step outside the graph"
            )

    @property
    def counts(self) -> bool:
        """Whether a call depends on the step count, so that the host has to know if a step is skipped."""
        return bool(self._counting)

    def begin(self, arguments: Arguments, skip: Tensor | None) -> Run:
        """Allocates the scratch, and adds the shared tensors to the arguments."""
        if skip is not None:
            skip = skip.to(self.device, non_blocking=self.device.type != "cpu")
        memory = Memory(
            arguments.tensors, arguments.addresses, skip, array("q", [0, 0]), self.numbers.residues
        )
        shared = [self.numbers.tensor, self.results]
        if self._calling:
            size = next((each.end for each in self._rounds if not each.is_absent(memory)), self._main.end)
            # In a step that the device skips, the kernels leave the scratch unwritten, but the calls read it.
            allocate = torch.empty if skip is None or skip.is_cpu else torch.zeros
            shared.append(allocate(size, dtype=torch.uint8, device=self.device))
        for place, tensor in enumerate(shared, self._shared):
            memory.tensors[place], memory.addresses[place] = tensor, tensor.data_ptr()
        if self._all_reduces and capturing(self.device):
            keep_for_replays(*self._all_reduces.values())
        if not self._calling:
            return Run(memory, {}, [])
        contexts = self._contexts(memory)
        return Run(memory, contexts, self._main.executor.buckets(memory, contexts))

    def _contexts(self, memory: Memory) -> dict[Param, Context]:
        contexts, made = {}, {}
        for weight in self._calling:
            if not weight.job.is_absent(memory):
                param, program = weight.task.param, weight.task.program
                step = counts.read(weight.state("step", memory)) + 1 if program.counts else 0
                if (key := (param.group, program, step)) not in made:
                    made[key] = context_of(
                        program, self._group_values[param.group, program], step, self._seed
                    )
                contexts[param] = made[key]
        return contexts

    def run_reading_phase(self, run: Run, phase: int) -> None:
        """Runs a phase of the main round that writes no weight and no state."""
        if phase < self.reading_phases:
            self._main.launcher.run(run.memory, phase)

    def communicate(self, run: Run, phase: int) -> None:
        """Runs the all-reduces and the calls that follow that phase."""
        for each, indices in self._all_reduces.items():
            if each.phase == phase:
                partial = self.results.index_select(0, indices)
                self.results.index_copy_(0, indices, each.ranks.all_reduce(partial, each.op))
        self._main.executor.run(run.buckets, phase)

    def run_remaining_phases(self, run: Run, log: list[Write]) -> None:
        """Runs the other rounds and the rest of the main one, and notes in `log` how far that gets."""
        memory = run.memory
        for each in self._rounds:
            if not each.is_absent(memory):
                buckets = each.executor.buckets(memory, run.contexts)
                for phase in range(each.reading_phases):
                    each.launcher.run(memory, phase)
                    each.executor.run(buckets, phase)
                each.write(memory, buckets, log)
        self._main.write(memory, run.buckets, log)
        for weight in self._counting:
            # Only the device knows whether a weight that checks its own gradient has counted this step.
            if weight.task.param in run.contexts and CHECKED not in weight.task.program.named:
                counts.note(weight.state("step", memory), run.contexts[weight.task.param].step)
