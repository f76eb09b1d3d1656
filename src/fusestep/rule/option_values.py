"""Reads options in whatever form users hold them: NumPy's values, a configuration's lists, or tensors."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

PYTHON_TYPES = frozenset((type(None), bool, int, float, str))


def plain(option: Any) -> Any:
    """The same value in Python's own types. Tensors, and objects that are no option, stay as they are."""
    if type(option) in PYTHON_TYPES or isinstance(option, Tensor):
        return option
    if type(option) in (tuple, list):
        return type(option)(map(plain, option))
    if type(option).__module__ == "numpy" and hasattr(option, "tolist"):
        value = option.tolist()
        return tuple(value) if isinstance(value, list) else value
    if isinstance(option, Sequence) and not isinstance(option, str | bytes | tuple):
        return tuple(map(plain, option))
    return option


def stand_in(option: Any) -> Any:
    """A plain value that selects the same code, and holds no tensor."""
    if type(option) in PYTHON_TYPES:
        return option
    option = plain(option)
    if isinstance(option, tuple | list) or (isinstance(option, Tensor) and option.ndim == 1 < len(option)):
        return tuple(map(stand_in, option))
    if not isinstance(option, Tensor):
        return option
    # Reading a tensor waits for its device. So a float there counts as nonzero, and only flags are read.
    if option.numel() != 1 or (option.is_floating_point() and not option.is_cpu):
        return 1.0
    return bool(option) if option.dtype == torch.bool else float(bool(option))


def shape_of(option: Any, tested: bool) -> Hashable:
    """The part of an option that selects code: a flag's value, or whether a tested number is zero."""
    if (kind := type(option)) in PYTHON_TYPES:  # the usual case, at every step
        return option if kind not in (float, int) else (float, bool(option)) if tested else float
    option = option if type(option) is tuple else stand_in(option)
    if option is None or isinstance(option, bool | str):
        return option
    if isinstance(option, tuple):
        return tuple([shape_of(each, tested) for each in option])
    if isinstance(option, numbers.Real):
        return (float, bool(option)) if tested else float
    return (type(option).__name__,)
