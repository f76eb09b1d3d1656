"""The backend of batched torch operations, for devices without kernels."""

from ..reference import Launcher

__all__ = ["Launcher"]
