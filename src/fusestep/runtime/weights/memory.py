"""Allocates state."""

import ctypes
import math
import mmap
import sys

import torch

from ...backends.transfer import pinned_empty
from ..ranks.shards import contiguous_strides

_HUGE_PAGE = 1 << 21


def zeros(
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
    pinned: bool = False,
) -> torch.Tensor:
    if pinned:
        flat = pinned_empty(math.prod(shape), dtype).zero_()
        return flat.as_strided(shape, strides or contiguous_strides(shape)).detach()
    if strides is None and math.prod(shape) * dtype.itemsize < _HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    if strides is None:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        # Huge pages spare the step most of its TLB misses. It is only advice, so a refusal is no error.
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor.zero_()


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
