"""For each class of another package, which of ours equals it. `run`, Trainer and the benchmarks read this.

To add one, add a row. Arguments of the same name are passed on. A call that sets any other keeps its class,
unless the row's dialect understands it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import dialects
from .dialects import LOW_RANK, NARROW
from .replacement import Replacement


class Equal(NamedTuple):
    ours: str
    dialect: type[Replacement] | None = Replacement  # None if we only compare with it
    options: Mapping[str, Any] = {}  # of ours; those that the user gives win


def _bitsandbytes(module: str, name: str, prefixes: tuple[str, ...] = ("",)) -> dict[str, Equal]:
    """A family of classes. The dialect reads the bits from the object, since they are also an argument."""
    names = [f"{prefix}{name}{bits}" for prefix in prefixes for bits in ("", "8bit", "32bit")]
    # These two lack the second average that their kernel needs, so there is nothing to equal.
    names = [each for each in names if not each.endswith("AdEMAMix32bit")]
    return {f"bitsandbytes.optim.{module}.{each}": Equal(name, dialects.Bitsandbytes) for each in names}


_TORCH = "ASGD Adadelta Adafactor Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_PAGED = ("", "Paged")

# By the module that defines the class. The first row for a class of ours is the one with its signature.
EQUALS = {
    **{f"torch.optim.{name}": Equal(name) for name in _TORCH.split() if hasattr(torch.optim, name)},
    "torch.optim.Adagrad": Equal("Adagrad", dialects.TorchAdagrad),
    "timm.optim.adabelief.AdaBelief": Equal("AdaBelief"),
    "timm.optim.adamp.AdamP": Equal("AdamP"),
    "timm.optim.adan.Adan": Equal("Adan"),
    "timm.optim.adopt.Adopt": Equal("Adopt"),
    "timm.optim.kron.Kron": Equal("Kron"),
    "timm.optim.lamb.Lamb": Equal("Lamb"),
    "timm.optim.laprop.LaProp": Equal("LaProp"),
    "timm.optim.lars.Lars": Equal("Lars"),
    "timm.optim.lion.Lion": Equal("Lion"),
    "timm.optim.muon.Muon": Equal("AdaMuon"),  # ours refuses every `algo` but "adamuon"
    "timm.optim.rmsprop_tf.RMSpropTF": Equal("RMSpropTF"),
    "timm.optim.sgdp.SGDP": Equal("SGDP"),
    "transformers.optimization.Adafactor": Equal("TransformersAdafactor", dialects.WideState),
    "came_pytorch.CAME.CAME": Equal("CAME", dialects.WideState),
    "prodigyopt.prodigy.Prodigy": Equal("Prodigy", dialects.Estimating),
    "prodigyplus.prodigy_plus_schedulefree.ProdigyPlusScheduleFree": Equal(
        "ProdigyPlusScheduleFree", dialects.ProdigyPlus
    ),
    "dadaptation.dadapt_adam.DAdaptAdam": Equal("DAdaptAdam", dialects.Estimating),
    "schedulefree.adamw_schedulefree.AdamWScheduleFree": Equal("ScheduleFreeAdamW", dialects.ScheduleFree),
    "schedulefree.radam_schedulefree.RAdamScheduleFree": Equal("RAdamScheduleFree", dialects.ScheduleFree),
    "schedulefree.sgd_schedulefree.SGDScheduleFree": Equal("SGDScheduleFree", dialects.ScheduleFree),
    "pytorch_optimizer.optimizer.ademamix.AdEMAMix": Equal("AdEMAMix", None),
    "pytorch_optimizer.optimizer.muon.normuon.NorMuon": Equal("NorMuon", None),
    "pytorch_optimizer.optimizer.soap.SOAP": Equal("SOAP", None),
    "pytorch_optimizer.optimizer.sgd.SignSGD": Equal("SignSGD"),
    "ultralytics.optim.muon.MuSGD": Equal("MuSGD"),
    "galore_torch.adamw.AdamW": Equal("GaLoreAdamW", dialects.LowRank, LOW_RANK),
    "apollo_torch.apollo.AdamW": Equal("APOLLOAdamW", dialects.LowRank, LOW_RANK),
    "optimi.stableadamw.StableAdamW": Equal("StableAdamW", dialects.KahanSums),
    "optimi.adam.Adam": Equal("Adam", dialects.Optimi),
    "optimi.adamw.AdamW": Equal("AdamW", dialects.Optimi),
    "optimi.lion.Lion": Equal("Lion", dialects.Optimi),
    "lion_pytorch.lion_pytorch.Lion": Equal("Lion", dialects.LionPytorch),
    "torchao.optim.adam.Adam4bit": Equal("Adam", dialects.Torchao, NARROW[4]),
    "torchao.optim.adam.Adam8bit": Equal("Adam", dialects.Torchao, NARROW[8]),
    "torchao.optim.adam.AdamFp8": Equal("Adam", dialects.Torchao, NARROW[8]),
    "torchao.optim.adam.AdamW4bit": Equal("AdamW", dialects.Torchao, NARROW[4]),
    "torchao.optim.adam.AdamW8bit": Equal("AdamW", dialects.Torchao, NARROW[8]),
    "torchao.optim.adam.AdamWFp8": Equal("AdamW", dialects.Torchao, NARROW[8]),
    **_bitsandbytes("adam", "Adam", _PAGED),
    **_bitsandbytes("adamw", "AdamW", _PAGED),
    **_bitsandbytes("ademamix", "AdEMAMix", _PAGED),
    **_bitsandbytes("lion", "Lion", _PAGED),
    **_bitsandbytes("adagrad", "Adagrad"),
    **_bitsandbytes("rmsprop", "RMSprop"),
    **_bitsandbytes("sgd", "SGD"),
}
REPLACED = {path: equal for path, equal in EQUALS.items() if equal.dialect is not None}
PACKAGES = sorted({path.partition(".")[0] for path in REPLACED})


def peer_path(name: str) -> str | None:
    """The class whose signature and results ours of this name has."""
    return next((path for path, equal in EQUALS.items() if equal.ours == name), None)
