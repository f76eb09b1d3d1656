"""A step of Muon and a step of SGD, one after the other."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, is_stack, labelled
from ..rule import (
    NewtonSchulz,
    Options,
    Slot,
    State,
    Value,
    Weight,
    call,
    count,
    decay,
    descend,
    ema,
    from_group,
    maximum,
    sqrt,
)
from .muon import Method, check_ns_steps

_VELOCITY = Slot("signed", flush=True)


def _iteration(group: Mapping[str, Any]) -> NewtonSchulz:
    return NewtonSchulz("original", group["ns_steps"], method=group["ns_method"])


def _orthogonalized(x: Tensor, iteration: NewtonSchulz) -> Tensor:
    """The epsilon is added to the norm, where torch's Muon takes the larger of the two."""
    matrices = x.flatten(2)
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return iteration(matrices, norms + iteration.eps).reshape(x.shape)


def _of_every_group(name: str) -> property:
    """The peer keeps this option as an attribute, which programs may set."""

    def assign(self: Optimizer, value: float) -> None:
        for group in (self.defaults, *self.param_groups):
            group[name] = value

    return property(lambda self: self.param_groups[0][name], assign, doc=f"Sets `{name}` in every group.")


class MuSGD(
    Optimizer,
    family="MuSGD",
    peer_keys=("momentum_buffer_SGD",),
    counts_steps=False,
    non_negative=("momentum", "weight_decay", "muon", "sgd"),
    finite=("muon", "sgd"),
):
    """Muon and SGD together, with which ultralytics trains YOLO26.

    It replaces `ultralytics.optim.MuSGD`. From Jordan et al., 2024, "Muon: An optimizer for hidden layers in
    neural networks".

    A group with `use_muon` takes both steps, and any other only the second, at the full lr:

        b ← μb + (1 − μ)g;  w ← w − muon·lr·√max(1, A / B)·NS(b)
        d = g + λw;  v ← μv + d;  w ← w − sgd·lr·v

    NS is the Newton-Schulz iteration on `w.flatten(1)`, in bf16. A and B are the weight's last two sizes.

    Args:
        params: Parameter groups, such as those of [fusestep.muon_groups][], or matrices alone.
        lr: The learning rate.
        momentum: μ, the momentum factor.
        weight_decay: λ, the L2 penalty: λw is added to g in SGD's step.
        nesterov: Uses μb + (1 − μ)g for b, and d + μv for v.
        use_muon: Whether a group takes Muon's step. Its weights need two dimensions or more.
        muon: The share of lr for Muon's step.
        sgd: The share of lr for SGD's step, in a group with `use_muon`.
        ns_steps: The number of Newton-Schulz iterations.
        ns_method: `"gram"` iterates on the smaller of XXᵀ and XᵀX, which takes fewer products unless X is
            square.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.MuSGD(fusestep.muon_groups(model), lr=0.01, momentum=0.9)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    matrix_view = "flatten"
    slots = {
        "momentum_buffer": Slot("signed", narrowest="int8", flush=True),
        "momentum_buffer_SGD": _VELOCITY,
    }
    muon = _of_every_group("muon")
    sgd = _of_every_group("sgd")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        use_muon: bool = False,
        muon: float = 0.5,
        sgd: float = 0.5,
        *,
        ns_steps: int = 5,
        ns_method: Method = "plain",
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            nesterov=nesterov,
            use_muon=use_muon,
            muon=muon,
            sgd=sgd,
            ns_steps=ns_steps,
            ns_method=ns_method,
        )
        super().__init__(params, defaults, **options)
        for param, group, label in labelled(self.param_groups):
            self.check_weight(param, self.param_groups[group], label)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        if not h.use_muon:
            _, d = decay(w, g, h, decoupled=False)
            v = state.momentum_buffer = h.momentum * state.momentum_buffer + d
            return descend(w, d, h, h.lr * (d + h.momentum * v if h.nesterov else v))
        b = state.momentum_buffer = ema(state.momentum_buffer, g, h.momentum)
        b = ema(b, g, h.momentum) if h.nesterov else b
        aspect = count(w, "column") / count(w, "row") if h.aspect is None else h.aspect
        orthogonal = call(_orthogonalized, b, from_group(_iteration), dtype=torch.bfloat16)
        by_muon = h.lr * h.muon * sqrt(maximum(1, aspect)) * orthogonal
        _, d = decay(w - by_muon, g, h, decoupled=False)
        v = state.momentum_buffer_SGD = h.momentum * state.momentum_buffer_SGD + d
        return descend(w, g, h, by_muon, h.lr * h.sgd * (d + h.momentum * v if h.nesterov else v))

    def slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        return self.slots if group["use_muon"] else {**self.slots, "momentum_buffer": _VELOCITY}

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        """A kernel's last two sizes are not its matrix's rows and columns, which a rule can count."""
        is_kernel = group["use_muon"] and len(shape) > 2 and all(shape)
        return {"aspect": max(1.0, shape[-2] / shape[-1]) if is_kernel else None}

    def rule_name(self, group: Mapping[str, Any]) -> str:
        return "MuSGD" if group["use_muon"] else "SGD"

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_ns_steps(group)
        _iteration(group)
        is_stack(group.get("matrix_view", "flatten"), ())

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if group["use_muon"] and param.ndim < 2:
            raise ValueError(
                f"Muon only supports 2D parameters and larger, but {label} has shape {tuple(param.shape)}. "
                "Put it in a group with use_muon=False; fusestep.muon_groups(model) does that"
            )

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state.pop("step", None)
