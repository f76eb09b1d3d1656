"""The functions that a rule may call."""

from typing import Literal

from . import ir
from .ir import Level, Node
from .value import Operand, RuleError, Value, arithmetic, convert, lift, reinterpret, unify

Per = Literal["tensor", "matrix", "row", "column"]

LEVELS = {
    "element": Level.ELEMENT,
    "row": Level.ROW,
    "column": Level.COLUMN,
    "matrix": Level.MATRIX,
    "tensor": Level.TENSOR,
}
SIZE_FACTS = ("global_batches", "global_rows", "global_columns")


def sqrt(x: Operand) -> Value:
    """The square root."""
    return arithmetic("sqrt", x)


def exp(x: Operand) -> Value:
    """e to the power `x`."""
    return arithmetic("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return arithmetic("log", x)


def cos(x: Operand) -> Value:
    """The cosine of `x` radians."""
    return arithmetic("cos", x)


def where(condition: Value | bool, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, otherwise `b`. Both are computed; a NaN in the other one is harmless."""
    if isinstance(condition, bool):
        return lift(a if condition else b)
    if not isinstance(condition, Value) or condition._node.dtype != "bool":
        raise RuleError("The first argument of where() is a comparison, such as x > 0.")
    nodes, real = unify(a, b, beside=condition)
    return Value(ir.node("select", condition._node, *nodes), real)


def _is_number(x: Operand) -> bool:
    """Whether `x` is known not to be NaN, which makes a maximum one instruction."""
    return isinstance(x, int | float) and x == x


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of two values; NaN if either is."""
    a = lift(a)
    return where(a < b, b, a) if _is_number(b) else where((a > b) | (a != a), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of two values; NaN if either is."""
    a = lift(a)
    return where(a > b, b, a) if _is_number(b) else where((a < b) | (a != a), a, b)


def sign(x: Value) -> Value:
    """1, -1 or 0. As in torch, the sign of NaN is 0."""
    return where(x > 0, 1, where(x < 0, -1, 0))


def lerp(start: Operand, end: Value, weight: Operand) -> Value:
    """`start + weight * (end - start)`."""
    return start + weight * (end - start)


def ema(average: Value, sample: Operand, beta: Operand) -> Value:
    """One step of an exponential moving average: `beta * average + (1 - beta) * sample`."""
    return beta * average + (1 - beta) * sample


def ema_of_square(average: Value, sample: Value, beta: Operand) -> Value:
    """`ema` of `sample ** 2`. It scales before it squares, as torch does, and so overflows as late."""
    return beta * average + (1 - beta) * sample * sample


def _level(per: Per) -> Level:
    if per not in LEVELS or LEVELS[per] == Level.ELEMENT:
        raise RuleError(f"per={per!r} is not one of 'tensor', 'matrix', 'row' and 'column'.")
    return LEVELS[per]


def _reduce(op: str, x: Node, like: Value, per: Per) -> Value:
    level, real = x.level & _level(per), lift(like)._real
    if level == x.level:
        return Value(x, real)
    return Value(ir.node("reduce", x, dtype="f64", level=level, attr=op), real)


def count(x: Value, per: Per = "tensor") -> Value:
    """How many entries of `x` the whole tensor has, or each of its matrices, rows or columns."""
    x = lift(x)
    product = Value(ir.const(1, "f64"), x._real)
    for axis, name in zip(ir.AXES, SIZE_FACTS, strict=True):
        if axis & x._node.level and not axis & _level(per):
            product = product * Value(ir.cast(ir.fact(name), "f64"))
    return product


def total(x: Value, per: Per = "tensor") -> Value:
    """The sum over the tensor, or one sum for each matrix, row or column. A condition counts as 0 or 1."""
    return _reduce("sum", unify(x)[0][0], x, per)


def amax(x: Value, per: Per = "tensor") -> Value:
    """The largest entry of the tensor, or of each matrix, row or column."""
    return _reduce("max", unify(x)[0][0], x, per)


def mean(x: Value, per: Per = "tensor") -> Value:
    """The mean over the tensor, or over each matrix, row or column. That of no entries is 0."""
    return total(x, per) / maximum(count(x, per), 1)


def sum_of_squares(x: Value, per: Per = "tensor") -> Value:
    wide = ir.cast(lift(x)._node, "f64")  # squares of fp32 values would overflow and underflow
    return _reduce("sum", ir.node("mul", wide, wide), x, per)


def norm(x: Value, per: Per = "tensor") -> Value:
    """The L2 norm of the tensor, or of each matrix, row or column."""
    return sqrt(sum_of_squares(x, per))


def rms(x: Value, per: Per = "tensor") -> Value:
    """The root mean square over the tensor, or over each matrix, row or column."""
    return sqrt(sum_of_squares(x, per) / maximum(count(x, per), 1))


def orthogonalize(x: Value) -> Value:
    """Each matrix of `x` after Muon's Newton-Schulz iteration, in bf16. A rule may do this once.

    The iteration follows the options `ns_coefficients`, `ns_steps` and `eps`, which the group must have.
    """
    if lift(x)._node.level != Level.ELEMENT:
        raise RuleError("orthogonalize() takes a value with an entry for each element of the weight.")
    single = convert(x, "f32")
    bits = reinterpret(single, "i32")
    codes = where(single != single, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # ties to even
    return convert(reinterpret(Value(ir.node("orthogonalize", codes._node)) << 16, "f32"), x._real)
