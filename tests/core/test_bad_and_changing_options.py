"""Values that cannot be meant, numbers that YAML has read as text, and options that change in mid-run."""

import copy
import inspect
import math

import pytest
import torch
from helpers import USUAL, build, movement_error, raw, set_gradients, snapshot, train, weights
from torch_ema import ExponentialMovingAverage

import fusestep

SHAPES = [(4, 5), (6,)]


def declared(name):
    parameters = inspect.signature(getattr(fusestep, name)).parameters
    return {key: x.default for key, x in parameters.items() if x.default is not x.empty} | USUAL[name]


@pytest.mark.parametrize("name", fusestep.names())
def test_an_infinite_option_is_refused_or_means_no_limit(name):
    refused = set()
    for key in ["lr_multiplier", *(key for key, x in declared(name).items() if type(x) in (int, float))]:
        params = weights(SHAPES)
        try:
            train(build(name, params, **{key: math.inf}), params, 2)
        except ValueError:
            refused.add(key)
        assert all(p.isfinite().all() for p in params), key
    assert refused >= {"lr", "lr_multiplier", "weight_decay"} & {"lr_multiplier", *declared(name)}


@pytest.mark.parametrize("value", [math.inf, torch.tensor(math.inf)], ids=repr)
@pytest.mark.parametrize("key", ["lr", "weight_decay", "lr_multiplier"])
def test_an_option_that_turns_infinite_is_named_before_any_write(key, value):
    params = weights(SHAPES)
    with pytest.raises(ValueError, match=f"Invalid {key}"):
        build("AdamW", params, **{key: value})
    optimizer = build("AdamW", params, apply_lr_multiplier=True)
    train(optimizer, params, 1)
    before, optimizer.param_groups[0][key] = snapshot(optimizer), value
    with pytest.raises(ValueError, match=f"Invalid {key}.*inf"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("text", ["False", "no"])
@pytest.mark.parametrize("name", fusestep.names())
def test_a_flag_spelt_as_text_is_refused(name, text):
    without_effect = ("triton", "no_deprecation_warning")
    flags = [key for key, x in declared(name).items() if isinstance(x, bool) and key not in without_effect]
    for key in [*flags, "skip_nonfinite", "caution"]:
        with pytest.raises(ValueError, match=key):
            build(name, weights(SHAPES), **{key: text})


def test_a_flag_that_turns_into_text_is_refused_before_any_write():
    params = weights(SHAPES)
    optimizer = build("AdamW", params)
    train(optimizer, params, 1)
    before, optimizer.param_groups[0]["maximize"] = snapshot(optimizer), "off"
    with pytest.raises(ValueError, match="maximize"):
        optimizer.step()
    assert snapshot(optimizer) == before


def as_text(value):
    if isinstance(value, tuple):
        return tuple(map(as_text, value))
    return repr(value) if type(value) in (int, float) and math.isfinite(value) else value


@pytest.mark.parametrize("name", fusestep.names())
def test_numbers_as_text_give_the_same_run(name):
    def run(change):
        params = weights([(4, 5)])
        options = declared(name) | dict(max_grad_norm=0.5, ema_decay=0.9, seed=3)
        groups = [{"params": params, "lr": change(2e-3), "name": "7"}]
        optimizer = build(name, groups, **{key: change(x) for key, x in options.items()})
        train(optimizer, params, 2)
        return snapshot(optimizer), optimizer.state_dict()["param_groups"]

    assert run(as_text) == run(lambda x: x)


def test_clipping_can_be_turned_on_changed_and_turned_off():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizer, peer = fusestep.SGD(ours, lr=0.1), torch.optim.SGD(theirs, lr=0.1)
    for step, limit in enumerate([None, 0.5, 2.0, None, "1e-1"]):
        optimizer.max_grad_norm = limit
        train(optimizer, ours, 1, step)
        set_gradients(theirs, step)
        if limit:
            torch.nn.utils.clip_grad_norm_(theirs, float(limit))
        peer.step()
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5
    assert optimizer.max_grad_norm == copy.deepcopy(optimizer).max_grad_norm == 0.1
    assert "max_grad_norm: 0.1\nskip_nonfinite: False\nema_decay: None\n" in repr(optimizer)
    assert type(optimizer)(theirs, **optimizer.defaults).max_grad_norm == 0.1


def test_skipping_can_be_turned_on():
    params = weights(SHAPES)
    optimizer = build("AdamW", params)
    train(optimizer, params, 1)
    before, optimizer.skip_nonfinite = snapshot(optimizer), True
    train(optimizer, params, 1, scale=math.nan)
    assert optimizer.step_skipped and snapshot(optimizer) == before


def test_an_average_can_start_late_change_its_decay_and_end():
    params = weights(SHAPES)
    optimizer = build("AdamW", params)
    train(optimizer, params, 2)
    peer = ExponentialMovingAverage(params, 0.5, use_num_updates=False)
    for step, decay in enumerate([0.5, 0.5, 0.9]):
        optimizer.ema_decay = peer.decay = decay
        train(optimizer, params, 1, step)
        peer.update()
    with optimizer.ema_weights():
        torch.testing.assert_close([p.detach() for p in params], peer.shadow_params)
        with pytest.raises(RuntimeError, match="inside ema_weights"):
            optimizer.ema_decay = None
    optimizer.ema_decay = None
    train(optimizer, params, 1)
    assert "weight_ema" not in optimizer.state[params[0]]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_grad_norm", -1, ValueError),
        ("ema_decay", 2, ValueError),
        ("skip_nonfinite", "yes", ValueError),
        ("backend", "torch", AttributeError),
    ],
)
def test_a_value_that_cannot_be_set_changes_nothing(name, value, error):
    optimizer = fusestep.SGD(weights(SHAPES))
    before = getattr(optimizer, name)
    with pytest.raises(error, match=name):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == before and name not in optimizer.defaults


def test_clipping_cannot_be_turned_on_in_backward():
    optimizer = fusestep.SGD(weights(SHAPES))
    optimizer.step_in_backward()
    with pytest.raises(ValueError, match="needs all gradients"):
        optimizer.max_grad_norm = 1.0
    assert optimizer.max_grad_norm is None


@pytest.mark.parametrize(
    ("name", "value"), [("max_grad_norm", 1.0), ("skip_nonfinite", True), ("ema_decay", 0.9)]
)
def test_an_option_of_the_whole_optimizer_that_turns_up_in_a_group_is_refused(name, value):
    params = weights(SHAPES)
    optimizer = fusestep.SGD(params)
    train(optimizer, params, 1)
    before, optimizer.param_groups[0][name] = list(map(raw, params)), value
    with pytest.raises(ValueError, match=f"set optimizer.{name}"):
        optimizer.step()
    assert list(map(raw, params)) == before


def test_a_subclass_and_an_unchanged_program_keep_their_own_attributes():
    class Mine(fusestep.SGD):
        def __init__(self, params):
            self.max_grad_norm = 1e-3
            super().__init__(params, lr=1.0)

    p = torch.nn.Parameter(torch.zeros(1))
    with fusestep.patch_torch():
        replaced = torch.optim.SGD([p], lr=1.0)
    for optimizer in (Mine([p]), replaced):
        optimizer.max_grad_norm = 1e-4
        optimizer.minimize(p.sum())
        assert optimizer.max_grad_norm == 1e-4
    assert p.item() == -2
