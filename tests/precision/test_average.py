"""`ema_decay`, `ema_weights()` and `master_state_dict`."""

import copy
import io

import pytest
import torch
from helpers import AWKWARD_SHAPES, build, movement_error, raw, set_gradients, snapshot, train, weights
from torch import nn
from torch_ema import ExponentialMovingAverage

import fusestep

SHAPES = [(37,), (70, 64)]
BACKENDS = ["llvm", "torch", "reference"]


def averages(optimizer, params):
    with optimizer.ema_weights():
        return [optimizer.master_weight(p) for p in params]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("warmup", [False, True])
def test_it_equals_torch_emas_also_for_weights_that_rest(warmup, backend):
    params = weights(AWKWARD_SHAPES)
    optimizer = build("AdamW", params, ema_decay=0.7, ema_warmup=warmup, backend=backend)
    theirs = ExponentialMovingAverage(params, 0.7, use_num_updates=warmup)
    for step in range(25):
        set_gradients(params, step)
        for i, p in enumerate(params):
            if step == 11 or (i + step) % 3 == 0 or (i == 2 and step < 8) or (i == 5 and step > 8):
                p.grad = None
        params[5].requires_grad_(step <= 8)
        optimizer.step()
        theirs.update()
    assert movement_error(averages(optimizer, params), theirs.shadow_params, weights(AWKWARD_SHAPES)) < 1e-6


@pytest.mark.parametrize("name", fusestep.names())
def test_every_class_keeps_it_and_moves_as_without_it(name):
    params, plain = weights(SHAPES), weights(SHAPES)
    optimizer, other = build(name, params, ema_decay=0.8), build(name, plain)
    theirs = ExponentialMovingAverage(plain, 0.8, use_num_updates=False)
    for step in range(8):
        train(optimizer, params, 1, step)
        train(other, plain, 1, step)
        theirs.update()
    assert all(map(torch.equal, params, plain))
    assert movement_error(averages(optimizer, params), theirs.shadow_params, weights(SHAPES)) < 1e-5
    assert not any("ema" in key for state in optimizer.torch_state_dict()["state"].values() for key in state)


def test_with_bf16_weights_it_is_the_fp32_runs():
    narrow = weights(SHAPES, torch.bfloat16)
    wide = [nn.Parameter(p.detach().float()) for p in narrow]
    start = copy.deepcopy(wide)
    optimizer = fusestep.AdamW(narrow, lr=1e-4, ema_decay=0.999)
    other, theirs = torch.optim.AdamW(wide, lr=1e-4), ExponentialMovingAverage(wide, 0.999, False)
    for step in range(300):
        set_gradients(narrow, step % 7)
        for p, q in zip(narrow, wide, strict=True):
            q.grad = p.grad.float()
        optimizer.step()
        other.step()
        theirs.update()
    assert movement_error(averages(optimizer, narrow), theirs.shadow_params, start) < 1e-5


@pytest.mark.parametrize("formats", [("master32", "fp32"), ("master24", "int8"), ("stochastic", "int4")])
def test_the_block_shows_it_and_changes_no_bit_of_the_run(formats):
    runs = []
    for looks in (False, True):
        params = weights(SHAPES, torch.bfloat16)
        optimizer = build("AdamW", params, ema_decay=0.9, weight_format=formats[0], state_format=formats[1])
        for step in range(4):
            train(optimizer, params, 1, step)
            if looks:
                with pytest.raises(KeyError), optimizer.ema_weights(), optimizer.ema_weights():
                    for p in params:
                        assert optimizer.state[p]["weight_ema"].dtype == torch.float32
                        assert torch.equal(p, optimizer.state[p]["weight_ema"].bfloat16())
                    raise KeyError
        runs.append(snapshot(optimizer))
    assert runs[0] == runs[1]


