"""Remembers which kernels have passed their trial. A record is an empty file in Triton's cache."""

import ctypes
import hashlib
import importlib
import os
import platform
from collections.abc import Iterable
from pathlib import Path

import torch

from .text import Source

_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")


def check(sources: Iterable[Source], device: torch.device, offloaded: bool) -> None:
    """Raises unless there is a record."""
    _path(sources, device, offloaded).read_bytes()


def add(sources: Iterable[Source], device: torch.device, offloaded: bool) -> None:
    path = _path(sources, device, offloaded)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def _driver() -> str:
    """What tells one GPU driver from another. AMD's may be a part of Linux, with no version of its own."""
    facts = [platform.release(), *(path.read_text() for path in map(Path, _DRIVER_FILES) if path.exists())]
    if torch.version.cuda:
        version = ctypes.c_int()
        ctypes.CDLL("nvcuda" if os.name == "nt" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        facts.append(f"CUDA {version.value}")
    return " ".join(" ".join(facts).split())


def _hardware(device: torch.device) -> object:
    if device.type == "cpu":
        return platform.machine(), os.environ.get("TRITON_INTERPRET")
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), _driver()


def _path(sources: Iterable[Source], device: torch.device, offloaded: bool = False) -> Path:
    """A record's name is a hash of all that it depends on, so it has no content that could be corrupted."""
    compiler = importlib.import_module(".compiler", __package__)
    facts = (
        _hardware(device),
        offloaded,
        str(torch.__version__),
        compiler.identity(),
        sorted(map(repr, sources)),
    )
    return Path(compiler.cache_folder(), "fusestep-trials", hashlib.sha256(repr(facts).encode()).hexdigest())
