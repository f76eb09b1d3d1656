"""Optimizers that divide the gradient by its second moment before they average it."""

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
    cautious,
    clamp,
    decay,
    descend,
    ema,
    ema_of_square,
    lerp,
    masked,
    maximum,
    scaled,
    sqrt,
    where,
)
from .adam import AdamLike
from .corrected_decay import decay_rate, peak_lr
from .signatures import Betas, OptionsAfterCaution, OptionsAfterCautionAndForeach


class Adopt(AdamLike, family="Adopt", peer_always_has=("clip_exp",)):
    """ADOPT: Adam that normalizes before it averages, and so converges with any β2.

    It replaces `timm.optim.Adopt`. From Taniguchi et al., 2024, "ADOPT: Modified Adam Can Converge with Any
    β2 with the Optimal Rate" (arXiv:2411.02853).

        m ← β1·m + (1 − β1)·clip(g / max(√v, ε));  w ← w − lr·m;  then v ← β2·v + (1 − β2)g²

    The first step only sets v to g².

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        clip_exp: The clip is at t − 1 to this power. None turns it off.
        weight_decay: λ, the L2 penalty: λw is added to g.
        decoupled: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adopt(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    # Over v's 10,000 steps, a block format's noise would outgrow its value.
    slots = {
        "exp_avg": Slot("signed", flush=True),
        "exp_avg_sq": Slot("square", narrowest="bf16", flush="eps"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        maximize: bool = False,
        **options: Unpack[OptionsAfterCaution],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            clip_exp=clip_exp,
            weight_decay=weight_decay,
            decoupled=decoupled,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            caution=caution,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        (beta1, beta2), first = h.betas, state.step == 1
        shrink, g = decay(w, g, h, h.decoupled, where(first, 0, decay_rate(h)))
        normed = g / maximum(sqrt(state.exp_avg_sq), h.eps)
        if h.clip_exp is not None:
            limit = (state.step - 1) ** h.clip_exp
            normed = clamp(normed, -limit, limit)
        m = state.exp_avg = where(first, 0, lerp(state.exp_avg, normed, 1 - beta1))
        state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, where(first, 0, beta2))
        return descend(w, g, h, h.lr * (cautious(m, g) if h.caution else m), shrink=shrink, subtract=True)


class LaProp(AdamLike, family="LaProp", peer_keys=("exp_avg_lr_1",)):
    """LaProp: Adam with the momentum taken after the normalization.

    It replaces `timm.optim.LaProp`. From Ziyin et al., 2020, "LaProp: Separating Momentum and Adaptivity in
    Adam" (arXiv:2002.04839).

        v ← β2·v + (1 − β2)g²;  v̂ = v / (1 − β2^t);  m ← β1·m + (1 − β1)·lr·g / (√v̂ + ε)
        c ← β1·c + (1 − β1)·lr;  w ← (1 − lr·λ)(w − m·lr / c)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the decoupled weight decay.
        caution: Drops the entries of m that disagree with g, and scales up the rest.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.LaProp(model.parameters(), lr=4e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "exp_avg": Slot("signed", flush=True),
        "exp_avg_sq": Slot("square", flush="eps"),
        "exp_avg_lr_1": Slot(per="tensor"),
        "exp_avg_lr_2": Slot(per="tensor"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 4e-4,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-15,
        weight_decay: float = 0.0,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterCautionAndForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            caution=caution,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        mean_lr = state.exp_avg_lr_1 = ema(state.exp_avg_lr_1, h.lr, beta1)
        reached = state.exp_avg_lr_2 = ema(state.exp_avg_lr_2, 1, beta2)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
        m = state.exp_avg = ema(state.exp_avg, h.lr * (g / (sqrt(v / reached) + h.eps)), beta1)
        update = where(mean_lr == 0, 0, h.lr / mean_lr) * (cautious(m, g) if h.caution else m)
        update, shrink = masked(w, g, h, update, decay_rate(h) * h.weight_decay)
        return w - update - scaled(shrink, w - update)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state["exp_avg_lr_1"] = float(state["exp_avg_lr_1"])
