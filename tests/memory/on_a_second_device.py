"""Offloaded state, with the weights on a second device. test_offload.py runs this file."""

import gc
import io
import math
import re
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batched.other_device import Operations
from helpers import build, movement_error, set_gradients, snapshot, train, weights
from second_device import CPU, DEVICE, usage
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh

import fusestep
from fusestep.backends import batched
from fusestep.cli import full
from fusestep.runtime.launch import device, launch, pointers
from fusestep.runtime.ranks.shards import local
from fusestep.runtime.weights import memory, state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
BF16, SHAPES = torch.bfloat16, [(70, 67)]
NARROW = dict(weight_format="master24", state_format="int8")


def start(name="AdamW", shapes=SHAPES, dtype=BF16, **options):
    params = weights(shapes, dtype, device=DEVICE)
    return params, build(name, params, **options)


def arrays(optimizer):
    """The state, but for counts and other single numbers."""
    return [local(x) for each in optimizer.state.values() for x in each.values() if x.ndim]


def places(optimizer):
    return {x.device for x in arrays(optimizer)}


def assert_offloading_changes_no_bit(run):
    kept, offloaded = run(False), run(True)
    assert places(kept) == {DEVICE} and places(offloaded) == {CPU}
    assert snapshot(offloaded) == snapshot(kept)


def trainer(name="AdamW", shapes=SHAPES, dtype=BF16, **options):
    def run(offload):
        params, optimizer = start(name, shapes, dtype, offload_state=offload, **options)
        train(optimizer, params, 2)
        return optimizer

    return run


def test_the_device_refuses_the_cpus_tensors_and_counts_its_own():
    before, ones = usage.now, torch.ones(100, device=DEVICE)
    assert usage.now == before + 400
    with pytest.raises(RuntimeError, match="two devices"):
        ones + torch.ones(100)
    del ones
    assert usage.now == before


def test_it_steps_as_torch_does():
    (ours, optimizer), theirs = start(dtype=torch.float32, offload_state=True), weights(SHAPES)
    train(optimizer, ours, 3)
    train(torch.optim.AdamW(theirs, lr=1e-2), theirs, 3)
    assert places(optimizer) == {CPU} and movement_error(ours, theirs, weights(SHAPES)) < 1e-5
    assert "the state is offloaded" in optimizer.explain()


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer(name):
    assert_offloading_changes_no_bit(trainer(name, [(9, 7)]))


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize(
    ("weight_format", "state_format"),
    [("master32", "bf16"), ("master24", "int8"), ("stochastic", "int4"), ("nearest", "scaled_fp16")],
)
def test_every_format_in_several_tiles(weight_format, state_format, backend, small_pieces):
    options = dict(weight_format=weight_format, state_format=state_format, backend=backend)
    assert_offloading_changes_no_bit(trainer(shapes=[(64, 67), (5,), (), (0, 3)], **options))


@pytest.mark.parametrize("name", ["AdamW", "SOAP"])
def test_clipping_skipping_and_the_average_in_another_layout(name):
    def run(offload):
        params = [torch.nn.Parameter(x.detach().T) for x in weights([(9, 7)], device=DEVICE)]
        options = dict(max_grad_norm=1.0, skip_nonfinite=True, ema_decay=0.5, offload_state=offload)
        optimizer = build(name, params, **options)
        for step, scale in enumerate((1.0, math.nan, 1.0)):
            train(optimizer, params, 1, step, scale)
        with optimizer.ema_weights():
            assert torch.equal(params[0].cpu(), optimizer.state[params[0]]["weight_ema"].cpu())
        return optimizer

    assert_offloading_changes_no_bit(run)


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_sparse_gradients(backend, monkeypatch):
    """The device has no sparse tensors, so the backend gets picked rows from a made-up job."""
    from fusestep import backends
    from fusestep.backends.samples import Samples

    params, jobs, prepare = weights([(40, 8)]), [], backends.prepare
    monkeypatch.setattr(backends, "prepare", lambda *args: jobs.extend(args[1]) or prepare(*args))
    params[0].grad = torch.ones(40, 8).to_sparse(1)
    fusestep.SparseAdam(params, backend="torch").step()
    samples = Samples(next(job.program for job in jobs if job.program.picks), 0, [(1, 12, 8)], offloaded=True)
    before = next(samples.contents())
    expected, content, host = before.clone(), before.to(DEVICE), before.clone()
    prepare(backend, samples.jobs, CPU).run(samples.memory(expected), None)
    prepare(backend, samples.jobs, DEVICE).run(samples.memory(content, host=host), None)
    assert not torch.equal(host, before)
    found = samples.memory(content.cpu(), host=host).tensors
    torch.testing.assert_close(found, samples.memory(expected).tensors)


