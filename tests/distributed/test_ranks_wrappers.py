"""Training under torch's own wrappers, with the gradients that they really produce."""

import copy
import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import build, raw, set_gradients, weights
from rank_pool import LOOPBACK, SECONDS
from spread import OPTIONS, local, piece, whole
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from wrapped_models import batch, data_rank, model, wrap

import fusestep


def training(mesh, how, names):
    for name in names:
        (ours, options), alone = wrap(model(), mesh, how), model()
        usual = OPTIONS.get(name, {})
        optimizer = build(name, ours.parameters(), **usual, **options)
        reference = build(name, alone.parameters(), **usual)
        pairs = list(zip(ours.parameters(), alone.parameters(), strict=True))
        initial = [twin.detach().clone() for _, twin in pairs]
        for step in range(3):
            ours(batch(step, data_rank(mesh, how))).backward()
            for param, twin in pairs:
                twin.grad = None if param.grad is None else whole(param.grad)
            optimizer.step()
            reference.step()
            optimizer.zero_grad()
        for (param, twin), start in zip(pairs, initial, strict=True):
            error = (local(param) - piece(twin, param)).abs().sum()
            assert error <= 1e-5 * piece(twin - start, param).abs().sum(), (name, param.shape)
        assert [torch.equal(twin, x) for (_, twin), x in zip(pairs, initial, strict=True)].count(True) == 2
        if how != "mixed":  # the next forward pass sees the new weights
            torch.testing.assert_close(ours(batch(9)), alone(batch(9)))


@pytest.mark.parametrize(
    ("mesh", "how"),
    [
        ("3", "fsdp"),
        ("2x2", "hsdp"),
        ("2", "tp"),
        ("2x2", "fsdp+tp"),
        ("3", "ddp"),
        ("2", "offload"),
        ("2", "mixed"),
    ],
)
def test_training_equals_one_process(ranks, mesh, how):
    ranks.run(training, mesh, how, ["AdamW", "CAME", "Muon"])


def mindspore(mesh):
    torch.manual_seed(0)
    layer, x, y = torch.nn.Linear(10, 64), torch.randn(32, 10), torch.randn(32, 64)
    options = dict(lr=0.1, betas=(0.9, 0.999, 0.99), beta2_decay=-0.8)
    optimizer = fusestep.CAME(layer.named_parameters(), **options, shard_state=mesh, shard_min_bytes=1024)
    losses = []
    for _ in range(10):
        losses.append(torch.nn.functional.mse_loss(layer(x), y))
        optimizer.minimize(losses[-1])
    assert losses[-1] < losses[0]

    weight, bias = optimizer.state_dict()["state"].values()
    for kind in ("exp_avg_sq", "exp_avg_res"):
        rows, columns = weight[f"{kind}_row"], weight[f"{kind}_col"]
        assert (rows.shape, local(rows).shape, rows.placements) == ((64,), (32,), (Shard(0),))
        assert (columns.shape, local(columns).shape, columns.placements) == ((10,), (10,), (Replicate(),))
    assert local(weight["exp_avg"]).shape == (32, 10)
    assert [(type(bias[key]), bias[key].shape) for key in ("exp_avg", "exp_avg_sq")] == [
        (torch.Tensor, (64,))
    ] * 2
    return optimizer.explain()


def test_mindspores_sharded_came(ranks):
    text = ranks.run(mindspore, "2")[0]
    assert "'weight': exp_avg_sq_row (64,) is sharded as (Shard(dim=0),); this rank holds (32,)" in text
    assert "'weight': exp_avg_sq_col (10,) is sharded as (Replicate(),); this rank holds (10,)" in text
    assert "'bias': exp_avg (64,) is whole" in text
    assert "Each step: 1 all-gather, with 1,280 bytes from this rank." in text


def zero_redundancy(mesh, dtype, options, as_views):
    def make():
        params = weights([(70, 64), (13,), (65, 64), (3, 3)], dtype)
        return params, ZeroRedundancyOptimizer(
            params, fusestep.AdamW, mesh.get_group(), parameters_as_bucket_view=as_views, lr=0.01, **options
        )

    def step(optimizer, params, number):
        set_gradients(params, number)
        optimizer.step()

    params, optimizer = make()
    twins = weights([p.shape for p in params], dtype)
    alone = fusestep.AdamW(twins, lr=0.01, **options)
    for number in range(2):
        step(optimizer, params, number)
        step(alone, twins, number)
    assert 0 < len(optimizer.optim.state) < len(params)
    if not options:  # random rounding goes by a weight's place in its rank's own optimizer
        assert list(map(raw, params)) == list(map(raw, twins))

    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved, 0, mesh.get_group())
    resumed_params, resumed = make()
    for new, old in zip(resumed_params, params, strict=True):
        new.data.copy_(old)
    resumed.load_state_dict(copy.deepcopy(saved[0]))  # it would share tensors with `optimizer`
    step(optimizer, params, 2)
    step(resumed, resumed_params, 2)
    assert list(map(raw, resumed_params)) == list(map(raw, params))


@pytest.mark.parametrize(
    ("dtype", "options", "as_views"),
    [
        (torch.float32, {}, False),
        (torch.float32, {}, True),
        (torch.bfloat16, dict(weight_format="master24", state_format="int8"), False),
    ],
)
def test_zero_redundancy_optimizer_steps_and_resumes(ranks, dtype, options, as_views):
    ranks.run(zero_redundancy, "2", dtype, options, as_views)


def zero_redundancy_norm(mesh):
    params = weights([(4,), (4,)])
    optimizer = ZeroRedundancyOptimizer(params, fusestep.SGD, mesh.get_group(), lr=0.1, max_grad_norm=1.0)
    for param, size in zip(params, (3, 4), strict=True):
        param.grad = torch.full_like(param, size)
    optimizer.step()
    return optimizer.optim.grad_norm.item()


def test_under_zero_redundancy_optimizer_the_norm_is_of_all_ranks_parameters(ranks):
    assert ranks.run(zero_redundancy_norm, "2") == [10, 10]


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 needs a GPU")
def test_the_example_under_torchrun(tmp_path):
    example = pathlib.Path(__file__).parents[2] / "examples" / "distributed.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += [example, "--device=cpu", "--steps=20", f"--checkpoint={tmp_path / 'saved'}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=2 * SECONDS)[0]
        finally:
            process.terminate()  # torchrun then stops its ranks, which a kill would leave behind
    assert process.returncode == 0
    losses = [float(each) for each in re.findall(r"loss (\S+),", output)]
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / "saved" / ".metadata").exists()
