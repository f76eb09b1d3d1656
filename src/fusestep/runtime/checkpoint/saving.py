"""Our own checkpoint, and one for the peer's class."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...rule.option_values import plain
from ..launch.tensors import kind_fault
from ..options import FAMILY_KEY, HISTORY, VERSION_KEY
from ..params import Param
from ..weights.coded_state import CodedState
from ..weights.definition import OptimizerView, StateDict
from ..weights.install import conformed
from ..weights.master import compensation
from ..weights.plan import Plan, Planner
from ..weights.state import LOW_BITS, StateConverter, stored_codec, stored_codecs
from .distributed import Request, carriable
from .layout import Translation
from .pieces import whole
from .validation import missing_slots, zeroed_planner

_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "max_lr_snapshot"}


def _has_stale_low_bits(param: Param, state: Mapping[str, Any]) -> bool:
    """After a resize. A weight that is only parked, with state of its true shape, is left alone."""
    shapes = {key: x.shape for key, x in state.items() if isinstance(x, Tensor)}
    others = {shape for key, shape in shapes.items() if key not in LOW_BITS} | {param.tensor.shape}
    return param.tensor.numel() > 0 and any(shapes[key] not in others for key in shapes.keys() & LOW_BITS)


def _is_edited(param: Param, plan: Plan, least: Plan, state: Mapping[str, Any]) -> bool:
    """Whether the state would not load as it is."""
    stored = [stored_codecs(plan, codec, state) for codec in plan.codecs.values()]
    emptied = any(state.get(name, 0) is None for name in plan.slot_tensors)
    incomplete = any(stored) and missing_slots(plan, least, state)
    return bool(any(len(each) > 1 for each in stored) or emptied or incomplete) or _has_stale_low_bits(
        param, state
    )


def complete(
    opt: OptimizerView, params: Sequence[Param], request: Request | None, saved: dict[str, Any]
) -> None:
    """Turns what torch has packed into a checkpoint that loads, with `weights_only=True` too."""
    for group in saved["param_groups"]:
        group.update({key: plain(x) for key, x in group.items() if key not in ("params", "param_names")})
        # A device's tensor would follow the run, and `dcp.load` would write into it.
        group.update({name: float(group[name]) for name in opt.definition.shared_slots})
    for group in saved["param_groups"][:1]:
        if HISTORY in group or opt.settings.skip_spikes is not None:  # even an empty one replaces a later one
            recent = group.get(HISTORY, ())
            group[HISTORY] = [
                x for x in (recent.tolist() if torch.is_tensor(recent) else recent) if not math.isnan(x)
            ]
    planner, least = Planner(opt), zeroed_planner(opt)
    for param in params:
        state = saved["state"].get(param.index)
        state = dict(state) if isinstance(state, CodedState) else state
        # Distributed Checkpoint cannot load files that lack any key of any trainable weight.
        needed = request is not None and param.tensor.requires_grad
        if (state or needed) and kind_fault(param.tensor) is None:
            plan = planner.plan(param)
            least_plan = plan if needed else least.plan(param)
            if not state or _is_edited(param, plan, least_plan, state):
                state = dict(conformed(opt, param, plan, state or {}))
        if state is not None:
            saved["state"][param.index] = carriable(state) if request and request.whole else state


def _decoded(
    opt: OptimizerView, param: Param, plan: Plan, state: StateDict, low_bits: str | None
) -> StateDict:
    """A copy with every slot as ordinary floats of at least 32 bits, and with others' keys as they are."""
    converter = StateConverter(param, plan, opt.settings)
    result = {key: copy.deepcopy(x) for key, x in state.items() if key not in plan.own_keys}
    for name, codec in plan.codecs.items():
        if codec not in plan.averages and (old := stored_codec(plan, codec, state)):
            result[name] = converter.decode(state, old)
    if low_bits is not None and plan.low_bits is not None:
        result[low_bits] = compensation(converter, state)
    if opt.settings.shard_state is not None:  # the peer has whole weights, and so needs whole state
        return {key: whole(x, keep=True) for key, x in result.items()}
    return result


def for_peer(
    opt: OptimizerView, params: Sequence[Param], translation: Translation, saved: dict[str, Any]
) -> dict[str, Any]:
    ours = (VERSION_KEY, FAMILY_KEY, HISTORY, "weight_format", "state_format", *opt.settings.offload_key)
    groups = [{key: x for key, x in group.items() if key not in ours} for group in saved["param_groups"]]
    groups = copy.deepcopy(groups)
    planner, states = Planner(opt), {}
    for param in params:
        state = opt.state.get(param.tensor)
        # The peer creates the state of a weight that has not moved yet in its own way.
        # A count that only serves the rounding noise says nothing of that: it starts with a narrow format.
        if state and not (opt.definition.counts_steps and state.get("step", 1) == 0):
            decoded = _decoded(opt, param, planner.plan(param), dict(state), translation.peer_low_bits)
            states[param.index] = decoded
            # Unless they capture graphs, torch's classes keep it on the CPU, and would wait for a device.
            on_device = opt.groups[param.group]["capturable"] or opt.groups[param.group]["fused"]
            if isinstance(decoded.get("step"), torch.Tensor) and not on_device:
                decoded["step"] = decoded["step"].cpu()
    settings = {name: getattr(opt.settings, name) for name in opt.settings.names}
    for group in groups:
        # The peer has no multiplier, so ours goes into the rates.
        multiplier = group.pop("lr_multiplier") if opt.settings.apply_lr_multiplier else 1
        if multiplier != 1:
            for key in _RATES & group.keys():
                group[key] = None if group[key] is None else group[key] * multiplier
        translation.to_peer(group, [states[i] for i in group["params"] if i in states], settings)
    others = {key: copy.deepcopy(x) for key, x in opt.state.items() if not isinstance(key, Tensor)}
    return {"state": {index: x for index, x in states.items() if x} | others, "param_groups": groups}
