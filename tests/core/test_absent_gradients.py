"""Weights whose gradients come and go, as in a mixture of experts."""

import copy
import random
import weakref
from unittest import mock

import pytest
import torch
from helpers import build, movement_error, raw, set_gradients, snapshot, train, weights

import fusestep
from fusestep import backends

SHAPES = [(13, 17), (40, 33), (5, 3), (0, 4), (7, 64), (9, 2)]


def step_some(optimizer, params, step):
    set_gradients(params, step)
    for p in random.Random(step).sample(params, random.Random(-step).randrange(len(params) - 1)):
        p.grad = None
    optimizer.step()


@pytest.fixture
def plans_made(monkeypatch):
    """The labels of the weights that get planned, which is when `check_weight` is asked about them."""
    made = []
    monkeypatch.setattr(fusestep.AdamW, "check_weight", lambda self, param, group, label: made.append(label))
    return made


@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_they_train_as_in_torch_and_each_is_planned_once(backend, plans_made):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizer, peer = fusestep.AdamW(ours, lr=1e-2, backend=backend), torch.optim.AdamW(theirs, lr=1e-2)
    train(optimizer, ours, 1)
    train(peer, theirs, 1)
    for step in range(1, 20):
        versions = [p._version for p in ours]
        step_some(optimizer, ours, step)
        step_some(peer, theirs, step)
        assert [p._version > old for p, old in zip(ours, versions, strict=True)] == [
            p.grad is not None for p in ours
        ]
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5
    assert [int(optimizer.state[p]["step"]) for p in ours] == [int(peer.state[p]["step"]) for p in theirs]
    assert len(plans_made) == len(SHAPES)


@pytest.mark.parametrize("clip", [None, 1.0])
def test_weights_that_keep_arriving_cost_work_in_proportion(clip, plans_made, monkeypatch):
    monkeypatch.setattr(backends, "prepare", prepare := mock.Mock(wraps=backends.prepare))
    ours, theirs = weights([(3,)] * 200), weights([(3,)] * 200)
    optimizer, peer = fusestep.AdamW(ours, lr=1e-2, max_grad_norm=clip), torch.optim.AdamW(theirs, lr=1e-2)
    for step in range(400):
        if step == 350:
            assert len(plans_made) == len(set(plans_made)) == 200
            built = sum(len(call.args[1]) for call in prepare.call_args_list)
            assert 200 <= built <= (4 if clip else 2) * 6 * step  # the norm has launches of its own
            prepare.reset_mock()
        for each, params in ((optimizer, ours), (peer, theirs)):
            each.zero_grad()
            set_gradients(random.Random(step).sample(params, 6), step)
        if clip:
            torch.nn.utils.clip_grad_norm_(theirs, clip)
        optimizer.step()
        peer.step()
    assert not prepare.called and len(plans_made) == 200
    assert movement_error(ours, theirs, weights([(3,)] * 200)) < 1e-5


@pytest.mark.parametrize("name", ["SGD", "Lamb", "CAME", "Muon"])
def test_a_shared_plan_gives_the_bits_of_a_new_plan_for_each_step(name):
    def run(forget):
        params = weights([s for s in SHAPES if all(s)], torch.float64)
        optimizer, norms = build(name, params, max_grad_norm=1.0), []
        for step in range(12):
            if forget:  # a copy has the weights and the state, but no plans
                optimizer, params = copy.deepcopy((optimizer, params))
            step_some(optimizer, params, step)
            norms.append(raw(optimizer.grad_norm))
        return snapshot(optimizer), norms

    assert run(forget=False) == run(forget=True)


@pytest.mark.parametrize("harm", ["freed", "state deleted", "infinite"])
def test_a_weight_with_no_gradient_is_left_alone_whatever_has_happened_to_it(harm):
    params, others = weights([(8, 8)] * 3), weights([(8, 8)] * 3)
    optimizer, peer = (fusestep.AdamW(each, skip_nonfinite=True) for each in (params, others[1:]))
    train(optimizer, params, 1)
    train(peer, others, 1)
    params[0].grad = None
    if harm == "freed":
        params[0].untyped_storage().resize_(0)
    elif harm == "state deleted":
        del optimizer.state[params[0]]
    else:
        params[0].data.fill_(torch.inf)
    for _ in range(2):
        optimizer.step()
        peer.step()
    assert list(map(raw, params[1:])) == list(map(raw, others[1:]))
    assert (params[0] in optimizer.state) == (harm != "state deleted")


def test_a_weight_with_no_gradient_gets_no_new_state():
    results = []
    for make in (fusestep.SGD, torch.optim.SGD):
        params = weights([(2,)] * 3)
        optimizer = make(params, lr=1.0)
        train(optimizer, params, 1)
        optimizer.param_groups[0]["momentum"], params[2].grad = 0.9, None
        optimizer.step()
        assert params[2] not in optimizer.state
        optimizer.param_groups[0]["dampening"] = 0.5
        train(optimizer, params, 1, first=1)
        results.append(params)
    assert movement_error(*results, weights([(2,)] * 3)) < 1e-5


@pytest.mark.parametrize("options", [{}, dict(track_norms=True, max_grad_norm=1.0)], ids=str)
def test_weights_of_one_shape_may_differ_in_anything_else_at_their_first_step(options):
    """A new weight borrows the tasks of an earlier one, also of another optimizer."""

    def run(cls, **options):
        params = weights([(6, 6)] * 6)
        params[3] = torch.nn.Parameter(params[3].detach().T)
        optimizer = cls(params, lr=0.1, **options)
        for step in range(2):
            set_gradients(params, step, 0.01)
            params[1].grad = params[1].grad.T
            params[2].grad = params[2].grad[:1].expand(6, 6)
            params[4].grad = torch.view_as_complex(torch.stack([params[4].grad] * 2, -1)).conj().imag
            optimizer.step()
        return params

    expected = run(torch.optim.AdamW)
    for _ in range(2):
        torch.testing.assert_close(run(fusestep.AdamW, **options), expected)


def test_a_plan_that_optimizers_share_keeps_no_weight_alive():
    params = weights([(3, 11)] * 2)
    train(fusestep.Prodigy(params, track_norms=True), params, 1)
    alive = [weakref.ref(p) for p in params]
    del params
    assert not any(each() is not None for each in alive)
