"""TinyMatrices of tiny matrices, which the CPU's kernels take one to a lane."""

import pytest
import torch
from helpers import USUAL, build, movement_error, peer, planned, snapshot, train, weights
from random_rules import check_random_rule

import fusestep
from fusestep import rule

STACKS = [(40, 9, 1, 1), (7, 11, 3, 3), (16, 1, 5), (37, 15, 2), (3, 6, 7, 7), (2100, 3, 3)]
SHORT_ROWS = [(70, 1, 3, 3), (2100, 8), (16, 15), (33, 1)]
CASES = [
    *((name, STACKS) for name in ("Adafactor", "CAME", "TransformersAdafactor")),
    *((name, SHORT_ROWS) for name in ("AdamP", "SGDP", "RowWiseAdagrad")),
]


@pytest.mark.parametrize(("name", "shapes"), CASES)
@pytest.mark.slow
def test_they_run_across_the_stack_and_equal_the_peer(name, shapes):
    ours, theirs = weights(shapes), weights(shapes)
    optimizer = build(name, ours)
    assert all(plan.fitted(plan.program(torch.float32), "llvm").lanes for _, plan in planned(optimizer)[1])
    train(optimizer, ours, 5)
    train(peer(name)(theirs, **USUAL[name]), theirs, 5)
    for each in zip(ours, theirs, weights(shapes), strict=True):
        assert movement_error(*([x] for x in each)) < 1e-5, each[0].shape


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_rules(seed):
    shapes = [[(17, 3, 3), (2500, 2, 4)], [(5, 7, 1, 1), (19, 2, 1, 5)], [(50, 7), (6000, 3)]][seed % 3]
    check_random_rule(seed, "llvm", shapes=shapes)


@pytest.mark.parametrize(("name", "shapes"), [CASES[1], CASES[3]])
def test_rounding_noise_is_the_references_on_any_number_of_threads(name, shapes, threads):
    shapes, runs = [shapes[1], (30_000, *shapes[1][-2:][name == "AdamP" :])], []
    for backend, count in (("llvm", 1), ("llvm", 3), ("reference", 1)):
        threads(count)
        params = weights(shapes, torch.bfloat16)
        runs.append(build(name, params, backend=backend, weight_format="stochastic", state_format="bf16"))
        train(runs[-1], params, 2)
    assert snapshot(runs[0]) == snapshot(runs[1])
    ours, theirs = (each.param_groups[0]["params"][1] for each in runs[1:])
    assert (ours != theirs).float().mean() < 1e-3  # other noise would change a third of them


class UnitRows(fusestep.Optimizer):
    @staticmethod
    def rule(w, g, state, h):
        return w / rule.norm(w, "row")


def test_a_rows_norm_keeps_its_range_where_its_square_is_beyond_fp32():
    sizes = torch.tensor([10.0**n for n in range(-36, 37, 3)])[:, None, None]
    p = torch.randn(len(sizes), 2, 3, generator=torch.Generator().manual_seed(0)) * sizes
    wanted, p.grad = torch.nn.functional.normalize(p.double(), dim=2, eps=0), torch.zeros_like(p)
    UnitRows([p], {}).step()
    torch.testing.assert_close(p.double(), wanted, rtol=4e-7, atol=0)
