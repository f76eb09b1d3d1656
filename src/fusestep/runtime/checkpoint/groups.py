"""Merges a checkpoint's options into a live group, and refuses those of another optimizer."""

import copy
import numbers
from typing import Any

from torch import Tensor

from ...rule.option_values import plain
from ..options import FAMILY_KEY, VERSION_KEY, check_non_negative, check_number
from ..weights.definition import Group, OptimizerView
from .layout import FORMAT_VERSION, Translation

# These describe this optimizer, not the training run, so a checkpoint does not change them.
_KEPT = ("params", "weight_format", "state_format", "foreach", "fused", "capturable", "differentiable")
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
    "clip_exp",
    "d",
    "precondition_frequency",
    "silent_sgd_phase",
}
# Their peers have always had these, and no other option tells them from Adam's kin.
_ALWAYS_SAVED = {
    "Adopt": "clip_exp",
    "SOAP": "precondition_frequency",
    "RAdamScheduleFree": "silent_sgd_phase",
}


def _numeric(group: Group) -> set[str]:
    kinds = (numbers.Real, Tensor, tuple)
    return {key for key, x in group.items() if isinstance(x, kinds) and not isinstance(x, bool)}


def _check_origin(defaults: Group, opt: Group, saved: Group) -> None:
    version, family = saved.get(VERSION_KEY, FORMAT_VERSION), defaults[FAMILY_KEY]
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"the checkpoint's format version is {version!r}, which no fusestep has written")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, and this fusestep reads up to {FORMAT_VERSION}. "
            "Upgrade fusestep"
        )
    if saved.get(FAMILY_KEY, family) != family:
        raise ValueError(f"the checkpoint is another optimizer's: {saved[FAMILY_KEY]}, not {family}")
    if len(saved["params"]) != len(opt["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )


def _check_peer(defaults: Group, opt: Group, options: Group, settings: tuple[str, ...]) -> None:
    family = defaults[FAMILY_KEY]
    foreign = _numeric(options) - opt.keys() - _SCHEDULER_KEYS - set(settings)
    lacking = _numeric(defaults) - options.keys() - {"lr_multiplier", VERSION_KEY, *settings}
    if foreign and lacking:
        raise ValueError(
            f"the checkpoint is another optimizer's: it has {sorted(foreign)}, "
            f"where {family} has {sorted(lacking)}"
        )
    if telling := sorted(options.keys() & _TELLING_KEYS - opt.keys()):
        raise ValueError(f"the checkpoint is another optimizer's: it has {telling}, which {family} lacks")
    if (mark := _ALWAYS_SAVED.get(family)) and mark not in options:
        raise ValueError(f"the checkpoint is another optimizer's: it lacks {mark!r}, which {family} has")


def _is_numbers(option: Any) -> bool:
    return isinstance(option, tuple | list) and not any(isinstance(each, tuple | list) for each in option)


def _check_own(defaults: Group, group: Group) -> None:
    """A run may move its options out of the constructor's ranges, and must resume all the same."""
    for name, default in defaults.items():
        value, default = group.get(name, default), plain(default)
        check_number(name, value)
        if _is_numbers(default) and _is_numbers(value) and len(value) != len(default):
            raise ValueError(f"Invalid {name}: {value!r}. It holds {len(default)} numbers")
    check_non_negative(group, ["lr"] if group.get("lr") is not None else [])


def merged_group(
    optimizer: OptimizerView, translation: Translation, opt: Group, saved: Group
) -> dict[str, Any]:
    defaults, settings = optimizer.defaults, optimizer.settings.names
    _check_origin(defaults, opt, saved)
    options = translation.group_from_peer({key: plain(x) for key, x in copy.deepcopy(dict(saved)).items()})
    if FAMILY_KEY not in saved:
        _check_peer(defaults, opt, options, settings)
    kept = (*_KEPT, *settings, VERSION_KEY)
    merged = dict(opt) | {key: x for key, x in options.items() if key not in kept}
    # A schedule can end below zero, by rounding or by running past its end.
    lr = merged.get("lr")
    overshot = isinstance(lr, float) and lr < 0 and (lr > -1e-12 or "initial_lr" in merged)
    checked = merged | {"lr": 0.0} if overshot else merged
    try:
        if FAMILY_KEY in saved:
            _check_own(defaults, checked)
        else:
            translation.check_group(checked)
    except TypeError as error:
        raise ValueError(
            f"the checkpoint has an option of a type that {defaults[FAMILY_KEY]} does not take: {error}"
        ) from error
    return merged
