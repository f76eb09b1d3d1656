"""The torch_npu classes, against their published values, their peers and their formulas."""

import math
import pickle

import pytest
import torch
from helpers import movement_error, peer, raw, set_gradients, train, weights

from fusestep.compat import torch_npu

SHAPES = [(13, 17), (37,)]
PUBLISHED = {
    "AdamP": (dict(lr=2e-3, eps=1e-5, weight_decay=0.05), [14.885, 65.714, 14.882, 65.75, 104.615, 152.75]),
    "BertAdam": (
        dict(lr=0.01, warmup=0.1, t_total=20, max_grad_norm=-1),
        [12.982, 61.537, 13.023, 61.5625, 99.305, 146.125],
    ),
    "Lamb": (dict(lr=0.01, eps=1e-5), [13.407, 62.683, 13.414, 62.625, 101.258, 149.0]),
    "RMSpropTF": (dict(lr=0.01, eps=1e-3, weight_decay=1e-5), [14.9797, 65.911, 15.0, 66.0, 104.8588, 153.0]),
}


def npu(name, params, **options):
    return getattr(torch_npu, f"NpuFused{name}")(params, **options)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_published_sums(name, backend):
    options, sums = PUBLISHED[name]
    kinds = [(2, False), (4, False), (2, True), (4, True), (5, False), (6, True), (2, False)]
    values = [torch.arange(rows * 3.0).reshape(rows, 3) for rows, _ in kinds]
    params = [torch.nn.Parameter(x.half() if half else x) for x, (_, half) in zip(values, kinds, strict=True)]
    optimizer = npu(name, params, backend=backend, **options)
    for p in params[:6]:
        p.grad = p.detach() / 100
    for _ in range(10):
        optimizer.step()
    for p, expected in zip(params, sums, strict=False):
        assert p.sum().item() == pytest.approx(expected, rel=5e-3 if p.dtype == torch.float16 else 1e-4)
    assert params[6].sum() == 15


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adadelta", "RMSprop", "AdamP", "RMSpropTF"])
def test_classes_equal_their_peers(name):
    ours, theirs = weights(SHAPES), weights(SHAPES)
    train(npu(name, ours, lr=0.1, weight_decay=0.1), ours, 5)
    train(peer(name)(theirs, lr=0.1, weight_decay=0.1), theirs, 5)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-5


@pytest.mark.parametrize("adam, clip", [(False, False), (True, False), (True, True)])
def test_lamb_follows_its_formula(adam, clip):
    p = torch.nn.Parameter(torch.linspace(-3, 3, 200))  # its norm is over 10
    initial = p.detach().double()
    w, m, v = initial, 0, 0
    optimizer = npu("Lamb", [p], lr=0.1, weight_decay=0.1, adam=adam, use_global_grad_norm=clip)
    for step in range(4):
        train(optimizer, [p], 1, first=step, scale=step + 1)
        g = p.grad.double() / (p.grad.norm() if clip else 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (v.sqrt() + 1e-6) + 0.1 * w
        w = w - 0.1 * (1 if adam else min(w.norm(), 10) / u.norm()) * u
    assert movement_error([p], [w], [initial]) < 1e-5


def test_rmsprop_tf_decays_without_the_learning_rate():
    p = torch.nn.Parameter(torch.ones(5))
    train(npu("RMSpropTF", [p], lr=0.01, weight_decay=0.25, decoupled_decay=True), [p], 2, scale=0)
    assert (p == 0.75**2).all()


@pytest.mark.parametrize("name", [name[8:] for name in torch_npu.__all__ if name.startswith("NpuFused")])
def test_what_all_classes_share(name):
    params = weights(SHAPES)
    optimizer = npu(name, params, lr=0.1)
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["weight_format"] == "nearest"
    assert npu(name, params, lr=0.1, weight_format="master32").defaults["weight_format"] == "master32"
    for order in (2, math.inf):
        set_gradients(params, 0)
        before = torch.cat([p.grad.flatten() for p in params])
        assert optimizer.clip_grad_norm_fused_(0.5, order).item() == pytest.approx(before.norm(order).item())
        torch.testing.assert_close(params[1].grad, before[-37:] * 0.5 / before.norm(order))
    optimizer.zero_grad()
    assert not any(p.grad.any() for p in params)


def test_fp16_adam_stays_finite_where_epsilon_would_underflow():
    params = weights(SHAPES, torch.float16)
    train(npu("Adam", params), params, 2, scale=0)
    assert list(map(raw, params)) == list(map(raw, weights(SHAPES, torch.float16)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_scaler_and_autocast_take_no_device(dynamic):
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = torch.nn.Linear(4, 2, device=device)
    optimizer, scaler = (
        npu("SGD", model.parameters(), lr=0.1),
        torch_npu.GradScaler(8.0, 2.0, 0.5, 1, dynamic),
    )
    before = model.bias.detach().clone()
    with torch_npu.autocast():
        output = model(torch.ones(1, 4, device=device))
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (output.dtype, scaler.get_scale()) == (torch.float16, 16 if dynamic else 8)
    torch.testing.assert_close(model.bias.detach(), before - 0.1)
