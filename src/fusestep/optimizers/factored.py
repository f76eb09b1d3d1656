"""Optimizers that keep a matrix's second moment as row and column averages."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from ..extend import (
    CommonOptions,
    Optimizer,
    Params,
    check_betas,
    check_pair,
)
from ..rule import (
    Options,
    Slot,
    State,
    Value,
    Weight,
    descend,
    ema,
    masked,
    maximum,
    mean,
    minimum,
    rms,
    scaled,
    sqrt,
)


def _refuse_complex(name: str, param: Tensor, label: str) -> None:
    if param.is_complex():
        raise RuntimeError(f"{name} does not support complex parameters, such as {label}")


class Adafactor(Optimizer, family="Adafactor"):
    """Adafactor, as `torch.optim.Adafactor` (Shazeer and Stern, 2018).

        R, C ← averages of g² over rows and columns, with β2 = 1 − t^`beta2_decay`
        u = g / √max(RC / mean(R), ε1²)
        w ← (1 − lr·λ)w − max(ε2, RMS(w))·min(lr, 1 / √t) · u / max(1, RMS(u) / d)

    Matrices are the last two dimensions; a vector keeps a full average. ε1 = None means fp32's machine
    epsilon, also for 16-bit weights, and fp64's for fp64 weights.
    """

    slots = {
        "row_var": Slot("square", per="row", keepdim=True),
        "col_var": Slot("square", per="column", keepdim=True),
        "variance": Slot("square"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, maximize=maximize
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        eps1, eps2 = w.epsilon if h.eps[0] is None else h.eps[0], h.eps[1]
        beta2 = 1 - state.step**h.beta2_decay
        if w.ndim > 1:
            rows = state.row_var = ema(state.row_var, mean(g * g, "row"), beta2)
            columns = state.col_var = ema(state.col_var, mean(g * g, "column"), beta2)
            # The root and the division are taken for each row and column, not for each element.
            rate = 1 / sqrt(rows / maximum(mean(rows, "matrix"), eps1)) * (1 / sqrt(columns))
        else:
            state.variance = ema(state.variance, g * g, beta2)
            rate = 1 / sqrt(state.variance)
        update = g * minimum(rate, 1 / eps1)
        size = maximum(eps2, rms(w)) * minimum(h.lr, 1 / sqrt(state.step))
        update = size / maximum(1, rms(update) / h.d) * update
        return descend(w, g, h, update, shrink=h.lr * h.weight_decay)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_pair(group, "eps")
        eps1, eps2 = group["eps"]
        for holds, demand, value in (
            (group["beta2_decay"] <= 0, "beta2_decay should be <= 0", group["beta2_decay"]),
            (eps1 is None or eps1 >= 0, "epsilon1 should be >= 0", eps1),
            (eps2 >= 0, "epsilon2 should be >= 0", eps2),
            (group["d"] >= 1, "Clipping threshold d should be >= 1", group["d"]),
            (group["weight_decay"] >= 0, "weight_decay should be >= 0", group["weight_decay"]),
        ):
            if not holds:
                raise ValueError(f"{demand} but is: {value}")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        _refuse_complex("Adafactor", param, label)


def _factored_rate(x: Value, state: State, name: str, beta: Value) -> Value:
    """Updates the row and column averages of x, and returns one over the root of their estimate of it."""
    rows = ema(getattr(state, f"{name}_row"), mean(x, "row"), beta)
    columns = ema(getattr(state, f"{name}_col"), mean(x, "column"), beta)
    setattr(state, f"{name}_row", rows)
    setattr(state, f"{name}_col", columns)
    return sqrt(mean(rows, "matrix") / rows) * (1 / sqrt(columns))


class CAME(Optimizer, family="CAME", non_negative=("weight_decay",)):
    """Confidence-guided adaptive memory-efficient optimization, as `came_pytorch.CAME` (Luo et al., 2023).

        u = g / √V(g² + ε1);  u ← u / max(1, RMS(u) / `clip_threshold`);  m ← β1·m + (1 − β1)u
        w ← (1 − lr·λ)w − lr·m / √S((u − m)² + ε2)

    V and S are factored averages over the last two dimensions, with β2 and β3. A vector keeps V in full
    and has no S. As in MindSpore, `beta2_decay` replaces β2 by 1 − t^`beta2_decay`, and `scale_parameter`
    multiplies lr by max(0.001, RMS(w)).
    """

    slots = {
        "exp_avg": Slot("signed", narrowest="int8", flush=True),
        "exp_avg_sq": Slot("square"),
        "exp_avg_sq_row": Slot("square", per="row"),
        "exp_avg_sq_col": Slot("square", per="column"),
        "exp_avg_res_row": Slot("square", per="row"),
        "exp_avg_res_col": Slot("square", per="column"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        beta2_decay: float | None = None,
        scale_parameter: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            eps=eps,
            clip_threshold=clip_threshold,
            betas=betas,
            weight_decay=weight_decay,
            beta2_decay=beta2_decay,
            scale_parameter=scale_parameter,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        (beta1, beta2, beta3), (eps1, eps2) = h.betas, h.eps
        if h.beta2_decay is not None:
            beta2 = 1 - state.step**h.beta2_decay
        if w.ndim > 1:
            update = g * _factored_rate(g * g + eps1, state, "exp_avg_sq", beta2)
        else:
            state.exp_avg_sq = ema(state.exp_avg_sq, g * g + eps1, beta2)
            update = g / sqrt(state.exp_avg_sq)
        update = update / maximum(1, rms(update) / h.clip_threshold)
        m = state.exp_avg = ema(state.exp_avg, update, beta1)
        if w.ndim > 1:
            m = m * _factored_rate((update - m) ** 2 + eps2, state, "exp_avg_res", beta3)
        lr = h.lr * maximum(1e-3, rms(w)) if h.scale_parameter else h.lr
        m, shrink = masked(w, g, h, m, lr * h.weight_decay)
        return w - scaled(shrink, w) - lr * m

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, 3, closed=True)
        check_pair(group, "eps")
        if min(group["eps"]) < 0:
            raise ValueError(f"Invalid eps: {group['eps']}. It holds two numbers, at least 0")
        if not group["clip_threshold"] > 0:
            raise ValueError(f"Invalid clip_threshold: {group['clip_threshold']}")
        if group["beta2_decay"] is not None and not group["beta2_decay"] <= 0:
            raise ValueError(f"beta2_decay should be <= 0 but is: {group['beta2_decay']}")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        _refuse_complex("CAME", param, label)

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        state.pop("RMS", None)  # the peer writes it at every step and never reads it
        return state
