"""The random bits of stochastic rounding: a hash of seed, step, parameter, slot and global element index.

The bits of element i are hash(i // 32) ^ hash(i % 32), under two keys that change every step. That is
tabulation hashing: any three elements are independent, and a kernel pays one xor for each.

The step count starts again when users clear the state or rebuild the optimizer. The same noise, again and
again, would push each weight one way. So a weight's noise also depends on its gradient's bits.
"""

import zlib
from dataclasses import dataclass
from typing import Protocol

from ..rule import ir
from ..rule.halves import bits_of, integer
from ..rule.ir import BLOCK_SIZE, PICKED, Level
from ..rule.trace import setting
from ..rule.value import Value, arithmetic, convert
from .floats import read

_LANE_BITS = BLOCK_SIZE.bit_length() - 1


def _mix(x: Value) -> Value:
    """A 32-bit finaliser, with the constants of MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EB_CA6B
    x = (x ^ (x >> 13)) * 0xC2B2_AE35
    return x ^ (x >> 16)


def _fact(name: str) -> Value:
    return Value(ir.fact(name))


@dataclass(frozen=True)
class Indexing:
    """Maps the index of an element in a shard to its index in the whole tensor."""

    ndim: int = 1  # dimensions left once those that are contiguous in the whole tensor are merged
    aligned: bool = True  # whether each block of the kernel is one block of the whole tensor
    picked: bool = False  # whether the kernel's rows are those that `PICKED` lists

    def start(self) -> Value:
        """The flat index in the shard of each block's first element."""
        start = Value(ir.node("start", dtype="i64", level=Level.BLOCK))
        if not self.picked:
            return start
        return read(PICKED) * _fact("picked_columns") + arithmetic("rem", start, _fact("picked_columns"))

    def global_index(self, local: Value) -> Value:
        index = _fact("index_offset")
        for dim in range(self.ndim - 1, 0, -1):
            size = _fact(f"index_size{dim}")
            index = index + arithmetic("rem", local, size) * _fact(f"index_stride{dim}")
            local = arithmetic("div", local, size)
        return index + local * _fact("index_stride0")

    def every_nth(self, n: int) -> Value:
        """Whether an element's index in the whole tensor is a multiple of n."""

        def remainder(x: Value) -> Value:
            return convert(arithmetic("rem", x, n), "i32")

        start, lane = self.start(), Value(ir.node("lane", dtype="i32", level=Level.LANE_AXIS))
        if not (self.aligned or self.ndim == 1):
            return remainder(self.global_index(start + lane)) == 0
        # A block's elements are evenly spaced, so each costs one comparison and no division.
        offset = lane if self.aligned else lane * _fact("index_stride0")
        return remainder(offset) == (n - 1) - remainder(self.global_index(start) + (n - 1))


class Rounding(Protocol):
    def bits(self, slot: str, count: int) -> Value:
        """For each element, what to add to the `count` bits that are about to be dropped."""

    def weight_bits(self, count: int) -> Value:
        """The same, for the weight."""


class Nearest:
    """Rounds to nearest. It serves a one-time conversion, whose error does not add up over steps."""

    def bits(self, slot: str, count: int) -> Value:
        return integer(1 << count - 1)

    def weight_bits(self, count: int) -> Value:
        return self.bits("weight", count)


@dataclass(frozen=True, eq=False)
class Noise:
    step: Value
    indexing: Indexing
    purpose: str = ""  # tells apart the programs that run at one step count
    grad: Value | None = None

    def _hashes(self, slot: str) -> tuple[Value, Value]:
        """The hash of each element's block, and that of its lane."""
        key = integer(zlib.crc32(self.purpose.encode()))
        for part in (setting("seed"), _fact("parameter"), self.step):
            key = _mix(key + convert(convert(part, "i64"), "i32"))
        own = _mix(key ^ zlib.crc32(slot.encode()))
        start = self.indexing.start()
        lane = Value(ir.node("lane", dtype="i32", level=Level.LANE_AXIS))
        if self.indexing.aligned:
            index = self.indexing.global_index(start)
        else:
            index = self.indexing.global_index(start + lane)
            lane = convert(index, "i32") & (BLOCK_SIZE - 1)
        block = convert(index >> _LANE_BITS, "i32")
        # Slots share the blocks' costly hash, and each scrambles it with an odd factor of its own.
        return _mix(block + key) * (own | 1), _mix(lane + own)

    def bits(self, slot: str, count: int) -> Value:
        block, lane = self._hashes(slot)
        return (block >> 32 - count) ^ (lane >> 32 - count)

    def weight_bits(self, count: int) -> Value:
        if self.grad is None:
            return self.bits("weight", count)
        block, lane = self._hashes("weight")
        # An odd factor keeps the bits uniform, and carries all of the gradient's into the top ones.
        return ((lane ^ bits_of(self.grad)) * (block | 1)) >> 32 - count
