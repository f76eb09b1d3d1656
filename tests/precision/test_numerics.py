"""Tiny and huge gradients, spikes, weights that users overwrite, and noise that must not repeat."""

import pytest
import torch
from helpers import MUONS, USUAL, WITH_CALLS, build, movement_error, peer, raw, ready, train, weights

import fusestep

NARROW = ["bf16", "scaled_fp16", "int8", "int4"]
WITH_PEERS = [name for name in fusestep.names() if name not in ("BertAdam", *WITH_CALLS)]


def beside_the_peer(name, gradients, shape=(6, 7), **options):
    """Both runs' weights, after each has started from zeros and taken the gradients."""
    options |= {"max_grad_norm": None} if name == "Lamb" else {}
    runs = []
    for cls in (getattr(fusestep, name), peer(name)):
        p = torch.nn.Parameter(torch.zeros(shape))
        optimizer = ready(cls([p], **USUAL[name] | options))
        for gradient in gradients:
            p.grad = gradient.clone()
            optimizer.step()
        runs.append(p.detach())
    return runs


def noise(steps, shape=(6, 7)):
    return torch.randn(steps, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("eps", [0, 1e-30])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adagrad", "RMSprop", "AdamP"])
def test_gradients_whose_squares_are_subnormal_move_as_in_the_peer(name, eps):
    ours, theirs = beside_the_peer(name, noise(40) * 1e-19, eps=eps, weight_decay=0)
    assert movement_error([ours], [theirs], [0 * ours]) < 1e-4  # subnormals have few bits


@pytest.mark.parametrize("name", ["Lion", "Rprop"])
def test_a_subnormal_average_keeps_its_sign(name):
    ours, theirs = beside_the_peer(
        name, [torch.full((6, 7), 1e-39), torch.full((6, 7), 1e3 * (name == "Rprop"))]
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("state_format", ["fp32", *NARROW])
@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_weight_whose_gradient_falls_to_zero_stays_finite_without_epsilon(name, state_format):
    p = torch.nn.Parameter(torch.ones(64, 64))
    fast = {"betas": (0.3, 0.6)} if name == "Adam" else {"alpha": 0.6}
    optimizer = fusestep.create(name, [p], eps=0, state_format=state_format, **fast)
    for step in range(300):
        p.grad = torch.full_like(p, 1e-3 * (step == 0))
        optimizer.step()
    assert (p - 1).abs().max() < 0.02


def test_idle_averages_still_become_zero_where_epsilon_hides_them():
    (p,) = weights([(5,)])
    optimizer = fusestep.AdamW([p], betas=(0.6, 0.6))
    for step in range(250):
        train(optimizer, [p], 1, scale=step == 0)
    assert not optimizer.state[p]["exp_avg"].any() and not optimizer.state[p]["exp_avg_sq"].any()


@pytest.mark.parametrize("name", WITH_PEERS)
def test_a_gradient_whose_square_overflows_spoils_nothing_that_the_peer_keeps(name):
    gradients = noise(12)
    gradients[3, 0, 0] = 5e19
    (ours, theirs), (ours_before, theirs_before) = (beside_the_peer(name, gradients[:n]) for n in (12, 11))
    assert ours[theirs.isfinite()].isfinite().all()
    assert (ours != ours_before)[(theirs != theirs_before) & theirs.isfinite()].all()


SPIKED = [(name, {}) for name in fusestep.names() if name not in MUONS] + [("AdamW", {"amsgrad": True})]
# Their steps are in proportion to the gradient, and the spike's own is the largest in any format.
UNDIVIDED = ("SGD", "SGDP", "Lars")


@pytest.mark.slow
@pytest.mark.parametrize("spike", [1e3, 1e6])
@pytest.mark.parametrize(("name", "options"), SPIKED)
@pytest.mark.halved
def test_a_spike_gives_no_weight_of_its_block_a_step_of_thrice_the_usual(name, options, spike):
    gradients, largest = noise(70, (64, 64)), {}
    gradients[40, :, ::32] = spike
    watched = slice(None) if name in UNDIVIDED else torch.arange(64) % 32 != 0
    for state_format in ("fp32", "int8", "int4"):
        p = torch.nn.Parameter(torch.full((64, 64), 0.1))
        optimizer, steps = build(name, [p], state_format=state_format, max_grad_norm=None, **options), []
        for step, p.grad in enumerate(gradients):
            if step == 20 and "step" in optimizer.state[p]:
                optimizer.state[p]["step"] += 5000  # late in a run, no bias correction shortens the steps
                optimizer.state[p].get("exp_avg_sq", torch.ones(1)).fill_(1)
            before = p.detach().clone()
            optimizer.step()
            steps.append((p - before)[:, watched].abs().max().item())
        largest[state_format] = max(steps)
    assert max(largest.values()) <= 3 * largest["fp32"]


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", dict(betas=(0.99, 0.999))), ("Adan", {}), ("Lamb", {})]
)
def test_rounding_noise_does_not_add_up_in_a_block_of_uneven_gradients(name, options):
    sizes, steps = 10 ** (-4 * torch.rand(64, 64, generator=torch.Generator().manual_seed(0))), {}
    for state_format in ("fp32", "int8"):
        (p,) = weights([(64, 64)])
        optimizer, history = build(name, [p], state_format=state_format, **options), []
        for p.grad in sizes * noise(100, (64, 64)):
            optimizer.step()
            history.append(p.detach().clone())
        steps[state_format] = torch.stack(history[12:]).diff(dim=0).square().mean().sqrt()
    assert steps["int8"] < 2 * steps["fp32"]  # without a guard it is three times


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("RMSprop", dict(momentum=0.9, alpha=0.999)), ("LaProp", {}), ("ScheduleFreeAdamW", {})],
)
def test_after_a_spike_the_rest_of_an_int8_block_moves_as_far_as_with_fp32_state(name, options):
    gradients, moved = 1 + noise(150, (64, 64)), {}
    gradients[10, :, ::32] = 3e4
    for state_format in ("fp32", "int8"):
        p = torch.nn.Parameter(torch.zeros(64, 64))
        optimizer = build(name, [p], state_format=state_format, weight_decay=0, **options)
        for step, p.grad in enumerate(gradients):
            if step == 100:  # the spike has left the first moment by now
                before = p.detach().clone()
            optimizer.step()
        moved[state_format] = (before - p)[:, torch.arange(64) % 32 != 0].mean().item()
    assert moved["int8"] == pytest.approx(moved["fp32"], rel=0.05)


