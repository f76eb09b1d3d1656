"""SGD that averages its iterates."""

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params
from ..rule import Options, Slot, State, Value, Weight, decay, descend, lerp, maximum, where
from .schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW  # released pickles look it up here
from .signatures import OptionsAfterAllModes


class ASGD(Optimizer, family="ASGD", non_negative=("weight_decay",), finite=("lambd",)):
    """Averaged SGD, as `torch.optim.ASGD` (Polyak and Juditsky, 1992).

        w ← (1 − λη)w − η·g;  a ← a + μ(w − a);  η ← lr / (1 + λ·lr·t)^α;  μ ← 1 / max(1, t − t0)

    λ is `lambd`; `weight_decay` adds to g. The average a is the state's `ax`, and stays fp32.
    """

    slots = {
        "ax": Slot(narrowest="fp32"),
        "eta": Slot(per="tensor", init="lr"),
        "mu": Slot(per="tensor", init=1.0),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[OptionsAfterAllModes],
    ) -> None:
        defaults = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize)
        super().__init__(
            params, defaults, foreach=foreach, differentiable=differentiable, capturable=capturable, **options
        )

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        _, g = decay(w, g, h, decoupled=False)
        eta = where(state.step == 1, h.lr, state.eta)
        new = descend(w * (1 - h.lambd * eta), g, h, eta * g)
        state.ax = where(state.mu == 1, new, lerp(state.ax, new, state.mu))
        state.eta = h.lr / (1 + h.lambd * h.lr * state.step) ** h.alpha
        state.mu = 1 / maximum(1, state.step - h.t0)
        return new
