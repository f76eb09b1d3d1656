"""SGD that averages its iterates."""

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params
from ..rule import Options, Slot, State, Value, Weight, decay, descend, lerp, maximum, where
from .schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW  # released pickles look it up here
from .signatures import OptionsAfterAllModes


class ASGD(Optimizer, family="ASGD", non_negative=("weight_decay",), finite=("lambd",)):
    """Averaged SGD: it keeps the average of the weights in its state, under `ax`.

    It replaces `torch.optim.ASGD`. From Polyak and Juditsky, 1992, "Acceleration of stochastic approximation
    by averaging".

        w ← (1 − λη)w − η·g;  a ← a + μ(w − a);  η ← lr / (1 + λ·lr·t)^α;  μ ← 1 / max(1, t − t0)

    The average a stays fp32 in every `state_format`.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        lambd: λ, the decay term.
        alpha: α, the power by which η falls.
        t0: The step at which averaging starts.
        weight_decay: An L2 penalty: this multiple of w is added to g.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False.
        capturable: Has no effect: a CUDA graph can capture the step without it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.ASGD(model.parameters(), lr=1e-2, t0=1000)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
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