@pytest.mark.parametrize("value", [0.0, -0.0, torch.inf, -torch.inf])
@pytest.mark.parametrize("weight_format", ["master32", "master24"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_that_is_set_to_zero_or_infinity_is_exactly_that(dtype, weight_format, value):
    (p,) = weights([(1000,)], dtype)
    optimizer = fusestep.SGD([p], lr=1e-3, weight_format=weight_format)
    train(optimizer, [p], 1)
    p.data[:500] = value
    expected = raw(torch.full((500,), value))
    assert raw(optimizer.master_weight(p)[:500]) == expected
    p.grad.zero_()
    optimizer.step()
    assert (optimizer.master_weight(p)[:500] == value).all() and (p[:500] == value).all()


@pytest.mark.parametrize("name", ["Lamb", "Lars"])
def test_a_zeroed_weight_moves_on_as_in_fp32(name):
    runs = []
    for dtype in (torch.bfloat16, torch.float32):
        (p,) = weights([(13, 17)], dtype)
        optimizer = build(name, [p], momentum=0) if name == "Lars" else build(name, [p])
        for step in range(6):
            p.grad = noise(6, (13, 17))[step].bfloat16().to(dtype)
            if step == 3:
                p.data.zero_()
            optimizer.step()
        runs.append(optimizer.master_weight(p))
    assert movement_error(runs[:1], runs[1:], [0 * runs[0]]) < 1e-3


@pytest.mark.parametrize(("weight_format", "lr"), [("stochastic", 2e-5), ("master24", 1e-7)])
def test_rounding_is_as_good_when_the_state_is_cleared_every_ten_steps(weight_format, lr):
    gradients = (1 + 0.5 * noise(1000, (4096,))).bfloat16()
    errors = {}
    for cycle in (10, 1000):
        p = torch.nn.Parameter(torch.full((4096,), 0.75, dtype=torch.bfloat16))
        optimizer = fusestep.SGD([p], lr=lr, weight_format=weight_format)
        for step, p.grad in enumerate(gradients):
            if step % cycle == 0:
                optimizer.state.pop(p, {}) if weight_format == "stochastic" else optimizer.state[p].pop(
                    "step", 0
                )
            optimizer.step()
        errors[cycle] = (
            (0.75 - optimizer.master_weight(p) - lr * gradients.float().sum(0)).square().mean().sqrt()
        )
    assert errors[10] < 1.25 * errors[1000]
