import sys
from pathlib import Path

import pytest
import torch
from other_device import on_the_host_if_named, replace_everywhere

from fusestep.backends.batched import tiles
from fusestep.runtime.weights import plan

# These tests run the other folders' tables on one more backend.
sys.path += [str(Path(__file__).parents[1] / name) for name in ("core", "precision", "distributed")]


@pytest.fixture
def tile(monkeypatch):
    """Sets the size of a tile, so that small tensors are cut as large ones are."""
    return lambda size: monkeypatch.setattr(tiles, "DEVICE_TILE", size)


@pytest.fixture
def no_float64(monkeypatch):
    """The CPU counts as a device without float64."""
    replace_everywhere(monkeypatch, "widest_float", lambda device: torch.float32)
    monkeypatch.setattr(torch, "zeros", on_the_host_if_named(torch.zeros))
    plan._shared_plan.cache_clear()
    yield
    plan._shared_plan.cache_clear()


@pytest.fixture
def unread_skip(monkeypatch):
    """The runtime does not look at the flag that skips a step, as on any device but a CPU."""
    replace_everywhere(monkeypatch, "known_to_skip", lambda skip: False)


@pytest.fixture
def no_reads(monkeypatch):
    """No tensor admits to being on the CPU, so the runtime keeps every number where it is."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
