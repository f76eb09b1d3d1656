"""Sums over all weights of a step, and the state that belongs to the optimizer."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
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
from ...rule.passes import Program, split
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
from .update import Update

_NUMBER = Geometry(Shard(()), "stack")


class _Needs(NamedTuple):
    """What a rule asks of the whole optimizer. It must ask the same for every weight."""

    sums: int
    slots: tuple[tuple[str, Node], ...]  # the new value of each of the optimizer's slots

    @classmethod
    def of(cls, trace: Trace) -> "_Needs":
        return cls(len(trace.global_sums), tuple(trace.shared.items()))


_NOTHING = _Needs(0, ())


class Ranks(NamedTuple):
    """Those that share the sums."""

    groups: Sequence[RankGroup]
    copies: int  # how many of them have the same weights, whole or in pieces

    @classmethod
    def of(cls, sharding: Sequence[RankGroup], partners: Sequence[RankGroup]) -> "Ranks":
        return cls([*sharding, *partners], math.prod(each.size for each in sharding))


def slot_numbers(opt: OptimizerView) -> dict[str, Any]:
    """The optimizer's own state, for the kernels. Every group has a copy, and the first one's counts."""
    return {global_sums.slot_name(name): opt.groups[0][name] for name in opt.definition.shared_slots}


@functools.cache
def _new_values(needs: _Needs, dtype: torch.dtype) -> Program:
    stores = []
    for name, new in needs.slots:
        value = where(setting("stays") > 0, Value(global_sums.shared_input(name)), Value(new))
        stores.append(write_float(value, "state", dtype, name, Level.TENSOR))
    return split(tuple(stores))


def _option(group: Mapping[str, Any], buffer: ir.Buffer) -> object:
    value = functools.reduce(lambda x, i: x[i], buffer.indices, plain(group[buffer.name]))
    if isinstance(value, Tensor):  # reading it from a device would wait
        return value.item() if value.is_cpu else None
    return value


def _check_options_agree(opt: OptimizerView, program: Program, groups: Sequence[int]) -> None:
    if len(groups) <= 1:
        return
    for buffer in program.numbers:
        values = [_option(opt.groups[group], buffer) for group in groups] if buffer.role == "option" else []
        if len(set(values) - {None}) > 1:
            raise ValueError(
                f"{opt.definition.name} has one {buffer.name} for all weights, since its own state depends "
                f"on it, but the groups have {values}"
            )


class GlobalSums:
    """For the steps by one rule. It learns of each weight as that is planned."""

    def __init__(self, backend: Backend, count: int) -> None:
        self.in_use = False  # whether the rule has asked for sums or slots of the whole optimizer
        self._backend = backend
        self._needs: dict[Param, _Needs] = {}
        self._partial_sums = LaunchCache(backend, count)
        self._layout: tuple[Launch, Tensor, Tensor] | None = None
        self._slot_writers: dict[Hashable, tuple[LaunchCache, Param, dict[Name, Tensor]]] = {}

    def note(self, param: Param, trace: Trace, partial_sums: Task | None) -> None:
        """`partial_sums` leaves the weight's part of each sum, if the rule has any."""
        self.in_use |= trace.spans_weights
        self._needs[param] = _Needs.of(trace)
        if partial_sums is not None:
            self._partial_sums.store([partial_sums])

    def add_up(
        self,
        opt: OptimizerView,
        update: Update | None,
        numbers: dict[str, Any],
        skip: Tensor | None,
        ranks: Ranks,
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """Puts the totals and the optimizer's state into `numbers`. A rank with no `update` takes part too.

        Returns whether the step is skipped, and the new values of the optimizer's slots.
        """
        if update:
            needs = self._common_needs(opt, update.params)
        else:
            needs = _Needs.of(traced(Planner(opt).flags(0), "f32", 2)) if ranks.groups else _NOTHING
        if needs == _NOTHING:
            return skip, {}
        numbers.update(slot_numbers(opt))
        params = update.params if update else []
        if update and needs.sums:
            totals = self._own_totals(opt, update, ranks.copies)
        else:
            device = update.launch.devices[0].device if update else torch.device("cpu")
            totals = torch.zeros(needs.sums, dtype=widest_float(device), device=device)
        stays = skip  # whether the optimizer's slots keep their values
        if ranks.groups:
            # The same all-reduce counts the weights that step, and the ranks that want to skip.
            skips = totals.new_zeros(1) if skip is None else skip.to(totals).reshape(1)
            totals = torch.cat([totals, totals.new_full((1,), len(params)), skips])
            for group in ranks.groups:
                totals = group.all_reduce(totals, "sum")
            skip = None if skip is None else totals[-1] > 0
            stays = (totals[-2] == 0) | (totals[-1] > 0)
        values = totals.tolist() if totals.is_cpu else totals.unbind()
        numbers.update(zip(map(global_sums.total_name, range(needs.sums)), values, strict=False))
        if not needs.slots:
            return skip, {}
        groups = sorted({param.group for param in params}) or [0]
        with_verdict = numbers | {"stays": 0 if stays is None else stays}
        return skip, self._new_slots(opt, needs, groups, totals.device, with_verdict)

    def _common_needs(self, opt: OptimizerView, params: list[Param]) -> _Needs:
        (needs, first), *others = {self._needs[param]: param for param in params}.items()
        if others:
            raise ValueError(
                f"{opt.definition.name} has sums or state of the whole optimizer, and they differ between "
                f"{first.label} and {others[0][1].label}. Give their groups the same options"
            )
        return needs

    def _own_totals(self, opt: OptimizerView, update: Update, copies: int) -> Tensor:
        launch, arguments = self._partial_sums.bind(update.params, update.inputs)
        results = launch.results_of(update.params, arguments, opt.applied_groups, update.numbers)
        places, shares = self._layout_of(opt, launch, results, copies)
        parts = results[places] * shares
        # Added in sequence, so that neither threads nor the zeros of absent weights change a bit.
        return parts.cumsum(0)[-1] if parts.is_cpu else parts.sum(0)

    def _layout_of(
        self, opt: OptimizerView, launch: Launch, like: Tensor, copies: int
    ) -> tuple[Tensor, Tensor]:
        """For each weight and sum, its place in the results, and the share that makes replicas count once."""
        if self._layout is None or self._layout[0] is not launch:
            places, shares, first = [], [], 0
            for task in (launch.tasks[launch.places[p]] for device in launch.devices for p in device.params):
                program = task.program
                starts = result_starts(program, task.signature.extents)
                places.append([first + starts[program.results.index(each)] for each in program.global_sums])
                share = opt.settings.expert_count(opt.groups[task.param.group]) / copies
                shares.append(
                    [count_parts(each, program, task.geometry) * share for each in program.global_sums]
                )
                first += starts[-1]
            tables = torch.tensor(places, device="cpu"), torch.tensor(shares, dtype=like.dtype, device="cpu")
            self._layout = launch, upload(tables[0], like.device), upload(tables[1], like.device)
        if capturing(like.device):
            keep_for_replays(*self._layout[1:])
        return self._layout[1:]

    def _new_slots(
        self,
        opt: OptimizerView,
        needs: _Needs,
        groups: list[int],
        device: torch.device,
        numbers: Mapping[str, Any],
    ) -> dict[str, Any]:
        """The new value of each of the optimizer's slots, by one more program on single numbers."""
        program = _new_values(needs, widest_float(device))
        _check_options_agree(opt, program, groups)
        if (key := (program, groups[0], device)) not in self._slot_writers:
            with torch.inference_mode(False):
                outputs: dict[Name, Tensor] = {
                    ("state", name): torch.zeros((), dtype=widest_float(device), device=device)
                    for name, _ in needs.slots
                }
            param = Param(next(iter(outputs.values())), groups[0], 0, "the optimizer")
            cache = LaunchCache(self._backend, 1)
            cache.store([make_task(param, program, _NUMBER, outputs)])
            self._slot_writers[key] = cache, param, outputs
        cache, param, outputs = self._slot_writers[key]
        launch, arguments = cache.bind([param], Inputs.of([outputs]))
        launch.run(arguments, opt.applied_groups, numbers)
        return {name: x.item() if x.is_cpu else x for (_, name), x in outputs.items()}


def set_slots(groups: Sequence[dict[str, Any]], values: Mapping[str, Any]) -> None:
    """A value on a device is copied into the tensor that the groups have, which a CUDA graph may hold."""
    for name, value in values.items():
        if isinstance(value, Tensor):
            held = groups[0][name]
            fits = isinstance(held, Tensor) and (held.device, held.dtype) == (value.device, value.dtype)
            with torch.inference_mode(False):
                value = held.copy_(value) if fits else value.clone()
        for group in groups:
            group[name] = value
