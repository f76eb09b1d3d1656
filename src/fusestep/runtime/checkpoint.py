"""Saves and loads an optimizer. A checkpoint is torch's: plain tensors and numbers."""

import copy
import dataclasses
import itertools
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .members import Member
from .options import SETTING_NAMES
from .weights.definition import Group, Live, StateDict
from .weights.plan import Plan, Planner
from .weights.state import LOW_BITS, StateConverter, conformed, stored_codec

FORMAT_VERSION = 1
VERSION_KEY, FAMILY_KEY = "fusestep_version", "fusestep_optimizer"
# These describe this optimizer, not the training run, so a checkpoint does not change them.
_KEPT = ("params", "weight_format", "state_format", "foreach", "fused", "capturable", "differentiable")
_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "max_lr_snapshot"}
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale"}
# Options that tell apart peers whose state has the same keys.
_TELLING_KEYS = {
    "amsgrad",
    "maximize",
    "trust_clip",
    "trust_coeff",
    "wd_ratio",
    "lr_in_momentum",
    "ns_steps",
    "dampening",
}


class Translation(NamedTuple):
    """How an optimizer's class reads and writes groups. `fusestep.Optimizer` describes each."""

    check_group: Callable[[Group], None]
    group_from_peer: Callable[[dict[str, Any]], dict[str, Any]]
    to_peer: Callable[[dict[str, Any], list[StateDict], Mapping[str, Any]], None]


def fill_for_distributed_checkpoint(live: Live, members: Sequence[Member], saved: dict[str, Any]) -> None:
    """Distributed Checkpoint cannot load a checkpoint that lacks the state of any trainable weight."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    if "torch.distributed.checkpoint.state_dict" not in callers:
        return
    planner = Planner(live)
    for member in members:
        if member.param.requires_grad and not saved["state"].get(member.index):
            saved["state"][member.index] = conformed(live, member, planner.plan(member), {})


def for_peer(
    live: Live, members: Sequence[Member], translation: Translation, saved: dict[str, Any]
) -> dict[str, Any]:
    ours = (VERSION_KEY, FAMILY_KEY, "weight_format", "state_format")
    groups = [{key: x for key, x in group.items() if key not in ours} for group in saved["param_groups"]]
    groups = copy.deepcopy(groups)
    planner, states = Planner(live), {}
    for member in members:
        state = live.state.get(member.param)
        # The peer creates the state of a weight that has not moved yet in its own way.
        if state and state.get("step", 1) != 0:
            states[member.index] = StateConverter(member, planner.plan(member), live.settings).decoded(state)
    settings = {field.name: getattr(live.settings, field.name) for field in dataclasses.fields(live.settings)}
    for group in groups:
        multiplier = group.pop("lr_multiplier")  # the peer has none, so it goes into the rates
        for key in _RATES & group.keys() if multiplier != 1 else ():
            group[key] = group[key] * multiplier
        translation.to_peer(group, [states[i] for i in group["params"] if i in states], settings)
    return {"state": {index: state for index, state in states.items() if state}, "param_groups": groups}


def _numeric(group: Mapping[str, Any]) -> set[str]:
    kinds = (numbers.Real, Tensor, tuple)
    return {key for key, x in group.items() if isinstance(x, kinds) and not isinstance(x, bool)}


def _merged_group(defaults: Group, translation: Translation, live: Group, saved: Group) -> dict[str, Any]:
    version = saved.get(VERSION_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"the checkpoint's format version is {version!r}, which no fusestep has written")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, and this fusestep reads up to {FORMAT_VERSION}. "
            "Upgrade fusestep"
        )
    family = defaults[FAMILY_KEY]
    if saved.get(FAMILY_KEY, family) != family:
        raise ValueError(f"the checkpoint is another optimizer's: {saved[FAMILY_KEY]}, not {family}")
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    options = translation.group_from_peer(copy.deepcopy(dict(saved)))
    foreign = _numeric(options) - live.keys() - _SCHEDULER_KEYS - set(SETTING_NAMES)
    lacking = _numeric(defaults) - options.keys() - {"lr_multiplier", VERSION_KEY}
    if FAMILY_KEY not in saved and foreign and lacking:
        raise ValueError(
            f"the checkpoint is another optimizer's: it has {sorted(foreign)}, "
            f"where {family} has {sorted(lacking)}"
        )
    if FAMILY_KEY not in saved and (telling := sorted(options.keys() & _TELLING_KEYS - live.keys())):
        raise ValueError(f"the checkpoint is another optimizer's: it has {telling}, which {family} lacks")
    merged = dict(live) | {
        key: x for key, x in options.items() if key not in (*_KEPT, *SETTING_NAMES, VERSION_KEY)
    }
    # A scheduler's rounding can end just below zero, and that run must still resume.
    lr = merged.get("lr")
    try:
        translation.check_group(merged | {"lr": 0.0} if isinstance(lr, float) and -1e-12 < lr < 0 else merged)
    except TypeError as error:
        raise ValueError(
            f"the checkpoint has an option of a type that {family} does not take: {error}"
        ) from error
    return merged


def _without_numbers(value: Any) -> Any:
    return 0.0 if isinstance(value, numbers.Real | Tensor) and not isinstance(value, bool) else value


def _check_slots(member: Member, state: StateDict, plan: Plan, least: Plan, ours: bool, counts: bool) -> None:
    """`least` is the plan with every number at zero: a slot such as momentum's may still be to come."""
    stored = {name: old for name, codec in plan.codecs.items() if (old := stored_codec(plan, codec, state))}
    needed = {name for name in least.trace.state if name != "step"} | ({"step"} if counts else set())
    if missing := sorted(needed - stored.keys()):
        raise ValueError(
            f"the checkpoint's state for {member.label} lacks {missing}: "
            "it is truncated, or another optimizer's"
        )
    known = {*plan.codecs, *LOW_BITS}
    if not ours and (unknown := sorted(state.keys() - known)):
        raise ValueError(f"the checkpoint is another optimizer's: its state for {member.label} has {unknown}")


