"""Level O2, and PaddlePaddle's test of `minimize` with and without it."""

import copy
import pickle

import pytest
import torch
from helpers import build, raw, set_gradients, snapshot, train
from torch import nn

import fusestep
from fusestep.amp import decorate


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(70, 64), nn.BatchNorm1d(64), nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 3)
    )


def dtypes(model):
    return [layer.weight.dtype for layer in model]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Rprop", "ASGD", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_run_goes_on_with_the_bits_of_the_fp32_run(name, steps_before):
    model, twin = small_model(), small_model()
    params, wide = list(model.parameters()), list(twin.parameters())
    options = {"dampening": 0.3} if name == "SGD" else {}
    optimizer, fp32 = build(name, params, **options), build(name, wide, **options)
    train(optimizer, params, steps_before)
    train(fp32, wide, steps_before)
    assert decorate(model, optimizer) == (model, optimizer)
    assert all(p is q and optimizer.state[p] for p, q in zip(params, model.parameters(), strict=True))
    assert all(p.grad is None or p.grad.dtype == p.dtype for p in params)
    for step in range(3):
        assert [raw(optimizer.master_weight(p)) for p in params] == list(map(raw, wide))
        set_gradients(params, step)
        for p, q in zip(params, wide, strict=True):
            q.grad = p.grad.float()
        for each in (optimizer, fp32):
            each.param_groups[0]["lr"] = 3e-3  # as a scheduler made after the cast would
            each.step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kept", [lambda m: "2", lambda m: ["2"], lambda m: [m[2]]])
def test_norms_and_named_modules_stay_fp32(dtype, kept):
    model, x = small_model(), torch.randn(16, 70)
    expected = small_model()(x)
    decorate(model, fusestep.AdamW(model.parameters()), dtype, kept(model))
    assert dtypes(model) == [dtype, torch.float32, torch.float32, torch.float32, dtype]
    assert (model[1].running_mean.dtype, model[1].num_batches_tracked.dtype) == (torch.float32, torch.int64)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(input=x), expected.to(dtype), atol=0.05, rtol=0)


def test_a_second_call_replaces_the_first_and_loses_nothing():
    model = small_model()
    optimizer = fusestep.AdamW(model.parameters())
    decorate(model, optimizer, keep_fp32="4")
    decorate(model, optimizer, keep_fp32=nn.Linear)
    assert list(map(raw, model.parameters())) == list(map(raw, small_model().parameters()))
    decorate(model, optimizer, torch.float16)
    assert model(torch.randn(4, 70)).dtype == torch.float16


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.head.weight = self.table.weight
        self.register_buffer("offset", torch.randn(8))

    def forward(self, tokens, log):
        log.append(tokens.dtype)
        return self.head(self.layers[1](self.layers[0](self.table(tokens) + self.offset)))


def test_tied_weights_buffers_containers_and_two_optimizers():
    model, log = Tied(), []
    table, bias = model.table.weight.detach().clone(), model.head.bias.detach().clone()
    optimizers = [fusestep.SGD(model.table.parameters()), fusestep.AdamW([model.head.bias])]
    decorate(model, optimizers, keep_fp32="layers")
    assert model(torch.arange(9), log).dtype == model.offset.dtype == torch.bfloat16
    assert log == [torch.int64] and model.head.weight is model.table.weight
    assert torch.equal(optimizers[0].master_weight(model.head.weight), table)
    assert torch.equal(optimizers[1].master_weight(model.head.bias), bias)


@pytest.mark.parametrize(
    "options, error, message",
    [
        (dict(dtype=torch.float32), ValueError, "Invalid dtype"),
        (dict(keep_fp32=["nope"]), ValueError, "not a module of the model"),
        (dict(keep_fp32=[3]), TypeError, "keep_fp32"),
        (dict(keep_fp32="head"), ValueError, "tied to"),
        (dict(dtype=torch.float16), ValueError, "'head.bias' has values too large"),
        (dict(optimizer=torch.optim.SGD([torch.ones(1)])), TypeError, "needs a fusestep optimizer"),
    ],
)
def test_a_refusal_changes_nothing(options, error, message):
    model = Tied()
    model.head.bias.data[0] = 1e5
    optimizer = fusestep.AdamW(model.parameters())
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        decorate(model, **{"optimizer": optimizer} | options)
    assert snapshot(optimizer) == before and model.offset.dtype == torch.float32
    seen = []
    model.forward = seen.append
    model(torch.ones(1))
    assert seen[0].dtype == torch.float32


@pytest.mark.parametrize("format, bound", [("master24", 2**-15), ("stochastic", 2**-8), ("nearest", 2**-8)])
def test_the_other_weight_formats_keep_what_they_can(format, bound):
    model = nn.Conv2d(8, 64, 3).to(memory_format=torch.channels_last)
    before = model.weight.detach().clone()
    optimizer = fusestep.AdamW(model.parameters(), weight_format=format, state_format="int8", backend="llvm")
    decorate(model, optimizer)
    assert model.weight.stride() == before.stride()
    assert ((optimizer.master_weight(model.weight) - before).abs() <= bound * before.abs()).all()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.unused = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        return (self.left if x.mean() > 0 else self.right)(self.first(x))


@pytest.mark.parametrize("o2", [False, True])
def test_paddle_only_parameters_with_gradients_move_or_are_returned(o2):
    torch.manual_seed(0)
    model = Branching()
    twin = copy.deepcopy(model)

    def groups(module, option, first, second):
        params = list(module.parameters())
        return [{"params": params[::2], option: first}, {"params": params[1::2], option: second}]

    optimizer = fusestep.AdamW(groups(model, "lr_multiplier", 1, 2), lr=0.01, apply_lr_multiplier=True)
    peer = torch.optim.AdamW(groups(twin, "lr", 0.01, 0.02))
    if o2:
        decorate(model, optimizer)
    for step in range(6):
        model.first.bias.requires_grad_(step < 3)
        before = {p: optimizer.master_weight(p) for p in model.parameters()}
        pairs = dict(optimizer.minimize(model(torch.randn(4, 6) + (3 if step % 2 else -3)).square().mean()))
        branch = model.left if step % 2 else model.right
        expected = {p for p in (*model.first.parameters(), *branch.parameters()) if p.requires_grad}
        assert (
            set(pairs)
            == expected
            == {p for p in before if not torch.equal(optimizer.master_weight(p), before[p])}
        )
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            assert p.grad is None
            q.grad = pairs[p].float() if p in pairs else None
        peer.step()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(optimizer.master_weight(p), q.detach(), atol=3e-7, rtol=0)
