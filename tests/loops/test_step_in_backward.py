import copy
import gc
import io
import pickle
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import build, movement_error, raw, snapshot
from loop_models import Branching, batch, holds_no_gradient, mlp
from omegaconf import OmegaConf
from torch import nn

import fusestep
from fusestep.amp import GradScaler

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning",
    "error:step_in_backward.. leaves",
    "error::pytest.PytestUnraisableExceptionWarning",
)


def run(name, in_backward, micro=2, dtype=torch.float32, scale=None, **options):
    model = Branching().to(dtype)
    if name in ("Lamb", "BertAdam"):
        options["max_grad_norm"] = None
    optimizer = build(name, model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    scaler = GradScaler("cpu", scale or 1, dynamic=False, enabled=scale is not None)
    handle = optimizer.step_in_backward(scaler) if in_backward else None
    for step in range(4):
        for i in range(micro):
            with optimizer.accumulate(i < micro - 1):
                scaler.scale(model(batch(step * micro + i, dtype))).backward()
        if handle:
            assert holds_no_gradient(model.first.weight)
            assert any(p is model.first.weight for p in handle.updated)
        scaler.step(optimizer)
        scaler.update()
        if handle:
            assert all(p.grad is None and type(p) is nn.Parameter for p in model.parameters())
        optimizer.zero_grad()
        scheduler.step()
    return model, optimizer


@pytest.mark.parametrize("name", sorted(set(fusestep.names()) - {"Prodigy"}))  # it refuses
def test_every_optimizer_gives_the_bits_of_the_ordinary_step(name):
    options = {"nesterov": True} if name == "SGD" else {}
    (model, early), (_, ordinary) = run(name, True, **options), run(name, False, **options)
    assert snapshot(early) == snapshot(ordinary)
    assert raw(model.branch.weight) != raw(Branching().branch.weight)
    assert raw(model.unused.weight) == raw(Branching().unused.weight)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.bfloat16, dict(weight_format="stochastic", state_format="int8")),
        ("AdamW", torch.bfloat16, dict(weight_format="master24", state_format="int4", backend="reference")),
        ("AdamW", torch.float16, dict(weight_format="master32", state_format="scaled_fp16", scale=1000)),
        ("AdamW", torch.bfloat16, dict(weight_format="nearest", state_format="bf16")),
        ("SGD", torch.float32, dict(micro=1)),
        ("SGD", torch.float32, dict(state_format="bf16", scale=10)),
    ],
)
def test_formats_and_a_static_scale_give_the_same_bits(name, dtype, options):
    early, ordinary = (run(name, way, dtype=dtype, **options)[1] for way in (True, False))
    assert snapshot(early) == snapshot(ordinary)


@pytest.mark.parametrize(
    "options",
    [
        dict(micro=3, weight_decay=0.1),
        dict(micro=2, dampening=0.3, maximize=True, scale=10),
        dict(micro=3, dampening=0.3, dampen_first_step=True, backend="reference"),
    ],
)
def test_sgd_sums_micro_batches_in_its_velocity(options):
    early, ordinary = (run("SGD", way, lr=0.5, **options)[0] for way in (True, False))
    assert movement_error(*(list(m.parameters()) for m in (early, ordinary, Branching()))) < 1e-5


def test_sgd1_counts_one_step_for_stochastic_rounding():
    early, ordinary = (
        run("SGD", way, micro=3, dtype=torch.bfloat16, weight_format="stochastic") for way in (True, False)
    )
    counts = [[int(s["step"]) for p in m.parameters() if (s := o.state.get(p))] for m, o in (early, ordinary)]
    assert counts[0] == counts[1] != []


