"""PSGD's Kronecker factors: how they are fitted and applied.

Each side of a weight has a factor Q, which is upper triangular, or diagonal and then stored as a vector.
As in any `call`, tensors have one more dimension in front. A triangular or symmetric product is formed in
strips, which leave out most of its zeros or repeats.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..rule import standard_normal

_Product = Callable[[Tensor, Tensor], Tensor]
_TINY = torch.finfo(torch.bfloat16).tiny
_STRIP = 128  # rows; from 96 to 192 the time hardly changes (measured on an AMD EPYC)


def _strips(square: Tensor) -> list[tuple[int, int]]:
    """A GPU is better served by one large product."""
    size = square.shape[1]
    count = max(1, size // _STRIP) if square.is_cpu else 1
    length = -(-size // count)
    return [(start, min(size, start + length)) for start in range(0, size, length)]


def _cut(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """With one dimension for each side."""
    return x.reshape(len(x), *(math.prod(q.shape[1:2]) for q in factors))


def _rows(x: Tensor, side: int) -> Tensor:
    """One row for each index of that side. Of a matrix, this is a view."""
    return x.movedim(side, 1).reshape(len(x), x.shape[side], -1)


def _from_rows(rows: Tensor, like: Tensor, side: int) -> Tensor:
    return rows.reshape(like.movedim(side, 1).shape).movedim(1, side)


def _along(diagonal: Tensor, x: Tensor, side: int) -> Tensor:
    return diagonal.reshape(len(x), *(-1 if dim == side else 1 for dim in range(1, x.ndim)))


def _upper_times(q: Tensor, rows: Tensor) -> Tensor:
    """Q·rows, in the layout of `rows`, so that no transposed copy is needed later."""
    out = torch.empty_like(rows)
    for start, stop in _strips(q):
        torch.bmm(q[:, start:stop, start:], rows[:, start:], out=out[:, start:stop])
    return out


def _gram(rows: Tensor, lower: bool = False) -> Tensor:
    """rows·rowsᵀ. With `lower`, the rows are those of a lower triangular matrix."""
    out = rows.new_empty(len(rows), rows.shape[1], rows.shape[1])
    for start, stop in _strips(out):
        used = rows[:, start:, :stop] if lower else rows[:, start:]
        out[:, start:stop, start:] = strip = used[:, : stop - start] @ used.mT
        out[:, stop:, start:stop] = strip[:, :, stop - start :].mT
    return out


def _squared_times(q: Tensor, rows: Tensor) -> Tensor:
    """QᵀQ·rows, in the order that takes fewer operations."""
    if rows.shape[2] >= rows.shape[1]:
        return torch.bmm(_gram(q.mT, lower=True), rows, out=torch.empty_like(rows))
    half, out = _upper_times(q, rows), torch.empty_like(rows)
    for start, stop in _strips(q):
        torch.bmm(q[:, :stop, start:stop].mT, half[:, :stop], out=out[:, start:stop])
    return out


def _solved(q: Tensor, rows: Tensor) -> Tensor:
    """Q⁻ᵀ·rows. The solver works on columns, so each layout has a form that needs no transposed copy."""
    if rows.is_contiguous():
        return torch.linalg.solve_triangular(q, rows.mT, upper=True, left=False).mT  # type: ignore[no-any-return]
    return torch.linalg.solve_triangular(q.mT, rows, upper=False)  # type: ignore[no-any-return]


def _on_each_side(x: Tensor, factors: Sequence[Tensor], product: _Product, power: int) -> Tensor:
    """Applies `product` for each triangular factor, and that power of each diagonal one."""
    y = x
    for side, q in enumerate(factors, 1):
        if q.ndim == 3:
            y = _from_rows(product(q, _rows(y, side)), y, side)
    for side, q in enumerate(factors, 1):
        if q.ndim < 3:
            scale = _along(q**power, y, side)
            y = y * scale if y is x else y.mul_(scale)
    return y


def preconditioned(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """x, with QᵀQ applied to each side."""
    return _on_each_side(_cut(x, factors), factors, _squared_times, 2).reshape(x.shape)


def _spectral_norm(symmetric: Tensor) -> Tensor:
    """A lower bound for a positive semidefinite matrix: a power iteration from its longest row."""
    largest = symmetric.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    scaled = symmetric / (largest + _TINY)
    longest = torch.linalg.vector_norm(scaled, dim=2, keepdim=True).argmax(1, keepdim=True)
    row = scaled.gather(1, longest.expand(-1, 1, scaled.shape[2]))
    direction = torch.nn.functional.normalize(row @ scaled, dim=2)
    norm: Tensor = torch.linalg.vector_norm(direction @ scaled, dim=2, keepdim=True)
    return largest * norm


def _stepped(q: Tensor, a: Tensor, b: Tensor, side: int, rate: float | Tensor) -> Tensor:
    """Q − rate·triu(AAᵀ − BBᵀ)·Q / ‖AAᵀ + BBᵀ‖, for the rows A and B of that side."""
    if q.ndim < 3:
        first, second = (_rows(x.square(), side).sum(2) for x in (a, b))
        share = rate * (first - second) / ((first + second).amax(1, keepdim=True) + _TINY)
        return q - share.reshape(q.shape) * q
    first, second = _gram(_rows(a, side)), _gram(_rows(b, side))
    scale = rate / (_spectral_norm(first + second) + _TINY)
    share, new = first.sub_(second).mul_(scale).triu_(), q.clone()
    for start, stop in _strips(q):
        new[:, start:stop, start:] -= share[:, start:stop, start:] @ q[:, start:, start:]
    return new


def _balance(factors: Sequence[Tensor]) -> None:
    """Only the product of the factors counts, so one could grow until it overflows while another shrinks.

    Powers of two move scale between them without changing a bit of any update.
    """
    diagonals = (q.diagonal(dim1=1, dim2=2) if q.ndim == 3 else q for q in factors)
    logs = torch.stack([x.abs().amax(1) for x in diagonals]).log2()
    shifts = (logs.mean(0) - logs).trunc()
    shifts[0] -= shifts.sum(0)
    for q, scale in zip(factors, shifts.exp2(), strict=True):
        q.mul_(scale.reshape(-1, *[1] * (q.ndim - 1)))


def fitted(factors: Sequence[Tensor], x: Tensor, seeds: Sequence[int], rate: float | Tensor) -> list[Tensor]:
    """The factors after one step towards whitening x, which a Gaussian probe stands for."""
    x = _cut(x, factors)
    a = _on_each_side(x, factors, _upper_times, 1)
    b = _on_each_side(standard_normal(x, seeds), factors, _solved, -1)
    new = [_stepped(q, a, b, side, rate) for side, q in enumerate(factors, 1)]
    if len(new) > 1:
        _balance(new)
    return new
