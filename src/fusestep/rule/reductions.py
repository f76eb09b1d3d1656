"""Sums and maxima over a weight, over its matrices, rows or columns, and sums over many weights."""

from typing import Literal

from . import ir
from .global_sums import SHARED, global_sum
from .ir import Level, Node
from .maths import maximum, sqrt
from .value import RuleError, Value, lift, unify

Per = Literal["optimizer", "group", "tensor", "matrix", "row", "column"]

LEVELS = {
    "element": Level.ELEMENT,
    "row": Level.ROW,
    "column": Level.COLUMN,
    "matrix": Level.MATRIX,
    "tensor": Level.TENSOR,
    "group": Level.TENSOR,
    "optimizer": Level.TENSOR,
}
SIZE_FACTS = ("global_batches", "global_rows", "global_columns")


def _level(per: Per) -> Level:
    if per not in LEVELS or LEVELS[per] == Level.ELEMENT:
        raise RuleError(
            f"per={per!r} is not one of 'optimizer', 'group', 'tensor', 'matrix', 'row' and 'column'."
        )
    return LEVELS[per]


def _reduce(op: str, x: Node, like: Value, per: Per) -> Value:
    if per in SHARED:
        if op != "sum":
            raise RuleError(f"There are only sums over the {per}, and no maxima.")
        return global_sum(x, lift(like), per)
    level, real = x.level & _level(per), lift(like)._real
    if level == x.level:
        return Value(x, real)
    return Value(ir.node("reduce", x, dtype="f64", level=level, attr=op), real)


def count(x: Value, per: Per = "tensor") -> Value:
    """How many entries of `x` the whole tensor has, or each of its matrices, rows or columns.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"`, `"column"`, or for all weights of the `"group"` or the
            `"optimizer"`.

    Examples:
        >>> columns = count(w, per="row")
    """
    x = lift(x)
    product = Value(ir.const(1, "f64"), x._real)
    for axis, name in zip(ir.AXES, SIZE_FACTS, strict=True):
        if axis & x._node.level and not axis & _level(per):
            product = product * Value(ir.cast(ir.fact(name), "f64"))
    return global_sum(product._node, product, per) if per in SHARED else product


def total(x: Value, per: Per = "tensor") -> Value:
    """The sum over the tensor, or one sum for each matrix, row or column. A condition counts as 0 or 1.

    With `per="optimizer"`, this and the other sums span every weight in the step, on all ranks. With
    `per="group"` they span those of one parameter group.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"`, `"column"`, or for all weights of the `"group"` or the
            `"optimizer"`.

    Examples:
        >>> agreement = total(g * w, per="optimizer")
    """
    return _reduce("sum", unify(x)[0][0], x, per)


def amax(x: Value, per: Per = "tensor") -> Value:
    """The largest entry of the tensor, or of each matrix, row or column.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"` or `"column"`.

    Examples:
        >>> largest = amax(abs(g))
    """
    return _reduce("max", unify(x)[0][0], x, per)


def mean(x: Value, per: Per = "tensor") -> Value:
    """The mean over the tensor, or over each matrix, row or column. That of no entries is 0.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"`, `"column"`, or for all weights of the `"group"` or the
            `"optimizer"`.

    Examples:
        >>> centred = g - mean(g, per="row")
    """
    entries = maximum(count(x, per), 1)
    # Rows and columns take the reciprocal, because a tiny matrix would spend most of its time dividing.
    return total(x, per) / entries if _level(per) == Level.TENSOR else total(x, per) * (1 / entries)


def sum_of_squares(x: Value, per: Per = "tensor") -> Value:
    wide = ir.cast(lift(x)._node, "f64")  # squares of fp32 values would overflow and underflow
    return _reduce("sum", ir.node("mul", wide, wide), x, per)


def norm(x: Value, per: Per = "tensor") -> Value:
    """The L2 norm of the tensor, or of each matrix, row or column.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"`, `"column"`, or for all weights of the `"group"` or the
            `"optimizer"`.

    Examples:
        >>> trust = norm(w) / norm(g)
    """
    return sqrt(sum_of_squares(x, per))


def rms(x: Value, per: Per = "tensor") -> Value:
    """The root mean square over the tensor, or over each matrix, row or column.

    Args:
        x: A value.
        per: `"tensor"`, `"matrix"`, `"row"`, `"column"`, or for all weights of the `"group"` or the
            `"optimizer"`.

    Examples:
        >>> clipped = g / maximum(1, rms(g))
    """
    return sqrt(sum_of_squares(x, per) / maximum(count(x, per), 1))
