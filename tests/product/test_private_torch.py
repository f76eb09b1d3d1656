"""A torch that lacks one of the private APIs: only its feature fails, with a message."""

import contextlib
import ctypes
import functools
import subprocess
import sys
import threading
from array import array

import psutil
import pytest
import torch
from helpers import build, snapshot, train, weights
from torch import nn

import fusestep
from fusestep import _torch
from fusestep.backends.llvm import pool

WITHOUT_ANY = """
import torch, torch._dynamo, torch.utils._pytree, warnings
del torch._disable_dynamo, torch._C._dispatch_keys, torch._C._current_graph_task_id, torch._foreach_copy_
del torch.cpu._is_avx512_bf16_supported, torch.utils._pytree.tree_map_only, torch.autograd._profiler_enabled
del torch.amp.grad_scaler.OptState, torch.nn.modules.batchnorm._NormBase
import fusestep
w = torch.ones(100_000)
w.grad = torch.ones(100_000)
optimizer = fusestep.SGD([w], lr=0.25, max_grad_norm=1e9)
with warnings.catch_warnings(record=True) as caught:
    optimizer.step()
    optimizer.step()
print(w.unique().tolist(), *(each.message for each in caught))
"""


@pytest.mark.slow
def test_the_import_and_the_plain_step_survive():
    result = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert result.stdout.startswith("[0.5] fusestep checks tensors in Python"), result.stderr
    assert result.stdout.count("fusestep checks") == 1


def decorate(optimizer):
    fusestep.amp.decorate(torch.nn.Linear(2, 2), optimizer)


def scale(optimizer):
    scaler = fusestep.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("path", "use", "feature"),
    [
        ("torch._C._current_graph_task_id", fusestep.Optimizer.step_in_backward, "step_in_backward"),
        ("torch._C._current_autograd_node", fusestep.Optimizer.step_in_backward, "step_in_backward"),
        ("torch._C.DisableTorchFunctionSubclass", fusestep.Optimizer.step_in_backward, "step_in_backward"),
        ("torch.nn.modules.batchnorm._NormBase", decorate, "decorate"),
        ("torch.amp.GradScaler._check_scale_growth_tracker", scale, "GradScaler"),
    ],
)
def test_a_feature_names_what_it_lacks_and_changes_nothing(path, use, feature, monkeypatch):
    params = weights([(5,)])
    optimizer = build("AdamW", params)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    monkeypatch.delattr(path)
    _torch._imported.cache_clear()
    with pytest.raises(RuntimeError, match=rf"{feature}.* needs .*{path.rpartition('.')[2]}, which torch"):
        use(optimizer)
    assert snapshot(optimizer) == before
    train(optimizer, params, 1)
    assert snapshot(optimizer) != before


def step_a_large_weight():
    params = weights([(400_000,)])
    optimizer = build("Lamb", params)
    train(optimizer, params, 2)
    return snapshot(optimizer)


def test_without_torchs_thread_pool_a_step_runs_on_one_thread(threads, monkeypatch):
    threads(2)
    expected = step_a_large_weight()
    monkeypatch.setattr(_torch, "c_function", lambda name: None)
    monkeypatch.setattr(_torch, "openmp_function", lambda name: None)
    monkeypatch.setattr(pool, "_on_threads", pool._on_threads.__wrapped__)
    with pytest.warns(UserWarning, match="several threads needs torch_parallel_for"):
        assert step_a_large_weight() == expected


@pytest.fixture
def without_parallel_for(monkeypatch):
    """As before torch 2.10."""
    monkeypatch.setattr(pool, "_on_threads", functools.cache(pool._on_openmp_team))


@pytest.mark.filterwarnings("error:A step on several threads")
@pytest.mark.parametrize("count", [2, 3, 7])
def test_openmp_gives_the_bits_of_one_thread(count, threads, without_parallel_for):
    expected = step_a_large_weight()
    threads(count)
    assert step_a_large_weight() == expected


@pytest.mark.parametrize("team", [3, 5])
def test_openmp_runs_the_queues_at_once_on_torchs_own_threads(team, threads, without_parallel_for):
    threads(team)
    torch.ones(1 << 20).sin()
    torchs = {thread.id for thread in psutil.Process().threads()}
    together, seen = threading.Barrier(3), set()

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
    def kernel(*_):
        together.wait(60)
        seen.add(threading.get_native_id())

    functions = array("q", [ctypes.cast(kernel, ctypes.c_void_p).value])
    row, counter = array("q", [0]), array("q", [0])
    first, end = (pool.address_of(functions, i) for i in (0, 1))
    item = [pool.address_of(row), 0, pool.address_of(counter), 0, first, end]
    pool.Queues([array("q", item) for _ in range(3)]).run(array("q", [0]), 0, array("q", [0, 0]), 1)
    assert len(seen) == counter[0] == 3 and seen <= torchs


def test_a_view_counts_as_a_user_of_the_storage():
    weight = torch.ones(3)
    assert not _torch.shares_storage(weight)
    view = weight.detach()
    assert _torch.shares_storage(weight)
    del view
    assert not _torch.shares_storage(weight)


@pytest.mark.parametrize("saving", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("layer", [lambda: nn.LayerNorm(4), lambda: nn.Linear(4, 4)], ids=["itself", "view"])
def test_where_torch_hides_saved_tensors_a_graph_still_cannot_read_a_moved_weight(layer, saving, monkeypatch):
    monkeypatch.setattr(_torch, "shows_saved_tensors", lambda: False)
    monkeypatch.setattr(_torch, "saved_tensors", lambda node: ())
    critic, other, x = layer(), layer(), torch.randn(2, 4, requires_grad=True)
    optimizer = fusestep.SGD([*critic.parameters(), *other.parameters()], lr=0.5)
    optimizer.step_in_backward()
    critic(x).sum().backward()
    expected = other.bias.detach() - 1
    other(x).sum().backward()  # reads no weight that has moved
    assert torch.equal(other.bias, expected)
    critic.requires_grad_(False)
    with saving():
        loss = critic(x).sin().sum()
    critic.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"has already updated|modified by an inplace operation"):
        loss.backward()
