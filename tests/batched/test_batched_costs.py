"""Operations, waits and memory: what a step would cost on a device that we do not have."""

import weakref

import pytest
import torch
from helpers import WITH_CALLS, build, set_gradients, train, weights
from other_device import Operations, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep.backends import batched
from fusestep.backends.batched import workspace
from fusestep.cli.main import main

INT8 = dict(weight_format="master24", state_format="int8")
MODELS = {
    "alike": [(64, 64)] * 100,
    "all different": [(7 * i + 1, 33) for i in range(100)],
    "layers": [(192, 64), (64, 64), (256, 64), (64, 256), (192,), (256,), *[(64,)] * 4] * 10,
}


def operations(name, shapes, dtype=torch.float32, **options):
    params = weights(shapes, dtype)
    optimizer = build(name, params, backend="torch", **options)
    train(optimizer, params, 2)
    with Operations() as counted:
        optimizer.step()
    return counted


@pytest.mark.parametrize("model", MODELS)
def test_adamw_takes_at_most_600_operations_for_100_weights(model):
    assert operations("AdamW", MODELS[model]).counts.total() <= 600


@pytest.mark.parametrize("model", MODELS)
def test_also_without_float64_and_with_clipping(model, no_float64):
    assert operations("AdamW", MODELS[model], max_grad_norm=1.0).counts.total() <= 600


@pytest.mark.parametrize(
    "name", sorted(set(fusestep.names()) - set(WITH_CALLS))
)  # test_calls.py counts theirs
def test_more_small_weights_take_no_more_operations(name):
    few, many = (operations(name, [(5, 6)] * count).counts for count in (3, 30))
    assert few == many


def test_nor_with_caution_and_an_average():
    options = dict(caution=True, cautious_weight_decay=True, ema_decay=0.9)
    few, many = (operations("AdamW", [(5, 6)] * count, **options).counts for count in (3, 30))
    assert few == many


def test_a_group_for_each_weight_takes_no_more_operations():
    params = weights([(5, 6)] * 30)
    optimizer = fusestep.AdamW(
        [{"params": [p], "lr": 1 / (i + 1)} for i, p in enumerate(params)], backend="torch"
    )
    train(optimizer, params, 2)
    with Operations() as counted:
        optimizer.step()
    assert counted.counts == operations("AdamW", [(5, 6)] * 30).counts


def test_what_is_the_same_for_every_tile_is_computed_once(tile):
    """Most of the hashing for random rounding is of the tensor's key, or of a block's lanes."""
    tile(4096)
    one, two = (
        operations("SGD", [(64, 64)] * count, torch.bfloat16, weight_format="stochastic").counts
        for count in (1, 2)
    )
    assert 0 < (two - one)["bitwise_xor"] < one["bitwise_xor"] / 3


def test_a_large_dense_weight_is_not_copied():
    assert operations("AdamW", [(300, 300)]).counts["_foreach_copy_"] == 0


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [*((name, torch.float32, {}) for name in fusestep.names()), ("AdamW", torch.bfloat16, INT8)],
)
def test_a_step_reads_nothing_and_uploads_no_constant(name, dtype, options, unread_skip, monkeypatch):
    """Only the launcher is watched, because on a CPU the runtime reads what it would copy elsewhere."""
    params = weights([(70, 67), (37,), (5, 6)], dtype)
    optimizer = build(name, params, backend="torch", max_grad_norm=1.0, skip_nonfinite=True, **options)
    counted, run = Operations(), batched.Launcher.run

    def watched(*args):
        with counted:
            run(*args)

    monkeypatch.setattr(batched.Launcher, "run", watched)
    train(optimizer, params, 1)
    assert counted.uploads and not counted.reads
    counted.counts.clear()
    params[2].grad = None
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()
    assert counted.counts["where"] and not counted.uploads and not counted.reads


class PeakBytes(TorchDispatchMode):
    """The most memory that was allocated under it and alive at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        old = {x.untyped_storage() for x in tensors_in(args, kwargs)}
        result = operation(*args, **(kwargs or {}))
        for storage in {x.untyped_storage() for x in tensors_in(result) if not x.is_meta} - old:
            self.alive[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [("AdamW", torch.float32, {}), ("Lamb", torch.bfloat16, INT8), ("CAME", torch.float32, {})],
)
@pytest.mark.parametrize("model", ["one tensor", "transposed", "many tensors", "many launchers"])
@pytest.mark.slow
def test_scratch_is_bounded_by_the_tile(model, name, dtype, options, tile, monkeypatch):
    size = 2**14
    tile(size)

    def peak(scale):
        shapes = [(256 * scale, 256)] if model in ("one tensor", "transposed") else [(128, 128)] * 2 * scale
        params = weights(shapes, dtype)
        if model == "transposed":
            params[0].data = params[0].data.T.contiguous().T
        parts = [[p] for p in params] if model == "many launchers" else [params]
        set_gradients(params, 0)
        optimizers = []
        for part in parts:
            first = build(name, part, backend="llvm", **options)
            first.step()
            optimizers.append(build(name, part, backend="torch", **options))
            optimizers[-1].state.update(first.state)
        monkeypatch.setattr(workspace, "_in_use", {})
        with PeakBytes() as watched:
            for optimizer in optimizers:
                optimizer.step()
        return watched.peak, sum(p.numel() for p in params)

    (small, few), (large, many) = peak(1), peak(4)
    assert 4 * size < small < 100 * size
    # Only the values of whole rows and columns grow, as they do in the kernels.
    assert large - small < (many - few) / 2


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    assert (
        main(["bench", "--suite", "torch", "--parameters", "50000", "--rounds", "1", "--only", "int8, GPT"])
        == 0
    )
    assert "master24 + int8, GPT-2's shapes" in capsys.readouterr().out
