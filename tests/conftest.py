import collections
import gc
import os
import sys

import pytest
import torch

import fusestep

# Test processes share the cores, and idle OpenMP threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

# The quick run has one optimizer of each kind, in the tests that go through all of them.
IN_THE_QUICK_RUN = {"AdamW", "SGD", "Lamb", "Adafactor", "Muon", "Prodigy"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    others = set(fusestep.names()) - IN_THE_QUICK_RUN
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("halved"):
            # One case of each pair: so in a table of optimizers by two variants, each of both still runs.
            test = item.path, item.originalname
            if seen[test].bit_count() % 2:
                item.add_marker(pytest.mark.exhaustive)
            seen[test] += 1
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if "ranks" in item.fixturenames or (isinstance(name, str) and name in others):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Trainer and accelerate often ask for a collection, and each would walk every imported library."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture
def threads():
    """Sets torch's number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def no_overrides_left():
    """bitsandbytes applies Trainer's overrides by position, to every later optimizer of the process."""
    yield
    if module := sys.modules.get("bitsandbytes.optim"):
        module.GlobalOptimManager.get_instance().initialize()
