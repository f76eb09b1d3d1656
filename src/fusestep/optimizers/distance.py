"""Optimizers that find their own step size, by estimating the distance d to the solution."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Params
from ..rule import (
    MOMENTS,
    Options,
    Slot,
    State,
    Value,
    Weight,
    decay,
    descend,
    ema,
    ema_of_square,
    limit_rounding,
    maximum,
    minimum,
    moments,
    sqrt,
    total,
    where,
)
from .adam import AdamLike
from .signatures import Betas

_COUNT = Slot(per="optimizer")
_DISTANCE = Slot(per="optimizer", init="d0")
# Its norm sets d, and a block format's noise would add to that.
_GRADIENT_SUM = Slot("signed", narrowest="bf16", flush=True)


def _rate(state: State, h: Options) -> Value:
    beta1, beta2 = h.betas
    if h.use_bias_correction:
        return state.d * h.lr * sqrt(1 - beta2 ** (state.k + 1)) / (1 - beta1 ** (state.k + 1))
    return state.d * h.lr


def _resting(beta: Value, h: Options) -> Value:
    """A group with lr 0 leaves its averages as they are."""
    return where(h.lr > 0, beta, 1)


def on_its_mesh(dtensor: Any) -> Any:
    """Offloaded state is on the CPU, where a GPU's collectives cannot reach it."""
    kind = dtensor.device_mesh.device_type
    return dtensor if dtensor.device.type == kind else dtensor.to(kind)


def _flattened(x: Any) -> Any:
    """torch flattens a DTensor only if its rows are split evenly. Any other is gathered first."""
    placements = getattr(x, "placements", ())
    pieces = math.prod(x.device_mesh.size(i) for i, each in enumerate(placements) if not each.is_replicate())
    by_rows = all(each.is_replicate() or each.is_shard(0) for each in placements)
    if x.ndim > 1 and not (by_rows and x.shape[0] % pieces == 0):
        from torch.distributed.tensor import Replicate

        x = on_its_mesh(x).redistribute(placements=[Replicate()] * len(placements)).to(x.device)
    return x.flatten()


class _Estimating(AdamLike, finite=("d0", "d_coef", "layer_scale")):
    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        for name in ("d0", "eps", "growth_rate"):
            if not group[name] > 0:
                raise ValueError(f"Invalid {name}: {group[name]}. It must be positive")

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        group["k"] = int(group["k"])
        for state in states:
            state["step"] = int(state["step"])


