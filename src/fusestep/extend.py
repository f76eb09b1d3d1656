"""What an optimizer's class is written with, beside `fusestep.rule`. See docs/reference/rules.md.

The built-in optimizers import nothing else.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .runtime.optimizer import Optimizer, Params
from .runtime.options import CommonOptions, OwnOptions, one_of
from .runtime.params import labelled
from .runtime.weights.definition import MicroBatchRules
from .runtime.weights.flags import is_stack

__all__ = [
    "CommonOptions",
    "MicroBatchRules",
    "Optimizer",
    "OwnOptions",
    "Params",
    "check_betas",
    "check_pair",
    "count_in_group",
    "is_stack",
    "labelled",
    "one_of",
]


def check_pair(group: Mapping[str, Any], name: str) -> None:
    """Raises `ValueError` unless an option is two values.

    Args:
        group: A parameter group's options.
        name: The option's name.

    Examples:
        >>> check_pair({"eps": (1e-30, 1e-3)}, "eps")
    """
    if not isinstance(group[name], tuple | list | Tensor) or len(group[name]) != 2:
        raise ValueError(f"Invalid {name}: {group[name]!r}. It holds two numbers")


def check_betas(group: Mapping[str, Any], count: int = 2, name: str = "betas", closed: bool = False) -> None:
    """Raises `ValueError` unless an option is some numbers from 0 to below 1.

    Args:
        group: A parameter group's options.
        count: How many numbers.
        name: The option's name.
        closed: Allows 1 too.

    Examples:
        >>> check_betas({"betas": (0.9, 0.999)})
    """
    betas = tuple(group[name]) if isinstance(group[name], Tensor) and group[name].ndim == 1 else group[name]
    if not isinstance(betas, tuple | list) or len(betas) != count:
        raise ValueError(f"Invalid {name}: {betas!r}. It holds {count} numbers")
    if len({isinstance(beta, Tensor) for beta in betas}) > 1:
        raise ValueError(f"{name} must be either both floats or both Tensors")
    for i, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor {name}[{i}] must be 1-element")
        if not (0 <= beta < 1 or (closed and beta == 1)):
            raise ValueError(f"Invalid beta parameter at index {i}: {beta}")


def count_in_group(group: dict[str, Any], states: list[dict[str, Any]], key: str = "step") -> None:
    """In `to_peer`, moves the weights' step counts into their group, for a class that keeps one there.

    Args:
        group: A checkpoint's group. It gets the largest count.
        states: The states of its weights.
        key: The group's key for the count.

    Examples:
        >>> group = {}
        >>> count_in_group(group, [{"step": 3}])
        >>> group
        {'step': 3}
    """
    group[key] = max((int(state.pop("step")) for state in states), default=0)
