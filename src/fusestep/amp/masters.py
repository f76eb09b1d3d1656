"""A model's state dict in fp32, with what its optimizers keep of the weights."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..runtime import integration
from .wrappers import unwrapped


def _bare(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := _torch.compiled_module(model)) is not None:
            model = inner
        else:
            return model


def _layers(optimizer: Any) -> Iterator[Any]:
    """An optimizer, and those that it wraps."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _masters(optimizer: object, ema: bool) -> dict[Tensor, Callable[[], Tensor]] | None:
    """None for one of torch's own classes, which keep nothing of a weight."""
    if (ours := unwrapped(optimizer)) is not None:
        return integration.masters(ours, ema)
    *_, innermost = _layers(optimizer)
    classes = set(type(innermost).__mro__) - {torch.optim.Optimizer}
    if not any(cls.__module__.startswith("torch.optim.") for cls in classes):
        raise TypeError(
            f"master_state_dict() cannot tell what a {type(optimizer).__name__} keeps of the weights"
        )
    if ema:
        raise ValueError(f"ema=True needs an EMA, and torch's {type(innermost).__name__} keeps none")
    return None


def master_state_dict(
    model: nn.Module, *optimizers: torch.optim.Optimizer, ema: bool = False
) -> dict[str, Any]:
    """A copy of `model.state_dict()` with fp32 master weights or their EMA, which loads into an fp32 model.

    Frozen weights and buffers come as they are, in at least fp32. Tied weights stay one tensor, and DTensors
    stay sharded. Under `shard_state`, every rank makes this call.

    Args:
        model: The model. The keys are those of the model inside DDP and `torch.compile`.
        *optimizers: Its optimizers, also inside accelerate's or Lightning's wrappers.
        ema: Gives the EMA that `ema_decay` keeps, in place of the master weights.

    Examples:
        >>> optimizer = fusestep.AdamW(model.parameters(), ema_decay=0.999)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> torch.save(fusestep.master_state_dict(model, optimizer, ema=True), "ema.pt")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"master_state_dict() takes the model first, not a {type(model).__name__}")
    if not optimizers:
        raise TypeError("master_state_dict() takes the model's optimizers after the model")
    model = _bare(model)
    state = model.state_dict(keep_vars=True)
    # A state dict hook may have replaced a weight by another tensor, so weights are looked up by name.
    named = dict(model.named_parameters(remove_duplicate=False))
    sources = {key: named.get(key, x) for key, x in state.items() if isinstance(x, Tensor)}
    makers: dict[Tensor, Callable[[], Tensor]] = {}
    for optimizer in optimizers:
        found = _masters(optimizer, ema) or {}
        if found and found.keys().isdisjoint(sources.values()):
            raise ValueError(f"this {type(optimizer).__name__} has none of the model's weights")
        makers |= found

    copies: dict[Tensor, Tensor] = {}
    for source in dict.fromkeys(sources.values()):
        if not (source.is_floating_point() or source.is_complex()):
            copies[source] = source.detach().clone()
        else:
            copies[source] = makers[source]() if source in makers else integration.widened(source)
    return OrderedDict(
        (_torch.uncompiled_name(key), copies[sources[key]] if key in sources else x)
        for key, x in state.items()
    )
