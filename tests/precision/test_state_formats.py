"""Every state format: its error over all magnitudes, its averages, its size and its memory."""

import pytest
import torch
from helpers import build, movement_error, raw, snapshot, train, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusestep
from fusestep.rule import Slot, limit_rounding

NARROW = ["bf16", "scaled_fp16", "int8", "int4"]
SHAPE = (512, 70)  # each row is two blocks and a part of one


class Remember(fusestep.Optimizer):
    slots = {"signed": Slot("signed"), "twin": Slot("signed"), "square": Slot("square")}

    @staticmethod
    def rule(w, g, state, h):
        state.signed = state.twin = g
        state.square = abs(g)
        return w


def decoded(optimizer):
    return optimizer.torch_state_dict()["state"][0]


def remember(values, format, **options):
    p = torch.nn.Parameter(torch.zeros_like(values))
    p.grad = values
    optimizer = Remember([p], {"lr": 0.0}, state_format=format, **options)
    optimizer.step()
    return optimizer


def all_magnitudes(spread):
    """Rows from subnormal to 2^126, each spread over `spread` powers of two, with zeros among them."""
    generator = torch.Generator().manual_seed(spread)
    exponents = torch.linspace(-140, 126, SHAPE[0])[:, None] - spread * torch.rand(SHAPE, generator=generator)
    return (2 ** exponents.double() * torch.randint(-1, 2, SHAPE, generator=generator)).float()


def block_max(values):
    return torch.cat([x.abs().amax(1, keepdim=True).expand_as(x) for x in values.split(32, 1)], 1).double()


# The error's bound, as shares of the value and of the block's largest value.
BOUNDS = {
    "bf16": {"signed": (2**-7, 0), "square": (2**-7, 0)},
    "scaled_fp16": {"signed": (2**-10, 2**-38), "square": (2**-10, 2**-38)},
    "int8": {"signed": (0, 1.01 / 127), "square": (2**-4, 2**-15.5)},
    "int4": {"signed": (0, 1.01 / 7), "square": (2**-1, 1.5 * 2**-7)},
}


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("spread", [1, 12, 100])
def test_the_error_is_within_one_code_at_every_magnitude(format, spread):
    values = all_magnitudes(spread)
    state = decoded(remember(values, format))
    for slot, exact in (("signed", values), ("square", values.abs())):
        own, shared = BOUNDS[format][slot]
        bound = torch.maximum(own * exact.abs().double(), shared * block_max(values)).clamp(min=2**-102)
        assert ((state[slot].double() - exact).abs() <= bound).all()
        assert (state[slot][values == 0] == 0).all()
        assert (state[slot].sign() * exact.sign() >= 0).all()
    assert (state["square"][values.abs() >= 2**-126] > 0).all()


@pytest.mark.parametrize("format", NARROW)
def test_backends_encode_and_decode_alike(format):
    ours, reference = (remember(all_magnitudes(12), format, backend=each) for each in ("llvm", "reference"))
    assert snapshot(ours) == snapshot(reference)
    assert list(map(raw, decoded(ours).values())) == list(map(raw, decoded(reference).values()))


@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("backend", ["llvm", "reference"])
def test_inf_and_nan_are_not_hidden_and_stay_in_their_block(format, backend):
    values = torch.ones(SHAPE)
    values[0, 3], values[1, 40], values[2, 69] = float("inf"), float("nan"), -float("inf")
    state = decoded(remember(values, format, backend=backend))
    for slot in ("signed", "square"):
        assert not state[slot][~values.isfinite()].isfinite().any()
        assert ((state[slot] - 1).abs() < 0.15)[block_max(values) == 1].all()


@pytest.mark.parametrize("format", NARROW)
def test_rounding_is_unbiased_and_differs_by_slot(format):
    row = torch.rand(SHAPE[1], generator=torch.Generator().manual_seed(0)) * 1.8 - 0.9
    values = (row + 0.1 * row.sign()).expand(SHAPE).contiguous()
    state = decoded(remember(values, format))
    for slot, exact in (("signed", values), ("square", values.abs())):
        own, shared = BOUNDS[format][slot]
        bias = (state[slot].double() - exact).mean(0)
        assert bias.abs().max() < 5 * max(own, shared) / 2 / SHAPE[0] ** 0.5  # five standard errors
    errors = torch.stack([(state[slot] - values).flatten() for slot in ("signed", "twin")])
    assert errors.corrcoef()[0, 1].abs() < 0.05


