"""The processors that kernels are compiled for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

# Runs the kernels of an older x86 processor, for example "x86-64-v3" (AVX2), to test or time them.
OVERRIDE = "FUSESTEP_CPU"
_NEEDS = {"x86-64": "sse2", "x86-64-v2": "sse4.2", "x86-64-v3": "avx2", "x86-64-v4": "avx512vl"}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""
    prefetch: int = 0  # how many elements ahead; 0 leaves it to the processor


@functools.cache
def _host(override: str | None) -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if override and not features.get(_NEEDS.get(override, "")):
        raise ValueError(f"{OVERRIDE}={override} is not one of {list(_NEEDS)} that this processor can run")
    cpu = llvm.get_host_cpu_name()
    # Prefetching gained on Zen 5, made no difference on Zen 3, and lost on Zen 1.
    prefetch = 256 if features.get("avx512vl") else 0
    return (
        Target(triple, override, "", prefetch)
        if override
        else Target(triple, cpu, features.flatten(), prefetch)
    )


def host() -> Target:
    return _host(os.environ.get(OVERRIDE))
