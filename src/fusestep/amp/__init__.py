"""Mixed precision: loss scaling, and casting a model to 16 bits without losing any."""

from .casting import decorate
from .scaler import GradScaler

__all__ = ["GradScaler", "decorate"]
