"""Backends render a program's passes and launch them. They know no optimizer and no format."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import torch

from .job import Job, Launcher

Backend = Literal["auto", "llvm", "triton", "torch", "reference"]
_MODULES = {"torch": "batched"}  # a module named `torch` would hide the real one here
_COMPILED = {"cpu": "llvm", "cuda": "triton"}

_failures: dict[torch.device, str] = {}  # for each device, why "auto" no longer uses Triton


@functools.cache
def _module(backend: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES.get(backend, backend)}")


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def _llvm_failure() -> str | None:
    """Why this process can run no generated code, as where the system forbids executable memory."""
    try:
        from .llvm import jit, target

        jit.link("define void @nothing() { ret void }", ["nothing"], target.host())
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"llvmlite cannot build kernels here ({type(error).__name__}: {str(error).strip()})"
        message = f'{cause}. On the CPU, backend="auto" uses backend="torch" instead, which is slower'
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return cause
    return None


def _obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "llvm":
        return (
            _llvm_failure()
            if device.type == "cpu"
            else f"the llvm backend runs on the CPU, not on {device.type}"
        )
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
    compiled = _COMPILED.get(device.type)
    if compiled is None:
        return "torch", f"there are no kernels for {device.type} devices"
    obstacle = _obstacle(compiled, device) or _failures.get(_indexed(device))
    return ("torch", obstacle) if obstacle else (compiled, None)


def has_failed(device: torch.device) -> bool:
    """Whether Triton's kernels have failed on this device."""
    return _indexed(device) in _failures


def _indexed(device: torch.device) -> torch.device:
    """A bare "cuda" is the current device."""
    bare = device.type == "cuda" and device.index is None and torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def choose_validated(wanted: Backend, jobs: Sequence[Job], device: torch.device) -> str:
    """The backend for some jobs. It is Triton only once their kernels are built and have passed a trial."""
    backend, _ = choose(wanted, device)
    if backend != "triton":
        return backend
    failure = _module(backend).validate(jobs, device)
    if failure is None:
        return backend
    cause = f"Triton's kernels failed on {device} ({type(failure).__name__}: {str(failure).strip()})"
    if wanted == "triton":
        raise RuntimeError(f'backend="triton" cannot be used: {cause}. Use backend="auto".') from failure
    _failures[_indexed(device)] = cause
    warnings.warn(
        f'{cause}. They have touched none of your tensors, and fusestep uses backend="torch" there instead, '
        "which is slower. To build kernels, Triton needs a C compiler, Python.h and a cache that it can "
        "write. If it has those, please report the output of `python -m fusestep check --full`",
        RuntimeWarning,
        stacklevel=2,
    )
    return "torch"


def prepare(backend: str, jobs: Sequence[Job], device: torch.device) -> Launcher:
    """Compiles what the jobs need. A backend is imported only when it is first used."""
    launcher: Launcher = _module(backend).Launcher(jobs, device)
    return launcher