def load(live: Live, members: Sequence[Member], translation: Translation, saved: Mapping[str, Any]) -> None:
    """Builds all new groups and state aside, so that an error leaves the optimizer as it was."""
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)}")
    if len(saved["param_groups"]) != len(live.groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    if not all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"]):
        raise ValueError("a parameter group of the checkpoint lacks its 'params'")
    groups = [
        _merged_group(live.defaults, translation, *pair)
        for pair in zip(live.groups, saved["param_groups"], strict=True)
    ]
    keys = list(itertools.chain.from_iterable(group["params"] for group in saved["param_groups"]))
    if stray := saved["state"].keys() - set(keys):
        raise ValueError(
            f"the checkpoint has state for {sorted(map(str, stray))}, which are in none of its groups"
        )

    loaded, definition = live._replace(groups=groups), live.definition
    zeroed = [group | {name: _without_numbers(group[name]) for name in live.defaults} for group in groups]
    planner, least_planner = Planner(loaded), Planner(live._replace(groups=zeroed))
    states = {}
    for member in members:
        state = saved["state"].get(keys[member.index])
        if state is not None and not isinstance(state, Mapping):
            raise ValueError(f"the checkpoint's state for {member.label} is a {type(state).__name__}")
        if state := {key: x for key, x in (state or {}).items() if x is not None}:
            source, plan = saved["param_groups"][member.group], planner.plan(member)
            state = definition.state_from_peer(state, source)
            least = least_planner.plan(member)
            _check_slots(member, state, plan, least, FAMILY_KEY in source, definition.counts_steps)
            states[member] = conformed(loaded, member, plan, state, copy=True)

    for held, group in zip(live.groups, groups, strict=True):
        held.update(group)
    live.state.clear()
    for member, state in states.items():
        live.install(member.param, state)
