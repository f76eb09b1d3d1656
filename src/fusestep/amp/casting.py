"""`decorate`, which is apex's level O2: a model in 16 bits, whose optimizer holds the dropped bits."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from ..formats.floats import HALVES
from ..runtime.recast import Recast, overflows, replace_values
from . import containers
from .kept import Kept, kept_in_fp32, spared_inputs
from .wrappers import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizers = TypeVar("_Optimizers", bound=torch.optim.Optimizer | Sequence[torch.optim.Optimizer])


def _floats(module: nn.Module, recurse: bool) -> Iterator[Tensor]:
    yield from (x for x in module.parameters(recurse) if x.is_floating_point())
    yield from (x for x in module.buffers(recurse) if x.is_floating_point())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Cast:
    """A hook that casts floating tensors to `dtype`, or after a later `model.to()` to the weights' new dtype.

    Pickled models refer to its subclasses by name, and may lack every field but `dtype`.
    """

    dtype: torch.dtype
    follows: tuple[nn.Module, ...] = ()  # the modules whose weights show the present dtype
    follows_own: bool = False  # look at the hooked module instead; to store it would make a cycle

    def _target(self, module: nn.Module) -> torch.dtype:
        first = None
        for each in (module,) if self.follows_own else self.follows:
            for x in _floats(each, recurse=self.follows_own):
                if x.dtype == self.dtype:
                    return self.dtype
                first = x.dtype if first is None else first
        return self.dtype if first is None else first


class _OpenCalls(threading.local):
    """The containers that were copied for the forward passes now running, innermost last."""

    def __init__(self) -> None:
        self.copies: list[tuple[nn.Module, list[containers.Copy]]] = []

    def innermost_is(self, module: nn.Module) -> bool:
        return len(self.copies) > 0 and self.copies[-1][0] is module


_calls = _OpenCalls()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _CastInputs(_Cast):
    written_back: bool = False  # whether a `_WriteBack` follows
    spared: frozenset[str | int] = frozenset()  # the names and places of the arguments that stay as they are

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        dtype = self._target(module)
        if self.follows and dtype != torch.float64:  # an fp32 module without weights stays wide
            dtype = self.dtype
        copies: list[containers.Copy] = []

        def cast(key: str | int, x: Any) -> Any:
            return x if key in self.spared else containers.cast(x, dtype, copies)

        args = tuple(cast(i, x) for i, x in enumerate(args))
        kwargs = {name: cast(name, x) for name, x in kwargs.items()}
        # Nothing is recorded without need, because torch.compile allows no side effect inside a checkpoint.
        # A recursive call always records, or its `_WriteBack` would take the outer call's entry.
        if self.written_back and (copies or _calls.innermost_is(module)):
            _calls.copies.append((module, copies))
        return args, kwargs


class _WriteBack(_Cast):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if _calls.innermost_is(module):
            for each in _calls.copies.pop()[1]:
                each.write_back()


class _CastOutput(_Cast):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return containers.cast(output, self._target(module), [])


def _walk(
    module: nn.Module, kept: set[nn.Module], prefix: str = "", inside: bool = False, wide: bool = False
) -> Iterator[tuple[str, nn.Module, bool, bool]]:
    """Yields each module's prefix, the module, whether it stays fp32, and whether casts go around it."""
    wide = wide or module in kept
    border = wide and not inside and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    yield prefix, module, wide, border
    for name, child in module.named_children():
        yield from _walk(child, kept, f"{prefix}{name}.", inside or border, wide)


def _targets(
    model: nn.Module, kept: set[nn.Module], exact: set[Tensor], dtype: torch.dtype
) -> dict[Tensor, tuple[str, torch.dtype]]:
    """The name and new dtype of each floating weight and buffer."""
    targets: dict[Tensor, tuple[str, torch.dtype]] = {}
    for prefix, module, wide, _ in _walk(model, kept):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "DistributedDataParallel has fixed its buckets' dtypes. Call decorate() before it"
            )
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            name, target = prefix + name, torch.float32 if wide or x in exact else dtype
            if hasattr(x, "device_mesh"):
                raise ValueError(
                    f"{name!r} is a DTensor, which decorate() cannot cast in place. Use FSDP2's "
                    "MixedPrecisionPolicy, or cast the model before sharding it"
                )
            if nn.parameter.is_lazy(x) or x.is_meta:
                raise ValueError(f"{name!r} has no values yet. Initialise the model before decorate()")
            if x.is_floating_point() and targets.setdefault(x, (name, target))[1] != target:
                raise ValueError(
                    f"{name!r} is tied to {targets[x][0]!r}, and only one of them is to stay fp32. "
                    "Put both modules in keep_fp32, or neither"
                )
    return targets


