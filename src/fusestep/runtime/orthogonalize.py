"""Muon's Newton-Schulz iteration: the one step that torch runs, between two passes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .geometry import View, extents_of


@functools.cache
def matmul_dtype(device: torch.device) -> torch.dtype:
    """A processor without bf16 instructions multiplies the same values hundreds of times faster in fp32."""
    native = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _iterate(x: Tensor, options: Mapping[str, Any]) -> None:
    """Orthogonalises a bf16 matrix in place. Every product is rounded to bf16, on any processor."""
    a, b, c = options["ns_coefficients"]
    dtype = matmul_dtype(x.device)
    wide = x.T if x.shape[0] > x.shape[1] else x
    y = (wide / wide.norm().clamp(min=options["eps"])).to(dtype)
    for _ in range(options["ns_steps"]):
        gram = (y @ y.T).bfloat16().to(dtype)
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
        y = torch.addmm(y, polynomial, y, beta=a).bfloat16().to(dtype)
    wide.copy_(y)


def orthogonalize_(whole: Tensor, view: View, options: Mapping[str, Any]) -> None:
    """Orthogonalises each matrix of a contiguous bf16 tensor in place."""
    with torch.autocast(whole.device.type, enabled=False):
        for matrix in whole.view(extents_of(tuple(whole.shape), view)) if whole.numel() else ():
            _iterate(matrix, options)
