"""After `zero_grad(set_to_none=False)`, a weight that backward does not reach steps on a gradient of zeros.

To make them all at once would take the memory that stepping in backward saves. So each is owed, until
somebody asks for it or the step ends.
"""

from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from ..members import Member
from . import guard, readers


class OwedZeros:
    def __init__(self) -> None:
        self._params: dict[int, Tensor] = {}

    def owe(self, member: Member) -> None:
        self._params[id(member.param)] = member.param
        guard.guard(member.param, member.label, False, _Debt(self, member.param))

    def forget(self, param: Tensor) -> None:
        if id(param) in self._params:
            guard.release(param)
            del self._params[id(param)]

    def forget_all(self) -> None:
        for param in list(self._params.values()):
            self.forget(param)

    def supply(self, param: Tensor) -> None:
        if param.grad is None:
            param.grad = torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
        self.forget(param)

    def supply_all(self) -> None:
        for param in list(self._params.values()):
            self.supply(param)


class _Debt(NamedTuple):
    zeros: OwedZeros
    param: Tensor

    def reads(self, label: str, moved: bool, frame: FrameType) -> None:
        if frame.f_code.co_name == "zero_grad":
            if frame.f_locals.get("set_to_none", True):
                self.zeros.supply(self.param)  # for a moment
        elif not readers.is_machinery(frame):
            self.zeros.supply(self.param)

    def assigns(self, label: str, moved: bool, value: object, frame: FrameType) -> None:
        self.zeros.forget(self.param)