@pytest.mark.parametrize("options", [dict(dampening=0.3), dict(nesterov=True)])
def test_sgd1_meets_poparts_measure(options):
    generator = torch.Generator().manual_seed(0)
    initial = [torch.rand(2, 2, generator=generator) for _ in range(2)]
    ours, theirs = ([nn.Parameter(x.clone()) for x in initial] for _ in range(2))
    options = options | dict(momentum=0.1, weight_decay=0.01)
    optimizer = fusestep.SGD(ours, dampen_first_step=True, **options)
    reference = torch.optim.SGD(theirs, **options)
    for p in theirs:
        reference.state[p]["momentum_buffer"] = torch.zeros(2, 2)
    scaler = GradScaler("cpu", 10, dynamic=False)
    optimizer.step_in_backward(scaler)
    for lr in [0.5] * 5 + [0.3] * 5 + [0.1] * 5:
        optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = lr
        for i in range(4):
            x, y = torch.rand(2, 2, 2, generator=generator)
            with optimizer.accumulate(i < 3):
                scaler.scale((x * ours[0] + ours[1] - y).abs().mean() / 4).backward()
            assert all(map(holds_no_gradient, ours)) == (i == 3 or "dampening" in options)
            ((x * theirs[0] + theirs[1] - y).abs().mean() / 4).backward()
        scaler.step(optimizer)
        scaler.update()
        reference.step()
        reference.zero_grad()
    assert movement_error(ours, theirs, initial) < 1e-5


def start(cls=fusestep.AdamW, **options):
    model = mlp()
    optimizer = cls(model.named_parameters(), lr=0.01, **options)
    return model, optimizer, optimizer.step_in_backward()


def backward(model, index=0):
    model(batch(index)).square().mean().backward()


def test_only_the_gradients_in_flight_exist():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    held = []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(not holds_no_gradient(q) for q in model.parameters()))
        )
    optimizer = fusestep.AdamW(model.parameters())
    optimizer.step_in_backward()
    backward(model)
    assert held == [1] * 12


def test_groups_and_frozen_weights_are_followed():
    results = []
    for in_backward in (True, False):
        model = mlp()
        model[0].bias.requires_grad_(False)
        optimizer = fusestep.AdamW(model[0].parameters())
        handle = optimizer.step_in_backward() if in_backward else None
        for step in range(4):
            if step == 1:
                optimizer.add_param_group({"params": list(model[2].parameters()), "lr": 0.1})
                model[0].bias.requires_grad_(True)
            model.zero_grad()
            backward(model, step)
            if handle and step != 1:
                assert len(handle.updated) == (4 if step else 1)
            optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


def test_a_closure_step_hooks_and_remove():
    model, optimizer, handle = start()
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step(lambda: backward(model))
    handle.remove()
    handle.remove()
    backward(model, 1)
    assert model[0].weight.grad is not None
    optimizer.step()

    other = mlp()
    ordinary = fusestep.AdamW(other.parameters(), lr=0.01)
    for step in range(2):
        ordinary.zero_grad()
        backward(other, step)
        ordinary.step()
    assert snapshot(optimizer) == snapshot(ordinary)
    assert calls == [1, 1]


def test_removing_the_hooks_keeps_the_micro_batches_in_the_velocity():
    results = []
    for remove in (True, False):
        model, optimizer, handle = start(fusestep.SGD, momentum=0.9)
        for step in range(2):
            with optimizer.accumulate():
                backward(model, step)
            if remove and step:
                handle.remove()
            backward(model, 5)
            optimizer.step()
        results.append(snapshot(optimizer))
        backward(model, 6)
        assert (handle.updated == []) == remove
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("cls", "options", "scaler", "message"),
    [
        (fusestep.AdamW, dict(max_grad_norm=1.0), None, "max_grad_norm needs all gradients"),
        (fusestep.Lamb, {}, None, "max_grad_norm=None"),
        (fusestep.BertAdam, {}, None, "max_grad_norm=None"),
        (fusestep.AdamW, dict(skip_nonfinite=True), None, "skip_nonfinite"),
        (fusestep.AdamW, {}, GradScaler("cpu"), "dynamic=False"),
        (fusestep.AdamW, {}, torch.amp.GradScaler("cpu"), "dynamic=False"),
    ],
)
def test_what_needs_all_gradients_is_refused_at_set_up(cls, options, scaler, message):
    model = mlp()
    optimizer = cls(model.parameters(), lr=0.01, **options)
    with pytest.raises(ValueError, match=message):
        optimizer.step_in_backward(scaler)
    backward(model)
    assert all(p.grad is not None for p in model.parameters())


