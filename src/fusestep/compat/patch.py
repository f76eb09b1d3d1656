"""`patch_torch`: code that builds another package's optimizers gets ours.

It wraps each class's `__init__`, not its name, so a name that was imported earlier works too. It imports no
package: it finds the classes that exist, and hears of later ones through `__init_subclass__`.
"""

from __future__ import annotations

import atexit
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from typing_extensions import Unpack

from ..extend import CommonOptions
from ..optimizers.sgd import SGD
from ..runtime import integration
from ..runtime.optimizer import Optimizer
from . import notices
from .construction import ADDED, construct
from .equals import PACKAGES, REPLACED
from .notices import NOTHING_REPLACED, path_of
from .patched import listed_base, replacement_for
from .replacement import for_original, notice_assignment

_WRAPPER = "accelerate.optimizer.AcceleratedOptimizer"  # kohya's trainers assign their own step to it
_INHERITED = object()


def packages_named(only: Iterable[str] | None) -> list[str]:
    if only is None:
        return PACKAGES
    names = [name.replace("-", "_") for name in ([only] if isinstance(only, str) else only)]
    if unknown := sorted(set(names) - set(PACKAGES)):
        raise ValueError(f"fusestep replaces no classes of {unknown}. Choose from {', '.join(PACKAGES)}")
    return names


def check_options(options: Mapping[str, Any]) -> None:
    if given := sorted(options.keys() - ADDED):
        raise TypeError(
            f"run and patch_torch() take only the options that fusestep adds to torch's, not {given}"
        )
    SGD([torch.empty(0, device="cpu")], **options)  # a bad value raises now


def _subclasses(cls: Any) -> Iterator[type]:
    """Ours are left out. One with several bases comes several times."""
    for each in cls.__subclasses__():
        if not issubclass(each, Optimizer):
            yield each
            yield from _subclasses(each)


class TorchPatch:
    """What `patch_torch` returns. `undo()`, or the end of a `with` block, restores the classes."""

    _active: TorchPatch | None = None

    def __init__(
        self,
        options: Mapping[str, Any],
        only: Iterable[str] | None = None,
        on_replace: Callable[[], None] | None = None,
    ) -> None:
        """With `on_replace`, it is up to the caller to warn if nothing is replaced."""
        if TorchPatch._active is not None:
            raise RuntimeError("torch is patched already. Call undo() on that patch first")
        check_options(options)
        self._options, self._packages = options, packages_named(only)
        self._on_replace, self._unused = on_replace, on_replace is None and bool(self._packages)
        self._originals: dict[tuple[type, str], Any] = {}
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        notices.told.clear()

        base: Any = torch.optim.Optimizer
        for cls in dict.fromkeys(_subclasses(base)):
            self._patch(cls)

        def init_subclass(cls: Any, /, **keywords: Any) -> None:
            super(base, cls).__init_subclass__(**keywords)
            self._patch(cls)

        self._assign(base, "__init_subclass__", classmethod(init_subclass))
        _watch_steps()
        TorchPatch._active = self
        atexit.register(self.undo)

    def _assign(self, owner: type, name: str, value: Any) -> None:
        self._originals.setdefault((owner, name), vars(owner).get(name, _INHERITED))
        setattr(owner, name, value)

    def _wrap(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(owner, original, *args, **kwargs)

        vars(wrapped)["fusestep_patch"] = True
        self._assign(owner, name, wrapped)

    def _patch(self, cls: type) -> None:
        if path_of(cls) in REPLACED:
            self._wrap(cls, "__init__", self._construct)
            self._wrap(cls, "load_state_dict", _load)
        elif path_of(cls) == _WRAPPER:
            self._wrap(cls, "__setattr__", _set_attribute)

    def _construct(self, listed: type, init: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        cls: Any = type(optimizer)
        if listed_base(cls) is not listed or issubclass(cls, Optimizer):  # such as Adam's, called by AdamW's
            init(optimizer, *args, **kwargs)
            return
        hybrid = replacement_for(cls)
        call, groups = construct(optimizer, init, hybrid._ours, args, kwargs)
        optimizer._call = call._replace(groups=[])  # an original replaces its groups when it loads
        if listed.__module__.partition(".")[0] not in self._packages:
            return
        if reason := hybrid._adopt(optimizer, call, groups, self._options):
            notices.left_alone(cls, reason)
            return
        self._unused = False
        if self._on_replace is not None:
            self._on_replace()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._stepped or isinstance(optimizer, Optimizer) or "_call" in vars(optimizer):
            return
        self._stepped.add(optimizer)
        if self._packages and not _is_wrapper(optimizer):
            notices.not_replaced(type(optimizer), _advice(type(optimizer)))

    def undo(self) -> None:
        """Optimizers that were built meanwhile stay ours. It warns if there were none."""
        if TorchPatch._active is not self:
            return
        for (owner, name), original in self._originals.items():
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        TorchPatch._active = None
        atexit.unregister(self.undo)
        if self._unused:
            warnings.warn(NOTHING_REPLACED, stacklevel=2)

    def __enter__(self) -> TorchPatch:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._unused &= error is None
        self.undo()


def _load(listed: type, load: Any, optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """An optimizer that has kept its class takes our checkpoints too. That is the way back."""
    if listed_base(type(optimizer)) is listed:
        state_dict = for_original(optimizer, replacement_for(listed), state_dict)
    return load(optimizer, state_dict, *args, **kwargs)


def _set_attribute(_: type, assign: Any, wrapper: Any, name: str, value: Any) -> None:
    notice_assignment(wrapper, name, value)
    assign(wrapper, name, value)


def _is_wrapper(optimizer: torch.optim.Optimizer) -> bool:
    """Such as Lookahead or ZeroRedundancyOptimizer. The optimizers inside it speak for themselves."""
    held = [each for x in vars(optimizer).values() for each in (x if isinstance(x, list | tuple) else [x])]
    return any(isinstance(each, torch.optim.Optimizer) for each in held)


def _advice(cls: type) -> str:
    if listed_base(cls) is not None:
        return "It was unpickled, or built before the patch."
    alike = [path for path, equal in REPLACED.items() if equal.ours.lower() in cls.__name__.lower()]
    nearest = max(alike, key=lambda path: len(REPLACED[path].ours), default="torch.optim.AdamW")
    return f"Pick a class that it replaces, such as {nearest}."


@functools.cache
def _watch_steps() -> None:
    """Never removed, because torch raises if a hook is removed while it runs."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and TorchPatch._active is not None:
            TorchPatch._active._before_step(optimizer)

    integration.before_other_optimizers(before_step)


def patch_torch(*, only: Iterable[str] | None = None, **options: Unpack[CommonOptions]) -> TorchPatch:
    """From now on, building an optimizer of torch, bitsandbytes or another known package gives fusestep's.

    The result is still an instance of the original class, and its first step says so in one line. A subclass
    that changes the original, and a call with an unsupported argument, keep the original's code, with a
    warning. `python -m fusestep run` does the same for a whole program.

    Args:
        only: The packages whose classes to replace, such as `["torch"]`. By default all are.
        **options: Options of [fusestep.Optimizer][] for each replaced optimizer. They win over the formats
            that an 8-bit class implies.

    Returns:
        A handle, which is also a context. Its `undo()` ends the patch.

    Examples:
        >>> with fusestep.patch_torch(state_format="int8"):
        ...     optimizer = torch.optim.AdamW(model.parameters())
        >>> isinstance(optimizer, fusestep.AdamW)
        True
    """
    return TorchPatch(options, only)
