"""`patch_torch`: code that builds torch's optimizers gets ours.

It replaces each class's `__init__`, not its name. So a name that was imported earlier works too.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from typing_extensions import Unpack

from ..extend import CommonOptions
from ..optimizers.sgd import SGD
from ..runtime import integration
from .patched import REPLACEMENTS, Replacement

NOTHING_REPLACED = (
    "fusestep has replaced no optimizer: the program built none of torch.optim's that we can serve. Another "
    "library's, such as bitsandbytes' or DeepSpeed's, stays as it is"
)
_TORCHS_OWN = ("foreach", "fused", "capturable", "differentiable")
_ADDED = CommonOptions.__optional_keys__ - set(_TORCHS_OWN)
# A program that knows nothing of us means something else by these.
_OUR_KEYS = _ADDED - {"weight_format", "state_format", "lr_multiplier"}


def _listed(params: Any) -> Any:
    """The same weights or groups, with every iterator read, so that we can look at them first."""
    if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
        return params  # for torch's own error or rule
    params = list(params)
    for group in params:
        if isinstance(group, dict) and "params" in group:
            group["params"] = _listed(group["params"])
    return params


def _ours_alone(ours: type[Replacement], names: Iterable[str]) -> list[str]:
    known = {*CommonOptions.__optional_keys__, *inspect.signature(ours).parameters}
    return [name for name in names if name in known or name.startswith("fusestep_")]


def _is_torchs(function: Any) -> bool:
    """Through all of its wrappers."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    own = Path(file).is_relative_to(Path(torch.__file__).parent)
    return own and (not hasattr(function, "__wrapped__") or _is_torchs(function.__wrapped__))


def _obstacle(theirs: Any, params: Any, arguments: Mapping[str, Any]) -> str | None:
    """Why we cannot serve a call, if we cannot."""
    if not _is_torchs(theirs.step):
        return "the program has replaced its step()"
    items = params if isinstance(params, list | set) else []
    groups = [each for each in items if isinstance(each, dict)] or [{"params": items}]
    if any(each.get("differentiable") for each in (arguments, *groups)):
        return "differentiable=True needs torch's own operations"
    known = {*inspect.signature(REPLACEMENTS[theirs]).parameters, *_TORCHS_OWN}
    if unknown := arguments.keys() - known:
        return f"ours does not take {sorted(unknown)}"
    for group in groups:
        if taken := group.keys() & _OUR_KEYS:
            return f"a group has the keys {sorted(taken)}, which are options of ours"
        given = group.get("params")
        for each in given if isinstance(given, list | set) else [given]:
            param = each[1] if isinstance(each, tuple) else each
            if isinstance(param, Tensor) and (fault := integration.why_not_stepped(param)):
                return f"a weight {fault}"
    return None


class TorchPatch:
    """What `patch_torch` returns. `undo()`, or the end of a `with` block, gives torch its code back."""

    _active: TorchPatch | None = None

    def __init__(self, options: Mapping[str, Any], on_replace: Callable[[], None] | None = None) -> None:
        """With `on_replace`, it is up to the caller to warn if nothing is replaced."""
        if TorchPatch._active is not None:
            raise RuntimeError("torch is patched already. Call undo() on that patch first")
        if given := sorted(options.keys() - _ADDED):
            raise TypeError(
                f"patch_torch() takes only the options that fusestep adds to torch's, not {given}"
            )
        SGD([torch.empty(0, device="cpu")], **options)  # a bad value raises now
        self._on_replace, self._unused = on_replace, on_replace is None
        self._told: set[str] = set()
        self._originals: dict[tuple[type, str], Any] = {}
        for theirs in REPLACEMENTS:
            self._wrap(theirs, "__init__", functools.partial(self._construct, theirs))
        TorchPatch._active, Replacement.options = self, options
        atexit.register(self.undo)

    def _wrap(self, owner: type, name: str, wrapper: Callable[..., None]) -> None:
        original = self._originals[owner, name] = vars(owner)[name]

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    def _construct(self, theirs: type, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        cls, ours = type(optimizer), REPLACEMENTS[theirs]
        if cls is not theirs:
            if next(each for each in cls.__mro__ if each in REPLACEMENTS) is theirs:
                self._keep(cls, f"it is a subclass of torch.optim.{theirs.__name__}")
            original(optimizer, *args, **kwargs)
            return
        signature = inspect.signature(original)
        # From `**other.defaults`, where the other is ours.
        added = {
            name: kwargs.pop(name) for name in _ours_alone(ours, kwargs.keys() - signature.parameters.keys())
        }
        _, (_, params), *rest = signature.bind(optimizer, *args, **kwargs).arguments.items()
        params, arguments = _listed(params), dict(rest)
        if reason := _obstacle(theirs, params, arguments):
            self._keep(cls, reason)
            original(optimizer, params, **arguments)
            return
        optimizer.__class__ = ours
        optimizer.__init__(params, **arguments, **added)
        optimizer.after_first_step = [_report]
        self._unused = False
        if self._on_replace is not None:
            self._on_replace()

    def _keep(self, cls: type, reason: str) -> None:
        message = f"fusestep leaves {cls.__module__}.{cls.__name__} as it is: {reason}"
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, stacklevel=4)

    def undo(self) -> None:
        """Optimizers that were built meanwhile stay ours. It warns if there were none."""
        if TorchPatch._active is not self:
            return
        for (owner, name), original in self._originals.items():
            setattr(owner, name, original)
        TorchPatch._active, Replacement.options = None, {}
        atexit.unregister(self.undo)
        if self._unused:
            warnings.warn(NOTHING_REPLACED, stacklevel=2)

    def __enter__(self) -> TorchPatch:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._unused &= error is None
        self.undo()


def _report(optimizer: Replacement) -> None:
    """Only at the first step have hosts finished casting and sharding the weights."""
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_rank() if several else int(os.environ.get("RANK", 0))) > 0:
        return
    size, defaults = integration.state_bytes(optimizer), optimizer.defaults
    tqdm.write(  # a trainer's progress bar is under way
        f"fusestep has replaced torch.optim.{type(optimizer).__name__}, with state_format="
        f"{defaults['state_format']} and weight_format={defaults['weight_format']}. "
        f"Its state takes {size:,} bytes{' on this rank' if several else ''}.",
        file=sys.stderr,
    )


def patch_torch(**options: Unpack[CommonOptions]) -> TorchPatch:
    """From now on, building one of torch.optim's classes gives ours, with these options.

    The result is still an instance of torch's class, and its first step says so in one line. A subclass of
    torch's, and a call that we cannot serve, keep torch's code, with a warning. Returns a handle, which is
    also a context: its `undo()` ends this.
    """
    return TorchPatch(options)
