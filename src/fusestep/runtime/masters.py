"""Hands out the master weights and their averages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .notes import add_note
from .params import Param
from .ranks.shards import local, on_its_mesh
from .ranks.wrappers import inside
from .step.interrupts import interrupts_put_off
from .weights.average import AVERAGE, COUNT
from .weights.chunks import fill
from .weights.definition import OptimizerView
from .weights.install import conformed
from .weights.master import join_master, widened
from .weights.plan import Plan, Planner
from .weights.stash import Stash
from .weights.state import StateConverter


def check_averages(opt: OptimizerView, action: str) -> None:
    if opt.settings.ema_decay is None:
        raise ValueError(f"{action} needs an EMA of the weights. Build {opt.definition.name} with ema_decay")


def _has_average(opt: OptimizerView, param: Param) -> bool:
    return not is_passive(param.tensor) and opt.state.get(param.tensor, {}).get(AVERAGE) is not None


def master_of(opt: OptimizerView, param: Param, planner: Planner, average: bool) -> Tensor:
    """A new tensor of at least fp32, split as the weight is. A weight without an average is its own."""
    if is_passive(param.tensor):
        return widened(param.tensor)
    plan, state = planner.plan(param), opt.state.get(param.tensor, {})
    master = join_master(StateConverter(param, plan, opt.settings), state)
    if average and _has_average(opt, param):
        _write_average(opt, param, plan, local(master))
    return master


def _write_average(opt: OptimizerView, param: Param, plan: Plan, target: Tensor) -> None:
    """`target` holds the weight, and keeps it where the average is unused, as after a load or a skip."""
    state = conformed(opt, param, plan, opt.state[param.tensor])
    average = (
        on_its_mesh(state[AVERAGE]).full_tensor() if plan.geometry.shard.kind == "rows" else state[AVERAGE]
    )

    def choose(own: Tensor, averaged: Tensor) -> Tensor:
        averaged = averaged.to(own.device)
        return torch.where((state[COUNT] == 0) & (averaged == 0), own, averaged)

    fill(target, target, local(average), by=choose)


def _values(param: Param) -> Tensor:
    values: Tensor = inside(local(param.tensor)).data
    return values


@contextlib.contextmanager
def averages_in_place(
    opt: OptimizerView, params: Sequence[Param], changed: Callable[[Sequence[Param]], None]
) -> Iterator[None]:
    """Only the weights change, after which `changed` is called. Their low bits stay in the state.

    The weights are set aside, and not swapped with the averages, which an edit of the model would then ruin.
    """
    planner, params = Planner(opt), [param for param in params if _has_average(opt, param)]

    def announce() -> None:
        torch.autograd.graph.increment_version(
            [x for each in params for x in (each.tensor, local(each.tensor))]
        )
        changed(params)

    with contextlib.closing(Stash()) as stash:
        try:
            copies = [stash.copy_of(_values(param)) for param in params]
        except OSError as error:
            add_note(error, "ema_weights() keeps the weights in a temporary file. TMPDIR picks its folder.")
            raise
        try:
            for param in params:
                _write_average(opt, param, planner.plan(param), _values(param))
            announce()
            yield
        finally:
            with interrupts_put_off():
                for param, own in zip(params, copies, strict=True):
                    fill(_values(param), own)
                announce()
