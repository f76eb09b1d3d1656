"""What an update rule is written with. See docs/reference/rules.md."""

from .calls import call, from_group
from .common import MOMENTS, adam_update, cautious, debias, decay, descend, masked, moments, scaled
from .draws import standard_normal, uniform
from .maths import (
    atan2,
    clamp,
    cos,
    ema,
    ema_of_square,
    exp,
    floor,
    lerp,
    log,
    maximum,
    minimum,
    sign,
    sqrt,
    tanh,
    where,
)
from .newton_schulz import NewtonSchulz, matmul_dtype, orthogonalize
from .reductions import amax, count, mean, norm, rms, total
from .samples import every_nth, round_to_bf16
from .trace import Opaque, Options, Slot, State, Weight, limit_rounding, optional
from .value import RuleError, Value

__all__ = [
    "MOMENTS",
    "NewtonSchulz",
    "Opaque",
    "Options",
    "RuleError",
    "Slot",
    "State",
    "Value",
    "Weight",
    "adam_update",
    "amax",
    "atan2",
    "call",
    "cautious",
    "clamp",
    "cos",
    "count",
    "debias",
    "decay",
    "descend",
    "ema",
    "ema_of_square",
    "every_nth",
    "exp",
    "floor",
    "from_group",
    "lerp",
    "limit_rounding",
    "log",
    "masked",
    "matmul_dtype",
    "maximum",
    "mean",
    "minimum",
    "moments",
    "norm",
    "optional",
    "orthogonalize",
    "rms",
    "round_to_bf16",
    "scaled",
    "sign",
    "sqrt",
    "standard_normal",
    "tanh",
    "total",
    "uniform",
    "where",
]
