"""Notices a training loop that applies a group key named `lr_multiplier` itself."""

import itertools
import math
import warnings

from ...rule.option_values import plain
from ..params import Groups


def warn_if_applied_twice(groups: Groups) -> bool:
    """Warns, and returns true, if the groups' rates are one rate times their different multipliers."""
    if all(type(factor := group.get("lr_multiplier")) is float and factor == 1 for group in groups):
        return False
    pairs = [(plain(group.get("lr")), plain(group.get("lr_multiplier"))) for group in groups]
    rates = [(lr / factor, factor) for lr, factor in pairs if type(lr) is float and _is_factor(factor) and lr]
    for (rate, factor), (other_rate, other_factor) in itertools.pairwise(rates):
        if factor != other_factor and math.isclose(rate, other_rate, rel_tol=1e-6):
            warnings.warn(
                "The groups' learning rates already include their `lr_multiplier`, and fusestep applies it "
                "again. If your loop applies that key itself, pass apply_lr_multiplier=False.",
                stacklevel=1,
            )
            return True
    return False


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and value > 0
