"""Catches code that would silently go wrong on a weight that has moved early, in backward.

Autograd's version counters protect the tensors that a graph has saved. They do not protect what
activation checkpointing recomputes, and nothing tells a clipping function that the gradients are gone.
So from its update until `step()`, a weight is of a subclass that sees who reads it.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from ... import _torch

_guarded: dict[int, tuple[str, type[Tensor]]] = {}  # each weight's label and own class
_RECOMPUTERS = ("torch.utils.checkpoint", "torch.autograd.function")
_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_")
_VALUE_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_BLIND_METHODS = ("size", "dim", "numel", "stride", "element_size", "__len__", "__set__")
_BLIND_PREFIXES = ("is_", "new_")


def guard(param: Tensor, label: str) -> None:
    """The caller keeps `param` alive until it calls `release`."""
    _, base = _guarded.setdefault(id(param), (label, type(param)))
    param.__class__ = _watching(base)


def release(param: Tensor) -> None:
    if entry := _guarded.get(id(param)):
        param.__class__ = entry[1]
        del _guarded[id(param)]


@functools.cache
def _watching(base: type[Tensor]) -> type[Tensor]:
    members = {
        "__slots__": (),
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # a deepcopy has not moved
        "__torch_function__": classmethod(_intercept),
    }
    return type(base.__name__, (base,), members)


@_torch.outside_compiled_graphs
def _intercept(
    cls: type,
    func: Callable[..., Any],
    types: object,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    moved = [(x, *_guarded[id(x)]) for x in _torch.leaves((args, kwargs)) if id(x) in _guarded]
    name = getattr(func, "__name__", "")
    attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else None
    if attribute == "grad":
        _check_gradient_reader()
    elif moved and _reads_values(name, attribute, args) and _recomputing():
        raise RuntimeError(
            f"backward is recomputing activations from {moved[0][1]}, which step_in_backward() has already "
            "updated, so the gradients would be wrong. If checkpointed blocks share this weight, pass "
            "use_reentrant=False. If one uses it detached, keep that use out of the checkpoint. Or run "
            "backward inside `with optimizer.accumulate():`, which leaves the update to step()"
        )
    if not moved:  # it came in a container that is no tree, such as a slice
        with _torch.without_subclass_overrides():
            return func(*args, **kwargs or {})
    # The call itself sees each weight's own class, whatever that class does with it.
    for param, _, base in moved:
        param.__class__ = base
    try:
        return func(*args, **kwargs or {})
    finally:
        for param, _, base in moved:
            if id(param) in _guarded:
                param.__class__ = _watching(base)


def _reads_values(name: str, attribute: str | None, args: Sequence[Any]) -> bool:
    if attribute is not None:
        return attribute in _VALUE_ATTRIBUTES
    if name in ("to", "type_as"):
        return bool(args) and id(args[0]) in _guarded
    return not (name in _BLIND_METHODS or name.startswith(_BLIND_PREFIXES) or name.endswith("_like"))


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _recomputing() -> bool:
    """Whether this runs as part of a backward computation, and not in a hook beside it."""
    if _torch.backward_pass() < 0:
        return False
    for frame in _callers():
        module = frame.f_globals.get("__name__")
        if module in _RECOMPUTERS:
            return True
        if module == "torch.autograd.graph":  # where the innermost backward pass began
            break
    return False


def _check_gradient_reader() -> None:
    for frame in _callers():
        name = frame.f_code.co_name
        # Trainer clips at infinity to take the norm, which changes no update.
        if name in _CLIPPERS and frame.f_locals.get("max_norm") != math.inf:
            raise RuntimeError(
                f"{name}() comes too late: step_in_backward() has used and freed the gradients. Turn "
                "clipping off (max_grad_norm=0 in Trainer, gradient_clip_val=None in Lightning), or do not "
                "step in backward"
            )
        if name == "_unscale_grads_":
            raise RuntimeError(
                "the loss scaler comes too late: step_in_backward() has used and freed the gradients. "
                "Pass it a fusestep.amp.GradScaler(dynamic=False), or train in bf16, which needs no scaler"
            )
