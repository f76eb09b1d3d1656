"""Loads a checkpoint. New groups and state are built aside, so an error leaves the optimizer as it was."""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..members import Member
from ..options import FAMILY_KEY, VERSION_KEY
from ..ranks.shards import is_dtensor
from ..weights.average import AVERAGE, COUNT
from ..weights.definition import Group, Live, StateDict
from ..weights.install import conformed, install
from ..weights.plan import Plan, Planner
from . import bitsandbytes, distributed, slots
from .distributed import Request
from .groups import merged_group
from .layout import Translation

_WAY_OUT = "optimizer.load_distributed_checkpoint() loads whatever the files hold"
_NO_AVERAGE = (
    "The checkpoint's average of the weights is not loaded. To keep it, pass ema_decay to the optimizer."
)


def _check_structure(live: Live, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)}")
    if len(saved["param_groups"]) != len(live.groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    if not all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"]):
        raise ValueError("a parameter group of the checkpoint lacks its 'params'")


def _check_own_piece(member: Member, plan: Plan, state: StateDict) -> None:
    """A pickled DTensor holds one rank's piece, and a mesh that remembers that rank's place."""
    mesh: Any = plan.geometry.shard.mesh
    for value in filter(is_dtensor, state.values()):
        here = list(mesh.get_coordinate() or ()) if mesh is not None and mesh == value.device_mesh else None
        split = any(not placement.is_replicate() for placement in value.placements)
        if here is not None and split and here != list(value.device_mesh.get_coordinate() or ()):
            raise ValueError(
                f"the checkpoint holds another rank's piece of the state of {member.label}. Have each rank "
                "save and load its own file, or use torch.distributed.checkpoint's get_state_dict, with "
                "full_state_dict=True for one file. With accelerate, save by "
                "fusestep.compat.accelerate.save_state"
            )


def _copied(value: Any, member: Member) -> Any:
    """A wrapper's own entry, which goes to its weight's device as in torch."""
    if isinstance(value, Tensor) and not is_dtensor(value):
        return value.detach().to(member.param.device if value.ndim else value.device, copy=True)
    return copy.deepcopy(value)


class _StateLoader:
    def __init__(self, live: Live, request: Request | None) -> None:
        self._live, self._request = live, request
        self._planner, self._least = Planner(live), slots.least_planner(live)

    def load(self, member: Member, state: Mapping[str, Any], source: Group) -> StateDict:
        state = {key: x for key, x in state.items() if x is not None}
        by_template = self._request is not None and self._request.by_template and member.param.requires_grad
        if not (state or by_template):
            return {}
        plan = self._planner.plan(member)
        state = distributed.as_stored(plan, state, member)
        if FAMILY_KEY in source and COUNT in state and COUNT not in plan.codecs:
            # Kept, it would go stale, and a later run would take it up as if it were current.
            warnings.warn(_NO_AVERAGE, stacklevel=1)
            state = {key: x for key, x in state.items() if key not in (AVERAGE, COUNT)}
        state = self._live.definition.state_from_peer(state, source) if state else state
        if FAMILY_KEY not in source:
            slots.check_not_anothers(member, plan, state)
        others = {key: _copied(x, member) for key, x in state.items() if key not in plan.own_keys}
        if by_template and (missing := slots.missing_slots(plan, plan, state)):
            raise ValueError(
                f"the loaded state for {member.label} lacks {missing}: dcp.load reads only the keys that the "
                f"new optimizer has. {_WAY_OUT}"
            )
        if len(others) == len(state) and (FAMILY_KEY in source or not slots.missing_slots(plan, plan, {})):
            return others
        self._check_complete(member, plan, state, source)
        _check_own_piece(member, plan, state)
        result = conformed(self._live, member, plan, state, copy=True)
        built_in = self._live.definition.rule.__module__.startswith("fusestep.")
        slots.check_values(member, plan, dict(result), built_in)
        result.update(others)
        return result

    def _check_complete(self, member: Member, plan: Plan, state: StateDict, source: Group) -> None:
        if not (missing := slots.missing_slots(plan, self._least.plan(member), state)):
            return
        earlier = slots.plans_with_one_flag_off(self._live, member) if source.get(VERSION_KEY) == 1 else ()
        if all(slots.missing_slots(plan, least, state) for least in earlier):
            raise ValueError(
                f"the checkpoint's state for {member.label} lacks {missing}: "
                "it is truncated, or another optimizer's"
            )


def load(
    live: Live,
    members: Sequence[Member],
    translation: Translation,
    saved: Mapping[str, Any],
    request: Request | None,
) -> None:
    if request is not None and request.whole:
        saved = distributed.received(saved, request)
    _check_structure(live, saved)
    sources, foreign = saved["param_groups"], bitsandbytes.reader(saved, live.defaults[FAMILY_KEY])
    sources = list(map(foreign.group, sources)) if foreign else sources
    groups = [merged_group(live, translation, *pair) for pair in zip(live.groups, sources, strict=True)]
    keys = list(itertools.chain.from_iterable(group["params"] for group in sources))
    # A wrapper may keep entries of its own beside those of the weights.
    strays = {key: saved["state"][key] for key in sorted(saved["state"].keys() - set(keys), key=str)}
    if lost := [str(key) for key in strays if type(key) in set(map(type, keys))]:
        raise ValueError(f"the checkpoint has state for {lost}, which are in none of its groups")

    loader, states = _StateLoader(live._replace(groups=groups), request), {}
    for member in members:
        state = saved["state"].get(keys[member.index])
        if state is not None and not isinstance(state, Mapping):
            raise ValueError(f"the checkpoint's state for {member.label} is a {type(state).__name__}")
        state = distributed.fetched(state or {})
        state = foreign.state(state, member) if foreign and state else state
        states[member] = loader.load(member, state, sources[member.group])
    strays = copy.deepcopy(distributed.fetched(strays))

    for held, group in zip(live.groups, groups, strict=True):
        held.update(group)
    live.state.clear()
    live.state.update(strays)
    for member, state in states.items():
        install(live, member.param, state)
