"""What only a real device can show: graphs, streams, waits and races."""

import contextlib
import gc
import math

import pytest
import torch
from helpers import build, set_gradients, snapshot, weights
from triton_runs import BF16, EXTRAS, FORMATS, assert_agrees, trained

import fusestep

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("error:Triton's kernels failed"),  # or these would test the fallback
]
SHAPES = [(37,), (300, 1030), (64, 512)]
CASES = [
    ("AdamW", {}),
    ("AdamW", dict(state_format="int8", max_grad_norm=1.0, skip_nonfinite=True)),
    ("Lamb", {}),
    ("CAME", {}),
    ("Muon", {}),
    ("Prodigy", {}),
    ("AdamW", EXTRAS),
]


def start(name, **options):
    params = weights(SHAPES, device="cuda")
    lr = torch.tensor(1e-2, device="cuda")
    return params, lr, build(name, params, lr=lr, **options)


def gradients(steps):
    params, result = weights(SHAPES, device="cuda"), []
    for step in range(steps):
        set_gradients(params, step)
        result.append([p.grad for p in params])
    return result


def step_with(optimizer, params, grads):
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad
    optimizer.step()


def plainly(name, options, all_grads, decay=1.0):
    params, lr, optimizer = start(name, **options)
    for grads in all_grads:
        step_with(optimizer, params, grads)
        lr.mul_(decay)
        torch.cuda.synchronize()
    return snapshot(optimizer)


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def hold_up_the_stream():
    torch.cuda._sleep(500_000_000)


def test_auto_picks_triton_and_keeps_it():
    plainly("AdamW", {}, gradients(1))
    assert "triton" in fusestep.backends.choose("auto", torch.device("cuda"))


@pytest.mark.parametrize("name", fusestep.names())
def test_no_step_waits_for_the_device(name):
    params, all_grads = weights(SHAPES, device="cuda"), gradients(3)
    optimizer = build(name, params, max_grad_norm=1.0, skip_nonfinite=True)
    with no_waits():
        for grads in all_grads:
            step_with(optimizer, params, grads)
    assert not optimizer.step_skipped


@pytest.mark.parametrize("skips", [dict(skip_spikes=6.0), dict(skip_nonfinite="weight")])
def test_norms_skips_and_their_warning_do_not_wait(skips):
    params, (grads,) = weights(SHAPES, device="cuda"), gradients(1)
    optimizer = build("AdamW", params, track_norms=True, max_grad_norm_per_weight=1.0, **skips)
    grads[1][5, 5] = math.nan
    with pytest.warns(RuntimeWarning, match="not finite for parameter 1 "):
        for _ in range(8):
            with no_waits():
                for _ in range(10):
                    step_with(optimizer, params, grads)
            torch.cuda.synchronize()
    assert optimizer.norms.grad.isnan().nonzero().tolist() == [[1]] and not optimizer.norms.update[1]


def test_loss_scaling_does_not_wait_even_to_skip():
    (params, _, optimizer), (good, bad) = start("AdamW"), gradients(2)
    scaler = fusestep.amp.GradScaler("cuda", init_scale=1.0)
    scaler.scale(torch.ones((), device="cuda"))
    bad[1][5, 5] = math.nan
    with no_waits():
        for grads in (good, bad):
            for p, grad in zip(params, grads, strict=True):
                p.grad = grad
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 0.5
    assert snapshot(optimizer) == plainly("AdamW", {}, [good])


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_lagging_side_stream_gives_the_same_bits(name, options):
    (params, _, optimizer), all_grads, side = start(name, **options), gradients(5), torch.cuda.Stream()
    step_with(optimizer, params, all_grads[0])
    late = [[torch.full_like(x, math.nan) for x in grads] for grads in all_grads[1:]]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        hold_up_the_stream()
        for targets, grads in zip(late, all_grads[1:], strict=True):
            torch._foreach_copy_(targets, grads)  # a kernel on another stream would see NaN
            step_with(optimizer, params, targets)
    torch.cuda.synchronize()
    assert snapshot(optimizer) == plainly(name, options, all_grads)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_captured_step_replays_with_a_tensor_lr(name, options):
    (params, lr, optimizer), all_grads = start(name, **options), gradients(6)
    step_with(optimizer, params, all_grads[0])
    static, graph = [torch.empty_like(p) for p in params], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the gradients are allocated inside, as backward's would be
        step_with(optimizer, params, [x.clone() for x in static])
    for step, grads in enumerate(all_grads[1:]):
        lr.mul_(0.5)
        if step == 2:
            step_with(optimizer, params, grads)
            # Neither dropping the plans nor reusing free memory may harm the graph.
            optimizer.__setstate__(optimizer.__getstate__())
            gc.collect()
            litter = [torch.full((2**n,), -1, device="cuda") for n in range(18) for _ in range(4)]
            litter += [torch.full((2**n,), -1).pin_memory() for n in range(10)]
        else:
            torch._foreach_copy_(static, grads)
            graph.replay()
    assert snapshot(optimizer) == plainly(name, options, all_grads, decay=0.5)


