"""Makes the class that an optimizer turns into under `patch_torch`. Pickles name these classes."""

import functools
import inspect
import pkgutil
from typing import Any

import torch

from ..registry import class_named
from .equals import REPLACED
from .notices import path_of
from .replacement import Replacement


class _SkipsOriginal(torch.optim.Optimizer):
    """It stands between our class and the original, so that `super()` in ours passes the original by."""


for _name in ("__init__", "__getstate__", "__setstate__", "add_param_group", "state_dict", "zero_grad"):
    setattr(_SkipsOriginal, _name, getattr(torch.optim.Optimizer, _name))


class _EqualsOriginal(type):
    """So that `type(optimizer) in [torch.optim.AdamW, ...]` holds, as DeepSpeed's ZeRO demands."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_original", cls) is other

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original", cls))


def listed_base(cls: type) -> Any:
    """The nearest class in our table that this one is or inherits from, or None."""
    return next((each for each in cls.__mro__ if path_of(each) in REPLACED), None)


def _same_layout(cls: Any) -> list[type]:
    """A first base that lets an object of `cls` take our class, if its layout comes from a base like ABC."""
    while cls.__dictoffset__:
        cls = cls.__base__
    return [] if cls is object else [type("Layout", (cls,), {})]


@functools.cache
def replacement_for(original: type) -> type[Replacement]:
    """A class that inherits from ours and from the original."""
    listed = listed_base(original)
    equal = REPLACED[path_of(listed)]
    ours, path = class_named(equal.ours), path_of(original)
    members = {
        "__module__": __name__,
        # pickle splits a name at its dots.
        "__qualname__": path.removeprefix("torch.optim.").replace(".", "/"),
        "__doc__": ours.__doc__,
        "__signature__": inspect.signature(original),
        "_original": original,
        "_listed": listed,
        "_ours": ours,
        "_implied": equal.options,
    }
    meta: Any = _EqualsOriginal
    if type(original) is not type:
        meta = type("Meta", (_EqualsOriginal, type(original)), {})
    made: type[Replacement] = meta(
        original.__name__, (*_same_layout(original), equal.dialect, ours, _SkipsOriginal, original), members
    )
    return made


def __getattr__(name: str) -> type[Replacement]:
    if "/" not in name and f"torch.optim.{name}" not in REPLACED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return replacement_for(
        pkgutil.resolve_name(name.replace("/", ".") if "/" in name else f"torch.optim:{name}")
    )
