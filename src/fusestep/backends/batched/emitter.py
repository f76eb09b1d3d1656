"""Turns a pass's graph into torch calls, each of which makes one new value.

A tile's values have five dimensions: jobs, batches, rows, blocks and lanes. A value has size 1 along those
that it does not vary over. In a program without blocks, the lanes are the whole row.
"""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...rule.ir import Buffer, Level, Node
from ..torch_ops import FUNCTIONS, dtype_of

# Beside the axes of `Level`: the jobs of a tile, and the bytes of a block of "u4", which replace its lanes.
JOB_AXIS, BYTE_AXIS = 16, 32
DIMS = (JOB_AXIS, *map(int, (Level.BATCH_AXIS, Level.ROW_AXIS, Level.BLOCK_AXIS, Level.LANE_AXIS)))
_LANES = int(Level.LANE_AXIS)


@dataclass(frozen=True)
class Register:
    number: int


@dataclass(frozen=True)
class Constant:
    text: str  # compared instead of the value, because 0.0 == -0.0
    value: float = field(compare=False)


@dataclass(frozen=True)
class Position:
    """Each entry's index within its job, along one axis."""

    axis: int


@dataclass(frozen=True)
class Skip:
    """The flag `Memory.skip`."""


Place = Register | Constant | Position | Skip | Buffer


class Operand(NamedTuple):
    """The bits at a place, seen as a dtype."""

    place: Place
    dtype: torch.dtype
    axes: int


class Call(NamedTuple):
    function: Callable[..., object]  # of the arguments, and `out=`
    args: tuple[Operand, ...]
    out: Operand


def copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


def _unpack(low: Tensor, high: Tensor, out: Tensor) -> None:
    torch.cat((low, high), -1, out=out)


def _pack(codes: Tensor, out: Tensor) -> None:
    low, high = codes.chunk(2, -1)
    torch.add(low, high, alpha=16, out=out)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    **FUNCTIONS,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "expm1": torch.expm1,
    "subtract_quotient": functools.partial(torch.addcdiv, value=-1),  # it rounds as two calls would
    "finite": functools.partial(torch.nan_to_num, nan=0.0, posinf=0.0, neginf=0.0),
    "canonical_nan": functools.partial(torch.nan_to_num, nan=math.nan, posinf=math.inf, neginf=-math.inf),
}


def axes_of(buffer: Buffer) -> int:
    axes = JOB_AXIS | int(buffer.level)
    return axes & ~_LANES | BYTE_AXIS if buffer.storage == "u4" else axes


def _constant(value: float, dtype: torch.dtype) -> Operand:
    if dtype == torch.float32:
        value = ctypes.c_float(value).value  # torch refuses a number that would overflow
    return Operand(Constant(repr(value), value), dtype, 0)


