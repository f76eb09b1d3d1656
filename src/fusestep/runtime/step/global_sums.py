"""Sums over the weights of a step, and the state that belongs to a group or to the optimizer.

If a weight's update reads a total, a launch that only reads takes the parts first. Otherwise the step's own
programs leave them, and they are added up afterwards, also when the weights have moved one by one.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import Backend
from ...backends.job import result_starts
from ...backends.reference import widest_float
from ...backends.transfer import capturing, keep_for_replays, upload
from ...formats.floats import write_float
from ...rule import global_sums, ir
from ...rule.ir import Level, Node
from ...rule.maths import where
from ...rule.option_values import plain
from ...rule.passes import CHECKED, Program, split
from ...rule.trace import Trace, setting
from ...rule.value import Value
from ..launch.cache import LaunchCache
from ..launch.launch import Launch
from ..launch.pointers import Inputs
from ..launch.task import Name, Task, make_task
from ..params import Param
from ..ranks.all_reduces import count_parts
from ..ranks.collectives import RankGroup
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard
from ..weights.definition import OptimizerView
from ..weights.flags import traced
from ..weights.plan import Planner
from .per_weight import PerWeight
from .update import Update

_NUMBER = Geometry(Shard(()), "stack")
Slots = tuple[tuple[str, Node], ...]  # the new value of each
NewSlots = dict[int | None, dict[str, Any]]  # for each group, and under None for the optimizer


class Needs(NamedTuple):
    """What a rule asks of other weights. Only `of_group` may differ between groups."""

    sums: tuple[tuple[int, str], ...]  # the number of each, and what it spans
    first: bool  # whether the totals are needed before any weight moves
    of_optimizer: Slots
    of_group: Slots


@functools.lru_cache(maxsize=1024)
def _needs_of(trace: Trace) -> Needs:
    optimizer, group = (
        tuple((name, x) for name, x in trace.shared.items() if trace.slots[name].per == per)
        for per in ("optimizer", "group")
    )
    return Needs(tuple(x.attr for x in trace.global_sums), trace.needs_totals, optimizer, group)


def idle_needs(opt: OptimizerView, group: int) -> dict[int, Needs]:
    """For a group that has no weight in the step. It is empty if the rule needs nothing."""
    trace = traced(Planner(opt).flags(group), "f32", 2)
    return {group: _needs_of(trace)} if trace.spans_weights else {}


class Ranks(NamedTuple):
    """Those that share the sums."""

    groups: Sequence[RankGroup]
    copies: int  # how many of them have the same weights, whole or in pieces

    @classmethod
    def of(cls, sharding: Sequence[RankGroup], partners: Sequence[RankGroup]) -> "Ranks":
        return cls([*sharding, *partners], math.prod(each.size for each in sharding))


class Parts(NamedTuple):
    """This rank's parts of the sums."""

    values: Tensor  # one row for each weight, and one column for each sum
    groups: Tensor  # each row's group
    weights: Tensor | int  # how many weights take part


@dataclass
class OpenSums:
    """What the weights that have moved in the current step have left, until the step's end adds it up."""

    needs: dict[int, Needs] = field(default_factory=dict)  # by group
    runs: dict[Launch, list[Param]] = field(default_factory=dict)
    new_slots: NewSlots | None = None  # once they are known
    # With `step_parameter`, the ids of the weights that have moved, and of those that are yet to come.
    moved: set[int] = field(default_factory=set)
    expected: set[int] | None = None

    def note(self, update: Update) -> None:
        if update.needs:
            self.needs |= update.needs
            self.runs[update.launch] = update.params

    def parts(self, opt: OptimizerView, per_weight: PerWeight) -> Parts:
        names = [global_sums.total_name(*each) for each in next(iter(self.needs.values())).sums]
        (*_, checked), (*_, present) = table = per_weight.table(self.runs, *names, CHECKED)
        alone = opt.settings.skip_nonfinite == "weight"
        moved = (present & checked.isfinite()).sum() if alone else sum(map(len, self.runs.values()))
        return Parts(table.parts[:-1].T, per_weight.groups, moved)


def slot_numbers(opt: OptimizerView, params: Sequence[Param] | None = None) -> dict[str, Any]:
    """The state of the optimizer and of its groups, for the kernels. A group's is a dict by its number.

    Every group has a copy of the optimizer's, and the first one's counts.
    """
    # Stepping in backward comes here for each weight, and must not read every group each time.
    groups = [params[0].group] if params and len(params) == 1 else range(len(opt.groups))
    numbers = {}
    for name in opt.definition.shared_slots:
        per = opt.definition.slots[name].per
        value = {i: opt.groups[i][name] for i in groups} if per == "group" else opt.groups[0][name]
        numbers[global_sums.slot_name(name, per)] = value
    return numbers


