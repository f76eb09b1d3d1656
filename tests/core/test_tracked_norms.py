"""`track_norms`: each weight's norms against float64 torch, and a run that keeps its bits."""

import copy
import math

import pytest
import torch
from helpers import build, set_gradients, snapshot, train, weights

import fusestep

SHAPES = [(), (37,), (70, 70), (20, 2, 3, 3), (0, 5)]
FORMATS = {
    "fp32": (torch.float32, {}),
    "fp64": (torch.float64, {}),
    "complex": (torch.complex64, {}),
    "master32": (torch.bfloat16, {}),
    "master24, int8": (torch.bfloat16, dict(weight_format="master24", state_format="int8")),
    "stochastic, int4": (torch.bfloat16, dict(weight_format="stochastic", state_format="int4")),
    "nearest, bf16": (torch.bfloat16, dict(weight_format="nearest", state_format="bf16")),
    "fp16, scaled_fp16": (torch.float16, dict(state_format="scaled_fp16")),
}


def wide(x):
    return x.detach().to_dense().to(torch.complex128 if x.is_complex() else torch.float64)


def assert_norms_of(optimizer, step, grads=None):
    """`grads` are the true gradients, if `.grad` does not have them before the step."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    grads = [None if g is None else wide(g) for g in grads or [p.grad for p in params]]
    before = [wide(optimizer.master_weight(p)) for p in params]
    step()
    after = [wide(optimizer.master_weight(p)) for p in params]
    rows = [
        [0, 0, 0] if g is None else [g.norm(), new.norm(), (new - old).norm()]
        for g, old, new in zip(grads, before, after, strict=True)
    ]
    norms = optimizer.norms
    found = torch.stack([norms.grad, norms.weight, norms.update], 1)
    torch.testing.assert_close(
        found, torch.tensor(rows, dtype=torch.float64), rtol=1e-6, atol=0, equal_nan=True
    )


def assert_tracked_beside_untracked(name, shapes, dtype, **options):
    params, twins = weights(shapes, dtype), weights(shapes, dtype)
    tracked, plain = build(name, params, track_norms=True, **options), build(name, twins, **options)
    for step in range(2):
        set_gradients(params, step)
        assert_norms_of(tracked, tracked.step)
    train(plain, twins, 2)
    assert snapshot(tracked) == snapshot(plain) and tracked.norms.update.any() and plain.norms is None


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer(name):
    assert_tracked_beside_untracked(name, [(37,), (13, 17)], torch.float32)


@pytest.mark.parametrize("backend", ["llvm", "torch", "reference"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_backend(format, backend):
    dtype, options = FORMATS[format]
    assert_tracked_beside_untracked("AdamW", SHAPES, dtype, backend=backend, **options)


@pytest.mark.parametrize("name", ["Adafactor", "AdamP", "Muon"])
def test_stacks_of_tiny_matrices_and_many_tiles(name, threads):
    threads(2)
    shapes = [(20, 2, 3, 3), (300, 700)]
    assert_tracked_beside_untracked(name, shapes, torch.bfloat16, state_format="int8", ema_decay=0.9)


def test_the_gradient_is_that_before_any_clipping_and_after_unscaling():
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params, max_grad_norm=0.1, max_grad_norm_per_weight=0.01, track_norms=True)
    scaler = fusestep.amp.GradScaler("cpu", init_scale=2.0**10)
    scaler.scale(sum(p.square().sum() for p in params[1:])).backward()
    grads = [None, *(2 * p.detach() for p in params[1:])]
    assert_norms_of(optimizer, lambda: scaler.step(optimizer), grads)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize("how", ["option", "weight", "scaler", "unscale_", "hook"])
def test_a_skipped_step_shows_the_culprit(how, backend):
    params = weights(SHAPES[1:4], torch.bfloat16)
    skips = {"option": True, "weight": "weight"}.get(how, False)
    optimizer = fusestep.AdamW(params, skip_nonfinite=skips, track_norms=True, backend=backend)
    train(optimizer, params, 1)
    params[1].grad[3, 4] = math.inf
    grads, scaler = [p.grad.clone() for p in params], fusestep.amp.GradScaler("cpu", 4.0, enabled=not skips)
    for p in params:
        p.grad = scaler.scale(p.grad).to(p.dtype)
    if how == "hook":
        optimizer.register_step_pre_hook(lambda *_: pytest.fail("a hook ran after an overflow"))
    if how == "unscale_":
        scaler.unscale_(optimizer)
    assert_norms_of(optimizer, lambda: scaler.step(optimizer), grads)
    assert optimizer.norms.update.bool().tolist() == [how == "weight", False, how == "weight"]
    assert optimizer.skipped_steps == (how != "weight")


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_a_sparse_step_gives_the_norm_of_the_whole_table(name, backend):
    table, other = weights([(50, 64), (9, 3)])
    optimizer = build(name, [table, other], track_norms=True, backend=backend, eps=1e-30)
    for rows in ([3, 7, 3], [1]):
        table.grad = other.grad = None
        sum(
            torch.nn.functional.embedding(torch.tensor(rows), p, sparse=True).sum() for p in (table, other)
        ).backward()
        assert_norms_of(optimizer, optimizer.step)


@pytest.mark.parametrize(("name", "batches"), [("AdamW", 1), ("AdamW", 3), ("SGD", 3), ("Muon", 1)])
def test_in_backward(name, batches):
    def step(optimizer, params):
        for i in range(batches):
            with optimizer.accumulate(i < batches - 1):
                sum((p * (i + 1)).square().sum() for p in params[: 2 if i else 3]).backward()
        optimizer.step()

    runs = []
    for tracks in (False, True):
        params = weights([(5, 3), (37,), (4, 4), (2,)])
        runs.append(optimizer := build(name, params, track_norms=tracks))
        optimizer.step_in_backward()
        step(optimizer, params)
        if not tracks:
            step(optimizer, params)
    factors = dict(zip(params, [2 * sum(i * i for i in range(1, batches + 1))] * 2 + [2], strict=False))
    grads = [
        factors[p] * p.detach() if p in factors else None for g in optimizer.param_groups for p in g["params"]
    ]
    assert_norms_of(optimizer, lambda: step(optimizer, params), grads)
    assert optimizer.grad_norm == pytest.approx(optimizer.norms.grad.norm().item())
    assert snapshot(runs[0]) == snapshot(runs[1])


def test_with_step_parameter_the_next_step_has_them():
    params = weights(SHAPES)
    optimizer = fusestep.AdamW(params, track_norms=True)
    set_gradients(params, 0)

    def step():
        for p in params[:3]:
            optimizer.step_parameter(p)
            p.grad = None
        optimizer.step()

    assert_norms_of(optimizer, step)


def test_it_can_change_between_steps_and_is_in_no_checkpoint():
    params, twins = weights(SHAPES), weights(SHAPES)
    optimizer, plain = fusestep.AdamW(params), fusestep.AdamW(twins)
    for step in range(5):
        optimizer.track_norms = step % 2 == 1
        set_gradients(params, step)
        params[2].grad = params[2].grad if step < 3 else None
        if optimizer.track_norms:
            assert_norms_of(optimizer, optimizer.step)
        else:
            optimizer.step()
            assert optimizer.norms is None
        for twin, p in zip(twins, params, strict=True):
            twin.grad = p.grad
        plain.step()
    assert snapshot(optimizer) == snapshot(plain)
    optimizer.track_norms = True
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert copy.deepcopy(optimizer).track_norms


def test_the_table_has_names_and_the_largest_gradient_first():
    params = weights([(3,)] * 4)
    optimizer = fusestep.SGD(list(zip(["a", "1e3", "c", "d"], params, strict=True)), track_norms=True)
    for p, size in zip(params, (1.0, 5.0, math.nan), strict=False):
        p.grad = torch.full((3,), size)
    optimizer.step()
    assert optimizer.norms.names == ["a", "1e3", "c", "d"]
    assert [line.split()[0] for line in str(optimizer.norms).splitlines()[2:]] == ["c", "1e3", "a", "d"]


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon"])
def test_it_adds_no_pass(name):
    tables = [str(build(name, weights([(8, 8)]), track_norms=on).explain()) for on in (False, True)]
    assert tables[0] == tables[1]


def test_a_rule_keeps_its_own_options_and_attributes_of_these_names():
    class Own(fusestep.Optimizer):
        def __init__(self, params):
            super().__init__(
                params, dict(lr=1.0, track_norms=2.0, skip_spikes=3.0, max_grad_norm_per_weight=1e-3)
            )
            self.norms = self.skipped_steps = "own"

        @staticmethod
        def rule(w, g, state, h):
            return w - g * h.track_norms * h.skip_spikes * h.max_grad_norm_per_weight

    p = torch.nn.Parameter(torch.zeros(2))
    optimizer = Own([p])
    optimizer.minimize(p.sum())
    assert p.tolist() == pytest.approx([-6e-3] * 2) and optimizer.norms == optimizer.skipped_steps == "own"
