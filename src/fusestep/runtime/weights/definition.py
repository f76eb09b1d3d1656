"""What the runtime is told about an optimizer. It never gets the optimizer itself."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ...rule.global_sums import SHARED
from ...rule.trace import Rule, Slot, StateFormat
from ..options import Settings
from ..ranks.geometry import View

Group = Mapping[str, Any]
StateDict = dict[str, Any]


@dataclass(frozen=True)
class MicroBatchRules:
    """A rule in pieces, for an optimizer whose state can sum micro-batches in place of `.grad`.

    Args:
        first: Takes the first micro-batch, and returns the weight as it is.
        next: Takes one more, and returns the weight as it is.
        last: Takes one more, and moves the weight.
        move: Moves the weight, with no gradient.
        options: The names of the options that `first` and `next` read.

    Examples:
        >>> optimizer = fusestep.SGD(model.parameters(), momentum=0.9)
        >>> isinstance(optimizer.micro_batch_rules(optimizer.param_groups[0]), MicroBatchRules)
        True
    """

    first: Rule
    next: Rule
    last: Rule
    move: Rule
    options: tuple[str, ...]


class Definition(NamedTuple):
    """An optimizer's rule, slots and checks. `fusestep.Optimizer` describes each."""

    name: str
    rule: Rule
    matrix_view: View
    counts_steps: bool
    clip_epsilon: float
    slots: Mapping[str, Slot]
    slots_for: Callable[[Group], Mapping[str, Slot]]
    flags_for: Callable[[tuple[int, ...], Group], Mapping[str, Hashable]]
    check_weight: Callable[[Tensor, Group, str], None]
    check_sparse: Callable[[Group, str], None]
    updates_named_entries: Callable[[Group], bool]
    check_step: Callable[[], None]
    after_step: Callable[[], None]
    micro_batch_rules: Callable[[Group], MicroBatchRules | None]
    state_from_peer: Callable[[StateDict, Group], StateDict]
    state_format_of: Callable[[Tensor, Group], StateFormat]

    @property
    def shared_slots(self) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.per in SHARED]


class OptimizerView(NamedTuple):
    """An optimizer as it is now. Users replace its groups and state, so this is made anew for each call."""

    definition: Definition
    settings: Settings
    defaults: Group
    groups: list[dict[str, Any]]
    state: MutableMapping[Any, StateDict]

    @property
    def applied_groups(self) -> list[dict[str, Any]]:
        """The groups as rules see them."""
        if self.settings.apply_lr_multiplier is not False:
            return self.groups
        return [group | {"lr_multiplier": 1.0} for group in self.groups]
