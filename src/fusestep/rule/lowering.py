"""Defines each compound operation of the IR by primitive ones.

A backend renders the compound operations that its device has an instruction for, and lowers the others to
these definitions. The reference backend lowers them all, so every native form is tested against them.
"""

import functools
import math
from collections.abc import Callable

from . import ir
from .halves import BF16, FP16, FP16_TINY, SIGN, Half, bits_of
from .ir import Node
from .maths import where
from .passes import Pass
from .value import Value


def _round_to_even(half: Half, x: Value) -> Value:
    return half.word_plus(x, 0x7FFF + ((half.word(x) >> 16) & 1)) >> 16


def _to_fp16(x: Value) -> Value:
    # A subnormal's word is already rounded, and rounding twice can be off by one. This sum rounds only once.
    subnormal = (bits_of(abs(x) + 0.5) - (126 << 23)) | ((bits_of(x) & SIGN) >> 16)
    return where(abs(x) < FP16_TINY, subnormal, _round_to_even(FP16, x))


def _is_never_nan(x: Value) -> bool:
    """Against such a value, a maximum or minimum needs only one comparison."""
    return x._node.op == "const" and not math.isnan(x._node.attr)


def _maximum(x: Value, y: Value) -> Value:
    return where(x < y, y, x) if _is_never_nan(y) else where((x > y) | (x != x), x, y)


def _minimum(x: Value, y: Value) -> Value:
    return where(x > y, y, x) if _is_never_nan(y) else where((x < y) | (x != x), x, y)


DEFINITIONS: dict[str, Callable[..., Value]] = {
    "from_bf16": lambda code: BF16.value(code << 16),
    "from_fp16": lambda code: FP16.value(code << 16),
    "to_bf16": lambda x: _round_to_even(BF16, x),
    "to_fp16": _to_fp16,
    "to_fp16_stochastic": lambda x, noise: FP16.word_plus(x, noise << 3) >> 16,
    "maximum": _maximum,
    "minimum": _minimum,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "flush": lambda x, limit: where(abs(x) < limit, 0, x),
    "canonical_nan": lambda x: where(x == x, x, math.nan),
}


def lower(x: Node) -> Node:
    """A compound operation as primitive ones on the same arguments. Any other node is returned as it is."""
    if x.op not in DEFINITIONS:
        return x
    args = (Value(arg, "f64" if arg.dtype == "f64" else "f32") for arg in x.args)
    return ir.cast(DEFINITIONS[x.op](*args)._node, x.dtype)


@functools.cache
def lowered(pass_: Pass) -> Pass:
    """The pass with primitive operations only."""
    return pass_.rewritten(lower)
