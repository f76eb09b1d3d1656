"""Finds the memory of a tensor subclass that only wraps a plain tensor, as float8 training's weights do."""

from typing import Any

import torch
from torch import Tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it overrides `__torch_dispatch__`. Other subclasses, such as Parameter, own their storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inside(tensor: Any) -> Any:
    """The one plain tensor of its own shape and dtype that a wrapper holds; otherwise the tensor itself."""
    if not (isinstance(tensor, Tensor) and is_wrapper(tensor)):
        return tensor
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    held = [x for name in names if isinstance(x := getattr(tensor, name), Tensor)]
    alike = [x for x in held if (x.shape, x.dtype) == (tensor.shape, tensor.dtype) and not is_wrapper(x)]
    return alike[0] if len(alike) == 1 else tensor


def shows_what_it_holds(wrapper: Tensor) -> bool:
    """Whether the wrapper's values are those of the tensor inside, not scaled or decoded. It synchronizes."""
    inner = inside(wrapper)
    if inner.is_meta:
        return True
    with torch.no_grad():
        return bool(torch.isclose(torch.empty_like(inner).copy_(wrapper), inner, 0, 0, equal_nan=True).all())
