"""Casts the tensors in a batch, in copies of its containers, and carries later writes to the originals."""

import argparse
import collections
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableSequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch

_ITEMS = (dict, list, collections.deque)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, Mapping, MutableSequence)
_PLAIN = (type(None), bool, int, float, str, bytes, type, nn.Module, types.ModuleType)


def _same(a: Any, b: Any) -> bool:
    """`a is b`, which torch.compile cannot trace for tuples, nor for most values of two types."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_same(x, y) for x, y in zip(a, b, strict=True))
    return a is b


def _entries(value: Any) -> dict[Any, Any] | None:
    """What a container that can be written holds: its items, or its attributes."""
    if isinstance(value, _ITEMS):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    # Custom batch classes are known by the methods that training loops and DataLoader call on them.
    is_batch = hasattr(type(value), "to") or hasattr(type(value), "pin_memory")
    if isinstance(value, tuple) or not (
        is_batch or isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)
    ):
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    names = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    return {name: getattr(value, name) for name in names if hasattr(value, name)} or None


def _put(container: Any, key: Any, value: object) -> None:
    if isinstance(container, _ITEMS):
        container[key] = value
    else:
        object.__setattr__(container, key, value)  # a dataclass may be frozen


def _shallow_copy(container: Any) -> Any:
    if type(container) in (*_ITEMS, collections.defaultdict):  # torch.compile cannot trace `copy` for these
        return container.copy()
    twin = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # a dict whose items are its attributes
        twin.__dict__ = twin
    return twin


class Copy(NamedTuple):
    """A container, and the copy with cast tensors that `forward` got in its place."""

    original: Any
    twin: Any
    had: dict[Any, Any]  # the original's entries
    given: dict[Any, Any]  # the twin's, as the callee got them

    def _uncast(self, value: object) -> object:
        for key, given in self.given.items():
            if _same(given, value):
                return self.had[key]
        return value

    def write_back(self) -> None:
        """Repeats on the original what `forward` has added, replaced or removed in the copy."""
        now = _entries(self.twin) or {}
        changed = [key for key, x in now.items() if key not in self.given or not _same(x, self.given[key])]
        dropped = [key for key in self.given if key not in now]
        if isinstance(self.original, list | collections.deque):
            if changed or dropped:
                self.original.clear()
                self.original.extend([self._uncast(x) for x in now.values()])
            return
        for key in changed:
            _put(self.original, key, self._uncast(now[key]))
        for key in dropped:
            if isinstance(self.original, dict):
                del self.original[key]
            else:
                object.__delattr__(self.original, key)


def cast(value: Any, dtype: torch.dtype, copies: list[Copy], within: tuple[object, ...] = ()) -> Any:
    """`value` with its floating tensors in `dtype`. Whatever holds none to cast is returned itself."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    if isinstance(value, _PLAIN) or any(_same(value, outer) for outer in within):
        return value
    for each in copies:
        if _same(each.original, value):
            return each.twin

    def inner(child: object) -> Any:
        return cast(child, dtype, copies, (*within, value))

    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        children = tuple(inner(x) for x in value)
        if _same(children, tuple(value)):
            return value
        return children if type(value) is tuple else type(value)(*children)
    if isinstance(value, types.MappingProxyType):
        items = dict(value)
        return value if (new := inner(items)) is items else types.MappingProxyType(new)
    if (had := _entries(value)) is None:
        return _torch.map_children(inner, value)
    changed = {key: new for key, x in had.items() if not _same(new := inner(x), x)}
    if not changed:
        return value
    twin = _shallow_copy(value)
    # A class's own `__copy__` may have copied an inner container too, whose writes would then be lost.
    for key, x in (changed if isinstance(value, _ITEMS) else had | changed).items():
        _put(twin, key, x)
    copies.append(Copy(value, twin, had, _entries(twin) or {}))
    return twin
