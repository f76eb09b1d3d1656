"""State formats. Every narrow one rounds stochastically, so that a slow average moves at its true rate."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch

from ..rule import ir
from ..rule.halves import (
    BF16,
    FP16,
    FP16_DROPPED_BITS,
    MAGNITUDE,
    bits_of,
    from_bits,
    stochastic_fp16,
)
from ..rule.ir import BLOCK_SIZE, Buffer, Level, Storage, Stores
from ..rule.maths import where
from ..rule.reductions import LEVELS
from ..rule.trace import Slot, StateFormat
from ..rule.value import Value, arithmetic, bitwise, convert
from .floats import float_buffer, read, read_float, write, write_float
from .noise import Rounding

StepTest = Callable[[Value], Value]  # from a block's step between codes, a condition for each element

STATE_FORMATS: tuple[StateFormat, ...] = get_args(StateFormat)  # widest first
BLOCK_FORMATS: tuple[StateFormat, ...] = ("scaled_fp16", "int8", "int4")
INTEGERS: dict[torch.dtype, Storage] = {torch.int32: "i32", torch.int64: "i64"}
_FP16_LEAST = 103 << 23  # the bits of 2**-24
_LEAST_STRIDE = 8  # a denser sample would take more than four tensors
SMALLEST_NARROW = 4096  # smaller tensors save little, and are often the sensitive ones
LONG_VECTOR = 65536  # longer than biases and norms, so most likely many weights that a trainer has flattened


@dataclass(frozen=True)
class Part:
    """One tensor of the optimizer's state."""

    buffer: Buffer
    dtype: torch.dtype

    @property
    def key(self) -> str:
        return self.buffer.name


@dataclass(frozen=True)
class Codec(ABC):
    name: str
    slot: Slot

    @property
    @abstractmethod
    def parts(self) -> tuple[Part, ...]: ...

    @abstractmethod
    def decode(self) -> Value: ...

    @abstractmethod
    def encode(self, x: Value, noise: Rounding, too_coarse: StepTest | None = None) -> Stores:
        """The stores for `x`. Where the step between codes is `too_coarse`, it rounds towards zero."""

    @property
    def least(self) -> float:
        """The smallest second moment that is never rounded to zero, or 0 if the format needs no floor."""
        return 0.0


@dataclass(frozen=True)
class Plain(Codec):
    """Ordinary floats, under the slot's own name."""

    dtype: torch.dtype

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        return (Part(float_buffer("state", self.dtype, self.name, LEVELS[self.slot.per]), self.dtype),)

    @property
    def least(self) -> float:
        return 2.0**-133 if self.dtype == torch.bfloat16 else 0.0

    def decode(self) -> Value:
        return read_float("state", self.dtype, self.name, LEVELS[self.slot.per])

    def encode(self, x: Value, noise: Rounding, too_coarse: StepTest | None = None) -> Stores:
        # Stochastic rounding takes an idle average all the way to zero. A sample is rounded already.
        if self.dtype == torch.bfloat16 and self.slot.every == 1:
            x = convert(x, "f32")
            return (write(self.parts[0].buffer, BF16.word_plus(x, noise.bits(self.name, 16)) >> 16),)
        return (write_float(x, "state", self.dtype, self.name, LEVELS[self.slot.per]),)


@dataclass(frozen=True)
class Count(Plain):
    """A step count that the user keeps in a tensor of integers."""

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        return (Part(Buffer("state", self.name, INTEGERS[self.dtype], Level.TENSOR), self.dtype),)

    def decode(self) -> Value:
        return convert(read(self.parts[0].buffer), "f64")

    def encode(self, x: Value, noise: Rounding, too_coarse: StepTest | None = None) -> Stores:
        return (write(self.parts[0].buffer, x),)


def block_max(x: Value) -> Value:
    return Value(ir.node("block_max", x._node, level=Level.BLOCK))


def _clamp(x: Value, low: Value | int, high: int) -> Value:
    return arithmetic("min", arithmetic("max", x, low), high)


