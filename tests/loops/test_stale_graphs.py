"""Graphs that read a weight after it has moved in backward, where autograd's version check is blind."""

import gc

import pytest
import torch
from loop_models import batch
from random_loops import SAVING
from torch import nn

import fusestep
from fusestep.runtime.in_backward import graphs

STALE = "backward reads parameter .*has already updated"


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
@pytest.mark.parametrize("saving", ["offloaded", "opaque"])
def test_saved_tensor_hooks_do_not_hide_a_moved_weight(saving, graph):
    with pytest.raises(RuntimeError, match=STALE):
        gradient(saving, graph, True)


@pytest.mark.parametrize("graph", ["retained", "earlier"])
def test_a_hook_that_copies_keeps_the_old_weight(graph):
    assert torch.equal(gradient("copied", graph, True), gradient("copied", graph, False))


def test_a_graph_from_after_the_move_raises():
    with pytest.raises(RuntimeError, match=STALE):
        gradient("plain", "later", True)


@pytest.mark.parametrize(("saving", "alias"), [("plain", lambda w: w.data), ("offloaded", torch.detach)])
def test_an_alias_that_the_same_pass_reads_later_raises(saving, alias):
    generator, critic, _optimizer = start()
    with SAVING[saving]():
        loss = critic(generator(batch(0)) * alias(critic[0].weight)[0]).sum()
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=STALE):
        loss.backward()


def test_a_later_pass_may_use_activations_from_before_the_move():
    table, head = nn.Embedding(3, 4), nn.Linear(4, 1)
    optimizer = fusestep.SGD(table.parameters(), lr=0.1)
    optimizer.step_in_backward()
    expected = table.weight.detach().sum(0, keepdim=True)
    with SAVING["opaque"]():
        loss = head(table(torch.arange(3))).sum()
    loss.backward(inputs=[table.weight], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, head.weight)[0], expected)


def test_weights_in_one_buffer_are_told_apart():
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


def test_a_usual_step_walks_no_graph(monkeypatch):
    generator, critic, optimizer = start()
    gc.unfreeze()  # conftest.py has frozen what earlier modules left
    gc.collect()  # other tests leave optimizers in the middle of a step
    monkeypatch.delattr(graphs, "_nodes")
    for step in range(3):
        critic(generator(batch(step))).sum().backward()
        assert optimizer.state_dict()
        optimizer.step()
