"""Resilient backpropagation."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_pair
from ..rule import Options, Slot, State, Value, Weight, descend, maximum, minimum, sign, where


class Rprop(Optimizer, family="Rprop"):
    """Resilient backpropagation, which uses only the gradient's sign. It is meant for full batches.

    It replaces `torch.optim.Rprop`. From Riedmiller and Braun, 1993, "A Direct Adaptive Method for Faster
    Backpropagation Learning: The RPROP Algorithm".

        s ← η₊·s while g keeps its sign, and η₋·s when it turns;  w ← w − s·sign(g)

    When g turns, the weight rests for that step.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The first step size s of each weight.
        etas: η₋ and η₊.
        step_sizes: The smallest and the largest s.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Rprop(model.parameters(), lr=1e-2)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    # A block's scale would round small gradients to zero, and their signs are all that counts.
    slots = {
        "prev": Slot("signed", narrowest="bf16"),
        "step_size": Slot("square", init="lr", narrowest="bf16"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, dict(lr=lr, etas=etas, step_sizes=step_sizes, maximize=maximize), **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        (shrink, grow), (smallest, largest) = h.etas, h.step_sizes
        agreement = g * state.prev
        size = where(state.step == 1, h.lr, state.step_size)
        size = size * where(agreement > 0, grow, where(agreement < 0, shrink, 1))
        state.step_size = minimum(maximum(size, smallest), largest)
        state.prev = where(agreement < 0, 0, g)
        return descend(w, g, h, sign(state.prev) * state.step_size)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_pair(group, "etas")
        check_pair(group, "step_sizes")
        shrink, grow = group["etas"]
        if not 0 < shrink < 1 < grow:
            raise ValueError(f"Invalid eta values: {shrink}, {grow}")
