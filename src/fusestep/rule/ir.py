"""The intermediate representation: an interned graph of typed, broadcasting operations.

A tensor is viewed as (batches, rows, columns), and its columns fall into blocks of `BLOCK_SIZE` lanes.
A node's level is the set of axes that it varies over. Equal nodes are the same object, so common
subexpressions are shared and a graph can be a cache key.

| Op | Arguments, attribute | Meaning |
|---|---|---|
| const | number | |
| input | name | a rule's argument; replaced by loads before a backend sees it |
| load | `Buffer` | the buffer's content before the pass |
| fact | name | an i64 that describes the tensor, such as its global size |
| start, lane | | the flat local index of the block's first element (i64); the place in the block (i32) |
| neg abs sqrt exp log cos tanh floor | x | floats |
| atan2 fmod | x, y | floats, as in C |
| add sub mul div pow | x, y | IEEE, never contracted; integers wrap, and have no pow |
| rem max min | x, y | integers only; div and rem take no negative ones |
| and or xor | x, y | integers and bools |
| shl shr sar | x, constant | shr is logical, sar arithmetic; shl also takes a count that varies |
| lt le eq ne | x, y | only ne is true of a NaN |
| select | condition, x, y | |
| cast, bitcast | x | float to integer truncates, and gives any value when out of range |
| block_max | x | the largest non-negative i32 of a block |
| reduce | x, "sum" or "max" | to the node's level, in f64; max passes NaN on |
| global_sum | x, its number and `per` | this weight's part of a sum over many; to a backend, a reduce |
| call | elements and `kept` values, a `Call` | torch code; backends never see it, `output` or `kept` |
| output | a call, a number | one of its results |
| kept | an output or nothing, a slot's name | an opaque slot, renewed by that or as it is stored |

The *compound* operations are defined by those above, in `lowering.py`. A backend need not know any of them.

| Op | Arguments, attribute | Meaning |
|---|---|---|
| from_bf16 from_fp16 | code | the f32 value of a 16-bit float, whose bits are the low half of an i32 |
| to_bf16 to_fp16 | x | the code nearest to an f32; ties go to the even one |
| to_fp16_stochastic | x, noise | the code of an f32, rounded by adding 13 random bits |
| maximum minimum | x, y | of floats; NaN if either is. Which of 0 and -0 is the larger is left open. |
| sign | x | 1, -1 or 0; 0 for a NaN |
| flush | x, limit, a number | 0 where x is smaller in size than the limit, which is 0 or that number |
| canonical_nan | x | x, with every NaN replaced by the positive quiet one |
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

BLOCK_SIZE = 32
IDENTITY = {"sum": 0.0, "max": -math.inf}  # the starting value of each kind of reduction

DType = Literal["f32", "f64", "i32", "i64", "bool"]
# Narrow integers load as i32 and are truncated by a store. "u4" packs a block into 16 bytes: byte j
# holds lane j in its low half and lane j + 16 in its high half, and each row has whole blocks.
Storage = Literal["f32", "f64", "i32", "i64", "bool", "i16", "u16", "i8", "u8", "u4"]


class Level(enum.IntFlag):
    """Axes, and the sets of them that values vary over."""

    TENSOR = 0
    BATCH_AXIS = 1
    ROW_AXIS = 2
    BLOCK_AXIS = 4
    LANE_AXIS = 8
    COLUMN_AXIS = BLOCK_AXIS | LANE_AXIS
    MATRIX = BATCH_AXIS
    ROW = BATCH_AXIS | ROW_AXIS
    COLUMN = BATCH_AXIS | COLUMN_AXIS
    BLOCK = ROW | BLOCK_AXIS
    ELEMENT = ROW | COLUMN_AXIS


AXES = (Level.BATCH_AXIS, Level.ROW_AXIS, Level.COLUMN_AXIS)
# The order of the small passes. One may read the old state of a later level, so it must run before that
# state is overwritten.
SMALL_LEVELS = (Level.ROW, Level.COLUMN, Level.MATRIX, Level.TENSOR)


Role = Literal[
    "weight",
    "grad",
    "state",  # a tensor of the weight's state; its name is its key there
    "index",  # see `PICKED`
    "option",  # a number from the weight's group
    "setting",  # a number from the runtime, such as the seed or the gradients' norm
    "result",  # of a reduction
    "matrix",  # what torch works on between two passes
    "scratch",  # the backend's own
]


class Buffer(NamedTuple):
    """Memory with one entry for each index of `level`. Names need differ only within a role."""

    role: Role
    name: str
    storage: Storage
    level: Level
    indices: tuple[int, ...] = ()  # into an option that is a tuple

    @property
    def dtype(self) -> DType:
        match self.storage:
            case "f32" | "f64" | "i64" | "bool":
                return self.storage
            case _:
                return "i32"


# The row indices of a sparse gradient. A program that *picks* rows has one batch, and its row r is row
# PICKED[r] of the weight and the state. No index occurs twice. A negative one is padding, and writes nothing.
PICKED = Buffer("index", "", "i64", Level.ROW)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Build it with `node`."""

    op: str
    args: tuple[Node, ...]
    dtype: DType
    level: Level
    attr: Any


