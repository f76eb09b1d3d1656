"""Each pattern is found where it should be, gives what the graph says, and leaves near misses alone."""

import math

import pytest
import torch
from helpers import build, raw, train, weights
from other_device import Operations
from test_weight_formats import every_code

import fusestep
from fusestep.formats.floats import bits_of, from_bits
from fusestep.rule import maximum, minimum, sign, where

TINY = torch.finfo(torch.float32).tiny
INTEGER_WORK = ("bitwise_and", "bitwise_left_shift", "bitwise_right_shift", "where")


def counts(name, dtype, **options):
    params = weights([(40, 50)], dtype)
    optimizer = build(name, params, backend="torch", **options)
    train(optimizer, params, 1)
    with Operations() as counted:
        optimizer.step()
    return counted.counts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_floats_use_the_devices_casts(dtype):
    found = counts("SGD", dtype, weight_format="nearest", momentum=0)
    assert found["copy_"] and not any(found[name] for name in INTEGER_WORK[:3])


def test_muons_matrix_uses_the_devices_cast():
    assert not counts("Muon", torch.float32)["bitwise_right_shift"]


def test_adamws_flush_compares_nothing():
    found = counts("AdamW", torch.float32)
    assert found["hardshrink"] == 2 and not found["lt"]


def apply(function, w, g, backend, **options):
    """The bits of `function(w, g, h)`, and the operations that it took."""

    class Apply(fusestep.Optimizer):
        @staticmethod
        def rule(w, g, state, h):
            return function(w, g, h)

    p = w.clone()
    p.grad_dtype = None
    p.grad = g
    with Operations() as counted:
        Apply([p], {"lr": 0.0, **options}, backend=backend).step()
    return p, counted.counts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_code_is_read_as_by_the_reference(dtype):
    codes = every_code(dtype)
    ours, theirs = (
        apply(lambda w, g, h: g, torch.zeros(2**16), codes, backend)[0] for backend in ("torch", "reference")
    )
    assert torch.equal(ours.isnan(), codes.isnan())
    assert raw(ours[~codes.isnan()]) == raw(theirs[~codes.isnan()])


def edge_pairs(dtype):
    tiny = torch.finfo(dtype).tiny
    centres = torch.tensor([0, tiny, 0.1, 0.25, 1, math.inf], dtype=dtype)
    sizes = torch.cat([centres, centres.nextafter(centres * 0), centres.nextafter(centres + math.inf)])
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan], dtype=dtype)])
    return [x.contiguous() for x in torch.cartesian_prod(values, values).T]


def flush(x, limit):
    return where(abs(x) < limit, 0, x)


# Each with the operation that shows the match.
MATCHES = {
    "flush": (lambda w, g, h: flush(g, TINY), "hardshrink"),
    "flush at an inexact limit": (lambda w, g, h: flush(g, 0.1), "hardshrink"),
    "flush, switched on": (lambda w, g, h: flush(g, where(h.x > 0, TINY, 0)), "hardshrink"),
    "flush, switched off": (lambda w, g, h: flush(g, where(h.x < 0, TINY, 0)), "hardshrink"),
    "one NaN": (lambda w, g, h: where(g == g, g, math.nan), "nan_to_num"),
    "sign": (lambda w, g, h: sign(g), "sub"),
    "maximum": (lambda w, g, h: maximum(w, g), "maximum"),
    "minimum": (lambda w, g, h: minimum(w, g), "minimum"),
    "at least": (lambda w, g, h: maximum(g, 0.25), "maximum"),
    "at most": (lambda w, g, h: minimum(g, 0.25), "minimum"),
}
NEAR_MISSES = {
    "flush of another value": lambda w, g, h: where(abs(w) < TINY, 0, g),
    "flush to another number": lambda w, g, h: where(abs(g) < 0.25, 1, g),
    "flush up to the limit": lambda w, g, h: where(abs(g) <= 0.25, 0, g),
    "flush at a negative limit": lambda w, g, h: flush(g, -1),
    "flush at a limit that rounds to zero": lambda w, g, h: flush(g, 1e-60),
    "flush at an option": lambda w, g, h: flush(g, h.x),
    "flush at one of two limits": lambda w, g, h: flush(g, where(h.x > 0, 0.25, 1)),
    "flush at an option or zero": lambda w, g, h: flush(g, where(h.x > 0, h.x, 0)),
    "a maximum that drops NaN": lambda w, g, h: where(w < g, g, w),
    "a minimum with NaN": lambda w, g, h: where(g > math.nan, math.nan, g),
    "a shift of computed bits": lambda w, g, h: from_bits(bits_of(g) << 16),
}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, torch.float32) for case in MATCHES),
        *((case, torch.float64) for case in MATCHES if "switched" not in case and "NaN" not in case),
    ],
)
def test_a_pattern_fires_and_keeps_the_result(case, dtype):
    function, operation = MATCHES[case]
    w, g = edge_pairs(dtype)
    (ours, found), (theirs, _) = (
        apply(function, w, g, backend, x=0.25) for backend in ("torch", "reference")
    )
    assert found[operation] and not found["abs"] and found["where"] <= 2 * ("switched" in case)
    assert torch.equal(ours.isnan(), theirs.isnan())
    settled = ~theirs.isnan() & ((w != g) | (case not in ("maximum", "minimum")))  # 0 and -0 tie
    assert raw(ours[settled]) == raw(theirs[settled])


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_keeps_its_own_result(case):
    w, g = edge_pairs(torch.float32)
    ours, theirs = (apply(NEAR_MISSES[case], w, g, backend, x=0.25)[0] for backend in ("torch", "reference"))
    assert raw(ours) == raw(theirs)
