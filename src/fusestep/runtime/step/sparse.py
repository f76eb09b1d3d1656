"""Sparse gradients: their indices checked, their duplicates summed, in a form that a kernel can read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ... import _torch, backends
from ..launch.tensors import check_gradient_fits, check_storage
from ..params import Param

_LEAST_CAPACITY = 8


class Rows(NamedTuple):
    """The rows of `grad.view(-1, columns)` that a gradient names. Spare ones follow: -1, with zeros."""

    numbers: Tensor
    values: Tensor


class Entries(NamedTuple):
    """A sparse gradient as it came, with every index in range."""

    shape: torch.Size
    sparse_dim: int
    numbers: Tensor  # indices into the sparse dimensions, flattened
    values: Tensor  # a matrix of real numbers
    complex: bool

    @classmethod
    def of(cls, param: Param, grad: Tensor) -> "Entries":
        """It waits for the device."""
        check_gradient_fits(param.tensor, grad, param.label)
        grad = grad.detach()
        indices, values = _torch.stored_indices(grad), _torch.stored_values(grad)
        for part in (indices, values):
            check_storage(part, f"the gradient of {param.label}")
        sparse_dim, count = indices.shape
        shape = grad.shape
        if values.shape != (count, *shape[sparse_dim:]):
            raise ValueError(
                f"the gradient of {param.label} has {count} indices, and values of {tuple(values.shape)}"
            )
        flat = indices[0] if sparse_dim else indices.new_zeros(count)
        for dim, (index, size) in enumerate(zip(indices, shape, strict=False)):
            extremes = torch.stack(index.aminmax()).tolist() if count else []
            for extreme in extremes:
                if not 0 <= extreme < size:
                    raise IndexError(
                        f"the gradient of {param.label} has index {extreme} in dimension {dim}, "
                        f"which has size {size}"
                    )
            if dim:
                flat = flat * size + index
        values = values.resolve_conj().resolve_neg()
        real = torch.view_as_real(values) if values.is_complex() else values
        return cls(shape, sparse_dim, flat, real.reshape(count, math.prod(real.shape[1:])), grad.is_complex())

    def _sorted(self, backend: backends.Backend) -> tuple[Tensor, Tensor]:
        if backends.choose(backend, self.numbers.device)[0] != "llvm":
            return self.numbers.sort(stable=True)
        from ...backends.llvm.sort import sort  # llvmlite may be missing

        return sort(self.numbers, math.prod(self.shape[: self.sparse_dim]))

    def summed(self, backend: backends.Backend, capacity: int = 0) -> Rows:
        """It keeps to the `capacity` of the step before if that suits, so that the task stays the same."""
        ordered, order = self._sorted(backend)
        index, repeats = torch.unique_consecutive(ordered, return_counts=True)
        if not max(len(index), 1) <= capacity <= 2 * len(index) + _LEAST_CAPACITY:
            capacity = len(index) + len(index) // 8 + _LEAST_CAPACITY
        spare = capacity - len(index)
        if self.values.numel():
            starts = pad(repeats, (1, spare - 1)).cumsum(0)
            values = embedding_bag(order, self.values.contiguous(), starts, mode="sum")
        else:
            values = self.values.new_zeros(capacity, self.values.shape[1])
        return Rows(pad(index, (0, spare), value=-1), values)

    def dense(self, backend: backends.Backend) -> Tensor:
        """With -0.0 wherever the gradient has no entry, and nowhere else."""
        index, values = self.summed(backend)
        # Spare rows all go to one more row, which is then cut off.
        table = values.new_full((math.prod(self.shape[: self.sparse_dim]) + 1, values.shape[1]), -0.0)
        table[index] = values + 0.0
        whole = table[:-1]
        return torch.view_as_complex(whole.view(*self.shape, 2)) if self.complex else whole.view(self.shape)
