"""What many test modules share: peers, data, and the measure of agreement."""

import ctypes
import functools

import musgd_formula
import pytest
import shared_probe
import sparse_runs
import torch

import fusestep
from fusestep.cli import peers
from fusestep.cli.peers import timm_optim  # noqa: F401
from fusestep.rule import Opaque
from fusestep.runtime.explain import plans_of

# Each optimizer's options where a test needs no particular ones: all state in use, and visible movement.
USUAL = {name: {"lr": 1e-2} for name in fusestep.names()} | {
    "SGD": {"lr": 1e-2, "momentum": 0.9},
    "Lars": {"lr": 1.0, "momentum": 0.9, "weight_decay": 0.01},
    "SGDP": {"lr": 1e-2, "momentum": 0.9, "weight_decay": 0.01},
    "NorMuon": {"lr": 1e-2, "adamw_lr": 1e-2},
    "MuSGD": {"lr": 1e-2, "momentum": 0.9, "use_muon": True},
    "Adadelta": {"lr": 1.0},
    # From the default d0, the first steps would be a few of fp32's own.
    "Prodigy": {"lr": 1.0, "d0": 3e-3},
    "ProdigyPlusScheduleFree": {"lr": 1.0, "d0": 3e-3},
    "DAdaptAdam": {"lr": 1.0, "d0": 3e-3},
    "TransformersAdafactor": {"lr": 1e-2, "relative_step": False, "scale_parameter": False},
    "RAdamScheduleFree": {"lr": 1e-2, "silent_sgd_phase": False},  # or its first four steps rest
    "StableAdamW": {"lr": 1e-2, "triton": False},  # or the peer asks for a GPU
}
MUONS = ("Muon", "NorMuon", "AdaMuon", "MuSGD")  # they iterate in bf16
WITHOUT_DECAY = ("Rprop", "SparseAdam")
LOW_RANK = ("GaLoreAdamW", "APOLLOAdamW")
WITH_CALLS = (*MUONS, "SOAP", "Kron", *LOW_RANK)
AWKWARD_SHAPES = [(), (1,), (37,), (1, 53), (53, 1), (13, 17), (3, 1100), (300, 5), (6, 5, 3, 3), (2, 3, 40)]


def _no_muon(*args, **options):
    pytest.skip("torch.optim has Muon from 2.9")


def peer(name):
    if name == "Muon":
        return getattr(torch.optim, name, _no_muon)
    if name in ("Kron", "MuSGD"):
        return shared_probe.kron() if name == "Kron" else musgd_formula.MuSGD
    return getattr(sparse_runs, name, None) or peers.peer(name)


def ready(optimizer):
    """The optimizer, in the mode in which it can step."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def _apart(start, shape, group):
    zeros = start(shape, group)
    return None if zeros is None else torch.diag(torch.arange(1.0, len(zeros) + 1))


class SOAP(fusestep.SOAP):
    """Its averages start at full rank. Otherwise a last bit picks another basis for their null space."""

    slots = {
        name: Opaque(functools.partial(_apart, slot.start)) if name.startswith("GG") else slot
        for name, slot in fusestep.SOAP.slots.items()
    }


def with_rank(params, rank):
    """Groups for GaLore and APOLLO."""
    matrices = dict(params=[p for p in params if p.ndim >= 2], rank=rank, update_proj_gap=2)
    return [each for each in (matrices, {"params": [p for p in params if p.ndim < 2]}) if each["params"]]


def build(name, params, rank=2, **options):
    """Our optimizer with its usual options. Muon, GaLore and APOLLO leave vectors to AdamW."""
    params = list(params)
    if name == "SOAP":
        return SOAP(params, **USUAL[name] | options)
    if name == "NorMuon":  # the same rate and decay for both kinds of weight
        same = {"adamw_lr": "lr", "adamw_wd": "weight_decay"}
        options = {own: options[key] for own, key in same.items() if key in options} | options
    needs_groups = name in ("Muon", "NorMuon", "MuSGD") and not isinstance(params[0], dict)
    if needs_groups and any(p.ndim < 2 for p in params):
        params = [
            {"params": [p for p in params if (p.ndim >= 2) == use], "use_muon": use} for use in (True, False)
        ]
    if name in LOW_RANK and rank and not isinstance(params[0], dict):
        params = with_rank(params, rank)
    return ready(fusestep.create(name, params, **USUAL[name] | options))


def weights(shapes, dtype=torch.float32, seed=0, device="cpu"):
    """Parameters with the same values for the same arguments."""
    generator = torch.Generator().manual_seed(seed)
    wide = dtype if dtype.is_complex else torch.float32
    values = [0.1 * torch.randn(shape, generator=generator, dtype=wide) for shape in shapes]
    return [torch.nn.Parameter(x.to(device, dtype)) for x in values]


def set_gradients(params, step, scale=1.0):
    """Gradients that depend only on the step and the shapes, laid out as their weights."""
    generator = torch.Generator().manual_seed(1000 + step)
    for p in params:
        values = torch.randn(p.shape, generator=generator, dtype=p.dtype if p.is_complex() else torch.float32)
        p.grad = torch.empty_like(p).copy_(scale * values)


def give_gradient(p, grad):
    """Of any dtype."""
    if hasattr(p, "grad_dtype"):
        p.grad_dtype = None
        p.grad = grad
    else:  # before torch 2.10, only this gets round the check
        p.grad = torch.empty_like(p)
        p.grad.data = grad


def train(optimizer, params, steps, first=0, scale=1.0):
    for step in range(first, first + steps):
        set_gradients(params, step, scale)
        optimizer.step()


def movement_error(ours, theirs, initial):
    """Σ|ours − theirs| / Σ|their movement|. A wrong update would hide in the weights themselves."""

    def distance(xs, ys):
        pairs = zip(xs, ys, strict=True)
        return sum(
            (x.detach().cpu().cdouble() - y.detach().cpu().cdouble()).abs().sum().item() for x, y in pairs
        )

    return distance(ours, theirs) / distance(theirs, initial)


def raw(tensor):
    """A tensor's bytes: equal only if every bit is, NaN and -0 included."""
    x = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(x.data_ptr(), x.nbytes) if x.nbytes else b""


def snapshot(optimizer):
    """Every byte of an optimizer's weights and state."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    states = [optimizer.state.get(p, {}) for p in params]
    return [raw(p) for p in params], [
        {k: raw(torch.as_tensor(x)) for k, x in state.items()} for state in states
    ]


def planned(optimizer):
    """What the runtime knows of an optimizer, and each weight with its plan."""
    opt = optimizer._view()
    return opt, plans_of(opt, optimizer._engine.params(opt))
