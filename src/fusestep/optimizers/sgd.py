"""Stochastic gradient descent with momentum, and LARS."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, MicroBatchRules, Optimizer, Params
from ..rule import Options, Slot, State, Value, Weight, decay, descend, minimum, norm, where
from .signatures import OptionsAfterForeach


def _share(state: State, h: Options, dampen_first_step: bool, ends_step: bool = True) -> Value:
    """How much of a gradient goes into the velocity."""
    dampening: Value = h.dampening
    share = 1 - dampening
    if h.dampening and not dampen_first_step:
        share = where(state.first_step > 0, 1, share)
        if ends_step:
            state.first_step = 0
    return share


def heavy_ball(g: Value, state: State, h: Options, dampen_first_step: bool) -> Value:
    if not h.momentum:
        return g * (1 - h.dampening) if dampen_first_step else g
    share = _share(state, h, dampen_first_step)
    v = state.momentum_buffer = h.momentum * state.momentum_buffer + share * g
    return g + h.momentum * v if h.nesterov else v


# Gradient accumulation without `.grad` (PopART's SGD1): the velocity is linear in the gradient, so
# micro-batches can be added to it one by one.


def _first_batch(w: Weight, g: Value, state: State, h: Options) -> Value:
    _, g = decay(w, g, h, decoupled=False)
    share = _share(state, h, h.dampen_first_step, ends_step=False)
    state.momentum_buffer = h.momentum * state.momentum_buffer + share * g
    return w


def _next_batch(w: Weight, g: Value, state: State, h: Options) -> Value:
    state.momentum_buffer += _share(state, h, h.dampen_first_step, ends_step=False) * g
    return w


def _last_batch(w: Weight, g: Value, state: State, h: Options) -> Value:
    state.momentum_buffer += _share(state, h, h.dampen_first_step) * g
    return w - h.lr * state.momentum_buffer


def _no_batch(w: Weight, g: Value, state: State, h: Options) -> Value:
    _share(state, h, h.dampen_first_step)
    return w - h.lr * state.momentum_buffer


_SGD1 = MicroBatchRules(
    _first_batch,
    _next_batch,
    _last_batch,
    _no_batch,
    ("momentum", "dampening", "weight_decay", "nesterov", "maximize", "dampen_first_step", "caution"),
)


class _Momentum(Optimizer, counts_steps=False, non_negative=("momentum", "weight_decay")):
    slots = {"momentum_buffer": Slot("signed", flush=True), "first_step": Slot(per="tensor", init=1.0)}

    def __init__(self, params: Params, defaults: dict[str, Any], **options: Unpack[CommonOptions]) -> None:
        if defaults["nesterov"] and (defaults["momentum"] <= 0 or defaults["dampening"] != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, defaults, **options)

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        started = any(key.startswith("momentum_buffer") and x is not None for key, x in state.items())
        # As in torch, a missing or None buffer makes the next step a first step.
        if not started or state.get("momentum_buffer", 0) is None:
            return {key: x for key, x in state.items() if key != "first_step"}
        return {"first_step": 0.0, **state} if group.get("dampening") else state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state.pop("step", None)
            if state.pop("first_step", 0):
                state.clear()


class SGD(_Momentum, family="SGD", peer_keys=("dampening",)):
    """Stochastic gradient descent, with optional momentum and Nesterov momentum.

    It replaces `torch.optim.SGD`. From Sutskever et al., 2013, "On the importance of initialization and
    momentum in deep learning".

        g ← g + λw;  v ← μv + (1 − d)g;  w ← w − lr·v

    As in torch, the first v is g itself, and μ = 0 turns dampening off. It takes sparse gradients.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: μ, the momentum factor.
        dampening: d, the dampening of the momentum.
        weight_decay: λ, the L2 penalty: λw is added to g.
        nesterov: Steps by g + μv in place of v.
        maximize: Maximizes the objective instead of minimizing it.
        dampen_first_step: Applies the dampening from the first step on, and also without momentum, as PopART
            does.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.SGD(model.parameters(), lr=0.1, momentum=0.9)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        dampen_first_step: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            dampen_first_step=dampen_first_step,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        _, g = decay(w, g, h, decoupled=False)
        return descend(w, g, h, h.lr * heavy_ball(g, state, h, h.dampen_first_step))

    def micro_batch_rules(self, group: Mapping[str, Any]) -> MicroBatchRules | None:
        momentum = isinstance(group["momentum"], Tensor) or group["momentum"]
        # Nesterov momentum and caution need the whole gradient beside the velocity.
        plain = momentum and not (group["nesterov"] or group.get("caution")) and self.rule is SGD.rule
        return _SGD1 if plain and group["state_format"] == "fp32" else None

    def check_sparse(self, group: Mapping[str, Any], label: str) -> None:
        """Takes sparse gradients."""

    def updates_named_entries(self, group: Mapping[str, Any]) -> bool:
        every_row = any(isinstance(x, Tensor) or x for x in (group["momentum"], group["weight_decay"]))
        return self.rule is SGD.rule and not every_row


class Lars(_Momentum, family="Lars", peer_keys=("trust_coeff",), finite=("trust_coeff",)):
    """LARS: SGD with a learning rate for each layer, for very large batches.

    It replaces `timm.optim.Lars`. From You et al., 2017, "Large Batch Training of Convolutional Networks"
    (arXiv:1708.03888).

        r = η‖w‖ / (‖g‖ + λ‖w‖ + ε);  g ← r·(g + λw);  v ← μv + (1 − d)g;  w ← w − lr·v

    The trust ratio r is 1 if either norm is 0.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: μ, the momentum factor.
        dampening: d, the dampening of the momentum.
        weight_decay: λ, the L2 penalty: λw is added to g.
        nesterov: Steps by g + μv in place of v.
        trust_coeff: η.
        eps: ε, which keeps the denominator above zero.
        trust_clip: Uses min(r / lr, 1) for r, which is LARC.
        always_adapt: Applies r also where λ is 0.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Lars(model.parameters(), lr=1.0, momentum=0.9, weight_decay=1e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            trust_coeff=trust_coeff,
            eps=eps,
            trust_clip=trust_clip,
            always_adapt=always_adapt,
        )
        super().__init__(params, defaults, foreach=foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        ratio = h.trust_coeff * norm(w) / (norm(g) + h.weight_decay * norm(w) + h.eps)
        ratio = where((norm(w) > 0) & (norm(g) > 0), ratio, 1)
        if h.trust_clip:
            ratio = minimum(ratio / h.lr, 1)
        _, g = decay(w, g, h, decoupled=False)
        g = g * where((h.weight_decay != 0) | bool(h.always_adapt), ratio, 1)
        return descend(w, g, h, h.lr * heavy_ball(g, state, h, dampen_first_step=False))
