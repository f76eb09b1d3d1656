"""Refuses a checkpoint that cannot be installed, or cannot be right. It changes nothing."""

import math
import numbers
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.state import Blocked
from ...rule.option_values import plain
from ..options import (
    FAMILY_KEY,
    HISTORY,
    PER_WEIGHT_LIMIT,
    check_non_negative,
    check_number,
    check_per_weight_limit,
)
from ..params import Param
from ..ranks.shards import local
from ..weights import average
from ..weights.chunks import Lazy, anywhere
from ..weights.definition import Group, OptimizerView, StateDict
from ..weights.plan import Plan, Planner
from ..weights.state import StateConverter, stored_codec, stored_codecs
from .layout import Checkpoint, Translation
from .pieces import is_piece

_NO_AVERAGE = (
    "The checkpoint's EMA of the weights is not loaded. To keep it, pass ema_decay to the optimizer."
)


def validate(
    opt: OptimizerView, params: Sequence[Param], translation: Translation, checkpoint: Checkpoint
) -> None:
    for group in checkpoint.groups:
        _check_options(opt, translation, group, ours=checkpoint.version is not None)
    opt = opt._replace(groups=checkpoint.groups)
    planner, least, drops_average = Planner(opt), zeroed_planner(opt), False
    for param in params:
        state = checkpoint.state_of(param)
        needs_every_slot = checkpoint.has_every_slot and param.tensor.requires_grad
        if not (state or needs_every_slot):
            continue
        plan = planner.plan(param)
        if checkpoint.version is None:
            _check_is_the_peers(param, plan, state, translation)
        if needs_every_slot and (missing := missing_slots(plan, plan, state)):
            raise ValueError(
                f"the loaded state for {param.label} lacks {missing}: dcp.load reads only the keys that it "
                "is asked for. optimizer.load_distributed_checkpoint() loads whatever the files hold"
            )
        # In a checkpoint of ours, a weight that has not stepped may still have a wrapper's entries.
        stepped = holds_slots(plan, state) or (checkpoint.version is None and bool(state))
        if stepped and (missing := missing_slots(plan, least.plan(param), state)):
            raise ValueError(
                f"the checkpoint's state for {param.label} lacks {missing}: "
                "it is truncated, or another optimizer's"
            )
        _check_own_piece(param, plan, state)
        StateConverter(param, plan, opt.settings).check(state)
        _check_values(param, plan, state)
        drops_average |= bool(unwanted_average(plan, checkpoint, state))
        del state  # before the next weight's is read
    if drops_average:
        warnings.warn(_NO_AVERAGE, stacklevel=1)


# Options.


def _check_options(opt: OptimizerView, translation: Translation, group: dict[str, Any], ours: bool) -> None:
    for name in opt.definition.shared_slots:
        if not isinstance(plain(group[name]), numbers.Real):
            raise ValueError(f"the checkpoint has {group[name]!r} for {name!r}, which is a number")
    check_per_weight_limit(group, opt.settings)
    if not (torch.is_tensor(history := group.get(HISTORY, ())) or _are_norms(history)):
        raise ValueError(f"the checkpoint has {history!r} for {HISTORY!r}, which is a list of norms")
    # A schedule can end below zero, by rounding or by running past its end.
    lr = group.get("lr")
    if isinstance(lr, float) and lr < 0 and (lr > -1e-12 or "initial_lr" in group):
        group = group | {"lr": 0.0}
    try:
        if ours:
            _check_own_options(opt.defaults, translation, group)
        else:
            translation.check_group(group)
    except TypeError as error:
        raise ValueError(
            f"the checkpoint has an option of a type that {opt.defaults[FAMILY_KEY]} does not take: {error}"
        ) from error


def _check_own_options(defaults: Group, translation: Translation, group: Group) -> None:
    """A run may move its options out of the constructor's ranges, and must resume all the same.

    Betas and epsilons are the exception: no run survives a step with those out of range.
    """
    for name, default in defaults.items():
        value, default = group.get(name, default), plain(default)
        check_number(name, value)
        if isinstance(value, str) and isinstance(default, numbers.Real | tuple):
            raise ValueError(f"Invalid {name}: {value!r}")
        if _is_numbers(default) and _is_numbers(value) and len(value) != len(default):
            raise ValueError(f"Invalid {name}: {value!r}. It holds {len(default)} numbers")
    check_non_negative(group, ["lr"] if group.get("lr") is not None else [])
    vital = {name: group[name] for name in defaults if name in group and re.search(r"(^|_)(beta|eps)", name)}
    rate = {"lr": 0.0} if defaults.get("lr", 0) is None else {}  # a class may leave lr to the groups
    translation.check_group({**defaults, **rate, **vital})


