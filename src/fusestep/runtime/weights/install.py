"""Makes a weight's state aside, and puts it into the optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats.state import BLOCK_FORMATS
from ..members import Member
from .average import with_fitting_count
from .coded_state import CodedState
from .definition import Live, StateDict
from .plan import Plan, Planner
from .state import StateConverter


def conformed(
    live: Live, member: Member, plan: Plan, state: Mapping[str, Any], copy: bool = False
) -> StateDict:
    """`state` with each slot in its format, place and split, and every slot in use present."""
    group = live.groups[member.group]
    state = live.definition.state_from_peer(dict(state), group) if state else state
    state = with_fitting_count(state) if plan.averages else state
    result = StateConverter(member, plan, live.settings).conform(state, group, copy)
    if plan.in_blocks:
        result = CodedState(result)
        result.bind(member, plan, live.settings)
    return result


def install(live: Live, param: Tensor, state: StateDict) -> None:
    """Replaces a weight's state, if possible in the dictionary that others may be holding."""
    held = live.state.get(param)
    if held is None or (isinstance(state, CodedState) and not isinstance(held, CodedState)):
        if state:
            live.state[param] = state
    elif isinstance(held, CodedState):
        held.replace_with(state)
    else:
        held.update(state)
        for key in held.keys() - state.keys():
            del held[key]


def make_codes_readable(live: Live, members: Sequence[Member]) -> None:
    """After unpickling, which leaves plain dictionaries."""
    planner = Planner(live)
    for member in members:
        state = live.state.get(member.param)
        if state and live.groups[member.group]["state_format"] in BLOCK_FORMATS:
            coded = live.state[member.param] = CodedState(state)
            coded.bind(member, planner.plan(member), live.settings)
