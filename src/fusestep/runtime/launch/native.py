"""Generates the native code that checks every tensor at every step, by asking torch's C interface.

Python would take about a microsecond for each tensor, which for small ones is longer than the kernel.
"""

import contextlib
import ctypes
import functools
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import _torch
from ...backends.job import ABSENT
from .tensors import TensorSpec

if TYPE_CHECKING:
    from ...backends.llvm.text import Function

# The native code reads each task from a *record*, an array of int64:
#   the number of operands
#   the number of keys that the state must not have, then the address of each key's string
#   for each operand: its length in words, the `_FIELDS`, its sizes, its strides
# `source` picks a list of `Inputs`, `key` is the address of a state key, and `keys` are the dispatch keys.
_FIELDS = "source key type keys dtype device_index itemsize span dim".split()  # noqa: SIM905
_SOURCES = {"weight": 0, "grad": 1, "state": 2, "index": 3}
_CODES = ("dtype", "device_index")  # the device's type is among the dispatch keys
_GETTERS = (*_CODES, "dim", "sizes", "strides", "storage_size", "storage_offset", "data_ptr")
_TASKS_AHEAD = 8
_STORAGE_BYTES = 64  # of a StorageImpl, which hold its address and size
_PYTHON = {
    "PyList_GetItem": "declare i64* @PyList_GetItem(i64*, i64)",
    "PyList_SetItem": "declare i32 @PyList_SetItem(i64*, i64, i64*)",
    "PyDict_GetItem": "declare i64* @PyDict_GetItem(i64*, i64*)",
    "Py_IncRef": "declare void @Py_IncRef(i64*)",
}


def _word(f: "Function", words: str, index: str | int) -> str:
    return f.load("i64", f.at("i64", words, index))


def _pointer(f: "Function", word: str) -> str:
    return f.let(f"inttoptr i64 {word} to i64*")


def _field(f: "Function", operand: str, name: str) -> str:
    return _word(f, operand, 1 + _FIELDS.index(name))


def _write_address(f: "Function", layout: _torch.TensorLayout) -> None:
    """Stores the address of a tensor that has its operand's spec and fits its storage."""

    def require(test: str, x: str, y: str | int) -> None:
        f.return_unless(f.let(f"icmp {test} i64 {x}, {y}"))

    def get(getter: str) -> str:
        value = f.local("i64")
        f.store("i64", value, "0")  # some getters write only 32 bits
        failed = f.let(f"call i32 @aoti_torch_get_{getter}(i64* {handle}, i64* {value})")
        f.return_unless(f.let(f"icmp eq i32 {failed}, 0"))
        return f.load("i64", value)

    field = functools.partial(_field, f, "%operand")
    f.return_unless(f.let("icmp ne i64* %object, null"))
    # The dispatch keys come first: the getters are only safe to call on an ordinary dense tensor.
    handle = f.at("i64", "%object", layout.handle)
    require("eq", _word(f, _pointer(f, f.load("i64", handle)), layout.keys), field("keys"))
    for getter in (*_CODES, "dim"):
        require("eq", get(getter), field(getter))
    wanted = f.at("i64", "%operand", 1 + len(_FIELDS))
    for getter in ("sizes", "strides"):
        found = _pointer(f, get(getter))
        with f.loop(0, field("dim")) as dim:
            require("eq", _word(f, found, dim), _word(f, wanted, dim))
        wanted = f.at("i64", wanted, field("dim"))
    with f.when(f.let(f"icmp eq i64 {field('span')}, 0")):
        f.store("i64", "%address", "0")
    require("ne", field("span"), 0)
    end = f.index("add", f.index("mul", get("storage_offset"), field("itemsize")), field("span"))
    require("sle", end, get("storage_size"))
    address = get("data_ptr")
    require("ne", address, 0)
    f.store("i64", "%address", address)


def _task(f: "Function", i: str) -> tuple[str, str]:
    """The record of a chosen task, and its first place."""
    task = f.at("i64", "%tasks", f.index("mul", _word(f, "%chosen", i), 2))
    return _pointer(f, _word(f, task, 0)), _word(f, task, 1)


@contextlib.contextmanager
def _each_operand(f: "Function", start: str, stop: str) -> Iterator[tuple[str, str, str]]:
    """A loop over the operands of some chosen tasks: the task's number, the operand and its place."""
    with f.loop(start, stop) as i:
        record, first = _task(f, i)
        carried = [("i64*", f.at("i64", record, f.index("add", _word(f, record, 1), 2)))]
        with f.loop(first, f.index("add", first, _word(f, record, 0)), carried=carried) as place:
            operand = carried[0][1]
            yield i, operand, place
            carried[0] = "i64*", f.at("i64", operand, _word(f, operand, 0))


