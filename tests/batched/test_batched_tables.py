"""The tables that the other backends are held to, on the torch backend."""

import inspect
import itertools

import pytest
import test_absent_gradients
import test_average
import test_base_class
import test_caution
import test_every_optimizer
import test_formulas
import test_infinite_weights
import test_loss_scaling
import test_muon
import test_norms
import test_peers
import test_raw_pointers
import test_state_formats
import test_torch_npu
import test_user_rules
from random_rules import check_random_rule

pytestmark = pytest.mark.slow  # it repeats hundreds of other tests

MODULES = [
    *(test_absent_gradients, test_base_class, test_every_optimizer, test_formulas, test_infinite_weights),
    *(test_loss_scaling, test_muon, test_norms, test_peers, test_raw_pointers, test_state_formats),
    *(test_torch_npu, test_user_rules, test_average, test_caution),
]
name = test_every_optimizer.name
plans_made = test_absent_gradients.plans_made


def on_the_torch_backend(test):
    """A copy of a test that takes a `backend`, with all of its other parameters."""

    def copy(**arguments):
        test(**arguments, backend="torch")

    signature = inspect.signature(test)
    others = [each for each in signature.parameters.values() if each.name != "backend"]
    copy.__signature__ = signature.replace(parameters=others)
    copy.pytestmark = [mark for mark in getattr(test, "pytestmark", []) if mark.args[:1] != ("backend",)]
    return copy


SHARED = [
    (key, value)
    for key, value in itertools.chain.from_iterable(vars(module).items() for module in MODULES)
    if key.startswith("test_") and callable(value) and "backend" in inspect.signature(value).parameters
]
globals().update((key, on_the_torch_backend(test)) for key, test in SHARED)


def test_the_tables_are_found_and_none_hides_another():
    assert len(dict(SHARED)) == len(SHARED) > 30


@pytest.mark.parametrize("seed", range(16))
def test_a_random_rule_gives_the_reference_result(seed, tile):
    tile([1024, 4096, 2**19][seed % 3])
    check_random_rule(seed, "torch", largest=15_000)
