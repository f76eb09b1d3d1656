"""Finds the subgraphs that one torch call computes.

A pattern spells out a whole computation, so a match proves what the subgraph means, whoever wrote it.
A graph that is spelled in another way runs operation by operation: slower, with the same result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from ...rule import ir, maths
from ...rule.ir import DType, Level, Node
from ...rule.maths import where
from ...rule.value import Value, convert, reinterpret

_SIGN = 0x8000_0000
_FP16_TINY = 2.0**-14


class Pattern(NamedTuple):
    graph: Node  # its inputs match any node of their dtype
    # Takes what the inputs matched, by their names. None declines the match.
    replace: Callable[..., Node | None]


def _any(name: str, dtype: DType) -> Value:
    return Value(ir.node("input", dtype=dtype, level=Level.ELEMENT, attr=name), dtype)


def _integer(number: int) -> Value:
    return Value(ir.const(number, "i32"))


def _bits(x: Value) -> Value:
    return reinterpret(x, "i32")


def _half_to_even(word: Value, x: Value) -> Value:
    return (word + where(x == x, 0x7FFF + ((word >> 16) & 1), 0)) >> 16


def _bf16_code_with_one_nan(x: Value) -> Value:
    return where(x != x, 0x7FC0, (_bits(x) + 0x7FFF + ((_bits(x) >> 16) & 1)) >> 16)


def _fp16_code(x: Value) -> Value:
    size, sign = abs(x), _bits(x) & _SIGN
    rebiased = where(size < _FP16_TINY, _bits(size + _FP16_TINY) - (113 << 23), _bits(size) - (112 << 23))
    word = where(size < 65536, rebiased << 3, where(x == x, _integer(0x7C00_0000), 0x7E00_0000)) | sign
    subnormal = (_bits(size + 0.5) - (126 << 23)) | (sign >> 16)
    return where(size < _FP16_TINY, subnormal, _half_to_even(word, x))


def _fp16_value(code: Value) -> Value:
    word = code << 16
    size = (word & (_SIGN - 1)) >> 3
    subnormal = _bits(reinterpret(size + (113 << 23), "f32") - _FP16_TINY)
    normal = size + where(size < 31 << 23, _integer(112 << 23), 224 << 23)
    return reinterpret(where(size < 1 << 23, subnormal, normal) | (word & _SIGN), "f32")


def _casts() -> Iterator[Pattern]:
    def to_half(dtype: torch.dtype) -> Callable[..., Node]:
        return lambda x: ir.node("to_half", x, dtype="i32", attr=dtype)

    def from_half(dtype: torch.dtype) -> Callable[..., Node | None]:
        # A code that was computed is an i32 already, and shifting it is one call.
        return lambda code: ir.node("from_half", code, dtype="f32", attr=dtype) if code.op == "load" else None

    x, code = _any("x", "f32"), _any("code", "i32")
    yield Pattern(_half_to_even(_bits(x), x)._node, to_half(torch.bfloat16))
    yield Pattern(_bf16_code_with_one_nan(x)._node, to_half(torch.bfloat16))
    yield Pattern(_fp16_code(x)._node, to_half(torch.float16))
    yield Pattern(reinterpret(code << 16, "f32")._node, from_half(torch.bfloat16))
    yield Pattern(_fp16_value(code)._node, from_half(torch.float16))


def _flush(x: Node, limit: Node) -> Node | None:
    return ir.node("flush", x, attr=limit.attr) if limit.op == "const" and limit.attr > 0 else None


def _outcomes(node: Node) -> list[Node]:
    """What a value is one of, but for its rounding."""
    if node.op == "select":
        return [*_outcomes(node.args[1]), *_outcomes(node.args[2])]
    return _outcomes(node.args[0]) if node.op == "cast" and node.args[0].dtype == "f64" else [node]


def _flush_unless_zero(x: Node, limit: Node, definition: Node) -> Node | None:
    """For a limit that an option switches between a number and zero."""
    limits = set(_outcomes(definition)) - {ir.const(0, "f32"), ir.const(0, "f64")}
    if len(limits) != 1 or (flushed := _flush(x, *limits)) is None:
        return None
    # A flushed value has all of its old bits or none.
    restored = _bits(Value(x)) & where(Value(limit) == 0, _integer(-1), 0)
    return reinterpret(_bits(Value(flushed)) | restored, "f32")._node


def _sign(x: Node) -> Node:
    """`torch.sign` of a NaN differs between devices."""
    value = Value(x, x.dtype)
    return ir.node("sub", convert(value > 0, x.dtype)._node, convert(value < 0, x.dtype)._node)


def _extreme(op: str, of_number: bool) -> Callable[..., Node | None]:
    def replace(x: Node, y: Node) -> Node | None:
        may_be_nan = y.op != "const" or y.attr != y.attr
        return None if of_number and may_be_nan else ir.node(op, x, y)

    return replace


def _choices(dtype: DType) -> Iterator[Pattern]:
    """A comparison and a `where` cost several times as much as any of these."""
    x, y, limit = _any("x", dtype), _any("y", dtype), _any("limit", dtype)
    yield Pattern(where(abs(x) < limit, 0, x)._node, _flush)
    yield Pattern(maths.sign(x)._node, _sign)
    yield Pattern(where((x > y) | (x != x), x, y)._node, _extreme("max", False))
    yield Pattern(where((x < y) | (x != x), x, y)._node, _extreme("min", False))
    yield Pattern(where(x < y, y, x)._node, _extreme("max", True))
    yield Pattern(where(x > y, y, x)._node, _extreme("min", True))


def _patterns(scratch: Mapping[Node, Node]) -> Iterator[Pattern]:
    x, limit = _any("x", "f32"), _any("limit", "f32")
    yield from _casts()
    yield from _choices("f32")
    yield from _choices("f64")
    yield Pattern(where(x == x, x, math.nan)._node, lambda x: ir.node("one_nan", x))
    yield Pattern(
        where(abs(x) < limit, 0, x)._node,
        lambda x, limit: _flush_unless_zero(x, limit, scratch.get(limit, limit)),
    )


def _matches(pattern: Node, node: Node, found: dict[Node, Node]) -> bool:
    if pattern in found or pattern.dtype != node.dtype:
        return found.get(pattern) is node
    found[pattern] = node
    if pattern.op == "input":
        return True
    if pattern.op == "const":
        return pattern is node
    return pattern.op == node.op and all(
        _matches(*pair, found) for pair in zip(pattern.args, node.args, strict=True)
    )


def _replacement(node: Node, new: dict[Node, Node], patterns: list[Pattern]) -> Node:
    for pattern in patterns:
        found: dict[Node, Node] = {}
        if _matches(pattern.graph, node, found):
            inputs = {each.attr: new[match] for each, match in found.items() if each.op == "input"}
            if (replaced := pattern.replace(**inputs)) is not None:
                return replaced
    args = (new[arg] for arg in node.args)
    return ir.node(node.op, *args, dtype=node.dtype, level=node.level, attr=node.attr)


def simplified(roots: Iterable[Node], scratch: Mapping[Node, Node]) -> list[Node]:
    """The graphs, with each match replaced. `scratch` has the value behind each load of scratch."""
    roots, patterns = list(roots), list(_patterns(scratch))
    new: dict[Node, Node] = {}
    for node in ir.walk(roots):
        new[node] = _replacement(node, new, patterns)
    return [new[root] for root in roots]
