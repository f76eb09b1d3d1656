"""The processors that kernels are compiled for."""

import functools
import os
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

# Runs the kernels of an older x86 processor, for example "x86-64-v3" (AVX2), to test or time them.
OVERRIDE = "FUSESTEP_CPU"
_NEEDS = {"x86-64": "sse2", "x86-64-v2": "sse4.2", "x86-64-v3": "avx2", "x86-64-v4": "avx512vl"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""
    vectors: Literal["avx512", "avx2", "other"] = "other"

    @property
    def converts_fp16(self) -> bool:
        """Every processor with AVX2 has F16C."""
        return self.vectors != "other" or self.triple.startswith(("aarch64", "arm64"))

    @property
    def permutes_bytes(self) -> bool:
        return "+avx512vbmi" in self.features.split(",")

    def prefetch(self, busy: bool, sums: bool = False) -> int:
        """How many elements ahead to prefetch, or 0. A `busy` loop is bound by its arithmetic.

        Prefetching gained on Zen 5, gained a little on Zen 3 in loops that are not busy, and lost on Zen 1.
        A program that takes `sums` has quick passes that only read, which gained 6% on Ice Lake from more.
        """
        if sums and not busy and self.vectors == "avx512" and not self.cpu.startswith("znver"):
            return 1024
        if busy and self.cpu == "znver5":  # up to 6% faster than the usual distance
            return 512
        pays = self.vectors == "avx512" or (self.vectors == "avx2" and not busy and self.cpu != "znver1")
        return 256 if pays else 0


@functools.cache
def _host(override: str | None) -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if override and not features.get(_NEEDS.get(override, "")):
        raise ValueError(f"{OVERRIDE}={override} is not one of {list(_NEEDS)} that this processor can run")
    has = {_NEEDS[override]} if override else {name for name, present in features.items() if present}
    cpu, flags = (override, "") if override else (llvm.get_host_cpu_name(), features.flatten())
    return Target(triple, cpu, flags, "avx512" if "avx512vl" in has else "avx2" if "avx2" in has else "other")


def host() -> Target:
    return _host(os.environ.get(OVERRIDE))
