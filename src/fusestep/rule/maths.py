"""The functions of single values that a rule may call."""

from . import ir
from .value import Operand, RuleError, Value, arithmetic, lift, unify


def sqrt(x: Operand) -> Value:
    """The square root.

    Args:
        x: A value or a number.

    Examples:
        >>> root = sqrt(state.exp_avg_sq)
    """
    return arithmetic("sqrt", x)


def exp(x: Operand) -> Value:
    """e to the power `x`.

    Args:
        x: A value or a number.

    Examples:
        >>> decay = exp(-h.lr)
    """
    return arithmetic("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm.

    Args:
        x: A value or a number.

    Examples:
        >>> size = log(abs(g))
    """
    return arithmetic("log", x)


def cos(x: Operand) -> Value:
    """The cosine of `x` radians.

    Args:
        x: A value or a number.

    Examples:
        >>> schedule = (1 + cos(state.step / 1000)) / 2
    """
    return arithmetic("cos", x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent.

    Args:
        x: A value or a number.

    Examples:
        >>> bounded = tanh(g)
    """
    return arithmetic("tanh", x)


def atan2(y: Operand, x: Operand) -> Value:
    """The angle of the point (x, y), from -π to π. It is finite at (0, 0).

    Args:
        y: A value or a number.
        x: Another.

    Examples:
        >>> update = atan2(state.exp_avg, sqrt(state.exp_avg_sq))
    """
    return arithmetic("atan2", y, x)


def floor(x: Operand) -> Value:
    """The largest whole number that is not above `x`.

    Args:
        x: A value or a number.

    Examples:
        >>> epoch = floor(state.step / 1000)
    """
    return arithmetic("floor", x)


def where(condition: Value | bool, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, otherwise `b`. Both are computed; a NaN in the other one is harmless.

    Args:
        condition: A comparison, such as `g > 0`.
        a: A value or a number.
        b: Another.

    Examples:
        >>> first = where(state.step == 1, g, state.exp_avg)
    """
    if isinstance(condition, bool):
        return lift(a if condition else b)
    if not isinstance(condition, Value) or condition._node.dtype != "bool":
        raise RuleError("The first argument of where() is a comparison, such as x > 0.")
    nodes, real = unify(a, b, beside=condition)
    return Value(ir.node("select", condition._node, *nodes), real)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of two values; NaN if either is.

    Args:
        a: A value or a number.
        b: Another.

    Examples:
        >>> clipped = g / maximum(1, rms(g))
    """
    return arithmetic("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of two values; NaN if either is.

    Args:
        a: A value or a number.
        b: Another.

    Examples:
        >>> warm = h.lr * minimum(state.step / 100, 1)
    """
    return arithmetic("minimum", a, b)


def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """`x`, kept within the bounds that are not None. As in torch, NaN passes and `high` wins over `low`.

    Args:
        x: A value or a number.
        low: The lower bound, or None.
        high: The upper bound, or None.

    Examples:
        >>> clipped = clamp(g, -1, 1)
    """
    x = lift(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Value) -> Value:
    """1, -1 or 0. As in torch, the sign of NaN is 0.

    Args:
        x: A value.

    Examples:
        >>> update = h.lr * sign(g)
    """
    return arithmetic("sign", x)


def flush_to_zero(x: Value, tiny: float, enabled: Value | bool) -> Value:
    """`x`, with 0 wherever it is smaller in size than `tiny`. `enabled` is one flag for the tensor."""
    nodes, real = unify(x, where(enabled, tiny, 0))
    return Value(ir.node("flush", *nodes, attr=tiny), real)


def canonical_nan(x: Value) -> Value:
    """`x`, with every NaN replaced by the positive quiet one, which rounding to 16 bits leaves a NaN."""
    return arithmetic("canonical_nan", x)


def lerp(start: Operand, end: Value, weight: Operand) -> Value:
    """`start + weight * (end - start)`.

    Args:
        start: The result where `weight` is 0.
        end: The result where it is 1.
        weight: A value or a number.

    Examples:
        >>> state.exp_avg = lerp(state.exp_avg, g, 0.1)
    """
    return start + weight * (end - start)


def ema(average: Value, sample: Operand, beta: Operand) -> Value:
    """One step of an exponential moving average: `beta * average + (1 - beta) * sample`.

    Args:
        average: The average so far.
        sample: The new value.
        beta: The decay rate.

    Examples:
        >>> state.exp_avg = ema(state.exp_avg, g, 0.9)
    """
    return beta * average + (1 - beta) * sample


def ema_of_square(average: Value, sample: Value, beta: Operand) -> Value:
    """`ema` of `sample ** 2`. It scales before it squares, as torch does, and so overflows as late.

    Args:
        average: The average so far.
        sample: The new value.
        beta: The decay rate.

    Examples:
        >>> state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, 0.999)
    """
    return beta * average + (1 - beta) * sample * sample
