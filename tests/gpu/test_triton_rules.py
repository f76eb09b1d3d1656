"""Every optimizer and format on the Triton backend, against the reference, the CPU kernels and torch."""

import importlib.util
import math

import pytest
import sparse_runs
import torch
from helpers import (
    AWKWARD_SHAPES,
    MUONS,
    USUAL,
    build,
    movement_error,
    raw,
    set_gradients,
    snapshot,
    train,
    weights,
)
from random_rules import check_random_rule
from sparse_runs import sparse_run
from triton_runs import BF16, EXTRAS, FORMATS, FP32, FP64, assert_agrees, masters, params_of, trained

import fusestep
from fusestep import rule

pytestmark = pytest.mark.slow  # Triton's interpreter takes seconds for a step


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer_agrees_with_the_reference(name, device):
    # A vector, an empty tensor, and a matrix with a whole chunk and an edge.
    shapes = [(37,), (0, 132), (4, 272)]
    # Muon's products are bf16, and a GPU sums them in another order.
    limit = 3e-2 if name in MUONS and device == "cuda" else 1e-5
    assert_agrees(name, shapes[::2] if name in MUONS else shapes, device, limit)


def test_compact_samples_and_sums_for_the_next_step(device):
    ours, other = (
        trained("ProdigyPlusScheduleFree", [(42, 100)], where, backend, steps=3).param_groups[0]
        for where, backend in ((device, "triton"), ("cpu", "reference"))
    )
    for key in ("d_numerator", "d_denom"):
        assert float(ours[key]) == pytest.approx(other[key], rel=1e-5) != 0


def test_caution_and_the_average(device):
    assert_agrees("AdamW", [(37,), (4, 272)], device, **EXTRAS)


@pytest.mark.parametrize(
    ("name", "dtype", "state_format"), [("AdamW", BF16, "int8"), ("Adafactor", FP32, "fp32")]
)
def test_each_weights_norms_clipping_and_skipping(name, dtype, state_format, device):
    runs = []
    for where, backend in ((device, "triton"), ("cpu", "reference")):
        params = weights([(37,), (33, 128), (4, 272)], dtype, device=where)
        options = dict(track_norms=True, max_grad_norm_per_weight=9.0, skip_nonfinite="weight")
        optimizer = build(name, params, backend=backend, state_format=state_format, **options)
        set_gradients(params, 0)
        params[2].grad[3, 271] = math.inf
        optimizer.step()
        runs.append([optimizer.norms.grad, optimizer.norms.weight, optimizer.norms.update])
    torch.testing.assert_close(*runs, rtol=1e-6, atol=0, check_device=False)
    assert runs[0][2].bool().tolist() == [True, True, False]


def test_prodigys_step_size_grows_as_on_the_reference(device):
    sizes = []
    for where, backend in ((device, "triton"), ("cpu", "reference")):
        params = weights([(37,), (1100,)], device=where)
        optimizer = build("Prodigy", params, backend=backend)
        for _ in range(3):
            for p in params:
                p.grad = p.detach() - 1
            optimizer.step()
        sizes.append(float(optimizer.param_groups[0]["d"]))
    assert sizes[1] > 2 * USUAL["Prodigy"]["d0"] and sizes[0] == pytest.approx(sizes[1], rel=1e-6)


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "AdamP"])
def test_awkward_shapes_in_one_launch(name, device):
    assert_agrees(name, [*AWKWARD_SHAPES, (0,), (5, 0), (0, 3, 5), (3, 0, 2)], device, steps=1)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Lamb", (2, 8300)),  # a tensor's sum
        ("Adafactor", (260, 3)),  # parts of column sums
        ("Adafactor", (1, 1, 9000)),  # a matrix of one row
        ("Adafactor", (5, 520)),  # parts of row sums
        ("Adafactor", (520, 3, 2)),  # many tiny matrices
        ("SGDP", (2, 4100)),  # row sums that loop along the row
        ("SGDP", (1030, 2)),  # a sum over more rows than one tile of a small pass
    ],
)
def test_reductions_span_tiles(name, shape, device):
    assert_agrees(name, [shape], device, steps=1)


@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), FORMATS)
def test_every_format_has_the_bits_of_the_cpu_kernels(dtype, weight_format, state_format, device):
    # Rows of whole blocks, which run as one; and rows that end in a part of a block.
    shapes = [(33, 128), (16, 272)] if state_format != "fp32" else [(4, 272)]
    options = dict(dtype=dtype, weight_format=weight_format, state_format=state_format)
    ours = snapshot(trained("AdamW", shapes, device, **options))
    for backend in ("reference", "llvm") if importlib.util.find_spec("llvmlite") else ("reference",):
        assert ours == snapshot(trained("AdamW", shapes, "cpu", backend, **options)), backend


def test_narrow_rows_of_blocks_and_noise_in_tiny_matrices(device):
    for name, shape, state_format in (("AdamW", (125, 33), "int4"), ("CAME", (460, 3, 3), "bf16")):
        assert_agrees(name, [shape], device, 1e-3, steps=1, state_format=state_format)


