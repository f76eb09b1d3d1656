"""Sums over a whole optimizer, and the classes that choose their own step size."""

import copy
import logging

import pytest
import torch
from helpers import build, movement_error, peer, raw, ready, set_gradients, snapshot, train, weights
from transformers.optimization import AdafactorSchedule

import fusestep
from fusestep.rule import RuleError, Slot, amax, sqrt, total

SHAPES = [(37,), (43, 17), ()]
ESTIMATING = ["Prodigy", "DAdaptAdam"]


class NormAdagrad(fusestep.Optimizer):
    """One accumulator for all weights."""

    slots = {"squares": Slot(per="optimizer", init="start")}

    @staticmethod
    def rule(w, g, state, h):
        state.squares = h.keep * state.squares + total(g * g, per="optimizer")
        return w - h.lr * g / sqrt(state.squares)


def norm_adagrad(params, **options):
    return NormAdagrad(params, dict(lr=0.1, start=3.0, keep=0.5), **options)


@pytest.mark.parametrize("backend", ["llvm", "torch", "reference"])
def test_a_users_sum_spans_groups_and_dtypes_and_leaves_out_absent_weights(backend):
    params = [*weights([(70_001,), (3, 0), ()]), *weights([(5, 3)], torch.float64)]
    optimizer = norm_adagrad([{"params": params[:2]}, {"params": params[2:], "lr": 0.3}], backend=backend)
    start, expected, squares = copy.deepcopy(params), [p.detach().double().clone() for p in params], 3.0
    for step in range(5):
        set_gradients(params, step)
        params[step % 4].grad = None
        squares = 0.5 * squares + sum(p.grad.double().square().sum() for p in params if p.grad is not None)
        for p, x, lr in zip(params, expected, (0.1, 0.1, 0.3, 0.3), strict=True):
            x -= 0 if p.grad is None else lr * p.grad.double() / squares.sqrt()
        optimizer.step()
        assert [group["squares"] for group in optimizer.param_groups] == [pytest.approx(squares.item())] * 2
    assert movement_error(params, expected, start) < 1e-4
    assert not any("squares" in state for state in optimizer.state.values())
    optimizer.add_param_group({"params": weights([(2,)])})
    assert optimizer.param_groups[2]["squares"] == optimizer.param_groups[0]["squares"]


def test_an_option_that_the_optimizers_state_depends_on_must_agree_between_groups():
    params = weights(SHAPES)
    optimizer = norm_adagrad([{"params": params[:1]}, {"params": params[1:], "keep": 0.9}])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"one keep for all weights.*\[0.5, 0.9\]"):
        train(optimizer, params, 1)
    assert snapshot(optimizer) == before and optimizer.param_groups[0]["squares"] == 3


def unsummed(w, g, state, h):
    state.squares = total(g * g)
    return w


def chained(w, g, state, h):
    return w - g / total(g / total(g, "optimizer"), "optimizer")


def largest(w, g, state, h):
    return w - g / amax(g, "optimizer")


@pytest.mark.parametrize(
    ("rule", "message"),
    [(unsummed, "Sum it first"), (chained, "cannot depend on another"), (largest, "optimizer")],
)
def test_what_one_all_reduce_cannot_serve_is_refused(rule, message):
    params = weights(SHAPES)
    cls = type("Faulty", (NormAdagrad,), {"rule": staticmethod(rule)})
    with pytest.raises(RuleError, match=message):
        train(cls(params, dict(lr=0.1, start=3.0)), params, 1)


def descend_a_bowl(optimizer, params, steps):
    """Gradients that point to one place, as they must for d to grow."""
    targets = weights([p.shape for p in params], params[0].dtype, seed=5)
    for _ in range(steps):
        for p, target in zip(params, targets, strict=True):
            p.grad = p.detach() - 10 * target.detach()
        optimizer.step()


@pytest.mark.parametrize("name", ESTIMATING)
def test_d_grows_from_the_default_as_the_peers_does(name):
    runs = []
    for cls in (getattr(fusestep, name), peer(name)):
        params = weights([(37,), (43, 17)], torch.float64)
        optimizer = cls([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.01}])
        descend_a_bowl(optimizer, params, 30)
        runs.append((params, optimizer.param_groups))
    (ours, groups), (theirs, others) = runs
    assert others[0]["d"] > 1e-3
    for group, other in zip(groups, others, strict=True):
        assert type(group["d"]) is float and group["d"] == pytest.approx(other["d"], rel=1e-7)
        assert group["k"] == other["k"] == 30
    assert movement_error(ours, theirs, weights([(37,), (43, 17)], torch.float64)) < 1e-7


def test_prodigys_epsilon_takes_the_new_d():
    runs = []
    for cls in (fusestep.Prodigy, peer("Prodigy")):
        params = weights([(43, 17)], torch.float64)
        optimizer = cls(params, d0=1e-3, eps=1e-5)
        for _ in range(10):
            train(optimizer, params, 1, scale=1e-5)
        runs.append(params)
    assert movement_error(*runs, weights([(43, 17)], torch.float64)) < 1e-9


