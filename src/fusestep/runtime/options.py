"""The options that every optimizer has."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

from torch import Tensor

from ..backends import Backend
from ..formats.weights import WeightFormat
from ..rule.option_values import PYTHON_TYPES, plain
from ..rule.trace import MASKS, StateFormat

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class OwnOptions(TypedDict, total=False):
    """[fusestep.CommonOptions][] without those that a constructor may name itself, such as `foreach`.

    Examples:
        >>> options = OwnOptions(state_format="int8")
    """

    cautious_weight_decay: bool
    ema_decay: float | None
    ema_warmup: bool
    weight_format: WeightFormat
    state_format: StateFormat
    offload_state: bool
    lr_multiplier: float
    apply_lr_multiplier: bool | None
    max_grad_norm_per_weight: float | None
    skip_nonfinite: bool | Literal["weight"]
    skip_spikes: float | None
    track_norms: bool
    seed: int
    backend: Backend
    shard_state: DeviceMesh | None
    shard_min_bytes: int
    expert_mesh: DeviceMesh | None
    fused: bool | None


class CommonOptions(OwnOptions, total=False):
    """The type of the keyword options that every optimizer takes. [fusestep.Optimizer][] describes each.

    Examples:
        >>> options = fusestep.CommonOptions(state_format="int8", max_grad_norm=1.0)
        >>> optimizer = fusestep.AdamW(model.parameters(), **options)
    """

    caution: bool
    max_grad_norm: float | None
    foreach: bool | None
    capturable: bool
    differentiable: bool


VERSION_KEY, FAMILY_KEY = "fusestep_version", "fusestep_optimizer"
MESHES = ("shard_state", "expert_mesh")
EXPERTS = "experts"  # the key of a group whose weights differ between the ranks of `expert_mesh`
OFFLOAD = "offload_state"
_GROUP_FLAGS = (*MASKS, OFFLOAD)
_AVERAGING = ("ema_decay", "ema_warmup")
PER_WEIGHT_LIMIT = "max_grad_norm_per_weight"
HISTORY = "fusestep_grad_norms"  # the key under which the first group has the recent norms, for `skip_spikes`
# These are in no group unless they are set, and a class may have options of its own by these names.
YIELDING_OPTIONS = frozenset((*_GROUP_FLAGS, *_AVERAGING, PER_WEIGHT_LIMIT, "skip_spikes", "track_norms"))
# torch.optim's usual options, for which infinity can only ruin the weights. A class may name more.
ALWAYS_FINITE = frozenset(("lr", "lr_multiplier", "weight_decay", "momentum", "dampening", "eps"))
_NO_TEXT = PYTHON_TYPES - {str}
_NUMBER_AS_TEXT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WEIGHT_FORMATS, _STATE_FORMATS, _BACKENDS = map(get_args, (WeightFormat, StateFormat, Backend))
GROUP_DEFAULTS = {
    "weight_format": "master32",
    "state_format": "fp32",
    "lr_multiplier": 1.0,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}


def one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Raises `ValueError` unless an option's value is among the allowed ones.

    Args:
        name: The option's name.
        value: Its value.
        allowed: The values that it may have.

    Examples:
        >>> one_of("mode", "fast", ("fast", "exact"))
    """
    if value not in allowed:
        raise ValueError(f"Invalid {name}: {value!r}. Choose from {', '.join(map(repr, allowed))}")


def text_as_number(value: Any) -> Any:
    """YAML reads `1e-8` as text. This turns such text into its number, also inside a list."""
    if type(value) in _NO_TEXT:
        return value
    found = plain(value)
    if isinstance(found, str) and _NUMBER_AS_TEXT.fullmatch(found):
        return int(found) if found.lstrip("+-").isdigit() else float(found)
    if isinstance(found, tuple | list) and any(isinstance(each, str) for each in found):
        return type(found)(map(text_as_number, found))
    return value


def check_number(name: str, value: object, finite: Container[str] = ALWAYS_FINITE) -> None:
    """Refuses NaN, infinity in an option that is `finite`, and text that spells a number or a flag."""
    if value is None or type(value) is bool or type(value) is int:
        return
    if isinstance(value, float):
        if not math.isfinite(value) and (math.isnan(value) or name in finite):
            raise ValueError(f"Invalid {name}: {value}")
    elif isinstance(value, str):
        if _NUMBER_AS_TEXT.fullmatch(value) or value.lower() in ("true", "false"):
            raise ValueError(f"Invalid {name}: it is the text {value!r}. Drop the quotes")
    elif isinstance(value, tuple | list):
        for each in value:
            check_number(name, each, finite)
    elif isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        check_number(name, value.item(), finite)


