"""Compiles a kernel's text, for a device that is present or for any target."""

import contextlib
import functools
import hashlib
import inspect
import linecache
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from . import intrinsics
from .text import SIGNATURE, Source

_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Arithmetic is IEEE's, as on the CPU: no fused multiply-add, no flush of subnormals, and integers wrap.
_OPTIONS = dict(
    enable_fp_fusion=False, enable_reflect_ftz=False, allow_flush_denorm=False, sanitize_overflow=False
)


def identity() -> object:
    """What decides a kernel's machine code, besides its text and its target."""
    knobs = sorted((name, value) for name, value in os.environ.items() if "PTXAS" in name)
    return triton.__version__, _OPTIONS, knobs, inspect.getsource(intrinsics)


def cache_folder() -> str:
    if _VERSION < (3, 4):
        return os.environ.get("TRITON_CACHE_DIR") or str(triton.runtime.cache.default_cache_dir())
    return str(triton.knobs.cache.dir)


def define(source: Source, **names: Any) -> Callable[..., None]:
    """The Python function. Triton reads its text back through `inspect`, which asks `linecache`."""
    path = f"<fusestep kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source.text), None, source.text.splitlines(keepends=True), path)
    namespace = {"__name__": __name__, "tl": tl, **names}
    exec(compile(source.text, path, "exec"), namespace)
    function: Callable[..., None] = namespace[source.name]
    return function


def build(source: Source, target: Any) -> Any:
    """Triton's compiled kernel for a `GPUTarget`. Triton keeps it in its cache on disk."""
    own = intrinsics.for_target(target.backend, target.arch)
    names = {name: triton.JITFunction(each) for name, each in own.items()}
    function = triton.JITFunction(
        define(source, fold_sum=tl.sum, fold_max=tl.max, libdevice=libdevice, **names)
    )
    warps = max(1, source.warps * 32 // target.warp_size)  # AMD's are twice as wide
    options = {"num_warps": warps, "maxnreg": source.registers, **_OPTIONS}
    with _keeping_subnormals(target):
        return triton.compile(ASTSource(function, dict(SIGNATURE)), target=target, options=options)


def _keeping_subnormals(target: Any) -> contextlib.AbstractContextManager[object]:
    """Before 3.6, Triton has no `enable_reflect_ftz`, and always makes NVIDIA's maths flush them to zero."""
    if _VERSION >= (3, 6) or target.backend != "cuda":
        return contextlib.nullcontext()
    return mock.patch("triton._C.libtriton.nvidia.set_nvvm_reflect_ftz")


@functools.cache
def _loaded(source: Source, device: torch.device) -> Any:
    """A compiled kernel belongs to the device that it is first loaded on, so each has its own."""
    return build(source, triton.runtime.driver.active.get_current_target())


def runner(source: Source, count: int, device: torch.device) -> Callable[..., None]:
    """A function of the arguments and `stream` that launches `count` programs, without the JIT's dispatch."""
    with torch.cuda.device(device):
        run: Callable[..., None] = _loaded(source, device)[count, 1, 1]
    return run
