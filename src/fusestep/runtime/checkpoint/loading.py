"""Loads a checkpoint. New groups and state are built aside, so an error leaves the optimizer as it was."""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..options import FAMILY_KEY, VERSION_KEY
from ..params import Param
from ..ranks.shards import is_dtensor
from ..weights.average import AVERAGE, COUNT
from ..weights.definition import Group, OptimizerView, StateDict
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


def _check_structure(opt: OptimizerView, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)}")
    if len(saved["param_groups"]) != len(opt.groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    if not all(isinstance(group, Mapping) and "params" in group for group in saved["param_groups"]):
        raise ValueError("a parameter group of the checkpoint lacks its 'params'")


def _check_own_piece(param: Param, plan: Plan, state: StateDict) -> None:
    """A pickled DTensor holds one rank's piece, and a mesh that remembers that rank's place."""
    mesh: Any = plan.geometry.shard.mesh
    for value in filter(is_dtensor, state.values()):
        here = list(mesh.get_coordinate() or ()) if mesh is not None and mesh == value.device_mesh else None
        split = any(not placement.is_replicate() for placement in value.placements)
        if here is not None and split and here != list(value.device_mesh.get_coordinate() or ()):
            raise ValueError(
                f"the checkpoint holds another rank's piece of the state of {param.label}. Have each rank "
                "save and load its own file, or use torch.distributed.checkpoint's get_state_dict, with "
                "full_state_dict=True for one file. With accelerate, save by "
                "fusestep.compat.accelerate.save_state"
            )


def _copied(value: Any, param: Param) -> Any:
    """A wrapper's own entry, which goes to its weight's device as in torch."""
    if isinstance(value, Tensor) and not is_dtensor(value):
        return value.detach().to(param.tensor.device if value.ndim else value.device, copy=True)
    return copy.deepcopy(value)


class _StateLoader:
    def __init__(self, opt: OptimizerView, request: Request | None) -> None:
        self._opt, self._request = opt, request
        self._planner, self._least = Planner(opt), slots.least_planner(opt)

    def load(self, param: Param, state: Mapping[str, Any], source: Group) -> StateDict:
        state = {key: x for key, x in state.items() if x is not None}
        by_template = self._request is not None and self._request.by_template and param.tensor.requires_grad
        if not (state or by_template):
            return {}
        plan = self._planner.plan(param)
        state = distributed.as_stored(plan, state, param)
        if FAMILY_KEY in source and COUNT in state and COUNT not in plan.codecs:
            # Kept, it would go stale, and a later run would take it up as if it were current.
            warnings.warn(_NO_AVERAGE, stacklevel=1)
            state = {key: x for key, x in state.items() if key not in (AVERAGE, COUNT)}
        state = self._opt.definition.state_from_peer(state, source) if state else state
        if FAMILY_KEY not in source:
            slots.check_not_anothers(param, plan, state)
        others = {key: _copied(x, param) for key, x in state.items() if key not in plan.own_keys}
        if by_template and (missing := slots.missing_slots(plan, plan, state)):
            raise ValueError(
                f"the loaded state for {param.label} lacks {missing}: dcp.load reads only the keys that the "
                f"new optimizer has. {_WAY_OUT}"
            )
        if len(others) == len(state) and (FAMILY_KEY in source or not slots.missing_slots(plan, plan, {})):
            return others
        self._check_complete(param, plan, state, source)
        _check_own_piece(param, plan, state)
        result = conformed(self._opt, param, plan, state, copy=True)
        built_in = self._opt.definition.rule.__module__.startswith("fusestep.")
        slots.check_values(param, plan, dict(result), built_in)
        result.update(others)
        return result

    def _check_complete(self, param: Param, plan: Plan, state: StateDict, source: Group) -> None:
        if not (missing := slots.missing_slots(plan, self._least.plan(param), state)):
            return
        earlier = slots.plans_with_one_flag_off(self._opt, param) if source.get(VERSION_KEY) == 1 else ()
        if all(slots.missing_slots(plan, least, state) for least in earlier):
            raise ValueError(
                f"the checkpoint's state for {param.label} lacks {missing}: "
                "it is truncated, or another optimizer's"
            )


def load(
    opt: OptimizerView,
    params: Sequence[Param],
    translation: Translation,
    saved: Mapping[str, Any],
    request: Request | None,
) -> None:
    if request is not None and request.whole:
        saved = distributed.received(saved, request)
    _check_structure(opt, saved)
    sources, foreign = saved["param_groups"], bitsandbytes.reader(saved, opt.defaults[FAMILY_KEY])
    sources = list(map(foreign.group, sources)) if foreign else sources
    groups = [merged_group(opt, translation, *pair) for pair in zip(opt.groups, sources, strict=True)]
    keys = list(itertools.chain.from_iterable(group["params"] for group in sources))
    # A wrapper may keep entries of its own beside those of the weights.
    strays = {key: saved["state"][key] for key in sorted(saved["state"].keys() - set(keys), key=str)}
    if lost := [str(key) for key in strays if type(key) in set(map(type, keys))]:
        raise ValueError(f"the checkpoint has state for {lost}, which are in none of its groups")

    loader, states = _StateLoader(opt._replace(groups=groups), request), {}
    for param in params:
        state = saved["state"].get(keys[param.index])
        if state is not None and not isinstance(state, Mapping):
            raise ValueError(f"the checkpoint's state for {param.label} is a {type(state).__name__}")
        state = distributed.fetched(state or {})
        state = foreign.state(state, param) if foreign and state else state
        states[param] = loader.load(param, state, sources[param.group])
    strays = copy.deepcopy(distributed.fetched(strays))

    for held, group in zip(opt.groups, groups, strict=True):
        held.update(group)
    opt.state.clear()
    opt.state.update(strays)
    for param, state in states.items():
        install(opt, param.tensor, state)
