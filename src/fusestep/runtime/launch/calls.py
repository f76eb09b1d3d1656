"""Runs the torch code that a rule asks for with `call`, on one batch of whole matrices."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ...backends.job import MATRIX_DTYPES, Job, Memory
from ...rule.calls import Argument, Call, Constant, Operand, Reading
from ...rule.ir import Node
from ...rule.passes import Program
from ...rule.stops import Idle, Stop, source, work_of
from ..ranks.geometry import Geometry
from .task import Task

# The elements of one batch. A CPU's should stay in its cache; a GPU's must fill its cores.
_BATCH_ON_CPU, _BATCH_ELSEWHERE = 1 << 20, 1 << 24
_FEW_ROWS = 32  # torch gives a product of such a matrix to one core, so a batch has two (Intel Xeon)
_FEATURE = "call()"

Values = dict[Node, Tensor | None]


class Context(NamedTuple):
    """What the calls of some weights get in one step, beside tensors."""

    readings: Mapping[Reading, Any]
    step: int  # 0 if no call asks for it
    idle: Idle


def readings_of(program: Program, group: Mapping[str, Any]) -> dict[Reading, Any]:
    """Checks and reads a group's options for a program's calls."""
    calls: list[Call] = [each.attr for each in program.calls]
    readings = {x: x.of(group) for call in calls for x in call.leaves if isinstance(x, Reading)}
    for call in calls:
        if call.every is not None:
            _period(call, readings)
    return readings


def _period(call: Call, readings: Mapping[Reading, Any]) -> int:
    assert call.every is not None
    period = call.every.value if isinstance(call.every, Constant) else readings[call.every]
    if isinstance(period, str | None) or not 1 <= period < math.inf or period % 1:
        raise ValueError(f"{call.name}() is to run every {period!r} steps, which is no positive whole number")
    return int(period)


def context_of(program: Program, readings: Mapping[Reading, Any], step: int) -> Context:
    periodic = (x for x in program.calls if x.attr.every is not None)
    return Context(readings, step, frozenset(x for x in periodic if (step - 1) % _period(x.attr, readings)))


class Site(NamedTuple):
    """A weight whose program has stops."""

    task: Task
    job: Job

    @property
    def kind(self) -> Hashable:
        """Equal for weights that may share a batch."""
        geometry = self.task.geometry
        return (
            self.task.param.group,
            self.task.program,
            geometry.shard.shape,
            geometry.matrix_view,
            geometry.opaque,
        )

    def batch_length(self, device: torch.device) -> int:
        """How many weights of this kind make a batch."""
        geometry = self.task.geometry
        shapes = [geometry.shard.shape, *(geometry.opaque_shard(name).shape for name, _ in geometry.opaque)]
        limit = _BATCH_ON_CPU if device.type == "cpu" else _BATCH_ELSEWHERE
        few_rows = len(geometry.matrix_shape) > 1 and geometry.matrix_shape[0] <= _FEW_ROWS
        least = 2 if few_rows and not geometry.opaque else 1
        return max(least, limit // max(1, sum(map(math.prod, shapes))))

    def state(self, name: str, memory: Memory) -> Tensor:
        return memory.tensors[self.job.first + self.task.signature.places["state", name]]

    def keep(self, name: str, new: Tensor, memory: Memory) -> None:
        stored = self.state(name, memory)
        new = new.reshape(stored.shape)
        stored.copy_(new if memory.skip is None else torch.where(memory.skip, stored, new))


def shape_of(x: Node, geometry: Geometry) -> tuple[int, ...] | None:
    """Of one matrix's part of a call's argument or result; None for an opaque slot that the weight lacks."""
    return dict(geometry.opaque).get(x.attr) if x.op == "kept" else geometry.matrix_shape


def dtype_of(x: Node, stop: Stop, wide: torch.dtype) -> torch.dtype:
    if x.op == "kept":
        return wide
    return MATRIX_DTYPES[(stop.inputs[x] if x in stop.inputs else stop.outputs[x]).storage]


def wide_dtype(task: Task) -> torch.dtype:
    """That of opaque slots."""
    return torch.promote_types(
        task.signature.operands[task.signature.places["weight", ""]].spec.dtype, torch.float32
    )


def _filled(argument: Argument, tensors: list[Tensor | None], context: Context) -> Any:
    if isinstance(argument, tuple):
        return [_filled(each, tensors, context) for each in argument]
    if isinstance(argument, Operand):
        return tensors[argument.place]
    if isinstance(argument, Reading):
        return context.readings[argument]
    return argument.value if isinstance(argument, Constant) else context.step


def _results(call: Call, tensors: list[Tensor | None], context: Context) -> list[Any]:
    given = [x for x in tensors if x is not None]
    versions = [_torch.version(x, _FEATURE) for x in given]
    returned = call.function(*_filled(call.arguments, tensors, context))
    if versions != [_torch.version(x, _FEATURE) for x in given]:
        raise RuntimeError(f"{call.name}() has changed an argument in place. Have it return a new tensor")
    if call.results is not None and not (
        isinstance(returned, tuple | list) and len(returned) == call.results
    ):
        raise RuntimeError(f"{call.name}() is to return a sequence of {call.results} results")
    # An argument's memory may be overwritten before a result that is a view of it has been read.
    storages = {x.untyped_storage().data_ptr() for x in given}
    return [
        x.clone() if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in storages else x
        for x in ([returned] if call.results is None else returned)
    ]


def perform(stop: Stop, task: Task, count: int, taken: Values, context: Context) -> Values:
    """The values that a stop gives, for `count` matrices like those of `task`."""
    work, values = work_of(stop, context.idle), dict(taken)
    for node in work.calls:
        with torch.autocast(task.signature.device.type, enabled=False):
            results = _results(node.attr, [values[source(x, context.idle)] for x in node.args], context)
        for x in work.given:
            output = x.args[0] if x.op == "kept" else x
            if output.args[0] is not node:
                continue
            result, shape = results[output.attr], shape_of(x, task.geometry)
            found = tuple(result.shape) if isinstance(result, Tensor) else result
            if found != (needed := None if shape is None else (count, *shape)):
                slot = f"state.{x.attr} of " if x.op == "kept" else ""
                raise RuntimeError(
                    f"{node.attr.name}() has returned {found} for {slot}"
                    f"{task.param.label}, where the shape {needed} is needed"
                )
            values[x] = None if shape is None else result.to(dtype_of(x, stop, wide_dtype(task)))
    return {x: values[x] for x in work.given}
