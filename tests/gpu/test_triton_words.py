"""The shortcuts that save instructions change no bit."""

import math

import pytest
import torch
from helpers import build, raw, set_gradients, snapshot, weights
from triton_runs import BF16, FP16, FP32, schedules

import fusestep


@pytest.mark.parametrize(
    ("dtype", "weight_format", "state_format"),
    [
        (BF16, "master24", "int8"),
        (BF16, "stochastic", "int4"),
        (BF16, "master32", "scaled_fp16"),
        (FP16, "master24", "int4"),
    ],
)
@pytest.mark.slow
def test_codes_in_words_have_the_bits_of_the_reference_at_every_size(
    dtype, weight_format, state_format, device
):
    options, shapes = dict(weight_format=weight_format, state_format=state_format), [(64, 64)]
    assert "pick_bytes" in schedules("AdamW", weights(shapes, dtype), **options)[-1].grids[-1].source.text
    low, high = (-140, 60) if dtype == BF16 else (-26, 12)
    # Rows from subnormal to huge, with zeros in them, and one whose squares overflow.
    scales = 2 ** torch.linspace(low, high, 64)[:, None] * (torch.arange(64) % 7 > 0)
    results = []
    for where, backend in ((device, "triton"), ("cpu", "reference")):
        params = weights(shapes, dtype, device=where)
        params[0].data[:, ::5] = 0
        optimizer = build("AdamW", params, backend=backend, **options)
        for step in range(2):
            set_gradients(params, step)
            params[0].grad.copy_(params[0].grad.cpu() * scales)
            params[0].grad[63, 40] = 1e30 if step and dtype == BF16 else 1
            optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.parametrize("lane", [3, 19])
def test_a_nan_in_either_half_spoils_its_block_and_no_other(lane, device):
    params = weights([(64, 64)], BF16, device=device)
    optimizer = build("AdamW", params, backend="triton", state_format="int8")
    set_gradients(params, 0)
    params[0].grad[5, 32 + lane] = -math.nan
    optimizer.step()
    for key in ("exp_avg_int8_scale", "exp_avg_sq_int8_scale"):
        assert optimizer.state[params[0]][key].isnan().nonzero().tolist() == [[5, 1]]


def test_a_norm_squares_every_float_exactly(device):
    limits = torch.finfo(FP32)
    sizes = [0.0, 2**-149, 3 * 2**-149, limits.tiny - 2**-149, limits.tiny, 0.1, limits.max, math.inf]
    w = torch.zeros(1, device=device)
    optimizer = fusestep.SGD([w], backend="triton", max_grad_norm=1.0)
    for value in [*sizes, *(-x for x in sizes), math.nan]:
        w.grad = torch.tensor([value], device=device)
        expected = w.grad.double().abs()
        optimizer.step()
        assert raw(optimizer.grad_norm.nan_to_num(7, 8)) == raw(expected.nan_to_num(7, 8)), value
