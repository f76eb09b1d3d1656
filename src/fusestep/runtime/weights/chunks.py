"""Goes through a large tensor some rows at a time, so that a conversion's temporaries stay small."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CHUNK = 1 << 21  # elements; a whole number of blocks
SPARE_BYTES = 1 << 24  # how much may be in memory twice, where a copy is quicker or safer


def chunks(shape: Sequence[int]) -> list[Any]:
    """Indices that cut the first dimension, into chunks of at most `CHUNK` elements or of one row."""
    if not shape:
        return [...]
    rows = max(1, CHUNK // max(1, math.prod(shape[1:])))
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


@dataclass(frozen=True)
class Lazy:
    """Stands for a tensor of a checkpoint that has to be decoded, and is never in memory whole."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read_rows: Callable[[int, int], Tensor]  # takes the first row and the end

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read_rows(rows.start, rows.stop)

    def narrow(self, dim: int, first: int, length: int) -> "Lazy":
        def read_rows(start: int, stop: int) -> Tensor:
            if dim == 0:
                return self.read_rows(first + start, first + stop)
            return self.read_rows(start, stop).narrow(dim, first, length)

        return Lazy((*self.shape[:dim], length, *self.shape[dim + 1 :]), self.dtype, read_rows)


def fill(target: Tensor, *sources: Tensor | Lazy, by: Callable[..., Tensor] = lambda x: x) -> Tensor:
    """Sets `target` to an elementwise function of the sources, which may be on another device."""
    for rows in chunks(target.shape) if target.numel() else ():
        target[rows].copy_(by(*(source[rows] for source in sources)))
    return target


def anywhere(test: Callable[[Tensor], Tensor], values: Tensor | Lazy) -> bool:
    return any(test(values[rows]).any() for rows in chunks(values.shape))