class Emitter:
    """Emits the calls for one node at a time. It may emit some that nothing uses, which `code.py` drops."""

    def __init__(self, level: Level, widest: torch.dtype) -> None:
        self.calls: list[Call] = []
        self._axes = JOB_AXIS | int(level)
        self._widest = widest
        self._numbers = itertools.count()
        self._values: dict[Node, Operand] = {}
        # For an i32: a cheaper operand that has its low bits, and how many of them.
        self._low_bits: dict[Node, tuple[Operand, int]] = {}

    def add(self, node: Node) -> None:
        self._values[node] = self._value(node, [self._values[arg] for arg in node.args])

    def stored(self, buffer: Buffer, node: Node, skippable: bool) -> Operand:
        """A register with what the buffer is to hold. If `skippable`, a skipped step keeps the old bits."""
        old = self._memory(buffer)
        if buffer.storage == "u4":
            codes = self._convert(self._values[node], torch.uint8, self._axes)
            codes = self._call(torch.bitwise_and, codes, _constant(15, torch.uint8))
            new = self._call(_pack, codes, axes=old.axes)
        else:
            new = self._truncated(node, old.dtype)
        if skippable:
            return self._call(torch.where, Operand(Skip(), torch.bool, 0), old, new)
        if new.axes == old.axes and isinstance(new.place, Register):
            return new
        return self._call(copy, new, axes=old.axes)

    def _call(
        self,
        function: Callable[..., object],
        *args: Operand,
        dtype: torch.dtype | None = None,
        axes: int | None = None,
    ) -> Operand:
        if axes is None:
            axes = functools.reduce(operator.or_, (arg.axes for arg in args))
        out = Operand(Register(next(self._numbers)), dtype or args[-1].dtype, axes)
        self.calls.append(Call(function, args, out))
        return out

    def _convert(self, x: Operand, dtype: torch.dtype, axes: int | None = None) -> Operand:
        if x.dtype == dtype and axes in (None, x.axes):
            return x
        return self._call(copy, x, dtype=dtype, axes=axes)

    def _truncated(self, node: Node, dtype: torch.dtype) -> Operand:
        cheaper, bits = self._low_bits.get(node, (self._values[node], 0))
        enough = not dtype.is_floating_point and bits >= 8 * dtype.itemsize
        return self._convert(cheaper if enough else self._values[node], dtype)

    def _memory(self, buffer: Buffer) -> Operand:
        return Operand(buffer, dtype_of(buffer.storage, self._widest), axes_of(buffer))

    def _unsigned(self, node: Node, code: Operand) -> Operand:
        self._low_bits[node] = code, 16
        return self._call(torch.bitwise_and, self._convert(code, torch.int32), _constant(0xFFFF, torch.int32))

    def _load(self, node: Node) -> Operand:
        x = self._memory(node.attr)
        if node.attr.storage == "u16":
            return self._unsigned(node, x)
        if node.attr.storage == "u4":
            low = self._call(torch.bitwise_and, x, _constant(15, x.dtype))
            high = self._call(torch.bitwise_right_shift, x, _constant(4, x.dtype))
            x = self._call(_unpack, low, high, axes=x.axes & ~BYTE_AXIS | _LANES)
        return self._convert(x, dtype_of(node.dtype, self._widest))

    def _shift_right(self, node: Node, x: Operand, count: Operand) -> Operand:
        """A logical shift, made from torch's arithmetic one."""
        kept = 8 * x.dtype.itemsize - node.args[1].attr
        if kept == 8 * x.dtype.itemsize:
            return x
        shifted = self._call(torch.bitwise_right_shift, x, count)
        self._low_bits[node] = shifted, kept
        return self._call(torch.bitwise_and, shifted, _constant((1 << kept) - 1, x.dtype))

    def _fmod(self, x: Operand, y: Operand) -> Operand:
        """Takes large multiples of `y` off first, since `torch.fmod` can be NaN if the quotient overflows."""
        factor = _constant(2.0 ** (100 if y.dtype == torch.float32 else 700), y.dtype)
        large = self._call(torch.mul, y, factor)
        for divisor in (self._call(torch.mul, large, factor), large, y):
            x = self._call(torch.fmod, x, divisor)
        return x

    def _reduce(self, function: Callable[..., Tensor], x: Operand, axes: int) -> Operand:
        dims = [dim for dim, axis in enumerate(DIMS) if axis & x.axes & ~axes]
        if not dims:  # torch would take an empty list for all dimensions
            return x
        return self._call(functools.partial(function, dim=dims, keepdim=True), x, axes=axes)

    def _value(self, node: Node, args: list[Operand]) -> Operand:
        dtype = dtype_of(node.dtype, self._widest)
        match node.op:
            case "const":
                return _constant(node.attr, dtype)
            case "position":
                return Operand(Position(int(node.level)), dtype, int(node.level))
            case "load":
                return self._load(node)
            case "cast":
                source = node.args[0]
                as_stored = source.op == "load" and source.attr.storage in ("i8", "u8", "i16")
                return self._convert(self._memory(source.attr) if as_stored else args[0], dtype)
            case "bitcast":
                x = self._call(copy, args[0]) if isinstance(args[0].place, Constant) else args[0]
                return x._replace(dtype=dtype)
            case "to_bf16" | "to_fp16":
                half = self._convert(args[0], torch.bfloat16 if node.op == "to_bf16" else torch.float16)
                return self._unsigned(node, half._replace(dtype=torch.int16))
            case "from_bf16" | "from_fp16":
                code = self._truncated(node.args[0], torch.int16)
                half = code._replace(dtype=torch.bfloat16 if node.op == "from_bf16" else torch.float16)
                return self._convert(half, dtype)
            case "shl" if (
                node.dtype == "i32" and node.args[0] in self._low_bits and node.args[1].op == "const"
            ):
                cheaper, bits = self._low_bits[node.args[0]]
                if bits + node.args[1].attr >= 32:
                    args[0] = self._convert(cheaper, dtype)
            case "shr":
                return self._shift_right(node, *args)
            case "div" if not dtype.is_floating_point:
                return self._call(functools.partial(torch.div, rounding_mode="trunc"), *args)
            case "fmod":
                return self._fmod(*args)
            case "block_max":
                x = self._convert(args[0], dtype, self._axes)
                return self._reduce(torch.amax, x, self._axes & ~_LANES)
            case "reduce":
                is_sum = node.attr == "sum"
                x = self._convert(args[0], dtype if is_sum else args[0].dtype, self._axes)
                part = self._reduce(torch.sum if is_sum else torch.amax, x, JOB_AXIS | int(node.level))
                return self._convert(part, dtype)
        return self._call(_FUNCTIONS[node.op], *args, dtype=dtype)
