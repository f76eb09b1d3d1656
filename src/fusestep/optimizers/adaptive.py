"""Adagrad and the optimizers that replace its sum by an average."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params
from ..rule import (
    Options,
    Slot,
    State,
    Value,
    Weight,
    cautious,
    decay,
    descend,
    ema,
    ema_of_square,
    masked,
    scaled,
    sqrt,
    where,
)
from .corrected_decay import decay_rate, peak_lr
from .signatures import OptionsAfterAllModes, OptionsAfterCautionAndForeach, OptionsAfterForeach


class AdagradLike(
    Optimizer,
    non_negative=("lr_decay", "weight_decay", "initial_accumulator_value", "eps"),
    finite=("lr_decay",),
):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    def check_sparse(self, group: Mapping[str, Any], label: str) -> None:
        if group["weight_decay"] != 0:
            raise RuntimeError(
                f"weight_decay option is not compatible with sparse gradients, which {label} has"
            )


class Adagrad(AdagradLike, family="Adagrad"):
    """Adagrad: smaller steps for weights that have had larger gradients. It suits sparse features.

    It replaces `torch.optim.Adagrad`. From Duchi et al., 2011, "Adaptive Subgradient Methods for Online
    Learning and Stochastic Optimization".

        s ← s + g²;  w ← w − lr / (1 + (t − 1)η) · g / (√s + ε)

    s only grows, so it stays fp32 in every `state_format`. It takes sparse gradients.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        lr_decay: η, by which the learning rate falls with each step.
        weight_decay: λ, the L2 penalty: λw is added to g.
        initial_accumulator_value: The starting value of s.
        eps: ε, which keeps the denominator above zero.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adagrad(model.parameters(), lr=1e-2)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {"sum": Slot("square", init="initial_accumulator_value", narrowest="fp32")}

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        state.sum = state.sum + g * g
        update = h.lr / (1 + (state.step - 1) * h.lr_decay) * g / (sqrt(state.sum) + h.eps)
        # With ε = 0, the rows that a sparse gradient leaves out would be 0 / 0.
        return descend(w, g, h, where(g == 0, 0, update), shrink=shrink)

    def updates_named_entries(self, group: Mapping[str, Any]) -> bool:
        return self.rule is Adagrad.rule

    def share_memory(self) -> None:
        """Creates the sums, and moves them to shared memory, as Hogwild needs."""
        start_sums(self)
        for state in self.state.values():
            state["sum"].share_memory_()


def start_sums(optimizer: Adagrad) -> None:
    for group in optimizer.param_groups:
        start = group["initial_accumulator_value"]
        for param in group["params"]:
            offloaded = group.get("offload_state") and not param.is_cpu  # the first step makes such sums
            if param.requires_grad and not offloaded and "sum" not in optimizer.state[param]:
                wide = torch.promote_types(param.dtype, torch.float32)
                sums = torch.full_like(
                    param.detach(), complex(start, start) if wide.is_complex else start, dtype=wide
                )
                optimizer.state[param].update(
                    sum=sums, step=torch.zeros((), dtype=torch.float64, device="cpu")
                )