@pytest.mark.parametrize("format", NARROW)
def test_slow_averages_decay_at_their_true_rate(format):
    """Column 0 of each block stays large, so the others must fall through the codes."""
    (p,) = weights([(512, 64)])
    optimizer = fusestep.Adam([p], betas=(0.999, 0.999), state_format=format)
    saved = optimizer.state_dict()
    saved["state"][0] = {"step": 1, "exp_avg": torch.ones_like(p), "exp_avg_sq": torch.ones_like(p)}
    optimizer.load_state_dict(saved)
    p.grad = torch.zeros_like(p)
    p.grad[:, ::32] = 1
    for _ in range(500):
        optimizer.step()
    for slot in ("exp_avg", "exp_avg_sq"):
        assert decoded(optimizer)[slot][p.grad == 0].mean().item() == pytest.approx(0.999**500, rel=0.015)


@pytest.mark.parametrize("format", NARROW)
def test_a_block_of_huge_tiny_and_zero_gradients(format):
    p = torch.nn.Parameter(torch.ones(64, 64))
    optimizer = fusestep.Adam([p], lr=1e-3, eps=1e-20, state_format=format)
    sizes = torch.tensor([1e6, 1e5, 1e4, 1e3, 1, 1e-6, 1e-12, 0]).repeat(8)
    generator = torch.Generator().manual_seed(0)
    for step in range(200):
        before = p.detach().clone()
        p.grad = sizes * torch.randn(p.shape, generator=generator) * (step < 150)
        optimizer.step()
        assert (p - before).abs().max() < 7.3e-3  # Adam's own worst case, 7.27 lr
    state = decoded(optimizer)
    assert (p[:, sizes == 0] == 1).all()
    assert not state["exp_avg"][:, sizes == 0].any() and not state["exp_avg_sq"][:, sizes == 0].any()
    assert (state["exp_avg_sq"][:, sizes > 0] > 0).all()


@pytest.mark.parametrize("name", fusestep.names())
def test_every_optimizer_follows_its_fp32_run_with_int8_state(name):
    runs = []
    for format in ("int8", "fp32"):
        runs.append(weights([(70, 70)]))
        train(build(name, runs[-1], state_format=format), runs[-1], 20)
    # Lion keeps only a sign, and an error in one flips a whole step.
    assert movement_error(*runs, weights([(70, 70)])) < (0.1 if name == "Lion" else 0.05)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_layout_of_a_weight_does_not_change_its_result(format):
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        p = torch.nn.Parameter(weights([(40, 13, 3, 3)])[0].detach().to(memory_format=layout))
        optimizer = fusestep.AdamW([p], state_format=format)
        train(optimizer, [p], 3)
        results.append((snapshot(optimizer), list(map(raw, decoded(optimizer).values()))))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "shape, key, dtype",
    [
        ((64, 64), "exp_avg_int8", torch.int8),
        ((63, 64), "exp_avg", torch.float32),
        ((65535,), "exp_avg", torch.bfloat16),
        ((65536,), "exp_avg_int8", torch.int8),
        ((1000, 31), "exp_avg", torch.bfloat16),
    ],
)
def test_small_and_thin_weights_keep_wider_state(shape, key, dtype):
    params = weights([shape])
    optimizer = fusestep.AdamW(params, state_format="int8")
    train(optimizer, params, 1)
    assert optimizer.state[params[0]][key].dtype == dtype


@pytest.mark.parametrize("backend", ["llvm", "torch", "reference"])
@pytest.mark.parametrize(("format", "size"), [("scaled_fp16", 4.125), ("int8", 2.125), ("int4", 1.125)])
def test_a_long_vector_is_stored_as_a_matrix_of_one_row_is(format, size, backend):
    runs = []
    for shape in ((70001,), (1, 70001)):
        params = weights([shape], torch.bfloat16)
        runs.append(fusestep.AdamW(params, state_format=format, weight_format="stochastic", backend=backend))
        train(runs[-1], params, 2)
        stored = sum(x.nbytes for x in runs[-1].state[params[0]].values())
        assert stored / 70001 == pytest.approx(size, abs=1e-3)
        runs[-1].load_state_dict(runs[-1].state_dict())
    assert snapshot(runs[0]) == snapshot(runs[1])
    assert list(map(raw, decoded(runs[0]).values())) == list(map(raw, decoded(runs[1]).values()))


