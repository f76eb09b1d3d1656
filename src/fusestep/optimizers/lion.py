"""Evolved sign momentum."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, check_betas
from ..rule import Options, Slot, State, Value, Weight, cautious, decay, descend, ema, sign
from .corrected_decay import decay_rate, peak_lr
from .signatures import Betas, OptionsAfterCautionAndForeach


class Lion(Optimizer, family="Lion", counts_steps=False, non_negative=("weight_decay",)):
    """Lion, which steps by a sign and keeps half of AdamW's state.

    It replaces `timm.optim.Lion` and `lion_pytorch.Lion`. From Chen et al., 2023, "Symbolic Discovery of
    Optimization Algorithms" (arXiv:2302.06675).

        w ← (1 − lr·λ)w − lr·sign(β1·m + (1 − β1)g);  m ← β2·m + (1 − β2)g

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate, which is how far each weight moves in a step.
        betas: β1 mixes the step, and β2 is the decay rate of m.
        weight_decay: λ, the decoupled weight decay.
        caution: Drops the entries of the update that disagree with g, and scales up the rest.
        corrected_weight_decay: Scales a decoupled λ by the current lr over the constructor's, which should be
            the schedule's peak.
        maximize: Maximizes the objective instead of minimizing it.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {"exp_avg": Slot("signed", narrowest="int8")}  # a slow average gathers too much 4-bit noise

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterCautionAndForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            caution=caution,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            maximize=maximize,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        update = sign(ema(state.exp_avg, g, beta1))
        state.exp_avg = ema(state.exp_avg, g, beta2)
        shrink, _ = decay(w, g, h, True, decay_rate(h))
        return descend(w, g, h, h.lr * (cautious(update, g) if h.caution else update), shrink=shrink)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)
