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
    """AdaBelief: Adam that takes larger steps where the gradient stays near its average.

    It replaces `timm.optim.AdaBelief`. From Zhuang et al., 2020, "AdaBelief Optimizer: Adapting Stepsizes by
    the Belief in Observed Gradients" (arXiv:2010.07468).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)(g − m)² + ε;  w ← (1 − lr·λ)w − lr·m̂ / (√v̂ + ε)

    m̂ and v̂ are m and v after Adam's bias correction.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of m and v.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        amsgrad: Uses the largest v so far. It has no effect with `rectify`.
        decoupled_decay: False adds λw to g instead of decaying w.
        fixed_decay: Leaves lr out of the decoupled decay.
        rectify: Takes the step of [fusestep.RAdam][], once its ρ is at least 5.
        degenerated_to_sgd: Before that, steps by lr·m̂. If False, the weight does not move.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.AdaBelief(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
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