@pytest.mark.parametrize("name", ESTIMATING)
def test_a_group_with_lr_zero_rests_and_has_no_say(name):
    params, alone = weights([(43, 17), (37,)]), weights([(43, 17)])
    optimizer = build(name, [{"params": params[:1]}, {"params": params[1:], "lr": 0.0, "weight_decay": 0.1}])
    other, resting = build(name, alone), raw(params[1])
    descend_a_bowl(optimizer, params, 8)
    descend_a_bowl(other, alone, 8)
    assert optimizer.param_groups[1]["d"] == other.param_groups[0]["d"] > other.defaults["d0"]
    assert raw(params[0]) == raw(alone[0]) and raw(params[1]) == resting


@pytest.mark.parametrize("name", ESTIMATING)
def test_zero_gradients_and_skipped_steps_leave_d_and_the_weights(name):
    params = weights(SHAPES)
    optimizer = build(name, params, skip_nonfinite=True)
    group, start = optimizer.param_groups[0], list(map(raw, params))
    for scale in (0.0, torch.nan):
        before = {key: x for key, x in group.items() if key != "params"}
        train(optimizer, params, 1, scale=scale)
        assert list(map(raw, params)) == start and before.items() <= group.items()
    train(optimizer, params, 1)
    assert list(map(raw, params)) != start and group["k"] == 1


def test_prodigy_measures_the_distance_of_16_bit_weights_on_their_masters():
    narrow = weights([(43, 17)], torch.bfloat16)
    wide = [torch.nn.Parameter(p.detach().float()) for p in narrow]
    ours, other = fusestep.Prodigy(narrow), fusestep.Prodigy(wide)
    set_gradients(narrow, 0)
    wide[0].grad = narrow[0].grad.float()
    for _ in range(8):
        ours.step()
        other.step()
    assert ours.param_groups[0]["d"] == pytest.approx(other.param_groups[0]["d"], rel=1e-6)
    assert ours.param_groups[0]["d"] > 1e-5


def test_layer_scale_equals_the_peers_and_d_is_logged(caplog):
    runs = []
    for cls in (peer("DAdaptAdam"), fusestep.DAdaptAdam):
        params = weights([(37,), (43, 17)])
        groups = [{"params": params[:1], "layer_scale": 0.3}, {"params": params[1:]}]
        with caplog.at_level(logging.INFO, "fusestep"):
            descend_a_bowl(cls(groups, d0=1e-3, log_every=4), params, 10)
        runs.append(params)
    assert movement_error(*runs, weights([(37,), (43, 17)])) < 1e-5
    logged = [each.message for each in caplog.records if each.name == "fusestep"]
    assert [text.partition(":")[0] for text in logged] == ["step 0", "step 4", "step 8"]


def test_stepping_in_backward_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="sums over all weights before it moves any"):
        build("Prodigy", weights(SHAPES)).step_in_backward()


def test_sums_for_the_next_step_take_no_pass_of_their_own():
    def passes(name):
        return int(build(name, weights([(5, 3)])).explain().splitlines()[2].split()[-4])

    assert (passes("DAdaptAdam"), passes("Prodigy")) == (1, 2)


def test_slicing_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"slice_p.*state_format"):
        fusestep.Prodigy(weights(SHAPES), slice_p=11)


@pytest.mark.parametrize("options", [{}, dict(warmup_init=True), dict(scale_parameter=False, beta1=0.9)])
def test_relative_steps_and_their_schedule_equal_transformers(options):
    runs = []
    for cls in (fusestep.TransformersAdafactor, peer("TransformersAdafactor")):
        # The steps of a warm-up are below the rounding of fp32.
        params = weights([(43, 17), (37,)], torch.float64)
        optimizer = cls(params, weight_decay=0.1, **options)
        schedule, rates = AdafactorSchedule(optimizer), []
        for step in range(8):
            train(optimizer, params, 1, step)
            schedule.step()
            rates += map(float, schedule.get_last_lr())
        runs.append((params, rates))
    assert runs[0][1] == pytest.approx(runs[1][1], rel=1e-9)
    assert movement_error(runs[0][0], runs[1][0], weights([(43, 17), (37,)], torch.float64)) < 1e-9


@pytest.mark.parametrize("options", [dict(lr=None), dict(relative_step=False), dict(scale_parameter=False)])
def test_torchs_adafactor_names_the_class_that_takes_transformers_arguments(options):
    with pytest.raises(TypeError, match=rf"{next(iter(options))}.*fusestep\.TransformersAdafactor"):
        fusestep.Adafactor(weights(SHAPES), **options)


def test_only_a_rule_that_needs_no_lr_takes_none():
    for make in (
        fusestep.AdamW,
        lambda *a, **k: fusestep.TransformersAdafactor(*a, relative_step=False, **k),
    ):
        with pytest.raises(ValueError, match="learning rate"):
            make(weights(SHAPES), lr=None)


@pytest.mark.parametrize(("name", "method"), [("Adan", "restart_opt"), ("AdaBelief", "reset")])
def test_restarts_equal_the_peers(name, method):
    runs = []
    for cls in (getattr(fusestep, name), peer(name)):
        params = weights(SHAPES)
        optimizer = ready(cls(params, lr=1e-2))
        train(optimizer, params, 7)
        getattr(optimizer, method)()
        train(optimizer, params, 7, 7)
        runs.append(params)
    assert movement_error(*runs, weights(SHAPES)) < 1e-5