def test_each_weights_own_norms():
    assert_offloading_changes_no_bit(
        trainer(track_norms=True, max_grad_norm_per_weight=1.0, skip_nonfinite="weight", **NARROW)
    )


def test_stepping_in_backward():
    def run(offload):
        params, optimizer = start(offload_state=offload, **NARROW)
        handle = optimizer.step_in_backward()
        for _ in range(2):
            params[0].square().sum().backward()
            optimizer.step()
        handle.remove()
        return optimizer

    assert_offloading_changes_no_bit(run)


@pytest.mark.parametrize("name", ["AdamW", "SOAP"])
def test_sharded_state(name):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        options = dict(shard_state=DeviceMesh("cpu", [0]), shard_min_bytes=0)
        kept, offloaded = (trainer(name, [(9, 7)], **options)(offload) for offload in (False, True))
        assert places(kept) == {DEVICE} and places(offloaded) == {CPU}
        for x, y in zip(arrays(kept), arrays(offloaded), strict=True):
            assert torch.equal(x.cpu(), y)
    finally:
        dist.destroy_process_group()


def test_it_is_a_groups_own_and_can_change_in_mid_run():
    def run(offload):
        params = weights(SHAPES * 2, BF16, device=DEVICE)
        optimizer = fusestep.AdamW([{"params": [p]} for p in params], **NARROW)
        for step, choices in enumerate([(offload, False), (False, offload), (offload, offload)]):
            for group, choice in zip(optimizer.param_groups, choices, strict=True):
                group["offload_state"] = choice
            train(optimizer, params, 1, step)
            assert [optimizer.state[p]["exp_avg_int8"].is_cpu for p in params] == list(choices)
        return optimizer

    assert_offloading_changes_no_bit(run)


def test_it_stays_put_when_the_model_moves():
    params = weights(SHAPES, BF16)
    optimizer = build("AdamW", params, offload_state=True, **NARROW)
    train(optimizer, params, 1)
    addresses = [x.data_ptr() for x in arrays(optimizer)]
    for step, where in enumerate((DEVICE, CPU), 1):
        # As `model.to()` does for a real device, this keeps the Parameter.
        torch.utils.swap_tensors(params[0], torch.nn.Parameter(params[0].detach().to(where)))
        train(optimizer, params, 1, step)
        assert params[0].device == where and [x.data_ptr() for x in arrays(optimizer)] == addresses


def test_reads_and_edits_are_on_the_cpu_and_count():
    def run(offload):
        params, optimizer = start(offload_state=offload, **NARROW)
        train(optimizer, params, 1)
        assert optimizer.state[params[0]]["exp_avg_sq"].is_cpu == offload
        optimizer.state[params[0]]["exp_avg"].mul_(0.5)
        train(optimizer, params, 1, 1)
        return optimizer

    assert_offloading_changes_no_bit(run)


