"""A second device, made in Python on torch's PrivateUse1. Importing this changes torch for the process.

Its tensors are plain ones, and live in the CPU's memory. As on a real device, an operation that mixes them
with the CPU's raises. `usage` counts their bytes.
"""

import ctypes
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, CPU = torch.device("second", 0), torch.device("cpu")
aten = torch.ops.aten
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_EXTENSION_DEVICE = 12  # DLPack's number for it
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Usage:
    now = peak = 0

    def add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)

    def restart(self):
        self.peak = self.now
        return self.now


usage = Usage()


def _moved(tensor):
    """A new tensor of the CPU's, as the device's. DLPack lets us relabel its memory."""
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    whole = torch.empty(0, dtype=torch.uint8).set_(storage) if size else torch.empty(16, dtype=torch.uint8)
    usage.add(size)
    weakref.finalize(storage, usage.add, -size)
    capsule = torch.utils.dlpack.to_dlpack(whole)
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _EXTENSION_DEVICE
    typed = torch.utils.dlpack.from_dlpack(capsule).view(tensor.dtype)
    return typed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _as_the_cpus(value):
    if isinstance(value, torch.device) and value.type == DEVICE.type:
        return CPU
    if not isinstance(value, torch.Tensor) or value.device != DEVICE:
        return value
    if not value.numel():  # an operation may resize it
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(same, value.storage_offset(), value.shape, value.stride())


def _run_on_the_cpu(operation, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(x.is_cpu and x.ndim for x in tensors) or (
        operation._schema.is_mutable and tensors[0].is_cpu and "out" not in kwargs
    ):
        raise RuntimeError(f"{operation} got tensors on two devices")
    if ".Tensor" in operation.name():  # its second tensor may have become a number on the way here
        operation = operation.overloadpacket
    originals = {}

    def lend(value):
        alias = _as_the_cpus(value)
        originals[id(alias)] = alias, value
        return alias

    def take(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in originals:
            return _moved(result)
        _, original = originals[id(result)]
        if original.shape != result.shape:
            original.data = _moved(result)
        return original

    return tree_map(take, operation(*tree_map(lend, args), **tree_map(lend, kwargs)))


def _copy(source, target, non_blocking=False):
    _as_the_cpus(target).copy_(_as_the_cpus(source))
    return target


def _view(operation):
    """The CPU's kernel of a view reads no memory, and keeps the device."""
    return lambda *args, **kwargs: operation.redispatch(_CPU_KEYS, *args, **kwargs)


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run_on_the_cpu, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
for _name in ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"):
    _kernels.impl(_name, _view(getattr(aten, _name).default), "PrivateUse1")
