"""An exception at any line of a step: it has happened whole or not at all, or the error says what moved."""

import collections
import functools
import gc
import linecache
import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import build, raw, set_gradients, snapshot, train, weights

import fusestep
from fusestep.rule import NewtonSchulz

SOURCE = str(Path(fusestep.__file__).parent)


class Interrupt(BaseException):
    pass


def traced(action, stop_at=None):
    """Runs `action`, and raises before a line of ours runs for the nth time: `stop_at` is (line, n).

    Returns how often each line ran, and that exception.
    """
    counts = collections.Counter()

    def trace_call(frame, event, _):
        # Python drops an exception in `__del__`.
        if not frame.f_code.co_filename.startswith(SOURCE) or frame.f_code.co_name == "__del__":
            return None
        return functools.partial(trace_line, set())

    def trace_line(open_blocks, frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event != "line":
            return
        # Python comes back to a `with` line to leave the block, where it lets no real exception in.
        if linecache.getline(*place).lstrip().startswith("with "):
            open_blocks ^= {place}
            if place not in open_blocks:
                return
        counts[place] += 1
        if (place, counts[place]) == stop_at:
            raise Interrupt

    before, handler = sys.gettrace(), signal.getsignal(signal.SIGINT)
    gc.disable()  # or it would run other optimizers' clean-up
    sys.settrace(trace_call)
    try:
        action()
    except Interrupt as error:
        return counts, error
    finally:
        sys.settrace(before)
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    return counts, None


def interruptions(start):
    """For each line, a new run that was stopped there: at one of the times that it ran, chosen by a seed."""
    traced(start()[1])  # the first run compiles
    counts, _ = traced(start()[1])
    rng, stopped = random.Random(0), 0
    for place, count in counts.items():
        optimizer, action = start()
        _, error = traced(action, (place, rng.randint(1, count)))
        if error is not None:  # a few lines run more or less often with the order of the tensors in memory
            stopped += 1
            yield place, optimizer, action, "".join(getattr(error, "__notes__", ()))
    assert stopped > max(150, 0.97 * len(counts))


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def everything(optimizer):
    modes = [(group.get("train_mode"), group.get("d"), group.get("k")) for group in optimizer.param_groups]
    return snapshot(optimizer), len(optimizer.state), modes


def first_step():
    params = weights([(64, 64), (5,)], torch.bfloat16)
    optimizer = build("AdamW", params, state_format="int8", max_grad_norm=1.0)
    set_gradients(params, 0)
    return optimizer, optimizer.step


def moved_tensors():
    params = weights([(3, 5), (5,)])
    optimizer = build("CAME", params)
    train(optimizer, params, 1)
    optimizer.abandoned = [p.data for p in params]  # a stale address would write here
    for p in params:
        p.data = p.data.clone()
    set_gradients(params, 1)
    return optimizer, optimizer.step


def new_weight_and_flag():
    params = weights([(3,), (4,), (5,), (6,)])
    optimizer = build("Adam", [{"params": params[:3]}, {"params": params[3:]}], skip_nonfinite=True)
    train(optimizer, params[1:], 1)
    optimizer.param_groups[1]["amsgrad"] = True
    set_gradients(params, 1)
    params[1].grad = None
    return optimizer, optimizer.step


def second_rule():
    params = weights([(3,), (4,)])
    optimizer = build("ScheduleFreeAdamW", params)
    train(optimizer, params, 2)
    return optimizer, optimizer.eval


def sums_and_a_resting_average():
    params = weights([(3,), (4,)])
    optimizer = build("Prodigy", params, ema_decay=0.5, d_coef=50.0)
    train(optimizer, params, 1)
    params[1].grad = None
    return optimizer, optimizer.step


def go_on(optimizer):
    getattr(optimizer, "train", lambda: None)()
    train(optimizer, params_of(optimizer), 1, first=7)
    return everything(optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [first_step, moved_tensors, new_weight_and_flag, second_rule, sums_and_a_resting_average]
)
@pytest.mark.halved
def test_an_update_happens_whole_or_not_at_all(start):
    optimizer, action = start()
    before, abandoned = everything(optimizer), list(map(raw, getattr(optimizer, "abandoned", ())))
    old_weights, versions = before[0][0], [p._version for p in params_of(optimizer)]
    action()
    after, later = everything(optimizer), go_on(optimizer)
    outcomes = collections.Counter()
    for place, optimizer, action, note in interruptions(start):
        found = everything(optimizer)
        assert found in (before, after), place
        outcomes[found == after] += 1
        if found == before:
            assert not note, place
            action()
            assert everything(optimizer) == after, place
        for p, old, version in zip(params_of(optimizer), old_weights, versions, strict=True):
            assert raw(p) == old or p._version > version, place
        assert go_on(optimizer) == later, place
        assert list(map(raw, getattr(optimizer, "abandoned", ()))) == abandoned, place
    assert outcomes[False] > 100 and outcomes[True] > 5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("Muon", "llvm"), ("SGD", "reference")])
