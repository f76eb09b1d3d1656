"""Adaptive Nesterov momentum."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, check_betas, count_in_group
from ..rule import (
    MOMENTS,
    Options,
    Slot,
    State,
    Value,
    Weight,
    cautious,
    debias,
    descend,
    ema,
    ema_of_square,
    lerp,
    limit_rounding,
    masked,
    sqrt,
    where,
)
from .restart import restart
from .signatures import OptionsAfterCautionAndForeach


class Adan(Optimizer, family="Adan", peer_keys=("exp_avg_diff",), non_negative=("eps", "weight_decay")):
    """Adan: adaptive Nesterov momentum, which also averages the changes of the gradient.

    It replaces `timm.optim.Adan`. From Xie et al., 2022, "Adan: Adaptive Nesterov Momentum Algorithm for
    Faster Optimizing Deep Models" (arXiv:2208.06677).

        Δ = g − the last g;  m̂, Δ̂ and v̂ are bias-corrected moving averages of g, Δ and (g + β2·Δ)²
        w ← (w − lr·(m̂ + β2·Δ̂) / (√v̂ + ε)) / (1 + lr·λ)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1, β2 and β3, the decay rates of those three averages.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        no_prox: Decays as AdamW does, before the step, instead of dividing afterwards.
        caution: Drops the entries of m that disagree with g, and scales up the rest.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adan(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        **MOMENTS,
        "exp_avg_diff": Slot("signed", flush="eps"),
        "neg_pre_grad": Slot("signed", narrowest="int8"),  # v would take its rounding for a change in g
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        caution: bool = False,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterCautionAndForeach],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, no_prox=no_prox, caution=caution
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2, beta3 = h.betas
        change = where(state.step == 1, 0, g + state.neg_pre_grad)
        state.neg_pre_grad = -g
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        trend = state.exp_avg_diff = ema(state.exp_avg_diff, change, beta2)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g + beta2 * change, beta3)
        size = sqrt(v) / sqrt(debias(beta3, state))
        for name in ("exp_avg", "exp_avg_diff", "neg_pre_grad"):
            limit_rounding(state, name, size)
        by_momentum = h.lr / debias(beta1, state) * (cautious(m, g) if h.caution else m) / (size + h.eps)
        by_trend = h.lr * beta2 / debias(beta2, state) * trend / (size + h.eps)
        if h.no_prox:
            return descend(w, g, h, by_momentum, by_trend, shrink=h.lr * h.weight_decay)
        _, shrink = masked(w, None, h, by_momentum + by_trend, h.lr * h.weight_decay)
        moved = descend(w, g, h, by_momentum, by_trend)
        # `where` makes the divisor vary by element, so that this stays a division and rounds as timm's does.
        # A divisor for the whole tensor would be turned into a product with its reciprocal.
        return moved / where(moved == 0, 1, 1 + shrink)

    def restart_opt(self) -> None:
        """Starts the averages and their bias corrections anew."""
        restart(self)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, 3)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