@dataclass(frozen=True)
class Blocked(Codec):
    """Codes, and one bf16 scale for each block of a row."""

    format: StateFormat

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        signed = self.slot.kind == "signed"
        layouts: dict[str, tuple[Storage, torch.dtype]] = {
            "scaled_fp16": ("u16", torch.float16),
            "int8": ("i8", torch.int8) if signed else ("u8", torch.uint8),
            "int4": ("u4", torch.uint8),
        }
        storage, dtype = layouts[self.format]
        key = f"{self.name}_{self.format}"
        return (
            Part(Buffer("state", key, storage, Level.ELEMENT), dtype),
            Part(Buffer("state", f"{key}_scale", "u16", Level.BLOCK), torch.bfloat16),
        )

    def decode(self) -> Value:
        return self.from_codes(*(read(part.buffer) for part in self.parts))

    def encode(self, x: Value, noise: Rounding, too_coarse: StepTest | None = None) -> Stores:
        codes = self.to_codes(convert(x, "f32"), noise, too_coarse)
        return tuple(write(part.buffer, code) for part, code in zip(self.parts, codes, strict=True))

    @abstractmethod
    def from_codes(self, *codes: Any, **_: Any) -> Value:
        """Takes one value for each of the `parts`."""

    @abstractmethod
    def to_codes(self, x: Value, noise: Rounding, too_coarse: StepTest | None) -> tuple[Value, ...]: ...


class ScaledHalf(Blocked):
    """fp16 times a power of two that puts the block's largest value near the top of fp16's range."""

    def from_codes(self, code: Value, scale: Value) -> Value:
        return FP16.decode(code) * BF16.decode(scale)

    def to_codes(self, x: Value, noise: Rounding, too_coarse: StepTest | None) -> tuple[Value, Value]:
        exponent = _clamp((block_max(bits_of(x) & MAGNITUDE) >> 23) - 14, 25, 240)
        scaled = x * from_bits((254 - exponent) << 23)
        if self.slot.kind == "square":
            scaled = from_bits(where(x > 0, arithmetic("max", bits_of(scaled), _FP16_LEAST), bits_of(scaled)))
        return stochastic_fp16(scaled, noise.bits(self.name, FP16_DROPPED_BITS)), exponent << 7


class Linear(Blocked):
    """A signed slot as a whole number of steps, up to 127 or 7. The scale is the step."""

    @property
    def _largest(self) -> int:
        return 127 if self.format == "int8" else 7

    @property
    def _zero(self) -> int:
        return 0 if self.format == "int8" else 8

    def from_codes(self, code: Value, scale: Value) -> Value:
        return convert(code - self._zero if self._zero else code, "f32") * BF16.decode(scale)

    def to_codes(self, x: Value, noise: Rounding, too_coarse: StepTest | None) -> tuple[Value, Value]:
        step = from_bits(block_max(bits_of(x) & MAGNITUDE)) * ((1 + 2**-20) / self._largest)
        # The scale is rounded up, so that no code overflows, and is at least 2**-102, so that its
        # reciprocal is finite.
        scale = _clamp((bits_of(step) >> 16) + 1, 25 << 7, 0x7FC0)
        fixed_point = convert(x * (65536 / BF16.decode(scale)), "i32")
        offset = noise.bits(self.name, 16)
        if too_coarse is not None:
            # To round towards zero, add the high half: nearly 0xFFFF if negative, and nearly 0 if not.
            offset = where(too_coarse(BF16.decode(scale)), fixed_point >> 16, offset)
        code = bitwise("sar", fixed_point + offset, 16)
        return code + self._zero if self._zero else code, scale


