"""Steps by the sign of the gradient, or of its average."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, labelled
from ..rule import Options, Slot, State, Value, Weight, decay, descend, lerp, sign
from .signatures import OptionsAfterForeach


class SignSGD(
    Optimizer,
    family="SignSGD",
    peer_always_has=("weight_decouple",),
    counts_steps=False,
    non_negative=("weight_decay",),
):
    """signSGD and Signum, which step by the sign of the gradient or of its momentum.

    It replaces `pytorch_optimizer.SignSGD`. From Bernstein et al., 2018, "signSGD: Compressed Optimisation
    for Non-Convex Problems" (arXiv:1802.04434).

        b ← μb + (1 − μ)g;  w ← (1 − lr·λ)w − lr·sign(b)

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate, which is how far each weight moves in a step.
        momentum: μ. With 0 there is no state.
        weight_decay: λ, the weight decay.
        weight_decouple: False adds λw to g instead of decaying w.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.SignSGD(model.parameters(), lr=1e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {"momentum_buffer": Slot("signed", narrowest="int8")}  # 4-bit noise would flip many signs

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decouple: bool = True,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            weight_decouple=weight_decouple,
            maximize=maximize,
        )
        super().__init__(params, defaults, foreach=foreach, **options)
        for param, group, label in labelled(self.param_groups):
            self.check_weight(param, self.param_groups[group], label)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.weight_decouple)
        b = g
        if h.momentum:
            b = state.momentum_buffer = lerp(state.momentum_buffer, g, 1 - h.momentum)
        return descend(w, g, h, h.lr * sign(b), shrink=shrink)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if not 0 <= group["momentum"] < 1:
            raise ValueError(f"Invalid momentum: {group['momentum']}. It must be from 0 to below 1")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if param.is_complex():  # the peer steps by z / |z|, which is not the signs of the two parts
            raise RuntimeError(f"SignSGD does not support complex parameters, such as {label}")

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves out the count in the peer's group, which nothing reads."""
        return state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state.pop("step", None)
