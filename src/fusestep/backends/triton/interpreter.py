"""Runs a kernel's text on CPU tensors, in Triton's interpreter.

Triton's library functions are fixed as compiled or interpreted when it is imported, and its interpreter
has no libdevice. The stand-ins here work either way, so one process can both compile and interpret.
"""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from . import intrinsics
from .compiler import define
from .text import Source

_lock = threading.Lock()  # the interpreter patches `tl` while it runs

if not hasattr(InterpreterBuilder, "get_int1_ty"):  # without it, Triton 3.2 cannot interpret `False`
    InterpreterBuilder.get_int1_ty = lambda self: tl.int1


def _fold(combiner: Any) -> Callable[..., Any]:
    return lambda x, axis, keep_dims=False: tl.reduce(x, axis, combiner, keep_dims=keep_dims)


def _elementwise(function: Any) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) == 2 else args
        return tl.tensor(TensorHandle(function(*(x.handle.data for x in args)), args[0].dtype), args[0].type)

    return apply


@functools.cache
def _interpreted(source: Source) -> Any:
    maths = dict(
        exp=np.exp, log=np.log, cos=np.cos, tanh=np.tanh, pow=np.power, atan2=np.arctan2, fmod=np.fmod
    )
    function = define(
        source,
        fold_sum=_fold(tl.standard._sum_combine),
        fold_max=_fold(tl.standard._elementwise_max),
        libdevice=types.SimpleNamespace(**{name: _elementwise(each) for name, each in maths.items()}),
        **intrinsics.PLAIN,
    )
    return InterpretedFunction(function)


def runner(source: Source, count: int, device: torch.device) -> Callable[..., None]:
    """Like `compiler.runner`, for CPU tensors."""

    def run(*args: torch.Tensor, stream: None) -> None:
        with _lock, np.errstate(all="ignore"):
            _interpreted(source)[(count,)](*args)

    return run