@functools.cache
def _new_values(slots: Slots, per: str, dtype: torch.dtype) -> Program:
    stores = []
    for name, new in slots:
        value = where(setting("stays") > 0, Value(global_sums.shared_input(name, per)), Value(new))
        stores.append(write_float(value, "state", dtype, name, Level.TENSOR))
    return split(tuple(stores))


def _option(group: Mapping[str, Any], buffer: ir.Buffer) -> object:
    value = functools.reduce(lambda x, i: x[i], buffer.indices, plain(group[buffer.name]))
    if isinstance(value, Tensor):  # reading it from a device would wait
        return value.item() if value.is_cpu else None
    return value


def check_groups_agree(opt: OptimizerView, needs: Mapping[int, Needs]) -> None:
    if len(needs) <= 1:
        return
    (first, one), *others = needs.items()
    for group, other in others:
        if other._replace(of_group=()) != one._replace(of_group=()):
            raise _differing(opt, f"group {first}", f"group {group}")
    for buffer in _new_values(one.of_optimizer, "optimizer", torch.float64).numbers:
        values = [_option(opt.groups[i], buffer) for i in sorted(needs)] if buffer.role == "option" else []
        if len(set(values) - {None}) > 1:
            raise ValueError(
                f"{opt.definition.name} has one {buffer.name} for all weights, since its own state depends "
                f"on it, but the groups have {values}"
            )


def _differing(opt: OptimizerView, one: str, other: str) -> ValueError:
    return ValueError(
        f"{opt.definition.name} has sums or state that span weights, and they differ between {one} and "
        f"{other}. Give their groups the same options"
    )


