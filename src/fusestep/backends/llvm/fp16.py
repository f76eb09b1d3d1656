"""Uses the processor's own fp16 conversions, which give the same bits as their definitions in the IR."""

from ...rule.halves import FP16, FP16_DROPPED_BITS, FP16_TINY, SIGN, bits_of, from_bits
from ...rule.ir import Node
from ...rule.lowering import lower
from ...rule.maths import where
from ...rule.value import Value

CONVERSIONS = ("from_fp16", "to_fp16")


def _stochastic(x: Value, noise: Value) -> Value:
    """Rounds in fp32, after which the processor's conversion is exact."""
    size = abs(x)
    bits = bits_of(where(size < FP16_TINY, size + FP16_TINY, size))
    rounded = from_bits(where(x == x, (bits + noise) & -(1 << FP16_DROPPED_BITS), bits))
    unsigned = where(size < FP16_TINY, rounded - FP16_TINY, rounded)
    return FP16.nearest(from_bits(bits_of(unsigned) | (bits_of(x) & SIGN)))


def lower_except_fp16(x: Node) -> Node:
    if x.op == "to_fp16_stochastic":
        return _stochastic(*map(Value, x.args))._node
    return x if x.op in CONVERSIONS else lower(x)
