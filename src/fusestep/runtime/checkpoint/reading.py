"""Reads a state dict of ours, the peer's or a low-bit class's into a `Checkpoint`, and refuses any other."""

import contextlib
import copy
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...rule.option_values import plain
from ..options import FAMILY_KEY, PER_WEIGHT_LIMIT, VERSION_KEY
from ..params import Param
from ..ranks.shards import is_dtensor, local
from ..weights.definition import Group, OptimizerView, StateDict
from ..weights.plan import COMPENSATION
from . import bitsandbytes, distributed
from .distributed import Request
from .layout import FORMAT_VERSION, Checkpoint, Translation

# These describe this optimizer, not the training run, so a checkpoint does not change them.
_KEPT = ("params", "weight_format", "state_format", "foreach", "fused", "capturable", "differentiable")
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale"}


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Readers take a checkpoint's layout for granted. Whatever they trip over is the checkpoint's fault."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the checkpoint is damaged, or another optimizer's: {error!r}") from error


@_reading()
def read(
    opt: OptimizerView, translation: Translation, saved: Mapping[str, Any], request: Request | None
) -> Checkpoint:
    _check_structure(opt, saved)
    sources = list(map(distributed.without_blanks, saved["param_groups"]))
    version = _version(sources, opt.defaults[FAMILY_KEY])
    from_bitsandbytes = bitsandbytes.reader(saved, opt.defaults)
    if from_bitsandbytes:
        sources = list(map(from_bitsandbytes.group, sources, opt.groups))
    groups = [_merged(opt, translation, *pair) for pair in zip(opt.groups, sources, strict=True)]

    keys = [key for group in sources for key in group["params"]]
    states, extras = _split_state(opt, saved["state"], keys)

    def state_of(param: Param) -> StateDict:
        state = distributed.as_saved(states.get(keys[param.index], {}), param)
        state = {key: _dequantized(x) for key, x in state.items() if x is not None}
        with _reading():
            if state and from_bitsandbytes:
                state = from_bitsandbytes.state(state, param)
            low_bits = translation.peer_low_bits
            if low_bits and getattr(state.get(low_bits), "shape", None) == param.tensor.shape:
                state[COMPENSATION] = state.pop(low_bits)
            return opt.definition.state_from_peer(state, sources[param.group]) if state else state

    by_template = request is not None and request.by_template
    return Checkpoint(version, groups, state_of, lambda: distributed.fetched(extras), by_template)


def _dequantized(value: Any) -> Any:
    """torchao keeps low-bit state in tensor subclasses, which under FSDP2 are inside DTensors."""
    if not (isinstance(value, Tensor) and type(local(value)).__module__.startswith("torchao.")):
        return value
    plain_values = local(value).dequantize(torch.float32)  # type: ignore[call-arg]
    if not is_dtensor(value):
        return plain_values
    whole: Any = value
    return whole.from_local(
        plain_values, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
    )


def _check_structure(opt: OptimizerView, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups'; this has {list(saved)}")
    if len(saved["param_groups"]) != len(opt.groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    for own, group in zip(opt.groups, saved["param_groups"], strict=True):
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError("a parameter group of the checkpoint lacks its 'params'")
        if len(group["params"]) != len(own["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                "optimizer's group"
            )


def _version(groups: Sequence[Group], family: str) -> int | None:
    """The format version of a checkpoint of ours that this class can read, or None for another library's."""
    for group in groups:
        version = group.get(VERSION_KEY, FORMAT_VERSION)
        if not isinstance(version, int) or version < 1:
            raise ValueError(f"the checkpoint's format version is {version!r}, which no fusestep has written")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version}, and this fusestep reads up to "
                f"{FORMAT_VERSION}. Upgrade fusestep"
            )
        if group.get(FAMILY_KEY, family) != family:
            raise ValueError(f"the checkpoint is another optimizer's: {group[FAMILY_KEY]}, not {family}")
    return min((each.get(VERSION_KEY, FORMAT_VERSION) for each in groups if FAMILY_KEY in each), default=None)


def _merged(opt: OptimizerView, translation: Translation, own: Group, saved: Group) -> dict[str, Any]:
    """One of the optimizer's groups, with the options that the checkpoint has for it."""
    options = translation.group_from_peer({key: plain(x) for key, x in copy.deepcopy(dict(saved)).items()})
    if FAMILY_KEY not in saved:
        _check_is_the_peers(opt, translation, own, options)
    kept = (*_KEPT, *opt.settings.offload_key, *opt.settings.names, VERSION_KEY)
    return dict(own) | {key: x for key, x in options.items() if key not in kept}


def _numeric(group: Group) -> set[str]:
    kinds = (numbers.Real, Tensor, tuple)
    return {key for key, x in group.items() if isinstance(x, kinds) and not isinstance(x, bool)}


def _check_is_the_peers(opt: OptimizerView, translation: Translation, own: Group, options: Group) -> None:
    """Other libraries' checkpoints name no class, so only their options tell who wrote them."""
    family, settings = opt.defaults[FAMILY_KEY], set(opt.settings.names)
    refusal = "the checkpoint is another optimizer's: it"
    unknown = _numeric(options) - own.keys() - _SCHEDULER_KEYS - settings
    lacking = (
        _numeric(opt.defaults) - options.keys() - {"lr_multiplier", PER_WEIGHT_LIMIT, VERSION_KEY} - settings
    )
    if unknown and lacking:
        raise ValueError(f"{refusal} has {sorted(unknown)}, where {family} has {sorted(lacking)}")
    if anothers := sorted((options.keys() - own.keys()) & translation.all_peer_keys):
        raise ValueError(f"{refusal} has {anothers}, which {family} lacks")
    for name in translation.peer_always_has:
        if name not in options:
            raise ValueError(f"{refusal} lacks {name!r}, which {family} has")


def _split_state(
    opt: OptimizerView, state: Mapping[Any, Any], keys: list[Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The entries of the weights that the groups list, and those that a wrapper keeps beside them."""
    listed = {str(key): key for key in keys}  # JSON and safetensors turn a key of 0 into "0"
    states: dict[Any, Any] = {}
    extras: dict[Any, Any] = {}
    for key in sorted(state, key=lambda key: (str(key), isinstance(key, str))):
        if str(key) not in listed:
            extras[key] = state[key]
        elif (own := listed[str(key)]) in states:  # `dcp.load` puts all that is no tensor under the text
            states[own] = {**states[own], **state[key]}
        elif state[key] is not None:
            states[own] = state[key]

    kinds, slots = set(map(type, keys)), {"step", *opt.definition.slots}
    lost = [key for key in extras if type(key) in kinds or str(key).isdigit()]
    if not states:  # such as state by the weights' names, beside groups that list numbers
        lost = lost or [key for key, x in extras.items() if isinstance(x, Mapping) and slots & x.keys()]
    if lost:
        raise ValueError(
            f"the checkpoint has state for {list(map(str, lost))}, which are in none of its groups"
        )
    return states, extras