def test_a_long_vector_resumes_from_the_bf16_state_of_version_2():
    params = weights([(70001,)])
    old, new = (fusestep.AdamW(params, state_format=each) for each in ("bf16", "int8"))
    train(old, params, 3)
    saved = old.state_dict()
    saved["param_groups"][0].update(state_format="int8", fusestep_version=2)
    new.load_state_dict(saved)
    assert "exp_avg_int8" in new.state[params[0]].keys() and decoded(new)["step"] == 3  # noqa: SIM118
    torch.testing.assert_close(decoded(new)["exp_avg"], decoded(old)["exp_avg"], rtol=0, atol=0.005)
    torch.testing.assert_close(decoded(new)["exp_avg_sq"], decoded(old)["exp_avg_sq"], rtol=2**-4, atol=0)


class Limited(Remember):
    @staticmethod
    def rule(w, g, state, h):
        state.signed, state.square = g, abs(g)
        limit_rounding(state, "signed", abs(g), beta=0)
        return w


@pytest.mark.parametrize("backend", ["llvm", "torch", "reference"])
def test_a_rule_that_limits_its_rounding_gets_second_moments_over_32_octaves(backend):
    p = torch.nn.Parameter(torch.zeros(SHAPE))
    p.grad = all_magnitudes(100)
    optimizer = Limited([p], {"lr": 0.0}, state_format="int8", backend=backend)
    optimizer.step()
    exact, square = p.grad.abs().double(), decoded(optimizer)["square"]
    bound = torch.maximum(2**-3 * exact, 2**-31.5 * block_max(p.grad)).clamp(min=2**-102)
    assert ((square - exact).abs() <= bound).all()
    assert (square[exact == 0] == 0).all() and (square[exact >= 2**-126] > 0).all()


def test_a_change_of_format_in_mid_run_converts_the_state():
    params = weights([SHAPE], torch.bfloat16)
    optimizer = fusestep.AdamW(params, betas=(0.999, 0.999))
    train(optimizer, params, 3)
    before = decoded(optimizer)["exp_avg"]
    optimizer.param_groups[0].update(state_format="int8", weight_format="master24")
    train(optimizer, params, 1, scale=0)
    keys = {f"{slot}_int8{part}" for slot in ("exp_avg", "exp_avg_sq") for part in ("", "_scale")}
    assert set(optimizer.state[params[0]]) == keys | {"step", "weight_master24"}
    assert (decoded(optimizer)["exp_avg"] - before).abs().max() < before.abs().max() * 2.2 / 127


@pytest.mark.parametrize(
    "weight_format, state_format, limit",
    [
        ("master32", "fp32", 14),
        ("stochastic", "bf16", 8),
        ("master24", "int8", 7.15),
        ("stochastic", "int4", 5.15),
    ],
)
def test_bytes_for_each_parameter(weight_format, state_format, limit):
    (p,) = weights([(256, 768)], torch.bfloat16)
    optimizer = fusestep.AdamW([p], weight_format=weight_format, state_format=state_format)
    train(optimizer, [p], 1)
    allocated = sum(x.untyped_storage().nbytes() for x in (p, p.grad, *optimizer.state[p].values()) if x.ndim)
    assert limit - 0.05 < allocated / p.numel() <= limit


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            return [x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x) and not x.is_meta]

        result = function(*args, **kwargs or {})
        old = {each.data_ptr() for each in storages((args, kwargs))}
        self.bytes = max([self.bytes, *(x.nbytes() for x in storages(result) if x.data_ptr() not in old)])
        return result


@pytest.mark.parametrize("name", ["AdamW", "RMSpropTF"])  # RMSpropTF's state does not start at zero
def test_narrow_state_never_needs_an_fp32_copy(name):
    (p,) = weights([(64, 64, 3, 3)], torch.bfloat16)
    p.data = p.data.to(memory_format=torch.channels_last)
    wide = build(name, [p])
    train(wide, [p], 1)
    int8, int4 = (build(name, [p], weight_format="master24", state_format=each) for each in ("int8", "int4"))
    with LargestAllocation() as watch:
        int8.step()
        int8.load_state_dict(int8.state_dict())
        int4.load_state_dict(int8.state_dict())
        int8.load_state_dict(wide.state_dict())
    assert p.numel() <= watch.bytes <= 2 * p.numel()


@pytest.mark.parametrize("format", NARROW)
def test_state_that_starts_at_one_does_so_in_every_format(format):
    params = weights([SHAPE])
    optimizer = fusestep.RMSpropTF(params, alpha=0.5, state_format=format)
    train(optimizer, params, 1, scale=0)
    assert (decoded(optimizer)["square_avg"] == 0.5).all()
