"""Arithmetic on pairs of fp32 values, whose sum has about twice the digits of one (Dekker, 1971).

A high part is right by itself to a few units in its last place. A low part is NaN beside an infinity or after
an overflow, so it passes through `finite` before it is added to anything.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...rule import ir, maths
from ...rule.maths import where
from ...rule.value import Value, reinterpret


class Pair(NamedTuple):
    high: Value
    low: Value | None = None  # None stands for zero, and needs no calls


def _number(x: float) -> Value:
    return Value(ir.const(x, "f32"))


def constant(x: float) -> Pair:
    high = ctypes.c_float(x).value
    return Pair(_number(high), _number(x - high) if math.isfinite(high) and x != high else None)


def finite(x: Value) -> Value:
    """`x`, or 0 if it is infinite or NaN."""
    return Value(ir.node("finite", x._node))


def _total(first: Value, *others: Value | None) -> Value:
    for each in others:
        first = first if each is None else first + each
    return first


def _times(x: Value | None, y: Value) -> Value | None:
    return None if x is None else x * y


def _halves(x: Value) -> tuple[Value, Value]:
    """Two parts of 12 bits each, whose products are exact."""
    upper = reinterpret(reinterpret(x, "i32") & -4096, "f32")
    return upper, x - upper


def _product_error(x: Value, y: Value) -> Value:
    (a, b), (c, d) = _halves(x), _halves(y)
    return a * c - x * y + a * d + b * c + b * d


def neg(x: Pair) -> Pair:
    return Pair(-x.high, None if x.low is None else -x.low)


def add(x: Pair, y: Pair) -> Pair:
    rough = x.high + y.high
    share = rough - x.high
    error = (x.high - (rough - share)) + (y.high - share)
    if x.low is None and y.low is None:
        return Pair(rough, error)
    # After a cancellation, the low parts may be as large as what is left of the high ones.
    error = finite(_total(error, x.low, y.low))
    high = rough + error
    return Pair(high, error - (high - rough))


def sub(x: Pair, y: Pair) -> Pair:
    return add(x, neg(y))


def mul(x: Pair, y: Pair) -> Pair:
    error = _product_error(x.high, y.high)
    return Pair(x.high * y.high, _total(error, _times(x.low, y.high), _times(y.low, x.high)))


def div(x: Pair, y: Pair) -> Pair:
    high = x.high / y.high
    rest = x.high - high * y.high - _product_error(high, y.high)
    return Pair(high, _total(rest, x.low, _times(y.low, -high)) / y.high)


def sqrt(x: Pair) -> Pair:
    high = maths.sqrt(x.high)
    rest = x.high - high * high - _product_error(high, high)
    return Pair(high, _total(rest, x.low) / (high + high))


def select(condition: Value, x: Pair, y: Pair) -> Pair:
    high = where(condition, x.high, y.high)
    if x.low is None and y.low is None:
        return Pair(high)
    return Pair(high, where(condition, *(_number(0) if low is None else low for low in (x.low, y.low))))


def _series(x: Pair, second: float, others: Sequence[float]) -> Pair:
    """x + second·x² + others[0]·x³ + ..., for a small x. `second` is a power of two."""
    tail = _number(others[-1])
    for coefficient in reversed(others[:-1]):
        tail = tail * x.high + coefficient
    square = mul(x, x)
    quadratic = Pair(square.high * second, _times(square.low, _number(second)))
    return add(add(x, quadratic), Pair(square.high * x.high * tail))


def rounded_log(x: Pair) -> Value:
    return maths.log(x.high) if x.low is None else maths.log(x.high) + finite(x.low / x.high)


def rounded_pow(x: Pair, y: Value) -> Value:
    """The exponent multiplies the error of the base: 0.999 in fp32 is off by 1.3e-5 after 1,000 steps."""
    power = x.high**y
    return power if x.low is None else power + finite(power * expm1(y * x.low / x.high))


def expm1(x: Value) -> Value:
    return Value(ir.node("expm1", x._node))


# log, exp and power have a low part only near 1, which is where a rule's subtractions cancel.


def log(x: Pair) -> Pair:
    offset = sub(x, constant(1))
    near = _series(offset, -0.5, [(-1) ** (n + 1) / n for n in range(3, 9)])
    return select(abs(offset.high) < 1 / 16, near, Pair(rounded_log(x)))


def _exp_or(x: Pair, far: Value) -> Pair:
    near = add(constant(1), _series(x, 0.5, [1 / math.factorial(n) for n in range(3, 9)]))
    return select(abs(x.high) < 1 / 4, near, Pair(far))


def exp(x: Pair) -> Pair:
    return _exp_or(x, maths.exp(x.high))


def power(x: Pair, y: Pair) -> Pair:
    return _exp_or(mul(y, log(x)), rounded_pow(x, y.high))
