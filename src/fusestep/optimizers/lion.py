"""Evolved sign momentum."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from ..rule import Options, Slot, State, Value, Weight, ema, sign
from ..runtime.optimizer import Optimizer, Params
from ..runtime.options import OptionsAfterForeach
from .adam import Betas
from .shared import cautious, check_betas, decay, decay_rate, peak_lr


class Lion(Optimizer):
    """Lion, as `timm.optim.Lion` (Chen et al., 2023).

        w ← (1 − lr·λ)w − lr·sign(β1·m + (1 − β1)g);  m ← β2·m + (1 − β2)g

    `corrected_weight_decay` scales λ by lr over the constructor's lr. `caution` drops the entries that
    disagree with g.
    """

    slots = {"exp_avg": Slot("signed", narrowest="int8")}  # a slow average gathers too much 4-bit noise
    _counts_steps = False
    _non_negative = ("weight_decay",)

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
        **options: Unpack[OptionsAfterForeach],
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
        decayed, _ = decay(w, g, h, True, decay_rate(h))
        return decayed - h.lr * (cautious(update, g) if h.caution else update)

    def _check_options(self, group: Mapping[str, Any]) -> None:
        super()._check_options(group)
        check_betas(group)
