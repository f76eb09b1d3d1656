"""GaLore and APOLLO under Trainer: their options, and the groups that `optim_target_modules` stands for."""

from collections.abc import Container
from typing import Any

from torch import nn
from transformers.trainer_utils import check_target_module_exists

from ..optimizers.low_rank import APOLLOAdamW, GaLoreAdamW, LowRankAdamW
from ..optimizers.routing import low_rank_groups

Group = dict[str, Any]
_RANK = 128  # the stock Trainer's


def group_keys(cls: type) -> tuple[str, ...]:
    """The options that go to a class's low-rank group, and not to its constructor; if any."""
    return ("rank", *cls._rank_defaults) if issubclass(cls, LowRankAdamW) else ()


def is_layerwise(args: Any) -> bool:
    return bool(args.optim.endswith("_layerwise"))


def unused_by_stock(cls: type) -> tuple[str, ...]:
    """The `TrainingArguments` that the stock Trainer does not pass on to the class."""
    return ("weight_decay", *(("adam_beta1", "adam_beta2", "adam_epsilon") if cls is GaLoreAdamW else ()))


def stock_options(args: Any) -> dict[str, Any]:
    """Under the stock Trainer these classes keep their own defaults, and the 8-bit one has bitsandbytes'."""
    options: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-6}
    if "8bit" in args.optim:
        options |= {"eps": 1e-8, "weight_decay": 1e-2}
    if is_layerwise(args):  # it has stepped and freed every gradient before it clips
        options["max_grad_norm"] = None
    return options


def _targeted(model: nn.Module, targets: Any) -> tuple[Group, Group]:
    """The stock Trainer's two groups, so that its checkpoints fit. They have the frozen weights too."""
    if not isinstance(targets, list | str):
        raise ValueError(
            f"optim_target_modules={targets!r} does not say which weights get a low rank. Give a list of "
            "modules' names, a regular expression, or 'all-linear'"
        )
    every = isinstance(targets, str) and targets.replace("_", "-") == "all-linear"
    names = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and (every or check_target_module_exists(targets, name))
    }
    plain, low = (
        [each for each in model.named_parameters() if (each[0] in names) == its] for its in (False, True)
    )
    if not low:
        raise ValueError(f"optim_target_modules={targets!r} matches no nn.Linear with a weight of its own")
    return {"params": plain}, {"params": low}


def take_keys(cls: type, options: dict[str, Any]) -> Group:
    """Removes the low-rank group's keys from the constructor's options, and returns them."""
    return {"rank": _RANK} | {name: options.pop(name) for name in group_keys(cls) if name in options}


def groups(args: Any, model: nn.Module, keys: Group) -> list[Group]:
    """For a class that the user has picked."""
    if args.optim_target_modules is None:
        return low_rank_groups(model, **keys)
    plain, low = _targeted(model, args.optim_target_modules)
    return [plain, low | keys]


def stock_groups(cls: type, args: Any, model: nn.Module, keys: Group, given: Container[str]) -> list[Group]:
    """For a class that `optim` names. `given` are the names in `optim_args`."""
    plain, low = _targeted(model, args.optim_target_modules)
    if "8bit" in args.optim:
        plain["correct_eps"] = low["correct_eps"] = True
    if cls is APOLLOAdamW:
        adams = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        low |= {name: value for name, value in adams.items() if name not in given}
        if is_layerwise(args):  # there, each weight is the first of an optimizer of its own
            low["proj_seed"] = 1
    return [group for group in (plain, low | keys) if group["params"]]
