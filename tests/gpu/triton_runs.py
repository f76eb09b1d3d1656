"""Runs an optimizer on the Triton backend and on another, or only lays its launches out."""

import functools
import types
from unittest import mock

import torch
from helpers import build, movement_error, train, weights

from fusestep import backends
from fusestep.backends.triton.schedule import Schedule

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Every weight format and every state format, on both 16-bit dtypes.
FORMATS = [
    (BF16, "master32", "fp32"),
    (BF16, "master24", "int8"),
    (BF16, "stochastic", "bf16"),
    (BF16, "nearest", "scaled_fp16"),
    (FP16, "master32", "int4"),
    (FP16, "stochastic", "fp32"),
]
# The common options that change a kernel.
EXTRAS = dict(caution=True, cautious_weight_decay=True, ema_decay=0.9, ema_warmup=True)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def trained(name, shapes, device, backend="triton", dtype=FP32, steps=2, place=None, **options):
    """`place` may give each weight another layout."""
    params = weights(shapes, dtype, device=device)
    for p in params if place else ():
        p.data = place(p.data)
    optimizer = build(name, params, backend=backend, **options)
    train(optimizer, params, steps)
    return optimizer


def masters(optimizer):
    return [optimizer.master_weight(p) for p in params_of(optimizer)]


def assert_agrees(name, shapes, device, limit=1e-5, dtype=FP32, steps=2, **options):
    """With the reference backend on the CPU: each weight's movement, and each tensor of plain state."""
    ours, theirs = (
        trained(name, shapes, *where, dtype, steps, **options)
        for where in ((device, "triton"), ("cpu", "reference"))
    )
    start = params_of(build(name, weights(shapes, dtype)))
    for x, y, first in zip(masters(ours), masters(theirs), start, strict=True):
        assert torch.equal(x.cpu(), y) or movement_error([x], [y], [first]) <= limit, tuple(x.shape)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert ours.state[p].keys() == theirs.state[q].keys()
        for key, y in theirs.state[q].items():
            x, y = ours.state[p][key].cpu().cdouble().nan_to_num(), y.cdouble().nan_to_num()
            assert (x - y).abs().sum() <= limit * y.abs().sum(), (key, tuple(p.shape))


def launches(name, params, **options):
    """The jobs of each launch of one step. No kernel runs. `name` may also be what makes the optimizer."""
    found = []

    def prepare(backend, jobs, device):
        found.append(jobs)
        return types.SimpleNamespace(atomic=False, run=lambda memory, phase: None)

    for p in params:
        p.grad = torch.empty_like(p)
    make = name if callable(name) else functools.partial(build, name)
    with mock.patch.object(backends, "prepare", prepare):
        make(params, backend="reference", **options).step()
    return found


def jobs_of(name, params, **options):
    return [job for jobs in launches(name, params, **options) for job in jobs]


def schedules(name, params, **options):
    return list(map(Schedule, launches(name, params, **options)))
