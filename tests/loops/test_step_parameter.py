"""Trainers that hook backward themselves, and step one weight at a time."""

import pytest
import torch
from helpers import build, set_gradients, snapshot, weights
from loop_models import Branching, batch

import fusestep


def run(name, hook, dtype=torch.float32, calls_step=False, **options):
    model = Branching().to(dtype)
    optimizer = build(name, model.parameters(), max_grad_norm=None, **options)
    for group in optimizer.param_groups if hook else ():
        for i, p in enumerate(group["params"]):
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(lambda p, g=group, i=i: hook(optimizer, p, g, i))
    for step in range(3):
        model(batch(step, dtype)).backward()
        if calls_step or not hook:
            optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def with_group(optimizer, p, group, _):
    optimizer.step_param(p, group)
    p.grad = None


def with_index(optimizer, p, group, index):
    optimizer.step_parameter(p, group, index)
    p.grad = None


@pytest.mark.parametrize("name", sorted(set(fusestep.names()) - {"Prodigy"}))  # it refuses
def test_every_optimizer_gives_the_bits_of_the_ordinary_step(name):
    assert run(name, with_index) == run(name, None)


@pytest.mark.parametrize("formats", [("stochastic", "int8"), ("master24", "int4"), ("master32", "bf16")])
def test_narrow_formats_and_the_average_do_too(formats):
    options = dict(dtype=torch.bfloat16, weight_format=formats[0], state_format=formats[1], ema_decay=0.5)
    assert run("AdamW", with_group, calls_step=True, **options) == run("AdamW", None, **options)


@pytest.mark.parametrize(
    ("name", "options", "call", "message"),
    [
        ("Lamb", {}, lambda p: (p,), "max_grad_norm needs all gradients"),
        ("AdamW", dict(skip_nonfinite=True), lambda p: (p,), "skip_nonfinite"),
        ("Prodigy", {}, lambda p: (p,), "sums over all weights"),
        ("AdamW", {}, lambda p: (p.clone(),), "one of this optimizer's parameters"),
        ("AdamW", {}, lambda p: (p, {"lr": 1.0}), "a group that is not"),
    ],
)
def test_what_it_cannot_serve_raises_before_any_write(name, options, call, message):
    params = weights([(3, 4)])
    optimizer = build(name, params, **options)
    set_gradients(params, 0)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step_parameter(*call(params[0]))
    assert snapshot(optimizer) == before


def test_a_weight_without_a_gradient_stays():
    params = weights([(3,)])
    optimizer = build("AdamW", params)
    before = snapshot(optimizer)
    optimizer.step_parameter(params[0])
    assert snapshot(optimizer) == before
