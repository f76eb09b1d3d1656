"""Puts the processor's own fp16 conversions where the IR's integer arithmetic gives the same bits."""

from ...rule import ir
from ...rule.passes import Pass, Reduction
from ..matching import Pattern, anything, fp16_code, fp16_value, replaced

_PATTERNS = [
    Pattern(fp16_code(anything("x", "f32"))._node, lambda x: ir.node("to_half", x, dtype="i32")),
    Pattern(fp16_value(anything("code", "i32"))._node, lambda code: ir.node("from_half", code, dtype="f32")),
]


def with_native_halves(pass_: Pass) -> Pass:
    if not any(buffer.storage == "u16" for buffer in pass_.buffers):
        return pass_
    roots = [*(value for _, value in pass_.stores), *(each.value for each in pass_.reductions)]
    values = iter(replaced(roots, _PATTERNS))
    stores = tuple((buffer, next(values)) for buffer, _ in pass_.stores)
    return Pass(pass_.level, stores, tuple(Reduction(x.op, next(values), x.result) for x in pass_.reductions))
