"""A group's flags: all about its options that selects code. Its numbers select none."""

import functools
import numbers
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from ...rule.global_sums import SHARED
from ...rule.ir import DType
from ...rule.option_values import PYTHON_TYPES, plain, shape_of, stand_in
from ...rule.trace import MASKS, Opaque, Rule, Trace, trace
from ..options import OFFLOAD, PER_WEIGHT_LIMIT, Settings
from ..ranks.geometry import View
from ..ranks.shards import Shape
from . import average
from .definition import Definition, Group
from .program import STEP

# The runtime reads these itself, so a change of one needs new plans as a change of a rule's flag does.
_RUNTIME_FLAGS = {
    "weight_format": False,
    "state_format": False,
    "matrix_view": False,
    "lr_multiplier": False,
    "maximize": True,
    OFFLOAD: True,
    PER_WEIGHT_LIMIT: False,
    **dict.fromkeys(MASKS, True),
}
ANY_MATRIX = (64, 64)  # for questions about a group that has no weight at hand
# How much of a number matters, beside 0 for nothing. `flags_for` may depend on all of it, as on a rank.
_ZERO_OR_NOT, _EXACT = 1, 2
_CHANGEABLE = object()  # stands for a value that can change and yet stay the same object


def is_stack(view: object, shape: Sequence[int]) -> bool:
    """Whether a `matrix_view` takes a weight for a stack of matrices.

    Args:
        view: `"flatten"`, `"stack"`, or the shapes that are stacks, as in `"stack:8x64x32,4x9x9"`.
        shape: The weight's shape.

    Examples:
        >>> is_stack("stack:8x64x32", (8, 64, 32))
        True
    """
    if not isinstance(view, str) or not re.fullmatch(r"flatten|stack(:\d+([x,]\d+)*)?", view):
        raise ValueError(
            f"Invalid matrix_view: {view!r}. It must be 'flatten', 'stack' or like 'stack:8x64x32,4x9x9'"
        )
    return view == "stack" or "x".join(map(str, shape)) in view.removeprefix("stack:").split(",")


class _Reading(Mapping[str, Any]):
    """A group that notes which of its options are asked for."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.names: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.names.add(name)
        return self._group[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)


class Flags:
    """A rule with one group's options, equal to any other that gives the same plans."""

    def __init__(
        self, definition: Definition, settings: Settings, rule: Rule, group: Group, shape: Shape = ANY_MATRIX
    ) -> None:
        self.rule, self.counts_steps = rule, definition.counts_steps
        self.own_options = settings.own_options or frozenset()
        self.slots = {**definition.slots_for(reading := _Reading(group)), "step": STEP}
        self.fixed = dict(definition.flags_for(shape, exact := _Reading(group)))
        shared = definition.shared_slots
        for name in {name for name, slot in self.slots.items() if slot.per in SHARED} - set(shared):
            raise ValueError(f"the slot {name!r} spans weights, so declare it in `slots` itself")
        self.averages = settings.ema_decay is not None
        if self.averages:
            for name in self.slots.keys() & average.SLOTS.keys():
                raise ValueError(f"a slot cannot be named {name!r} with ema_decay: fusestep uses that name")
            self.slots |= average.SLOTS
        self.opaque = {name: slot for name, slot in self.slots.items() if isinstance(slot, Opaque)}
        read = dict.fromkeys(reading.names, _ZERO_OR_NOT) | dict.fromkeys(exact.names, _EXACT)
        self.read_for_slots = {name: x for name, x in read.items() if name not in ("params", "param_names")}
        self.view = group.get("matrix_view", definition.matrix_view)
        self.maximize = bool(group.get("maximize"))
        self.offloads = any(plain(group.get(name)) for name in settings.offload_key)
        self.clips_alone = settings.clips_each_weight(group)
        # Caches hold on to this, so it must not hold the user's tensors.
        others = {"params", "param_names", *shared}
        self.options = {name: stand_in(x) for name, x in group.items() if name not in others}
        self.masks = [name for name in MASKS if self.options.get(name) and name not in self.own_options]
        shapes = tuple([(name, shape_of(x, True)) for name, x in self.options.items()])
        slots = tuple(self.slots.items())
        self._key = (
            rule,
            self.counts_steps,
            self.own_options,
            self.averages,
            slots,
            self.view,
            self.maximize,
            shapes,
            tuple(self.fixed.items()),
            tuple(sorted(self.read_for_slots.items())),
        )
        self._hash = hash(self._key)

    def view_of(self, shape: Shape) -> View:
        return "stack" if is_stack(self.view, shape) else "flatten"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Flags) and self._key == other._key


@functools.lru_cache(maxsize=1024)
def traced(flags: Flags, real: DType, ndim: int) -> Trace:
    return trace(flags.rule, flags.slots, flags.options, real, ndim, flags.own_options, flags.fixed)


def check_masks_are_served(name: str, flags: Flags, trace: Trace) -> None:
    for mask, lacking in zip(MASKS, ("update to mask", "decoupled weight decay to mask"), strict=True):
        if mask in flags.masks and mask not in trace.options:
            raise ValueError(
                f"{name} does not take {mask}=True: with these options, its rule has no {lacking}. "
                "A rule offers one through fusestep.rule.descend"
            )


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in PYTHON_TYPES


def _what_matters(value: Any, tested: int) -> Hashable:
    if tested == _EXACT and isinstance(value, numbers.Real):
        return float(value)
    return shape_of(value, bool(tested))


class ReadFlags:
    """The flags of one group that some plans rest on, to tell quickly whether they still hold."""

    def __init__(self, group: Group, read: Sequence[Mapping[str, int]], earlier: "ReadFlags | None") -> None:
        """`read` has options, each with how much of its number matters. The `earlier` flags still hold."""
        self._tested: dict[str, int] = dict(earlier._tested if earlier else _RUNTIME_FLAGS)
        for options in read:
            for name, tested in options.items():
                if tested > self._tested.get(name, -1):
                    self._tested[name] = tested
        self._seen: list[tuple[str, object, Hashable]] = []
        for name, tested in self._tested.items():
            value = group.get(name)
            constant = value if type(value) in PYTHON_TYPES or _is_constant(value) else _CHANGEABLE
            self._seen.append((name, constant, None if value is None else _what_matters(value, tested)))

    def hold_for(self, group: Group) -> bool:
        for name, constant, shape in self._seen:
            value = group.get(name)
            if value is not constant and _what_matters(value, self._tested[name]) != shape:
                return False
        return True
