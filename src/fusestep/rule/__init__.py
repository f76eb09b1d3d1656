"""What an update rule is written with. See docs/writing-a-rule.md."""

from .maths import (
    amax,
    cos,
    count,
    ema,
    exp,
    lerp,
    log,
    maximum,
    mean,
    minimum,
    norm,
    orthogonalize,
    rms,
    sign,
    sqrt,
    total,
    where,
)
from .trace import Options, Slot, State, Weight
from .value import RuleError, Value

__all__ = [
    "Options",
    "RuleError",
    "Slot",
    "State",
    "Value",
    "Weight",
    "amax",
    "cos",
    "count",
    "ema",
    "exp",
    "lerp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "rms",
    "sign",
    "sqrt",
    "total",
    "where",
]