@pytest.mark.parametrize("dtype", [FP64, torch.complex64])
def test_other_dtypes(dtype, device):
    assert_agrees("AdamW", [(1100,)], device, 1e-13 if dtype == FP64 else 1e-5, dtype)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_agrees_with_torch(name, device):
    shapes = [(37,), (4, 272)]
    theirs = weights(shapes)
    train(getattr(torch.optim, name)(theirs, **USUAL[name]), theirs, 2)
    assert movement_error(params_of(trained(name, shapes, device)), theirs, weights(shapes)) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_random_rules(seed, device):
    check_random_rule(seed, "triton", device, largest=5_000)


def apply(function, x, y, device, dtype):
    """A rule's function of a weight and its gradient."""

    class Apply(fusestep.Optimizer):
        @staticmethod
        def rule(w, g, state, h):
            return function(w, g)

    w = torch.tensor(x, dtype=dtype, device=device)
    w.grad = torch.tensor(y, dtype=dtype, device=device)
    Apply([w], {}, backend="triton").step()
    return w.cpu()


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_special_values(dtype, device):
    tiny = torch.finfo(dtype).tiny / 4
    values = [0.0, -0.0, 1.0, -1.0, -2.0, 3.0, 0.5, 0.1, tiny, math.inf, -math.inf, math.nan]
    x, y = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T
    exact = {
        "neg": (lambda w, g: -w, -x),
        "constant": (lambda w, g: w * 0.1, x * torch.tensor(0.1, dtype=dtype)),
        "div": (lambda w, g: w / g, x / y),
        "sqrt": (lambda w, g: rule.sqrt(w), x.new_tensor([math.sqrt(v) if v >= 0 else math.nan for v in x])),
        "unfused": (lambda w, g: w * w - g * g, x * x - y * y),
    }
    for name, (function, expected) in exact.items():
        found = apply(function, x.tolist(), y.tolist(), device, dtype)
        assert raw(found.nan_to_num(7)) == raw(expected.nan_to_num(7)), name
        assert torch.equal(found.isinf(), expected.isinf()), name
    found = apply(lambda w, g: w**g, x.tolist(), y.tolist(), device, dtype)
    torch.testing.assert_close(found, x**y, rtol=4 * torch.finfo(dtype).eps, atol=tiny / 64, equal_nan=True)


@pytest.mark.parametrize("per", ["row", "column", "tensor"])
def test_a_maximum_passes_nan_on_and_ignores_the_padding(per, device):
    g = -1 - torch.rand(3, 260, generator=torch.Generator().manual_seed(0))
    for spoilt in (False, True):
        g[1, 258] = math.nan if spoilt else -5
        found = apply(lambda w, g: w + rule.amax(g, per), [[0] * 260] * 3, g.tolist(), device, FP32)
        expected = g.amax({"row": 1, "column": 0, "tensor": (0, 1)}[per], keepdim=True).expand_as(g)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_norm_of_huge_16_bit_gradients_does_not_overflow(device):
    params = weights([(2100,)], BF16, device=device)
    optimizer = fusestep.SGD(params, lr=1, max_grad_norm=1, backend="triton")
    train(optimizer, params, 1, scale=1e30)
    assert optimizer.grad_norm.item() == pytest.approx(params[0].grad.double().norm().item(), rel=1e-12)


def assert_sparse_agrees(name, shapes, device, dtype=FP32, **options):
    ours, theirs = (
        sparse_run(fusestep.create(name, weights(shapes, dtype, device=where), backend=backend, **options), 4)
        for where, backend in ((device, "triton"), ("cpu", "reference"))
    )
    assert movement_error(masters(ours), masters(theirs), weights(shapes, dtype)) < 1e-5


@pytest.mark.parametrize("name", sparse_runs.OPTIONS)
def test_sparse_gradients(name, device):
    assert_sparse_agrees(name, [(50, 64), (30, 131), (41,)], device, **sparse_runs.OPTIONS[name])


@pytest.mark.parametrize(("dtype", "weight_format", "state_format"), sparse_runs.FORMATS)
def test_sparse_gradients_in_every_format(dtype, weight_format, state_format, device):
    options = dict(weight_format=weight_format, state_format=state_format)
    assert_sparse_agrees("SparseAdam", [(100, 45)], device, dtype, **options)


def test_sparse_gradients_that_mark_their_entries(device):
    assert_sparse_agrees("SparseAdam", [(100, 45)], device, state_format="int8", ema_decay=0.9)


@pytest.mark.parametrize(
    ("name", "options"), [("RowWiseAdagrad", {}), ("SparseAdam", {"state_format": "int4"})]
)
def test_kernels_that_pick_rows_pass_their_trial(name, options, device_with_trials):
    assert_sparse_agrees(name, [(40, 130)], device_with_trials, **options)
