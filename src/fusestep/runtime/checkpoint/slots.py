"""Which slots a checkpoint must have, and what they cannot hold."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...formats.state import Plain
from ...rule.option_values import plain
from ..params import Param
from ..ranks.shards import local
from ..weights.definition import Group, OptimizerView
from ..weights.plan import Plan, Planner
from ..weights.state import stored_codec

# These tell apart peers whose other keys are the same. Any other unknown key is a wrapper's own.
_TELLING_SLOTS = {
    "mu_product",
    "max_exp_avg_sq",
    "exp_avg_slow",
    "exp_avg_diff",
    "exp_avg_var",
    "grad_avg",
    "exp_avg_lr_1",
}


def _options(opt: OptimizerView, group: Group) -> dict[str, Any]:
    return {name: plain(group[name]) for name in opt.defaults if name in group}


def _zeroed(value: Any) -> Any:
    return 0.0 if isinstance(value, numbers.Real | Tensor) and not isinstance(value, bool) else value


def least_planner(opt: OptimizerView) -> Planner:
    """With every number at zero: a slot such as momentum's may still be to come."""
    groups = [group | {name: _zeroed(x) for name, x in _options(opt, group).items()} for group in opt.groups]
    return Planner(opt._replace(groups=groups))


def plans_with_one_flag_off(opt: OptimizerView, param: Param) -> Iterator[Plan]:
    """Version 1 saved no slot that a flag had called for since the weight's last step."""
    group = opt.groups[param.group]
    for name, value in _options(opt, group).items():
        if value is True:
            groups = [group | {name: False} if each is group else each for each in opt.groups]
            yield least_planner(opt._replace(groups=groups)).plan(param)


def missing_slots(plan: Plan, least: Plan, state: Mapping[str, Any]) -> list[str]:
    needed = plan.trace.state.keys() & least.trace.state.keys() - {"step"}
    needed |= plan.trace.kept.keys() & least.trace.kept.keys() & plan.codecs.keys()
    if plan.counts_steps:
        needed.add("step")
    return sorted(name for name in needed if not stored_codec(plan, plan.codecs[name], state))


def check_not_anothers(param: Param, plan: Plan, state: Mapping[str, Any]) -> None:
    if telling := sorted(state.keys() & _TELLING_SLOTS - plan.codecs.keys()):
        raise ValueError(f"the checkpoint is another optimizer's: its state for {param.label} has {telling}")


def check_values(param: Param, plan: Plan, state: Mapping[str, Any], built_in: bool) -> None:
    """Of state in its plan's form. A user's rule may keep negative values in a slot that it calls square."""
    where = f"the checkpoint's state for {param.label} has"
    if "step" in state and not ((step := float(state["step"])) >= 0 and step.is_integer()):
        raise ValueError(f"{where} a step count of {step}")
    if not built_in:
        return
    for name, codec in plan.codecs.items():
        if isinstance(codec, Plain) and codec.slot.kind == "square" and name in state:
            values = local(state[name])
            if values.numel() and not values.is_complex() and values.min() < 0:
                raise ValueError(f"{where} negative values in {name!r}, a second moment")
