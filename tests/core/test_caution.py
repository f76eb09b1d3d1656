"""`caution` and `cautious_weight_decay`, which every class has from the shared maths."""

import copy
import pickle

import pytest
import torch
from adv_optm import AdamW_adv
from helpers import USUAL, build, movement_error, set_gradients, snapshot, timm_optim, train, weights

import fusestep
from fusestep.rule import Slot, descend

SHAPES = [(37,), (43, 17)]
BACKENDS = ["llvm", "torch", "reference"]
WITHOUT_UPDATE = {name for name in fusestep.names() if "ScheduleFree" in name}
# Their peers have a caution of their own, which test_peers.py holds them to.
WITH_OWN = {"Lion", "Lamb", "RMSpropTF", "AdamP", "SGDP", "Adopt", "Adan", "LaProp"}
WITHOUT_DECOUPLED = {"SGD", "Lars", "ASGD", "Rprop", "SparseAdam", "SGDScheduleFree", "MuSGD"}
DECOUPLING = ("decoupled_weight_decay", "decoupled_decay", "decoupled", "decouple", "weight_decouple")


def decoupling(name):
    defaults = build(name, weights(SHAPES)).defaults
    return {key: True for key in DECOUPLING if defaults.get(key) is False}


def next_move(optimizer, params, step, **options):
    """What the next step would subtract from the weights with these options, in a copy."""
    twin, copies = copy.deepcopy((optimizer, params))
    for group in twin.param_groups:
        group.update(options)
    train(twin, copies, 1, step)
    return [(p - q).detach() for p, q in zip(params, copies, strict=True)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_caution_equals_timms(backend):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    options = dict(lr=1e-2, weight_decay=0.1, caution=True)
    train(fusestep.AdamW(ours, **options, backend=backend), ours, 20)
    train(timm_optim("adamw").AdamWLegacy(theirs, **options), theirs, 20)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_cautious_decay_equals_adv_optms(backend):
    ours, theirs, plain = weights(SHAPES), weights(SHAPES), weights(SHAPES)
    options = dict(lr=1e-2, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.5)
    train(fusestep.AdamW(ours, **options, cautious_weight_decay=True, backend=backend), ours, 20)
    train(AdamW_adv(theirs, **options, cautious_wd=True), theirs, 20)
    train(fusestep.AdamW(plain, **options), plain, 20)
    assert (
        movement_error(ours, theirs, weights(SHAPES))
        < 1e-5
        < 1e-2
        < movement_error(plain, theirs, weights(SHAPES))
    )


@pytest.mark.parametrize("name", sorted(set(fusestep.names()) - WITHOUT_UPDATE - WITH_OWN))
def test_caution_masks_each_classes_own_update_and_not_its_state(name):
    params = weights(SHAPES, torch.float64)
    optimizer = build(name, params, max_grad_norm=None, **{"lambd": 0.0} if name == "ASGD" else {})
    for group in optimizer.param_groups:
        group.update({"weight_decay": 0.0} if "weight_decay" in group else {})
    train(optimizer, params, 7)
    moves = next_move(optimizer, params, 7), next_move(optimizer, params, 7, caution=True)
    set_gradients(params, 7)
    for p, plain, careful in zip(params, *moves, strict=True):
        agrees = (plain * p.grad > 0).double()
        assert plain.any()
        torch.testing.assert_close(careful, plain * agrees / agrees.mean(), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("name", sorted(set(fusestep.names()) - WITHOUT_DECOUPLED))
def test_cautious_decay_applies_where_the_update_shrinks_the_weight(name):
    params = weights(SHAPES, torch.float64)
    optimizer = build(name, params, weight_decay=0.3, **decoupling(name))
    for group in optimizer.param_groups:
        group.update({"adam": True} if name == "Lamb" else {})  # its trust ratio would join all entries
    train(optimizer, params, 7)
    bare = next_move(optimizer, params, 7, weight_decay=0.0)
    updates = bare
    if name in WITHOUT_UPDATE:  # their decay is part of a step of z, which follows the gradient
        set_gradients(params, 7)
        updates = [p.grad for p in params]
    moves = next_move(optimizer, params, 7), next_move(optimizer, params, 7, cautious_weight_decay=True)
    for p, update, without, full, careful in zip(params, updates, bare, *moves, strict=True):
        assert not torch.equal(without, full)
        torch.testing.assert_close(
            careful, torch.where(update * p >= 0, full, without), rtol=1e-9, atol=1e-15
        )


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "caution") for name in sorted(WITHOUT_UPDATE)]
    + [(name, "cautious_weight_decay") for name in sorted({*WITHOUT_DECOUPLED, "Adam"} & USUAL.keys())],
)
def test_a_class_with_nothing_to_mask_refuses_by_name(name, option):
    params = weights(SHAPES)
    for make in (
        lambda: build(name, params, **{option: True}),
        lambda: build(name, [{"params": params, option: True}]),
    ):
        with pytest.raises(ValueError, match=f"{name} does not take {option}=True"):
            make()
    optimizer = build(name, params, **{option: False})
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    optimizer.param_groups[0][option] = True
    with pytest.raises(ValueError, match=option):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_they_are_in_a_checkpoint_only_when_set():
    params = weights(SHAPES)
    assert "caution" not in fusestep.AdamW(params, caution=False).state_dict()["param_groups"][0]
    plain, careful = fusestep.AdamW(params), fusestep.AdamW(params, caution=True)
    careful.load_state_dict(plain.state_dict())
    plain.load_state_dict(careful.state_dict())
    assert plain.param_groups[0]["caution"] is careful.param_groups[0]["caution"] is True
    with pytest.raises(ValueError, match="Invalid caution: 'yes'"):
        fusestep.AdamW(params, caution="yes")


