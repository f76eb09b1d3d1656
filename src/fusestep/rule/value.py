"""`Value`: the stand-in for a tensor that turns Python's operators into IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from . import ir
from .ir import DType, Level, Node


class RuleError(TypeError):
    """An update rule did something that cannot become a kernel. The message says what to write instead.

    Examples:
        >>> g.sqrt()
        Traceback (most recent call last):
        fusestep.rule.value.RuleError: The tensor attribute .sqrt cannot be traced. Write sqrt(x)...
    """


# What to write for the functions and attributes that a user of torch or numpy reaches for.
_INSTEAD = {
    name: advice
    for names, advice in {
        "sqrt": "sqrt(x)",
        "rsqrt": "1 / sqrt(x)",
        "exp": "exp(x)",
        "log": "log(x)",
        "cos": "cos(x)",
        "tanh": "tanh(x)",
        "atan2 arctan2": "atan2(y, x)",
        "floor": "floor(x)",
        "ceil": "-floor(-x)",
        "remainder mod": "x % y",
        "floor_divide": "x // y",
        "sign sgn": "sign(x)",
        "abs absolute": "abs(x)",
        "pow power square": "x ** y",
        "add sub subtract mul multiply div divide neg addcmul addcdiv": "+ - * /, and assign the result",
        "matmul mm bmm": "call(function, x), which runs torch code on whole matrices",
        "lerp": "lerp(start, end, weight)",
        "where masked_fill": "where(condition, a, b)",
        "maximum minimum": "maximum(x, y) or minimum(x, y)",
        "clamp clamp_min clamp_max clip": "clamp(x, low, high)",
        "max amax": "amax(x), or maximum(x, y) for two values",
        "min amin": "-amax(-x), or minimum(x, y) for two values",
        "sum": "total(x)",
        "mean": "mean(x)",
        "norm linalg_norm linalg_vector_norm": "norm(x)",
        "numel shape size": "count(x), or count(x, 'row') for the length of a row",
        "dim ndim": "w.ndim, on the weight as the rule received it",
        "zeros_like ones_like full_like": "a plain number; a Slot's `init` is its starting value",
        "clone copy detach data float double to": "x itself: values never change, and have no dtype to set",
    }.items()
    for name in names.split()
}


def _unknown_function(described: str, name: str = "") -> NoReturn:
    if advice := _INSTEAD.get(name.removesuffix("_")):
        raise RuleError(f"{described} cannot be traced. Write {advice}. The functions are in fusestep.rule.")
    raise RuleError(
        f"{described} cannot be traced. Use + - * / // % **, abs() and the functions of fusestep.rule, "
        "such as sqrt(x), maximum(x, y) and norm(x)."
    )


def _refusal(described: str, name: str = "") -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        _unknown_function(described, name)

    return refuse


class Value:
    """A weight, gradient, state or option inside a rule, or anything computed from them.

    It supports `+ - * / // % **`, `abs` and comparisons, and `& | ~` on conditions. It holds no data.

    Examples:
        >>> shrunk = w - h.lr * (abs(g) > 1) * g
    """

    __slots__ = ("_node", "_real")

    def __init__(self, node: Node, real: DType = "f32") -> None:
        self._node = node
        self._real = real  # the dtype of element maths; coarser maths is f64

    def __add__(self, other: Operand) -> Value:
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        if self._node.level == Level.ELEMENT and lift(other)._node.level == Level.TENSOR:
            return self * (1 / lift(other))  # one division for the tensor, not one for each element
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return arithmetic("div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Operand) -> Value:
        return _divmod(other, self)[0]

    def __mod__(self, other: Operand) -> Value:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Operand) -> Value:
        return _divmod(other, self)[1]

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, Value):
            lift(exponent)
            # A general power is a library call for each element.
            if exponent in (2, 3, 4):
                return self * self if exponent == 2 else self ** (exponent - 1) * self
            if exponent in (0.5, 1):
                return arithmetic("sqrt", self) if exponent == 0.5 else self * 1
            if exponent in (-0.5, -1, -2):
                return 1 / self**-exponent
        return arithmetic("pow", self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return arithmetic("pow", base, self)

    def __neg__(self) -> Value:
        return arithmetic("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return arithmetic("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return arithmetic("lt", self, other, result="bool")

    def __le__(self, other: Operand) -> Value:
        return arithmetic("le", self, other, result="bool")

    def __gt__(self, other: Operand) -> Value:
        return arithmetic("lt", other, self, result="bool")

    def __ge__(self, other: Operand) -> Value:
        return arithmetic("le", other, self, result="bool")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic("eq", self, other, result="bool")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic("ne", self, other, result="bool")

    def __and__(self, other: Operand) -> Value:
        return bitwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return bitwise("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return bitwise("xor", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        return bitwise("xor", self, -1)

    def __lshift__(self, count: int | Value) -> Value:
        return bitwise("shl", self, count)

    def __rshift__(self, count: int) -> Value:
        return bitwise("shr", self, count)

    def __bool__(self) -> bool:
        raise RuleError(
            "Python cannot branch on a value that exists only at run time. Write where(condition, a, b) for "
            "`if`, maximum() and minimum() for max() and min(), and & | ~ for and, or, not. "
            "`if h.option:` works, and asks whether the option is set."
        )

    def __array_ufunc__(self, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        _unknown_function(f"numpy.{function.__name__}", function.__name__)

    def __array_function__(self, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        _unknown_function(f"numpy.{function.__name__}", function.__name__)

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        _unknown_function(f"torch.{function.__name__}", function.__name__)

    if not TYPE_CHECKING:  # so that a type checker flags these too
        __float__ = __index__ = __round__ = _refusal("A function of Python numbers")
        __floor__ = _refusal("math.floor", "floor")
        __ceil__ = _refusal("math.ceil", "ceil")
        __matmul__ = __rmatmul__ = _refusal("A matrix product", "matmul")
        __getitem__ = __setitem__ = _refusal("Indexing")
        __iter__ = __len__ = _refusal("A loop over elements")

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            _unknown_function(f"The tensor attribute .{name}", name)


Operand: TypeAlias = Value | float


def lift(x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    if type(x).__name__ == "Kept":
        raise RuleError("An Opaque slot is for call() alone. Have the function return what the rule needs.")
    if not isinstance(x, int | float):
        raise RuleError(
            f"A rule computes with its arguments and Python numbers, not with {type(x).__name__}."
        )
    return Value(ir.const(x, "f64"))


def unify(*operands: Operand, beside: Value | None = None) -> tuple[list[Node], DType]:
    """Casts the operands to their result's dtype. Returns them, and the dtype of element maths.

    The result also varies over the axes of `beside`, such as the condition of a `where`.
    """
    values = [x for x in (*operands, beside) if isinstance(x, Value)]
    real: DType = "f64" if any(x._real == "f64" for x in values) else "f32"
    dtypes = {x._node.dtype for x in operands if isinstance(x, Value)}
    dtype: DType
    if dtypes and dtypes <= {"i32", "i64"}:
        dtype = "i64" if "i64" in dtypes else "i32"
    elif ir.joint_level(x._node for x in values) == Level.ELEMENT:
        dtype = real
    else:
        dtype = "f32" if dtypes == {"f32"} else "f64"
    return [ir.cast(lift(x)._node, dtype) for x in operands], real


def arithmetic(op: str, *operands: Operand, result: DType | None = None) -> Value:
    nodes, real = unify(*operands)
    return Value(ir.node(op, *nodes, dtype=result), real)


def _divmod(dividend: Operand, divisor: Operand) -> tuple[Value, Value]:
    """As in torch: the quotient is rounded down, and a remainder has the divisor's sign."""
    nodes, real = unify(dividend, divisor)
    x, y = (Value(each, real) for each in nodes)

    def select(condition: Value, a: Value, b: Value) -> Value:
        return Value(ir.node("select", condition._node, a._node, b._node), real)

    rest = arithmetic("fmod", x, y)
    opposite = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    # floor(x / y) can be 1 too large, as for 1 / 0.1. (x - rest) / y is whole, up to a rounding error.
    near = arithmetic("div", x - rest, y)
    near = select(opposite, near - 1, near)
    whole = arithmetic("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    ratio = arithmetic("div", x, y)
    whole = select(near == 0, ratio * 0, whole)  # a zero has the ratio's sign
    return select(y == 0, ratio, whole), select(opposite, rest + y, rest)


def bitwise(op: str, x: Value, y: Operand) -> Value:
    other = y._node if isinstance(y, Value) else ir.const(y, x._node.dtype)
    if x._node.dtype[0] == "f" or other.dtype != x._node.dtype:
        raise RuleError("& | and ~ combine conditions. Put each comparison in brackets: (a > 0) & (b > 0).")
    return Value(ir.node(op, x._node, other), x._real)


def convert(x: Value, dtype: DType) -> Value:
    """`x` in another dtype. A float's dtype becomes that of the element maths done with it."""
    return Value(ir.cast(x._node, dtype), "f64" if dtype == "f64" else "f32")


def reinterpret(x: Value, dtype: DType) -> Value:
    return Value(ir.node("bitcast", x._node, dtype=dtype))
