"""Runs the torch functions that a rule passes to `call`, on one batch of whole matrices."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...backends.job import MATRIX_DTYPES, shape_at
from ...rule import ir
from ...rule.calls import (
    Argument,
    Call,
    Constant,
    GroupArgument,
    Seed,
    StepCount,
    TensorArgument,
    WeightIndex,
)
from ...rule.ir import Level, Node
from ...rule.passes import Program
from ...rule.stops import Skipped, Stop, source, work_of
from ..ranks.geometry import Geometry, extents_of
from .task import WEIGHT, Task

_FEATURE = "call()"

# Tensors that calls take or return. An opaque slot that the weight lacks has no entry.
Values = dict[Node, Tensor]
GroupValues = Mapping[GroupArgument, Any]


@dataclass(frozen=True, eq=False)
class Context:
    """What calls get in one step, beside tensors. Weights with equal contexts share one object."""

    group_values: GroupValues
    step: int  # 0 if no call asks for it
    seed: int  # likewise
    skipped: Skipped


def read_group(program: Program, group: Mapping[str, Any]) -> GroupValues:
    """Reads and checks what a program's calls take from a parameter group."""
    calls: list[Call] = [each.attr for each in program.calls]
    values = {x: x.of(group) for call in calls for x in call.leaves if isinstance(x, GroupArgument)}
    for call in calls:
        if call.every is not None:
            _schedule(call, values)
    return values


def _schedule(call: Call, values: GroupValues) -> Callable[[int], Any]:
    """Whether a call with `every` runs, by the step count."""
    assert call.every is not None
    period = call.every.value if isinstance(call.every, Constant) else values[call.every]
    if callable(period):
        return period  # type: ignore[no-any-return]
    if isinstance(period, str | None) or not 1 <= period < math.inf or period % 1:
        raise ValueError(f"{call.name}() is to run every {period!r} steps, which is no positive whole number")
    return lambda step: (step - 1) % int(period) == 0


def context_of(program: Program, values: GroupValues, step: int, seed: int) -> Context:
    periodic = (x for x in program.calls if x.attr.every is not None)
    return Context(values, step, seed, frozenset(x for x in periodic if not _schedule(x.attr, values)(step)))


def seed_of(seed: int, index: int, step: int) -> int:
    """`w.seed`, of 64 bits. Resumed runs rest on it staying as it is."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index} {step}".encode()).digest()[:8], "little")


def shape_of(x: Node, geometry: Geometry) -> tuple[int, ...] | None:
    """The shape of an argument or a result for one matrix; None for an opaque slot that the weight lacks."""
    if x.op == "kept":
        return dict(geometry.opaque).get(x.attr)
    if x.level == Level.ELEMENT:
        return geometry.matrix_shape
    return shape_at(x.level, extents_of(geometry.matrix_shape, geometry.matrix_view))[1:]


def dtype_of(x: Node, stop: Stop, weight_dtype: torch.dtype) -> torch.dtype:
    if x.op == "kept":
        return torch.promote_types(weight_dtype, torch.float32)
    return MATRIX_DTYPES[(stop.inputs[x] if x in stop.inputs else stop.outputs[x]).storage]


def _resolve(
    argument: Argument, tensors: list[Tensor | None], indices: Sequence[int], context: Context
) -> Any:
    match argument:
        case TensorArgument():
            return tensors[argument.place]
        case GroupArgument():
            return context.group_values[argument]
        case Constant():
            return argument.value
        case StepCount():
            return context.step
        case WeightIndex():
            return list(indices)
        case Seed():
            return [seed_of(context.seed, index, context.step) for index in indices]
    return [_resolve(each, tensors, indices, context) for each in argument]


def _invoke(
    call: Call, tensors: list[Tensor | None], indices: Sequence[int], context: Context, out: Tensor | None
) -> list[Any]:
    given = [x for x in tensors if x is not None]
    versions = [_torch.version(x, _FEATURE) for x in given]
    keywords = {} if out is None else {"out": out}
    returned = call.function(*_resolve(call.arguments, tensors, indices, context), **keywords)
    if versions != [_torch.version(x, _FEATURE) for x in given]:
        raise RuntimeError(f"{call.name}() has changed an argument in place. Have it return a new tensor")
    if call.results is not None and not (
        isinstance(returned, tuple | list) and len(returned) == call.results
    ):
        raise RuntimeError(f"{call.name}() is to return a sequence of {call.results} results")
    # A result that is a view of an argument is copied, because another result may overwrite that memory.
    storages = {x.untyped_storage().data_ptr() for x in given}
    return [
        x.clone() if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in storages else x
        for x in ([returned] if call.results is None else returned)
    ]


def _out_for(calls: Sequence[Node], task: Task, count: int, scratch: Values, device: torch.device) -> Tensor:
    """Where the first of `calls` is to write. A result's scratch may hold an argument until that is read."""
    output, shape = ir.node("output", calls[0], attr=0), (count, *task.geometry.matrix_shape)
    if output in scratch and all(x.op == "kept" for each in calls for x in each.args):
        return scratch[output].reshape(shape)
    return torch.empty(
        shape, dtype=MATRIX_DTYPES["u16" if output.dtype == "i32" else output.dtype], device=device
    )


def _without_autocast(kind: str) -> contextlib.AbstractContextManager[object]:
    return (
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
    )


def run_calls(
    stop: Stop, task: Task, indices: Sequence[int], arguments: Values, context: Context, scratch: Values
) -> Values:
    """The results of a stop's calls, for matrices like those of `task`, of the weights with these `indices`.

    `scratch` has the memory that results will be copied to, if this rank has it whole.
    """
    work, values, count = work_of(stop, context.skipped), dict(arguments), len(indices)
    device = next((x.device for x in arguments.values()), task.signature.device)
    for i, node in enumerate(work.calls):
        tensors = [values.get(source(x, context.skipped)) for x in node.args]
        out = _out_for(work.calls[i:], task, count, scratch, device) if node.attr.out else None
        with _without_autocast(task.signature.device.type):
            results = _invoke(node.attr, tensors, indices, context, out)
        for x in work.results:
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
            if shape is not None:
                values[x] = result.to(dtype_of(x, stop, task.signature.spec(WEIGHT).dtype))
    return {x: values[x] for x in work.results if x in values}
