"""`call` and `Opaque` in users' rules."""

import copy
import math
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import movement_error, raw, set_gradients, snapshot, train, weights

import fusestep
from fusestep import rule as R
from fusestep.runtime.launch import executor

EXAMPLE = Path(__file__).parents[2] / "examples" / "shampoo.py"
BACKENDS = ["llvm", "torch", "reference"]
GRAM = {"gram": R.Opaque(lambda shape, group: torch.eye(shape[0]))}


def define(rule, slots=None, view="stack"):
    return type(
        "Mine", (fusestep.Optimizer,), dict(rule=staticmethod(rule), slots=slots or {}, matrix_view=view)
    )


def test_the_example_trains(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 5


def shampoo_in_torch(w, steps, every):
    w = w.detach().double().clone()
    m, left, right = torch.zeros_like(w), 0, 0

    def root(x):
        u, s, _ = torch.linalg.svd(x)
        return u @ torch.diag((s + 1e-4 * s[0]) ** -0.25) @ u.T

    for step, g in enumerate(steps):
        m, left, right = 0.9 * m + 0.1 * g, 0.99 * left + 0.01 * g @ g.T, 0.99 * right + 0.01 * g.T @ g
        if step % every == 0:
            p, q = root(left), root(right)
        w -= 0.01 * m.norm() * (p @ m @ q) / (p @ m @ q).norm()
    return w


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_example_equals_shampoo_in_plain_torch_whichever_weights_have_gradients(backend):
    shapes = [(7, 5)] * 4 + [(5, 7), (1, 9)]
    params, seen = weights(shapes, torch.float64), [[] for _ in shapes]
    params[1].data = params[1].data.T.contiguous().T
    optimizer = runpy.run_path(str(EXAMPLE))["Shampoo"](params, every=3, backend=backend)
    for step in range(12):
        set_gradients(params, step)
        params[step % 5].grad = None
        for p, grads in zip(params, seen, strict=True):
            grads += [] if p.grad is None else [p.grad]
        optimizer.step()
    for p, start, grads in zip(params, weights(shapes, torch.float64), seen, strict=True):
        assert movement_error([p], [shampoo_in_torch(start, grads, 3)], [start]) < 1e-9


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("view", ["stack", "flatten"])
def test_calls_and_reductions_in_turn_with_results_that_are_views(view, backend):
    def rule(w, g, state, h):
        a, b = R.call(lambda x, y: (y, x), g, w / R.norm(w), results=2)
        c = R.call(lambda x, by: x.flip(-1) * by, a * R.mean(b * b), 1 - h.lr)
        return w - c - R.call(torch.cumsum, b, 1, dtype=torch.bfloat16) - R.call(torch.neg, c) / 2

    (p,), (w,) = weights([(2, 3, 5)]), weights([(2, 3, 5)])
    train(define(rule, view=view)([p], dict(lr=0.25), backend=backend), [p], 1)
    c = (w / w.norm() * p.grad.square().mean()).flip(-1) * 0.75
    torch.testing.assert_close(p, w - c / 2 - p.grad.bfloat16().cumsum(1 if view == "stack" else 0))


def test_matrices_of_one_shape_go_as_one_batch_of_a_bounded_size(monkeypatch):
    monkeypatch.setattr(executor, "_BATCH_ON_CPU", 100)
    spy = mock.Mock(side_effect=torch.neg)
    params = weights([(4, 5)] * 12 + [(5, 4), (30, 4, 5), (0, 3)])
    train(define(lambda w, g, state, h: w + R.call(spy, g))(params, {}), params, 1)
    batches = sorted(tuple(each.args[0].shape) for each in spy.call_args_list)
    assert batches == [(1, 5, 4), (2, 4, 5), (5, 4, 5), (5, 4, 5), (30, 4, 5)]
    for p, start in zip(params, weights([p.shape for p in params]), strict=True):
        assert torch.equal(p, start - p.grad)


def counting(w, g, state, h):
    state.gram = R.call(lambda old, step: old + step, state.gram, state.step, every=h.every)
    return w


@pytest.mark.parametrize("backend", BACKENDS)
def test_work_at_every_nth_step_follows_the_weights_count_and_the_live_option(backend):
    params = weights([(2, 3, 4)])
    optimizer = define(counting, GRAM)(params, dict(every=3), backend=backend)
    train(optimizer, params, 8)
    optimizer.param_groups[0]["every"] = 2
    train(optimizer, params, 2)
    assert torch.equal(optimizer.state[params[0]]["gram"], (torch.eye(3) + 1 + 4 + 7 + 9).expand(2, 3, 3))
    before, optimizer.param_groups[0]["every"] = snapshot(optimizer), 0
    with pytest.raises(ValueError, match="every 0 steps"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_on_a_device_the_count_is_read_only_at_first_and_after_an_edit(monkeypatch):
    params = weights([(3, 4)])
    optimizer = define(counting, GRAM)(params, dict(every=2), backend="torch")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    read = mock.Mock(side_effect=torch.Tensor.__int__)
    with mock.patch.object(torch.Tensor, "__int__", lambda x: read(x)):
        train(optimizer, params, 5)
        assert read.call_count == 1
        optimizer.state[params[0]]["step"].fill_(10)
        train(optimizer, params, 3)
        assert read.call_count == 2
    assert optimizer.state[params[0]]["gram"][0, 1] == 1 + 3 + 5 + 11 + 13


def summing(w, g, state, h):
    state.gram = R.call(lambda old, x: old + x @ x.mT + 1, state.gram, g)
    return w - 0.01 * R.call(torch.matmul, state.gram, g)


@pytest.mark.parametrize("rule", [summing, counting])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_skipped_step_leaves_opaque_state_alone_even_if_the_host_cannot_tell(rule, backend, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so the verdict is not read, as on a GPU
    params = weights([(3, 4)] * 2)
    optimizer = define(rule, GRAM)(params, dict(every=1), skip_nonfinite=True, backend=backend)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    train(optimizer, params, 1, scale=math.inf)
    assert snapshot(optimizer) == before
    train(optimizer, params, 1)
    assert snapshot(optimizer) != before


def test_opaque_state_is_saved_checked_and_edited_like_any_other():
    cls, params = define(summing, GRAM), weights([(3, 4)], torch.bfloat16)
    optimizer = cls(params, {})
    train(optimizer, params, 2)
    copies, saved = copy.deepcopy(params), copy.deepcopy(optimizer.state_dict())
    other = cls(copies, {})
    other.load_state_dict(saved)
    for each, its in ((optimizer, params), (other, copies)):
        with torch.inference_mode(each is other):
            train(each, its, 2, 2)
    assert snapshot(other) == snapshot(optimizer) and saved["state"][0]["gram"].dtype == torch.float32
    del other.state[copies[0]]["gram"]
    train(other, copies, 1, scale=0)
    assert torch.equal(other.state[copies[0]]["gram"], torch.eye(3) + 1)
    saved["state"][0]["gram"] = torch.eye(4)
    with pytest.raises(ValueError, match=r"'gram' of shape \(4, 4\), where \(3, 3\)"):
        other.load_state_dict(saved)
    del saved["state"][0]["gram"]
    with pytest.raises(ValueError, match=r"lacks \['gram'\]"):
        other.load_state_dict(saved)


def test_a_rule_may_change_nothing_but_opaque_state():
    class Quiet(fusestep.Optimizer, counts_steps=False):
        slots = GRAM

        @staticmethod
        def rule(w, g, state, h):
            state.gram = R.call(torch.mul, state.gram, 2)
            return w

    params = weights([(3, 4)])
    train(optimizer := Quiet(params, {}), params, 3)
    assert torch.equal(optimizer.state[params[0]]["gram"], 8 * torch.eye(3))


def assigning(value):
    def rule(w, g, state, h):
        state.gram = value(g, state)
        return w

    return rule


MISTAKES = [
    (lambda w, g, state, h: w - state.gram, "Opaque slot is for call"),
    (lambda w, g, state, h: w - g @ g, r"call\(function, x\)"),
    (lambda w, g, state, h: w - R.call(torch.mul, g, R.norm(g)), "takes values with an entry for each"),
    (lambda w, g, state, h: w - R.call(torch.neg, g, every=2), "takes first the Opaque slots"),
    (lambda w, g, state, h: w - R.call(torch.neg, state.gram, every=2), "Assign its result there"),
    (lambda w, g, state, h: w - R.total(R.call(torch.neg, g), "optimizer"), "cannot depend on a call"),
    (assigning(lambda g, state: 2 * R.call(torch.neg, state.gram)), "only a result of call"),
    (lambda w, g, state, h: w - R.orthogonalize(g), "needs the options"),
    (lambda w, g, state, h: w - R.call(lambda x: x.mT, g), r"returned \(1, 4, 3\) for parameter 0"),
    (assigning(lambda g, state: R.call(torch.neg, g)), r"state.gram of parameter 0.*\(1, 3, 3\) is needed"),
    (lambda w, g, state, h: w - R.call(torch.Tensor.neg_, g), "changed an argument in place"),
    (lambda w, g, state, h: w - R.call(torch.neg, g, results=2)[0], "a sequence of 2"),
]


@pytest.mark.parametrize(("rule", "advice"), MISTAKES)
def test_a_mistake_is_named_and_moves_nothing(rule, advice):
    params = weights([(3, 4)])
    optimizer = define(rule, GRAM)(params, {})
    with pytest.raises((R.RuleError, RuntimeError), match=advice):
        train(optimizer, params, 1)
    assert raw(params[0]) == raw(weights([(3, 4)])[0]) and not optimizer.state


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("per", "dims"), [("row", (2,)), ("column", (1,)), ("matrix", (1, 2))])
def test_results_for_each_row_column_or_matrix_and_the_weights_index(per, dims, backend):
    def sums(x, indices):
        return x.sum(dims, keepdim=True) * torch.tensor(indices).view(-1, 1, 1)

    def rule(w, g, state, h):
        return w - R.call(sums, g, w.index, per=per)

    shapes = [(0, 3), (2, 3, 5), (2, 3, 5), (1, 7, 33)]
    params = weights(shapes)
    train(define(rule)(params, {}, backend=backend), params, 1)
    for index, (p, start) in list(enumerate(zip(params, weights(shapes), strict=True)))[1:]:
        torch.testing.assert_close(p, start - index * p.grad.sum(dims, keepdim=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_out_never_overwrites_an_argument_that_is_still_to_be_read(backend):
    def filled(by, out):
        return out.fill_(by)

    def flipped(x, out):
        return out.zero_().add_(x.flip(-1))

    def rule(w, g, state, h):
        return w - R.call(filled, 2, out=True) - R.call(flipped, g, out=True) - R.call(filled, 3, out=True)

    params = weights([(3, 5)] * 2)
    train(define(rule)(params, {}, backend=backend), params, 1)
    for p, start in zip(params, weights([(3, 5)] * 2), strict=True):
        torch.testing.assert_close(p, start - 5 - p.grad.flip(-1))
