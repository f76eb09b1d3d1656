"""Our GradScaler and torch's, against torch's scaler with torch's optimizers."""

import copy
import pickle
import types

import pytest
import torch
from helpers import build, give_gradient, movement_error, raw, set_gradients, snapshot, train, weights
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fusestep
from fusestep.amp import GradScaler

SHAPES = [(13, 17), (37,)]
SPOILED = {0: float("inf"), 4: float("nan"), 5: -float("inf")}


def scaled_step(scaler, optimizers, params, step, spoil=None, unscale=False):
    set_gradients(params, step, scaler.scale(torch.ones(())).item() / 8)
    if spoil is not None:
        params[0].grad.view(-1)[-1] = spoil
    for optimizer in optimizers:
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("kind", [GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_overflow_skips_the_step_and_halves_the_scale_as_in_torch(kind, unscale, backend):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    options = dict(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1)
    optimizer, peer = fusestep.SGD(ours, backend=backend, **options), torch.optim.SGD(theirs, **options)
    scaler, oracle = (each("cpu", 1000.0, growth_interval=3) for each in (kind, torch.amp.GradScaler))
    for step in range(10):
        before = snapshot(optimizer)
        scaled_step(scaler, [optimizer], ours, step, SPOILED.get(step), unscale)
        scaled_step(oracle, [peer], theirs, step, SPOILED.get(step))
        assert scaler.get_scale() == oracle.get_scale()
        assert (snapshot(optimizer) == before) == (step in SPOILED)
        assert optimizer.step_skipped == (step in SPOILED and kind is GradScaler)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-6


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon", "SGD"])
def test_fp16_gradients_are_unscaled_in_the_kernel_before_clipping(name):
    ours, plain = weights([(13, 70)], torch.float16), weights([(13, 70)], torch.float16)
    optimizer, unscaled = build(name, ours, max_grad_norm=1.0), build(name, plain, max_grad_norm=1.0)
    scaler = GradScaler("cpu", 1024)
    for step in range(3):
        scaled_step(scaler, [optimizer], ours, step)
        give_gradient(plain[0], ours[0].grad.float() / 1024)  # so `.grad` was not written
        unscaled.step()
        assert optimizer.grad_norm.item() == pytest.approx(plain[0].grad.norm().item(), rel=1e-6)
    masters = [optimizer.master_weight(ours[0])], [unscaled.master_weight(plain[0])]
    assert movement_error(*masters, weights([(13, 70)], torch.float16)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_unscale_writes_the_gradients_once(dtype):
    params = weights(SHAPES, dtype)
    optimizer, scaler = fusestep.SGD(params), GradScaler("cpu", 64.0)
    set_gradients(params, 0, scaler.scale(torch.ones(())).item())
    expected = [raw(p.grad / 64) for p in params]
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="after step"):
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)
    assert [raw(p.grad) for p in params] == expected


@pytest.mark.parametrize("spoiled", [0, 1])
def test_each_optimizer_skips_for_itself_and_the_scale_falls_once(spoiled):
    params, initial = weights(SHAPES), weights(SHAPES)
    optimizers = [fusestep.AdamW(params[:1]), torch.optim.AdamW(params[1:])]
    scaler = GradScaler("cpu", 8.0)
    scaled_step(scaler, optimizers, params[::-1] if spoiled else params, 0, float("inf"))
    assert [torch.equal(*pair) for pair in zip(params, initial, strict=True)] == [not spoiled, bool(spoiled)]
    assert scaler.get_scale() == 4


def test_a_static_scale_stays_and_still_skips():
    params = weights(SHAPES)
    optimizer, scaler = fusestep.AdamW(params), GradScaler("cpu", 10, growth_interval=1, dynamic=False)
    for step in range(7):
        scaled_step(scaler, [optimizer], params, step, SPOILED.get(step))
        assert scaler.get_scale() == 10
    assert optimizer.state[params[0]]["step"] == 4
    scaler.update(20.0)
    assert scaler.get_scale() == 20


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_scalers_checkpoint(dynamic):
    params = weights(SHAPES)
    optimizer, scaler = fusestep.SGD(params), GradScaler("cpu", 8.0, growth_interval=3, dynamic=dynamic)
    for step in range(2):
        scaled_step(scaler, [optimizer], params, step, SPOILED.get(step))
    saved, loaded, torchs = scaler.state_dict(), GradScaler("cpu"), torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="lacks"):
        loaded.load_state_dict({"scale": 2.0, "dynamic": False})
    assert loaded.state_dict() == GradScaler("cpu").state_dict()
    torchs.load_state_dict(saved)
    loaded.load_state_dict(torchs.state_dict())
    assert loaded.state_dict() == saved | {"dynamic": True}
    loaded.load_state_dict(saved)
    assert loaded.state_dict() == pickle.loads(pickle.dumps(scaler)).state_dict() == saved
    assert (saved["scale"], loaded.dynamic) == (4 if dynamic else 8, dynamic)


