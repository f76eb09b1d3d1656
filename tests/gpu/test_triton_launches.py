"""Layouts, addresses, skipping and phases: how kernels are launched, whatever the rule."""

import contextlib
import dataclasses
import math
import types
from unittest import mock

import pytest
import torch
from helpers import WITH_CALLS, build, movement_error, raw, set_gradients, snapshot, train, weights
from triton_runs import BF16, FP16, assert_agrees, params_of, schedules, trained

import fusestep
from fusestep import backends
from fusestep.backends import transfer
from fusestep.backends.job import ABSENT, LAST_PHASE
from fusestep.backends.triton import Launcher, launch
from fusestep.backends.triton.schedule import Schedule


def shifted(x, elements=1):
    """A copy that starts off a 16-byte boundary."""
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


def with_gaps(x):
    return x.new_empty(*x.shape[:-1], 2 * x.shape[-1] + 1)[..., 1::2].copy_(x)


def intercept(monkeypatch, run):
    """Launches go through `run(launcher, jobs, memory)`."""

    def prepare(backend, jobs, device):
        launcher = Launcher(jobs, device)
        return types.SimpleNamespace(atomic=False, run=lambda memory, phase: run(launcher, jobs, memory))

    monkeypatch.setattr(backends, "prepare", prepare)


@pytest.mark.parametrize(
    ("name", "shape", "place", "options"),
    [
        ("Adafactor", (4, 272), shifted, {}),
        ("Adafactor", (5, 130), lambda x: x.T.contiguous().T, {}),
        ("Lamb", (3, 5, 7), with_gaps, {}),
        (
            "AdamW",
            (16, 30, 3, 3),
            lambda x: x.to(memory_format=torch.channels_last),
            {"state_format": "int4"},
        ),
    ],
)
@pytest.mark.slow
def test_layouts(name, shape, place, options, device):
    assert_agrees(name, [shape], device, steps=1, place=place, **options)


def test_gradients_may_move_and_change_alignment_between_steps(device):
    params, kept = weights([(1024,), (1030,)], BF16, device=device), []
    optimizer = build("AdamW", params, backend="triton")
    for step, shift in enumerate((0, 1, 8)):
        set_gradients(params, step)
        params[0].grad = shifted(params[0].grad, shift)
        optimizer.step()
        kept += [p.grad.fill_(math.nan) for p in params]  # so that a stale address shows
    assert snapshot(optimizer) == snapshot(trained("AdamW", [(1024,), (1030,)], device, dtype=BF16, steps=3))


def test_offsets_beyond_32_bits(device, monkeypatch):
    """Only the last tile runs, so the interpreter never touches the rest of the memory."""

    def last_tile(jobs):
        schedule = Schedule(jobs)
        last = schedule.grids.pop()
        schedule.grids.append(dataclasses.replace(last, start=last.start + 2 * (last.count - 1), count=1))
        return schedule

    size, options = 2**31 + 1030, dict(lr=0.5, momentum=0, weight_format="nearest")
    w = torch.empty(size, dtype=BF16, device=device)
    w.grad = torch.empty_like(w)
    w[-2000:], w.grad[-2000:] = 3, 2
    monkeypatch.setattr(launch, "Schedule", last_tile)
    build("SGD", [w], backend="triton", **options).step()
    assert w[-2000:].tolist() == [3] * 970 + [2] * 1030


def test_clipping_and_unscaling(device):
    results = []
    for where, backend in ((device, "triton"), ("cpu", "reference")):
        params = weights([(37,), (2100,)], FP16, device=where)
        optimizer = build("SGD", params, lr=1.0, max_grad_norm=0.5, backend=backend)
        scaler = fusestep.amp.GradScaler(where, init_scale=256)
        scaler.scale(torch.ones((), device=where))
        set_gradients(params, 0, scale=256)
        scaler.step(optimizer)
        norm = torch.cat([p.grad.double() for p in params]).norm().item() / 256
        assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-12)
        results.append([optimizer.master_weight(p) for p in params])
    assert movement_error(*results, weights([(37,), (2100,)], FP16)) < 1e-5


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_clip_grad_norm_is_torchs(order, device):
    shapes = [(0,), (37,), (2100,)]
    ours, theirs = weights(shapes, device=device), weights(shapes, torch.float64, device=device)
    set_gradients(ours, 0), set_gradients(theirs, 0)
    norm = build("SGD", ours, backend="triton").clip_grad_norm_(0.5, order)
    assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs[1:], 0.5, order).item())
    torch.testing.assert_close([p.grad for p in ours], [p.grad.float() for p in theirs], rtol=1e-5, atol=0)


def test_a_gradient_that_is_not_finite_skips_the_step(device):
    optimizer = trained("AdamW", [(37,)], device, steps=1, skip_nonfinite=True)
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad[36] = math.inf
    optimizer.step()
    assert optimizer.step_skipped and snapshot(optimizer) == before


