"""What has happened so far in a step that is being taken in backward."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ... import _torch
from ...rule.option_values import plain
from ..params import Groups, Param
from ..step.scaling import Scaling
from ..step.update import listed
from ..weights.definition import MicroBatchRules


def _value(option: Any) -> Any:
    option = plain(option)
    if isinstance(option, tuple | list):
        return tuple(map(_value, option))
    if isinstance(option, Tensor):  # reading it from a device would wait
        return option.tolist() if option.is_cpu else (id(option), _torch.version(option))
    return option


@dataclass
class Progress:
    """Weights are keyed by their weights' ids, which outlast a change of the groups."""

    scaling: Scaling | None = None  # once the step has begun
    moved: dict[int, Param] = field(default_factory=dict)
    # Those whose state holds the micro-batches so far.
    summing: dict[int, tuple[Param, MicroBatchRules]] = field(default_factory=dict)
    used_options: dict[tuple[int, str], Any] = field(default_factory=dict)
    squares: list[Tensor] | None = None  # of each gradient, if the norm is wanted

    def note_options(self, groups: Groups, numbers: Iterable[int], names: Iterable[str]) -> None:
        for number in numbers:
            for name in names:
                self.used_options.setdefault((number, name), _value(groups[number].get(name)))

    def changed_option(self, groups: Groups) -> str | None:
        for (number, name), value in self.used_options.items():
            if number < len(groups) and _value(groups[number].get(name)) != value:
                return f"{name} of group {number}"
        return None

    def describe(self, step: int, total: int) -> str:
        moved = list(self.moved.values())
        text = f"In step {step}, step_in_backward() has updated {len(moved)} of {total} weights"
        if moved:
            text += f": {listed(moved)}"
        if self.summing:
            text += f", and added gradients to the momentum of {len(self.summing)}"
        return (
            f"{text}. The handle's `updated` lists them. Load a checkpoint, or call optimizer.step() to "
            "accept this step as it is."
        )
