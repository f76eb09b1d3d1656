"""Puts the processor's own fp16 conversions where the IR's integer arithmetic gives the same bits."""

from ...rule import ir
from ...rule.ir import Node
from ...rule.maths import where
from ...rule.passes import Pass
from ...rule.value import Value, reinterpret
from ..matching import (
    FP16_TINY,
    SIGN,
    Pattern,
    anything,
    bit_width,
    bits,
    fp16_code,
    fp16_value,
    fp16_word,
    replaced,
)

_DROPPED = 13  # of fp32's bits


def _to_half(x: Node) -> Node:
    return ir.node("to_half", x, dtype="i32")


def _at_random(x: Node, noise: Node) -> Node | None:
    """Rounds in fp32, after which the conversion is exact."""
    if bit_width(noise) > _DROPPED:
        return None
    value, size = Value(x), abs(Value(x))
    word = bits(where(size < FP16_TINY, size + FP16_TINY, size))
    rounded = reinterpret(where(value == value, (word + Value(noise)) & -(1 << _DROPPED), word), "f32")
    unsigned = where(size < FP16_TINY, rounded - FP16_TINY, rounded)
    return _to_half(reinterpret(bits(unsigned) | (bits(value) & SIGN), "f32")._node)


_X, _CODE = anything("x", "f32"), anything("code", "i32")
_PATTERNS = [
    Pattern(fp16_code(_X)._node, _to_half),
    Pattern(fp16_value(_CODE)._node, lambda code: ir.node("from_half", code, dtype="f32")),
    Pattern(((fp16_word(_X) + where(_X == _X, anything("noise", "i32") << 3, 0)) >> 16)._node, _at_random),
]


def with_native_halves(pass_: Pass) -> Pass:
    if not any(buffer.storage == "u16" for buffer in pass_.buffers):
        return pass_
    return pass_.with_roots(replaced(pass_.roots, _PATTERNS))
