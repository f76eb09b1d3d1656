"""Brings what older releases have saved up to today's format, one version at a time."""

import dataclasses
from typing import Any

from ..options import GROUP_DEFAULTS, VERSION_KEY, YIELDING_OPTIONS
from ..params import Param
from ..weights.definition import OptimizerView, StateDict
from ..weights.plan import Planner
from .layout import FORMAT_VERSION, Checkpoint
from .validation import missing_slots, zeroed_planner

_OPTIONS_OF_VERSION_2 = ("caution", "cautious_weight_decay", "ema_decay", "ema_warmup")


def _from_version_1(opt: OptimizerView, checkpoint: Checkpoint) -> Checkpoint:
    """It lacks the slots of a flag that was set after a weight's last step.

    If turning one flag off explains every missing slot, those slots start anew.
    """
    opt = opt._replace(groups=checkpoint.groups)
    planner, least = Planner(opt), zeroed_planner(opt)

    def state_of(param: Param) -> StateDict:
        if not (state := checkpoint.state_of(param)):
            return state
        plan, group = planner.plan(param), opt.groups[param.group]
        missing = missing_slots(plan, least.plan(param), state)
        for flag in (name for name in opt.defaults if missing and group.get(name) is True):
            without = zeroed_planner(opt._replace(groups=[each | {flag: False} for each in opt.groups]))
            if not missing_slots(plan, without.plan(param), state):
                return state | dict.fromkeys(missing)
        return state

    return checkpoint._replace(version=2, state_of=state_of)


def _from_version_2(opt: OptimizerView, checkpoint: Checkpoint) -> Checkpoint:
    """Version 3 only adds: second moments with a long range, and blocks for long vectors.

    A long vector's bf16 state is converted on installing, as any other format is.
    """
    return checkpoint._replace(version=3)


_MIGRATIONS = {1: _from_version_1, 2: _from_version_2}


def migrated(opt: OptimizerView, checkpoint: Checkpoint) -> Checkpoint:
    while checkpoint.version is not None and checkpoint.version < FORMAT_VERSION:
        checkpoint = _MIGRATIONS[checkpoint.version](opt, checkpoint)
    return checkpoint


def migrate_pickle(pickled: dict[str, Any]) -> None:
    """Adds the options that a pickled optimizer's release did not have.

    Its state needs no migration: the next step takes it as it takes any state that a user has edited.
    """
    settings = pickled["_settings"]
    if pickled["defaults"].get(VERSION_KEY, 1) < FORMAT_VERSION:
        # An option by a name that the release did not yet use was the class's own.
        own = YIELDING_OPTIONS.intersection(pickled["defaults"])
        if settings.own_options is not None:  # version 2
            own = own.difference(_OPTIONS_OF_VERSION_2) | settings.own_options
        pickled["_settings"] = dataclasses.replace(settings, own_options=own)
    for group in (pickled["defaults"], *pickled["param_groups"]):
        group.update({name: x for name, x in GROUP_DEFAULTS.items() if name not in group})
        group[VERSION_KEY] = FORMAT_VERSION
