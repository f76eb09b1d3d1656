"""Every PyTorch optimizer, fused.

Write `fusestep.AdamW` for `torch.optim.AdamW`. `fusestep.names()` lists the optimizers, and
`help(fusestep.Optimizer)` has the options and methods that they share.
"""

import sys
from typing import TYPE_CHECKING

from torch.optim import lr_scheduler, swa_utils

from . import amp, extend, registry, rule
from .amp.masters import master_state_dict
from .compat.patch import patch_torch
from .optimizers.adabelief import AdaBelief
from .optimizers.adam import Adam, Adamax, AdamW, NAdam, RAdam
from .optimizers.adan import Adan
from .optimizers.adaptive import Adadelta, Adagrad, RMSprop, RMSpropTF
from .optimizers.adaptive_muon import AdaMuon, NorMuon
from .optimizers.ademamix import AdEMAMix
from .optimizers.averaged import ASGD
from .optimizers.bert_adam import BertAdam
from .optimizers.distance import DAdaptAdam, Prodigy
from .optimizers.factored import CAME, Adafactor, TransformersAdafactor
from .optimizers.kron import Kron
from .optimizers.lamb import Lamb
from .optimizers.lion import Lion
from .optimizers.low_rank import APOLLOAdamW, GaLoreAdamW
from .optimizers.muon import Muon
from .optimizers.musgd import MuSGD
from .optimizers.normalized import Adopt, LaProp
from .optimizers.prodigy_plus import ProdigyPlusScheduleFree
from .optimizers.projected import SGDP, AdamP
from .optimizers.routing import low_rank_groups, muon_groups
from .optimizers.rprop import Rprop
from .optimizers.schedule_free import RAdamScheduleFree, ScheduleFreeAdamW, SGDScheduleFree
from .optimizers.sgd import SGD, Lars
from .optimizers.sign_sgd import SignSGD
from .optimizers.soap import SOAP
from .optimizers.sparse import RowWiseAdagrad, SparseAdam
from .optimizers.stable_adamw import StableAdamW
from .registry import create, names
from .runtime.optimizer import Optimizer
from .runtime.options import CommonOptions

__version__ = "0.2.0"

# So that `from fusestep.lr_scheduler import ...` works too.
sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})

AdamWScheduleFree = ScheduleFreeAdamW  # some trainers call `train()` only on names with this ending

if not TYPE_CHECKING:  # or a type checker would take any name for one of ours

    def __getattr__(name):
        advice = registry.line_to_write(name)
        raise AttributeError(
            f"module 'fusestep' has no attribute {name!r}" + (f". {advice}" if advice else "")
        )


__all__ = [
    "ASGD",
    "CAME",
    "SGD",
    "SGDP",
    "SOAP",
    "APOLLOAdamW",
    "AdEMAMix",
    "AdaBelief",
    "AdaMuon",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamP",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "Adopt",
    "BertAdam",
    "CommonOptions",
    "DAdaptAdam",
    "GaLoreAdamW",
    "Kron",
    "LaProp",
    "Lamb",
    "Lars",
    "Lion",
    "MuSGD",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProdigyPlusScheduleFree",
    "RAdam",
    "RAdamScheduleFree",
    "RMSprop",
    "RMSpropTF",
    "RowWiseAdagrad",
    "Rprop",
    "SGDScheduleFree",
    "ScheduleFreeAdamW",
    "SignSGD",
    "SparseAdam",
    "StableAdamW",
    "TransformersAdafactor",
    "amp",
    "create",
    "extend",
    "low_rank_groups",
    "lr_scheduler",
    "master_state_dict",
    "muon_groups",
    "names",
    "patch_torch",
    "rule",
    "swa_utils",
]
