"""Runs another package's constructor, and decides from its arguments whether ours can take over.

The original always runs first. So a bad call raises as it would without us, and the object has every
attribute that programs read.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..extend import CommonOptions
from ..runtime import integration

_TORCHS_OWN = ("foreach", "fused", "capturable", "differentiable")
ADDED = CommonOptions.__optional_keys__ - set(_TORCHS_OWN)
_PLAIN = (type(None), bool, int, float, str, tuple)


class Call(NamedTuple):
    """How an optimizer was built."""

    arguments: dict[str, Any]  # as the program gave them, without the weights
    added: dict[str, Any]  # options of ours among them, from `**other.defaults`
    signature_defaults: dict[str, Any]
    defaults: dict[str, Any]  # the original's `defaults`
    keys: frozenset[str]  # of the original's groups
    groups: list[dict[str, Any]]  # the very list that is its `param_groups`
    chosen: frozenset[str] = frozenset()  # the names of our options that the user has set


def _listed(params: Any) -> Any:
    """The same weights or groups, with every iterator read, so that two constructors can take them."""
    if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
        return params  # for torch's own error or rule
    params = list(params)
    for group in params:
        if isinstance(group, dict) and "params" in group:
            group["params"] = _listed(group["params"])
    return params


def construct(
    optimizer: Any, init: Callable[..., None], ours: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Call, list[dict[str, Any]]]:
    """Runs `init`. Returns the call, and copies of the groups from before `init` has filled them in."""
    signature = inspect.signature(init)
    known = {*CommonOptions.__optional_keys__, *inspect.signature(ours).parameters}
    strangers = kwargs.keys() - signature.parameters.keys()
    added = {name: kwargs[name] for name in strangers if name in known or name.startswith("fusestep_")}
    bound = signature.bind(optimizer, *args, **{name: x for name, x in kwargs.items() if name not in added})
    _, first, *given = bound.arguments
    params = bound.arguments[first] = _listed(bound.arguments[first])
    groups = [dict(each) for each in params if isinstance(each, dict)] if isinstance(params, list) else []

    init(*bound.args, **bound.kwargs)

    call = Call(
        {name: bound.arguments[name] for name in given},
        added,
        {name: x.default for name, x in signature.parameters.items() if type(x.default) in _PLAIN},
        dict(optimizer.defaults),
        frozenset(name for group in optimizer.param_groups for name in group),
        optimizer.param_groups,
    )
    return call, groups or [{"params": params if isinstance(params, list) else call.groups[0]["params"]}]


def _is_packages_own(function: Any, cls: type) -> bool:
    """Through all of its wrappers, some of which are torch's."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in ("torch", cls.__module__.partition(".")[0]) and (
        not inner or _is_packages_own(inner, cls)
    )


def _overridden(subclass: type, base: type, our_names: Collection[str]) -> list[str]:
    """What a subclass defines that `base` or ours has too, apart from the constructor."""

    def member(cls: type, name: str) -> Any:
        found = inspect.getattr_static(cls, name, None)
        return inspect.unwrap(found) if inspect.isfunction(found) else found  # torch wraps each `step`

    names = {name for cls in subclass.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    return sorted(
        name
        for name in names - {"__init__", "__init_subclass__", "__dict__", "__weakref__"}
        if (hasattr(base, name) or name in our_names)
        and member(subclass, name) is not member(base, name)
        and (not name.startswith(("__", "_abc_")) or inspect.isfunction(member(subclass, name)))
    )


def obstacle(
    built: Any, call: Call, listed: Any, ours: type, understood: Collection[str], our_names: Collection[str]
) -> str | None:
    """Why `ours` cannot take over an optimizer of the class `listed`, or of a subclass of it."""
    if overridden := _overridden(type(built), listed, our_names):
        return f"it is a subclass of {listed.__name__} with its own {', '.join(overridden)}"
    if not _is_packages_own(listed.step, listed):
        return "the program has replaced its step()"
    if hiding := sorted(name for name in vars(built) if name in our_names):
        return f"the program uses the attribute {hiding[0]}, as fusestep does"
    if any(group.get("differentiable") for group in built.param_groups):
        return "differentiable=True needs torch's own operations"
    known = {*inspect.signature(ours).parameters, *_TORCHS_OWN, *understood}
    for name, value in call.arguments.items():
        default = call.signature_defaults.get(name, inspect.Parameter.empty)
        if name not in known and not (type(value) in _PLAIN and value == default):
            return f"ours does not take {name}={value!r}"
    for param in (param for group in built.param_groups for param in group["params"]):
        if fault := integration.why_not_stepped(param):
            return f"a weight {fault}"
    return None
