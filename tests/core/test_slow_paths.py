"""A slow path warns once, and only where it takes most of a step."""

import warnings

import pytest
import torch
from helpers import snapshot, train, weights
from sparse_runs import sparse_run

import fusestep

LARGE = (1 << 14, 64)


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "step goes to" in str(each.message)]


def with_gaps(shape):
    return torch.nn.Parameter(torch.ones(shape[0], 2 * shape[1])[:, ::2])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("SGD", {"momentum": 0.9}, "momentum"),
        ("SparseAdam", {"ema_decay": 0.9}, "ema_decay"),
        ("Adagrad", {"caution": True}, "caution"),
        ("SparseAdam", {}, None),
    ],
)
def test_a_sparse_gradient_that_is_made_dense(name, options, cause):
    optimizer = fusestep.create(name, [("table", *weights([LARGE]))], **options)
    messages = warned(lambda: sparse_run(optimizer, 3))
    assert len(messages) == bool(cause) == ("made dense" in optimizer.explain())
    assert all(cause in each and "'table'" in each and "Give the table to" in each for each in messages)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("slow", "others", "count"), [(LARGE, 1, 1), (LARGE, 4, 0), ((64, 64), 0, 0)])
def test_a_layout_with_gaps(slow, others, count, in_backward):
    params = [with_gaps(slow), *weights([LARGE] * others)]
    optimizer = fusestep.AdamW(params)
    if in_backward:
        optimizer.step_in_backward()

    def steps():
        for _ in range(2):
            sum(p.square().sum() for p in params).backward()
            optimizer.step()
            optimizer.zero_grad()

    messages = warned(steps)
    assert len(messages) == count and all("contiguous" in each for each in messages)


def test_short_rows_warn_and_mended_paths_do_not():
    tall, kernels = weights([(1 << 19, 2)]), weights([(512, 256, 3, 3)])
    (message,) = warned(lambda: train(fusestep.Adafactor(tall), tall, 2))
    assert "too short" in message
    kernels[0].data = kernels[0].data.contiguous(memory_format=torch.channels_last)
    assert not warned(lambda: train(fusestep.Adafactor(kernels), kernels, 1))
    assert not warned(lambda: train(fusestep.AdamW(kernels, state_format="int8"), kernels, 1))


def test_as_an_error_it_comes_before_any_write():
    optimizer = fusestep.AdamW(params := [with_gaps(LARGE)])
    before = snapshot(optimizer)
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        train(optimizer, params, 1)
    assert snapshot(optimizer) == before