class GlobalSums:
    """What the steps by one rule need. It learns of each weight as that is planned."""

    def __init__(self, backend: Backend, count: int) -> None:
        self._in_use = False  # whether the rule has asked for sums or slots that span weights
        self._traces: dict[Param, Trace] = {}
        self._partial_sums = LaunchCache(backend, count)
        self._layout: tuple[Launch, Tensor, Tensor, Tensor] | None = None

    def note(self, param: Param, trace: Trace, partial_sums: Task | None) -> None:
        """`partial_sums` leaves the weight's part of each sum, if those come first."""
        self._in_use |= trace.spans_weights
        self._traces[param] = trace
        if partial_sums is not None:
            self._partial_sums.store([partial_sums])

    def needs(self, opt: OptimizerView, params: Sequence[Param]) -> dict[int, Needs]:
        """For each group of these weights."""
        if not self._in_use:
            return {}
        found: dict[int, tuple[Needs, Param]] = {}
        for (group, trace), param in {(p.group, self._traces[p]): p for p in params}.items():
            needs, first = found.setdefault(group, (_needs_of(trace), param))
            if needs != _needs_of(trace):
                raise _differing(opt, first.label, param.label)
        return {group: needs for group, (needs, _) in found.items()}

    def parts(self, opt: OptimizerView, update: Update, copies: int) -> Parts:
        """By a launch that only reads."""
        launch, arguments = self._partial_sums.bind(update.params, update.inputs)
        results = launch.results_of(update.params, arguments, opt.applied_groups, update.numbers)
        places, shares, groups = self._layout_of(opt, launch, results, copies)
        return Parts(results[places] * shares, groups, len(update.params))

    def _layout_of(
        self, opt: OptimizerView, launch: Launch, like: Tensor, copies: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each weight and sum, its place in the results, and the share that makes replicas count once.

        Then each weight's group.
        """
        if self._layout is None or self._layout[0] is not launch:
            places, shares, first = [], [], 0
            tasks = launch.tasks_by_device()
            for task in tasks:
                program = task.program
                starts = result_starts(program, task.signature.extents)
                places.append([first + starts[program.results.index(each)] for each in program.global_sums])
                share = opt.settings.expert_count(opt.groups[task.param.group]) / copies
                shares.append(
                    [count_parts(each, program, task.geometry) * share for each in program.global_sums]
                )
                first += starts[-1]
            self._layout = (
                launch,
                upload(torch.tensor(places, device="cpu"), like.device),
                upload(torch.tensor(shares, dtype=like.dtype, device="cpu"), like.device),
                upload(torch.tensor([task.param.group for task in tasks], device="cpu"), like.device),
            )
        if capturing(like.device):
            keep_for_replays(*self._layout[1:])
        return self._layout[1:]


def no_parts(needs: Mapping[int, Needs]) -> Parts:
    """For a rank that has no weight in the step."""
    values = torch.zeros(0, len(next(iter(needs.values())).sums), dtype=torch.float64, device="cpu")
    return Parts(values, torch.zeros(0, dtype=torch.int64, device="cpu"), 0)


def _added(x: Tensor) -> Tensor:
    """Over dimension 0. The CPU adds in sequence, so that neither threads nor zeros change a bit."""
    return x.cumsum(0)[-1] if x.is_cpu and len(x) else x.sum(0)


class Totals:
    """Adds up the parts, and renews the slots from the totals."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._writers: dict[Hashable, tuple[LaunchCache, list[Param], list[dict[Name, Tensor]]]] = {}

    def add_up(
        self,
        opt: OptimizerView,
        needs: Mapping[int, Needs],
        parts: Parts,
        numbers: dict[str, Any],
        skip: Tensor | None,
        ranks: Ranks,
    ) -> tuple[Tensor | None, NewSlots]:
        """Puts the totals into `numbers`. Returns whether any rank skips, and the slots' new values."""
        sums, values, count = next(iter(needs.values())).sums, parts.values, parts.weights
        if any(per == "group" for _, per in sums):
            own = parts.groups[:, None] == torch.arange(len(opt.groups), device=values.device)
            totals = _added(torch.where(own[:, :, None], values[:, None], 0))
        else:
            totals = _added(values)[None]
        stays = skip  # whether the slots keep their values
        if ranks.groups or isinstance(count, Tensor):
            # The same all-reduce counts the weights that step, and the ranks that want to skip.
            counts = count.to(totals) if isinstance(count, Tensor) else totals.new_full((), count)
            skips = totals.new_zeros(1) if skip is None else skip.to(totals).reshape(1)
            message = torch.cat([totals.flatten(), counts[None], skips])
            for group in ranks.groups:
                message = group.all_reduce(message, "sum")
            totals, skip = message[:-2].view(totals.shape), None if skip is None else message[-1] > 0
            stays = (message[-2] == 0) | (message[-1] > 0)
        by_group = totals.tolist() if totals.is_cpu else totals
        overall = by_group[0]
        if len(by_group) > 1:
            overall = _added(totals).tolist() if totals.is_cpu else _added(totals)
        for column, (i, per) in enumerate(sums):
            numbers[global_sums.total_name(i, per)] = (
                {group: row[column] for group, row in enumerate(by_group)}
                if per == "group"
                else overall[column]
            )
        with_verdict = numbers | slot_numbers(opt) | {"stays": 0 if stays is None else stays}
        return skip, self._new_slots(opt, needs, totals.device, with_verdict)

    def _new_slots(
        self, opt: OptimizerView, needs: Mapping[int, Needs], device: torch.device, numbers: Mapping[str, Any]
    ) -> NewSlots:
        """By programs on single numbers: one for the optimizer's slots, and one for each group's."""
        first, dtype = min(needs), widest_float(device)
        wanted: dict[int | None, Slots] = {None: needs[first].of_optimizer}
        if any(slot.per == "group" for slot in opt.definition.slots.values()):
            for i in range(len(opt.groups)):
                if own := (needs if i in needs else idle_needs(opt, i)).get(i):
                    wanted[i] = own.of_group
        if not (wanted := {owner: slots for owner, slots in wanted.items() if slots}):
            return {}
        if (key := (first, device, *wanted.items())) not in self._writers:
            tasks: list[Task] = []
            outputs = []
            for owner, slots in wanted.items():
                with torch.inference_mode(False):
                    new: dict[Name, Tensor] = {
                        ("state", name): torch.zeros((), dtype=dtype, device=device) for name, _ in slots
                    }
                per, group = ("optimizer", first) if owner is None else ("group", owner)
                param = Param(next(iter(new.values())), group, len(tasks), f"the {per}")
                tasks.append(make_task(param, _new_values(slots, per, dtype), _NUMBER, new))
                outputs.append(new)
            cache = LaunchCache(self._backend, len(tasks))
            cache.store(tasks)
            self._writers[key] = cache, [task.param for task in tasks], outputs
        cache, params, outputs = self._writers[key]
        launch, arguments = cache.bind(params, Inputs.of(outputs))
        launch.run(arguments, opt.applied_groups, numbers)
        return {
            owner: {name: x.item() if x.is_cpu else x for (_, name), x in new.items()}
            for owner, new in zip(wanted, outputs, strict=True)
        }


def set_slots(opt: OptimizerView, new: NewSlots) -> None:
    """A value on a device is copied into the tensor that the groups have, which a CUDA graph may hold."""
    for owner, values in new.items():
        groups = opt.groups if owner is None else [opt.groups[owner]]
        for name, value in values.items():
            if isinstance(value, Tensor):
                held = groups[0][name]
                fits = isinstance(held, Tensor) and (held.device, held.dtype) == (value.device, value.dtype)
                with torch.inference_mode(False):
                    value = held.copy_(value) if fits else value.clone()
            for group in groups:
                group[name] = value
    opt.definition.after_step()
