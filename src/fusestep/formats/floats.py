"""16-bit floats in integer arithmetic, so that every processor and backend gives the same bits.

A *word* is an i32 with a 16-bit float in its high half and further mantissa bits in its low half.
For bf16 that is just the fp32 pattern. Adding to a word moves along the number line, away from zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..rule import ir
from ..rule.ir import Buffer, Level, Node, Role
from ..rule.maths import where
from ..rule.value import Operand, Value, convert, reinterpret

SIGN = 0x8000_0000
MAGNITUDE = 0x7FFF_FFFF
_REBIAS = 112 << 23  # fp32's exponent bias less fp16's
_FP16_TINY = 2.0**-14  # the smallest normal fp16
_FP16_TINY_BITS = 113 << 23


def bits_of(x: Value) -> Value:
    return reinterpret(convert(x, "f32"), "i32")


def from_bits(bits: Value) -> Value:
    return reinterpret(bits, "f32")


def read(buffer: Buffer) -> Value:
    return Value(ir.load(buffer), "f64" if buffer.storage == "f64" else "f32")


def write(buffer: Buffer, x: Value) -> tuple[Buffer, Node]:
    return buffer, ir.cast(x._node, buffer.dtype)


def _fp16_word(x: Value) -> Value:
    size = abs(x)
    # Adding the smallest normal number lines a subnormal's bits up with fp16's.
    code = (
        where(size < _FP16_TINY, bits_of(size + _FP16_TINY) - _FP16_TINY_BITS, bits_of(size) - _REBIAS) << 3
    )
    code = where(size < 65536, code, where(x == x, _integer(0x7C00_0000), 0x7E00_0000))
    return code | (bits_of(x) & SIGN)


def _fp16_value(word: Value) -> Value:
    code = (word & MAGNITUDE) >> 3
    subnormal = bits_of(from_bits(code + _FP16_TINY_BITS) - _FP16_TINY)
    normal = code + where(code < 31 << 23, _integer(_REBIAS), 2 * _REBIAS)
    return from_bits(where(code < 1 << 23, subnormal, normal) | (word & SIGN))


def _bf16_is_zero_or_infinite(word: Value) -> Value:
    return from_bits(word) + from_bits(word) == from_bits(word)


def _fp16_is_zero_or_infinite(word: Value) -> Value:
    return ((word & MAGNITUDE) == 0) | ((word & MAGNITUDE) == 0x7C00_0000)


def _integer(number: int) -> Value:
    return Value(ir.const(number, "i32"))


@dataclass(frozen=True)
class Half:
    """bf16 or fp16."""

    word: Callable[[Value], Value]
    value: Callable[[Value], Value]
    is_zero_or_infinite: Callable[[Value], Value]  # of a word

    def decode(self, code: Value) -> Value:
        return self.value(code << 16)

    def nudged(self, x: Value, amount: Operand) -> Value:
        """The word of `x` plus `amount`. A NaN's is left alone: it could carry into the sign."""
        return self.word(x) + where(x == x, amount if isinstance(amount, Value) else _integer(int(amount)), 0)

    def nearest(self, x: Value) -> Value:
        """The nearest code; ties go to the even one, as in torch."""
        code = self.nudged(x, 0x7FFF + ((self.word(x) >> 16) & 1)) >> 16
        if self is BF16:
            return code
        # A subnormal's word is already rounded, and rounding twice can miss. This sum rounds once.
        subnormal = (bits_of(abs(x) + 0.5) - (126 << 23)) | ((bits_of(x) & SIGN) >> 16)
        return where(abs(x) < _FP16_TINY, subnormal, code)


BF16 = Half(bits_of, from_bits, _bf16_is_zero_or_infinite)
FP16 = Half(_fp16_word, _fp16_value, _fp16_is_zero_or_infinite)
HALVES = {torch.bfloat16: BF16, torch.float16: FP16}
REALS: dict[torch.dtype, ir.DType] = {
    torch.bfloat16: "f32",
    torch.float16: "f32",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "f32",
    torch.complex128: "f64",
}


def float_buffer(role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT) -> Buffer:
    """An ordinary tensor of any floating dtype."""
    return Buffer(role, name, "u16" if dtype in HALVES else REALS[dtype], level)


def read_float(role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT) -> Value:
    raw = read(float_buffer(role, dtype, name, level))
    return HALVES[dtype].decode(raw) if dtype in HALVES else raw


def write_float(
    x: Value, role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT
) -> tuple[Buffer, Node]:
    code = HALVES[dtype].nearest(convert(x, "f32")) if dtype in HALVES else x
    return write(float_buffer(role, dtype, name, level), code)
