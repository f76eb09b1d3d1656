"""The moving average of the weights: its slots, and its update."""

from collections.abc import Mapping
from typing import Any

from ...rule.maths import lerp, minimum, where
from ...rule.trace import Slot, setting
from ...rule.value import Value

AVERAGE, COUNT = "weight_ema", "weight_ema_count"
SLOTS = {AVERAGE: Slot(narrowest="fp32"), COUNT: Slot(per="tensor")}


def averaged(average: Value, count: Value, old: Value, new: Value) -> dict[str, Value]:
    """The slots after the weight has gone from `old` to `new`."""
    t = count + 1
    decay = setting("ema_decay")
    decay = where(setting("ema_warmup") > 0, minimum(decay, (1 + t) / (10 + t)), decay)
    average = where((count == 0) & (average == 0), old, average)  # new, and not assigned since
    # An infinite weight, such as a mask's, would give inf - inf.
    return {AVERAGE: where(new == average, average, lerp(average, new, 1 - decay)), COUNT: t}


def with_fitting_count(state: Mapping[str, Any]) -> dict[str, Any]:
    """An average that a user has removed starts anew, and one that they have assigned counts."""
    if state.get(AVERAGE) is None:
        return {key: x for key, x in state.items() if key not in SLOTS}
    return dict(state) if state.get(COUNT) is not None else {**state, COUNT: 1.0}
