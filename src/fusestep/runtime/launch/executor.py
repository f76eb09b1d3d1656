"""The executor of `call`: takes a stop's arguments from scratch, batches them, and puts the results back.

A sharded weight's arguments travel to one rank, its owner, and the results travel back. A weight that this
rank holds whole takes the same steps without that exchange.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...backends.job import MATRIX_DTYPES, Job, Memory, matrix_starts
from ...rule.ir import Buffer, Node
from ...rule.passes import CHECKED
from ...rule.stops import Skipped, Stop, source, work_of
from ..params import Param
from ..ranks.exchange import Exchange, Transfer
from ..ranks.geometry import Geometry
from .calls import Context, Values, dtype_of, run_calls, shape_of
from .task import WEIGHT, Task

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The elements of one batch. A CPU's should stay in its cache; a GPU's must fill its cores.
_BATCH_ON_CPU, _BATCH_ELSEWHERE = 1 << 20, 1 << 24
# torch multiplies a matrix of so few rows on one core, so a batch gets two (measured on an Intel Xeon).
_FEW_ROWS = 32


class TaskAndJob(NamedTuple):
    """One weight's task, and the job that runs it."""

    task: Task
    job: Job

    @property
    def batch_key(self) -> Hashable:
        """Equal for weights that may share a batch."""
        param, program, geometry = self.task.param, self.task.program, self.task.geometry
        return param.group, program, geometry.shard.shape, geometry.matrix_view, geometry.opaque

    def skipped(self, memory: Memory) -> Tensor | None:
        """Whether the step leaves this weight as it is, or None if it cannot."""
        if (checked := self.task.program.named.get(CHECKED)) is None:
            return memory.skip
        stays = ~self.job.tensor(checked, memory.tensors)[0].isfinite()
        return stays if memory.skip is None else stays | memory.skip

    def state(self, name: str, memory: Memory) -> Tensor:
        return memory.tensors[self.job.first + self.task.signature.places["state", name]]


