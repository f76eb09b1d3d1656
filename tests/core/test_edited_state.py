"""`optimizer.state[p]` is torch's dictionary to whoever reads or edits it, in every format."""

import copy
import io
import pickle

import pytest
import torch
from helpers import build, movement_error, raw, set_gradients, snapshot, train, weights

import fusestep

SHAPE = (64, 70)
# How far a few steps may end from torch's, as a share of their movement.
ERRORS = {"fp32": 1e-5, "bf16": 0.01, "scaled_fp16": 0.01, "int8": 0.05, "int4": 0.5}


@pytest.fixture(params=ERRORS)
def state_format(request):
    return request.param


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return optimizer


THEN = {
    "step": lambda optimizer: optimizer,
    "save": through_a_file,
    "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer)),
}


@pytest.mark.parametrize("then", THEN)
def test_reading_changes_no_bit(state_format, then):
    runs = []
    for reads in (False, True):
        optimizer = fusestep.AdamW(weights([SHAPE], torch.bfloat16), state_format=state_format)
        for step in range(3):
            (p,) = optimizer.param_groups[0]["params"]
            train(optimizer, [p], 1, step)
            if reads:
                state, decoded = optimizer.state[p], optimizer.torch_state_dict()["state"][0]
                assert "exp_avg" in state and "no_such" not in state and state.get("no_such") is None
                assert state["exp_avg"] is state.get("exp_avg") is state.setdefault("exp_avg", None)
                assert all(torch.equal(state[key].float(), decoded[key]) for key in ("exp_avg", "exp_avg_sq"))
                optimizer = THEN[then](optimizer)
        train(optimizer, optimizer.param_groups[0]["params"], 1, 3)
        runs.append(snapshot(optimizer))
    assert runs[0] == runs[1]


def replace_dictionary(states, p):
    states[p] = {**states[p], "exp_avg": torch.ones(SHAPE)}


EDITS = {
    "zero_": lambda states, p: states[p]["exp_avg"].zero_(),
    "through .data": lambda states, p: states[p]["exp_avg"].data.neg_(),
    "some rows": lambda states, p: states[p]["exp_avg_sq"][:40].mul_(100),
    "*=": lambda states, p: states[p].__setitem__("exp_avg", states[p]["exp_avg"].mul_(5)),
    "assigned": lambda states, p: states[p].update(
        exp_avg=torch.ones(SHAPE), exp_avg_sq=torch.full(SHAPE, 9.0)
    ),
    "popped and put back": lambda states, p: states[p].update(exp_avg=-3 * states[p].pop("exp_avg")),
    "a new dictionary": replace_dictionary,
    "every tensor zeroed": lambda states, p: [x.zero_() for x in states[p].values()],
    "cleared": lambda states, p: states[p].clear(),
}