class Adadelta(Optimizer, family="Adadelta", non_negative=("eps", "weight_decay")):
    """Adadelta, which scales each step by the size of earlier steps.

    It replaces `torch.optim.Adadelta`. From Zeiler, 2012, "ADADELTA: An Adaptive Learning Rate Method"
    (arXiv:1212.5701).

        v ← ρv + (1 − ρ)g²;  Δ = g·√(u + ε) / √(v + ε);  u ← ρu + (1 − ρ)Δ²;  w ← w − lr·Δ

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        rho: ρ, the decay rate of both moving averages.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adadelta(model.parameters())
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "square_avg": Slot("square", narrowest="int8", flush="eps"),
        "acc_delta": Slot("square", narrowest="int8", flush="eps"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        if not h.decoupled_weight_decay:
            _, g = decay(w, g, h, decoupled=False)
        v = state.square_avg = ema_of_square(state.square_avg, g, h.rho)
        delta = sqrt(state.acc_delta + h.eps) / sqrt(v + h.eps) * g
        state.acc_delta = ema_of_square(state.acc_delta, delta, h.rho)
        if not h.decoupled_weight_decay:
            return descend(w, g, h, h.lr * delta)
        delta, rate = masked(w, g, h, delta, h.weight_decay)
        return w - h.lr * (delta + scaled(rate, w))  # Δ is so small that rounding w twice would show

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"Invalid rho value: {group['rho']}")


def _variance(g: Value, state: State, h: Options) -> Value:
    v = state.square_avg = ema_of_square(state.square_avg, g, h.alpha)
    if not h.centered:
        return v
    state.grad_avg = ema(state.grad_avg, g, h.alpha)
    return v - state.grad_avg**2


class _RMSpropLike(Optimizer, non_negative=("eps", "momentum", "weight_decay", "alpha"), finite=("alpha",)):
    def slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        # The centred variance is a difference, which any rounding could turn negative.
        exact = (
            {"square_avg": replace(self.slots["square_avg"], narrowest="fp32")} if group["centered"] else {}
        )
        return {**self.slots, **exact}


class RMSprop(_RMSpropLike, family="RMSprop", peer_keys=("grad_avg",)):
    """RMSprop, which divides the gradient by its recent root mean square.

    It replaces `torch.optim.RMSprop`. From Graves, 2013, "Generating Sequences With Recurrent Neural
    Networks" (arXiv:1308.0850).

        v ← αv + (1 − α)g²;  b ← μb + g / (√v + ε);  w ← w − lr·b

    The method is from a lecture by Hinton, 2012. The paper adds its centred form.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        alpha: α, the decay rate of the moving average of g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        momentum: μ, the momentum factor.
        centered: Subtracts the square of g's moving average from v.
        capturable: Has no effect: a CUDA graph can capture the step without it.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.RMSprop(model.parameters(), lr=1e-2)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "square_avg": Slot("square", flush="eps"),
        "momentum_buffer": Slot("signed", flush=True),
        "grad_avg": Slot(narrowest="fp32", flush=True),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OptionsAfterAllModes],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(
            params, defaults, capturable=capturable, foreach=foreach, differentiable=differentiable, **options
        )

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        update = g / (sqrt(_variance(g, state, h)) + h.eps)
        if h.momentum:
            update = state.momentum_buffer = h.momentum * state.momentum_buffer + update
        return descend(w, g, h, h.lr * update, shrink=shrink)


class RMSpropTF(_RMSpropLike, family="RMSpropTF", peer_keys=("lr_in_momentum",)):
    """RMSprop as TensorFlow computes it, for reproducing recipes such as EfficientNet's.

    It replaces `timm.optim.RMSpropTF`. From Graves, 2013, "Generating Sequences With Recurrent Neural
    Networks" (arXiv:1308.0850).

        v ← αv + (1 − α)g²;  b ← μb + lr·g / √(v + ε);  w ← w − b

    v starts at 1, and ε is inside the root.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        alpha: α, the decay rate of the moving average of g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        momentum: μ, the momentum factor.
        centered: Subtracts the square of g's moving average from v.
        decoupled_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        lr_in_momentum: False applies lr to b, as torch does, and not inside it.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.RMSpropTF(model.parameters(), lr=1e-2, momentum=0.9)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {**RMSprop.slots, "square_avg": Slot("square", init=1.0, flush="eps")}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        lr_in_momentum: bool = True,
        caution: bool = False,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterCautionAndForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            lr_in_momentum=lr_in_momentum,
            caution=caution,
            fixed_decay=False,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.decoupled_decay, 1 if h.fixed_decay else decay_rate(h))
        update = g / sqrt(_variance(g, state, h) + h.eps)
        if not h.momentum:
            return descend(w, g, h, h.lr * update, shrink=shrink)
        update = h.momentum * state.momentum_buffer + (h.lr * update if h.lr_in_momentum else update)
        state.momentum_buffer = update
        if h.caution:
            update = cautious(update, g)
        return descend(w, g, h, update if h.lr_in_momentum else h.lr * update, shrink=shrink)
