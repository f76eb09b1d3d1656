"""Shows who touches a weight while its `.grad` is None only because it steps in backward.

For that time the weight is of a subclass of its own class, which reports every use of `.grad`. Once the
weight has moved, the subclass also sees who reads its values: autograd's version counters protect the tensors
that a graph has saved, but not what activation checkpointing recomputes.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ... import _torch
from . import graphs, readers


class Listener(Protocol):
    """Is told, beforehand, of the frames outside the runtime that use a weight's `.grad`."""

    def reads(self, label: str, moved: bool, frame: FrameType) -> None: ...
    def assigns(self, label: str, moved: bool, value: object, frame: FrameType) -> None: ...


class _Entry(NamedTuple):
    label: str
    base: type[Tensor]
    moved: bool
    listener: Listener


_guarded: dict[int, _Entry] = {}
_RECOMPUTERS = ("torch.utils.checkpoint", "torch.autograd.function")
_VALUE_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_BLIND_METHODS = ("size", "dim", "numel", "stride", "element_size", "__len__", "__set__", "__delete__")
_BLIND_PREFIXES = ("is_", "new_")


def guard(param: Tensor, label: str, moved: bool, listener: Listener) -> None:
    """The caller keeps `param` alive until it calls `release`."""
    base = _guarded[id(param)].base if id(param) in _guarded else type(param)
    _guarded[id(param)] = _Entry(label, base, moved, listener)
    _set_class(param, _watching(base, moved))


def release(param: Tensor) -> None:
    if entry := _guarded.get(id(param)):
        _set_class(param, entry.base)
        del _guarded[id(param)]


def _set_class(tensor: Tensor, cls: type) -> None:
    object.__setattr__(tensor, "__class__", cls)


@functools.cache
def _watching(base: type[Tensor], moved: bool) -> type[Tensor]:
    members = {
        "__slots__": (),
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # a deepcopy has not moved
        "grad": _watched_gradient(base),
        **{name: _as_own_class(base, name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")},
        **_rewrapping(base),
    }
    unseen = nn.Parameter.__torch_function__
    if moved:
        members["__torch_function__"] = classmethod(_intercept)
    elif base is Tensor or base.__torch_function__ is unseen:
        members["__torch_function__"] = unseen  # forward passes follow, and must not pay for each operation
    else:
        members["__torch_function__"] = classmethod(_pass_on)
    return type(base.__name__, (base,), members)


def _pass_on(cls: type, func: Callable[..., Any], types: Sequence[type], *args: Any, **kwargs: Any) -> Any:
    """To the weight's own class, so that no result is of the subclass."""
    base: Any = cls.__base__
    return base.__torch_function__(func, tuple(base if x is cls else x for x in types), *args, **kwargs)


def _as_own_class(base: type[Tensor], name: str) -> Callable[..., Any]:
    def method(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        watching = type(param)
        _set_class(param, base)
        try:
            return getattr(param, name)(*args, **kwargs)
        finally:
            _set_class(param, watching)

    return method


def _watched_gradient(base: Any) -> property:
    def read(param: Tensor) -> Any:
        frame, entry = sys._getframe(1), _guarded.get(id(param))
        if entry and not readers.is_ours(frame):
            entry.listener.reads(entry.label, entry.moved, frame)
        return base.grad.__get__(param)

    def assign(param: Tensor, value: Tensor | None = None) -> None:
        # The first frame is that of `__setattr__` below, unless this is a `del`.
        frame = next(each for each in readers.callers(sys._getframe()) if each.f_globals is not globals())
        if (entry := _guarded.get(id(param))) and not readers.is_ours(frame):
            entry.listener.assigns(entry.label, entry.moved, value, frame)
        base.grad.__set__(param, value)

    return property(read, assign, assign)


def _rewrapping(base: type[Tensor]) -> dict[str, Any]:
    """`nn.Parameter(x)` wants `x.detach()` to be of x's class, and then sets a flag on it.

    So that one caller gets a tensor of the subclass, which takes its proper class with the flag.
    """

    def detach(param: Tensor) -> Tensor:
        result, caller = base.detach(param), sys._getframe(1)
        if caller.f_code is nn.Parameter.__new__.__code__:
            vars(result)["proper_class"] = caller.f_locals["cls"] if type(result) is Tensor else type(result)
            _set_class(result, type(param))
        return result

    def set_attribute(tensor: Tensor, name: str, value: object) -> None:
        if proper := vars(tensor).pop("proper_class", None):
            _set_class(tensor, proper)
            if issubclass(proper, nn.Parameter):
                return
        base.__setattr__(tensor, name, value)

    return {"detach": detach, "__setattr__": set_attribute}


@_torch.outside_compiled_graphs
def _intercept(
    cls: type,
    func: Callable[..., Any],
    types: object,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    found = ((x, _guarded.get(id(x))) for x in _torch.leaves((args, kwargs)))
    moved = [(x, entry) for x, entry in found if entry and entry.moved]
    if not moved:  # it came in a container that is no tree, such as a slice
        with _torch.without_subclass_overrides():
            return func(*args, **kwargs or {})
    label, reads = moved[0][1].label, _reads_values(func, args)
    if reads and _recomputing():
        raise RuntimeError(
            f"backward is recomputing activations from {label}, which step_in_backward() has already "
            "updated, so the gradients would be wrong. If checkpointed blocks share this weight, pass "
            "use_reentrant=False. If one uses it detached, keep that use out of the checkpoint. Or run "
            "backward inside `with optimizer.accumulate():`, which leaves the update to step()"
        )
    # The call itself sees each weight's own class, whatever that class does with it.
    for param, entry in moved:
        _set_class(param, entry.base)
    try:
        result = func(*args, **kwargs or {})
        if reads:
            graphs.mark_as_made_from(label, result)
        return result
    finally:
        for param, entry in moved:
            if id(param) in _guarded:
                _set_class(param, _watching(entry.base, True))


def _reads_values(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(getattr(func, "__self__", None), "__name__", "") in _VALUE_ATTRIBUTES
    if name in ("to", "type_as"):
        return bool(args) and id(args[0]) in _guarded
    return not (name in _BLIND_METHODS or name.startswith(_BLIND_PREFIXES) or name.endswith("_like"))


def _recomputing() -> bool:
    """Whether this runs as part of a backward computation, and not in a hook beside it."""
    if _torch.backward_pass() < 0:
        return False
    for module in map(readers.module_of, readers.callers(sys._getframe())):
        if module in _RECOMPUTERS:
            return True
        if module == "torch.autograd.graph":  # where the innermost backward pass began
            break
    return False
