"""The IR's compound operations take torch's own calls, where it has them."""

import pytest
import torch
from helpers import build, train, weights
from other_device import Operations

import fusestep
from fusestep.rule import maximum, minimum, sign

INTEGER_WORK = ("bitwise_and", "bitwise_left_shift", "bitwise_right_shift")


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
    assert found["copy_"] and not any(found[name] for name in INTEGER_WORK)


def test_muons_matrix_uses_the_devices_cast():
    assert not counts("Muon", torch.float32)["bitwise_right_shift"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adamw_compares_no_elements_in_the_default_formats(dtype):
    found = counts("AdamW", dtype)
    assert found["addcdiv"] == 1 and not (found["lt"] or found["eq"])
    assert found["where"] == 1  # of one number for each tensor


@pytest.mark.parametrize(
    ("function", "operation"),
    [(maximum, "maximum"), (minimum, "minimum"), (lambda w, g: sign(g), "sub")],
)
def test_a_choice_between_values_takes_no_where(function, operation):
    class Choice(fusestep.Optimizer):
        rule = staticmethod(lambda w, g, state, h: function(w, g))

    params = weights([(40, 50)])
    optimizer = Choice(params, {}, backend="torch")
    with Operations() as counted:
        train(optimizer, params, 1)
    assert counted.counts[operation] and not counted.counts["where"]
