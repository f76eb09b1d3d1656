"""The GPU backend: Triton source rendered from the passes, one launch for all tensors of a kind."""

from .launch import Launcher
from .validation import validate

__all__ = ["Launcher", "validate"]
