"""Describes this machine."""

import functools
import importlib.metadata
import platform

import cpuinfo
import torch

from .. import __version__
from ..backends.llvm.target import host


def _version(package: str) -> str:
    found = importlib.metadata.distributions(name=package)
    return next((each.version for each in found), "not installed")


@functools.cache
def processor() -> str:
    return f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())} (kernels for {host().cpu})"


def describe() -> dict[str, str]:
    facts = {
        "fusestep": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "llvmlite": _version("llvmlite"),
        "triton": _version("triton"),
        "system": platform.platform(),
        "processor": processor(),
        "threads": str(torch.get_num_threads()),
    }
    return facts | {f"cuda:{i}": torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}
