"""The subgraphs that one torch call computes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from ...rule import ir, maths
from ...rule.ir import DType, Node
from ...rule.maths import where
from ...rule.value import Value, convert, reinterpret
from ..matching import Pattern, anything, bits, fp16_code, fp16_value, half_to_even, integer, replaced


def _bf16_code_with_one_nan(x: Value) -> Value:
    return where(x != x, 0x7FC0, (bits(x) + 0x7FFF + ((bits(x) >> 16) & 1)) >> 16)


def _casts() -> Iterator[Pattern]:
    def to_half(dtype: torch.dtype) -> Callable[..., Node]:
        return lambda x: ir.node("to_half", x, dtype="i32", attr=dtype)

    def from_half(dtype: torch.dtype) -> Callable[..., Node | None]:
        # A code that was computed is an i32 already, and shifting it is one call.
        return lambda code: ir.node("from_half", code, dtype="f32", attr=dtype) if code.op == "load" else None

    x, code = anything("x", "f32"), anything("code", "i32")
    yield Pattern(half_to_even(bits(x), x)._node, to_half(torch.bfloat16))
    yield Pattern(_bf16_code_with_one_nan(x)._node, to_half(torch.bfloat16))
    yield Pattern(fp16_code(x)._node, to_half(torch.float16))
    yield Pattern(reinterpret(code << 16, "f32")._node, from_half(torch.bfloat16))
    yield Pattern(fp16_value(code)._node, from_half(torch.float16))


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
    restored = bits(Value(x)) & where(Value(limit) == 0, integer(-1), 0)
    return reinterpret(bits(Value(flushed)) | restored, "f32")._node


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
    x, y, limit = anything("x", dtype), anything("y", dtype), anything("limit", dtype)
    yield Pattern(where(abs(x) < limit, 0, x)._node, _flush)
    yield Pattern(maths.sign(x)._node, _sign)
    yield Pattern(where((x > y) | (x != x), x, y)._node, _extreme("max", False))
    yield Pattern(where((x < y) | (x != x), x, y)._node, _extreme("min", False))
    yield Pattern(where(x < y, y, x)._node, _extreme("max", True))
    yield Pattern(where(x > y, y, x)._node, _extreme("min", True))


def _patterns(scratch: Mapping[Node, Node]) -> Iterator[Pattern]:
    x, limit = anything("x", "f32"), anything("limit", "f32")
    yield from _casts()
    yield from _choices("f32")
    yield from _choices("f64")
    yield Pattern(where(x == x, x, math.nan)._node, lambda x: ir.node("one_nan", x))
    yield Pattern(
        where(abs(x) < limit, 0, x)._node,
        lambda x, limit: _flush_unless_zero(x, limit, scratch.get(limit, limit)),
    )


def simplified(roots: Iterable[Node], scratch: Mapping[Node, Node]) -> list[Node]:
    """The graphs, with each match replaced. `scratch` has the value behind each load of scratch."""
    return replaced(roots, list(_patterns(scratch)))