def test_one_weight_steps_in_backward_once():
    model, optimizer, handle = start()
    with pytest.raises(RuntimeError, match="already"):
        optimizer.step_in_backward()
    other = fusestep.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="another optimizer"):
        other.step_in_backward()
    handle.remove()
    handle = other.step_in_backward()
    backward(model)
    assert len(handle.updated) == 4


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0), "too late.*Gradient clipping"),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0), "too late.*Gradient clipping"),
        (lambda _, optimizer: optimizer.clip_grad_norm_(1.0), "needs all gradients"),
        (lambda model, _: backward(model), "'2.bias' got a second gradient"),
        (lambda model, optimizer: optimizer.minimize(model(batch(0)).sum()), "minimize"),
    ],
)
def test_work_on_the_freed_gradients_raises(late, message):
    model, optimizer, _ = start()
    backward(model)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        late(model, optimizer)
    optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("cls", [GradScaler, torch.amp.GradScaler])
def test_a_scaler_that_was_not_passed_is_noticed(cls):
    model, optimizer, _ = start()
    scaler = cls("cpu")
    scaler.scale(model(batch(0)).sum()).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler\(dynamic=False\)"):
        scaler.step(optimizer)


def test_the_static_scaler_never_skips():
    model = mlp()
    optimizer, scaler = fusestep.SGD(model.parameters()), GradScaler("cpu", 8, dynamic=False)
    optimizer.step_in_backward(scaler)
    with optimizer.accumulate():
        scaler.scale(model[2].bias.sum() * torch.inf).backward()
    scaler.scale(model[0].bias.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert not optimizer.step_skipped and scaler.get_scale() == 8
    assert model[2].bias.isinf().all()
    torch.testing.assert_close(model[0].bias, mlp()[0].bias - 1e-3)


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_a_rate_set_after_backward_raises(lr):
    model = mlp()
    optimizer = fusestep.AdamW(model.parameters(), lr=lr)
    optimizer.step_in_backward()
    backward(model)
    optimizer.param_groups[0]["lr"] *= 2
    with pytest.raises(RuntimeError, match="lr of group 0 changed between backward and step"):
        optimizer.step()


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, OmegaConf.create], ids=["list", "NumPy", "tensor", "OmegaConf"]
)
def test_an_option_in_any_form_raises_only_if_it_changes_after_backward(form):
    model, betas = mlp(), form([0.5, 0.75])
    optimizer = fusestep.AdamW(model.parameters())
    optimizer.param_groups[0]["betas"] = betas
    optimizer.step_in_backward()
    backward(model)
    optimizer.step()
    assert optimizer.state[model[0].bias]["step"] == 1
    backward(model)
    betas[0] = 0.25
    with pytest.raises(RuntimeError, match="betas of group 0 changed between backward and step"):
        optimizer.step()


def test_a_gradient_assigned_after_the_update_raises():
    model, optimizer, _ = start()
    backward(model)
    model[0].bias.grad = torch.ones(64)
    with pytest.raises(RuntimeError, match=r"gave parameter '0\.bias' a gradient"):
        optimizer.step()


