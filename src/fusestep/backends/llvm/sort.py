"""A stable radix sort of row numbers. torch's sort of a batch's worth takes longer than the rows' update."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from . import jit
from .target import host
from .text import Function, module

_DIGIT_BITS = 11  # measured on an Intel Xeon, Emerald Rapids
_DIGITS = 1 << _DIGIT_BITS


def _module_text() -> str:
    """Sorts by one digit. Each array holds `count` keys, and then their places in the input."""
    f = Function("@sort(i64* %source, i64* %target, i64 %count, i64 %shift)")
    starts = f.stack_array("i64", _DIGITS)

    def take_place(i: str) -> str:
        key = f.load("i64", f.at("i64", "%source", i))
        counter = f.at("i64", starts, f.index("and", f.index("lshr", key, "%shift"), _DIGITS - 1))
        place = f.load("i64", counter)
        f.store("i64", counter, f.index("add", place, 1))
        return place

    with f.loop(0, _DIGITS) as digit:
        f.store("i64", f.at("i64", starts, digit), "0")
    with f.loop(0, "%count") as i:
        take_place(i)
    total = [("i64", "0")]
    with f.loop(0, _DIGITS, carried=total) as digit:
        _, before = total[0]
        counter = f.at("i64", starts, digit)
        total[0] = "i64", f.index("add", before, f.load("i64", counter))
        f.store("i64", counter, before)
    with f.loop(0, "%count") as i:
        place = take_place(i)
        for half in ("0", "%count"):
            word = f.load("i64", f.at("i64", "%source", f.index("add", i, half)))
            f.store("i64", f.at("i64", "%target", f.index("add", place, half)), word)
    return module([f])


@functools.cache
def _sort_by_digit() -> Callable[[int, int, int, int], None]:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(jit.link(_module_text(), ["sort"], host())["sort"])


def sort(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """As `keys.sort(stable=True)`, for a vector of int64 on the CPU, all from 0 to below `limit`."""
    source = torch.stack([keys, torch.arange(len(keys), device="cpu")])
    target = torch.empty_like(source)
    for shift in range(0, (limit - 1).bit_length(), _DIGIT_BITS):
        _sort_by_digit()(source.data_ptr(), target.data_ptr(), len(keys), shift)
        source, target = target, source
    return source[0], source[1]
