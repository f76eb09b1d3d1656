"""`%`, `//`, floor, tanh, atan2 and clamp give torch's results in every backend."""

import math

import pytest
import torch

import fusestep
from fusestep.rule import RuleError, maths

SIZES = [0, 1e-40, 1e-20, 0.1, 0.3, 0.5, 1, 1 - 2**-24, 2.5, 3, 10, 12345.678, 2**23 + 1, 1e17, math.inf]
AWKWARD = [*SIZES, *(-float(x) for x in SIZES), math.nan]
EXACT = {
    "x % y": lambda m, x, y: x % y,
    "x // y": lambda m, x, y: x // y,
    "x % number": lambda m, x, y: x % -2.5,
    "x // number": lambda m, x, y: x // 0.125,
    "number % y": lambda m, x, y: 7 % y,
    "number // y": lambda m, x, y: -7 // y,
    "floor": lambda m, x, y: m.floor(x),
    "clamp to numbers": lambda m, x, y: m.clamp(x, -1, 2.5),
    "clamp to crossed bounds": lambda m, x, y: m.clamp(x, 3, 1),
    "clamp from below": lambda m, x, y: m.clamp(x, y),
    "clamp from above": lambda m, x, y: m.clamp(x, None, y),
}
APPROXIMATE = {"tanh": lambda m, x, y: m.tanh(x), "atan2": lambda m, x, y: m.atan2(x, y)}


def optimizer_of(function, params, backend, **options):
    class Function(fusestep.Optimizer):
        rule = staticmethod(function)

    return Function(params, options, backend=backend)


def in_torch(function, x, y):
    """One element at a time: torch's vectors give NaN for a remainder whose quotient overflows."""
    return torch.stack([function(torch, *pair) for pair in zip(x, y, strict=True)])


def assert_same(name, found, expected):
    rtol = 4 * torch.finfo(found.dtype).eps if name in APPROXIMATE else 0
    torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol * 1e-37, equal_nan=True)
    if not name.startswith("clamp"):  # which of two zeros is the larger is left open
        assert torch.equal(found[expected == 0].signbit(), expected[expected == 0].signbit())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", EXACT | APPROXIMATE)
def test_elements_get_torchs_results(name, dtype, backend, skip_without):
    skip_without(dtype)
    function = (EXACT | APPROXIMATE)[name]
    x, y = torch.cartesian_prod(*[torch.tensor(AWKWARD, dtype=dtype)] * 2).T.contiguous()
    w = x.clone()
    w.grad = y
    optimizer_of(lambda w, g, state, h: function(maths, w, g), [w], backend).step()
    assert_same(name, w, in_torch(function, x, y))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT | APPROXIMATE)
def test_options_get_torchs_results(name, backend):
    function = (EXACT | APPROXIMATE)[name]
    pairs = [(x, y) for x in (-7.5, -0.25, 0.0, 3.0, 1000001.0) for y in (-2.0, 0.0, 0.75, 10.0)]
    params = [torch.ones(1) for _ in pairs]
    for p in params:
        p.grad = torch.ones(1)
    groups = [{"params": [p], "x": x, "y": y} for p, (x, y) in zip(params, pairs, strict=True)]
    optimizer_of(lambda w, g, state, h: w * function(maths, h.x, h.y), groups, backend, x=1.0, y=1.0).step()
    assert_same(name, torch.cat(params), in_torch(function, *torch.tensor(pairs).double().T).float())


@pytest.mark.parametrize("first", [0, 2**24 - 23])
def test_a_step_count_divides_exactly(first, backend):
    def rule(w, g, state, h):
        return maths.where(
            g > 0, state.step % 10, maths.where(g < 0, state.step // h.period, -state.step % 7)
        )

    w = torch.zeros(3)
    w.grad = torch.tensor([1.0, -1.0, 0.0])
    optimizer = optimizer_of(rule, [w], backend, period=3)
    optimizer.step()
    optimizer.state[w]["step"].fill_(first)
    for step in range(first + 1, first + 23):
        optimizer.step()
        assert w.tolist() == [step % 10, step // 3, -step % 7]


def test_an_element_is_divided_by_an_option_and_not_multiplied_by_its_reciprocal(backend):
    w = torch.arange(500.0) * 41
    w.grad = torch.zeros_like(w)
    optimizer_of(lambda w, g, state, h: w // h.size + w % h.size, [w], backend, size=41).step()
    assert w.tolist() == list(range(500))


def test_a_clamp_with_no_bounds_changes_nothing():
    w = torch.zeros(2)
    w.grad = torch.tensor([-9.0, 9.0])
    optimizer_of(lambda w, g, state, h: maths.clamp(g), [w], "reference").step()
    assert torch.equal(w, w.grad)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (torch.tanh, r"tanh\(x\)"),
        (math.floor, r"floor\(x\)"),
        (lambda g: g.clamp(-1, 1), r"clamp\(x, low, high\)"),
        (lambda g: torch.remainder(g, 2), "x % y"),
        (lambda g: torch.atan2(g, g), r"atan2\(y, x\)"),
    ],
)
def test_other_spellings_get_advice(function, advice):
    with pytest.raises(RuleError, match=f"Write {advice}"):
        optimizer_of(lambda w, g, state, h: function(g), [torch.zeros(2)], "reference").explain()
