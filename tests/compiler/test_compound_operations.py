"""The IR's compound operations give torch's results, whether a backend lowers them or has an instruction."""

import math

import pytest
import torch
from helpers import give_gradient, raw

import fusestep
from fusestep.rule import call, maximum, minimum, sign
from fusestep.rule.maths import flush_to_zero

TINY = torch.finfo(torch.float32).tiny
HALVES = [torch.bfloat16, torch.float16]


def step(function, w, g, backend):
    """The weight after one step of `function(w, g, h)`."""

    class Function(fusestep.Optimizer):
        rule = staticmethod(lambda w, g, state, h: function(w, g, h))

    p = w.clone()
    give_gradient(p, g)
    Function([p], {"x": 0.25}, backend=backend, weight_format="nearest").step()
    return p


def assert_same_bits(found, expected):
    """But for those of a NaN."""
    nan = expected.isnan()
    assert torch.equal(found.isnan(), nan)
    assert raw(found[~nan]) == raw(expected[~nan])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def with_neighbours(x):
    return torch.cat([x, x.nextafter(x.new_tensor(-math.inf)), x.nextafter(x.new_tensor(math.inf))])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_float_is_read_exactly(dtype, backend):
    values = every_value(dtype)
    assert_same_bits(step(lambda w, g, h: g, torch.zeros(len(values)), values, backend), values.float())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_values_at_and_beside_a_tie_round_as_in_torch(dtype, backend):
    values = every_value(dtype).double()
    ties = ((values[:-1] + values[1:]) / 2)[::7].float()  # an odd stride meets even and odd codes
    extremes = torch.tensor([0.0, -0.0, 65520, -65520, 3.4e38, math.inf, -math.inf, math.nan])
    x = with_neighbours(torch.cat([ties, extremes]))
    assert_same_bits(step(lambda w, g, h: g, torch.zeros(len(x), dtype=dtype), x, backend), x.to(dtype))


def test_a_call_in_bf16_gets_a_nan_for_a_nan_of_any_payload(backend):
    g = torch.tensor([[0x7FFF_FFFF, -1], [0x7F80_0001, 0x7FC0_0000]], dtype=torch.int32).view(torch.float32)
    found = step(lambda w, g, h: call(torch.clone, g, dtype=torch.bfloat16), torch.zeros(2, 2), g, backend)
    assert found.isnan().all()


def flushed(g):
    return torch.where(g.abs() < TINY, 0, g)


CASES = {
    "maximum": (lambda w, g, h: maximum(w, g), torch.maximum),
    "minimum": (lambda w, g, h: minimum(w, g), torch.minimum),
    "at least": (lambda w, g, h: maximum(g, 0.25), lambda w, g: g.clamp(min=0.25)),
    "at most": (lambda w, g, h: minimum(h.x, g), lambda w, g: g.clamp(max=0.25)),
    "at least NaN": (lambda w, g, h: maximum(g, math.nan), lambda w, g: g * math.nan),
    "sign": (lambda w, g, h: sign(g), lambda w, g: (g > 0).to(g.dtype) - (g < 0).to(g.dtype)),
    "flush": (lambda w, g, h: flush_to_zero(g, TINY, True), lambda w, g: flushed(g)),
    "flush, switched on": (lambda w, g, h: flush_to_zero(g, TINY, h.x > 0), lambda w, g: flushed(g)),
    "flush, switched off": (lambda w, g, h: flush_to_zero(g, TINY, h.x < 0), lambda w, g: g),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_an_operation_has_torchs_result_at_its_edges(case, dtype, backend, skip_without):
    skip_without(dtype)
    ours, theirs = CASES[case]
    sizes = with_neighbours(torch.tensor([0, TINY, 0.25, 1, math.inf], dtype=dtype))
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan], dtype=dtype)])
    w, g = torch.cartesian_prod(values, values).T.contiguous()
    found, expected = step(ours, w, g, backend), theirs(w, g)
    if case.startswith("flush") and backend == "torch":  # it keeps subnormal values, as torch.optim does
        expected = g
    if case in ("maximum", "minimum"):  # which of two zeros is the larger is left open
        found, expected = found + 0.0, expected + 0.0
    assert_same_bits(found, expected)
