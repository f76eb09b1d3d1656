"""ProdigyPlusScheduleFree beyond the tables: its groups, samples and factors, and trainers' own hooks."""

import copy
import sys
import types

import pytest
import torch
from helpers import movement_error, peer, raw, set_gradients, snapshot, weights

import fusestep
from fusestep.rule import RuleError, Slot, every_nth, total, where

NAME = "ProdigyPlusScheduleFree"
SMALL = [(37,), (43, 17), (5, 4)]
# Compact samples, in rows that are and are not whole blocks; a 1x1 convolution; factors that need a call.
LARGE = [(70, 100), (130, 64), (64, 80, 1, 1), (40, 16, 3, 3), (33, 3, 7, 7)]


def make(cls, shapes=SMALL, **options):
    params = weights(shapes)
    groups = [{"params": params[:1], "lr": 0.5}, {"params": params[1:], "weight_decay": 0.01}]
    return cls(groups, **{"d0": 1e-3} | options), params


def pair(shapes=SMALL, **options):
    return [make(cls, shapes, **options) for cls in (getattr(fusestep, NAME), peer(NAME))]


def run(optimizer, params, steps, step=None, idle=()):
    """Down a noisy bowl, on which d grows. `idle` lists weights that have no gradient in odd steps."""
    targets = weights([p.shape for p in params], seed=5)
    for i in range(steps):
        set_gradients(params, i, 0.1)
        for j, (p, target) in enumerate(zip(params, targets, strict=True)):
            p.grad = None if j in idle and i % 2 else p.grad + p.detach() - 3 * target.detach()
        step(optimizer) if step else optimizer.step()


