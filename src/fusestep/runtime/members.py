"""An optimizer's weights, and how each one is to be updated and stored."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor

from ..backends.reference import widest_float
from ..formats import state as formats
from ..formats.floats import HALVES, REALS
from ..formats.state import BLOCK_FORMATS, Blocked, Codec, Part
from ..formats.weights import WeightCodec
from ..rule import ir
from ..rule.ir import BLOCK_SIZE, DType, Level
from ..rule.trace import Rule, Slot, StateFormat, Trace, shape_of, trace
from . import checks
from .geometry import Geometry, View
from .options import check_group, one_of
from .recipes import STEP, Recipe, rounds_at_random
from .shards import Shard, local, shard_of

if TYPE_CHECKING:
    from .optimizer import Optimizer

# The runtime reads these itself, so a change of one needs a new plan as a change of a rule's flag does.
RUNTIME_FLAGS = ("weight_format", "state_format", "maximize", "matrix_view")


@dataclass(frozen=True, eq=False)
class Member:
    param: Tensor
    group: int
    index: int  # as in `state_dict`
    label: str


def members_of(groups: list[dict[str, Any]]) -> list[Member]:
    """Each weight once, at its first place."""
    members: dict[int, Member] = {}
    counter = itertools.count()
    for g, group in enumerate(groups):
        names = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            label = f"parameter {names[i]!r}" if i < len(names) else f"parameter {i} of group {g}"
            if not isinstance(param, Tensor):
                raise TypeError(f"{label} is a {type(param).__name__}, not a tensor")
            members.setdefault(id(param), Member(param, g, next(counter), label))
    return list(members.values())


@dataclass(frozen=True)
class Spec:
    """How a kind of weight is updated, and the form that its state takes."""

    recipe: Recipe
    geometry: Geometry
    codecs: Mapping[str, Codec]  # of every declared slot, in use or not
    device: torch.device

    @functools.cached_property
    def state(self) -> list[tuple[Part, Shard]]:
        """The tensors of the slots in use."""
        slots = {part: codec.slot for codec in self.recipe.codecs for part in codec.parts}
        return [
            (part, self.geometry.state_shard(part.buffer, part in slots and slots[part].keepdim))
            for part in self.recipe.parts
        ]

    @property
    def state_bytes(self) -> int:
        """On this rank."""
        return sum(math.prod(shard.piece()[1]) * part.dtype.itemsize for part, shard in self.state)


@functools.lru_cache(maxsize=1024)
def _traced(rule: Rule, slots: tuple[tuple[str, Slot], ...], flags: _Flags, real: DType, ndim: int) -> Trace:
    return trace(rule, dict(slots), flags.group, real, ndim)


class _Flags:
    """A group's options, equal to any others that give the same trace."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        # A cache holds on to this, so it must not hold the user's tensors.
        self.group = {
            name: _stand_in(value) for name, value in group.items() if name not in ("params", "param_names")
        }
        self._key = tuple((name, shape_of(value, True)) for name, value in self.group.items())
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flags) and self._key == other._key


def _stand_in(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_stand_in, value))
    return 1.0 if isinstance(value, Tensor) else value


@functools.lru_cache(maxsize=1024)
def _needs_matrices(traced: Trace) -> bool:
    nodes = ir.walk([traced.weight, *traced.state.values()])
    return any(x.level not in (Level.TENSOR, Level.ELEMENT) or x.op == "orthogonalize" for x in nodes)


class Planner:
    """Works out `Spec`s for the groups as they are now. Weights that are alike share one."""

    def __init__(
        self, optimizer: Optimizer, groups: list[dict[str, Any]] | None = None, rule: Rule | None = None
    ):
        self._optimizer = optimizer
        self._groups = optimizer.param_groups if groups is None else groups
        self._rule = rule or optimizer.rule
        self._flags: dict[int, _Flags] = {}
        self._specs: dict[Hashable, Spec] = {}

    def spec(self, member: Member) -> Spec:
        param, settings = member.param, self._optimizer._engine.settings
        checks.check_kind(param, member.label)
        if member.group not in self._flags:
            check_group(self._groups[member.group], settings)
            self._flags[member.group] = _Flags(self._groups[member.group])
        shard = shard_of(param, member.label, settings.shard_state, settings.shard_min_bytes)
        key = member.group, shard, param.dtype, local(param).device
        if key not in self._specs:
            self._optimizer._check_weight(param, self._groups[member.group], member.label)
            self._specs[key] = self._build(member, *key[1:])
        return self._specs[key]

    def _build(self, member: Member, shard: Shard, dtype: torch.dtype, device: torch.device) -> Spec:
        optimizer, group = self._optimizer, self._groups[member.group]
        slots = {**optimizer._slots_for(group), "step": STEP}
        traced = _traced(
            self._rule, tuple(slots.items()), self._flags[member.group], REALS[dtype], len(shard.shape)
        )
        by_rows = _needs_matrices(traced)
        if dtype.is_complex and by_rows:
            raise RuntimeError(
                f"{type(optimizer).__name__} does not support complex parameters, such as {member.label}"
            )
        view: View = group.get("matrix_view", optimizer.matrix_view)
        one_of("matrix_view", view, get_args(View))

        wanted: StateFormat = (
            "fp32" if dtype.is_complex else formats.format_for_shape(group["state_format"], shard.shape)
        )
        if wanted in BLOCK_FORMATS and by_rows and view == "stack" and len(shard.shape) > 2:
            wanted = "bf16"  # the rule's rows are not the rows that hold the blocks
        codecs = {}
        for name, slot in slots.items():
            wide = (
                widest_float(device) if slot.per == "tensor" else torch.float32 if dtype in HALVES else dtype
            )
            codecs[name] = formats.codec(name, slot, formats.format_for_slot(wanted, slot), wide)

        weight = WeightCodec(dtype, group["weight_format"])
        used = [codec for name, codec in codecs.items() if name in traced.state and name != "step"]
        if optimizer._counts_steps or "step" in traced.state or rounds_at_random(weight, used):
            used.append(codecs["step"])
        geometry = Geometry(shard, view, dtype.is_complex, by_rows)
        if any(isinstance(each, Blocked) for each in used):
            geometry = geometry if by_rows else replace(block_geometry(shard), rule_view=view)
            check_blocks(geometry, member.label)
        recipe = Recipe(traced, weight, tuple(used), geometry.indexing, bool(group.get("maximize")))
        return Spec(recipe, geometry, codecs, device)


def block_geometry(shard: Shard) -> Geometry:
    """Blocks lie within the rows of `w.flatten(1)`. Rows of whole blocks may be run as one."""
    return Geometry(shard, "flatten", by_rows=math.prod(shard.shape[1:]) % BLOCK_SIZE != 0)


def check_blocks(geometry: Geometry, label: str) -> None:
    if geometry.cuts_a_block():
        raise ValueError(
            f"{label} is split as {geometry.shard.placements}, which cuts through the "
            f'{BLOCK_SIZE}-element blocks of its state format. Use state_format="bf16" for it'
        )