@pytest.mark.slow
@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts_as_in_torch(edit, state_format, then):
    ours, theirs = weights([SHAPE]), weights([SHAPE])
    optimizer, peer = fusestep.Adam(ours, state_format=state_format), torch.optim.Adam(theirs)
    train(optimizer, ours, 3)
    peer.load_state_dict(optimizer.torch_state_dict())
    theirs[0].data.copy_(ours[0])
    start = copy.deepcopy(theirs)
    for each, (p,) in ((optimizer, ours), (peer, theirs)):
        EDITS[edit](each.state, p)
    optimizer = THEN[then](optimizer)
    ours = optimizer.param_groups[0]["params"]
    train(optimizer, ours, 1, 3)
    train(peer, theirs, 1, 3)
    assert movement_error(ours, theirs, start) < min(0.25, ERRORS[state_format])
    assert ("exp_avg" in dict(optimizer.state[ours[0]])) == (state_format in ("fp32", "bf16"))


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("how", ["None", "del", "pop"])
def test_an_emptied_momentum_starts_anew_as_in_torch(how, state_format, then):
    runs = []
    for cls, own in ((fusestep.SGD, {"state_format": state_format}), (torch.optim.SGD, {})):
        (p,) = weights([SHAPE])
        optimizer = cls([p], lr=0.1, momentum=0.9, dampening=0.5, **own)
        train(optimizer, [p], 2)
        state = optimizer.state[p]
        {"None": lambda s, k: s.update({k: None}), "del": type(state).__delitem__, "pop": type(state).pop}[
            how
        ](state, "momentum_buffer")
        p.data.zero_()
        optimizer = THEN[then](optimizer)
        runs.append(optimizer.param_groups[0]["params"])
        train(optimizer, runs[-1], 1, 2)
    assert movement_error(*runs, [torch.zeros(SHAPE)]) < 1e-5


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_weight_is_resized_with_its_named_slots(in_place, rows, state_format, then):
    (p,) = weights([SHAPE], torch.bfloat16)
    optimizer, chosen = fusestep.Adam([p], state_format=state_format), torch.arange(rows) % SHAPE[0]
    train(optimizer, [p], 3)
    saved, state = optimizer.torch_state_dict(), optimizer.state.pop(p)
    if in_place:
        p.data, p.grad = p.data[chosen], None
    else:
        p = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(p.data[chosen])
    for each in (state, saved["state"][0]):
        each.update({key: each[key][chosen] for key in ("exp_avg", "exp_avg_sq")})
    optimizer.state[p] = state
    start, q = p.detach().float(), torch.nn.Parameter(p.detach().float())
    peer = torch.optim.Adam([q])
    peer.load_state_dict(saved)
    optimizer = THEN[then](optimizer)
    (p,) = optimizer.param_groups[0]["params"]
    train(optimizer, [p], 1, 3)
    q.grad = p.grad.float()
    peer.step()
    assert movement_error([optimizer.master_weight(p)], [q], [start]) < min(0.25, ERRORS[state_format])


@pytest.mark.parametrize("name", fusestep.names())
def test_every_slot_can_be_read_and_scaled_under_its_name(name):
    runs = []
    for state_format in ("int8", "fp32"):
        (p,) = weights([SHAPE])
        optimizer = build(name, [p], state_format=state_format)
        train(optimizer, [p], 2)
        for key in [key for key in optimizer.slots if key in optimizer.state[p]]:
            optimizer.state[p][key].mul_(0.5)
        start = copy.deepcopy([p])
        train(optimizer, [p], 1, 2)
        runs.append([p - start[0]])
    assert movement_error(*runs, [torch.zeros(SHAPE)]) < 0.05


def test_the_dictionary_from_before_the_first_step_stays_the_state(state_format):
    (p,) = weights([SHAPE])
    optimizer = fusestep.Adam([p], state_format=state_format)
    held = optimizer.state[p]
    train(optimizer, [p], 2)
    assert held is optimizer.state[p] and held["exp_avg"].shape == SHAPE


@pytest.mark.parametrize(
    "step", [torch.zeros(1), torch.zeros(()), torch.zeros(1, dtype=torch.int64)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_in_shared_memory_is_updated_in_place(dtype, step, state_format):
    (p,), (q,) = weights([SHAPE], dtype), weights([SHAPE])
    optimizer, peer = fusestep.Adam([p], state_format=state_format), torch.optim.Adam([q])
    shared = dict(step=step.clone(), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    optimizer.state[p].update({key: x.share_memory_() for key, x in shared.items()})
    for number in range(3):
        set_gradients([p], number)
        q.grad = p.grad.float()
        optimizer.step()
        peer.step()
    for key, x in shared.items():
        assert optimizer.state[p][key] is x
        expected = peer.state[q][key]
        assert (x - expected).abs().sum() <= (1e-6 if dtype == torch.float32 else 0.01) * expected.abs().sum()
    assert raw(through_a_file(optimizer).state[p]["step"]) == raw(torch.tensor(3.0, dtype=torch.float64))
