"""The streaming limit: one pass that reads and writes an optimizer's tensors, and computes nothing."""

import functools
import operator
from collections.abc import Callable

from torch import Tensor

from ..formats.floats import read
from ..rule import ir
from ..rule.ir import Buffer, Level
from ..rule.passes import Program, split
from ..rule.trace import setting
from ..rule.value import Value, convert, reinterpret
from .launch.cache import bind_once
from .launch.pointers import Inputs
from .launch.task import GRAD, WEIGHT, Name, make_task
from .optimizer import Optimizer
from .weights.plan import Planner


def _bits(buffer: Buffer) -> Value:
    return reinterpret(read(buffer), "i32") if buffer.dtype == "f32" else read(buffer)


def _stream(program: Program) -> Program:
    large = [each for each in program.tensors if each.level in (Level.ELEMENT, Level.BLOCK)]
    # A zero that the compiler cannot see keeps every load and store alive, and every value as it is.
    mask = convert(setting("mask"), "i32")
    change = functools.reduce(operator.and_, (_bits(x) for x in large if x not in program.written), mask)
    stores = []
    for buffer in filter(program.written.__contains__, large):
        bits = (_bits(buffer) ^ (change if buffer.level == Level.ELEMENT else mask))._node
        stores.append((buffer, ir.node("bitcast", bits, dtype="f32") if buffer.dtype == "f32" else bits))
    return split(tuple(stores))


def streaming_step(optimizer: Optimizer, mask: int = 0) -> Callable[[], None]:
    """For an optimizer that has stepped. It uses the same memory, vectors and threads, and no checks.

    A `mask` other than 0 shows that it moves the bytes: it flips those bits where the gradient has them.
    """
    opt = optimizer._view()
    params, grads = optimizer._engine.stepper(opt).param_list.with_gradients()
    planner, tasks, tensors = Planner(opt), [], []
    for param, grad in zip(params, grads, strict=True):
        plan = planner.plan(param)
        named: dict[Name, Tensor] = {WEIGHT: param.tensor, GRAD: grad}
        named |= {("state", part.key): opt.state[param.tensor][part.key] for part, _ in plan.state}
        tensors.append(named)
        tasks.append(make_task(param, _stream(plan.program(grad.dtype)), plan.geometry, named))
    launch, arguments = bind_once(tasks, Inputs.of(tensors), opt.settings.backend)
    return lambda: launch.run(arguments, numbers={"mask": mask})
