"""Weights that this rank holds whole go through their calls in rounds, which share one scratch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ... import backends
from ...backends.job import Memory, matrix_starts
from ...rule.ir import Buffer, Node
from ...rule.stops import Stop, source, work_of
from ..params import Param
from .calls import Context, Site, Values, perform, shape_of


class _Batch:
    """Neighbours in a round that are in the step, and have the same context."""

    def __init__(self, sites: list[Site], context: Context, memory: Memory) -> None:
        self._sites, self._context, self._memory = sites, context, memory
        self._task, self._job = sites[0]
        geometry = self._task.geometry
        self._count = len(sites) * math.prod(geometry.shard.shape) // math.prod(geometry.matrix_shape)
        self._renewed: Values = {}

    def _matrices(self, buffer: Buffer) -> Tensor:
        """A view with a row for each weight."""
        first = self._job.tensor(buffer, self._memory.tensors)
        stride = matrix_starts(self._job.program, self._job.extents)[-1] // first.itemsize
        rows = first.as_strided((len(self._sites), len(first)), (stride, 1))
        return torch.unflatten(rows, 1, (-1, *self._task.geometry.matrix_shape))

    def _taken(self, stop: Stop, x: Node) -> Tensor | None:
        if x in stop.inputs:
            return self._matrices(stop.inputs[x]).flatten(0, 1)
        if x.args or (shape := shape_of(x, self._task.geometry)) is None:
            return self._renewed.get(x)
        stored = [site.state(x.attr, self._memory) for site in self._sites]
        return (torch.stack(stored) if len(stored) > 1 else stored[0]).view(self._count, *shape)

    def stop_at(self, stop: Stop) -> None:
        taken = {x: self._taken(stop, x) for x in work_of(stop, self._context.idle).taken}
        for x, value in perform(stop, self._task, self._count, taken, self._context).items():
            if x in stop.outputs and value is not None:
                self._matrices(stop.outputs[x]).copy_(value.unflatten(0, (len(self._sites), -1)))
            else:
                self._renewed[x] = value

    def keep(self) -> None:
        for x in self._task.program.kept:
            if (value := self._renewed.get(source(x, self._context.idle))) is not None:
                for site, new in zip(self._sites, value.chunk(len(self._sites)), strict=True):
                    site.keep(x.attr, new, self._memory)


class Round:
    """Weights of one kind. Their matrices lie side by side in the scratch, from the byte `start` on."""

    def __init__(self, sites: list[Site], start: int, backend: str, device: torch.device) -> None:
        self._program = sites[0].task.program
        size = matrix_starts(self._program, sites[0].job.extents)[-1]
        self.sites = [
            Site(task, job._replace(matrix=(job.matrix[0], start + i * size)))
            for i, (task, job) in enumerate(sites)
        ]
        self.end = start + len(sites) * size
        self.params = [site.task.param for site in sites]
        self.launcher = backends.prepare(backend, [site.job for site in self.sites], device)

    def is_absent(self, memory: Memory) -> bool:
        return all(site.job.is_absent(memory) for site in self.sites)

    def read(self, memory: Memory, contexts: Mapping[Param, Context]) -> list[_Batch]:
        """Runs all but the last phase. The batches that it returns have new opaque state to `keep`."""
        alike = itertools.groupby(self.sites, lambda site: id(contexts.get(site.task.param)))
        runs = [list(sites) for _, sites in alike] if all(self.sites[0].job.extents) else []
        batches = [
            _Batch(run, contexts[run[0].task.param], memory) for run in runs if run[0].task.param in contexts
        ]
        stops = {stop.phase: stop for stop in self._program.stops}
        for phase in range(len(self._program.phases) - 1):
            self.launcher.run(memory, phase)
            if phase in stops:
                for batch in batches:
                    batch.stop_at(stops[phase])
        return batches if self._program.kept else []


def batches_of(sites: Sequence[Site], device: torch.device) -> Iterator[list[Site]]:
    kinds: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        kinds[site.kind].append(site)
    for alike in kinds.values():
        length = alike[0].batch_length(device)
        yield from (alike[start : start + length] for start in range(0, len(alike), length))
