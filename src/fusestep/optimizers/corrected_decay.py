"""timm's `corrected_weight_decay`."""

from torch import Tensor

from ..rule import Options, Value, optional, where


def decay_rate(h: Options) -> Value:
    """timm's corrected weight decay falls with the square of the learning rate."""
    if not optional(h, "corrected_weight_decay"):
        return h.lr
    return where(h.lr == 0, 0, h.lr**2 / (h.max_lr_snapshot * h.lr_multiplier))


def peak_lr(lr: float | Tensor, corrected_weight_decay: bool) -> float:
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError("Tensor lr must be 1-element")
    try:
        peak = float(lr)  # YAML reads 1e-3 as text
    except (TypeError, ValueError):
        raise TypeError(f"lr is {lr!r}, where a number is needed") from None
    if corrected_weight_decay and not peak > 0:
        raise ValueError(
            f"Invalid learning rate: {lr}. With corrected_weight_decay, pass the schedule's peak"
        )
    return peak
