"""The random bits of stochastic rounding: a hash of seed, step, parameter, slot and global element index.

The bits of element i are hash(i // 32) ^ hash(i % 32), under two keys that change every step. That is
tabulation hashing: any three elements are independent, and a kernel pays one xor for each.
"""

import zlib
from dataclasses import dataclass

from ..rule import ir
from ..rule.ir import BLOCK_SIZE, Level
from ..rule.trace import setting
from ..rule.value import Value, arithmetic, convert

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
    """How a shard's elements lie in the whole tensor."""

    ndim: int = 1  # dimensions left once those that are contiguous in the whole tensor are merged
    aligned: bool = True  # whether each block of the kernel is one block of the whole tensor

    def global_index(self, local: Value) -> Value:
        index = _fact("index_offset")
        for dim in range(self.ndim - 1, 0, -1):
            size = _fact(f"index_size{dim}")
            index = index + arithmetic("rem", local, size) * _fact(f"index_stride{dim}")
            local = arithmetic("div", local, size)
        return index + local * _fact("index_stride0")


@dataclass(frozen=True, eq=False)
class Noise:
    step: Value
    indexing: Indexing
    purpose: str = ""  # tells apart the programs that run at one step count

    def bits(self, slot: str, count: int) -> Value:
        """`count` uniform bits for each element."""
        key = Value(ir.const(zlib.crc32(f"{self.purpose}/{slot}".encode()), "i32"))
        for part in (setting("seed"), _fact("parameter"), self.step):
            key = _mix(key + convert(convert(part, "i64"), "i32"))
        start = Value(ir.node("start", dtype="i64", level=Level.BLOCK))
        lane = Value(ir.node("lane", dtype="i32", level=Level.LANE_AXIS))
        if self.indexing.aligned:
            index = self.indexing.global_index(start)
        else:
            index = self.indexing.global_index(start + lane)
            lane = convert(index, "i32") & (BLOCK_SIZE - 1)
        block = convert(index >> _LANE_BITS, "i32")
        spare = 32 - count
        return (_mix(block + key) >> spare) ^ (_mix(lane + _mix(~key)) >> spare)
