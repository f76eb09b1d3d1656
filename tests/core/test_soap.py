"""SOAP beside pytorch-optimizer's, on shapes and options that the common tests leave out."""

import copy

import pytest
import pytorch_optimizer
import torch
from helpers import movement_error, set_gradients, train, weights

import fusestep
from fusestep.optimizers import soap


def moved_alike(shapes, options, first=25, steps=20, **ours_only):
    """From a shared checkpoint, ours beside the peer's; and then the peer from ours."""
    theirs = weights(shapes)
    other = pytorch_optimizer.SOAP(theirs, lr=1e-2, **options)
    train(other, theirs, first)
    ours, start = copy.deepcopy(theirs), copy.deepcopy(theirs)
    optimizer = fusestep.SOAP(ours, lr=1e-2, **options, **ours_only)
    optimizer.load_state_dict(other.state_dict())
    train(optimizer, ours, steps // 2, first)
    back = copy.deepcopy(ours)
    returned = pytorch_optimizer.SOAP(back, lr=1e-2, **options)
    returned.load_state_dict(optimizer.torch_state_dict())
    train(optimizer, ours, steps // 2, first + steps // 2)
    train(returned, back, steps // 2, first + steps // 2)
    train(other, theirs, steps, first)
    for p, q in zip(ours, theirs, strict=True):
        for side, average in enumerate(other.state[q]["GG"]):
            torch.testing.assert_close(optimizer.state[p].get(f"GG_{side}", []), average)
    return max(movement_error(each, theirs, start) for each in (ours, back))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(43, 17), (17, 43), (43, 17), (5,)], {}),
        ([(6, 5, 3, 3), (2, 3, 7)], {}),
        ([(43, 17), (50, 60), (9,)], dict(max_precondition_dim=20, precondition_1d=True)),
        ([(6, 5, 3, 3), (31, 5)], dict(max_precondition_dim=30, merge_dims=True)),
        ([(6, 3, 3, 5)], dict(max_precondition_dim=30, merge_dims=True, data_format="channels_last")),
    ],
)
def test_any_shape_from_a_shared_checkpoint(shapes, options):
    assert moved_alike(shapes, options) < 5e-6


def test_forming_half_of_a_large_average_gives_all_of_it(monkeypatch):
    monkeypatch.setattr(soap, "_SYMMETRIC_BLOCK", 8)
    assert moved_alike([(43, 17)] * 2, {}) < 5e-6


def test_from_the_start_ours_is_as_near_to_float64_as_the_peer_is():
    runs = []
    for cls, dtype in (
        (fusestep, torch.float32),
        (pytorch_optimizer, torch.float32),
        (pytorch_optimizer, torch.float64),
    ):
        runs.append(weights([(43, 43)] * 4, dtype))
        train(cls.SOAP(runs[-1], lr=1e-2), runs[-1], 25)
    ours, theirs = (movement_error(run, runs[2], weights([(43, 43)] * 4)) for run in runs[:2])
    assert ours < 1.5 * theirs < 1e-3


@pytest.mark.parametrize("state_format", ["bf16", "scaled_fp16", "int8", "int4"])
def test_narrow_moments_take_no_long_steps_in_directions_that_gradients_never_have(state_format):
    lengths = []
    for each in ("fp32", state_format):
        (p,), mix = weights([(64, 96)]), weights([(64, 3), (3, 96)], seed=1)
        optimizer = fusestep.SOAP([p], lr=1e-2, state_format=each)
        for step in range(15):
            before, p.grad = (
                p.detach().clone(),
                (mix[0] @ weights([(3, 3)], seed=step)[0] @ mix[1]).detach() * 1e3,
            )
            optimizer.step()
        lengths.append((p - before).square().mean().sqrt() / 1e-2)
    assert lengths[1] < 2 and lengths[0] < 2


def test_bf16_state_multiplies_in_bf16_where_that_is_fast_and_stays_near_fp32(monkeypatch):
    shapes, products = [(96, 64), (8, 8, 8, 9)], []
    start = weights(shapes)
    shared = fusestep.SOAP(start, lr=1e-2)
    train(shared, start, 25)
    rotated = soap._rotated
    monkeypatch.setattr(soap, "_rotated", lambda x, *args: products.append(x.dtype) or rotated(x, *args))

    def moved(state_format, dtype):
        monkeypatch.setattr(soap, "matmul_dtype", lambda device: dtype)
        params = copy.deepcopy(start)
        optimizer = fusestep.SOAP(params, lr=1e-2, state_format=state_format)
        optimizer.load_state_dict(copy.deepcopy(shared.state_dict()))
        products.clear()
        train(optimizer, params, 5, 25)
        assert all(optimizer.state[p]["Q_0"].dtype == torch.float32 for p in params)
        return params, set(products)

    exact, used = moved("fp32", torch.bfloat16)
    assert used == {torch.float32}
    for dtype in (torch.bfloat16, torch.float32):
        params, used = moved("bf16", dtype)
        assert used == {dtype} and 0 < movement_error(params, exact, start) < 4 * 2**-8


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_raises_nothing_halfway_and_shows(bad):
    params = weights([(5, 7)])
    optimizer = fusestep.SOAP(params, precondition_frequency=2)
    train(optimizer, params, 1, scale=bad)
    train(optimizer, params, 3)
    assert params[0].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "size", "state_format"),
    [
        (torch.float32, 1e20, "fp32"),
        (torch.float32, 3e38, "fp32"),
        (torch.bfloat16, 1e20, "int8"),
        (torch.float64, 1e200, "fp32"),
    ],
)
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("entries", [slice(3, 4), slice(None)])
def test_a_finite_gradient_whose_square_overflows_leaves_all_finite(dtype, size, state_format, at, entries):
    shapes = [(64, 70), (9,), (3, 4, 5)]
    params = weights(shapes, dtype)
    optimizer = fusestep.SOAP(params, precondition_frequency=2, state_format=state_format)
    for step in range(8):
        set_gradients(params, step)
        for p in params if step == at else ():
            p.grad.view(-1)[entries] = size
        optimizer.step()
    for p, start in zip(params, weights(shapes, dtype), strict=True):
        assert 0 < (p - start).abs().max() < 1
        assert all(torch.as_tensor(x).isfinite().all() for x in optimizer.state[p].values())