def _prefetch(f: "Function", pointer: str, size: int) -> None:
    start = f.let(f"bitcast i64* {pointer} to i8*")
    for byte in (*range(0, size, 64), size - 1):
        f.prefetch(f.at("i8", start, byte))


def _find(f: "Function", task: str, operand: str, slot: str) -> None:
    """Stores an operand's Python object, or null, and prefetches it."""
    source = _field(f, operand, "source")
    inputs = f.let(f"call i64* @PyList_GetItem(i64* %inputs, i64 {source})")
    f.store("i64*", slot, f.let(f"call i64* @PyList_GetItem(i64* {inputs}, i64 {task})"))
    with f.when(f.let(f"icmp eq i64 {source}, {_SOURCES['state']}")):
        state, key = f.load("i64*", slot), _pointer(f, _field(f, operand, "key"))
        f.store("i64*", slot, f.let(f"call i64* @PyDict_GetItem(i64* {state}, i64* {key})"))
    _prefetch(f, f.load("i64*", slot), Tensor.__basicsize__)


def _keep(f: "Function", layout: _torch.TensorLayout, operand: str, place: str, slot: str) -> None:
    """Keeps an object of the right type and prefetches its TensorImpl. Another becomes null."""
    found = f.load("i64*", slot)
    f.store("i64*", slot, "null")
    with f.when(f.let(f"icmp ne i64* {found}, null")):
        kind = _word(f, found, layout.type)
        with f.when(f.let(f"icmp eq i64 {kind}, {_field(f, operand, 'type')}")):
            _prefetch(f, _pointer(f, _word(f, found, layout.handle)), 8 * (layout.keys + 1))
            f.do(f"call void @Py_IncRef(i64* {found})")
            f.let(f"call i32 @PyList_SetItem(i64* %tensors, i64 {place}, i64* {found})")
            f.store("i64*", slot, found)


def _prefetch_storage(f: "Function", layout: _torch.TensorLayout, slot: str) -> None:
    found = f.load("i64*", slot)
    with f.when(f.let(f"icmp ne i64* {found}, null")):
        inner = _pointer(f, _word(f, found, layout.handle))
        _prefetch(f, _pointer(f, _word(f, inner, layout.storage)), _STORAGE_BYTES)


def _write_collect(f: "Function", layout: _torch.TensorLayout) -> None:
    """Fills in the tensors and addresses of the chosen tasks, and marks the tasks that have a misfit.

    Cache misses take most of the time, so it follows each pointer for several tasks before the next one.
    """
    states = f.let(f"call i64* @PyList_GetItem(i64* %inputs, i64 {_SOURCES['state']})")
    with f.loop(0, "%count") as i:
        record, _ = _task(f, i)
        with f.loop(2, f.index("add", _word(f, record, 1), 2)) as k:
            state = f.let(f"call i64* @PyList_GetItem(i64* {states}, i64 {i})")
            found = f.let(f"call i64* @PyDict_GetItem(i64* {state}, i64* {_pointer(f, _word(f, record, k))})")
            with f.when(f.let(f"icmp ne i64* {found}, null")):
                f.store("i8", f.at("i8", "%misfits", i), "1")
    with f.loop(0, "%count", _TASKS_AHEAD) as start:
        stop = f.index("smin", f.index("add", start, _TASKS_AHEAD), "%count")
        objects = f.let("bitcast i64* %addresses to i64**")  # they hold the objects between the loops
        with _each_operand(f, start, stop) as (i, operand, place):
            _find(f, i, operand, f.at("i64*", objects, place))
        with _each_operand(f, start, stop) as (_, operand, place):
            _keep(f, layout, operand, place, f.at("i64*", objects, place))
        with _each_operand(f, start, stop) as (_, _, place):
            _prefetch_storage(f, layout, f.at("i64*", objects, place))
        with _each_operand(f, start, stop) as (i, operand, place):
            tensor, address = f.load("i64*", f.at("i64*", objects, place)), f.at("i64", "%addresses", place)
            f.store("i64", address, str(ABSENT))
            f.do(f"call void @address(i64* {tensor}, i64* {operand}, i64* {address})")
            with f.when(f.let(f"icmp eq i64 {f.load('i64', address)}, {ABSENT}")):
                f.store("i8", f.at("i8", "%misfits", i), "1")


