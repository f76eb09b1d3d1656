"""Sums over all weights of a step, and the state that belongs to the optimizer."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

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
from ..launch.cache import Launches
from ..launch.launch import Launch
from ..launch.pointers import Inputs
from ..launch.task import Name, Task, make_task
from ..params import Param
from ..ranks.all_reduces import count_parts
from ..ranks.collectives import RankGroup
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard
from ..weights.definition import OptimizerView

_NUMBER = Geometry(Shard(()), "stack")


class Shape(NamedTuple):
    """What a rule does for the whole optimizer. All weights must agree on it."""

    sums: int
    slots: tuple[tuple[str, Node], ...]

    @classmethod
    def of(cls, trace: Trace) -> "Shape":
        return cls(len(trace.global_sums), tuple(trace.shared.items()))

    def numbers(self, opt: OptimizerView) -> dict[str, Any]:
        """The optimizer's state. As with the peers, the first group's counts."""
        return {global_sums.slot_name(name): opt.groups[0][name] for name, _ in self.slots}


NOTHING = Shape(0, ())


class Ranks(NamedTuple):
    groups: Sequence[RankGroup]
    copies: int  # how many of them have the same weights, whole or in pieces


@functools.cache
def _new_values(shape: Shape, dtype: torch.dtype) -> Program:
    stores = []
    for name, new in shape.slots:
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


class Pool:
    """For the steps by one rule. It learns of each weight as that is planned."""

    def __init__(self, new_launches: Callable[[], Launches]) -> None:
        self._new_launches = new_launches
        self._surveys, self._renewal = new_launches(), new_launches()
        self._tasks: dict[Param, Task] = {}
        self._layout: tuple[Launch, Tensor, Tensor] | None = None
        self._writer: tuple[Hashable, Task, dict[Name, Tensor]] | None = None

    def note(self, param: Param, survey: Task) -> None:
        if self._tasks.get(param) != survey:
            self._surveys.forget([param])
            self._tasks[param] = survey

    def prepare(
        self,
        opt: OptimizerView,
        shape: Shape,
        params: list[Param],
        inputs: Inputs | None,
        numbers: dict[str, Any],
        skip: Tensor | None,
        ranks: Ranks,
    ) -> tuple[Tensor | None, Callable[[bool], None]]:
        """Adds the totals and the optimizer's state to `numbers`. A rank without `inputs` takes part too.

        Returns whether the step is skipped, and a function that puts the new state into the groups.
        """
        numbers.update(shape.numbers(opt))
        totals = torch.zeros(shape.sums, dtype=torch.float64, device="cpu")
        if inputs is not None and shape.sums:
            totals = self._own_totals(opt, params, inputs, numbers, ranks.copies)
        elif inputs is not None:
            device = self._tasks[params[0]].signature.device
            totals = torch.zeros(0, dtype=widest_float(device), device=device)
        stays = skip
        if ranks.groups:
            skips = totals.new_zeros(1) if skip is None else skip.to(totals).reshape(1)
            totals = torch.cat([totals, totals.new_full((1,), len(params)), skips])
            for group in ranks.groups:
                totals = group.all_reduce(totals, "sum")
            skip = None if skip is None else totals[-1] > 0
            stays = (totals[-2] == 0) | (totals[-1] > 0)
        values = totals.tolist() if totals.is_cpu else totals.unbind()
        numbers.update(zip(map(global_sums.total_name, range(shape.sums)), values, strict=False))
        groups = sorted({param.group for param in params}) or [0]
        new = self._renew(
            opt, shape, groups, totals.device, numbers | {"stays": 0 if stays is None else stays}
        )
        return skip, functools.partial(_publish, opt.groups, new)

    def _own_totals(
        self, opt: OptimizerView, params: list[Param], inputs: Inputs, numbers: Mapping[str, Any], copies: int
    ) -> Tensor:
        launch, arguments = self._surveys.prepare(params, inputs, lambda i: self._tasks[params[i]])
        results = launch.results_of(params, arguments, opt.applied_groups, numbers)
        places, shares = self._layout_of(opt, launch, results, copies)
        parts = results[places] * shares
        # In sequence, so that neither threads nor the zeros of absent weights change a bit.
        return parts.cumsum(0)[-1] if parts.is_cpu else parts.sum(0)

    def _layout_of(
        self, opt: OptimizerView, launch: Launch, like: Tensor, copies: int
    ) -> tuple[Tensor, Tensor]:
        """For each weight and sum, its place in the results, and the share that makes replicas count once."""
        if self._layout is None or self._layout[0] is not launch:
            places, shares, first = [], [], 0
            for task in (self._tasks[param] for device in launch.devices for param in device.params):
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

    def _renew(
        self,
        opt: OptimizerView,
        shape: Shape,
        groups: list[int],
        device: torch.device,
        numbers: Mapping[str, Any],
    ) -> dict[str, Any]:
        """The new value of each of the optimizer's slots, by one more program."""
        if not shape.slots:
            return {}
        program = _new_values(shape, widest_float(device))
        _check_options_agree(opt, program, groups)
        if self._writer is None or self._writer[0] != (program, groups[0], device):
            with torch.inference_mode(False):
                tensors: dict[Name, Tensor] = {
                    ("state", name): torch.zeros((), dtype=widest_float(device), device=device)
                    for name, _ in shape.slots
                }
            param = Param(next(iter(tensors.values())), groups[0], 0, "the optimizer")
            self._renewal = self._new_launches()
            self._writer = (program, groups[0], device), make_task(param, program, _NUMBER, tensors), tensors
        _, task, tensors = self._writer
        launch, arguments = self._renewal.prepare([task.param], Inputs.of([tensors]), lambda _: task)
        launch.run(arguments, opt.applied_groups, numbers)
        return {name: x.item() if x.is_cpu else x for (_, name), x in tensors.items()}


def _publish(groups: Sequence[dict[str, Any]], values: Mapping[str, Any], whole: bool) -> None:
    """A device's values stay there, in tensors that a CUDA graph can go on writing."""
    if not whole:
        return
    for name, value in values.items():
        if isinstance(value, Tensor):
            held = groups[0][name]
            fits = isinstance(held, Tensor) and (held.device, held.dtype) == (value.device, value.dtype)
            with torch.inference_mode(False):
                value = held.copy_(value) if fits else value.clone()
        for group in groups:
            group[name] = value


def ranks_for(sharding: Sequence[RankGroup], partners: Sequence[RankGroup]) -> Ranks:
    return Ranks(sharding, math.prod(each.size for each in sharding)) if sharding else Ranks(partners, 1)


def refuse_in_backward(name: str) -> NoReturn:
    raise ValueError(
        f"{name} sums over all weights before it moves any, and step_in_backward() frees each gradient as it "
        "comes. Use the ordinary step"
    )
