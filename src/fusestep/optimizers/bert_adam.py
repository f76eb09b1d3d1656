"""The Adam of the original BERT code."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, one_of
from ..rule import MOMENTS, Options, State, Value, Weight, cos, masked, maximum, moments, scaled, sqrt, where
from .signatures import OptionsAfterClipping

Schedule = Literal["warmup_linear", "warmup_constant", "warmup_cosine", "warmup_poly"]


def _schedule(state: State, h: Options) -> Value:
    x = (state.step - 1) / h.t_total
    after: dict[str, Value | float] = {
        "warmup_constant": 1,
        "warmup_linear": maximum((x - 1) / (h.warmup - 1), 0),
        "warmup_cosine": (1 + cos(math.pi * x)) / 2,
        "warmup_poly": sqrt(maximum(1 - x, 0)),
    }
    return where(h.t_total == -1, 1, where(x < h.warmup, x / h.warmup, after[h.schedule]))


class BertAdam(Optimizer, family="BertAdam", non_negative=("e", "weight_decay")):
    """The Adam of BERT's first code: no bias correction, and a built-in warm-up and schedule.

    It replaces torch_npu's `NpuFusedBertAdam`. From Kingma and Ba, 2015, "Adam: A Method for Stochastic
    Optimization" (arXiv:1412.6980).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  w ← w − lr·s·(m / (√v + ε) + λw)

    With x = (t − 1) / `t_total`, s rises as x / `warmup`, and then follows `schedule`.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The peak learning rate. It has no default: give it here or in every group.
        warmup: The share of `t_total` that warms up, or -1 for none.
        t_total: The number of steps in the run. With -1, s is always 1.
        schedule: `"warmup_linear"`, `"warmup_constant"`, `"warmup_cosine"` or `"warmup_poly"`.
        b1: β1.
        b2: β2.
        e: ε.
        weight_decay: λ, the decoupled weight decay.
        max_grad_norm: Clips the norm of all gradients to this. None, or a number up to 0, turns gradient
            clipping off.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.BertAdam(model.parameters(), lr=2e-5, warmup=0.1, t_total=1000)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {name: replace(slot, flush="e") for name, slot in MOMENTS.items()}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        warmup: float = -1,
        t_total: int = -1,
        schedule: Schedule = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
        **options: Unpack[OptionsAfterClipping],
    ) -> None:
        defaults = dict(
            lr=lr,
            warmup=warmup,
            t_total=t_total,
            schedule=schedule,
            b1=b1,
            b2=b2,
            e=e,
            weight_decay=weight_decay,
        )
        off = isinstance(max_grad_norm, float | Real) and max_grad_norm <= 0
        super().__init__(params, defaults, max_grad_norm=None if off else max_grad_norm, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        m, v = moments(g, state, h.b1, h.b2)
        update, rate = masked(w, g, h, m / (sqrt(v) + h.e), h.weight_decay)
        return w - h.lr * _schedule(state, h) * (update + scaled(rate, w))

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        one_of("schedule", group["schedule"], get_args(Schedule))
        for name in ("b1", "b2", "warmup"):
            if not 0 <= group[name] < 1 and (name, group[name]) != ("warmup", -1):
                raise ValueError(f"Invalid {name}: {group[name]}. It must be at least 0 and below 1")
        if not (group["t_total"] > 0 or group["t_total"] == -1):
            raise ValueError(f"Invalid t_total: {group['t_total']}. It must be a number of steps, or -1")