def test_what_would_write_or_keep_the_weights_is_refused_inside():
    params = weights(SHAPES)
    optimizer = build("ScheduleFreeAdamW", params, ema_decay=0.9)
    train(optimizer, params, 3)
    before, saved = snapshot(optimizer), optimizer.state_dict()
    with optimizer.ema_weights():
        for action in (
            optimizer.step,
            optimizer.eval,
            lambda: optimizer.load_state_dict(saved),
            lambda: copy.deepcopy(optimizer),
            lambda: fusestep.amp.decorate(nn.ParameterList(params), optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"inside ema_weights\(\)"):
                action()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_skips_with_the_step(backend):
    params = weights(SHAPES)
    optimizer = build("AdamW", params, ema_decay=0.9, skip_nonfinite=True, backend=backend)
    for step in range(3):
        before = snapshot(optimizer)
        params[0].grad, params[1].grad = torch.full_like(params[0], torch.inf), None
        optimizer.step()
        assert snapshot(optimizer) == before
        train(optimizer, params, 1, step)


def test_it_resumes_and_is_dropped_only_with_a_warning():
    params = weights(SHAPES)
    options = dict(ema_decay=0.9, ema_warmup=True)
    optimizer = build("AdamW", params, **options)
    train(optimizer, params, 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved, copies = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(params)
    twin, plain = build("AdamW", copies, **options), build("AdamW", copies)
    twin.load_state_dict(saved)
    with pytest.warns(UserWarning, match="pass ema_decay"):
        plain.load_state_dict(saved)
    assert plain.state[copies[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    train(optimizer, params, 2, 3)
    train(twin, copies, 2, 3)
    assert snapshot(optimizer) == snapshot(twin)


def test_it_starts_from_the_weights_after_a_load_or_a_removal_and_takes_an_assignment():
    params = weights([(5,)] * 3)
    plain, optimizer = build("SGD", params), build("SGD", params, ema_decay=0.75)
    train(plain, params, 2)
    optimizer.load_state_dict(plain.state_dict())
    optimizer.state[params[2]]["weight_ema"] = torch.ones(5)
    for step in (2, 3):
        olds = [p.detach().clone() for p in params]
        if step == 3:
            olds[0] = optimizer.state[params[0]]["weight_ema"].clone()
            del optimizer.state[params[1]]["weight_ema"]
        olds[2] = optimizer.state[params[2]]["weight_ema"].clone()
        train(optimizer, params, 1, step)
        for p, old, average in zip(params, olds, averages(optimizer, params), strict=True):
            torch.testing.assert_close(average, 0.75 * old + 0.25 * p)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_stepping_in_backward_gives_the_same_average(name):
    results = []
    for in_backward in (False, True):
        params = weights([*SHAPES, (3,)])
        optimizer = build(name, params, ema_decay=0.8)
        if in_backward:
            optimizer.step_in_backward()
        for step in range(4):
            with optimizer.accumulate():
                params[1].sin().sum().backward()
            sum(p.square().sum() for p in params[: 1 + step % 3]).backward()
            if in_backward:
                with pytest.raises(RuntimeError, match="has begun a step"):
                    averages(optimizer, params)
            optimizer.step()
            optimizer.zero_grad()
        results.append(averages(optimizer, params))
    assert movement_error(*results, weights([*SHAPES, (3,)])) < 1e-6


def test_an_infinite_weight_keeps_an_infinite_average():
    mask = nn.Parameter(torch.tensor([-torch.inf, 1.0]))
    optimizer = fusestep.SGD([mask], ema_decay=0.5)
    train(optimizer, [mask], 2)
    assert averages(optimizer, [mask])[0][0] == -torch.inf


@pytest.mark.parametrize(
    "options", [dict(ema_decay=1.5), dict(ema_decay=-0.1), dict(ema_decay=True), dict(ema_warmup=True)]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match="ema_decay"):
        fusestep.AdamW(weights(SHAPES), **options)


def test_it_is_an_option_of_the_whole_optimizer():
    with pytest.raises(ValueError, match="ema_decay holds for the whole optimizer"):
        fusestep.AdamW([{"params": weights(SHAPES), "ema_decay": 0.9}])
    with pytest.raises(ValueError, match="Build AdamW with ema_decay"):
        averages(fusestep.AdamW(weights(SHAPES)), [])


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def trained_in_bf16(**options):
    model = network().bfloat16()
    params = [p for p in model.parameters() if p.requires_grad]
    optimizers = [fusestep.AdamW(params[:2], **options), fusestep.SGD(params[2:], **options)]
    for _ in range(3):
        model(torch.randn(4, 8).bfloat16()).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizers


@pytest.mark.parametrize("ema", [False, True])
def test_the_state_dict_has_masters_frozen_weights_buffers_and_ties(ema):
    model, optimizers = trained_in_bf16(ema_decay=0.5)
    state = fusestep.master_state_dict(model, *optimizers, ema=ema)
    wide = network()
    wide.load_state_dict(state)
    assert state["0.weight"] is state["3.weight"]
    assert {x.dtype for x in state.values()} == {torch.float32, torch.int64}
    expected = {key: x.float() for key, x in model.state_dict().items()}
    for key, p in model.named_parameters(remove_duplicate=False):
        for optimizer in (each for each in optimizers if p in each.state):
            expected[key] = optimizer.state[p]["weight_ema"] if ema else optimizer.master_weight(p)
    assert all(torch.equal(x.float(), expected[key]) for key, x in wide.state_dict().items())
    assert not torch.equal(state["0.weight"], model[0].weight.float())
    before = [snapshot(each) for each in optimizers], [raw(x) for x in model.state_dict().values()]
    for x in state.values():
        x.zero_()
    assert before == ([snapshot(each) for each in optimizers], [raw(x) for x in model.state_dict().values()])


def test_the_state_dict_looks_through_hosts_wrappers():
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model, optimizers = trained_in_bf16()
    expected = fusestep.master_state_dict(model, *optimizers)
    wrapped = Accelerator(cpu=True).prepare(optimizers[0]), LightningOptimizer(optimizers[1])
    model[2] = torch.compile(model[2])
    others = torch.optim.SGD([model[2].bias])
    state = fusestep.master_state_dict(torch.compile(nn.DataParallel(model)), *wrapped, others)
    assert list(state) == list(expected) and all(map(torch.equal, state.values(), expected.values()))


def test_the_state_dict_refuses_what_it_cannot_serve():
    model, optimizers = trained_in_bf16()
    with pytest.raises(ValueError, match="Build AdamW with ema_decay"):
        fusestep.master_state_dict(model, *optimizers, ema=True)
    with pytest.raises(ValueError, match="SGD keeps none"):
        fusestep.master_state_dict(model, torch.optim.SGD(model.parameters()), ema=True)
    with pytest.raises(ValueError, match="none of the model's weights"):
        fusestep.master_state_dict(copy.deepcopy(model), *optimizers)
    with pytest.raises(TypeError, match="cannot tell what a list keeps"):
        fusestep.master_state_dict(model, optimizers)
    with pytest.raises(TypeError, match="takes the model first"):
        fusestep.master_state_dict(optimizers[0], model)


@pytest.mark.parametrize("name", ["SGD", "SGDScheduleFree"])
def test_autocast_sees_weights_that_change_outside_a_step(name):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 8), torch.ones(1, 8)
    optimizer = build(name, model.parameters(), lr=1.0, ema_decay=0.9)
    for _ in range(3):
        optimizer.minimize(model(x).sum())

    def outputs(forward):
        student = forward()
        if name == "SGD":
            with optimizer.ema_weights():
                teacher = forward()
        else:
            optimizer.eval()
            teacher = forward()
            optimizer.train()
        return student, teacher, forward()

    expected = outputs(torch.autocast("cpu")(lambda: model(x).tolist()))
    with torch.autocast("cpu"):
        assert outputs(lambda: model(x).tolist()) == expected and expected[0] != expected[1]
