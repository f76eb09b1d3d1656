"""The optimizer's class and options that transformers' `TrainingArguments` stand for."""

import ast
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import transformers

from ..extend import CommonOptions
from ..registry import class_named
from ..runtime.optimizer import Optimizer

Choice = tuple[type[Optimizer], dict[str, Any]]

_ADAM_ARGUMENTS = ("adam_beta1", "adam_beta2", "adam_epsilon")
_WORDS = {"true": True, "false": False, "none": None}
# Such a name is chosen for memory, and a 16-bit weight's low bits would double its state.
_NARROW = {
    "8bit": {"state_format": "int8", "weight_format": "stochastic"},
    "4bit": {"state_format": "int4", "weight_format": "stochastic"},
}
# Each `optim=` without its "paged_" and its bits.
_CLASSES = {
    **dict.fromkeys(("adamw", "adamw_bnb", "adamw_torch", "adamw_torch_fused"), "AdamW"),
    **dict.fromkeys(("adamw_torch_xla", "adamw_torch_npu_fused"), "AdamW"),
    **dict.fromkeys(("rmsprop", "rmsprop_bnb"), "RMSprop"),
    "adafactor": "TransformersAdafactor",
    "adagrad": "Adagrad",
    "ademamix": "AdEMAMix",
    "lion": "Lion",
    "schedule_free_adamw": "ScheduleFreeAdamW",
    "schedule_free_radam": "RAdamScheduleFree",
    "schedule_free_sgd": "SGDScheduleFree",
    "sgd": "SGD",
    "stable_adamw": "StableAdamW",
}


def parsed(text: str | None) -> dict[str, Any]:
    """`optim_args`, such as "state_format=int8, betas=(0.9, 0.95)". A bare word is a string."""
    try:
        call = ast.parse(f"options({(text or '').strip()})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError("a value has no name")
        options = {
            str(each.arg): _WORDS.get(each.value.id.lower(), each.value.id)
            if isinstance(each.value, ast.Name)
            else ast.literal_eval(each.value)
            for each in call.keywords
        }
        if len(options) < len(call.keywords):
            raise ValueError("a name comes twice")
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"optim_args={text!r} is not like 'state_format=int8,betas=(0.9,0.95)', with each name once"
        ) from error
    return options


def _of_bitsandbytes_ademamix(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Takes its own names out of `given`."""
    usual = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "beta3": 0.9999}
    betas, steps = tuple(given.pop(*each) for each in usual.items()), given.pop("t_alpha", None)
    if steps != given.pop("t_beta3", None):
        raise ValueError("t_alpha and t_beta3 differ, and AdEMAMix has one t_alpha_beta3 for both")
    return {"betas": betas, "t_alpha_beta3": steps, "weight_decouple": True}


def _by_name(args: Any, given: dict[str, Any]) -> Choice:
    """With the settings that Trainer would give the class of that name."""
    optim = getattr(args.optim, "value", args.optim)
    stem, _, bits = optim.rpartition("_") if optim.endswith("bit") else (optim, "", "")
    options: dict[str, Any] = dict(_NARROW.get(bits, {}))
    if "optimizer" in given:
        if stem not in ("adamw_torch", "adamw_torch_fused") or bits:
            raise ValueError(f"optim={optim!r} and optim_args both choose the optimizer. Drop one")
        return class_named(str(given.pop("optimizer"))), {}
    if (name := _CLASSES.get(stem.removeprefix("paged_"))) is None:
        raise ValueError(
            f"fusestep has no optimizer for optim={optim!r}. Name ours, as in optim_args='optimizer=Lamb'"
        )
    if stem.startswith("paged_"):
        warnings.warn(f"optim={optim!r}: fusestep keeps the state beside the weights, unpaged", stacklevel=1)
    if name == "AdEMAMix":
        options |= _of_bitsandbytes_ademamix(args, given)
    if stem in ("schedule_free_adamw", "schedule_free_sgd"):
        options["warmup_steps"] = args.warmup_steps
    return class_named(name), options


def _unknown(cls: type[Optimizer], given: Mapping[str, Any]) -> list[str]:
    return sorted(given.keys() - inspect.signature(cls).parameters.keys() - CommonOptions.__optional_keys__)


def choice(args: Any, explicit: tuple[Any, Mapping[str, Any]] | None) -> Choice:
    """`explicit` is `optimizer_cls_and_kwargs`. It wins, and what it leaves no place for is warned of."""
    given = parsed(args.optim_args)
    if explicit is None:
        cls, implied = _by_name(args, given)
        if unknown := _unknown(cls, given):
            raise ValueError(f"optim_args has {unknown}, which {cls.__name__} does not take")
    else:
        cls, implied = explicit[0], {}
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise TypeError(f"this Trainer needs a fusestep optimizer's class, not {cls!r}")
        if unused := sorted({*_unknown(cls, given), *(given.keys() & explicit[1].keys())}):
            warnings.warn(
                f"optimizer_cls_and_kwargs leaves no place for {unused} of optim_args", stacklevel=1
            )
        given = {name: x for name, x in given.items() if name not in unused} | dict(explicit[1])
    for name in given.keys() & {"weight_decay", "max_grad_norm"}:
        raise ValueError(f"Trainer would override the optimizer's {name}. Set it in TrainingArguments")
    return cls, _options(cls, args) | implied | given


def _options(cls: type[Optimizer], args: Any) -> dict[str, Any]:
    """The `TrainingArguments`, under the names that the class has for them."""
    defaults = {name: x.default for name, x in inspect.signature(cls).parameters.items()}
    betas, epsilon = (args.adam_beta1, args.adam_beta2), args.adam_epsilon
    options = {
        "lr": args.learning_rate,
        "max_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else None,
    }
    if defaults.get("adamw_lr") is not None:  # or embeddings and norms would ignore `learning_rate`
        options["adamw_lr"] = args.learning_rate
    unused: tuple[str, ...] = ()
    if "adamw_betas" in defaults:
        options |= {"adamw_betas": betas, "adamw_eps": epsilon}
    elif "b1" in defaults:
        options |= {"b1": betas[0], "b2": betas[1], "e": epsilon}
    elif isinstance(defaults.get("betas"), tuple):
        options["betas"] = (*betas, *defaults["betas"][2:])
        if isinstance(defaults.get("eps"), float):
            options["eps"] = epsilon
        else:
            unused = _ADAM_ARGUMENTS[2:]
    else:
        unused = _ADAM_ARGUMENTS
    if "relative_step" in defaults:  # as Trainer sets up its own Adafactor
        options |= {"relative_step": False, "scale_parameter": False}
    if "weight_decay" not in defaults:
        unused += ("weight_decay",)
    for name in unused:
        if getattr(args, name) != getattr(transformers.TrainingArguments, name):
            raise ValueError(f"TrainingArguments sets {name}, which {cls.__name__} has no place for")
    return options
