"""Writes a Triton function as text, and renders single IR operations.

Besides `tl`, the text may use `fold_sum`, `fold_max`, `libdevice` and the functions of `intrinsics.py`, which
whoever loads it supplies.
"""

import contextlib
import ctypes
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...rule.ir import DType, Node
from ..job import ABSENT

TYPES = {"f32": "tl.float32", "f64": "tl.float64", "i32": "tl.int32", "i64": "tl.int64", "bool": "tl.int1"}
STORED = TYPES | {
    "bool": "tl.int8",
    "i16": "tl.int16",
    "u16": "tl.uint16",
    "i8": "tl.int8",
    "u8": "tl.uint8",
    "u4": "tl.uint8",
}
# Every kernel's arguments: its list of work, the table, the addresses that rows index, and the skip flag.
SIGNATURE = {"items": "*i64", "table": "*i64", "addresses": "*i64", "skip": "*i8"}
# Whether the job at `row` has anything to do.
RUNS = f"(tl.load(skip) == 0) & (tl.load(addresses + tl.load(row)) != {ABSENT})"

_INFIX = dict(add="+", sub="-", mul="*", rem="%", xor="^", lt="<", le="<=", eq="==", ne="!=")
_OPS = {op: f"{{}} {sign} {{}}" for op, sign in (_INFIX | {"and": "&", "or": "|"}).items()} | {
    "neg": "{} * -1",  # Triton 3.6 renders -x as 0 - x, which gives zero the wrong sign
    "abs": "tl.abs({})",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "select": "tl.where({}, {}, {})",
    "div": "{} // {}",
    "hide": "hide({})",
    **{op: f"{op}({{}}, {{}}, {{}})" for op in ("shift_pair", "add_max", "add_unsigned_min")},
    "unsigned_min": "tl.minimum({}.to(tl.uint32), {}.to(tl.uint32)).to(tl.int32)",
    "floor": "tl.floor({})",
    # tl.exp and its kin are approximations in fp32, and `%` of floats is not exact.
    **{op: f"libdevice.{op}({{}})" for op in ("exp", "log", "cos", "tanh")},
    **{op: f"libdevice.{op}({{}}, {{}})" for op in ("pow", "atan2", "fmod")},
}
# Correctly rounded forms: in fp32, `/` and tl.sqrt are approximations too.
_ROUNDED = {
    ("mul", "f32"): "multiply({}, {})",
    ("div", "f32"): "tl.div_rn({}, {})",
    ("div", "f64"): "{} / {}",
    ("sqrt", "f32"): "tl.sqrt_rn({})",
    ("sqrt", "f64"): "tl.sqrt({})",
}


@dataclass(frozen=True)
class Source:
    """A kernel, ready to compile."""

    name: str
    text: str
    warps: int  # of 32 threads
    registers: int | None  # a limit for each thread, on NVIDIA


def constant(number: float, dtype: DType, shape: Sequence[int] = ()) -> str:
    """A float is written as its bits: Triton rounds a literal to fp32, and may lose the sign of zero."""
    if dtype[0] != "f":
        return f"tl.full({list(shape)}, {int(number)}, {TYPES[dtype]})"
    if dtype == "f32":
        bits = constant(struct.unpack("i", ctypes.c_float(number))[0], "i32", shape)
    else:
        bits = constant(struct.unpack("q", ctypes.c_double(number))[0], "i64", shape)
    return f"{bits}.to({TYPES[dtype]}, bitcast=True)"


def operation(node: Node, args: list[str]) -> str:
    match node.op:
        case "cast":
            return f"{args[0]}.to({TYPES[node.dtype]})"
        case "bitcast":
            return f"{args[0]}.to({TYPES[node.dtype]}, bitcast=True)"
        case "shl":
            return f"{args[0]} << {node.args[1].attr if node.args[1].op == 'const' else args[1]}"
        case "sar":
            return f"{args[0]} >> {node.args[1].attr}"
        case "shr":
            count, width = node.args[1].attr, int(node.dtype[1:])
            return f"({args[0]} >> {count}) & {(1 << width - count) - 1}" if count else args[0]
    return (_ROUNDED.get((node.op, node.dtype)) or _OPS[node.op]).format(*args)


def merge(op: str, x: str, y: str) -> str:
    """One step of a reduction."""
    return f"{x} + {y}" if op == "sum" else f"tl.where(({x} > {y}) | ({x} != {x}), {x}, {y})"


def pointer(address: str, storage: str) -> str:
    return f"({address}).to(tl.pointer_type({STORED[storage]}))"


def address(place: str) -> str:
    """The address that two words of the table stand for."""
    return f"tl.load(addresses + tl.load({place})) + tl.load({place} + 1)"


class Function:
    """One kernel's text. A name is assigned once, unless a loop is meant to carry it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lines = [f"def {name}({', '.join(SIGNATURE)}):"]
        self._names = 0
        self._known: list[dict[str, str]] = [{}]

    def source(self, warps: int, registers: int | None = None) -> Source:
        return Source(self._name, "\n".join(self._lines) + "\n", warps, registers)

    def do(self, statement: str) -> None:
        self._lines.append("    " * len(self._known) + statement)

    def variable(self, expression: str, hint: str = "v") -> str:
        self._names += 1
        self.do(f"{hint}{self._names} = {expression}")
        return f"{hint}{self._names}"

    def let(self, expression: str, hint: str = "v") -> str:
        """A name for the expression, shared with an equal one that is in scope."""
        if expression.isidentifier():
            return expression
        for known in self._known:
            if expression in known:
                return known[expression]
        name = self._known[-1][expression] = self.variable(expression, hint)
        return name

    def unpack(self, pair: str) -> tuple[str, str]:
        """Names for both parts of a pair, which Triton 3.2 cannot index."""
        self._names += 1
        first, second = f"a{self._names}", f"b{self._names}"
        self.do(f"{first}, {second} = {pair}")
        return first, second

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(f"{head}:")
        self._known.append({})
        yield
        self._known.pop()

    def fold(self, op: str, dtype: DType, x: str, dims: Sequence[int]) -> str:
        """Reduces dimensions of `x` to size 1."""
        for dim in dims:
            if op == "sum":
                x = self.let(f"fold_sum({x}, {dim}, keep_dims=True)")
            else:  # Triton's own maximum drops NaN
                lowest, nan = (self.let(constant(each, dtype)) for each in (-math.inf, math.nan))
                has_nan = f"fold_max(({x} != {x}).to(tl.int32), {dim}, keep_dims=True) > 0"
                largest = f"fold_max(tl.where({x} != {x}, {lowest}, {x}), {dim}, keep_dims=True)"
                x = self.let(f"tl.where({has_nan}, {nan}, {largest})")
        return x
