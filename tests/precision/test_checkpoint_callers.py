"""torch's `get_state_dict` and `set_state_dict` are recognised, whoever calls them and from wherever."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint.state_dict as torchs
from helpers import snapshot, timm_optim, train, weights
from torch import nn

import fusestep
from fusestep import _torch

WHOLE = torchs.StateDictOptions(full_state_dict=True)


def run(steps, **options):
    model = nn.ParameterList(weights([(70, 67), (5,)], torch.bfloat16))
    optimizer = fusestep.AdamW(model.parameters(), **options)
    train(optimizer, list(model), steps)
    optimizer.zero_grad()
    return model, optimizer


def in_a_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def through_a_decorator(function, *args, **kwargs):
    return torch.no_grad()(functools.partial(function, *args))(**kwargs)


def through_a_wrapper(function, model, optimizer, *args, **kwargs):
    return function(model, timm_optim("lookahead").Lookahead(optimizer), *args, **kwargs)


@pytest.mark.parametrize("call", [in_a_thread, through_a_decorator, through_a_wrapper])
def test_whole_tensors_are_saved_and_loaded(call):
    (model, source), (other, target) = run(2, amsgrad=True), run(0, ema_decay=0.5)
    saved = call(torchs.get_optimizer_state_dict, model, source, options=WHOLE)
    assert saved["state"]["0"]["weight_master32"].dtype == torch.int32  # which collectives carry
    expected = run(0, ema_decay=0.5)[1]
    expected.load_state_dict(source.state_dict())
    call(torchs.set_optimizer_state_dict, other, target, copy.deepcopy(saved), options=WHOLE)
    assert snapshot(target) == snapshot(expected)


def test_another_threads_call_is_not_taken_for_ones_own():
    (model, busy), (_, optimizer) = run(1), run(1)
    inside, done = threading.Event(), threading.Event()
    busy.register_state_dict_pre_hook(lambda _: (inside.set(), done.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(torchs.get_optimizer_state_dict, model, busy, options=WHOLE)
        assert inside.wait(60)
        ours = optimizer.state_dict()
        done.set()
    assert ours["state"][0]["weight_master32"].dtype == torch.int16
    assert theirs.result()["state"]["0"]["weight_master32"].dtype == torch.int32


def test_a_torch_whose_options_cannot_be_found_is_an_error(monkeypatch):
    model, optimizer = run(1)
    monkeypatch.setattr(torchs, "_get_optim_state_dict", lambda model, optimizers, _: optimizer.state_dict())
    monkeypatch.setattr(_torch, "_imported", _torch._imported.__wrapped__)
    with pytest.raises(RuntimeError, match="needs the variable info"):
        torchs.get_optimizer_state_dict(model, optimizer)
