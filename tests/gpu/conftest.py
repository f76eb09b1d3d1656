"""The kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses
import importlib
import os
from unittest import mock

import pytest
import torch

from fusestep.backends.triton import validation

# Imported with TRITON_INTERPRET set, Triton could not compile in this process.
with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
    tl = importlib.import_module("triton.language")


@pytest.fixture
def device(device_with_trials, monkeypatch):
    """In the interpreter a trial would double a test's time, to make the comparison that the test makes."""
    if device_with_trials == "cpu":
        monkeypatch.setattr(validation, "_validate", lambda jobs, device: None)
    return device_with_trials


@pytest.fixture
def device_with_trials(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return "cuda"
    from triton.runtime.interpreter import TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # The interpreter would compute an overflow check for every integer operation, and then ignore it.
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(TensorHandle, "set_attr", check_hint)
    if not hasattr(builder, "get_int1_ty"):  # Triton 3.2's has forgotten this type
        monkeypatch.setattr(builder, "get_int1_ty", lambda: tl.int1, raising=False)
    return "cpu"


def check_hint(handle, name, value):
    """The interpreter ignores `tl.multiple_of`. On a GPU, a false one is a fault."""
    assert name != "tt.divisibility" or not (handle.data % value[0]).any(), "an address is not aligned"
