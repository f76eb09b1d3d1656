"""Graphs that read a weight after it has moved in backward, where autograd's version check is blind."""

import pytest
import torch
from loop_models import batch
from random_loops import SAVING
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep import _torch

STALE = "backward reads parameter .*has already updated"
if not _torch.shows_saved_tensors():  # there autograd's version check may come first
    STALE += "|modified by an inplace operation"
WAITS = "leaves parameter .* to step.*shares its memory"


def start(in_backward=True):
    torch.manual_seed(0)
    generator, critic = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 8, bias=False), nn.Tanh())
    optimizer = fusestep.SGD(critic.parameters(), lr=0.1)
    if in_backward:
        optimizer.step_in_backward()
    return generator, critic, optimizer


def gradient(saving, graph, in_backward):
    generator, critic, optimizer = start(in_backward)

    def score():
        with SAVING[saving]():
            return critic(generator(batch(0))).sum()

    first = score()
    second = first if graph == "retained" else score()
    first.backward(inputs=list(critic.parameters()), retain_graph=graph == "retained")
    (found,) = torch.autograd.grad(score() if graph == "later" else second, generator.weight)
    optimizer.step()
    return found


@pytest.mark.parametrize("graph", ["retained", "earlier", "later"])
@pytest.mark.parametrize("saving", ["plain", "offloaded", "opaque"])
def test_a_weight_that_another_graph_has_saved_waits_for_step(saving, graph):
    with pytest.warns(UserWarning, match=WAITS):
        assert torch.equal(gradient(saving, graph, True), gradient(saving, graph, False))


@pytest.mark.parametrize("graph", ["retained", "earlier", "later"])
@pytest.mark.parametrize("saving", ["plain", "offloaded", "opaque", "copied"])
def test_saved_tensor_hooks_do_not_hide_a_moved_weight(saving, graph):
    """A norm saves the weight itself, and no view of it."""
    x, critic = torch.randn(4, 8, requires_grad=True), nn.LayerNorm(8)
    optimizer = fusestep.SGD(critic.parameters(), lr=0.1)
    optimizer.step_in_backward()

    def score():
        with SAVING[saving]():
            return critic(x).sin().sum()

    first = score()
    second = first if graph == "retained" else score()
    first.backward(inputs=list(critic.parameters()), retain_graph=graph == "retained")
    with pytest.raises(RuntimeError, match=STALE):
        torch.autograd.grad(score() if graph == "later" else second, x)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_graph_from_after_the_move_raises(frozen):
    generator, critic, _optimizer = start()
    critic(batch(0)).sum().backward()
    critic.requires_grad_(not frozen)
    with pytest.raises(RuntimeError, match=STALE):
        torch.autograd.grad(critic(generator(batch(0))).sum(), generator.weight)


def test_a_later_pass_through_other_weights_is_left_alone():
    generator, critic, optimizer = start()
    critic(batch(0)).sum().backward()
    generator(batch(0)).sum().backward()
    optimizer.step()
    assert generator.bias.grad.tolist() == [4] * 64


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, box):
        ctx.box = box
        return x * box[0][0]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.box[0][0], None


READERS = {
    "autograd": lambda x, alias: x * alias[0],
    "function": lambda x, alias: Product.apply(x, [alias]),
    "reentrant": lambda x, alias: checkpoint(lambda y: (y * alias[0]).sin(), x, use_reentrant=True),
    "checkpoint": lambda x, alias: checkpoint(lambda y: (y * alias[0]).sin(), x, use_reentrant=False),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("saving", "alias"), [("plain", lambda w: w.data), ("opaque", torch.detach)])
def test_an_alias_that_the_same_pass_reads_later_has_the_old_values(saving, alias, reader):
    def run(in_backward):
        generator, critic, optimizer = start(in_backward)
        with SAVING[saving]():
            loss = critic(READERS[reader](generator(batch(0)), alias(critic[0].weight))).sum()
        loss.backward()
        optimizer.step()
        return generator.weight.grad.tolist(), critic[0].weight.tolist()

    with pytest.warns(UserWarning, match=WAITS):
        assert run(True) == run(False)


def test_a_function_that_reads_the_weight_itself_in_backward_raises():
    generator, critic, _optimizer = start()
    loss = critic(Product.apply(generator(batch(0)), [critic[0].weight])).sum()
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="has already updated"):
        loss.backward()
    assert type(critic[0].weight) is nn.Parameter


@pytest.mark.filterwarnings(f"ignore:.*{WAITS}")
def test_weights_in_one_buffer_step_as_usual():
    results = []
    for in_backward in (True, False):
        flat = torch.linspace(-1, 1, 8)
        params = [nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))]
        params[0].data, params[1].data = flat[:4], flat[4:]
        optimizer = fusestep.SGD(params, lr=0.1)
        if in_backward:
            optimizer.step_in_backward()
        with SAVING["offloaded"]():
            (params[0].sin() * params[1]).sum().backward()
        optimizer.step()
        results.append(flat.tolist())
    assert results[0] == results[1]
