"""Weight formats: how a 16-bit weight keeps updates that are smaller than its own step."""

from dataclasses import dataclass
from typing import Literal

import torch

from ..rule import ir
from ..rule.halves import integer
from ..rule.ir import Buffer, Level, Stores
from ..rule.maths import canonical_nan, where
from ..rule.value import Value, bitwise
from .floats import HALVES, float_buffer, read, read_float, write, write_float
from .noise import Nearest, Rounding

WeightFormat = Literal["master32", "master24", "stochastic", "nearest"]


@dataclass(frozen=True)
class Remainder:
    """The low bits of a master weight, stored as a signed offset from the 16-bit weight."""

    buffer: Buffer
    dtype: torch.dtype
    dropped: int  # low bits of the word that are not kept


REMAINDERS = {
    "master32": Remainder(Buffer("state", "weight_master32", "i16", Level.ELEMENT), torch.int16, 0),
    "master24": Remainder(Buffer("state", "weight_master24", "i8", Level.ELEMENT), torch.int8, 8),
}


@dataclass(frozen=True)
class WeightCodec:
    dtype: torch.dtype
    format: WeightFormat

    @property
    def remainder(self) -> Remainder | None:
        return REMAINDERS.get(self.format) if self.dtype in HALVES else None

    def decode(self) -> Value:
        if self.remainder is None:
            return read_float("weight", self.dtype)
        word = read(float_buffer("weight", self.dtype)) << 16
        exact = word + (read(self.remainder.buffer) << self.remainder.dropped)
        # A weight that the user has set to zero or infinity, to prune or mask it, ignores its old remainder.
        half = HALVES[self.dtype]
        return half.value(where(half.is_zero_or_infinite(word), word, exact))

    def encode(self, x: Value, noise: Rounding) -> Stores:
        if self.dtype not in HALVES or self.format == "nearest":
            return (write_float(x, "weight", self.dtype),)
        half, weight = HALVES[self.dtype], float_buffer("weight", self.dtype)
        if self.remainder is None:
            return (write(weight, half.word_plus(x, noise.weight_bits(16)) >> 16),)
        dropped = self.remainder.dropped
        # Ties round away from zero: a signed remainder can hold -1/2 of a step, but not +1/2.
        if not dropped:
            word = half.word_plus(x, integer(0x8000))
            return write(weight, word >> 16), write(self.remainder.buffer, word ^ 0x8000)
        return self._write_word(half.word(canonical_nan(x)) + noise.weight_bits(dropped), self.remainder)

    def decode_stored(self, stores: Stores) -> Value:
        """What `decode` will give once the stores are done."""
        loads = {ir.load(buffer): _as_loaded(buffer, Value(x))._node for buffer, x in stores}
        decoded = self.decode()
        return Value(ir.substitute([decoded._node], loads)[0], decoded._real)

    def encode_nearest(self, x: Value) -> Stores:
        """As `encode`, with no noise. Ties go to the even code, or repeated ones would all push one way."""
        if self.remainder is None:
            return (write_float(x, "weight", self.dtype),)
        if not (dropped := self.remainder.dropped):
            return self.encode(x, Nearest())
        word = HALVES[self.dtype].word(canonical_nan(x))
        is_odd = (word >> dropped) & 1
        return self._write_word(word + ((1 << dropped - 1) - 1) + is_odd, self.remainder)

    def _write_word(self, word: Value, remainder: Remainder) -> Stores:
        weight = float_buffer("weight", self.dtype)
        return write(weight, (word + 0x8000) >> 16), write(remainder.buffer, word >> remainder.dropped)


def _as_loaded(buffer: Buffer, code: Value) -> Value:
    """A store keeps only a code's low bits, and a load extends those."""
    if spare := {"i16": 16, "i8": 24}.get(buffer.storage):
        return bitwise("sar", code << spare, spare)
    return code & 0xFFFF if buffer.storage == "u16" else code


def convert_remainder(values: torch.Tensor, old: Remainder, new: Remainder) -> torch.Tensor:
    """Needs no weight, so the model may be loaded before or after the optimizer."""
    return ((values.to(torch.int16) << old.dropped) >> new.dropped).to(new.dtype)
