"""Where a right backend may differ from the oracle, as a program that the oracle can run."""

import functools
from dataclasses import dataclass

from ..rule import ir
from ..rule.ir import Buffer, Level, Node
from ..rule.lowering import lowered
from ..rule.passes import Pass, Program, Reduction

_APPROXIMATE = ("exp", "log", "cos", "tanh", "atan2", "pow")
_NEVER = ir.const(False, "bool")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Leeway(Program):
    original: Program

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """All of the original's, so that both run on one layout."""
        return self.original.buffers


def leeway(program: Program) -> Program:
    """It stores 1 wherever the IR leaves a stored value open, and 0 elsewhere.

    Its reductions are of the terms' sizes, which is what a sum's rounding error is in proportion to.
    """
    return _Leeway(
        tuple(_leeway_of(lowered(each)) for each in program.passes), picks=program.picks, original=program
    )


def is_approximate(program: Program) -> bool:
    """Whether it takes a library's function in fp32. One in fp64 is too close to change a stored code."""
    nodes = (x for each in program.passes for x in each.nodes)
    return any(x.op in _APPROXIMATE and x.dtype == "f32" for x in nodes)


def _leeway_of(pass_: Pass) -> Pass:
    open_: dict[Node, Node] = {}
    for x in pass_.nodes:
        open_[x] = _is_open(x, [open_[arg] for arg in x.args if open_[arg] is not _NEVER])
    stores = tuple(
        (buffer, x if buffer.role == "scratch" else ir.cast(open_[x], buffer.dtype))
        for buffer, x in pass_.stores
    )
    sizes = tuple(Reduction(each.op, ir.node("abs", each.value), each.result) for each in pass_.reductions)
    return Pass(pass_.level, stores, sizes)


def _is_open(x: Node, causes: list[Node]) -> Node:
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