@dataclass(frozen=True)
class Logarithmic(Blocked):
    """A second moment as a float with few mantissa bits, counted down from the block's largest.

    The scale is that largest value. Code 0 is zero, and nothing else gets less than code 1.

    int8 has 3 mantissa bits and spans 32 octaves, so that a spike does not stall the rest of its block.
    With `short_range` it has 4 bits and spans 16. The floor's square root is then about half of `Linear`'s
    step, as in int4, so noise in a first moment cannot blow an update up. The scale's lowest bit is set for
    the long range, so either decodes both.
    """

    short_range: bool = False

    @property
    def _largest(self) -> int:
        return 255 if self.format == "int8" else 15

    @property
    def _is_long(self) -> bool:
        return self.format == "int8" and not self.short_range

    @property
    def _dropped(self) -> int:
        """How many of fp32's mantissa bits a new code lacks."""
        return 19 + self._is_long if self.format == "int8" else 22

    @property
    def least(self) -> float:
        return 2.0 ** (self._dropped - 149)

    def from_codes(self, code: Value, scale: Value) -> Value:
        if self.format == "int4":
            bits = (code << 22) + ((scale << 16) - (15 << 22))
        else:
            # The long range takes that bit out of the scale, and begins 255 short steps further down.
            is_long = scale & 1
            base = ((scale + is_long * -(1 + (255 << 3))) << 16) - (255 << 19)
            bits = (code << (is_long + 19)) + base
        return from_bits(where(code == 0, 0, bits))

    def to_codes(self, x: Value, noise: Rounding, too_coarse: StepTest | None) -> tuple[Value, Value]:
        # The limit keeps a NaN of any sign and payload a NaN.
        bits = arithmetic("min", bits_of(x) & MAGNITUDE, 0x7FC0_0000)
        rounded = (bits + noise.bits(self.name, self._dropped)) >> self._dropped
        top = block_max(rounded)
        code = arithmetic("max", rounded - (top - self._largest), arithmetic("min", rounded, 1))
        return code, (top << (self._dropped - 16)) + int(self._is_long)


class Sampled(Blocked):
    """A slot with `every`. A run of so many lanes has one sample at most, and gets one bf16.

    Decoding repeats it over its run, and so needs no element's index. The rule reads only the samples.
    """

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        keys = (f"{self.name}_sample{i}" for i in range(-(-BLOCK_SIZE // self.slot.every)))
        return tuple(Part(Buffer("state", key, "u16", Level.BLOCK), torch.bfloat16) for key in keys)

    def _in_run(self, i: int) -> Value:
        lane = Value(ir.node("lane", dtype="i32", level=Level.LANE_AXIS))
        return (lane >= i * self.slot.every) & (lane < (i + 1) * self.slot.every)

    def from_codes(self, *codes: Value) -> Value:
        x = from_bits(codes[0] << 16)
        for i, code in enumerate(codes[1:], 1):
            x = where(self._in_run(i), from_bits(code << 16), x)
        return x

    def to_codes(self, x: Value, noise: Rounding, too_coarse: StepTest | None) -> tuple[Value, ...]:
        code = bits_of(x) >> 16  # a sample is rounded already
        return tuple(block_max(where(self._in_run(i), code, 0)) for i in range(len(self.parts)))


def sampled(name: str, slot: Slot) -> list[Codec]:
    """The compact format of a slot with `every`, if its samples lie far enough apart to have one."""
    return [Sampled(name, slot, "bf16")] if slot.every >= _LEAST_STRIDE else []


@functools.lru_cache(maxsize=1024)
def codec(name: str, slot: Slot, format: StateFormat, wide: torch.dtype) -> Codec:
    """The codec of a format. `wide` is the dtype that "fp32" stands for."""
    if format in ("fp32", "bf16"):
        return Plain(name, slot, wide if format == "fp32" else torch.bfloat16)
    if format == "scaled_fp16":
        return ScaledHalf(name, slot, format)
    return (Linear if slot.kind == "signed" else Logarithmic)(name, slot, format)


def format_for_shape(wanted: StateFormat, shape: Sequence[int]) -> StateFormat:
    if math.prod(shape) < SMALLEST_NARROW:
        return "fp32"
    fills_blocks = shape[0] >= LONG_VECTOR if len(shape) == 1 else math.prod(shape[1:]) >= BLOCK_SIZE
    return "bf16" if wanted in BLOCK_FORMATS and not fills_blocks else wanted


def format_for_slot(wanted: StateFormat, slot: Slot) -> StateFormat:
    return min(wanted, slot.narrowest, key=STATE_FORMATS.index) if slot.per == "element" else "fp32"
