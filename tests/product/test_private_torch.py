"""A torch that lacks one of the private APIs: only its feature fails, with a message."""

import subprocess
import sys

import pytest
import torch
from helpers import build, snapshot, train, weights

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


def test_without_torchs_thread_pool_a_step_runs_on_one_thread(threads, monkeypatch):
    def run():
        params = weights([(200_000,)])
        optimizer = build("AdamW", params)
        train(optimizer, params, 1)
        return snapshot(optimizer)

    threads(2)
    expected = run()
    monkeypatch.setattr(_torch, "c_function", lambda name: None)
    monkeypatch.setattr(pool, "_parallel_for", pool._parallel_for.__wrapped__)
    with pytest.warns(UserWarning, match="several threads needs torch_parallel_for"):
        assert run() == expected
