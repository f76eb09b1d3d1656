"""What the tests of the torch backend use to make a CPU behave as another device."""

import collections
import contextlib
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod", "true_divide")
# The host needs a value for these, if only to learn a shape.
_READS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select")
_UPLOADS = ("lift_fresh", "_to_copy", "to", "scalar_tensor", "full")


def replace_everywhere(monkeypatch, name, value):
    """Also in the modules of fusestep that have imported it."""
    holders = [m for key, m in sys.modules.items() if key.startswith("fusestep.") and name in vars(m)]
    assert holders
    for module in holders:
        monkeypatch.setattr(module, name, value)


def on_the_host_if_named(factory):
    """The device comes as a `torch.device`. A tensor asked for on "cpu" by name is the host's."""

    def make(*args, **kwargs):
        with _disable_current_modes() if isinstance(kwargs.get("device"), str) else contextlib.nullcontext():
            return factory(*args, **kwargs)

    return make


def name_of(operation):
    return operation.overloadpacket.__name__


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Operations(TorchDispatchMode):
    """Counts every operation, views included."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[name_of(operation)] += 1
        return operation(*args, **(kwargs or {}))

    @property
    def reads(self):
        return sum(self.counts[name] for name in _READS)

    @property
    def uploads(self):
        return sum(self.counts[name] for name in _UPLOADS)


class NothingWide(TorchDispatchMode):
    """Refuses to make a float64 tensor, and to divide 64-bit integers."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if name_of(operation).rstrip("_") in _DIVISIONS:
            assert all(x.dtype != torch.int64 for x in tensors_in(args)), f"{operation} of int64"
        result = operation(*args, **(kwargs or {}))
        assert all(x.dtype != torch.float64 for x in tensors_in(result)), f"{operation} gives float64"
        return result
