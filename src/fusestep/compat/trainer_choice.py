"""The optimizer's class and options that transformers' `TrainingArguments` stand for."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from ..extend import CommonOptions
from ..optimizers.adan import Adan
from ..optimizers.rprop import Rprop
from ..registry import class_named
from ..runtime.optimizer import Optimizer
from . import trainer_low_rank
from .dialects import NARROW
from .equals import EQUALS
from .option_text import parsed

# A step of these is far shorter than AdamW's at the same rate. So is that of a class whose default lr is 1.
_OWN_SCALE = ("SGD", "ASGD", "Adagrad", "RowWiseAdagrad", "Adafactor", "Lamb", "Muon", "NorMuon", "MuSGD")
# The class that the stock Trainer builds for each `optim=`, without "paged_", bits and "_layerwise".
_CLASSES = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "torch.optim.AdamW"),
    **dict.fromkeys(("adamw_torch_xla", "adamw_torch_npu_fused"), "torch.optim.AdamW"),  # or its like
    **dict.fromkeys(("adamw", "adamw_bnb"), "bitsandbytes.optim.adamw.AdamW"),
    "adafactor": "transformers.optimization.Adafactor",
    "adagrad": "torch.optim.Adagrad",
    "ademamix": "bitsandbytes.optim.ademamix.AdEMAMix",
    "apollo_adamw": "apollo_torch.apollo.AdamW",
    "galore_adamw": "galore_torch.adamw.AdamW",
    "lion": "bitsandbytes.optim.lion.Lion",
    "rmsprop": "torch.optim.RMSprop",
    "rmsprop_bnb": "bitsandbytes.optim.rmsprop.RMSprop",
    "schedule_free_adamw": "schedulefree.adamw_schedulefree.AdamWScheduleFree",
    "schedule_free_radam": "schedulefree.radam_schedulefree.RAdamScheduleFree",
    "schedule_free_sgd": "schedulefree.sgd_schedulefree.SGDScheduleFree",
    "sgd": "torch.optim.SGD",
    "stable_adamw": "optimi.stableadamw.StableAdamW",
}


class Choice(NamedTuple):
    cls: type[Optimizer]
    options: dict[str, Any]
    like_stock: bool  # picked by `optim=`, and so must train as under the stock Trainer


def _of_bitsandbytes_ademamix(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Translates bitsandbytes' names of AdEMAMix's options, and removes them from `given`."""
    usual = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "beta3": 0.9999}
    betas, steps = tuple(given.pop(*each) for each in usual.items()), given.pop("t_alpha", None)
    if steps != given.pop("t_beta3", None):
        raise ValueError("t_alpha and t_beta3 differ, and AdEMAMix has one t_alpha_beta3 for both")
    return {"betas": betas, "t_alpha_beta3": steps, "weight_decouple": True}


def _by_name(args: Any, given: dict[str, Any]) -> Choice:
    """The class that `optim` names, with the settings that the stock Trainer would give it."""
    optim = getattr(args.optim, "value", args.optim)
    base = optim.removesuffix("_layerwise")
    stem, _, bits = base.rpartition("_") if base.endswith("bit") else (base, "", "")
    options: dict[str, Any] = dict(NARROW.get(int(bits.removesuffix("bit") or 32), {}))
    if "optimizer" in given:
        if stem not in ("adamw_torch", "adamw_torch_fused") or bits:
            raise ValueError(f"optim={optim!r} and optim_args both choose the optimizer. Drop one")
        return Choice(class_named(str(given.pop("optimizer"))), {}, like_stock=False)
    if (path := _CLASSES.get(stem.removeprefix("paged_"))) is None:
        raise ValueError(
            f"fusestep has no optimizer for optim={optim!r}. Name one, as in optim_args='optimizer=Lamb'"
        )
    name = EQUALS[path].ours
    if stem.startswith("paged_") and "offload_state" not in given:
        options["offload_state"] = True
        warnings.warn(
            f"with optim={optim!r}, fusestep offloads all state to the CPU's memory, which slows a GPU's "
            "step. To keep it on the device, add offload_state=false to optim_args",
            stacklevel=1,
        )
    if name == "AdEMAMix":
        options |= _of_bitsandbytes_ademamix(args, given)
    if stem in ("schedule_free_adamw", "schedule_free_sgd"):
        options["warmup_steps"] = args.warmup_steps  # `create_scheduler` turns a share into a count
    cls = class_named(name)
    if trainer_low_rank.group_keys(cls):
        options |= {**EQUALS[path].options, **trainer_low_rank.stock_options(args)}
        if unused := [each for each in trainer_low_rank.unused_by_stock(cls) if is_set(args, each)]:
            raise ValueError(
                f"TrainingArguments sets {unused}, which the stock Trainer ignores under optim={optim!r}. "
                f"Drop them, or have them applied with optim_args='optimizer={name}' in place of optim"
            )
    return Choice(cls, options, like_stock=True)


def _unknown(cls: type[Optimizer], given: Mapping[str, Any]) -> list[str]:
    known = {*inspect.signature(cls).parameters, *trainer_low_rank.group_keys(cls)}
    return sorted(given.keys() - known - CommonOptions.__optional_keys__)


