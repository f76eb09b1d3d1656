"""Derives a program that computes where, and by how much, a correct backend may differ from the reference."""

import functools

from ..rule import ir
from ..rule.ir import Level, Node
from ..rule.lowering import lowered
from ..rule.passes import Pass, Program, Reduction

_APPROXIMATE = ("exp", "log", "cos", "tanh", "atan2", "pow")
_NEVER = ir.const(False, "bool")


def error_bounds(program: Program) -> Program:
    """A program that stores 1 wherever the IR leaves the stored value unspecified, and 0 elsewhere.

    It reduces absolute values, because a sum's rounding error is in proportion to their sum.
    """
    return program.with_passes(_bounds_of(lowered(each)) for each in program.passes)


def is_approximate(program: Program) -> bool:
    """Whether it calls a maths library in fp32. In fp64 the error is too small to change a stored code."""
    nodes = (x for each in program.passes for x in each.nodes)
    return any(x.op in _APPROXIMATE and x.dtype == "f32" for x in nodes)


def _bounds_of(pass_: Pass) -> Pass:
    unspecified: dict[Node, Node] = {}
    for x in pass_.nodes:
        unspecified[x] = _is_unspecified(
            x, [unspecified[arg] for arg in x.args if unspecified[arg] is not _NEVER]
        )
    stores = tuple(
        (buffer, x if buffer.role == "scratch" else ir.cast(unspecified[x], buffer.dtype))
        for buffer, x in pass_.stores
    )
    sizes = tuple(Reduction(each.op, ir.node("abs", each.value), each.result) for each in pass_.reductions)
    return Pass(pass_.level, stores, sizes)


def _is_unspecified(x: Node, causes: list[Node]) -> Node:
    """Processors differ in the bits of a NaN, and in the integer for a float that is out of range."""
    if x.op in ("bitcast", "cast") and x.dtype[0] == "i" and x.args[0].dtype[0] == "f":
        (real,) = x.args
        causes = [*causes, ir.node("ne", real, real, dtype="bool")]
        if x.op == "cast":
            limit = ir.const(2.0 ** (int(x.dtype[1:]) - 1), real.dtype)
            causes.append(ir.node("le", limit, ir.node("abs", real), dtype="bool"))
    if not causes:
        return _NEVER
    either = functools.reduce(functools.partial(ir.node, "or"), dict.fromkeys(causes))
    if x.op == "block_max":
        return ir.cast(ir.node("block_max", ir.cast(either, "i32"), level=Level.BLOCK), "bool")
    return either
