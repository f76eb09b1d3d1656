"""What has happened so far in a step that is being taken in backward."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ... import _torch
from ...rule.option_values import plain
from ..params import Groups, Param, listed
from ..ranks.shards import local
from ..step.scaling import Scaling
from ..weights.definition import MicroBatchRules
from . import stale_reads
from .placeholders import Spent, Summed, in_the_momentum, split_like, too_late


def _value(option: Any) -> Any:
    option = plain(option)
    if isinstance(option, tuple | list):
        return tuple(map(_value, option))
    if isinstance(option, Tensor):  # reading it from a device would wait
        return option.tolist() if option.is_cpu else (id(option), _torch.version(option))
    return option


class Sum(NamedTuple):
    """A weight whose state holds the micro-batches so far."""

    param: Param
    rules: MicroBatchRules
    placeholder: Summed

    def added(self) -> Tensor | None:
        """The micro-batch that backward has added since, if any."""
        value = self.placeholder.value
        return None if value is None else split_like(self.param.tensor, value)


@dataclass
class Progress:
    """Weights are keyed by their tensors' ids, which outlast a change of the groups."""

    scaling: Scaling | None = None  # known from the first gradient on
    moved: dict[int, Param] = field(default_factory=dict)
    summing: dict[int, Sum] = field(default_factory=dict)
    used_options: dict[tuple[int, str], Any] = field(default_factory=dict)  # by group and name
    # With `track_norms`, the sum of each weight's micro-batches, which its state holds mixed with older ones.
    totals: dict[int, Tensor] = field(default_factory=dict)
    fault: str | None = None  # why this step differs from the ordinary one; "" once that is ruled out

    @property
    def begun(self) -> bool:
        return bool(self.moved or self.summing)

    def forget_moves(self) -> None:
        for param in self.moved.values():
            stale_reads.release(param)
            param.tensor.grad = None
        self.moved = {}

    def note_options(self, groups: Groups, numbers: Iterable[int], names: Iterable[str]) -> None:
        for number in numbers:
            for name in names:
                self.used_options.setdefault((number, name), _value(groups[number].get(name)))

    def find_fault(self, groups: Groups, unknown_scaler: bool) -> None:
        """Looks at what the loop has done between backward and `step()`. Only the first call counts."""
        if self.fault is None:
            self.fault = next(self._faults(groups, unknown_scaler), "")

    def _faults(self, groups: Groups, unknown_scaler: bool) -> Iterator[str]:
        for param in self.moved.values():
            if (grad := param.tensor.grad) is None:
                yield f"{too_late(f'discarding the .grad of {param.label}')}. Reject a batch before backward"
            elif not isinstance(local(grad), Spent):
                yield (
                    f"something gave {param.label} a gradient after step_in_backward() had updated it. Code "
                    "that edits or averages gradients after backward needs the ordinary step"
                )
        for param, _, placeholder in self.summing.values():
            if local(param.tensor.grad) is not placeholder:
                yield in_the_momentum(f"replacing the .grad of {param.label}")
        if unknown_scaler and self.used_options:
            yield (
                "the weights have been updated with scaled gradients. Pass the scaler to "
                "step_in_backward(scaler), as a fusestep.amp.GradScaler(dynamic=False)"
            )
        for (number, name), value in self.used_options.items():
            if number < len(groups) and _value(groups[number].get(name)) != value:
                yield (
                    f"{name} of group {number} changed between backward and step(), after "
                    "step_in_backward() had used the old value. Set it before backward, and call "
                    "scheduler.step() after optimizer.step()"
                )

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
