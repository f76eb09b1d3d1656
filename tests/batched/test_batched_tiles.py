"""Packing jobs into tiles and cutting them: no layout, format or padding changes a result."""

import random

import pytest
import torch
from helpers import AWKWARD_SHAPES, build, movement_error, raw, set_gradients, snapshot, train, weights
from random_rules import Arena
from test_every_optimizer import GUARD, LAYOUTS, guarded, tolerance
from test_state_formats import NARROW, all_magnitudes, decoded, remember
from test_weight_formats import FORMATS, HALVES, hard_floats, store

import fusestep
from fusestep.backends.batched import workspace


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Padding starts as NaN, or as the largest integer, so it shows if it gets into a result."""
    unpoisoned = workspace.Workspace.frame

    def poisoned_frame(*args):
        frame = unpoisoned(*args)
        for memory in frame.memory.values():
            memory.fill_(0xFF)
            memory[3::4] = 0x7F
        return frame

    monkeypatch.setattr(workspace.Workspace, "frame", poisoned_frame)


@pytest.mark.parametrize("size", [32, 128, 4096], ids=["parts of rows", "rows", "one padded tile"])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "AdamP", "Adafactor", "CAME", "Muon"])
@pytest.mark.slow
def test_any_mix_of_layouts_gives_the_dense_result_and_touches_nothing_else(name, size, tile):
    tile(size)
    order = list(LAYOUTS)
    shapes = [*[(6, 5, 3, 3)] * 4, (5, 4, 2, 3), (3, 2, 3, 2), (7, 41), (0, 3), (3, 0)]
    ours, theirs = weights(shapes), weights(shapes)
    optimizer, other = build(name, ours, backend="torch"), build(name, theirs, backend="reference")
    train(optimizer, ours, 1)
    train(other, theirs, 2)
    set_gradients(ours, 1)
    placed = []

    def place(layout, values):
        placed.append(guarded(layout, values))
        return placed[-1][1]

    for i, p in enumerate(ours[:4]):
        weight, gradient, state = (order * 2)[i : i + 3]
        p.data, p.grad = place(weight, p.detach()), place(gradient, p.grad)
        found = optimizer.state[p]
        found.update({key: place(state, x) for key, x in found.items() if x.shape == p.shape})
    optimizer.step()
    for *one, shape in zip(ours[:-2], theirs, weights(shapes), shapes, strict=False):
        assert movement_error(*([x] for x in one)) < tolerance(name), shape
    assert all(x.isfinite().all() for state in optimizer.state.values() for x in state.values())
    for buffer, view in placed:
        view.fill_(GUARD)
        assert (buffer == GUARD).all()


class Rootless(fusestep.Optimizer):
    """Exact operations only, so every backend must give the same bits."""

    slots = fusestep.rule.MOMENTS

    @staticmethod
    def rule(w, g, state, h):
        m = state.exp_avg = fusestep.rule.ema(state.exp_avg, g, h.beta)
        v = state.exp_avg_sq = fusestep.rule.ema(state.exp_avg_sq, g * g, h.beta)
        fusestep.rule.limit_rounding(state, "exp_avg", abs(g) / 8)  # `moments` would take a root here
        return w - h.lr * m / (1 + v)


@pytest.mark.parametrize("size", [1024, 2**19])
@pytest.mark.parametrize(
    ("dtype", "weight_format", "state_format"),
    [
        (torch.float32, "master32", "fp32"),
        (torch.complex64, "master32", "fp32"),
        (torch.float64, "master32", "bf16"),
        (torch.bfloat16, "master32", "fp32"),
        (torch.bfloat16, "master24", "int8"),
        (torch.bfloat16, "stochastic", "int4"),
        (torch.bfloat16, "nearest", "bf16"),
        (torch.float16, "master24", "int4"),
        (torch.float16, "nearest", "scaled_fp16"),
    ],
)
@pytest.mark.slow
def test_every_format_has_the_bits_of_the_reference(dtype, weight_format, state_format, size, tile):
    tile(size)
    shapes = [*AWKWARD_SHAPES[:6], (0, 4), (67, 64), (65, 64), (59, 70), (61, 75), (2, 2100), (90, 5, 3, 4)]
    results = []
    for backend in ("torch", "reference"):
        arena = Arena(random.Random(size))
        params = [arena.place(p.detach()) for p in weights(shapes, dtype)]
        formats = dict(weight_format=weight_format, state_format=state_format)
        optimizer = Rootless(params, {"lr": 0.01, "beta": 0.7, "eps": 1e-8}, backend=backend, **formats)
        for step in range(3):
            set_gradients(params, step)
            params[-2 - step].grad = None
            optimizer.step()
        arena.check()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_hard_floats_are_stored_as_by_the_reference(dtype, format):
    values = hard_floats(dtype)[:: 1 if format == "nearest" else 7]
    ours, reference = (store(values, dtype, format, backend) for backend in ("torch", "reference"))
    assert list(map(raw, ours)) == list(map(raw, reference))
    nans = torch.tensor([0x7FFF_FFFF, -1, 0x7FC0_0000], dtype=torch.int32).view(torch.float32)
    assert all(x.isnan().all() for x in store(nans, dtype, format, "torch"))


@pytest.mark.parametrize("format", ["fp32", *NARROW])
def test_state_of_every_magnitude_is_stored_as_by_the_reference(format):
    ours, reference = (remember(all_magnitudes(12), format, backend=each) for each in ("torch", "reference"))
    assert snapshot(ours) == snapshot(reference)
    assert list(map(raw, decoded(ours).values())) == list(map(raw, decoded(reference).values()))


class Trade(fusestep.Optimizer):
    slots = {key: fusestep.rule.Slot(init=i) for i, key in enumerate("abc")}

    @staticmethod
    def rule(w, g, state, h):
        state.a, state.b, state.c = state.b + g, state.a, w
        return state.a


@pytest.mark.parametrize("own_gradient", [False, True])
def test_every_load_comes_before_any_store(own_gradient):
    (p,) = weights([(5,)])
    optimizer = Trade([p], {"lr": 0.0}, backend="torch")
    w, a, b = p.detach().clone(), torch.zeros(5), torch.ones(5)
    for _ in range(3):
        p.grad = p.detach() if own_gradient else torch.full_like(p, 3)
        a, b, c = b + p.grad, a, w
        w = a
        optimizer.step()
        assert [raw(x) for x in (p, *map(optimizer.state[p].get, "abc"))] == [raw(x) for x in (w, a, b, c)]


def test_groups_that_share_a_tile_keep_their_own_options():
    def run(make, **options):
        params = weights([(4, 5)] * 6)
        groups = [{"params": [p], "lr": 0.01 * (i + 1), "weight_decay": i} for i, p in enumerate(params)]
        train(make(groups, **options), params, 3)
        return params

    ours, theirs = run(fusestep.AdamW, backend="torch"), run(torch.optim.AdamW)
    assert movement_error(ours, theirs, weights([(4, 5)] * 6)) < 1e-5
