"""Finds the subgraphs that a backend has a quicker way to compute.

A pattern spells out a whole computation, so a match proves what the subgraph means, whoever wrote it.
A graph that is spelled in another way runs operation by operation: slower, with the same result.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..rule import ir
from ..rule.ir import DType, Level, Node
from ..rule.maths import where
from ..rule.value import Value, reinterpret

SIGN = 0x8000_0000
FP16_TINY = 2.0**-14


class Pattern(NamedTuple):
    graph: Node  # its inputs match any node of their dtype
    # Takes what the inputs matched, by their names. None declines the match.
    replace: Callable[..., Node | None]


def anything(name: str, dtype: DType) -> Value:
    return Value(ir.node("input", dtype=dtype, level=Level.ELEMENT, attr=name), dtype)


def integer(number: int) -> Value:
    return Value(ir.const(number, "i32"))


def bits(x: Value) -> Value:
    return reinterpret(x, "i32")


def half_to_even(word: Value, x: Value) -> Value:
    return (word + where(x == x, 0x7FFF + ((word >> 16) & 1), 0)) >> 16


def fp16_word(x: Value) -> Value:
    size = abs(x)
    rebiased = where(size < FP16_TINY, bits(size + FP16_TINY) - (113 << 23), bits(size) - (112 << 23))
    word = where(size < 65536, rebiased << 3, where(x == x, integer(0x7C00_0000), 0x7E00_0000))
    return word | (bits(x) & SIGN)


def fp16_code(x: Value) -> Value:
    subnormal = (bits(abs(x) + 0.5) - (126 << 23)) | ((bits(x) & SIGN) >> 16)
    return where(abs(x) < FP16_TINY, subnormal, half_to_even(fp16_word(x), x))


def fp16_value(code: Value) -> Value:
    word = code << 16
    size = (word & (SIGN - 1)) >> 3
    subnormal = bits(reinterpret(size + (113 << 23), "f32") - FP16_TINY)
    normal = size + where(size < 31 << 23, integer(112 << 23), 224 << 23)
    return reinterpret(where(size < 1 << 23, subnormal, normal) | (word & SIGN), "f32")


def bit_width(x: Node) -> int:
    """How many of the low bits may be set."""
    if x.op in ("and", "xor"):
        return (min if x.op == "and" else max)(map(bit_width, x.args))
    if x.op == "const" and x.attr >= 0:
        return int(x.attr.bit_length())
    return 32 - x.args[1].attr if x.op == "shr" else 32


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
            if (other := pattern.replace(**inputs)) is not None:
                return other
    return ir.with_args(node, (new[arg] for arg in node.args))


def replaced(roots: Iterable[Node], patterns: list[Pattern]) -> list[Node]:
    roots = list(roots)
    new: dict[Node, Node] = {}
    for node in ir.walk(roots):
        new[node] = _replacement(node, new, patterns)
    return [new[root] for root in roots]