def test_a_peers_kahan_sums_and_master_weights():
    def run(offload):
        params, optimizer = start("StableAdamW", offload_state=offload)
        train(optimizer, params, 1)
        master = optimizer.master_weight(params[0])
        optimizer.load_state_dict(optimizer.torch_state_dict())
        assert master.device == DEVICE and torch.equal(master, optimizer.master_weight(params[0]))
        train(optimizer, params, 1, 1)
        return optimizer

    assert_offloading_changes_no_bit(run)


def test_the_full_check_has_it():
    checks = full.plan(DEVICE, 1000, re.compile("offloaded state: (Lamb|AdamW, int8)"))[1]
    assert [each.run().word for each in checks] == ["ok", "ok"]


def test_a_patched_adagrad_keeps_no_sums_on_the_device():
    params = weights(SHAPES, device=DEVICE)
    with fusestep.patch_torch(offload_state=True):
        optimizer = torch.optim.Adagrad(params)
    assert not places(optimizer)
    train(optimizer, params, 1)
    assert places(optimizer) == {CPU}


# The device's memory, through the life of a run.

MANY, ONE = [(64, 64)] * 16, 64 * 64 * 4  # the bytes of one weight in fp32


def extra(action):
    """The most that the device holds during the action, beyond what it held before."""
    gc.collect()
    before = usage.restart()
    action()
    return usage.peak - before


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_a_step_brings_only_a_tile_to_the_device(name, small_pieces):
    def peak(count, offload):
        params, optimizer = start(name, MANY[:count], offload_state=offload)
        set_gradients(params, 0)
        return extra(optimizer.step)

    assert peak(8, False) - peak(2, False) > 6 * ONE
    assert peak(8, True) - peak(2, True) < ONE / 4


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_no_checkpoint_brings_it_to_the_device(state_format, small_pieces, tmp_path):
    params, optimizer = start("SGD", MANY[:4], offload_state=True)
    train(optimizer, params, 1)
    model, file = torch.nn.ParameterList(params), io.BytesIO()
    new = build("SGD", params, offload_state=True, state_format=state_format, weight_format="master24")

    def by_template():
        template = get_optimizer_state_dict(model, new)
        dcp.load({"optimizer": template}, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, new, template)

    def save_folder():
        saved = get_optimizer_state_dict(model, optimizer)
        writer = dcp.FileSystemWriter(tmp_path, per_thread_copy_ahead=0)  # the device has no streams
        dcp.save({"optimizer": saved}, storage_writer=writer)

    assert extra(lambda: torch.save(optimizer.state_dict(), file)) < 256
    assert extra(save_folder) < 256
    loads = [
        lambda: new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")),
        lambda: new.load_state_dict(optimizer.torch_state_dict()),
        lambda: new.load_distributed_checkpoint(model, tmp_path),
        by_template,
    ]
    for load in loads:
        assert extra(load) < 256 and places(new) == {CPU}
        for p in params:
            wanted = optimizer.state[p]["momentum_buffer"]
            found = new.state[p].pop("momentum_buffer")
            torch.testing.assert_close(found, wanted, rtol=0, atol=0.02 * (state_format == "int8"))
            new.state[p]["momentum_buffer"] = torch.zeros_like(found)


def test_nor_do_a_cast_or_the_average(small_pieces):
    params, optimizer = start("SGD", MANY[:4], torch.float32, offload_state=True, ema_decay=0.5)
    model, masters = torch.nn.ParameterList(params), [p.detach().cpu() for p in params]
    gc.collect()
    before = usage.now
    fusestep.amp.decorate(model, optimizer)
    gc.collect()
    assert places(optimizer) == {CPU} and usage.now - before < -2 * ONE + 256
    assert all(torch.equal(optimizer.master_weight(p).cpu(), x) for p, x in zip(params, masters, strict=True))
    train(optimizer, params, 1)
    own = snapshot(optimizer)

    def evaluate():
        with optimizer.ema_weights():
            assert torch.equal(params[3].cpu(), optimizer.state[params[3]]["weight_ema"].bfloat16())

    assert extra(evaluate) < 2 * ONE and snapshot(optimizer) == own