class Bucket:
    """One step's view of weights that are alike and lie side by side in scratch, so one tensor covers them.

    A sharded weight is a bucket of its own. New opaque state waits here until `commit`.
    """

    def __init__(self, weights: list[TaskAndJob], context: Context, memory: Memory) -> None:
        self._weights, self.context, self._memory = weights, context, memory
        self.task, self._job = weights[0]
        geometry = self.task.geometry
        stacked = len(geometry.local_shape) - len(geometry.matrix_shape)
        matrices = math.prod(geometry.local_shape[:stacked])
        self.indices = [each.task.param.index for each in weights for _ in range(matrices)]  # one a matrix
        self.new_state: Values = {}

    @property
    def batch_key(self) -> Hashable:
        return self._weights[0].batch_key, self.context

    def scratch(self, buffer: Buffer) -> Tensor:
        program, (place, first) = self._job.program, self._job.matrix
        starts, dtype = matrix_starts(program, self._job.extents), MATRIX_DTYPES[buffer.storage]
        shape = self.task.geometry.shard_at(buffer.level).piece()[1]
        count, strides = len(self._weights), (starts[-1] // dtype.itemsize, 1)
        offset = (first + starts[program.matrices.index(buffer)]) // dtype.itemsize
        rows = self._memory.tensors[place].view(dtype).as_strided((count, math.prod(shape)), strides, offset)
        return rows.view(count, *shape)

    def read(self, stop: Stop, x: Node) -> Tensor:
        """This rank's part of an argument."""
        if x in stop.inputs:
            return self.scratch(stop.inputs[x])
        device = self.task.signature.device
        if x.args:  # an opaque slot that an earlier stop has assigned
            return self.new_state[x].to(device)
        stored = [weight.state(x.attr, self._memory).to(device) for weight in self._weights]
        return torch.stack(stored) if len(stored) > 1 else stored[0]

    def write(self, stop: Stop, x: Node, result: Tensor) -> None:
        if x in stop.outputs:
            scratch = self.scratch(stop.outputs[x])
            scratch.copy_(result.reshape(scratch.shape))  # free if the call has written there
        else:  # sharded weights all wait for the last phase, so offloaded state cannot wait on the device
            self.new_state[x] = result.cpu() if self._job.offloaded and self.task.sharded else result

    def commit(self) -> None:
        """Stores the new opaque state, unless the step is skipped."""
        for x in self.task.program.kept:
            if (result := self.new_state.get(source(x, self.context.skipped))) is not None:
                for weight, part in zip(self._weights, result.chunk(len(self._weights)), strict=True):
                    stored = weight.state(x.attr, self._memory)
                    new, skip = part.reshape(stored.shape).to(stored.device), weight.skipped(self._memory)
                    stored.copy_(new if skip is None else torch.where(skip.to(stored.device), stored, new))


_Batched = TypeVar("_Batched", TaskAndJob, Bucket)


def batches_of(items: Iterable[_Batched], device: torch.device) -> Iterator[list[_Batched]]:
    """Those that are alike, in lists of a bounded number of elements."""
    by_key: dict[Hashable, list[_Batched]] = defaultdict(list)
    for item in items:
        by_key[item.batch_key].append(item)
    for alike in by_key.values():
        length = _batch_length(alike[0].task.geometry, device)
        yield from (alike[start : start + length] for start in range(0, len(alike), length))


def _batch_length(geometry: Geometry, device: torch.device) -> int:
    shapes = [geometry.shard.shape, *(geometry.opaque_shard(name).shape for name, _ in geometry.opaque)]
    limit = _BATCH_ON_CPU if device.type == "cpu" else _BATCH_ELSEWHERE
    few_rows = len(geometry.matrix_shape) > 1 and geometry.matrix_shape[0] <= _FEW_ROWS
    least = 2 if few_rows and not geometry.opaque else 1
    return max(least, limit // max(1, sum(map(math.prod, shapes))))


def _present(nodes: Iterable[Node], geometry: Geometry) -> list[Node]:
    """Without the opaque slots that the weight lacks."""
    return [x for x in nodes if shape_of(x, geometry) is not None]


def _run_batch(stop: Stop, batch: list[Bucket], arguments: list[Values], scratch: Values) -> list[Values]:
    """Runs the calls once for all of the buckets. `arguments` has each one's whole matrices."""
    task, counts = batch[0].task, [len(bucket.indices) for bucket in batch]
    joined = {}
    for x in arguments[0]:
        shape = shape_of(x, task.geometry) or ()
        parts = [its[x].reshape(count, *shape) for its, count in zip(arguments, counts, strict=True)]
        joined[x] = torch.cat(parts) if len(parts) > 1 else parts[0]
    indices = [index for bucket in batch for index in bucket.indices]
    results = run_calls(stop, task, indices, joined, batch[0].context, scratch)
    if len(batch) == 1:
        return [results]
    split = {x: result.split(counts) for x, result in results.items()}
    return [{x: each[i] for x, each in split.items()} for i in range(len(batch))]


def plan_exchange(
    mesh: DeviceMesh, weights: Sequence[tuple[Geometry, Stop, Skipped, torch.dtype]]
) -> Exchange[Node]:
    """The exchange of one stop's arguments and results, for each of some weights with its dtype."""
    arguments: list[Transfer[Node]] = []
    results: list[Transfer[Node]] = []
    for i, (geometry, stop, skipped, dtype) in enumerate(weights):
        work = work_of(stop, skipped)
        for nodes, transfers in ((work.arguments, arguments), (work.results, results)):
            for x in _present(nodes, geometry):
                shard = geometry.opaque_shard(x.attr) if x.op == "kept" else geometry.shard_at(x.level)
                transfers.append(Transfer(i, x, shard, dtype_of(x, stop, dtype)))
    return Exchange([geometry for geometry, *_ in weights], mesh, arguments, results)


class Executor:
    """Runs the calls of some weights, whose matrices follow one another in scratch."""

    def __init__(self, weights: Sequence[TaskAndJob]) -> None:
        self._weights = [each for each in weights if all(each.task.geometry.shard.shape)]
        self._plan_exchange = functools.lru_cache(maxsize=64)(plan_exchange)

    def buckets(self, memory: Memory, contexts: Mapping[Param, Context]) -> list[Bucket]:
        """For one step. `contexts` has only the weights that take part in it."""
        buckets = []
        for context, run in itertools.groupby(self._weights, lambda each: contexts.get(each.task.param)):
            if context is not None:
                weights = list(run)
                parts = [[each] for each in weights] if weights[0].task.sharded else [weights]
                buckets += [Bucket(part, context, memory) for part in parts]
        return buckets

    def run(self, buckets: Sequence[Bucket], phase: int) -> None:
        """Runs the calls that come after a phase, with one exchange for each mesh."""
        by_mesh: dict[DeviceMesh | None, dict[Bucket, Stop]] = defaultdict(dict)
        for bucket in buckets:
            mesh = bucket.task.geometry.shard.mesh if bucket.task.sharded else None
            for stop in bucket.task.program.stops:
                if stop.phase == phase:
                    by_mesh[mesh][bucket] = stop
        for mesh, stops in by_mesh.items():
            for bucket, x, result in (
                self._run_here(stops) if mesh is None else self._run_at_owners(stops, mesh)
            ):
                bucket.write(stops[bucket], x, result)

    def _run_here(self, stops: dict[Bucket, Stop]) -> Iterator[tuple[Bucket, Node, Tensor]]:
        for bucket, stop in stops.items():
            nodes = _present(work_of(stop, bucket.context.skipped).arguments, bucket.task.geometry)
            scratch = {x: bucket.scratch(buffer) for x, buffer in stop.outputs.items() if x.args[0].attr.out}
            (results,) = _run_batch(stop, [bucket], [{x: bucket.read(stop, x) for x in nodes}], scratch)
            yield from ((bucket, x, result) for x, result in results.items())

    def _run_at_owners(
        self, stops: dict[Bucket, Stop], mesh: DeviceMesh
    ) -> Iterator[tuple[Bucket, Node, Tensor]]:
        buckets = list(stops)
        described = tuple(
            (each.task.geometry, stop, each.context.skipped, each.task.signature.spec(WEIGHT).dtype)
            for each, stop in stops.items()
        )
        exchange = self._plan_exchange(mesh, described)
        home = buckets[0].task.signature.device
        device = exchange.device_for(home)

        def read(i: int, x: Node) -> Tensor:
            return buckets[i].read(stops[buckets[i]], x)

        def compute(arguments: dict[int, Values]) -> dict[int, Values]:
            places = {buckets[i]: i for i in arguments}
            results: dict[int, Values] = {}
            for batch in batches_of(places, device):
                its = [places[bucket] for bucket in batch]
                computed = _run_batch(stops[batch[0]], batch, [arguments[i] for i in its], {})
                results.update(zip(its, computed, strict=True))
            return results

        for i, x, piece in exchange.run(read, compute, device):
            # Opaque state is held until the last phase. As a view, it would hold the whole message too.
            yield buckets[i], x, piece[None].to(home, copy=True) if x.op == "kept" else piece
