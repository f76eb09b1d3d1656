"""Schedule-free's `train()` and `eval()` add no noise to the weights, in any format."""

import copy

import pytest
import schedulefree
import torch
from helpers import build, snapshot, train, weights

NAMES = ["ScheduleFreeAdamW", "RAdamScheduleFree", "SGDScheduleFree"]
SHAPES = [(100, 200)]
# Each format's spacing, relative to the weight.
FORMATS = [
    (torch.bfloat16, "stochastic", 2**-8),
    (torch.bfloat16, "nearest", 2**-8),
    (torch.bfloat16, "master24", 2**-16),
    (torch.bfloat16, "master32", 2**-24),
    (torch.float16, "stochastic", 2**-11),
    (torch.float16, "master24", 2**-19),
    (torch.float32, "master32", 2**-24),
]


def switch(optimizer, times=1):
    for _ in range(times):
        optimizer.eval()
        optimizer.train()


@pytest.mark.parametrize(("dtype", "weight_format", "spacing"), FORMATS)
@pytest.mark.parametrize(("name", "beta"), list(zip(NAMES, (0.9, 0.98, 0.5), strict=True)))  # 0.5 makes ties
def test_switching_back_and_forth_does_not_drift(name, beta, dtype, weight_format, spacing):
    (p,) = weights(SHAPES, dtype)
    momentum = {"momentum": beta} if name.startswith("SGD") else {"betas": (beta, 0.99)}
    optimizer = build(name, [p], weight_format=weight_format, **momentum)
    train(optimizer, [p], 12)
    start = optimizer.master_weight(p)
    switch(optimizer, 300)
    assert (optimizer.master_weight(p) - start).norm() < spacing / 2 * start.norm()


@pytest.mark.parametrize("weight_format", ["stochastic", "master24"])
def test_a_switch_rounds_the_peers_average_to_nearest(weight_format):
    (p,), (q,) = weights(SHAPES, torch.bfloat16), weights(SHAPES)
    optimizer = build("ScheduleFreeAdamW", [p], weight_format=weight_format)
    train(optimizer, [p], 12)
    other = schedulefree.AdamWScheduleFree([q])
    other.load_state_dict(optimizer.torch_state_dict())
    q.data = optimizer.master_weight(p)
    optimizer.eval()
    other.eval()
    half_spacing = 2**-8 if weight_format == "stochastic" else 2**-16
    torch.testing.assert_close(optimizer.master_weight(p), q.data, rtol=half_spacing, atol=1e-8)


@pytest.mark.parametrize("name", NAMES)
def test_switching_after_every_step_loses_no_update_smaller_than_the_spacing(name):
    moved = []
    for dtype in (torch.bfloat16, torch.float32):
        p = torch.nn.Parameter((1 + weights(SHAPES)[0].abs()).bfloat16().to(dtype))
        start, optimizer = p.detach().clone(), build(name, [p], lr=5e-4, weight_format="stochastic")
        for _ in range(100):
            p.grad = torch.ones_like(p)
            optimizer.step()
            switch(optimizer)
        moved.append((start.double() - p.double()).mean().item())
    assert moved[0] == pytest.approx(moved[1], rel=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_in_eval_mode_resumes_exactly_however_often_the_run_switches(name):
    params = weights(SHAPES, torch.bfloat16)
    whole = build(name, params, weight_format="stochastic")
    train(whole, params, 6)
    whole.eval()
    copies = copy.deepcopy(params)
    resumed = build(name, copies, weight_format="stochastic")
    resumed.load_state_dict(whole.state_dict())
    resumed.train()
    whole.train()
    switch(whole, 3)
    train(whole, params, 3, first=6)
    train(resumed, copies, 3, first=6)
    assert snapshot(resumed) == snapshot(whole)
