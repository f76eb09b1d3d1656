"""The one way in for a checkpoint: read, migrate, validate, install. Only the last changes the optimizer."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..params import Param
from ..ranks.shards import is_dtensor
from ..weights.definition import OptimizerView
from ..weights.install import conformed, install
from ..weights.plan import Planner
from .distributed import Request
from .layout import Checkpoint, Translation
from .reading import read
from .validation import holds_slots, unwanted_average, validate
from .versions import migrated


def load(
    opt: OptimizerView,
    params: Sequence[Param],
    translation: Translation,
    saved: Mapping[str, Any],
    request: Request | None,
) -> None:
    """`saved` has torch's layout, whoever wrote it. `request` is there if `set_state_dict` is the caller."""
    checkpoint = migrated(opt, read(opt, translation, saved, request))
    validate(opt, params, translation, checkpoint)
    _install(opt, params, checkpoint)


def _install(opt: OptimizerView, params: Sequence[Param], checkpoint: Checkpoint) -> None:
    """One weight at a time, so that the old state is freed as the new state is made."""
    extras = copy.deepcopy(checkpoint.extras())
    for held, group in zip(opt.groups, checkpoint.groups, strict=True):
        held.update(group)
    opt.state.clear()
    opt.state.update(extras)
    planner = Planner(opt)
    for param in params:
        if not (saved := checkpoint.state_of(param)):
            continue
        plan = planner.plan(param)
        state = conformed(opt, param, plan, saved, copy=True) if holds_slots(plan, saved) else {}
        state.update({key: _copied(x, param) for key, x in saved.items() if key not in plan.own_keys})
        for key in unwanted_average(plan, checkpoint, saved):
            del state[key]
        install(opt, param.tensor, state)


def _copied(value: Any, param: Param) -> Any:
    """A wrapper's own entry, which goes to its weight's device as in torch."""
    if isinstance(value, Tensor) and not is_dtensor(value):
        return value.detach().to(param.tensor.device if value.ndim else value.device, copy=True)
    return copy.deepcopy(value)
