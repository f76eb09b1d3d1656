"""Every PyTorch optimizer, fused."""

from . import amp, extend, rule
from .amp.masters import master_state_dict
from .optimizers.adam import Adam, Adamax, AdamW, NAdam, RAdam
from .optimizers.adaptive import Adadelta, Adagrad, RMSprop, RMSpropTF
from .optimizers.ademamix import AdEMAMix
from .optimizers.averaged import ASGD, ScheduleFreeAdamW
from .optimizers.bert_adam import BertAdam
from .optimizers.factored import CAME, Adafactor
from .optimizers.lamb import Lamb
from .optimizers.lion import Lion
from .optimizers.muon import Muon, muon_groups
from .optimizers.projected import SGDP, AdamP
from .optimizers.rprop import Rprop
from .optimizers.sgd import SGD, Lars
from .registry import create, names
from .runtime.optimizer import Optimizer
from .runtime.options import CommonOptions

__version__ = "0.1.0"

__all__ = [
    "ASGD",
    "CAME",
    "SGD",
    "SGDP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamP",
    "AdamW",
    "Adamax",
    "BertAdam",
    "CommonOptions",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "RMSpropTF",
    "Rprop",
    "ScheduleFreeAdamW",
    "amp",
    "create",
    "extend",
    "master_state_dict",
    "muon_groups",
    "names",
    "rule",
]
