"""Adam with a second, slow average of the gradient."""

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
    count,
    debias,
    decay,
    descend,
    exp,
    lerp,
    log,
    maximum,
    mean,
    minimum,
    moments,
    sqrt,
    total,
    where,
)
from .signatures import OptionsAfterForeach


class AdEMAMix(
    Optimizer,
    family="AdEMAMix",
    peer_keys=("exp_avg_slow",),
    non_negative=("eps", "weight_decay", "alpha"),
    finite=("alpha",),
):
    """AdEMAMix: Adam with a second, very slow average of the gradient, for long runs.

    It replaces `pytorch_optimizer.AdEMAMix`. From Pagliardini et al., 2025, "The AdEMAMix Optimizer: Better,
    Faster, Older" (arXiv:2409.03137).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        s ← β3·s + (1 − β3)g;  w ← w − lr·(m̂ + α·s) / (√v̂ + ε)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1, β2 and β3, the decay rates of m, v and s.
        weight_decay: λ, the L2 penalty: λw is added to g.
        weight_decouple: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        fixed_decay: Leaves lr out of the decoupled decay.
        alpha: α, the weight of the slow average.
        t_alpha_beta3: If set, α and the half-life of β3 rise linearly over this many steps.
        eps: ε, which keeps the denominator above zero.
        maximize: Maximizes the objective instead of minimizing it.
        foreach: Has no effect: the step is always fused.
        cautious: Drops the entries of m that disagree with g, and scales up the rest.
        stable_adamw: Divides the update by max(1, RMS(g / √v)).
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.AdEMAMix(model.parameters(), lr=1e-3, t_alpha_beta3=10_000)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    # Over the slow average's 10,000 steps, a block format's noise would outgrow its value.
    slots = {**MOMENTS, "exp_avg_slow": Slot("signed", narrowest="bf16", flush="eps")}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        weight_decouple: bool = False,
        fixed_decay: bool = False,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        cautious: bool = False,
        stable_adamw: bool = False,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            weight_decouple=weight_decouple,
            fixed_decay=fixed_decay,
            alpha=alpha,
            t_alpha_beta3=t_alpha_beta3,
            eps=eps,
            maximize=maximize,
            cautious=cautious,
            stable_adamw=stable_adamw,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2, beta3 = h.betas
        alpha: Value = h.alpha
        if h.t_alpha_beta3 is not None:
            progress = minimum(state.step / h.t_alpha_beta3, 1)
            alpha, beta3 = (
                alpha * progress,
                minimum(exp(1 / lerp(1 / log(beta1), 1 / log(beta3), progress)), beta3),
            )
        shrink, g = decay(w, g, h, h.weight_decouple, 1 if h.fixed_decay else h.lr)
        m, v = moments(g, state, beta1, beta2)
        slow = state.exp_avg_slow = lerp(state.exp_avg_slow, g, 1 - beta3)
        if h.cautious:  # the peer's mask is normalised otherwise than timm's
            m = where(m * g > 0, m * (count(g) / (total(m * g > 0) + 1)), 0)
        update = (m / debias(beta1, state) + alpha * slow) / (sqrt(v) / sqrt(debias(beta2, state)) + h.eps)
        if h.stable_adamw:
            update = update / maximum(1, sqrt(mean(g * g / maximum(v, 1e-16))))
        return descend(w, g, h, h.lr * update, shrink=shrink)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, 3)
        if group["t_alpha_beta3"] is not None and not group["t_alpha_beta3"] > 0:
            raise ValueError(
                f"Invalid t_alpha_beta3: {group['t_alpha_beta3']}. It must be a number of steps, or None"
            )

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
