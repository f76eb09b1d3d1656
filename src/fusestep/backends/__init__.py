"""Backends render a program's passes and launch them. They know no optimizer and no format."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Sequence
from typing import Literal

import torch

from .job import Job, Launcher

Backend = Literal["auto", "llvm", "triton", "torch", "reference"]
_MODULES = {"torch": "batched"}  # a module named `torch` would hide the real one here


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "llvm" and device.type != "cpu":
        return f"the llvm backend runs on the CPU, not on {device.type}"
    if backend == "triton":
        served = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
        if device.type != served:
            return (
                f"the triton backend does not run on {device.type} here: it takes CUDA and ROCm tensors, "
                "or CPU tensors with TRITON_INTERPRET=1"
            )
        if not _installed("triton"):
            return "Triton is not installed (pip install triton)"
    return None


def choose(wanted: Backend, device: torch.device) -> tuple[str, str | None]:
    """The backend for a device, and the reason if it is a fallback. A named backend raises instead."""
    if wanted != "auto":
        if obstacle := _obstacle(wanted, device):
            raise RuntimeError(f'backend="{wanted}" cannot be used: {obstacle}. Use backend="auto".')
        return wanted, None
    compiled = {"cpu": "llvm", "cuda": "triton"}.get(device.type)
    if compiled is None:
        return "torch", f"there are no kernels for {device.type} devices"
    obstacle = _obstacle(compiled, device)
    return ("torch", obstacle) if obstacle else (compiled, None)


def prepare(backend: str, jobs: Sequence[Job], device: torch.device) -> Launcher:
    """Compiles what the jobs need. A backend is imported only when it is first used."""
    launcher: Launcher = importlib.import_module(f"{__name__}.{_MODULES.get(backend, backend)}").Launcher(
        jobs, device
    )
    return launcher
