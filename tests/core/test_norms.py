"""The gradient norm, and clipping by it."""

import math

import pytest
import torch
from helpers import AWKWARD_SHAPES, movement_error, raw, set_gradients, weights
from torch import nn

import fusestep

BACKENDS = ["llvm", "reference"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_of_a_hundred_million_elements(dtype):
    # All positive and alike, which is the worst case for a running sum.
    piece = (1 + torch.rand(100_000, generator=torch.Generator().manual_seed(0))).to(dtype)
    p = nn.Parameter(torch.empty(10**8, dtype=dtype))
    p.grad = piece.repeat(1000)
    norm = fusestep.SGD([p], backend="llvm").clip_grad_norm_(math.inf)
    assert norm.item() == pytest.approx(piece.double().norm().item() * 1000**0.5, rel=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 3e38),
        (torch.bfloat16, 3e38),
        (torch.float16, 6e4),
        (torch.float64, 1e150),
        (torch.float32, 1e-30),
    ],
)
def test_extreme_finite_gradients_neither_overflow_nor_vanish(dtype, size, backend):
    p = nn.Parameter(torch.zeros(10_000, dtype=dtype))
    p.grad = torch.full_like(p, size)
    size = p.grad[0].item()
    optimizer = fusestep.SGD([p], 1.0, max_grad_norm=1.0, skip_nonfinite=True, backend=backend)
    optimizer.step()
    assert not optimizer.step_skipped and optimizer.grad_norm.item() == pytest.approx(
        100 * size, rel=1e-9, abs=0
    )
    # The factor that clips 3e38 is a subnormal fp32 number, with 14 bits.
    assert optimizer.master_weight(p)[-1].item() == pytest.approx(-min(size, 0.01), rel=2**-14, abs=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "lr"), [("Lars", 500.0), ("Lamb", 0.5)])
def test_a_huge_weights_norm_does_not_overflow(name, lr, backend):
    results = []
    for dtype in (torch.float32, torch.float64):
        (p,) = weights([(43, 17)], dtype)
        p.data *= 1e25
        start = p.detach().clone()
        set_gradients([p], 0)
        fusestep.create(name, [p], lr=lr, weight_decay=0.1, backend=backend).step()
        results.append([p])
    assert movement_error(*results, [start]) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("order", [1, 2, math.inf, "inf", 3.5, 0.5])
def test_clip_grad_norm_is_torchs(order, dtype, backend):
    ours, theirs = weights(AWKWARD_SHAPES, dtype), weights(AWKWARD_SHAPES, dtype)
    optimizer = fusestep.SGD([*ours, *weights([(3,)])], backend=backend)  # the last has no gradient
    for limit in (1e12, 0.5):
        for params in (ours, theirs):
            set_gradients(params, 0)
        before = [raw(p.grad) for p in ours]
        norm = optimizer.clip_grad_norm_(limit, order)
        assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(theirs, limit, order).item(), rel=1e-5)
        assert ([raw(p.grad) for p in ours] == before) == (limit > 1)
        for p, q in zip(ours, theirs, strict=True):
            torch.testing.assert_close(p.grad, q.grad, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("order", [1, 2, math.inf, 3.5])
def test_a_nan_reaches_the_norm(order, backend):
    params = weights([(37,), (300,)])
    set_gradients(params, 0)
    params[1].grad[100] = math.nan
    assert fusestep.SGD(params, backend=backend).clip_grad_norm_(1.0, order).isnan()


def test_no_gradients_have_norm_zero_and_bad_arguments_are_named():
    optimizer = fusestep.SGD(weights([(3,)]))
    assert optimizer.clip_grad_norm_(1.0) == 0 and optimizer.grad_norm is None and not optimizer.step_skipped
    with pytest.raises(ValueError, match="norm_type"):
        optimizer.clip_grad_norm_(1.0, 0)
    with pytest.raises(ValueError, match="max_norm"):
        optimizer.clip_grad_norm_(-1.0)
