"""Layer-wise adaptive moments."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Params, count_in_group
from ..rule import (
    Options,
    State,
    Value,
    Weight,
    cautious,
    debias,
    ema_of_square,
    limit_rounding,
    masked,
    minimum,
    norm,
    scaled,
    sqrt,
    where,
)
from .adam import AdamLike
from .corrected_decay import decay_rate, peak_lr
from .signatures import Betas, OptionsAfterCautionClippingAndForeach


class Lamb(AdamLike, family="Lamb", peer_keys=("trust_clip",), clip_epsilon=0.0):
    """LAMB: Adam with a learning rate for each layer, for very large batches.

    It replaces `timm.optim.Lamb`. From You et al., 2020, "Large Batch Optimization for Deep Learning:
    Training BERT in 76 minutes" (arXiv:1904.00962).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  m̂ = m / (1 − β1^t);  v̂ = v / (1 − β2^t)
        u = m̂ / (√v̂ + ε) + λw;  r = ‖w‖ / ‖u‖;  w ← w − lr·r·u

    The trust ratio r is 1 if either norm is 0.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        bias_correction: False uses m and v in place of m̂ and v̂.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        grad_averaging: False adds g to m in full.
        max_grad_norm: Clips the norm of all gradients to this, with no epsilon, as in timm. None turns
            gradient clipping off.
        trust_clip: Keeps r at most 1.
        always_adapt: Applies r also where λ is 0.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        decoupled_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to u.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        foreach: Has no effect: the step is always fused.
        max_weight_norm: If set, caps ‖w‖ in r.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Lamb(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        max_weight_norm: float | None = None,
        **options: Unpack[OptionsAfterCautionClippingAndForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            trust_clip=trust_clip,
            always_adapt=always_adapt,
            caution=caution,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            max_weight_norm=max_weight_norm,
            adam=False,
        )
        super().__init__(params, defaults, max_grad_norm=max_grad_norm, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        m = state.exp_avg = beta1 * state.exp_avg + ((1 - beta1) * g if h.grad_averaging else g)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
        # A spike coarsens its whole quantization block, and the trust ratio would amplify that noise.
        limit_rounding(state, "exp_avg", 2 * abs(m) + 0.25 * abs(g))
        if h.bias_correction:
            update = m / debias(beta1, state) / (sqrt(v) / sqrt(debias(beta2, state)) + h.eps)
        else:
            update = m / (sqrt(v) + h.eps)
        if h.caution:
            update = cautious(update, g)
        rate = decay_rate(h) * h.weight_decay if h.decoupled_decay else h.weight_decay
        update, rate = masked(w, g, h, update, rate)
        if h.decoupled_decay:
            decayed = w - scaled(rate, w)
        else:
            decayed, update = w, update + scaled(rate, w)
        if h.adam:
            return decayed - h.lr * update
        size = norm(decayed) if h.max_weight_norm is None else minimum(norm(decayed), h.max_weight_norm)
        adapts = ((h.weight_decay != 0) | bool(h.always_adapt)) & (size > 0) & (norm(update) > 0)
        ratio = where(adapts, size / norm(update), 1)
        return decayed - h.lr * (minimum(ratio, 1) if h.trust_clip else ratio) * update

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if group["max_weight_norm"] is not None and not group["max_weight_norm"] > 0:
            raise ValueError(f"Invalid max_weight_norm: {group['max_weight_norm']}")

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
        group["max_grad_norm"] = settings["max_grad_norm"]
