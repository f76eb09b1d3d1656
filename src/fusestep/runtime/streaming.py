"""The streaming limit: passes that read and write an optimizer's tensors, and compute nothing."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from ..formats.floats import float_buffer, read
from ..rule import ir
from ..rule.halves import bits_of, from_bits
from ..rule.ir import Buffer, Level
from ..rule.passes import Program, split
from ..rule.reductions import total
from ..rule.trace import setting
from ..rule.value import Value, convert, reinterpret
from .launch.cache import bind_once
from .launch.pointers import Inputs
from .launch.task import GRAD, WEIGHT, Name, make_task
from .optimizer import Optimizer
from .weights.plan import Planner
from .weights.program import PARTIAL_SUMS, Variant

# A zero that the compiler cannot see keeps every load and store alive, and every value as it is.
_MASK = convert(setting("mask"), "i32")


class Limit(NamedTuple):
    step: Callable[[], None]
    passes: int  # over the weight that takes the most


def _bits(buffer: Buffer) -> Value:
    return reinterpret(read(buffer), "i32") if buffer.dtype == "f32" else read(buffer)


def _reads(program: Program) -> list[list[Buffer]]:
    """For each pass over the elements that writes none of the user's tensors, those that it reads."""
    own = {each for each in program.tensors if each.level in (Level.ELEMENT, Level.BLOCK)}
    passes = (each for each in program.passes if own.isdisjoint(buffer for buffer, _ in each.stores))
    return [loads for each in passes if (loads := [x for x in each.loads if x in own])]


def _after(reads: Iterable[list[Buffer]]) -> Value:
    """The mask, once a pass has read each list of tensors."""
    mask = _MASK
    for buffers in reads:
        mask = bits_of(total(from_bits(functools.reduce(operator.and_, map(_bits, buffers), mask)))) & _MASK
    return mask


def _stream(program: Program, mask: Value) -> Program:
    large = [each for each in program.tensors if each.level in (Level.ELEMENT, Level.BLOCK)]
    change = functools.reduce(operator.and_, (_bits(x) for x in large if x not in program.written), mask)
    stores = []
    for buffer in filter(program.written.__contains__, large):
        bits = (_bits(buffer) ^ (change if buffer.level == Level.ELEMENT else mask))._node
        stores.append((buffer, ir.node("bitcast", bits, dtype="f32") if buffer.dtype == "f32" else bits))
    return split(tuple(stores))


def streaming_limit(optimizer: Optimizer, every_pass: bool = False, mask: int = 0) -> Limit:
    """For an optimizer that has stepped. It uses the same memory, vectors and threads, and no checks.

    It is one pass, or with `every_pass` also those that only read, in the step's order. A `mask` other than 0
    shows that one pass moves the bytes: it flips those bits where the gradient has them.
    """
    opt = optimizer._view()
    params, grads = optimizer._engine.stepper(opt).param_list.with_gradients()
    planner, variant = Planner(opt), Variant(check_alone=opt.settings.skip_nonfinite == "weight")
    rows, tensors, passes = [], [], 1
    for param, grad in zip(params, grads, strict=True):
        plan = planner.plan(param)
        named: dict[Name, Tensor] = {WEIGHT: param.tensor, GRAD: grad}
        named |= {("state", part.key): opt.state[param.tensor][part.key] for part, _ in plan.state}
        program = plan.program(grad.dtype, variant)
        # The gradients' norm, and sums over all weights, each take a launch before the update's.
        norm = [[float_buffer("grad", grad.dtype)]] if opt.settings.takes_the_norm else []
        reads = [norm, _reads(plan.program(grad.dtype, PARTIAL_SUMS)), _reads(program)]
        *earlier, own = reads if every_pass else [[]]
        programs = [split((), (_after(each)._node,)) if each else None for each in earlier]
        programs.append(_stream(program, _after(own)))
        rows.append([each and make_task(param, each, plan.geometry, named) for each in programs])
        tensors.append(named)
        passes = max(passes, 1 + sum(map(len, (*earlier, own))))
    launches = []
    for tasks in zip(*rows, strict=True):
        if present := [i for i, task in enumerate(tasks) if task]:
            inputs = Inputs.of([tensors[i] for i in present])
            launches.append(bind_once([tasks[i] for i in present], inputs, opt.settings.backend))

    def step() -> None:
        for launch, arguments in launches:
            launch.run(arguments, numbers={"mask": mask})

    return Limit(step, passes)
