"""The optimizers that ours are compared with, where they are installed."""

import functools
import importlib
import importlib.util
import sys
import types
from typing import Any

import torch

_TIMM = {
    "Lamb": "lamb",
    "Lars": "lars",
    "AdamP": "adamp",
    "SGDP": "sgdp",
    "RMSpropTF": "rmsprop_tf",
    "Lion": "lion",
    "Adopt": "adopt",
    "AdaMuon": "muon",
    "Adan": "adan",
    "AdaBelief": "adabelief",
    "LaProp": "laprop",
}
_OTHERS = {
    "NorMuon": ("pytorch_optimizer", "NorMuon"),
    "SOAP": ("pytorch_optimizer", "SOAP"),
    "CAME": ("came_pytorch", "CAME"),
    "AdEMAMix": ("pytorch_optimizer", "AdEMAMix"),
    "ScheduleFreeAdamW": ("schedulefree", "AdamWScheduleFree"),
    "RAdamScheduleFree": ("schedulefree", "RAdamScheduleFree"),
    "SGDScheduleFree": ("schedulefree", "SGDScheduleFree"),
    "Prodigy": ("prodigyopt", "Prodigy"),
    "DAdaptAdam": ("dadaptation", "DAdaptAdam"),
    "StableAdamW": ("optimi", "StableAdamW"),
    "TransformersAdafactor": ("transformers.optimization", "Adafactor"),
}


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def timm_optim(module: str) -> Any:
    """A module of timm.optim, without timm's own `__init__`, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("timm is not installed (pip install --no-deps timm)")
    root = spec.submodule_search_locations[0]
    for name, path in (("_timm", root), ("_timm.optim", f"{root}/optim")):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [path]
    return importlib.import_module(f"_timm.optim.{module}")


def package_of(name: str) -> str | None:
    """The package with the class that ours of this name equals."""
    if name in _TIMM:
        return "timm"
    if name in _OTHERS:
        return _OTHERS[name][0].partition(".")[0]
    return "torch" if hasattr(torch.optim, name) else None


def _with_groups(cls: Any) -> Any:
    """For a class that takes only groups which say whether they use Muon."""

    @functools.wraps(cls, updated=())
    def make(params: Any, **options: Any) -> Any:
        groups = list(params)
        if not isinstance(groups[0], dict):
            kinds = {use: [p for p in groups if (p.ndim > 1) == use] for use in (True, False)}
            groups = [{"params": its, "use_muon": use} for use, its in kinds.items() if its]
        return cls(groups, **options)

    return make


def peer(name: str) -> Any:
    """The class that ours of this name equals, or None if no package has one."""
    if name == "NorMuon":
        return _with_groups(importlib.import_module("pytorch_optimizer").NorMuon)
    if name == "AdaMuon":
        return functools.partial(timm_optim("muon").Muon, algo="adamuon")
    if name in _TIMM:
        return getattr(timm_optim(_TIMM[name]), name)
    if name in _OTHERS:
        return getattr(importlib.import_module(_OTHERS[name][0]), _OTHERS[name][1])
    return getattr(torch.optim, name, None)