class Prodigy(_Estimating, family="Prodigy", peer_keys=("d",)):
    """Prodigy: AdamW that finds its own learning rate, as is popular for LoRA on diffusion models.

    It replaces `prodigyopt.Prodigy`. From Mishchenko and Defazio, 2024, "Prodigy: An Expeditiously Adaptive
    Parameter-Free Learner" (arXiv:2306.06101).

        m ← β1·m + (1 − β1)dg;  v ← β2·v + (1 − β2)d²g²;  s ← β3·s + (d / d0)γg;  γ = d·lr
        N ← β3·N + (d / d0)γ·Σ⟨g, w0 − w⟩;  d̂ = d_coef·N / Σ‖s‖₁;  w ← (1 − γλ)w − γm / (√v + d′ε)

    The sums span all weights on all ranks. The next d, d′, is the largest d̂ so far. Each group shows it as
    `group["d"]`. It cannot step in backward.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: Multiplies the estimate d. Leave it at 1; a scheduler may still change it.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        beta3: β3; √β2 by default.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        decouple: False adds λw to g instead of decaying w.
        use_bias_correction: Gives γ Adam's bias correction.
        safeguard_warmup: Puts d in place of γ in s, so that a warm-up does not inflate d.
        d0: The first estimate of d.
        d_coef: Multiplies the estimate of d. Tune this, and not lr.
        growth_rate: The most that d may grow in one step, as a factor, once it has left `d0`.
        fsdp_in_use: Says that each rank holds other weights, so that the sums span all ranks. FSDP2 and
            `shard_state` need no such flag.
        slice_p: Must be 1. To save memory, use `state_format`.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Prodigy(model.parameters(), lr=1.0)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        **MOMENTS,
        "s": _GRADIENT_SUM,
        "p0": Slot(narrowest="fp32"),
        **dict.fromkeys(("d", "d_max", "d_hat"), _DISTANCE),
        **dict.fromkeys(("d_numerator", "d_denom", "k"), _COUNT),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        beta3 = sqrt(beta2) if h.beta3 is None else h.beta3
        d, rate = state.d, _rate(state, h)
        shrink, g = decay(w, g, h, h.decouple, rate)
        if beta1:
            m, v = moments(d * g, state, _resting(beta1, h), _resting(beta2, h))
        else:
            v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, d * g, _resting(beta2, h))
        state.p0 = where(state.step == 1, w, state.p0)
        share = where(h.lr > 0, d / h.d0 * (d if h.safeguard_warmup else rate), 0)
        state.s = _resting(beta3, h) * state.s + share * g
        travelled = where(state.p0 == w, 0, state.p0 - w)  # an infinite weight has not moved
        numerator = beta3 * state.d_numerator + total(d / h.d0 * rate * g * travelled, "optimizer")
        denominator = total((h.lr > 0) * abs(state.s), "optimizer")

        estimate = h.d_coef * numerator / denominator
        largest = maximum(state.d_max, estimate)
        # Not equality, since a device without float64 rounds d.
        first = where(d <= h.d0 * (1 + 1e-6), maximum(d, estimate), d)
        new = dict(d=minimum(largest, first * h.growth_rate), d_max=largest, d_hat=estimate, k=state.k + 1)
        for name, value in (new | dict(d_numerator=numerator, d_denom=denominator)).items():
            setattr(state, name, where(denominator == 0, getattr(state, name), value))

        moves = denominator != 0
        update = moves * rate * (m if beta1 else state.d * g) / (sqrt(v) + state.d * h.eps)
        return descend(w, g, h, update, shrink=None if shrink is None else moves * shrink, subtract=True)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if group["beta3"] is not None and not 0 <= group["beta3"] <= 1:
            raise ValueError(f"Invalid beta3: {group['beta3']}")
        if group["slice_p"] != 1:
            raise ValueError(
                f'Invalid slice_p: {group["slice_p"]}. To save memory, pass state_format="int8" instead'
            )

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        like = state.get("exp_avg_sq")
        if not isinstance(like, Tensor) or "weight_format" in group:
            return state
        for name in ("s", "p0"):
            if isinstance(flat := state.get(name), Tensor) and flat.numel() in (1, like.numel()):
                # The peer keeps a p0 of zeros as one zero.
                state[name] = flat.reshape(like.shape) if flat.ndim else flat.expand(like.shape)
        return state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        super().to_peer(group, states, settings)
        for state in states:
            state.update(s=_flattened(state["s"]), p0=_flattened(state["p0"]))


class DAdaptAdam(_Estimating, family="DAdaptAdam"):
    """Adam with D-Adaptation, which finds its own learning rate. Prodigy is its successor.

    It replaces `dadaptation.DAdaptAdam`. From Defazio and Mishchenko, 2023, "Learning-Rate-Free Learning by
    D-Adaptation" (arXiv:2301.07733).

        N ← √β2·N + (1 − √β2)·Σ rγ⟨g, s / (√v + ε)⟩, with the old s and v;  γ = d·lr
        m ← β1·m + (1 − β1)rγg;  v ← β2·v + (1 − β2)g²;  s ← √β2·s + (1 − √β2)γg
        w ← w − m / (√v + ε);  d ← max(d, N / ((1 − √β2)·Σ r‖s‖₁))

    The sums span all weights on all ranks, and each group shows d as `group["d"]`. They affect only the next
    step, so it can step in backward.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: Multiplies the estimate d. Leave it at 1; a scheduler may still change it.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        log_every: If positive, logs d to the logger `fusestep` in every so many steps.
        decouple: Shrinks w by γλ instead of adding λw to g.
        use_bias_correction: Gives γ Adam's bias correction.
        d0: The first estimate of d.
        growth_rate: The most that d may grow in one step, as a factor.
        fsdp_in_use: Says that each rank holds other weights, so that the sums span all ranks. FSDP2 and
            `shard_state` need no such flag.
        layer_scale: r, a factor on a group's step size.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.DAdaptAdam(model.parameters(), lr=1.0)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        # With int4 the loss moves by over 2%.
        **{name: replace(slot, narrowest="int8") for name, slot in MOMENTS.items()},
        "s": _GRADIENT_SUM,
        "d": _DISTANCE,
        "numerator_weighted": _COUNT,
        "k": _COUNT,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        log_every: int = 0,
        decouple: bool = False,
        use_bias_correction: bool = False,
        d0: float = 1e-6,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        *,
        layer_scale: float = 1.0,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            log_every=log_every,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            d0=d0,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            layer_scale=layer_scale,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        root, rate, scale = sqrt(beta2), _rate(state, h), (h.lr > 0) * h.layer_scale
        shrink, g = decay(w, g, h, h.decouple, rate)
        agreement = total(scale * rate * g * (state.s / (sqrt(state.exp_avg_sq) + h.eps)), "optimizer")
        m = state.exp_avg = ema(state.exp_avg, scale * rate * g, _resting(beta1, h))
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, _resting(beta2, h))
        limit_rounding(state, "exp_avg", scale * rate * sqrt(v), beta1)
        state.s = ema(state.s, rate * g, _resting(root, h))
        length = total(scale * abs(state.s), "optimizer")

        moves, numerator = length != 0, ema(state.numerator_weighted, agreement, root)
        estimate = minimum(numerator / ((1 - root) * length), state.d * h.growth_rate)
        state.d = where(moves, maximum(state.d, estimate), state.d)
        state.numerator_weighted = where(moves, numerator, state.numerator_weighted)
        state.k = state.k + moves

        return descend(w, g, h, (h.lr > 0) * m / (sqrt(v) + h.eps), shrink=shrink, subtract=True)

    def after_step(self) -> None:
        group = self.param_groups[0]
        if group["log_every"] > 0 and (step := group["k"] - 1) >= 0 and step % group["log_every"] == 0:
            logging.getLogger("fusestep").info("step %d: lr %g, d %g", step, group["lr"], group["d"])