def test_a_checkpoint_reaches_state_on_the_device_in_chunks(small_pieces):
    theirs = weights([(512, 64)])
    peer = torch.optim.AdamW(theirs)
    train(peer, theirs, 1)
    _, optimizer = start(shapes=[(512, 64)], state_format="int8", weight_format="stochastic")
    peak = extra(lambda: optimizer.load_state_dict(peer.state_dict()))
    assert (
        places(optimizer) == {DEVICE}
        and peak - sum(x.nbytes for x in arrays(optimizer)) < theirs[0].nbytes * 0.75
    )


# A device whose kernels address the CPU's memory, as CUDA's do.


@pytest.fixture
def events(monkeypatch):
    """Its launches and waits. A launch on memory that is not pinned fails."""
    log, pinned, run = [], weakref.WeakSet(), batched.Launcher.run

    def pinned_empty(count, dtype):
        tensor = torch.empty(count, dtype=dtype)
        pinned.add(tensor.untyped_storage())
        return tensor

    def checked_run(launcher, given, phase):
        assert all(x.is_pinned() for x in given.tensors if x.is_cpu and x.numel())
        log.append("launch")
        run(launcher, given, phase)

    for module in (device, pointers, state):
        monkeypatch.setattr(module, "needs_pinning", lambda where: where == DEVICE)
    monkeypatch.setattr(memory, "pinned_empty", pinned_empty)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: x.untyped_storage() in pinned)
    monkeypatch.setattr(launch, "wait_for", lambda where: log.append("wait"))
    monkeypatch.setattr(batched.Launcher, "run", checked_run)
    return log


def test_only_a_step_with_offloaded_state_waits_and_it_does_so_last(events, monkeypatch):
    trainer()(False)
    assert events == ["launch"] * 2
    events.clear()
    optimizer = trainer()(True)
    assert events == ["launch", "wait"] * 2
    monkeypatch.setattr(batched.Launcher, "run", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert events[4:] == ["wait"]


def test_state_from_anywhere_is_pinned_before_a_kernel_gets_it(events):
    def run(offload):
        params, optimizer = start(dtype=torch.float32, offload_state=offload)
        fusestep.amp.decorate(torch.nn.ParameterList(params), optimizer)
        train(optimizer, params, 1)
        held = optimizer.state[params[0]]
        held["exp_avg"] = held["exp_avg"] * 0.5  # the same dtype, shape and device
        train(optimizer, params, 1, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        assert all(x.is_pinned() == offload for x in arrays(optimizer))
        optimizer.param_groups[0].update(NARROW)
        train(optimizer, params, 1, 2)
        assert not optimizer.torch_state_dict()["state"][0]["exp_avg"].is_pinned()
        return optimizer

    assert_offloading_changes_no_bit(run)


def test_a_graph_cannot_capture_it(events, monkeypatch):
    optimizer = trainer()(True)
    before = snapshot(optimizer)
    monkeypatch.setattr(device, "capturing", lambda where: True)
    with pytest.raises(RuntimeError, match="offload_state synchronizes with the GPU"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("skips", [dict(skip_spikes=6.0), dict(skip_nonfinite="weight")])
def test_norms_and_skips_stay_on_the_device_and_read_nothing_back(skips):
    runs = []
    for where in (CPU, DEVICE):
        params = weights([(70, 67), (5,)], BF16, device=where)
        optimizer = build("AdamW", params, track_norms=True, offload_state=True, max_grad_norm=1.0, **skips)
        train(optimizer, params, 1)
        params[1].grad.fill_(math.inf)
        with Operations() as operations:
            optimizer.step()
        norms = optimizer.norms
        runs.append([norms.grad, norms.weight, norms.update, optimizer.skipped_steps])
    assert not operations.reads and {x.device for x in runs[1]} == {DEVICE}
    torch.testing.assert_close([x.cpu() for x in runs[1]], runs[0], rtol=1e-6, atol=0)
