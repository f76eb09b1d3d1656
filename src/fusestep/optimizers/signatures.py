"""Types for constructors.

A constructor names the common options that the class it replaces takes by position. Its `**options` are the
others, and `Unpack` needs a type for each such remainder: `OptionsAfterCaution` is all but `caution`.
"""

from typing import TypedDict

from torch import Tensor

from ..extend import OwnOptions

Betas = tuple[float | Tensor, float | Tensor]


class _Clipping(TypedDict, total=False):
    max_grad_norm: float | None


class _Modes(TypedDict, total=False):
    capturable: bool
    differentiable: bool


class _Caution(TypedDict, total=False):
    caution: bool


class _Foreach(TypedDict, total=False):
    foreach: bool | None


class OptionsAfterAllModes(OwnOptions, _Caution, _Clipping, total=False): ...


class OptionsAfterForeach(OwnOptions, _Caution, _Clipping, _Modes, total=False): ...


class OptionsAfterCapturable(OwnOptions, _Caution, _Clipping, _Foreach, total=False):
    differentiable: bool


class OptionsAfterClipping(OwnOptions, _Caution, _Foreach, _Modes, total=False): ...


class OptionsAfterCaution(OwnOptions, _Clipping, _Foreach, _Modes, total=False): ...


class OptionsAfterCautionAndForeach(OwnOptions, _Clipping, _Modes, total=False): ...


class OptionsAfterCautionClippingAndForeach(OwnOptions, _Modes, total=False): ...
