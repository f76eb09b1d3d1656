"""The streaming limit: one pass that reads and writes an optimizer's tensors, and computes nothing."""

import functools
import operator
from collections.abc import Callable

from torch import Tensor

from ..formats.floats import read
from ..rule import ir
from ..rule.ir import Buffer, Level
from ..rule.passes import Program, split
from ..rule.trace import number
from ..rule.value import Value, convert, reinterpret
from ..runtime.batch import Batch, Task
from ..runtime.explain import task_of
from ..runtime.members import Planner
from ..runtime.optimizer import Optimizer


def _bits(buffer: Buffer) -> Value:
    return reinterpret(read(buffer), "i32") if buffer.dtype == "f32" else read(buffer)


def _stream(program: Program, names: set[str]) -> Program:
    large = [x for x in program.buffers if x.name in names and x.level in (Level.ELEMENT, Level.BLOCK)]
    # A zero that the compiler cannot see keeps every load and store alive, and every value as it is.
    zero = convert(number("zero"), "i32")
    change = functools.reduce(operator.and_, (_bits(x) for x in large if x not in program.written), zero)
    stores = []
    for buffer in filter(program.written.__contains__, large):
        bits = (_bits(buffer) ^ (change if buffer.level == Level.ELEMENT else zero))._node
        stores.append((buffer, ir.node("bitcast", bits, dtype="f32") if buffer.dtype == "f32" else bits))
    return split(tuple(stores))


def streaming_step(optimizer: Optimizer) -> Callable[[], None]:
    """For an optimizer that has stepped. It uses the same memory, vectors and threads, and no checks."""
    members, grads = optimizer._engine.with_gradients(optimizer)
    planner, tasks = Planner(optimizer), []
    tensors: list[Tensor] = []
    for member, grad in zip(members, grads, strict=True):
        named = {"weight": member.param, "grad": grad, **optimizer.state[member.param]}
        task = task_of(member, planner.spec(member))
        program = _stream(task.program, set(named))
        used = [x.name for x in program.buffers if x.name in named]
        tasks.append(Task(program, task.geometry, {name: len(tensors) + i for i, name in enumerate(used)}))
        tensors += [named[name] for name in used]
    batch = Batch(tasks, tensors, ["a streamed tensor"] * len(tensors), optimizer._engine.settings.backend)
    addresses = batch.watch.addresses(tensors)
    batch.watch.addresses = lambda tensors: addresses  # type: ignore[method-assign]
    return lambda: batch.run(tensors, extras={"zero": 0})