def test_capturing_the_first_step_is_refused():
    (params, _, optimizer), (grads,) = start("AdamW"), gradients(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="before the capture"):
        step_with(optimizer, params, grads)
    assert not any(optimizer.state.values())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_optimizer_spans_devices():
    results = []
    for devices in (("cuda:0", "cuda:0", "cuda:0"), ("cuda:1", "cuda:0", "cuda:1")):
        params = [weights([shape], device=where)[0] for shape, where in zip(SHAPES, devices, strict=True)]
        optimizer = build("Lamb", params)
        for step in range(3):
            set_gradients(params, step)
            optimizer.step()
        results.append([p.detach().cpu() for p in params])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "CAME", "AdamP"])
def test_large_reductions_are_right_and_repeat_bit_for_bit(name):
    shapes = [(2050, 4352), (5000, 16), (300, 64, 3, 3)]
    assert_agrees(name, shapes, "cuda")
    assert snapshot(trained(name, shapes, "cuda")) == snapshot(trained(name, shapes, "cuda"))


@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), [*FORMATS, (BF16, "master32", "int4")])
def test_large_tensors_in_every_format(dtype, weight_format, state_format):
    options = dict(weight_format=weight_format, state_format=state_format)
    assert_agrees("AdamW", [(1024, 2048), (700, 1030)], "cuda", 1e-3, dtype, steps=4, **options)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("name", "options"), [*CASES, ("SOAP", {}), ("AdamW", dict(state_format="int4"))])
def test_offloaded_state_gives_the_same_bits_however_the_device_lags(name, options, backend):
    options, all_grads = options | {"backend": backend}, gradients(3)
    params, _, optimizer = start(name, offload_state=True, **options)
    for grads in all_grads:
        hold_up_the_stream()
        step_with(optimizer, params, grads)
    # Read before anything else waits for the device.
    read = [(x, x.clone()) for state in optimizer.state.values() for x in state.values() if x.ndim]
    torch.cuda.synchronize()
    assert all(x.is_pinned() and torch.equal(x, early) for x, early in read)
    assert snapshot(optimizer) == plainly(name, options, all_grads)


def test_offloaded_state_is_never_on_the_device():
    (param,) = weights([(4096, 4096)], BF16, device="cuda")
    param.grad = torch.ones_like(param)
    torch.cuda.reset_peak_memory_stats()
    before, optimizer = torch.cuda.memory_allocated(), build("AdamW", [param], offload_state=True)
    optimizer.step()
    optimizer.load_state_dict(optimizer.torch_state_dict())
    optimizer.state[param]["exp_avg"] = torch.zeros(param.shape)  # not pinned
    optimizer.step()
    optimizer.param_groups[0].update(weight_format="master24", state_format="int8")
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < param.nbytes / 4


def test_capturing_a_step_with_offloaded_state_is_refused():
    (params, _, optimizer), (grads,) = start("AdamW", offload_state=True), gradients(1)
    step_with(optimizer, params, grads)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="offload_state"):
        optimizer.step()
