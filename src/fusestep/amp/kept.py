"""What `decorate` leaves in fp32: what the user names, and what a model's own 16-bit mode would leave."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn

from .. import _torch

Kept: TypeAlias = str | nn.Module | type[nn.Module]

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm)
_NORM_NAME = re.compile(r"Norm(\dd)?$")  # other libraries' own classes, such as LlamaRMSNorm
_FREQUENCIES = re.compile(r"inv_freq|freqs")
_TIMESTEPS = ("timestep", "timesteps")


def _is_norm(module: nn.Module) -> bool:
    leaf = next(module.children(), None) is None
    named_so = leaf and _NORM_NAME.search(type(module).__name__) is not None
    return named_so or isinstance(module, _NORMS) or _torch.is_batch_or_instance_norm(module)


def _is_a(module: nn.Module, package: str, name: str) -> bool:
    """`isinstance` for a class of a package that may not be installed or imported."""
    return any((x.__module__.partition(".")[0], x.__name__) == (package, name) for x in type(module).__mro__)


def _kept_by_the_model(model: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    """The tensors that transformers and diffusers keep in fp32. Their models cast the results themselves."""
    for each in model.modules():
        of_diffusers = _is_a(each, "diffusers", "ModelMixin")
        if not (of_diffusers or _is_a(each, "transformers", "PreTrainedModel")):
            continue
        yield from (x for name, x in each.named_buffers() if _FREQUENCIES.search(name.rpartition(".")[2]))
        parts = set(getattr(each, "_keep_in_fp32_modules_strict", None) or ())
        if of_diffusers or dtype == torch.float16:
            parts.update(getattr(each, "_keep_in_fp32_modules", None) or ())
        for name, x in (*each.named_parameters(), *each.named_buffers()):
            if any(f".{part}." in f".{name}." for part in parts):
                yield x


def kept_in_fp32(
    model: nn.Module, keep_fp32: Kept | Iterable[Kept], dtype: torch.dtype
) -> tuple[set[nn.Module], set[Tensor]]:
    """The modules that stay fp32, with casts around them, and the single tensors that do, without casts."""
    named = dict(model.named_modules(remove_duplicate=False))
    tensors = dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )
    modules, exact = set(filter(_is_norm, named.values())), set(_kept_by_the_model(model, dtype))
    for each in [keep_fp32] if isinstance(keep_fp32, str | type | nn.Module) else keep_fp32:
        if isinstance(each, type) and issubclass(each, nn.Module):
            modules.update(module for module in named.values() if isinstance(module, each))
        elif not isinstance(each, str | nn.Module):
            raise TypeError(f"keep_fp32 takes modules, their names and their types, not {each!r}")
        elif each in named or each in named.values():
            modules.add(named[each] if isinstance(each, str) else each)
        elif isinstance(each, str) and each in tensors:
            exact.add(tensors[each])
        else:
            raise ValueError(
                f"keep_fp32 has {each!r}, which is not a module of the model, nor a tensor's name"
            )
    return modules, exact


def spared_inputs(model: nn.Module, keep_inputs: str | Iterable[str]) -> frozenset[str | int]:
    """The names of the arguments that are not cast, and their places."""
    names = {keep_inputs} if isinstance(keep_inputs, str) else set(keep_inputs)
    of_diffusers = _is_a(model, "diffusers", "ModelMixin")
    if not names and not of_diffusers:
        return frozenset()
    arguments = inspect.signature(model.forward).parameters
    if not any(each.kind == each.VAR_KEYWORD for each in arguments.values()):
        for name in names - arguments.keys():
            raise ValueError(f"keep_inputs has {name!r}, but the model's forward takes {list(arguments)}")
    if of_diffusers:
        names.update(_TIMESTEPS)
    places = [i for i, x in enumerate(arguments.values()) if x.name in names and x.kind != x.KEYWORD_ONLY]
    return frozenset([*names, *places])