def test_where_that_is_impossible_the_error_says_what_has_moved(name, backend):
    def start():
        params = weights([(4, 5), (3, 5), (5,)])
        optimizer = build(name, params, backend=backend)
        set_gradients(params, 0)
        return optimizer, optimizer.step

    def each_weight(optimizer):
        return list(zip(*snapshot(optimizer), strict=True))

    optimizer, action = start()
    before = each_weight(optimizer)
    action()
    after, halves = each_weight(optimizer), 0
    labels = [label for _, _, label in fusestep.extend.labelled(optimizer.param_groups)]
    for place, optimizer, _, note in interruptions(start):
        found = each_weight(optimizer)
        if "has updated" not in note:
            assert found in (before, after), place
            continue
        halves += 1
        updated, _, unsure = note.partition("may have written")
        for label, now, old, new in zip(labels, found, before, after, strict=True):
            assert label in unsure or now == (new if label in updated else old), (place, label)
    assert halves > 10


@pytest.mark.slow
def test_a_step_in_backward_moves_each_weight_once_whatever_stops_it():
    def start():
        params = weights([(4,), (5,), (6,)])
        optimizer = build("AdamW", params)
        optimizer.handle = optimizer.step_in_backward()
        set_gradients(params[2:], 0)  # backward does not reach this one
        return optimizer, lambda: (torch.cat(params[:2]).sum().backward(), optimizer.step())

    optimizer, action = start()
    action()
    expected = snapshot(optimizer)
    for place, optimizer, _, _ in interruptions(start):
        moved = [p for p in params_of(optimizer) if p in optimizer.state]
        for p in params_of(optimizer)[:2]:
            if p not in optimizer.state and p.grad is None:  # backward did not get that far
                p.grad = torch.ones_like(p)
        assert len(moved) == 3 or set(map(id, moved)) == set(map(id, optimizer.handle.updated)), place
        optimizer.step()
        assert snapshot(optimizer) == expected, place
        assert all(type(p) is torch.nn.Parameter for p in params_of(optimizer)), place


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_end_of_the_step_unless_it_is_pressed_again(presses, monkeypatch, request):
    ours, theirs = weights([(4, 5), (3, 5)]), weights([(4, 5), (3, 5)])
    train(build("Muon", theirs), theirs, 1)
    orthogonalize, handler = NewtonSchulz.__call__, signal.default_int_handler
    # A shell has its background jobs ignore the signal.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
    )

    def interrupted(iteration, matrices):
        for _ in range(presses if matrices.shape[1] == 3 else 0):
            os.kill(os.getpid(), signal.SIGINT)
        return orthogonalize(iteration, matrices)

    monkeypatch.setattr(NewtonSchulz, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(build("Muon", ours), ours, 1)
    assert [raw(p) == raw(q) for p, q in zip(ours, theirs, strict=True)] == [True, presses == 1]
    assert presses == 1 or "updated 1 of 2 weights: parameter 0 of group 0" in caught.value.__notes__[0]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("fault", [{"ns_steps": 5.0}, {"ns_coefficients": (1, 2)}, {"eps": None}, "memory"])
def test_a_bad_option_or_a_lack_of_memory_in_muons_iteration_moves_nothing(fault, monkeypatch):
    params = weights([(5,), (3, 5), (30, 50)])
    optimizer, orthogonalize = build("Muon", params), NewtonSchulz.__call__
    train(optimizer, params, 1)
    before = snapshot(optimizer)

    def frugal(iteration, matrices):
        if matrices.numel() > 100:
            raise MemoryError
        return orthogonalize(iteration, matrices)

    if fault == "memory":
        monkeypatch.setattr(NewtonSchulz, "__call__", frugal)
    else:
        optimizer.param_groups[0].update(fault)
    with (
        pytest.raises(MemoryError)
        if fault == "memory"
        else pytest.raises(ValueError, match=next(iter(fault)))
    ):
        optimizer.step()
    assert snapshot(optimizer) == before
