"""Optimizers that keep scale-invariant weights from growing (Heo et al., 2021)."""

from collections.abc import Mapping
from typing import Any, Literal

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
    count,
    debias,
    descend,
    maximum,
    moments,
    norm,
    scaled,
    sqrt,
    total,
    where,
)
from .adam import AdamLike
from .signatures import Betas, OptionsAfterCaution


def project(w: Weight, g: Value, update: Value, h: Options) -> tuple[Value, Value | float]:
    """Removes the update's radial part if the gradient is tangent to w, in every row or as a whole.

    Returns the update, and the factor for the weight decay.
    """
    if w.ndim < 2:
        return cautious(update, g) if h.caution else update, 1

    def dot(x: Value, y: Value, per: Literal["row", "tensor"]) -> Value:
        rows = total(x * y, "row")
        return rows if per == "row" else total(rows)

    def length(x: Value, per: Literal["row", "tensor"]) -> Value:
        return norm(x, "row") if per == "row" else norm(norm(x, "row"))

    def tangent(per: Literal["row", "tensor"]) -> Value:
        cosine = dot(g, w, per) / (maximum(length(g, per), h.eps) * maximum(length(w, per), h.eps))
        return total(~(abs(cosine) < h.delta / sqrt(count(w, per)))) == 0

    by_row, whole = tangent("row"), tangent("tensor")

    def without_radial(x: Value) -> Value:
        row, tensor = (dot(w, x, per) / (length(w, per) + h.eps) ** 2 for per in ("row", "tensor"))
        return x - scaled(where(by_row, row, where(whole, tensor, 0)), w)

    update = without_radial(update)
    if h.caution:
        update = without_radial(cautious(update, without_radial(g)))
    return update, where(by_row | whole, h.wd_ratio, 1)


class AdamP(AdamLike, family="AdamP", peer_keys=("wd_ratio",), finite=("wd_ratio",)):
    """Adam that keeps the norm of scale-invariant weights, such as those before a batch norm, from growing.

    It replaces `timm.optim.AdamP`. From Heo et al., 2021, "Slowing Down the Slowdown for Momentum Optimizers
    on Scale-invariant Weights" (arXiv:2006.08217).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        w ← (1 − lr·λ·ρ)w − lr·Π(m̂ / (√v̂ + ε))

    If |cos(g, w)| < δ / √n in every row of `w.flatten(1)`, or failing that in the whole tensor, Π removes the
    part of the update along w there. Otherwise Π does nothing, and ρ is 1.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the decoupled weight decay.
        delta: δ, the threshold below which a weight counts as scale-invariant.
        wd_ratio: ρ, the share of the weight decay that such a weight gets.
        nesterov: Uses β1·m + (1 − β1)g in place of m.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.AdamP(model.parameters(), lr=1e-3, weight_decay=0.01)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    matrix_view = "flatten"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        caution: bool = False,
        **options: Unpack[OptionsAfterCaution],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            delta=delta,
            wd_ratio=wd_ratio,
            nesterov=nesterov,
            caution=caution,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        m, v = moments(g, state, beta1, beta2)
        if h.nesterov:
            m = beta1 * m + (1 - beta1) * g
        update, ratio = project(w, g, m / (sqrt(v) / sqrt(debias(beta2, state)) + h.eps), h)
        return descend(w, g, h, h.lr / debias(beta1, state) * update, shrink=h.lr * h.weight_decay * ratio)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state["step"] = int(state["step"])


class SGDP(
    Optimizer,
    family="SGDP",
    counts_steps=False,
    non_negative=("momentum", "weight_decay", "eps"),
    finite=("wd_ratio",),
):
    """SGD that keeps the norm of scale-invariant weights, such as those before a batch norm, from growing.

    It replaces `timm.optim.SGDP`. From Heo et al., 2021, "Slowing Down the Slowdown for Momentum Optimizers
    on Scale-invariant Weights" (arXiv:2006.08217).

        v ← μv + (1 − d)g;  w ← (1 − lr·λ·ρ / (1 − μ))w − lr·Π(v)

    If |cos(g, w)| < δ / √n in every row of `w.flatten(1)`, or failing that in the whole tensor, Π removes the
    part of the update along w there. Otherwise Π does nothing, and ρ is 1.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate. It has no default: give it here or in every group.
        momentum: μ, the momentum factor.
        dampening: d, the dampening of the momentum.
        weight_decay: λ, the decoupled weight decay.
        nesterov: Uses g + μv in place of v.
        eps: Keeps the norms in Π above zero.
        delta: δ, the threshold below which a weight counts as scale-invariant.
        wd_ratio: ρ, the share of the weight decay that such a weight gets.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.SGDP(model.parameters(), lr=0.1, momentum=0.9)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {"momentum": Slot("signed", flush=True)}
    matrix_view = "flatten"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        eps: float = 1e-8,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        caution: bool = False,
        **options: Unpack[OptionsAfterCaution],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            eps=eps,
            delta=delta,
            wd_ratio=wd_ratio,
            caution=caution,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        v = state.momentum = h.momentum * state.momentum + (1 - h.dampening) * g
        update, ratio = project(w, g, g + h.momentum * v if h.nesterov else v, h)
        shrink = where(h.weight_decay == 0, 0, h.lr * h.weight_decay * ratio / (1 - h.momentum))
        return descend(w, g, h, h.lr * update, shrink=shrink)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if group["weight_decay"] and group["momentum"] == 1:
            raise ValueError("Invalid momentum value: 1. Weight decay is divided by 1 - momentum")