@pytest.mark.parametrize("reason", ["skip", "gate"])
def test_kernels_test_the_skip_flag_and_the_gate_themselves(reason, device, monkeypatch):
    stopped = False

    def run(launcher, jobs, memory):
        before = [raw(x) for x in memory.tensors]
        if stopped:  # any combination that ran would put other results here
            launcher._scratch.fill_(1)
        addresses = memory.addresses[:]
        if stopped and reason == "gate":
            addresses[jobs[0].first] = ABSENT
        skip = torch.tensor(stopped and reason == "skip", device=device)
        launcher.run(memory._replace(addresses=addresses, skip=skip), None)
        unchanged.append(before == [raw(x) for x in memory.tensors])

    unchanged, params = [], weights([(3, 5)], device=device)
    intercept(monkeypatch, run)
    optimizer = build("Adafactor", params, backend="triton")
    for step, stopped in enumerate((False, True, False)):  # noqa: B007
        train(optimizer, params, 1, first=step)
    assert unchanged == [False, True, False]


def test_weights_with_no_gradient_are_skipped(device):
    shapes, results = [(5, 9), (7, 9), (37,)], []
    for where, backend in ((device, "triton"), ("cpu", "reference")):
        params = weights(shapes, device=where)
        optimizer = build("Lamb", params, backend=backend)
        for step, idle in enumerate((None, 0, 2)):
            set_gradients(params, step)
            if idle is not None:
                params[idle].grad = None
            optimizer.step()
        assert [optimizer.state[p]["step"].item() for p in params] == [2, 3, 2]
        results.append(params)
    assert movement_error(*results, weights(shapes)) < 1e-5


@pytest.mark.slow
def test_phases_add_up_to_the_whole_step_bit_for_bit(device, monkeypatch):
    def in_phases(launcher, jobs, memory):
        own = memory.tensors[: jobs[0].numbers[0]]
        for phase in [*range(max(len(job.program.phases) for job in jobs) - 1), LAST_PHASE]:
            before = list(map(raw, own))
            launcher.run(memory, phase)
            moved.append(list(map(raw, own)) != before)

    moved, whole = [], trained("CAME", [(37,), (5, 9)], device, steps=1)
    intercept(monkeypatch, in_phases)
    assert snapshot(trained("CAME", [(37,), (5, 9)], device, steps=1)) == snapshot(whole)
    assert len(moved) > 2 and moved == [False] * (len(moved) - 1) + [True]


def test_a_tensor_lr_is_read_at_every_step(device):
    w, lr = torch.zeros(5, device=device), torch.tensor(0.5, device=device)
    w.grad = torch.ones_like(w)
    optimizer = fusestep.SGD([w], lr=lr, backend="triton")
    optimizer.step()
    lr.fill_(0.25)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert w.tolist() == [-0.75] * 5


def test_streams_and_captures_with_a_simulated_gpu(monkeypatch):
    """The launcher's own steps on CUDA, with no kernel behind them."""
    stream, kernel, recorded, capture = types.SimpleNamespace(cuda_stream=5), mock.Mock(), [], False
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capture)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, on: recorded.append(on.cuda_stream))
    monkeypatch.setattr(transfer, "_replayed", {})

    def run(launcher, jobs, memory):
        launcher._device = torch.device("cuda", 0)
        launcher._launches = [(0, kernel, None)]
        launcher.run(memory, None)

    intercept(monkeypatch, run)
    params = weights([(5,)])
    optimizer = build("Lars", params)
    for stream.cuda_stream, capture in ((5, False), (5, False), (6, False), (7, True)):  # noqa: B007
        train(optimizer, params, 1)
    assert [call.kwargs["stream"] for call in kernel.call_args_list] == [5, 5, 6, 7]
    # The table, scratch, addresses and idle flag, and the runtime's numbers and results.
    assert recorded == [5] * 6 + [6] * 6 and len(transfer._replayed) == 6
    assert not any(x.data_ptr() == params[0].data_ptr() for x in transfer._replayed.values())
    with pytest.raises(RuntimeError, match="before the capture"):
        Launcher([], torch.device("cuda", 0))


def transformer(layers, width, dtype=torch.float32):
    block = [
        (3 * width, width),
        (3 * width,),
        (width, width),
        (4 * width, width),
        (width, 4 * width),
        (width,),
    ]
    return [torch.empty(shape, dtype=dtype) for shape in [(5000, width), *block * layers]]


# Calls are torch's, and run for each shape of matrix.
@pytest.mark.parametrize("name", sorted(set(fusestep.names()) - set(WITH_CALLS)))
def test_launches_do_not_grow_with_the_tensors(name):
    few, many = (sum(len(x.grids) for x in schedules(name, transformer(n, 128))) for n in (1, 5))
    assert few == many
    assert name != "AdamW" or few == 2  # step counts and bias corrections, then every element


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "CAME", "AdamP"])
def test_scratch_is_small(name):
    params = transformer(1, 768)
    used = sum(x.table.scratch_bytes + x.words.nbytes for x in schedules(name, params))
    assert used < 0.02 * sum(p.nbytes for p in params)
