"""Python imports this at the start of each process under `python -m fusestep run`, which puts it on the path.

So workers that the program starts are patched too. It imports nothing heavy until the program imports torch,
which may first want to set variables such as CUDA_VISIBLE_DEVICES.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_REQUEST = json.loads(os.environ.get("FUSESTEP_RUN", "null"))
_FIRST_PROCESS = "FUSESTEP_RUN_PID"


class _AfterImport:
    """A finder that patches torch once that has loaded, and fusestep too if it is what imports torch."""

    def __init__(self) -> None:
        self._finding = False
        self._depth = 0

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in ("torch", "fusestep") or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.origin is not None:
            spec.loader.exec_module = lambda module, load=spec.loader.exec_module: self._load(load, module)
        return spec

    def _load(self, load: Any, module: Any) -> None:
        self._depth += 1
        try:
            load(module)
        finally:
            self._depth -= 1
        if not self._depth and self in sys.meta_path:
            sys.meta_path.remove(self)
            patch = importlib.import_module("fusestep.compat.patch").TorchPatch
            patch(_REQUEST["options"], _REQUEST["only"], on_replace=Path(_REQUEST["mark"]).touch)


def _at_exit() -> None:
    """Any process that has replaced an optimizer has left the mark."""
    if os.environ[_FIRST_PROCESS] != str(os.getpid()):
        return
    mark = Path(_REQUEST["mark"])
    crashed = hasattr(sys, "last_value")  # after a traceback, the warning would mislead
    if not mark.exists() and not crashed and _REQUEST["only"] != []:
        print(f"Warning: {_REQUEST['warning']}", file=sys.stderr)
    mark.unlink(missing_ok=True)


def _run_the_one_that_this_hides() -> None:
    others = [each for each in sys.path if Path(each) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if _REQUEST is not None:
    os.environ.setdefault(_FIRST_PROCESS, str(os.getpid()))
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_at_exit)
_run_the_one_that_this_hides()
