"""Hands out the master weights and their averages."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .members import Member
from .ranks.gathered import drop_gathered_weights
from .ranks.shards import local
from .ranks.wrappers import inside
from .step.interrupts import interrupts_put_off
from .weights.average import AVERAGE, COUNT
from .weights.definition import Live
from .weights.install import conformed
from .weights.master import join_master, widened
from .weights.plan import Planner
from .weights.state import StateConverter


def check_averages(live: Live, action: str) -> None:
    if live.settings.ema_decay is None:
        raise ValueError(f"{action} needs an average. Build {live.definition.name} with ema_decay")


def _has_average(live: Live, member: Member) -> bool:
    return not is_passive(member.param) and live.state.get(member.param, {}).get(AVERAGE) is not None


def master_of(live: Live, member: Member, planner: Planner, average: bool) -> Tensor:
    """A new tensor of at least fp32, split as the weight is. A weight without an average is its own."""
    if is_passive(member.param):
        return widened(member.param)
    plan, state = planner.plan(member), live.state.get(member.param, {})
    master = join_master(StateConverter(member, plan, live.settings), state)
    if average and _has_average(live, member):
        state = conformed(live, member, plan, state)
        whole = state[AVERAGE].full_tensor() if plan.geometry.shard.kind == "rows" else state[AVERAGE]
        unused = (state[COUNT] == 0) & (local(whole) == 0)  # as after a load, or a skip on a device
        local(master).copy_(torch.where(unused, local(master), local(whole)))
    return master


def _write(param: Tensor, values: Tensor) -> None:
    inside(local(param)).data.copy_(values)
    torch.autograd.graph.increment_version([param, local(param)])


@contextlib.contextmanager
def averages_in_place(live: Live, members: Sequence[Member]) -> Iterator[None]:
    """Only the weights change. Their low bits stay in the state, and fit again afterwards."""
    planner, members = Planner(live), [member for member in members if _has_average(live, member)]
    params = [member.param for member in members]
    own = [inside(local(param)).data.clone() for param in params]
    try:
        drop_gathered_weights(params)
        for member in members:
            _write(member.param, local(master_of(live, member, planner, average=True)))
        yield
    finally:
        with interrupts_put_off():
            for param, values in zip(params, own, strict=True):
                _write(param, values)
            drop_gathered_weights(params)