def choose(args: Any, explicit: tuple[Any, Mapping[str, Any]] | None) -> Choice:
    """The optimizer for these `TrainingArguments`. `explicit`, or `optimizer_cls_and_kwargs`, goes first."""
    given = parsed(args.optim_args)
    if explicit is None:
        cls, implied, like_stock = _by_name(args, given)
        if unknown := _unknown(cls, given):
            raise ValueError(f"optim_args has {unknown}, which {cls.__name__} does not take")
    else:
        cls, implied, like_stock = explicit[0], {}, False
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise TypeError(f"this Trainer needs a fusestep optimizer's class, not {cls!r}")
        if unused := sorted({*_unknown(cls, given), *(given.keys() & explicit[1].keys())}):
            warnings.warn(
                f"optimizer_cls_and_kwargs leaves no place for {unused} of optim_args", stacklevel=1
            )
        given = {name: x for name, x in given.items() if name not in unused} | dict(explicit[1])
    for name in given.keys() & {"weight_decay", "max_grad_norm"}:
        raise ValueError(f"Trainer would override the optimizer's {name}. Set it in TrainingArguments")

    defaults = {name: x.default for name, x in inspect.signature(cls).parameters.items()}
    if "weight_decay" not in defaults:
        _refuse(cls, args, "weight_decay")
    options = {"max_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else None}
    options |= _adam_options(cls, defaults, args, like_stock)
    options |= _rate_options(cls, defaults, args, given, like_stock)
    options |= implied | given
    if options.get("relative_step") or issubclass(cls, Rprop):  # their steps do not follow `group["lr"]`
        _refuse(cls, args, "warmup_steps", "lr_scheduler_type")
    return Choice(cls, options, like_stock)


def is_set(args: Any, name: str) -> bool:
    """Whether an argument differs from its default, which is all that `TrainingArguments` records."""
    # TRL's subclasses each have a default rate of their own, also meant for AdamW.
    owner = type(args) if name == "learning_rate" else transformers.TrainingArguments
    default = next(field.default for field in dataclasses.fields(owner) if field.name == name)
    return bool(getattr(args, name) != default)


def _refuse(cls: type[Optimizer], args: Any, *names: str) -> None:
    """Raises if the user has set one of these arguments, which the class would ignore."""
    for name in names:
        if is_set(args, name) and getattr(args, name) != "constant":
            raise ValueError(f"TrainingArguments sets {name}, which {cls.__name__} has no place for")


def _adam_options(
    cls: type[Optimizer], defaults: Mapping[str, Any], args: Any, like_stock: bool
) -> dict[str, Any]:
    """`adam_beta1`, `adam_beta2` and `adam_epsilon`, under the names that the class has for them."""

    def value(argument: str, own_default: Any) -> Any:
        return getattr(args, argument) if like_stock or is_set(args, argument) else own_default

    if "b1" in defaults:
        names = {"b1": "adam_beta1", "b2": "adam_beta2", "e": "adam_epsilon"}
        return {name: value(argument, defaults[name]) for name, argument in names.items()}
    betas_name, eps_name = ("adamw_betas", "adamw_eps") if "adamw_betas" in defaults else ("betas", "eps")
    if not isinstance(defaults.get(betas_name), tuple):
        _refuse(cls, args, "adam_beta1", "adam_beta2", "adam_epsilon")
        return {}
    betas = list(defaults[betas_name])
    second_moment = 2 if issubclass(cls, Adan) else 1  # Adan's second beta averages differences of gradients
    betas[0], betas[second_moment] = value("adam_beta1", betas[0]), value("adam_beta2", betas[second_moment])
    if not isinstance(defaults.get(eps_name), float):
        _refuse(cls, args, "adam_epsilon")
        return {betas_name: tuple(betas)}
    return {betas_name: tuple(betas), eps_name: value("adam_epsilon", defaults[eps_name])}


def _rate_options(
    cls: type[Optimizer], defaults: Mapping[str, Any], args: Any, given: Mapping[str, Any], like_stock: bool
) -> dict[str, Any]:
    """`learning_rate`. Its default is a rate for AdamW, so a class with another scale keeps its own."""
    options: dict[str, Any] = {"lr": args.learning_rate}
    if defaults.get("adamw_lr") is not None:  # or embeddings and norms would ignore `learning_rate`
        options["adamw_lr"] = args.learning_rate
    chosen = like_stock or is_set(args, "learning_rate") or given.get("lr") is not None
    if "relative_step" in defaults:
        if not given.get("relative_step", not chosen):
            return options | {"relative_step": False, "scale_parameter": False}  # as the stock Trainer does
        _refuse(cls, args, "learning_rate")
        options = {"lr": None, "relative_step": True}
        chosen = "relative_step" in given
    elif not chosen and _has_own_scale(cls, defaults, given):
        options["lr"] = defaults["lr"]
    # The user may have typed the default on purpose, though hardly for a class whose rate is a factor of 1.
    if not chosen and options["lr"] not in (args.learning_rate, 1):
        warnings.warn(
            f"learning_rate={args.learning_rate} is the default, which is meant for AdamW, so {cls.__name__} "
            f"keeps its own lr={options['lr']}. To choose, put lr in optim_args",
            stacklevel=1,
        )
    return options


def _has_own_scale(cls: type[Optimizer], defaults: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """False if a step moves each weight by about `lr`, as AdamW's does, or if there is no default to keep."""
    if not isinstance(defaults.get("lr"), float) or given.get("adjust_lr_fn") == "match_rms_adamw":
        return False
    return defaults["lr"] == 1 or issubclass(cls, tuple(map(class_named, _OWN_SCALE)))
