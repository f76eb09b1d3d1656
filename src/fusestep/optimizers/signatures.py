"""Types for constructors. A peer may take some common options by position; these are the rest."""

from typing import TypedDict

from torch import Tensor

from ..extend import OwnOptions

Betas = tuple[float | Tensor, float | Tensor]


class _Clipping(TypedDict, total=False):
    max_grad_norm: float | None


class _Modes(TypedDict, total=False):
    capturable: bool
    differentiable: bool


class OptionsAfterAllModes(OwnOptions, _Clipping, total=False): ...


class OptionsAfterForeach(OwnOptions, _Clipping, _Modes, total=False): ...


class OptionsAfterClippingAndForeach(OwnOptions, _Modes, total=False): ...


class OptionsAfterClipping(OptionsAfterClippingAndForeach, total=False):
    foreach: bool | None
