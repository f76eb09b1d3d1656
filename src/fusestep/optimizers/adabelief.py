"""Adam with the variance of the gradient for its second moment."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Params
from ..rule import (
    Options,
    Slot,
    State,
    Value,
    Weight,
    debias,
    decay,
    descend,
    ema_of_square,
    lerp,
    limit_rounding,
    maximum,
    sqrt,
    where,
)
from .adam import AdamLike, rectification
from .restart import restart
from .signatures import Betas, OptionsAfterForeach

_FINE_SQUARE = Slot("square", narrowest="bf16")


class AdaBelief(AdamLike, family="AdaBelief", peer_keys=("exp_avg_var",)):
    """AdaBelief, as `timm.optim.AdaBelief` (Zhuang et al., 2020).

        v ← β2·v + (1 − β2)(g − m)² + ε;  w ← (1 − lr·λ)w − lr·m̂ / (√v̂ + ε)

    `rectify` takes `RAdam`'s step instead, from ρ ≥ 5; before that, the step is lr·m̂ with
    `degenerated_to_sgd` and none without. `amsgrad` uses the largest v so far, but not when rectified.
    `fixed_decay` leaves lr out of the decay, and `decoupled_decay=False` adds λw to g instead.
    """

    slots = {
        "exp_avg": Slot("signed", narrowest="int8", flush=True),  # v would take its rounding for variance
        "exp_avg_var": Slot("square"),
        "max_exp_avg_var": _FINE_SQUARE,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0,
        amsgrad: bool = False,
        decoupled_decay: bool = True,
        fixed_decay: bool = False,
        rectify: bool = True,
        degenerated_to_sgd: bool = True,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_decay=decoupled_decay,
            fixed_decay=fixed_decay,
            rectify=rectify,
            degenerated_to_sgd=degenerated_to_sgd,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        shrink, g = decay(w, g, h, h.decoupled_decay, 1 if h.fixed_decay else h.lr)
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = largest = state.exp_avg_var = ema_of_square(state.exp_avg_var, g - m, beta2) + h.eps
        limit_rounding(state, "exp_avg", sqrt(v) / sqrt(debias(beta2, state)), beta1)
        if h.amsgrad:
            largest = state.max_exp_avg_var = maximum(state.max_exp_avg_var, v)
        if h.rectify:
            rho, rectifier = rectification(beta2, state.step)
            adaptive = rectifier * sqrt(debias(beta2, state)) / (sqrt(v) + h.eps)
            rate = where(rho >= 5, adaptive, 1 if h.degenerated_to_sgd else 0)
        else:
            rate = 1 / (sqrt(largest) / sqrt(debias(beta2, state)) + h.eps)
        return descend(w, g, h, h.lr / debias(beta1, state) * m * rate, shrink=shrink)

    def reset(self) -> None:
        """Starts the averages and their bias corrections anew."""
        restart(self)

    def slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        # A running maximum would keep every upward error of a coarse v.
        return {**self.slots, "exp_avg_var": _FINE_SQUARE} if group["amsgrad"] else self.slots

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state["step"] = int(state["step"])
