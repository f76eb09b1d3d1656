"""Compiles LLVM IR and links it into this process."""

import ctypes
import functools
import itertools
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .target import Target

# The C library's functions that a kernel may call.
MATH_SYMBOLS = tuple(
    name + suffix
    for name in ("exp", "log", "cos", "tanh", "atan2", "pow", "exp2", "exp10", "floor", "fmod")
    for suffix in ("", "f")
)

_lock = threading.Lock()
_libraries: list[Any] = []  # never freed, because that would unload their code
_names = itertools.count()

if sys.platform == "win32":
    _C_LIBRARY = ctypes.CDLL("ucrtbase")
    _SYSTEM = {
        "yield_thread": ctypes.CDLL("kernel32").SwitchToThread,
        # LLVM calls this on entering a function whose stack frame exceeds a page.
        "__chkstk": ctypes.CDLL("ntdll")["__chkstk"],
    }
else:
    _C_LIBRARY = ctypes.CDLL(None)
    _SYSTEM = {"yield_thread": _C_LIBRARY.sched_yield}
    # A child must not inherit the lock, or LLVM's state, from the middle of a compilation.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _has_jitlink(target: Target) -> bool:
    """LLVM's older linker may put code and its constants over 2 GB apart, and then aborts the process.

    JITLink keeps them together. Windows lacks it, so there the code must reach any address.
    """
    return "windows" not in target.triple


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    reloc, model = ("pic", "small") if _has_jitlink(target) else ("static", "jitdefault")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model
    )


@functools.cache
def _linker(target: Target) -> Any:
    return llvm.create_lljit_compiler(_machine(target), use_jit_link=_has_jitlink(target))


def _parse(text: str, target: Target) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    return module


def assembly(text: str, target: Target) -> str:
    """The machine code as text, for any target."""
    with _lock:
        return str(_machine(target).emit_assembly(_parse(text, target)))


@functools.cache
def _compilers_code() -> list[tuple[int, int]]:
    """On Linux, the addresses at which LLVM's own machine code starts and ends."""
    maps = Path("/proc/self/maps")
    text = maps.read_text(errors="replace") if sys.platform == "linux" and os.access(maps, os.R_OK) else ""
    found = re.findall(r"^(\w+)-(\w+) r-xp .*/lib(?:llvmlite|LLVM)[^/\n]*$", text, re.MULTILINE)
    return [(int(start, 16), int(end, 16)) for start, end in found]


def _release_compiler() -> None:
    """Compiling makes some 50 MiB of that code resident, which no step needs.

    The pages are unchanged copies of a file. The next compilation maps them in again, in about 4 ms.
    """
    for start, end in _compilers_code():
        _C_LIBRARY.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def link(
    text: str, names: Iterable[str], target: Target, functions: Mapping[str, Any] | None = None
) -> dict[str, int]:
    """Compiles a module, and returns the addresses of `names`. It may also call the ctypes `functions`.

    A symbol that the linker cannot find raises RuntimeError.
    """
    names = list(names)
    imports = {name: getattr(_C_LIBRARY, name) for name in MATH_SYMBOLS if hasattr(_C_LIBRARY, name)}
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(_machine(target).emit_object(_parse(text, target)))
        for name, function in {**imports, **_SYSTEM, **(functions or {})}.items():
            builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
        for name in names:
            builder.export_symbol(name)
        library = builder.link(_linker(target), f"fusestep{next(_names)}")
        _libraries.append(library)
        addresses = {name: library[name] for name in names}
        _release_compiler()
        return addresses
