"""Optimizers by name, for configuration files."""

import sys
from typing import Any

from .runtime.optimizer import Optimizer, Params


def _classes() -> dict[str, type[Optimizer]]:
    """The optimizers that the package exports, so that there is no second list to keep up."""
    exported = vars(sys.modules[__package__])
    return {name: x for name, x in exported.items() if isinstance(x, type) and Optimizer in x.__mro__[1:]}


def names() -> list[str]:
    """The names that `create` takes, one for each class."""
    return sorted(name for name, each in _classes().items() if each.__name__ == name)


def class_named(name: str) -> type[Optimizer]:
    for known, each in _classes().items():
        if known.lower() == name.lower():
            return each
    raise ValueError(f"there is no optimizer named {name!r}. Choose from {', '.join(names())}")


def create(name: str, params: Params, **options: Any) -> Optimizer:
    """Builds the optimizer of that name, in any letter case, with the options of its class."""
    return class_named(name)(params, **options)
