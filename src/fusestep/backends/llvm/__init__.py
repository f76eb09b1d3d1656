"""The CPU backend: explicit vectors, compiled in process by llvmlite, run on torch's thread pool."""

from .launch import Launcher

__all__ = ["Launcher"]
