"""Optimizers by name, for configuration files."""

import re
import sys
from typing import Any

from .runtime.optimizer import Optimizer, Params


def _classes() -> dict[str, type[Optimizer]]:
    """The optimizers that the package exports, so that there is no second list to keep up."""
    exported = vars(sys.modules[__package__])
    return {name: x for name, x in exported.items() if isinstance(x, type) and Optimizer in x.__mro__[1:]}


def names() -> list[str]:
    """The names that [fusestep.create][] takes, one for each optimizer.

    Examples:
        >>> "AdamW" in fusestep.names()
        True
    """
    return sorted(name for name, each in _classes().items() if each.__name__ == name)


def class_named(name: str) -> type[Optimizer]:
    for known, each in _classes().items():
        if known.lower() == name.lower():
            return each
    advice = line_to_write(name) or f"Choose from {', '.join(names())}"
    raise ValueError(f"there is no optimizer named {name!r}. {advice}")


def line_to_write(name: str) -> str | None:
    """What we have in place of a class such as AdamW8bit or PagedAdamW, which other libraries have."""
    found = re.fullmatch(r"(?:paged_?)?(.+?)_?(4bit|8bit|fp8|32bit)?", name.lower())
    known = {each.lower(): each for each in names()}
    if found is None or found[1] not in known or found[1] == name.lower():
        return None
    formats = {"4bit": "int4", "8bit": "int8", "fp8": "int8"}.get(found[2])
    options = f', state_format="{formats}", weight_format="stochastic"' if formats else ""
    options += ", offload_state=True" if name.lower().startswith("paged") else ""
    return f"Every class takes a format for its state. Write fusestep.{known[found[1]]}(params{options})"


def create(name: str, params: Params, **options: Any) -> Optimizer:
    """Builds an optimizer by its name, as a configuration file gives it.

    Args:
        name: One of [fusestep.names][], in any letter case.
        params: The parameters to optimize, or parameter groups.
        **options: The arguments of that class.

    Examples:
        >>> optimizer = fusestep.create("lamb", model.parameters(), lr=1e-3)
    """
    return class_named(name)(params, **options)
