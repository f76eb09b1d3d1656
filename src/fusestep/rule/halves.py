"""bf16 and fp16 in integer arithmetic, which gives the same bits on every processor.

A *code* is an i32 that holds a 16-bit float. A *word* is an i32 with that float in its high half and further
mantissa bits in its low half; for bf16 that is the fp32 pattern. Adding to a word moves it away from zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

from . import ir
from .maths import where
from .value import Value, convert, reinterpret

SIGN = 0x8000_0000
MAGNITUDE = 0x7FFF_FFFF
FP16_TINY = 2.0**-14  # the smallest normal fp16
FP16_DROPPED_BITS = 13  # fp32's mantissa is this much longer than fp16's
_FP16_TINY_BITS = 113 << 23
_REBIAS = 112 << 23  # fp32's exponent bias less fp16's


def bits_of(x: Value) -> Value:
    return reinterpret(convert(x, "f32"), "i32")


def from_bits(bits: Value) -> Value:
    return reinterpret(bits, "f32")


def integer(number: int) -> Value:
    return Value(ir.const(number, "i32"))


def _fp16_word(x: Value) -> Value:
    size = abs(x)
    # Adding the smallest normal number lines a subnormal's bits up with fp16's.
    word = where(size < FP16_TINY, bits_of(size + FP16_TINY) - _FP16_TINY_BITS, bits_of(size) - _REBIAS) << 3
    word = where(size < 65536, word, where(x == x, integer(0x7C00_0000), 0x7E00_0000))
    return word | (bits_of(x) & SIGN)


def _fp16_value(word: Value) -> Value:
    size = (word & MAGNITUDE) >> 3
    subnormal = bits_of(from_bits(size + _FP16_TINY_BITS) - FP16_TINY)
    normal = size + where(size < 31 << 23, integer(_REBIAS), 2 * _REBIAS)
    return from_bits(where(size < 1 << 23, subnormal, normal) | (word & SIGN))


def _bf16_is_zero_or_infinite(word: Value) -> Value:
    return from_bits(word) + from_bits(word) == from_bits(word)


def _fp16_is_zero_or_infinite(word: Value) -> Value:
    return ((word & MAGNITUDE) == 0) | ((word & MAGNITUDE) == 0x7C00_0000)


@dataclass(frozen=True)
class Half:
    """bf16 or fp16."""

    name: str
    word: Callable[[Value], Value]  # of an f32
    value: Callable[[Value], Value]  # of a word
    is_zero_or_infinite: Callable[[Value], Value]  # of a word

    def decode(self, code: Value) -> Value:
        return Value(ir.node(f"from_{self.name}", code._node, dtype="f32"))

    def nearest(self, x: Value) -> Value:
        """The nearest code; ties go to the even one, as in torch."""
        return Value(ir.node(f"to_{self.name}", ir.cast(x._node, "f32"), dtype="i32"))

    def word_plus(self, x: Value, amount: Value) -> Value:
        """The word of `x` plus `amount`. Nothing is added to a NaN, where it could carry into the sign."""
        return self.word(x) + where(x == x, amount, 0)


BF16 = Half("bf16", bits_of, from_bits, _bf16_is_zero_or_infinite)
FP16 = Half("fp16", _fp16_word, _fp16_value, _fp16_is_zero_or_infinite)


def stochastic_fp16(x: Value, noise: Value) -> Value:
    """The fp16 code of `x`, rounded by adding `noise`, which has `FP16_DROPPED_BITS` random bits."""
    return Value(ir.node("to_fp16_stochastic", x._node, noise._node))
