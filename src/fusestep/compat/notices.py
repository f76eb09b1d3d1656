"""What `run` and `patch_torch` tell the user."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..runtime import integration
from ..runtime.optimizer import Optimizer

NOTHING_REPLACED = "fusestep has replaced no optimizer: the program built none that it supports"
told: set[str] = set()  # since the patch began
_TOLERATED = 1.1  # the scales of our blocks take a few percent more than other libraries' do


def path_of(cls: type) -> str:
    """Its name in messages and in the table. torch has moved its classes between modules."""
    module = "torch.optim" if cls.__module__.startswith("torch.optim") else cls.__module__
    return f"{module}.{cls.__qualname__}"


def _several_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _say(line: str) -> None:
    if (torch.distributed.get_rank() if _several_ranks() else int(os.environ.get("RANK", 0))) == 0:
        tqdm.write(line, file=sys.stderr)  # a trainer's progress bar is under way


def _is_new(message: str) -> bool:
    new = message not in told
    told.add(message)
    return new


def left_alone(cls: type, reason: str) -> None:
    if _is_new(message := f"fusestep leaves {path_of(cls)} as it is, so its step is not fused: {reason}"):
        warnings.warn(message, stacklevel=1)


def not_replaced(cls: type, advice: str) -> None:
    if _is_new(message := f"fusestep has not replaced {path_of(cls)}, so its step is not fused. {advice}"):
        _say(message)


def replaced(
    optimizer: Optimizer, original: type, original_bytes: Callable[[Tensor, Mapping[str, Any], int], float]
) -> None:
    """`original_bytes` gives the size of the original's state for a weight, from its number of values."""
    size, defaults = integration.state_bytes(optimizer), optimizer.defaults
    line = (
        f"fusestep has replaced {path_of(original)}, with state_format={defaults['state_format']} and "
        f"weight_format={defaults['weight_format']}. "
        f"Its state takes {size:,} bytes{' on this rank' if _several_ranks() else ''}."
    )
    values = integration.slot_elements(optimizer)
    pairs = [(p, group) for group in optimizer.param_groups for p in group["params"] if p in values]
    theirs = sum(original_bytes(p, group, values[p]) for p, group in pairs)
    if size > _TOLERATED * theirs + 64 * len(values) > 0:  # the second term allows for step counts
        line += f" That is more than the original's {round(theirs):,}."
        line += _advice(optimizer, size, theirs, sum(values.values()), original.__module__)
    if defaults.get("offload_state"):
        line += " It is offloaded to the CPU's memory. To keep it on the device, pass --no-offload-state."
    _say(line)


def _advice(optimizer: Optimizer, size: int, theirs: float, values: int, module: str) -> str:
    held = (
        x for state in optimizer.state.values() for key, x in state.items() if key in integration.LOW_BITS
    )
    low_bits = sum(integration.local(x).nbytes for x in held)
    flags = ["--weight-format stochastic"] if low_bits else []
    if size - low_bits > _TOLERATED * theirs:
        fitting = "bf16" if theirs >= 2 * values else "int8" if theirs >= values else "int4"
        if fitting != optimizer.defaults["state_format"]:
            flags.append(f"--state-format {fitting}")
    if flags:
        return f" To shrink it, pass {' '.join(flags)}."
    return f" To keep the original, leave {module.partition('.')[0]} out of --only."
