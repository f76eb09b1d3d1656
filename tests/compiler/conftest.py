import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusestep.backends import reference
from fusestep.runtime.weights import plan

sys.path.append(str(Path(__file__).parents[1] / "batched"))


@pytest.fixture(params=["reference", "llvm", "triton", "torch", "torch without float64"])
def backend(request, monkeypatch):
    """Each backend's name, ready to run on CPU tensors. Triton's kernels go through their trial."""
    if request.param == "triton":
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # or it could not compile in this process
            importlib.import_module("triton.language")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    if request.param != "torch without float64":
        yield request.param
        return
    from other_device import replace_everywhere

    replace_everywhere(monkeypatch, "widest_float", lambda device: torch.float32)
    plan._shared_plan.cache_clear()
    yield "torch"
    plan._shared_plan.cache_clear()


@pytest.fixture
def skip_without():
    """Skips the test if the backend's device lacks a dtype."""

    def skip(dtype):
        if dtype.itemsize > reference.widest_float(torch.device("cpu")).itemsize:
            pytest.skip("the device has no float64")

    return skip