def test_micro_batches_in_the_velocity_cannot_be_dropped_or_saved():
    model, optimizer, _ = start(fusestep.SGD, momentum=0.9)
    with optimizer.accumulate():
        backward(model)
    for action in (optimizer.zero_grad, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
        with pytest.raises(RuntimeError, match="middle of this step"):
            action()
    optimizer.step()
    assert len(optimizer.state_dict()["state"]) == 4


def test_schedule_free_in_eval_mode_moves_nothing():
    model, _optimizer, handle = start(fusestep.ScheduleFreeAdamW)
    with pytest.raises(RuntimeError, match="eval mode"):
        backward(model)
    assert handle.updated == []


def fail(_):
    raise MemoryError("no room")


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_exception_in_backward_reports_what_was_updated(reentrant):
    model, optimizer, handle = start()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    hidden = model[:2](batch(0))
    hidden.register_hook(fail)
    loss = torch.utils.checkpoint.checkpoint(model[2], hidden, use_reentrant=reentrant).sum()
    told = pytest.warns(
        RuntimeWarning, match="updated 2 of 4 weights: parameter '2.bias', parameter '2.weight'"
    )
    with told, pytest.raises(MemoryError, match="no room"):
        loss.backward()
    assert list(map(id, handle.updated)) == [id(model[2].bias), id(model[2].weight)]
    assert raw(model[0].weight) == raw(mlp()[0].weight)

    with pytest.warns(UserWarning, match="too late"):
        optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="second gradient") as caught:
        backward(model)
    assert "updated 2 of 4" in caught.value.__notes__[0]
    del caught  # its traceback holds the refused graph, and so a view of a weight
    gc.collect()

    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    fresh, clean, _ = start()
    for each, its in ((model, optimizer), (fresh, clean)):
        backward(each)
        its.step()
    assert snapshot(optimizer) == snapshot(clean)


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("make", [nn.Parameter, Tagged, torch.Tensor.requires_grad_])
def test_a_weight_of_any_class_is_usable_before_step(make):
    weight = make(torch.ones(3))
    cls, optimizer = type(weight), fusestep.SGD([weight], lr=0.5)
    optimizer.step_in_backward()
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="too late"):
        nn.utils.clip_grad_norm_([weight], 1.0)
    assert isinstance(weight, cls) and "0.5" in repr(weight)
    for result in (torch.cat([weight, weight])[:3], weight + 0, pickle.loads(pickle.dumps(weight))):
        assert result.tolist() == [0.5] * 3 and type(result) in (torch.Tensor, nn.Parameter)
    assert type(weight) is cls
    optimizer.step()
    assert type(weight) is cls


def test_copies_take_the_ordinary_step():
    model, optimizer, _ = start()
    backward(model)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save((model, optimizer), file)
    file.seek(0)
    copies = [copy.deepcopy((model, optimizer)), torch.load(file, weights_only=False)]
    optimizer.step()
    backward(model, 1)
    optimizer.step()
    for twin, its in copies:
        assert all(type(p) is nn.Parameter for p in twin.parameters())
        backward(twin, 1)
        assert twin[0].weight.grad is not None
        its.step()
        assert snapshot(its) == snapshot(optimizer)


def test_nothing_waits_for_the_garbage_collector():
    start()[1].step()  # what is imported lazily may keep a frame
    gc.disable()
    try:
        model, optimizer, handle = start()
        hidden = model[:2](batch(0))
        model[2](hidden).sum().backward()
        state, activation = weakref.ref(optimizer.state[model[0].weight]["exp_avg"]), weakref.ref(hidden)
        del optimizer, handle, hidden
        assert state() is None and activation() is None
        assert all(type(p) is nn.Parameter and not p._post_accumulate_grad_hooks for p in model.parameters())
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_warm_up_from_zero_counts_the_step_of_a_weight_whose_gradient_is_zero():
    """As LoRA's first matrix has. Only a first step in which all gradients are zero is left uncounted."""
    results = []
    for in_backward in (True, False):
        down, up = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
        optimizer = fusestep.AdamW([down, up], lr=0.0)
        if in_backward:
            optimizer.step_in_backward()
        (up.sin() * down).sum().backward()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.slow
def test_torchs_backward_is_its_own_again_once_no_optimizer_steps_in_backward():
    program = """
import torch, fusestep
own = torch.autograd._engine_run_backward
optimizers = [fusestep.SGD([torch.ones(1, requires_grad=True)]) for _ in range(2)]
handle, _ = (each.step_in_backward() for each in optimizers)
handle.remove()
assert torch.autograd._engine_run_backward is not own
del optimizers, _
assert torch.autograd._engine_run_backward is own
"""
    subprocess.run([sys.executable, "-c", program], check=True)
