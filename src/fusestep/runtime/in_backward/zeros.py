"""After `zero_grad(set_to_none=False)`, a weight that backward does not reach steps on a gradient of zeros.

To make them all at once would take the memory that stepping in backward saves. So each is owed, until
somebody asks for it or the step ends.
"""

from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from ..params import Param
from . import guard, readers


class OwedZeros:
    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def owe(self, param: Param) -> None:
        self._tensors[id(param.tensor)] = param.tensor
        guard.guard(param.tensor, param.label, False, _Debt(self, param.tensor))

    def forget(self, tensor: Tensor) -> None:
        if id(tensor) in self._tensors:
            guard.release(tensor)
            del self._tensors[id(tensor)]

    def forget_all(self) -> None:
        for tensor in list(self._tensors.values()):
            self.forget(tensor)

    def supply(self, tensor: Tensor) -> None:
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor, dtype=getattr(tensor, "grad_dtype", None))
        self.forget(tensor)

    def supply_all(self) -> None:
        for tensor in list(self._tensors.values()):
            self.supply(tensor)


class _Debt(NamedTuple):
    zeros: OwedZeros
    tensor: Tensor

    def reads(self, label: str, moved: bool, frame: FrameType) -> None:
        if frame.f_code.co_name == "zero_grad":
            if frame.f_locals.get("set_to_none", True):
                self.zeros.supply(self.tensor)  # for a moment
        elif not readers.is_machinery(frame):
            self.zeros.supply(self.tensor)

    def assigns(self, label: str, moved: bool, value: object, frame: FrameType) -> None:
        self.zeros.forget(self.tensor)
