"""Makes a weight's state aside, and puts it into the optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.state import BLOCK_FORMATS
from ..params import Param
from ..ranks.shards import local
from .average import with_fitting_count
from .coded_state import CodedState
from .definition import OptimizerView, StateDict
from .master import awaits_the_weight, take_in_low_bits
from .memory import zeros
from .plan import Plan, Planner
from .state import StateConverter


def conformed(
    opt: OptimizerView,
    param: Param,
    plan: Plan,
    state: Mapping[str, Any],
    copy: bool = False,
    after_copy: Callable[[Any, Tensor], None] | None = None,
) -> StateDict:
    """`state` with each slot in its format, place and split, and every slot in use present."""
    group = opt.groups[param.group]
    state = opt.definition.state_from_peer(dict(state), group) if state else state
    state = with_fitting_count(state) if plan.averages else state
    usual = plan.zeros is not None and not torch.is_inference_mode_enabled() and param.tensor.is_contiguous()
    if usual and not state:
        result = {key: zeros(shape, None, dtype, plan.device) for key, shape, dtype in plan.zeros or ()}
    else:
        result = StateConverter(param, plan, opt.settings, after_copy).conform(state, group, copy)
    if plan.in_blocks:
        result = CodedState(result)
        result.bind(param, plan, opt.settings)
    return result


def ready_for_a_step(opt: OptimizerView, param: Param, plan: Plan, state: Mapping[str, Any]) -> StateDict:
    """`conformed`, once the weight has taken in the low bits that a checkpoint had for it."""
    if state and awaits_the_weight(param.tensor, state):
        with torch.inference_mode(False):  # state made in it could not be written afterwards
            state = take_in_low_bits(StateConverter(param, plan, opt.settings), state)
    return conformed(opt, param, plan, state)


def replaced_bytes(old: Mapping[str, Any], new: Mapping[str, Any]) -> int:
    """What installing `new` would free on this rank."""
    kept = set(map(id, new.values()))
    return sum(
        local(x).nbytes
        for x in old.values()
        if isinstance(x, Tensor) and not x.is_sparse and id(x) not in kept
    )


def install(opt: OptimizerView, tensor: Tensor, state: StateDict) -> None:
    """Replaces a weight's state, if possible in the dictionary that others may be holding."""
    held = opt.state.get(tensor)
    if held is None or (isinstance(state, CodedState) and not isinstance(held, CodedState)):
        if state:
            opt.state[tensor] = state
    elif isinstance(held, CodedState):
        held.replace_with(state)
    else:
        held.update(state)
        for key in held.keys() - state.keys():
            del held[key]


def make_codes_readable(opt: OptimizerView, params: Sequence[Param]) -> None:
    """After unpickling, which leaves plain dictionaries."""
    planner, samples = Planner(opt), any(slot.every > 1 for slot in opt.definition.slots.values())
    for param in params:
        state = opt.state.get(param.tensor)
        if state and (samples or opt.groups[param.group]["state_format"] in BLOCK_FORMATS):
            coded = opt.state[param.tensor] = CodedState(state)
            coded.bind(param, planner.plan(param), opt.settings)
