"""The maths and checks that several optimizers have in common."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from ..rule import Options, Slot, State, Value, ema, maximum, mean, sqrt, where

MOMENTS = {"exp_avg": Slot("signed"), "exp_avg_sq": Slot("square")}


def share(factor: Value, w: Value) -> Value:
    """factor·w. With a factor of 0 it is 0 even for an infinite weight, such as a mask's."""
    return factor * where(factor == 0, 0, w)


def decay(
    w: Value, g: Value, h: Options, decoupled: bool, rate: Value | float | None = None
) -> tuple[Value, Value]:
    """Weight decay: w shrinks by `rate` (lr by default) times λ, or g gains λw. Returns both."""
    if decoupled:
        return w * (1 - (h.lr if rate is None else rate) * h.weight_decay), g
    return w, g + share(h.weight_decay, w)


def decay_rate(h: Options) -> Value:
    """timm's corrected weight decay falls with the square of the learning rate."""
    if not h.corrected_weight_decay:
        return h.lr
    return where(h.lr == 0, 0, h.lr**2 / (h.max_lr_snapshot * h.lr_multiplier))


def moments(g: Value, state: State, beta1: Value, beta2: Value) -> tuple[Value, Value]:
    """Adam's two moving averages."""
    state.exp_avg = ema(state.exp_avg, g, beta1)
    state.exp_avg_sq = ema(state.exp_avg_sq, g * g, beta2)
    return state.exp_avg, state.exp_avg_sq


def debias(beta: Value, state: State) -> Value:
    """The share of its true size that an average started at zero has reached."""
    return 1 - beta**state.step


def adam_update(m: Value, v: Value, state: State, lr: Value, betas: tuple[Value, Value], eps: Value) -> Value:
    """lr·m̂ / (√v̂ + ε)."""
    return lr / debias(betas[0], state) * m / (sqrt(v) / sqrt(debias(betas[1], state)) + eps)


def cautious(update: Value, g: Value) -> Value:
    """Drops the entries that disagree with the gradient, and scales up the rest (Liang et al., 2024)."""
    agrees = update * g > 0
    return where(agrees, update / maximum(mean(agrees), 1e-3), 0)


def peak_lr(lr: float | Tensor, corrected_weight_decay: bool) -> float:
    if not isinstance(lr, float | Real | Tensor):
        raise TypeError(f"lr is {lr!r}, where a number is needed")
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError("Tensor lr must be 1-element")
    if corrected_weight_decay and not lr > 0:
        raise ValueError(
            f"Invalid learning rate: {lr}. With corrected_weight_decay, pass the schedule's peak"
        )
    return float(lr)


def check_pair(group: Mapping[str, Any], name: str) -> None:
    if not isinstance(group[name], tuple | list) or len(group[name]) != 2:
        raise ValueError(f"Invalid {name}: {group[name]!r}. It holds two numbers")


def check_betas(group: Mapping[str, Any], count: int = 2, name: str = "betas", closed: bool = False) -> None:
    betas = group[name]
    if not isinstance(betas, tuple | list) or len(betas) != count:
        raise ValueError(f"Invalid {name}: {betas!r}. It holds {count} numbers")
    if len({isinstance(beta, Tensor) for beta in betas}) > 1:
        raise ValueError(f"{name} must be either both floats or both Tensors")
    for i, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor {name}[{i}] must be 1-element")
        if not (0 <= beta < 1 or (closed and beta == 1)):
            raise ValueError(f"Invalid beta parameter at index {i}: {beta}")


def count_in_group(group: dict[str, Any], states: list[dict[str, Any]], key: str = "step") -> None:
    """For a peer with one step count for each group."""
    group[key] = max((int(state.pop("step")) for state in states), default=0)
