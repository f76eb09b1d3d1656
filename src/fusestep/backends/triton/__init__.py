"""The GPU backend: Triton source rendered from the passes, one launch for all tensors of a kind."""

from .admission import objection
from .launch import Launcher

__all__ = ["Launcher", "objection"]