def _are_norms(values: Any) -> bool:
    return isinstance(values, tuple | list) and all(
        isinstance(x, int | float) and 0 <= x < math.inf for x in values
    )


def _is_numbers(option: Any) -> bool:
    return isinstance(option, tuple | list) and not any(isinstance(each, tuple | list) for each in option)


# Which slots a weight's state has.


def holds_slots(plan: Plan, state: Mapping[str, Any]) -> bool:
    return not plan.own_keys.isdisjoint(state.keys())


def zeroed_planner(opt: OptimizerView) -> Planner:
    """Plans with every number at zero. A run that has yet to raise its momentum has no slot for it."""

    def zeroed(value: Any) -> Any:
        return 0.0 if isinstance(value, numbers.Real | Tensor) and not isinstance(value, bool) else value

    names = opt.defaults.keys() - {PER_WEIGHT_LIMIT}  # that one cannot be zero, and selects no slot
    groups = [
        group | {name: zeroed(plain(group[name])) for name in names & group.keys()} for group in opt.groups
    ]
    return Planner(opt._replace(groups=groups))


def missing_slots(plan: Plan, least: Plan, state: Mapping[str, Any]) -> list[str]:
    """The slots that both plans use, and that the state has in no format, not even as None."""
    needed = plan.trace.state.keys() & least.trace.state.keys() - {"step"}
    needed |= plan.trace.kept.keys() & least.trace.kept.keys() & plan.codecs.keys()
    if plan.flags.counts_steps:
        needed.add("step")
    return sorted(name for name in needed - state.keys() if not stored_codec(plan, plan.codecs[name], state))


def unwanted_average(plan: Plan, checkpoint: Checkpoint, state: StateDict) -> list[str]:
    """Its keys, if this optimizer keeps none. Kept, it would go stale and later be taken for current."""
    unwanted = checkpoint.version is not None and average.COUNT in state.keys() - plan.codecs.keys()
    return [key for key in average.SLOTS if unwanted and key in state]


def _check_is_the_peers(param: Param, plan: Plan, state: StateDict, translation: Translation) -> None:
    """Any other key that we do not know is taken for a wrapper's own."""
    if anothers := sorted((state.keys() - plan.codecs.keys()) & translation.all_peer_keys):
        raise ValueError(f"the checkpoint is another optimizer's: its state for {param.label} has {anothers}")


# What its tensors hold.


def _check_own_piece(param: Param, plan: Plan, state: StateDict) -> None:
    """A pickled DTensor holds one rank's piece, and a mesh that remembers that rank's place."""
    mesh = plan.geometry.shard.mesh
    for value in filter(is_piece, state.values()):
        if mesh is None or mesh != value.device_mesh:
            continue
        if list(mesh.get_coordinate() or ()) != list(value.device_mesh.get_coordinate() or ()):
            raise ValueError(
                f"the checkpoint holds another rank's shard of the state of {param.label}. Have each rank "
                "save and load its own file, or use torch.distributed.checkpoint's get_state_dict, with "
                "full_state_dict=True for one file. With accelerate, save by "
                "fusestep.compat.accelerate.save_state"
            )


def _check_values(param: Param, plan: Plan, state: StateDict) -> None:
    where = f"the checkpoint's state for {param.label} has"
    for name, what in (("step", "a step count"), (average.COUNT, "an average's count")):
        count = float(state[name]) if name in plan.codecs and state.get(name) is not None else 0.0
        if not (count >= 0 and count.is_integer()):
            raise ValueError(f"{where} {what} of {count}")
    for name, codec in plan.codecs.items():
        for stored in stored_codecs(plan, codec, state):
            values, *scales = [part.key for part in stored.parts] if isinstance(stored, Blocked) else [name]
            if codec.slot.kind == "square" and _has_negatives(state[values]):
                raise ValueError(f"{where} negative values in {values!r}, a second moment")
            if scales and codec.slot.every == 1 and _has_negatives(state[scales[0]]):
                raise ValueError(f"{where} negative values in {scales[0]!r}, the scales of blocks")


def _has_negatives(stored: Tensor | Lazy | float) -> bool:
    if not isinstance(stored, Lazy):
        stored = torch.as_tensor(local(stored))
        stored = stored if stored.layout == torch.strided else stored.to_dense()
    return anywhere(lambda x: (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x) < 0, stored)
