"""Kron's schedule, shapes and probes. test_peers.py compares its options with timm's, on shared probes."""

import copy
import itertools

import pytest
import torch
from helpers import movement_error, peer, set_gradients, snapshot, timm_optim, train, weights

import fusestep
from fusestep.rule import standard_normal, uniform
from fusestep.runtime.launch.calls import seed_of

KERNELS = [(4, 3, 1, 5), (4, 3, 5, 1), (6, 6), (2, 3, 4), ()]


def beside_timm(shapes, steps, **options):
    ours, theirs = weights(shapes), weights(shapes)
    optimizer, other = fusestep.Kron(ours, 1e-2, **options), peer("Kron")(theirs, 1e-2, **options)
    train(optimizer, ours, steps), train(other, theirs, steps)
    for one in zip(ours, theirs, weights(shapes), strict=True):
        assert movement_error(*([x] for x in one)) < 1e-5, one[0].shape
    return (optimizer, ours), (other, theirs)


@pytest.mark.parametrize(
    "options",
    [
        dict(flatten=True),
        dict(flatten=True, flatten_start_dim=0, flatten_end_dim=-2),
        dict(memory_save_mode="smart_one_diag"),
        dict(memory_save_mode="one_diag", precond_init_scale=0.5),
        dict(memory_save_mode="all_diag"),
    ],
)
def test_the_sides_are_timms_and_checkpoints_go_both_ways(options):
    (optimizer, ours), (other, theirs) = beside_timm(KERNELS, 3, **options)
    saved, expected = optimizer.torch_state_dict(), copy.deepcopy(other.state_dict())
    torch.testing.assert_close(saved["state"], expected["state"])
    optimizer.load_state_dict(expected), other.load_state_dict(saved)
    train(optimizer, ours, 2, 3), train(other, theirs, 2, 3)
    assert movement_error(ours, theirs, weights(KERNELS)) < 1e-5


def test_sides_that_are_cut_into_strips():
    beside_timm([(259, 270), (2, 257, 3)], 3)


def test_the_default_schedule_is_timms():
    optimizer, counter = fusestep.Kron(params := weights([(2,)])), 0
    train(optimizer, params, 1)
    state = optimizer.torch_state_dict()["state"][0] | {"Q_0": torch.ones(2)}
    periods = 1 / timm_optim("kron").precond_update_prob_schedule(list(range(4200)))
    for step, period in enumerate(periods.tolist(), 1):
        counter = 0 if counter + 1 >= period else counter + 1
        optimizer.to_peer(optimizer.param_groups[0], [exported := state | {"step": step}], {})
        assert exported["update_counter"] == counter, step


def test_a_schedule_of_the_users():
    beside_timm([(5, 7)], 9, preconditioner_update_probability=lambda done: 1 / (1 + done // 2))


def test_a_seed_gives_its_own_run_which_resumes_exactly_whatever_torchs_generator_holds():
    def start(seed):
        params = weights([(5, 7), (5, 7)])
        options = dict(preconditioner_update_probability=0.5, weight_decay=0.1, stochastic_weight_decay=True)
        return fusestep.Kron(params, seed=seed, **options), params

    (whole, _), (other, _), (first, moved), (second, params) = runs = [start(seed) for seed in (3, 4, 3, 3)]
    generator = torch.get_rng_state()
    for each, steps in zip(runs, (7, 7, 3), strict=False):
        train(*each, steps)
    assert torch.equal(generator, torch.get_rng_state())
    second.load_state_dict(first.state_dict())
    for p, q in zip(params, moved, strict=True):
        p.data.copy_(q)
    train(second, params, 4, 3)
    assert snapshot(second) == snapshot(whole) != snapshot(other)


def test_factors_that_have_drifted_apart_are_balanced_and_no_bit_of_the_run_changes():
    runs = [(fusestep.Kron(params := weights([(5, 7)])), params) for _ in range(2)]
    for each in runs:
        train(*each, 1)
    (state,) = runs[1][0].state.values()
    state["Q_0"].mul_(2.0**40), state["Q_1"].div_(2.0**40)
    for each in runs:
        train(*each, 3, 1)
    assert torch.equal(runs[0][1][0], runs[1][1][0]) and 0.1 < state["Q_0"].max() < 10


def test_in_float64_a_fit_is_the_formula():
    (p,) = weights([(5, 7)], torch.float64)
    optimizer = fusestep.Kron([p], momentum=0.0)
    train(optimizer, [p], 2)
    left, right = (optimizer.state[p][name].clone() for name in ("Q_0", "Q_1"))
    train(optimizer, [p], 1, 2)
    a = left @ p.grad @ right.T
    b = left.inverse().T @ standard_normal(p[None], [seed_of(0, 0, 3)])[0] @ right.inverse()
    both = a @ a.T + b @ b.T
    direction = both[both.norm(dim=1).argmax()] @ both
    expected = left - 0.1 * (a @ a.T - b @ b.T).triu() @ left / (direction / direction.norm() @ both).norm()
    torch.testing.assert_close(optimizer.state[p]["Q_0"], expected, rtol=1e-12, atol=1e-14)


def test_it_whitens_gradients_of_different_sizes():
    """This needs probes that are Gaussian and new in each step."""
    (p,) = weights([(4, 16)])
    optimizer, sizes = fusestep.Kron([p], momentum=0.0), torch.tensor([[0.3], [0.6], [1.5], [3.0]])
    for step in range(100):
        set_gradients([p], step, sizes)
        optimizer.step()
    left, right = (optimizer.state[p][name] for name in ("Q_0", "Q_1"))
    whitened = left.T @ left @ (sizes * torch.randn(99, 4, 16)) @ right.T @ right
    assert (whitened.std((0, 2)) - 1).abs().max() < 0.3


def test_the_draws_are_independent_and_have_their_distributions():
    seeds = [seed_of(*each) for each in itertools.product((0, 1), repeat=3)]
    x = standard_normal(torch.empty(8, 50_000), seeds).double()
    ranks = (torch.arange(x.numel()) + 0.5) / x.numel()
    assert (torch.special.ndtr(x.flatten().sort().values) - ranks).abs().max() < 2 / x.numel() ** 0.5
    shifted = torch.cat([x, *(x[:1].roll(lag) for lag in (1, 2, 16, 256, 768))])
    assert (shifted.corrcoef() - torch.eye(13)).abs().max() < 4 / 50_000**0.5
    torch.testing.assert_close(uniform(x, seeds), torch.special.ndtr(x), rtol=0, atol=1e-6)


def test_mu_dtype_narrows_the_momentum():
    optimizer = fusestep.Kron(params := weights([(64, 64)]), mu_dtype=torch.bfloat16)
    train(optimizer, params, 1)
    assert optimizer.state[params[0]]["momentum_buffer"].dtype == torch.bfloat16


@pytest.mark.parametrize("value", [-0.1, 1.5, "often"])
def test_a_bad_probability_is_refused_also_in_mid_run(value):
    with pytest.raises(ValueError, match="preconditioner_update_probability"):
        fusestep.Kron(weights([(2, 2)]), preconditioner_update_probability=value)
    train(optimizer := fusestep.Kron(params := weights([(2, 2)])), params, 1)
    before, optimizer.param_groups[0]["preconditioner_update_probability"] = snapshot(optimizer), value
    with pytest.raises(ValueError, match="preconditioner_update_probability"):
        optimizer.step()
    assert snapshot(optimizer) == before