def _set_hooks(
    model: nn.Module,
    kept: set[nn.Module],
    exact: set[Tensor],
    spared: frozenset[str | int],
    dtype: torch.dtype,
) -> None:
    for module in model.modules():  # removes the hooks of an earlier decorate()
        for key, hook in _torch.forward_hooks(module).items():
            if isinstance(hook, _Cast):
                _torch.remove_forward_hook(module, key)
    walked = list(_walk(model, kept))
    narrow = {
        prefix: m for prefix, m, wide, _ in walked if not wide and set(_floats(m, recurse=False)) - exact
    }
    for module, prefix in {module: prefix for prefix, module, _, border in walked if border}.items():
        near, has_own = _neighbours(prefix, narrow), bool(list(_floats(module, recurse=True)))
        _cast_inputs(module, _CastInputs(torch.float32, () if has_own else near, has_own, written_back=True))
        module.register_forward_hook(_CastOutput(dtype, near))
    if model not in kept:
        _cast_inputs(model, _CastInputs(dtype, follows_own=bool(narrow), written_back=True, spared=spared))


def _cast_inputs(module: nn.Module, hook: _CastInputs) -> None:
    module.register_forward_pre_hook(hook, with_kwargs=True)
    module.register_forward_hook(_WriteBack(hook.dtype), prepend=True, always_call=True)


def _neighbours(prefix: str, narrow: dict[str, nn.Module]) -> tuple[nn.Module, ...]:
    """The 16-bit modules of the smallest block around a module, which its hooks take their dtype from.

    They are from one block, so that a `deepcopy` of that block takes nothing else of the model along.
    """
    scope = prefix
    while scope:
        scope = scope[: scope.rfind(".", 0, -1) + 1]
        if near := [module for name, module in narrow.items() if name.startswith(scope) and name != scope]:
            return tuple(near)
        if scope in narrow:  # only as a last resort: this reference makes a cycle
            return (narrow[scope],)
    return ()


def decorate(
    model: _Model,
    optimizer: _Optimizers,
    dtype: torch.dtype = torch.bfloat16,
    keep_fp32: Kept | Iterable[Kept] = (),
    keep_inputs: str | Iterable[str] = (),
) -> tuple[_Model, _Optimizers]:
    """Casts a model to bf16 or fp16 in place, and keeps the dropped bits in the optimizer's master weights.

    This is level O2 of apex and of Paddle. The `Parameter` objects stay, and the optimizer's whole state is
    created. Floating inputs are cast on entering the model. A refusal changes nothing. The weights are cast
    one at a time: if memory runs out on the way, free some and call it again.

    Args:
        model: A module that is not yet wrapped in DDP or sharded.
        optimizer: A fusestep optimizer, or a list of them if several share the model.
        dtype: `torch.bfloat16` or `torch.float16`.
        keep_fp32: Modules, names from `named_modules()` or types that stay fp32, as normalization layers
            always do. Their inputs are cast up and their outputs down. The name of a buffer or a weight keeps
            just that tensor.
        keep_inputs: Names of arguments of the model's `forward` that are not cast, such as a timestep's.

    Returns:
        The model and the optimizer.

    Examples:
        >>> optimizer = fusestep.AdamW(model.parameters())
        >>> model, optimizer = fusestep.amp.decorate(model, optimizer, torch.bfloat16)
        >>> model(x).dtype
        torch.bfloat16
    """
    if dtype not in HALVES:
        raise ValueError(f"Invalid dtype: {dtype}. Choose from torch.bfloat16, torch.float16")
    if not isinstance(model, nn.Module):
        raise TypeError(f"decorate() takes a torch.nn.Module, not a {type(model).__name__}")
    owners = []
    for each in optimizer if isinstance(optimizer, Sequence) else [optimizer]:
        if (ours := unwrapped(each)) is None:
            raise TypeError(
                f"decorate() needs a fusestep optimizer to keep the dropped bits, not a "
                f"{type(each).__module__}.{type(each).__name__}"
            )
        owners.append(ours)
    kept, exact = kept_in_fp32(model, keep_fp32, dtype)
    spared = spared_inputs(model, keep_inputs)
    targets = _targets(model, kept, exact, dtype)

    with torch.inference_mode(False), torch.no_grad():
        recasts = [Recast(ours, {x: target for x, (_, target) in targets.items()}) for ours in owners]
        for first, second in itertools.combinations(recasts, 2):
            for x in first.dtypes.keys() & second.dtypes.keys():
                raise ValueError(
                    f"{targets[x][0]!r} belongs to two optimizers, and has only one master weight"
                )
        for x, (name, target) in targets.items():
            if x.dtype != target and isinstance(x, nn.Parameter) and overflows(x, target):
                raise ValueError(f"{name!r} has values too large for {target}. Put its module in keep_fp32")

        for recast in recasts:
            recast.run()
        for x, (_, target) in targets.items():
            if x.dtype != target:
                replace_values(x, x.detach().to(target))
    _set_hooks(model, kept, exact, spared, dtype)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one buffer, and the cast has parted them
    return model, optimizer
