"""MuSGD against values that ultralytics 8.4.190 has computed. test_peers.py has the rest, by the formula."""

import json
from pathlib import Path

import musgd_formula
import pytest
import torch
from helpers import movement_error, snapshot, train, weights

import fusestep

# A tall and a wide matrix, kernels whose last two sizes differ either way, and a vector.
SHAPES = [(9, 4), (3, 8), (4, 2, 3, 1), (3, 2, 1, 3), (5,)]
RUNS = {
    "as its trainer builds it": (
        dict(momentum=0.9, nesterov=True, weight_decay=5e-4, muon=0.2, sgd=1.0),
        1.0,
    ),
    "Muon alone": (dict(momentum=0.8, muon=1.0, sgd=0.0), 1.0),
    "gradients near the epsilon": (dict(lr=1.0, momentum=0.8, nesterov=True), 1e-7),
    "decay after Muon's step": (dict(lr=0.5, momentum=0.5, weight_decay=1.5), 1e-3),
}


def pattern(shape, offset):
    """Numbers that depend on no random generator."""
    places = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((places + offset) ** 2 * 0.7).sin().float().view(shape)


def run(cls, options, scale):
    params = [torch.nn.Parameter(0.1 * pattern(shape, 100)) for shape in SHAPES]
    optimizer = cls(
        [{"params": params[:4], "use_muon": True}, {"params": params[4:]}], **{"lr": 0.05} | options
    )
    for step in range(4):
        for p in params:
            p.grad = scale * pattern(p.shape, 11 * step)
        optimizer.step()
    return params


@pytest.mark.parametrize("cls", [fusestep.MuSGD, musgd_formula.MuSGD], ids=["ours", "formula"])
@pytest.mark.parametrize("name", RUNS)
def test_it_equals_the_recorded_run(name, cls):
    recorded = json.loads(Path(__file__).with_name("musgd_runs.json").read_text())[name]
    for p, values in zip(run(cls, *RUNS[name]), recorded, strict=True):
        error = movement_error([p], [torch.tensor(values).view(p.shape)], [0.1 * pattern(p.shape, 100)])
        assert error < (2**-6 if p.ndim > 1 else 1e-5), p.shape


def test_a_group_without_muon_is_torchs_sgd():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    options = dict(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1)
    train(fusestep.MuSGD(ours, **options), ours, 5)
    train(torch.optim.SGD(theirs, **options), theirs, 5)
    assert movement_error(ours, theirs, weights(SHAPES)) < 1e-6


def test_the_two_shares_can_be_set_as_attributes():
    first, second = weights(SHAPES[:1]), weights(SHAPES[:1])
    built, assigned = (
        fusestep.MuSGD(first, use_muon=True, muon=0.2, sgd=1.0),
        fusestep.MuSGD(second, use_muon=True),
    )
    assigned.muon, assigned.sgd = 0.2, 1.0
    train(built, first, 2), train(assigned, second, 2)
    assert snapshot(built) == snapshot(assigned) and assigned.muon == 0.2


def test_a_stack_moves_as_its_matrices_do():
    (stack,) = weights([(3, 9, 4)])
    matrices, start = [torch.nn.Parameter(x.clone()) for x in stack.detach()], stack.detach().clone()
    train(fusestep.MuSGD([{"params": [stack], "matrix_view": "stack"}], 0.1, use_muon=True), [stack], 1)
    for p, grad in zip(matrices, stack.grad, strict=True):
        p.grad = grad
    musgd_formula.MuSGD(matrices, 0.1, use_muon=True).step()
    assert movement_error(stack, matrices, start) < 2**-6


def test_a_vector_is_refused_where_muon_is_used():
    with pytest.raises(ValueError, match=r"parameter 4.*use_muon=False"):
        fusestep.MuSGD(weights(SHAPES), use_muon=True)