def assert_alike(runs, keys=("d", "d_prev", "d_numerator", "d_denom", "effective_lr", "weight_sum", "k")):
    (optimizer, ours), (other, theirs) = runs
    for p, q, start in zip(ours, theirs, weights([p.shape for p in ours]), strict=True):
        assert movement_error([p], [q], [start]) < 1e-5, p.shape
    for group, its in zip(optimizer.param_groups, other.param_groups, strict=True):
        assert [group[key] for key in keys] == pytest.approx([its[key] for key in keys], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [dict(d0=1e-6), dict(split_groups=False), dict(split_groups_mean=True), dict(prodigy_steps=9)],
    ids=str,
)
def test_each_groups_d_grows_as_the_peers_also_when_a_group_misses_steps(options):
    runs = pair(**options)
    for optimizer, params in runs:
        run(optimizer, params, 30, idle=[0])
    assert_alike(runs)
    first, second = (group["d"] for group in runs[0][0].param_groups)
    assert second > 2 * runs[0][0].defaults["d0"] and (first == second) == ("split_groups" in options)
    for optimizer, _ in runs:
        optimizer.eval()
    assert_alike(runs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_large_weights_and_convolutions_equal_the_peers_and_take_its_checkpoint(backend):
    runs = [make(getattr(fusestep, NAME), LARGE, backend=backend), make(peer(NAME), LARGE)]
    (optimizer, ours), (other, _) = runs
    for each in runs:
        run(*each, 6)
    for own, its in zip(optimizer.torch_state_dict()["state"].values(), other.state.values(), strict=True):
        assert own.pop("exp_avg_sq_metadata") == its["exp_avg_sq_metadata"] and len(own) == len(its) - 1
        for key, x in own.items():
            assert x.shape == its[key].shape and (x - its[key]).abs().sum() <= 1e-4 * x.abs().sum(), key
    optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
    for each in runs:
        run(*each, 6)
    assert_alike(runs)
    assert sum(x.nbytes for x in optimizer.state[ours[1]].values()) < 4.5 * ours[1].numel()


@pytest.mark.parametrize(
    "options", [{"use_adopt": True}, {"use_grams": True, "weight_decay_by_lr": False}], ids=str
)
def test_without_averaging_it_equals_the_peers_and_has_no_eval_mode(options):
    runs = pair([(37,), (33, 2, 3)], use_schedulefree=False, use_bias_correction=True, **options)
    for optimizer, params in runs:
        optimizer.eval()
        run(optimizer, params, 12)
    assert_alike(runs, ("d", "effective_lr", "k"))


def one_by_one(optimizer, free=True):
    for group in optimizer.param_groups[::-1]:
        for i, p in enumerate(group["params"]):
            if p.grad is not None:
                optimizer.step_parameter(p, group, i)
                p.grad = None if free else p.grad


def then_step(optimizer):
    one_by_one(optimizer, free=not optimizer.defaults["fused_back_pass"])
    optimizer.step()


@pytest.mark.parametrize(
    ("step", "fused", "idle"),
    [(one_by_one, False, ()), (one_by_one, False, [2]), (then_step, False, [2]), (then_step, True, [2])],
)
def test_trainers_that_step_each_weight_get_the_ordinary_step_with_or_without_calling_it(step, fused, idle):
    """OneTrainer calls `step()` afterwards, and kohya does not."""
    (hooked, ours), (ordinary, others) = (make(getattr(fusestep, NAME), fused_back_pass=fused) for _ in "ab")
    run(hooked, ours, 6, step, idle)
    run(ordinary, others, 6, None, idle)
    assert hooked.state_dict()["param_groups"] == ordinary.state_dict()["param_groups"]
    assert list(map(raw, ours)) == list(map(raw, others)) and hooked.param_groups[1]["d"] > 1e-3


def test_it_stays_ours_when_its_package_patches_kohyas_wrapper(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    fused = types.SimpleNamespace(patch_adafactor_fused=None)
    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(adafactor_fused=fused))
    monkeypatch.setitem(sys.modules, "library.adafactor_fused", fused)
    with fusestep.patch_torch():
        optimizer, params = make(peer(NAME))
        wrapper = object.__new__(accelerate.optimizer.AcceleratedOptimizer)
        wrapper.optimizer = optimizer
        fused.patch_adafactor_fused(wrapper)
        run(
            optimizer,
            params,
            6,
            lambda o: [wrapper.step_param(p, g) for g in o.param_groups for p in g["params"]],
        )
    other, theirs = make(peer(NAME))
    run(other, theirs, 6)
    assert isinstance(optimizer, fusestep.Optimizer) and not isinstance(other, fusestep.Optimizer)
    assert_alike([(optimizer, params), (other, theirs)])


def test_a_step_in_which_every_weight_sits_out_leaves_the_groups():
    optimizer, params = make(getattr(fusestep, NAME), skip_nonfinite="weight")
    run(optimizer, params, 4)
    before = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    set_gradients(params, 0, torch.nan)
    optimizer.step()
    assert (snapshot(optimizer), optimizer.state_dict()["param_groups"]) == before


def test_what_it_cannot_honour_is_refused():
    for options in (
        dict(use_speed=True),
        dict(use_focus=True),
        dict(use_cautious=True, use_schedulefree=False),
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            make(getattr(fusestep, NAME), **options)
    optimizer, params = make(getattr(fusestep, NAME), split_groups=False)
    optimizer.param_groups[1]["d_coef"] = 2.0
    with pytest.raises(ValueError, match=r"share d.*d_coef"):
        run(optimizer, params, 1)
    assert not optimizer.state


class Sampling(fusestep.Optimizer):
    slots = {"last": Slot(every=9), "size": Slot(per="group"), "all": Slot(per="optimizer")}

    @staticmethod
    def rule(w, g, state, h):
        old, state.last = state.last, g
        state.size = total(where(every_nth(9), abs(g), 0), "group")
        state.all = total(g * g, "optimizer")
        return w - old - (g / state.size if h.now else 0)


@pytest.mark.parametrize("now", [False, True], ids=["sums for the next step", "sums for this one"])
def test_a_users_sample_and_sums_for_each_group(now):
    params = weights([(50, 90), (7, 5), (3,)])
    params[1].data = params[1].data.T.contiguous().T
    optimizer = Sampling([{"params": params[:2]}, {"params": params[2:]}], dict(lr=1.0, now=now))
    expected = [p.detach().clone(memory_format=torch.contiguous_format) for p in params]
    set_gradients(params, 0)
    samples = [p.grad.flatten()[::9] for p in params]
    sizes = [torch.cat(its).abs().sum().item() for its in (samples[:2], samples[2:])]
    optimizer.step()
    optimizer.step()
    for p, x, sample, size in zip(params, expected, samples, (sizes[0], *sizes), strict=True):
        x.view(-1)[::9] -= sample.bfloat16()
        torch.testing.assert_close(p, x - now * 2 * p.grad / size)
    assert [group["size"] for group in optimizer.param_groups] == pytest.approx(sizes)
    assert optimizer.param_groups[1]["all"] == pytest.approx(
        sum(p.grad.square().sum().item() for p in params)
    )


def test_a_slot_of_the_optimizer_cannot_take_a_groups_value():
    def rule(w, g, state, h):
        state.all = total(g, "group")
        return w

    params = weights([(3,)])
    set_gradients(params, 0)
    with pytest.raises(RuleError, match="Sum it first"):
        type("Faulty", (Sampling,), {"rule": staticmethod(rule)})(params, dict(lr=1.0)).step()
