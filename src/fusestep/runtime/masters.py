"""Hands out the master weights and their averages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .params import Param
from .ranks.shards import local
from .ranks.wrappers import inside
from .step.interrupts import interrupts_put_off
from .weights.average import AVERAGE, COUNT
from .weights.definition import OptimizerView
from .weights.install import conformed
from .weights.master import join_master, widened
from .weights.plan import Planner
from .weights.state import StateConverter


def check_averages(opt: OptimizerView, action: str) -> None:
    if opt.settings.ema_decay is None:
        raise ValueError(f"{action} needs an average. Build {opt.definition.name} with ema_decay")


def _has_average(opt: OptimizerView, param: Param) -> bool:
    return not is_passive(param.tensor) and opt.state.get(param.tensor, {}).get(AVERAGE) is not None


def master_of(opt: OptimizerView, param: Param, planner: Planner, average: bool) -> Tensor:
    """A new tensor of at least fp32, split as the weight is. A weight without an average is its own."""
    if is_passive(param.tensor):
        return widened(param.tensor)
    plan, state = planner.plan(param), opt.state.get(param.tensor, {})
    master = join_master(StateConverter(param, plan, opt.settings), state)
    if average and _has_average(opt, param):
        state = conformed(opt, param, plan, state)
        whole = state[AVERAGE].full_tensor() if plan.geometry.shard.kind == "rows" else state[AVERAGE]
        unused = (state[COUNT] == 0) & (local(whole) == 0)  # as after a load, or a skip on a device
        local(master).copy_(torch.where(unused, local(master), local(whole)))
    return master


def _write(tensor: Tensor, values: Tensor) -> None:
    inside(local(tensor)).data.copy_(values)
    torch.autograd.graph.increment_version([tensor, local(tensor)])


@contextlib.contextmanager
def averages_in_place(
    opt: OptimizerView, params: Sequence[Param], changed: Callable[[Sequence[Param]], None]
) -> Iterator[None]:
    """Only the weights change, after which `changed` is called. Their low bits stay in the state."""
    planner, params = Planner(opt), [param for param in params if _has_average(opt, param)]
    tensors = [param.tensor for param in params]
    own = [inside(local(tensor)).data.clone() for tensor in tensors]
    try:
        for param in params:
            _write(param.tensor, local(master_of(opt, param, planner, average=True)))
        changed(params)
        yield
    finally:
        with interrupts_put_off():
            for tensor, values in zip(tensors, own, strict=True):
                _write(tensor, values)
            changed(params)