class Bare(fusestep.Optimizer):
    def __init__(self, params, own=(), **options):
        super().__init__(params, {"lr": 0.1, **dict(own)}, **options)

    @staticmethod
    def rule(w, g, state, h):
        return w - h.lr * g


class Descending(Bare):
    slots = {"velocity": Slot()}

    @staticmethod
    def rule(w, g, state, h):
        state.velocity = 0.9 * state.velocity + g
        return descend(w, g, h, h.lr * state.velocity)


def test_a_users_rule_gets_caution_from_descend():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    train(Descending(ours, caution=True), ours, 5)
    train(fusestep.SGD(theirs, lr=0.1, momentum=0.9, caution=True), theirs, 5)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-6
    with pytest.raises(ValueError, match=r"Bare does not take caution.*descend"):
        Bare(ours, caution=True)


@pytest.mark.parametrize("cls", [Bare, Descending])
def test_a_users_own_options_of_the_common_names_stay_theirs(cls):
    own = dict(caution=0.5, cautious_weight_decay="often", ema_decay=7.0, ema_warmup=100)
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizer, ours = pickle.loads(pickle.dumps((cls([{"params": ours, "ema_decay": 3.0}], own), ours)))
    other = cls(theirs)
    train(optimizer, ours, 3)
    train(other, theirs, 3)
    assert snapshot(optimizer) == snapshot(other)
    fresh = cls(ours, own)
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.param_groups[0].items() >= (own | {"ema_decay": 3.0}).items()
    with pytest.raises(TypeError, match="option of its own named 'ema_decay'"):
        cls(ours, own, ema_decay=0.9)


def test_sgd_with_caution_accumulates_in_backward_as_in_the_ordinary_step():
    results = []
    for in_backward in (False, True):
        params = weights(SHAPES)
        optimizer = build("SGD", params, caution=True)
        if in_backward:
            optimizer.step_in_backward()
        for step in range(4):
            for batch in range(2):
                with optimizer.accumulate(batch == 0):
                    data = weights(SHAPES, seed=2 * step + batch + 1)
                    sum((p * x.detach()).sum() for p, x in zip(params, data, strict=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