class Wrapper:
    """As accelerate's: it shares the groups, and has a step of its own."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        self.seen = self.param_groups[0]["params"][0].grad.clone()
        self.optimizer.step()


@pytest.mark.parametrize("unscale", [False, True])
def test_a_wrapper_sees_unscaled_gradients(unscale):
    ours, plain = weights(SHAPES), weights(SHAPES)
    wrapper, scaler = Wrapper(fusestep.SGD(ours)), GradScaler("cpu")
    scaled_step(scaler, [wrapper], ours, 0, float("inf"), unscale)
    scaled_step(scaler, [wrapper], ours, 1, None, unscale)
    train(fusestep.SGD(plain), plain, 1, first=1, scale=1 / 8)
    assert torch.equal(wrapper.seen, plain[0].grad) and list(map(raw, ours)) == list(map(raw, plain))


def test_a_disabled_scaler_steps_plainly_and_a_bad_scale_is_refused():
    ours, plain = weights(SHAPES), weights(SHAPES)
    scaled_step(GradScaler("cpu", enabled=False, dynamic=False), [fusestep.SGD(ours)], ours, 0, unscale=True)
    train(fusestep.SGD(plain), plain, 1, scale=1 / 8)
    assert list(map(raw, ours)) == list(map(raw, plain))
    with pytest.raises(ValueError, match="init_scale"):
        GradScaler("cpu", 0.0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolutional_model_under_autocast_follows_torch(dynamic):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)
    initial, x, y = nn.Sequential(*layers), torch.randn(8, 3, 6, 6), torch.randint(5, (8,))

    def run(kind, scaler):
        model, history = copy.deepcopy(initial), []
        optimizer = kind(model.parameters(), lr=0.02, momentum=0.9)
        for _ in range(20):
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append((loss.item(), scaler.get_scale()))
        return torch.tensor(history).T

    start = 2.0**21 if dynamic else 128.0
    losses, scales = run(fusestep.SGD, GradScaler("cpu", start, dynamic=dynamic))
    their_losses, their_scales = run(torch.optim.SGD, torch.amp.GradScaler("cpu", start))
    torch.testing.assert_close(losses, their_losses, rtol=2e-3, atol=0)  # two steps of fp16
    assert torch.equal(scales, their_scales) and (scales[-1] < start) == dynamic
    assert losses[-1] < losses[0] / 2


def with_a_reader(how, params, lr, read):
    class Reading(fusestep.SGD):
        def step(self, closure=None):
            read()
            return super().step(closure)

    optimizer = (Reading if how == "subclass" else fusestep.SGD)(params, lr=lr)
    if how == "patched":
        optimizer.step = types.MethodType(lambda self: (read(), fusestep.SGD.step(self)), optimizer)
    elif how in ("pre", "post"):
        getattr(optimizer, f"register_step_{how}_hook")(read)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("how", ["pre", "post", "global", "subclass", "patched", None])
def test_code_inside_the_step_sees_unscaled_gradients(how, dtype, request):
    w, seen, small = nn.Parameter(torch.zeros(2, dtype=dtype)), [], 2.0**-26  # which fp16 cannot hold

    def read(*_):
        seen.append(w.grad.tolist())

    if how == "global":
        request.addfinalizer(register_optimizer_step_pre_hook(read).remove)
    lr = 2.0**12  # lifts the small gradient's update into fp16's range; a flushed one would leave 0
    optimizer, scaler = with_a_reader(how, [w], lr, read), GradScaler("cpu", 1024)
    scaler.scale((w.float() * torch.tensor([0.5, small])).sum()).backward()
    address = w.grad.data_ptr()
    scaler.step(optimizer)
    assert seen == ([[0.5, small]] if how else [])
    assert optimizer.master_weight(w).tolist() == [-0.5 * lr, -small * lr]
    assert (w.grad.dtype, w.grad.data_ptr(), w.grad[0]) == (dtype, address, 0.5 if how else 512)


def descend(optimizer, *_):
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.data.sub_(p.grad, alpha=0.1)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("how", ["assigned", "subclass", "pre", "post", "wrapper"])
def test_other_code_that_writes_weights_is_skipped_on_overflow_as_by_torchs_scaler(how, unscale):
    def run(base, scaler):
        params = weights(SHAPES)
        optimizer = inner = (type("Own", (base,), {"step": descend}) if how == "subclass" else base)(params)
        if how == "wrapper":
            optimizer = Wrapper(inner)
        if how in ("assigned", "wrapper"):
            optimizer.step = types.MethodType(descend, optimizer)
        elif how != "subclass":
            getattr(optimizer, f"register_step_{how}_hook")(descend)
        for step in range(7):
            scaled_step(scaler, [optimizer], params, step, SPOILED.get(step), unscale)
            assert base is torch.optim.SGD or inner.step_skipped == (step in SPOILED)
        return params, scaler.get_scale()

    ours, theirs = run(fusestep.SGD, GradScaler("cpu")), run(torch.optim.SGD, torch.amp.GradScaler("cpu"))
    assert movement_error(ours[0], theirs[0], weights(SHAPES)) < 1e-6 and ours[1] == theirs[1]


@pytest.mark.parametrize("steps", [False, True])
def test_no_fp16_gradient_underflows_in_unscale(steps):
    w, small, lr = nn.Parameter(torch.zeros(2).half()), 2.0**-26, 2.0**12  # fp16 cannot hold `small`
    optimizer, scaler = fusestep.SGD([w], lr=lr), GradScaler("cpu", 1024)
    scaler.scale((w.float() * torch.tensor([0.5, small])).sum()).backward()
    scaler.unscale_(optimizer)
    assert w.grad.tolist() == [0.5, small]
    if steps:
        nn.utils.clip_grad_norm_([w], 1.0)
        optimizer.clip_grad_norm_(1.0)
        scaler.step(optimizer)
        assert optimizer.master_weight(w).tolist() == [-0.5 * lr, -small * lr]
    scaler.update()
    assert w.grad.dtype == torch.float16


def test_a_sparse_fp16_gradient_is_unscaled_only_inside_the_step():
    table = nn.Embedding.from_pretrained(torch.zeros(1, 2).half(), freeze=False, sparse=True)
    optimizer, scaler = fusestep.SGD(table.parameters(), lr=2.0**12), GradScaler("cpu", 1024)
    scaler.scale(table(torch.tensor([0])).float().sum() * 2.0**-26).backward()
    with pytest.raises(ValueError, match="would underflow"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert table.weight.tolist() == [[-(2.0**-14)] * 2]


@pytest.mark.parametrize("second", [fusestep.SGD, torch.optim.SGD])
def test_a_gradient_that_two_optimizers_share_is_never_unscaled_twice(second):
    w, scaler = nn.Parameter(torch.zeros(2)), GradScaler("cpu")
    optimizers = fusestep.SGD([w], lr=1), second([w], lr=1)
    scaler.scale(w.sum()).backward()
    for optimizer in optimizers:  # the first leaves `.grad` scaled
        scaler.step(optimizer)
    scaler.update()
    assert w.tolist() == [-2, -2]

    for optimizer in optimizers:  # each has a backward pass of its own
        optimizer.zero_grad()
        scaler.scale(w.sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
    scaler.update()
    assert w.tolist() == [-4, -4]

    w.grad = None
    scaler.scale(w.sum()).backward()
    scaler.unscale_(optimizers[0])
    for action in (scaler.unscale_, scaler.step):
        with pytest.raises(RuntimeError, match="two optimizers share a weight"):
            action(optimizers[1])
    assert (w.tolist(), w.grad.tolist()) == ([-4, -4], [1, 1])