def _write_suspect(f: "Function") -> None:
    """Sets the verdict if a tensor with a new address is written, or reaches into memory that is."""
    count, depth, *lists = (_word(f, "%record", i) for i in range(7))
    known, starts, ends, spans, writes = (_pointer(f, each) for each in lists)
    with f.loop(0, count) as i:
        address, span = _word(f, "%addresses", i), _word(f, spans, i)
        moved = f.let(f"icmp ne i64 {address}, {_word(f, known, i)}")
        with f.when(f.let(f"and i1 {moved}, {f.let(f'icmp sgt i64 {address}, 0')}")):
            # A binary search for the first stretch that ends after this tensor starts.
            search = [("i64", "0"), ("i64", f.index("shl", 1, depth))]
            with f.loop(0, depth, carried=search):
                (_, low), (_, width) = search
                half = f.index("lshr", width, 1)
                high = f.index("add", low, half)
                before = f.let(f"icmp sle i64 {_word(f, ends, f.index('sub', high, 1))}, {address}")
                search[:] = ("i64", f.let(f"select i1 {before}, i64 {high}, i64 {low}")), ("i64", half)
            end = f.index("add", address, span)
            touches = f.let(f"icmp slt i64 {_word(f, starts, search[0][1])}, {end}")
            written = f.let(f"icmp ne i64 {_word(f, writes, i)}, 0")
            with f.when(f.let(f"or i1 {touches}, {written}")):
                f.store("i64", "%verdict", "1")


def module_text(layout: _torch.TensorLayout) -> str:
    from ...backends.llvm.text import Function

    address = Function("@address(i64* %object, i64* %operand, i64* %address)")
    collect = Function(
        "@collect(i64 %count, i64* %chosen, i64* %tasks, i64* %addresses, i8* %misfits, "
        "i64* %inputs, i64* %tensors)"
    )
    suspect = Function("@suspect(i64* %record, i64* %addresses, i64* %verdict)")
    _write_address(address, layout)
    _write_collect(collect, layout)
    _write_suspect(suspect)
    declarations = [f"declare i32 @aoti_torch_get_{getter}(i64*, i64*)" for getter in _GETTERS]
    declarations += collect.declarations
    functions = [each.text() for each in (address, collect, suspect)]
    return "\n".join([*functions, *declarations, *_PYTHON.values(), "attributes #0 = { nounwind }"])


class Native:
    """The compiled checks. They hold the GIL, so no tensor changes under them."""

    def __init__(self, layout: _torch.TensorLayout, getters: dict[str, Any]) -> None:
        from ...backends.llvm import jit, target

        self._layout, self._getters = layout, getters
        imports = {f"aoti_torch_get_{name}": function for name, function in getters.items()}
        imports |= {name: getattr(ctypes.pythonapi, name) for name in _PYTHON}
        found = jit.link(module_text(layout), ["collect", "suspect"], target.host(), imports)
        count, words, python = ctypes.c_int64, ctypes.c_void_p, ctypes.py_object
        collect = ctypes.PYFUNCTYPE(None, count, *[words] * 4, python, python)
        suspect = ctypes.PYFUNCTYPE(None, *[words] * 3)
        self.collect: Callable[..., None] = collect(found["collect"])
        self.suspect: Callable[..., None] = suspect(found["suspect"])
        self._codes: dict[tuple[torch.dtype, torch.device], list[int]] = {}

    def dispatch_keys(self, tensor: Tensor) -> int:
        inner = ctypes.c_void_p.from_address(id(tensor) + 8 * self._layout.handle).value or 0
        return ctypes.c_int64.from_address(inner + 8 * self._layout.keys).value

    def _get(self, getter: str, tensor: Tensor) -> int:
        value = ctypes.c_int64(0)
        self._getters[getter](ctypes.c_void_p(id(tensor) + 8 * self._layout.handle), ctypes.byref(value))
        return value.value

    def operand(self, role: str, key: str, spec: TensorSpec, dispatch_keys: int) -> list[int]:
        """One operand of a record. The caller keeps `key` and the spec's type alive."""
        if (spec.dtype, spec.device) not in self._codes:
            sample = torch.empty(0, dtype=spec.dtype, device=spec.device)
            self._codes[spec.dtype, spec.device] = [self._get(getter, sample) for getter in _CODES]
        words = [_SOURCES[role], id(key), id(spec.kind), dispatch_keys, *self._codes[spec.dtype, spec.device]]
        words += [spec.dtype.itemsize, spec.span, len(spec.shape), *spec.shape, *spec.strides]
        return [1 + len(words), *words]


def _build() -> Native:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise RuntimeError("The native checks rely on the GIL, and this Python is free-threaded")
    getters = {name: _torch.c_function(f"aoti_torch_get_{name}") for name in _GETTERS}
    if None in getters.values():
        raise RuntimeError(f"torch {torch.__version__} hides its C interface. On Windows, use 2.7 or later")
    if (layout := _torch.tensor_layout()) is None:
        raise RuntimeError(_torch.lack("its known layout of tensors", "Native code"))
    return Native(layout, getters)


@functools.cache
def native() -> Native | None:
    """None, after a warning, if this installation cannot run them."""
    try:
        return _build()
    except Exception as error:  # Python's checks give the same answers, so no cause need stop a step
        cause = f"{type(error).__name__}: {str(error).strip()}"
    warnings.warn(
        f"fusestep checks tensors in Python, which is slower for small ones ({cause})", stacklevel=1
    )
    return None