def check_flags(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Any text would count as true, also "no"."""
    for name, value in group.items():
        if type(value) is str and type(defaults.get(name)) is bool:
            raise ValueError(f"Invalid {name}: it is the text {value!r}. Pass True or False")


def _check_limit(name: str, value: Any, meaning: str) -> None:
    value = plain(value)
    if value is not None and (type(value) not in (int, float) or not value > 0):
        raise ValueError(f"Invalid {name}: {value!r}. It must be {meaning}, or None")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that hold for a whole optimizer."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool | Literal["weight"] = False
    seed: int = 0
    backend: Backend = "auto"
    shard_state: DeviceMesh | None = None
    shard_min_bytes: int = 65536
    apply_lr_multiplier: bool | None = True  # None if the user has not said
    ema_decay: float | None = None
    ema_warmup: bool = False
    expert_mesh: DeviceMesh | None = None
    skip_spikes: float | None = None
    track_norms: bool = False
    own_options: frozenset[str] | None = None  # the class's among `YIELDING_OPTIONS`; None in old pickles

    def __post_init__(self) -> None:
        one_of("backend", self.backend, _BACKENDS)
        one_of("skip_nonfinite", self.skip_nonfinite, (False, True, "weight"))
        _check_limit("skip_spikes", self.skip_spikes, "a number of standard deviations, such as 6")
        for name in ("ema_warmup", "track_norms"):
            one_of(name, getattr(self, name), (False, True))
        one_of("apply_lr_multiplier", self.apply_lr_multiplier, (False, True, None))
        check_number("max_grad_norm", self.max_grad_norm)
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(
                f"Invalid max_grad_norm: {self.max_grad_norm}. It must be positive, or None for no clipping"
            )
        for name in ("seed", "shard_min_bytes"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"Invalid {name}: {value!r}. It must be a whole number, at least 0")
        for name in MESHES:
            if (mesh := getattr(self, name)) is not None and getattr(mesh, "ndim", None) != 1:
                raise ValueError(
                    f"Invalid {name}: {mesh!r}. It must be a 1-D DeviceMesh: see init_device_mesh"
                )
        if self.shard_state is not None and self.expert_mesh is not None:
            raise ValueError("shard_state needs the same weights on every rank, so it rules out expert_mesh")
        check_number("ema_decay", self.ema_decay)
        if self.ema_decay is None and self.ema_warmup:
            raise ValueError("ema_warmup needs an ema_decay")
        if self.ema_decay is not None and (
            type(self.ema_decay) not in (int, float) or not 0 <= self.ema_decay <= 1
        ):
            raise ValueError(
                f"Invalid ema_decay: {self.ema_decay!r}. It must be a number from 0 to 1, or None"
            )

    def expert_count(self, group: Mapping[str, Any]) -> int:
        """How many different weights the ranks hold in each place of a group."""
        return self.expert_mesh.size() if self.expert_mesh is not None and group.get(EXPERTS) else 1

    @property
    def offload_key(self) -> tuple[str, ...]:
        """The key `offload_state`, unless the class has an option of its own by that name."""
        return () if OFFLOAD in (self.own_options or ()) else (OFFLOAD,)

    @property
    def takes_the_norm(self) -> bool:
        """Whether every step needs the norm of all gradients before any weight moves."""
        checks = self.skip_nonfinite not in (False, "weight")
        return checks or self.max_grad_norm is not None or self.skip_spikes is not None

    def clips_each_weight(self, group: Mapping[str, Any]) -> bool:
        return group.get(PER_WEIGHT_LIMIT) is not None and PER_WEIGHT_LIMIT not in (self.own_options or ())

    @property
    def names(self) -> tuple[str, ...]:
        """The keywords that set these, as far as the class has left them to us."""
        own = self.own_options
        return tuple([name for name in _SETTING_NAMES if name not in own]) if own else _SETTING_NAMES


_SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings) if field.name != "own_options")
_ANY_SETTING = frozenset(_SETTING_NAMES)
_KEYWORDS = {*GROUP_DEFAULTS, *_SETTING_NAMES, *YIELDING_OPTIONS, VERSION_KEY, FAMILY_KEY}


def split_options(
    owner: str, own: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], Settings]:
    """A constructor's own defaults and common options, as all the groups' defaults and the settings."""
    for name in options.keys() - _KEYWORDS:
        raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
    if own.get("lr_multiplier", 1) != 1:
        raise ValueError(
            "an option cannot be named 'lr_multiplier': fusestep multiplies lr by it. Give it another"
        )
    own, options = ({name: text_as_number(x) for name, x in each.items()} for each in (own, options))
    own_options = YIELDING_OPTIONS.intersection(own)
    for name in own_options & options.keys():
        raise TypeError(f"{owner} has an option of its own named {name!r}, so it cannot take fusestep's")
    flags = {name: options[name] for name in _GROUP_FLAGS if name in options}
    _check_group_flags(flags, ())
    common = {name: options.get(name, own.get(name, default)) for name, default in GROUP_DEFAULTS.items()}
    defaults = {**own, **common, **{name: True for name, value in flags.items() if value}}
    if options.get(PER_WEIGHT_LIMIT) is not None:
        defaults[PER_WEIGHT_LIMIT] = options[PER_WEIGHT_LIMIT]
    if defaults["fused"] and defaults["foreach"]:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    given = {name: plain(options[name]) for name in _SETTING_NAMES if name in options}
    settings = dict(given)
    if settings.get("apply_lr_multiplier") is None:  # a multiplier passed to our constructor is ours to apply
        settings["apply_lr_multiplier"] = None if _is_one(defaults["lr_multiplier"]) else True
    # The settings are among the defaults too, so that `type(optimizer)(params, **defaults)` keeps them.
    return given | defaults, Settings(**settings, own_options=own_options)


def _is_one(value: Any) -> bool:
    """A tensor on a device counts as another number, since reading it would wait."""
    return getattr(value, "is_cpu", True) and bool(plain(value) == 1)


def check_multiplier_is_claimed(group: Mapping[str, Any], settings: Settings) -> None:
    """Some training loops apply a key of this name themselves, and would get it twice."""
    if settings.apply_lr_multiplier is None and not _is_one(group["lr_multiplier"]):
        raise ValueError(
            f"a parameter group has lr_multiplier={group['lr_multiplier']}. Pass apply_lr_multiplier=True to "
            "the optimizer to have it multiply the group's lr, or apply_lr_multiplier=False if your training "
            "loop does that itself"
        )


def check_before_step(groups: Iterable[Mapping[str, Any]], settings: Settings) -> None:
    """What a loop may have put into a group since the last step, and no kernel would notice."""
    for group in groups:
        if type(multiplier := group.get("lr_multiplier", 1.0)) is not float or multiplier != 1:
            check_multiplier_is_claimed(group, settings)
        if PER_WEIGHT_LIMIT in group:
            check_per_weight_limit(group, settings)
        if not _ANY_SETTING.isdisjoint(group):
            _check_settings_in_group(group, settings)


def check_per_weight_limit(group: Mapping[str, Any], settings: Settings) -> None:
    if settings.clips_each_weight(group):
        _check_limit(PER_WEIGHT_LIMIT, group[PER_WEIGHT_LIMIT], "a positive number")


def _check_settings_in_group(group: Mapping[str, Any], settings: Settings) -> None:
    for name in settings.names:
        # An equal value is let through, since ZeroRedundancyOptimizer copies the options into every group.
        if name in group and text_as_number(group[name]) != getattr(settings, name):
            raise ValueError(
                f"{name} holds for the whole optimizer, and cannot differ in a group. Pass it to the "
                f"constructor, or set optimizer.{name}"
            )


def _check_group_flags(group: Mapping[str, Any], own: Container[str]) -> None:
    for name in _GROUP_FLAGS:
        if name in group and name not in own:
            one_of(name, plain(group[name]), (False, True, None))


def check_common_options(group: Mapping[str, Any], settings: Settings) -> None:
    one_of("weight_format", group["weight_format"], _WEIGHT_FORMATS)
    one_of("state_format", group["state_format"], _STATE_FORMATS)
    multiplier = group["lr_multiplier"]
    if settings.apply_lr_multiplier is not False and (isinstance(multiplier, str) or not multiplier >= 0):
        raise ValueError(f"Invalid lr_multiplier: {multiplier}")
    if group["differentiable"]:
        raise RuntimeError(
            "`fused` does not support `differentiable`, and fusestep is always fused. Use torch.optim"
        )
    _check_group_flags(group, settings.own_options or ())
    check_per_weight_limit(group, settings)
    _check_settings_in_group(group, settings)


def check_non_negative(group: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        value = group.get(name, 0)
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if isinstance(value, str) or value is None or not value >= 0:
            described = {"lr": "learning rate", "eps": "epsilon value"}.get(name, f"{name} value")
            raise ValueError(f"Invalid {described}: {value}")
