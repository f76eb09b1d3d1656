"""timm's `corrected_weight_decay`."""

from torch import Tensor

from ..rule import Options, Value, optional, where


def decay_rate(h: Options) -> Value:
    """timm's corrected weight decay falls with the square of the learning rate."""
    if not optional(h, "corrected_weight_decay"):
        return h.lr
    return where(h.lr == 0, 0, h.lr**2 / (h.max_lr_snapshot * h.lr_multiplier))


def peak_lr(lr: float | Tensor, corrected_weight_decay: bool) -> float:
    if not (hasattr(lr, "__float__") or isinstance(lr, str)):  # YAML reads 1e-3 as text
        raise TypeError(f"lr is {lr!r}, where a number is needed")
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError("Tensor lr must be 1-element")
    if corrected_weight_decay and not float(lr) > 0:
        raise ValueError(
            f"Invalid learning rate: {lr}. With corrected_weight_decay, pass the schedule's peak"
        )
    return float(lr)
