"""What an update rule is written with. See docs/writing-a-rule.md."""

from .common import MOMENTS, adam_update, cautious, debias, decay, moments, scaled
from .maths import cos, ema, ema_of_square, exp, lerp, log, maximum, minimum, sign, sqrt, where
from .reductions import amax, count, mean, norm, orthogonalize, rms, total
from .trace import Options, Slot, State, Weight, limit_rounding
from .value import RuleError, Value

__all__ = [
    "MOMENTS",
    "Options",
    "RuleError",
    "Slot",
    "State",
    "Value",
    "Weight",
    "adam_update",
    "amax",
    "cautious",
    "cos",
    "count",
    "debias",
    "decay",
    "ema",
    "ema_of_square",
    "exp",
    "lerp",
    "limit_rounding",
    "log",
    "maximum",
    "mean",
    "minimum",
    "moments",
    "norm",
    "orthogonalize",
    "rms",
    "scaled",
    "sign",
    "sqrt",
    "total",
    "where",
]
