"""AdamW's `corrected_weight_decay`, which is timm's AdamC."""

import pytest
import torch
from helpers import movement_error, timm_optim, train, weights

import fusestep

SHAPES = [(37,), (13, 17)]
OPTIONS = dict(lr=1e-2, weight_decay=0.5, corrected_weight_decay=True)


def run(cls, params, saved=None, first=0, **options):
    optimizer = cls([{"params": params[:1], "lr": 3e-2}, {"params": params[1:]}], **options)
    if saved:
        optimizer.load_state_dict(saved)
    for step in range(first, first + 6):
        train(optimizer, params, 1, step)
        for group in optimizer.param_groups:
            group["lr"] *= 0.8
    return optimizer


def test_it_equals_timms_and_checkpoints_go_both_ways():
    ours, theirs, plain = (weights(SHAPES) for _ in range(3))
    timms = timm_optim("adamw").AdamWLegacy
    optimizer, other = run(fusestep.AdamW, ours, **OPTIONS), run(timms, theirs, **OPTIONS)
    run(fusestep.AdamW, plain, **OPTIONS | {"corrected_weight_decay": False})
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5
    assert movement_error(plain, theirs, weights(SHAPES)) > 1e-2
    run(fusestep.AdamW, ours, other.state_dict(), 6)
    run(timms, theirs, optimizer.torch_state_dict(), 6)
    unbroken = weights(SHAPES)
    run(timms, unbroken, run(timms, unbroken, **OPTIONS).state_dict(), 6)
    assert all(movement_error(each, unbroken, weights(SHAPES)) < 1e-5 for each in (ours, theirs))


def test_it_is_in_a_checkpoint_only_when_set_and_stays_on_over_one_without():
    plain, corrected = fusestep.AdamW(weights(SHAPES)), fusestep.AdamW(weights(SHAPES), **OPTIONS)
    assert not plain.state_dict()["param_groups"][0].keys() & {"corrected_weight_decay", "max_lr_snapshot"}
    corrected.load_state_dict(plain.state_dict())
    assert corrected.param_groups[0]["corrected_weight_decay"] is True


def test_it_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        fusestep.Adam(weights(SHAPES), **OPTIONS)
    with pytest.raises(ValueError, match="peak"):
        fusestep.AdamW([{"params": weights(SHAPES), "corrected_weight_decay": True}])
    with pytest.raises(ValueError, match="peak"):
        fusestep.AdamW(weights(SHAPES), torch.tensor(0.0), corrected_weight_decay=True)