Stores = tuple[tuple[Buffer, Node], ...]

_interned: dict[Hashable, Node] = {}


def node(
    op: str, *args: Node, dtype: DType | None = None, level: Level | None = None, attr: Any = None
) -> Node:
    """The interned node. By default it has its last argument's dtype, and varies over all of their axes."""
    if level is None:
        level = joint_level(args)
    dtype = dtype or args[-1].dtype
    # Constants are compared as text, because 0.0 == -0.0 and NaN != NaN.
    key = (op, args, dtype, level, repr(attr) if op == "const" else attr)
    return _interned.get(key) or _interned.setdefault(key, Node(op, args, dtype, level, attr))


def with_args(old: Node, args: Iterable[Node]) -> Node:
    """The same operation, of the same dtype and level, on other arguments."""
    return node(old.op, *args, dtype=old.dtype, level=old.level, attr=old.attr)


def joint_level(nodes: Iterable[Node]) -> Level:
    bits = 0
    for each in nodes:
        bits |= each.level.value
    return Level(bits)


def const(number: float, dtype: DType) -> Node:
    if dtype == "i32":
        number = (int(number) + 2**31) % 2**32 - 2**31
    kind = {"f": float, "i": int, "b": bool}[dtype[0]]
    return node("const", dtype=dtype, attr=kind(number))


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "const":
        return const(x.attr, dtype)
    return node("cast", x, dtype=dtype)


def load(buffer: Buffer) -> Node:
    return node("load", dtype=buffer.dtype, level=buffer.level, attr=buffer)


def fact(name: str) -> Node:
    return node("fact", dtype="i64", attr=name)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under `roots`, arguments first. It does not go below a node for which `stop` is true."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if not stop(current):
                stack.extend((arg, False) for arg in reversed(current.args))
    return order


def squared_f32(x: Node) -> Node | None:
    """The f32 whose square in f64 is `x`, if there is one. That product is exact, so a sum may fuse it."""
    match x:
        case Node(op="mul", dtype="f64", args=(Node(op="cast", args=(Node(dtype="f32") as real,)), other)):
            return real if other is x.args[0] else None
    return None


def depths(nodes: Iterable[Node], op: str) -> dict[Node, int]:
    """For each node, the longest chain of `op` that ends in it. `nodes` are in the order of `walk`."""
    found: dict[Node, int] = {}
    for each in nodes:
        before = max((found[arg] for arg in each.args), default=0)
        found[each] = before + 1 if each.op == op else before
    return found


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The graphs with some nodes replaced by others of the same dtype and level."""
    roots = list(roots)
    new = dict(replacements)
    for old in walk(roots, replacements.__contains__):
        if old not in new:
            new[old] = with_args(old, (new[arg] for arg in old.args))
    return [new[root] for root in roots]


def rewrite(roots: Iterable[Node], replace: Callable[[Node], Node]) -> list[Node]:
    """Applies `replace` to every node, after the node's arguments have been replaced."""
    roots = list(roots)
    new: dict[Node, Node] = {}
    for old in walk(roots):
        new[old] = replace(with_args(old, (new[arg] for arg in old.args)))
    return [new[root] for root in roots]
