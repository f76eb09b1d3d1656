"""Muon's Newton-Schulz iteration, which torch runs between two passes."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ...rule.option_values import plain
from ..options import check_number
from ..ranks.geometry import View, extents_of


@functools.cache
def matmul_dtype(device: torch.device) -> torch.dtype:
    """A processor without bf16 instructions multiplies the same values hundreds of times faster in fp32."""
    return torch.bfloat16 if device.type != "cpu" or _torch.has_bf16_instructions() else torch.float32


class Iteration(NamedTuple):
    """A group's options for it, read before anything is written."""

    coefficients: tuple[Any, ...]
    steps: int
    eps: Any

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Iteration":
        coefficients, steps, eps = (plain(group[name]) for name in ("ns_coefficients", "ns_steps", "eps"))
        coefficients = tuple(coefficients)
        check_number("ns_coefficients", coefficients)
        check_number("eps", eps)
        if len(coefficients) != 3 or not all(isinstance(x, numbers.Real | Tensor) for x in coefficients):
            raise ValueError(f"Invalid ns_coefficients: {coefficients}. It holds three numbers")
        if not hasattr(steps, "__index__"):
            raise ValueError(f"Invalid ns_steps: {steps!r}. It is a whole number")
        if not isinstance(eps, numbers.Real | Tensor):
            raise ValueError(f"Invalid eps: {eps!r}. It is a number")
        return cls(coefficients, steps.__index__(), eps)


def _iterate(x: Tensor, iteration: Iteration) -> None:
    """Orthogonalises a bf16 matrix in place. Every product is rounded to bf16, on any processor."""
    a, b, c = iteration.coefficients
    dtype = matmul_dtype(x.device)
    wide = x.T if x.shape[0] > x.shape[1] else x
    y = (wide / wide.norm().clamp(min=iteration.eps)).to(dtype)
    for _ in range(iteration.steps):
        gram = (y @ y.T).bfloat16().to(dtype)
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
        y = torch.addmm(y, polynomial, y, beta=a).bfloat16().to(dtype)
    wide.copy_(y)


def orthogonalize_(whole: Tensor, view: View, iteration: Iteration) -> None:
    """Orthogonalises each matrix of a contiguous bf16 tensor in place."""
    with torch.no_grad(), torch.autocast(whole.device.type, enabled=False):
        for matrix in whole.view(extents_of(tuple(whole.shape), view)) if whole.numel() else ():
            _iterate(matrix, iteration)
