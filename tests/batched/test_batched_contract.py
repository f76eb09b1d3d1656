"""What `backends/job.py` asks of a launcher, where the torch backend has its own way to do it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import build, raw, set_gradients, snapshot, train, weights
from other_device import name_of
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep.backends.batched import workspace

SHAPES = [(70, 67), (37,), (43, 17), (40, 17)]


def trained(name, dtype=torch.float32, steps=1, **options):
    params = weights(SHAPES, dtype)
    optimizer = build(name, params, backend="torch", **options)
    train(optimizer, params, steps)
    return optimizer, params


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, torch.float32, {}) for name in fusestep.names()),
        ("AdamW", torch.bfloat16, dict(weight_format="master24", state_format="int4")),
        ("AdamW", torch.float16, dict(weight_format="nearest", state_format="int8")),
    ],
)
def test_a_step_that_the_device_skips_leaves_every_byte(name, dtype, options, unread_skip, tile):
    tile(2048)
    optimizer, params = trained(name, dtype, skip_nonfinite=True, **options)
    before = snapshot(optimizer)
    set_gradients(params, 9)
    params[2].grad[0, 0] = torch.nan
    optimizer.step()
    assert optimizer.step_skipped and snapshot(optimizer) == before
    train(optimizer, params, 1, first=1)
    assert snapshot(optimizer) == snapshot(trained(name, dtype, steps=2, **options)[0])


def test_it_keeps_no_tensor_of_the_users_and_its_memory_goes_with_the_optimizer(tile):
    tile(2048)
    gc.collect()
    others = set(workspace._in_use.values())

    def use():
        optimizer, params = trained("Lamb", steps=2)
        held = [p.grad for p in params] + [x for state in optimizer.state.values() for x in state.values()]
        storages = [weakref.ref(x.untyped_storage()) for x in held]
        assert all(each() is not None for each in storages)
        optimizer.zero_grad()
        optimizer.state.clear()
        del held
        assert all(each() is None for each in storages)
        assert set(workspace._in_use.values()) - others

    with ThreadPoolExecutor(1) as pool:  # a new thread has a workspace of its own
        pool.submit(use).result()
    gc.collect()
    assert set(workspace._in_use.values()) <= others


def test_only_what_is_written_gets_a_new_version(tile):
    tile(2048)
    optimizer, params = trained("Lamb")
    params[2].grad = None
    resting = [
        params[2],
        *optimizer.state[params[2]].values(),
        *(p.grad for p in params if p.grad is not None),
    ]
    versions = [x._version for x in resting]
    optimizer.step()
    assert [x._version for x in resting] == versions
    optimizer, params = trained("AdamW", torch.bfloat16)
    versions = [p._version for p in params]
    optimizer.master_weight(params[0])
    assert [p._version for p in params] == versions


MODES = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "grad": torch.enable_grad,
    "default device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("mode", MODES)
def test_torchs_modes_change_nothing(mode):
    options = dict(weight_format="stochastic", max_grad_norm=1.0)
    params = weights(SHAPES, torch.bfloat16)
    optimizer = build("CAME", params, backend="torch", **options)
    set_gradients(params, 0)
    with MODES[mode]():
        optimizer.step()
    train(optimizer, params, 1, first=1)
    assert snapshot(optimizer) == snapshot(trained("CAME", torch.bfloat16, 2, **options)[0])
    assert not any(x.requires_grad for state in optimizer.state.values() for x in state.values())


class BeforeEach(TorchDispatchMode):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.action(name_of(operation))
        return operation(*args, **(kwargs or {}))


def test_two_threads_in_step_with_each_other_share_no_memory():
    together = threading.Barrier(2)

    def run(scale, wait):
        optimizer, params = trained("AdamW")
        set_gradients(params, 1, scale)
        with BeforeEach(lambda name: name == "sqrt" and wait()):
            optimizer.step()
        return snapshot(optimizer)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, (1, 5), [lambda: together.wait(60)] * 2))
    assert results == [run(scale, lambda: None) for scale in (1, 5)]


def test_each_stream_and_each_captured_graph_has_its_own_workspace(monkeypatch):
    gpu, stream = torch.device("cuda", 0), torch.Stream(stream_id=1, device_index=0, device_type=1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: gpu)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(workspace, "capturing", lambda device: False)
    first = workspace.current_workspace(gpu)
    assert workspace.current_workspace(gpu) is first
    stream = torch.Stream(stream_id=2, device_index=0, device_type=1)
    second = workspace.current_workspace(gpu)
    monkeypatch.setattr(workspace, "capturing", lambda device: True)
    assert len({first, second, workspace.current_workspace(gpu), workspace.current_workspace(gpu)}) == 4


def test_after_a_failure_in_any_operation_the_error_says_what_has_moved(tile):
    tile(2048)

    def attempt(failing):
        """Two programs, and jobs that run in another order than the optimizer's."""
        params = weights([(3,), (50, 50), (5,), (4, 5), (2, 1100)])
        groups = [{"params": params[:3]}, {"params": params[3:], "momentum": 0}]
        optimizer = build("SGD", groups, backend="torch")
        train(optimizer, params, 1)
        before, countdown = list(zip(*snapshot(optimizer), strict=True)), iter(range(failing, -1, -1))

        def fail(name):
            if not next(countdown, True):
                raise MemoryError

        note = None
        try:
            with BeforeEach(fail):
                optimizer.step()
        except MemoryError as error:
            note = " ".join(getattr(error, "__notes__", []))
        labels = [label for _, _, label in fusestep.extend.labelled(optimizer.param_groups)]
        return note, labels, before, list(zip(*snapshot(optimizer), strict=True))

    after, sure = attempt(10**9)[3], set()
    for failing in range(1000):
        note, labels, before, found = attempt(failing)
        if note is None:
            break
        updated, _, unsure = note.partition("may have written")
        for label, now, old, new in zip(labels, found, before, after, strict=True):
            assert label in unsure or now == (new if label in updated else old), (failing, label)
        sure.add(sum(label in updated for label in labels))
    assert note is None and sure >= {0, 1, 3}


def test_stepping_in_backward_equals_the_ordinary_step():
    results = []
    for early in (True, False):
        params = weights(SHAPES, torch.bfloat16)
        optimizer = build("AdamW", params, backend="torch", weight_format="master24", state_format="int8")
        if early:
            optimizer.step_in_backward()
        for _ in range(2):
            sum(p.square().sum() for p in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([raw(p) for p in params])
    assert results[0] == results[1] != [raw(p) for p in weights(SHAPES, torch.bfloat16)]
