"""Finds our optimizer inside a framework's wrapper."""

from ..runtime.optimizer import Optimizer


def unwrapped(optimizer: object) -> Optimizer | None:
    """Our optimizer, if this is one or stands for one, as Lightning's and accelerate's wrappers do."""
    inner = getattr(optimizer, "optimizer", None)
    if inner is not None and getattr(inner, "param_groups", 0) is getattr(optimizer, "param_groups", 1):
        return unwrapped(inner)
    return optimizer if isinstance(optimizer, Optimizer) else None
