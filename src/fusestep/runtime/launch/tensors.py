"""What a tensor must be for a kernel to take it as a raw pointer."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.floats import REALS
from ..ranks.shards import PLAIN_TYPES, is_dtensor, local
from ..ranks.wrappers import inside, is_wrapper

_ADDRESSABLE = ("cpu", "cuda")


def kind_fault(tensor: Tensor) -> str | None:
    """Why kernels cannot take the tensor, or None. A meta tensor passes, so that it can be planned for."""
    plain = type(tensor) in PLAIN_TYPES
    piece = tensor if plain else inside(local(tensor))
    if not plain and (is_wrapper(piece) or torch.nn.parameter.is_lazy(piece)):
        return f"is a {type(piece).__name__}; fusestep updates plain tensors, wrappers of one, and DTensors"
    if piece.layout != torch.strided or piece.is_nested:
        return f"is {'nested' if piece.is_nested else piece.layout}; fusestep needs a dense tensor"
    if piece.dtype not in REALS:
        return f"has dtype {piece.dtype}; fusestep takes {', '.join(map(str, REALS))}"
    if piece.is_conj() or piece.is_neg():
        return "is a lazily conjugated or negated view. Use resolve_conj() and resolve_neg()"
    return None


def check_kind(tensor: Tensor, label: str) -> None:
    if fault := kind_fault(tensor):
        raise TypeError(f"{label} {fault}")


def check_gradient(tensor: Tensor, grad: Tensor, label: str) -> None:
    check_kind(grad, f"the gradient of {label}")
    check_gradient_fits(tensor, grad, label)


def check_gradient_fits(tensor: Tensor, grad: Tensor, label: str) -> None:
    if is_dtensor(tensor) != is_dtensor(grad):
        raise TypeError(f"one of {label} and its gradient is a DTensor, and the other is not")
    wanted, found = ((tuple(x.shape), local(x).device, x.is_complex()) for x in (tensor, grad))
    if wanted != found:
        its, other = ((x[0], str(x[1]), "complex" if x[2] else "real") for x in (wanted, found))
        raise ValueError(f"{label} is {its}, but its gradient is {other}")


class TensorSpec(NamedTuple):
    """All that a kernel depends on in a dense tensor, apart from its address."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride())

    def describes(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return False
        return not (tensor.is_neg() or tensor.is_conj()) and self == TensorSpec.of(tensor)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last; 0 where kernels take no addresses."""
        addressable = self.device.type in _ADDRESSABLE
        return reach(self.shape, self.strides)[0] * self.dtype.itemsize if addressable else 0


@functools.lru_cache(maxsize=4096)
def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, bool]:
    """How many elements of storage a tensor spans, and whether its strides rule out self-overlap."""
    if not all(shape):
        return 0, True
    count, disjoint = 1, True
    for stride, size in sorted(zip(strides, shape, strict=True)):
        disjoint &= size == 1 or stride >= count
        count += (size - 1) * stride
    return count, disjoint


def fits_its_storage(tensor: Tensor, span: int) -> bool:
    if not span:
        return True
    end = int(tensor.storage_offset()) * tensor.itemsize + span
    return end <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def check_storage(tensor: Tensor, label: str) -> None:
    if not fits_its_storage(tensor, TensorSpec.of(tensor).span):
        raise ValueError(f"the storage of {label} has been freed or is too small for it")


def is_passive(tensor: Tensor) -> bool:
    """Whether it is a frozen weight that kernels cannot take, such as a quantized one. Steps ignore those."""
    return not tensor.requires_grad and tensor.grad is None and kind_fault(tensor) is not None
