"""AdamW with Adafactor's clipping of the update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, count_in_group
from ..rule import (
    MOMENTS,
    Options,
    State,
    Value,
    Weight,
    debias,
    descend,
    ema_of_square,
    lerp,
    limit_rounding,
    maximum,
    mean,
    sqrt,
    where,
)
from .corrected_decay import peak_lr
from .signatures import Betas, OptionsAfterForeach


class StableAdamW(
    Optimizer, family="StableAdamW", peer_low_bits="kahan_comp", non_negative=("eps", "weight_decay")
):
    """AdamW with Adafactor's update clipping, which damps loss spikes without gradient clipping.

    It replaces `optimi.StableAdamW`. From Wortsman et al., 2023, "Stable and low-precision training for
    large-scale vision-language models" (arXiv:2304.13013).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        η = lr / max(1, RMS(g / max(√v̂, ε)));  w ← (1 − ηλ)w − η·m̂ / (√v̂ + ε)

    The state holds m̂ and v̂, and the groups hold `beta1` and `beta2`.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        weight_decay: λ, the decoupled weight decay.
        eps: ε, which keeps the denominator above zero.
        decouple_lr: Divides λ by `max_lr`.
        max_lr: The schedule's peak; lr by default.
        kahan_sum: Has no effect: `weight_format` keeps small updates.
        foreach: Has no effect: the step is always fused.
        triton: Has no effect: the step is always fused.
        gradient_release: Must be False. Call `step_in_backward()` instead.
        beta1: If set, replaces the first of `betas`.
        beta2: If set, replaces the second of `betas`.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.StableAdamW(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = MOMENTS

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
        beta1: float | Tensor | None = None,
        beta2: float | Tensor | None = None,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"Invalid betas: {betas!r}. It holds 2 numbers")
        defaults = dict(
            lr=lr,
            beta1=betas[0] if beta1 is None else beta1,
            beta2=betas[1] if beta2 is None else beta2,
            weight_decay=weight_decay,
            eps=eps,
            decouple_lr=decouple_lr,
            max_lr=peak_lr(lr, False) if decouple_lr and max_lr is None else max_lr,
            kahan_sum=kahan_sum,
            triton=triton,
            gradient_release=gradient_release,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        share1, share2 = ((1 - beta) / debias(beta, state) for beta in (h.beta1, h.beta2))
        m = state.exp_avg = lerp(state.exp_avg, g, share1)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, 1 - share2)
        limit_rounding(state, "exp_avg", sqrt(v), h.beta1)
        lr = h.lr / maximum(1, sqrt(mean(g * (g / maximum(v, h.eps**2)))))
        rate = where(lr == 0, 0, lr / (h.max_lr * h.lr_multiplier)) if h.decouple_lr else lr
        return descend(w, g, h, lr * m / (sqrt(v) + h.eps), shrink=rate * h.weight_decay)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        for name in ("beta1", "beta2"):
            if not 0 <= group[name] < 1:
                raise ValueError(f"Invalid {name}: {group[name]}")
        if group["decouple_lr"] and (group["max_lr"] is None or not group["max_lr"] > 0):
            raise ValueError(f"Invalid max_lr: {group['max_lr']}. With decouple_lr, pass the schedule's peak")
        if group["gradient_release"]:
            raise ValueError("gradient_release=True is not supported. Call optimizer.step_in_backward()")

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in super().group_from_peer(group).items() if key != "setup"}

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: x for key, x in state.items() if key not in ("eps_sq", "kahan_comp", "mean_square")}
        return super().state_from_peer(own, group)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
        group.update(step=torch.tensor(group["step"], dtype=torch.int32, device="cpu"), setup=bool(states))
        if group["kahan_sum"] is None and any("kahan_comp" in state for state in states):
            group["kahan_sum"] = True  # as the peer sets it when it meets a 16-bit weight
        for state in states:
            state["eps_sq"] = torch.tensor(float(group["eps"]) ** 2, dtype=torch.float64, device="cpu")
            if not group["kahan_sum"]:
                state["kahan_comp"] = None
            elif "kahan_comp" not in state:
                state["kahan_comp"] = torch.zeros_like(state["exp_avg"])
