import gc
import multiprocessing
import sys
from contextlib import nullcontext

import pytest
import torch
from helpers import movement_error, raw, snapshot
from loop_models import batch, mlp, regression
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import fusestep

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def wide():
    """Large enough for the step to run on several threads."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 8192), nn.Tanh(), nn.Linear(8192, 4))


def train_from(*loaders):
    model = wide()
    optimizer = fusestep.AdamW(model.parameters())
    for loader in loaders:
        for x, y in loader:
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return snapshot(optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_workers_started_before_and_after_the_first_step(threads, method, persistent):
    threads(2)
    options = dict(num_workers=1, multiprocessing_context=method, persistent_workers=persistent, timeout=120)
    first, second = (DataLoader(regression(16), 8, **options) for _ in range(2))
    epochs = (first, first, second, second) if persistent else (first, first)
    assert train_from(*epochs) == train_from(*[DataLoader(regression(16), 8)] * len(epochs))


def step_once(_=None):
    weight = nn.Parameter(torch.ones(1024, 1024))
    weight.grad = torch.full_like(weight, 0.5)
    fusestep.AdamW([weight]).step()
    return weight.detach()


@needs_fork
def test_a_forked_worker_can_step_too(threads):
    threads(2)
    expected = step_once()
    options = dict(num_workers=1, multiprocessing_context="fork", collate_fn=step_once, timeout=120)
    assert [raw(each) for each in DataLoader([0], **options)] == [raw(expected)]


def train_compiled(what, in_backward, lr):
    torch.compiler.reset()
    counters.clear()
    model, backend = mlp(), CompileCounterWithBackend("aot_eager")
    optimizer = fusestep.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    handle = optimizer.step_in_backward() if in_backward else None
    forward = torch.compile(model, backend=backend) if what == "model" else model

    def step(x):
        loss = forward(x).square().mean()
        with optimizer.accumulate():
            forward(-x).sum().backward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = torch.compile(step, backend=backend) if what == "step" else step
    frames = []
    for i in range(5):
        step(batch(i))
        scheduler.step()
        frames.append((backend.frame_count, counters["frames"]["total"]))
    assert not handle or handle.updated == []
    assert frames[0] == frames[-1] and (frames[0][0] > 0) == (what is not None)
    return list(model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("in_backward", "tensor_lr"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("what", ["model", "step"])
def test_compiled_code_trains_as_eager_and_compiles_once(what, in_backward, tensor_lr):
    compiled, eager = (
        train_compiled(each, in_backward, torch.tensor(0.01) if tensor_lr else 0.01) for each in (what, None)
    )
    assert movement_error(compiled, eager, list(mlp().parameters())) < 1e-5


@pytest.mark.slow
def test_compiled_autograd_steps_in_backward():
    results = []
    for compiled in (True, False):
        torch.compiler.reset()
        model = mlp()
        optimizer = fusestep.AdamW(model.parameters())
        handle = optimizer.step_in_backward()
        loss = model(batch(0)).square().mean()
        with compiled_autograd._enable(torch.compile(backend="eager")) if compiled else nullcontext():
            loss.backward()
        assert len(handle.updated) == 4
        optimizer.step()  # with no warning that backward has failed
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


def test_2000_steps_in_backward_leave_nothing_behind():
    model, x = nn.Linear(64, 4, bias=False), batch(0)
    optimizer = fusestep.AdamW(model.parameters())
    optimizer.step_in_backward()
    blocks = []
    for steps in (100, 2000):
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500  # one object a step would be 2,000
