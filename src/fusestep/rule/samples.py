"""Strided samples of a weight, for estimates that need not see every element."""

from . import ir
from .ir import Level, Node
from .value import RuleError, Value, convert


def every_nth(n: int) -> Value:
    """A condition that holds for the elements `w.flatten()[::n]`, whatever the weight's layout or split.

    Args:
        n: The stride, a positive Python integer.

    Examples:
        >>> sample = where(every_nth(11), g, 0)
    """
    if type(n) is not int or n < 1:
        raise RuleError(f"every_nth() takes a positive Python integer, not {n!r}.")
    return Value(ir.node("input", dtype="bool", level=Level.ELEMENT, attr=("every", n)))


def stride_of(x: Node) -> int | None:
    """The n of an `every_nth`, or None for any other node."""
    return x.attr[1] if x.op == "input" and x.attr[0] == "every" else None


def round_to_bf16(x: Value) -> Value:
    """`x` with bf16's precision, as a slot with `every` keeps it; NaN above 5e33. fp64 weights skip it.

    Args:
        x: A value.

    Examples:
        >>> coarse = round_to_bf16(g)
    """
    if x._real == "f64":
        return x
    # Veltkamp's splitting, in a third of the instructions that integer arithmetic takes.
    narrow = convert(x, "f32")
    spread = narrow * (2**16 + 1)
    rounded = spread - (spread - narrow)
    return Value(ir.cast(rounded._node, x._node.dtype))
