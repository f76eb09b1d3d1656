"""Adam and its variants in torch.optim."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_betas
from ..rule import (
    MOMENTS,
    Options,
    Slot,
    State,
    Value,
    Weight,
    adam_update,
    debias,
    decay,
    descend,
    ema,
    limit_rounding,
    maximum,
    moments,
    sqrt,
    where,
)
from .corrected_decay import decay_rate, peak_lr
from .signatures import Betas, OptionsAfterForeach

_FINE_SQUARE = Slot("square", narrowest="bf16", flush="eps")
_NOISE = 0.25  # the share of a full step that one rounding of m may add


class AdamLike(Optimizer, non_negative=("eps", "weight_decay")):
    slots = MOMENTS

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)


class Adam(AdamLike, family="Adam", peer_keys=("amsgrad", "maximize", "max_exp_avg_sq")):
    """Adam: a step size for each weight, from moving averages of the gradient and its square.

    It replaces `torch.optim.Adam`. From Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization"
    (arXiv:1412.6980).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        w ← w − lr·m̂ / (√v̂ + ε)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        amsgrad: Uses the largest v so far (AMSGrad).
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        bias_correction: False uses m and v in place of m̂ and v̂.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adam(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {**MOMENTS, "max_exp_avg_sq": _FINE_SQUARE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        corrected_weight_decay: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults: dict[str, Any] = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            bias_correction=bias_correction,
        )
        # Only if set: Distributed Checkpoint raises for a key of the group that the saved files lack.
        if corrected_weight_decay:
            defaults.update(corrected_weight_decay=corrected_weight_decay, max_lr_snapshot=peak_lr(lr, True))
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        shrink, g = decay(w, g, h, h.decoupled_weight_decay, decay_rate(h))
        m, v = moments(g, state, beta1, beta2)
        if h.amsgrad:
            v = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, v)
            limit_rounding(state, "exp_avg", _NOISE * debias(beta1, state) * sqrt(v / debias(beta2, state)))
        if not h.bias_correction:
            return descend(w, g, h, h.lr * m / (sqrt(v) + h.eps), shrink=shrink, along=m)
        return descend(w, g, h, adam_update(m, v, state, h.lr, h.betas, h.eps), shrink=shrink, along=m)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if group.get("corrected_weight_decay") and not group["decoupled_weight_decay"]:
            raise ValueError("corrected_weight_decay needs decoupled_weight_decay=True, or AdamW")
        if group.get("corrected_weight_decay") and "max_lr_snapshot" not in group:
            raise ValueError(
                "corrected_weight_decay needs the peak lr, which the constructor notes. Pass it there, and "
                "False in the groups that go without"
            )

    def slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        # A running maximum would keep every upward error of a coarse v.
        return {**self.slots, "exp_avg_sq": _FINE_SQUARE} if group["amsgrad"] else self.slots


class AdamW(Adam):
    """Adam with decoupled weight decay: the usual choice for transformers and for fine-tuning.

    It replaces `torch.optim.AdamW`. From Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization"
    (arXiv:1711.05101).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        w ← (1 − lr·λ)w − lr·m̂ / (√v̂ + ε)

    For 8-bit AdamW, as in bitsandbytes, pass `state_format="int8"` and `weight_format="stochastic"`.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the decoupled weight decay.
        amsgrad: Uses the largest v so far (AMSGrad).
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Must be True.
        bias_correction: False uses m and v in place of m̂ and v̂.
        corrected_weight_decay: timm's AdamC: scales λ by the current lr over the constructor's, which should
            be the schedule's peak. A group may turn it off.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, max_grad_norm=1.0)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,  # taken so that `AdamW(params, **optimizer.defaults)` works
        bias_correction: bool = True,
        corrected_weight_decay: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        if not decoupled_weight_decay:
            raise ValueError("AdamW's weight decay is always decoupled. For decay in the gradient, use Adam")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            bias_correction=bias_correction,
            corrected_weight_decay=corrected_weight_decay,
            **options,
        )

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        return super().group_from_peer(group) | {"decoupled_weight_decay": True}


class Adamax(AdamLike, family="Adamax"):
    """Adam with a running maximum of the gradient's size in place of its second moment.

    It replaces `torch.optim.Adamax`. From Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization"
    (arXiv:1412.6980).

        m ← β1·m + (1 − β1)g;  u ← max(β2·u, |g| + ε);  w ← w − lr·m / ((1 − β1^t)·u)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of m and u.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adamax(model.parameters(), lr=2e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    # u is a running maximum: in a coarse format it would drift at random between the peaks that set it.
    slots = {"exp_avg": Slot("signed", narrowest="int8", flush="eps"), "exp_inf": _FINE_SQUARE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        m = state.exp_avg = ema(state.exp_avg, g, beta1)
        u = state.exp_inf = maximum(beta2 * state.exp_inf, abs(g) + h.eps)
        limit_rounding(state, "exp_avg", _NOISE * debias(beta1, state) * u)
        return descend(w, g, h, h.lr / debias(beta1, state) * m / u, shrink=shrink)


class NAdam(
    AdamLike,
    family="NAdam",
    peer_keys=("mu_product",),
    non_negative=("eps", "weight_decay", "momentum_decay"),
):
    """Adam with Nesterov momentum.

    It replaces `torch.optim.NAdam`. From Dozat, 2016, "Incorporating Nesterov Momentum into Adam".

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        μ_t = β1·(1 − 0.96^(tψ) / 2);  Π ← Π·μ_t
        w ← w − lr·((1 − μ_t)g / (1 − Π) + μ_{t+1}·m / (1 − Π·μ_{t+1})) / (√v̂ + ε)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        momentum_decay: ψ, which sets how fast the momentum warms up.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.NAdam(model.parameters(), lr=2e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {**MOMENTS, "mu_product": Slot(per="tensor", init=1.0)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        m, v = moments(g, state, beta1, beta2)
        mu, mu_next = (
            beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (state.step, state.step + 1)
        )
        product = state.mu_product = state.mu_product * mu
        rate = 1 / (sqrt(v / debias(beta2, state)) + h.eps)
        by_gradient = h.lr * (1 - mu) / (1 - product) * g * rate
        by_momentum = h.lr * mu_next / (1 - product * mu_next) * m * rate
        return descend(w, g, h, by_gradient, by_momentum, shrink=shrink)


def rectification(beta2: Value, step: Value) -> tuple[Value, Value]:
    """`RAdam`'s ρ and r. r is a number only where ρ > 4."""
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / (1 - beta2**step)
    return rho, sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


class RAdam(AdamLike, family="RAdam"):
    """Rectified Adam, which needs no learning rate warm-up.

    It replaces `torch.optim.RAdam`. From Liu et al., 2020, "On the Variance of the Adaptive Learning Rate and
    Beyond" (arXiv:1908.03265).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        ρ∞ = 2 / (1 − β2) − 1;  ρ = ρ∞ − 2t·β2^t / (1 − β2^t)
        r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        w ← w − lr·m̂·r·√(1 − β2^t) / (√v + ε) once ρ > 5, and w − lr·m̂ before

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.RAdam(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        m, v = moments(g, state, beta1, beta2)
        rho, rectifier = rectification(beta2, state.step)
        rate = where(rho > 5, rectifier * sqrt(debias(beta2, state)) / (sqrt(v) + h.eps), 1)
        return descend(w, g, h, h.lr / debias(beta1, state) * m * rate, shrink=shrink)
