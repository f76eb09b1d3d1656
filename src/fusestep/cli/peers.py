"""The optimizers that ours are compared with, where they are installed."""

import functools
import importlib
import importlib.util
import sys
import types
from typing import Any

from ..compat.equals import peer_path

MUONS = ("Muon", "NorMuon", "AdaMuon", "MuSGD")  # they orthogonalise matrices, in bf16


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _optim_alone(package: str, module: str) -> Any:
    """A module of a package's `optim`, without the package's own `__init__`, which needs torchvision."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"{package} is not installed (pip install --no-deps {package})")
    root = spec.submodule_search_locations[0]
    for name, path in ((f"_{package}", root), (f"_{package}.optim", f"{root}/optim")):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [path]
    return importlib.import_module(f"_{package}.optim.{module}")


def timm_optim(module: str) -> Any:
    return _optim_alone("timm", module)


def available(name: str) -> bool:
    """Whether the peer of that class can run. Without opt_einsum, timm's Kron would need terabytes."""
    package = package_of(name)
    return package is not None and installed(package) and (name != "Kron" or installed("opt_einsum"))


def package_of(name: str) -> str | None:
    """The package with the class that ours of this name equals."""
    return path.partition(".")[0] if (path := peer_path(name)) else None


def _with_groups(cls: Any) -> Any:
    """For a class that takes only groups which say whether they use Muon."""

    @functools.wraps(cls, updated=())
    def make(params: Any, **options: Any) -> Any:
        groups = list(params)
        if not isinstance(groups[0], dict):
            kinds = {use: [p for p in groups if (p.ndim > 1) == use] for use in (True, False)}
            groups = [{"params": its, "use_muon": use} for use, its in kinds.items() if its]
        return cls(groups, **options)

    return make


def load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    package, _, inner = module.partition(".optim.")
    alone = package in ("timm", "ultralytics")
    return getattr(_optim_alone(package, inner) if alone else importlib.import_module(module), name)


def peer(name: str) -> Any:
    """The class that ours of this name equals, or None if no package has one."""
    cls: Any = load(path) if (path := peer_path(name)) else None
    if name == "NorMuon":
        return _with_groups(cls)
    return functools.partial(cls, algo="adamuon") if name == "AdaMuon" else cls
