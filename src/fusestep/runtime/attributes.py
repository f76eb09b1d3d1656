"""The options of a whole optimizer, as its attributes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from typing_extensions import Self

from ..rule.option_values import plain
from .options import text_as_number

_Value = TypeVar("_Value")


class Setting(Generic[_Value]):
    """Reads one of an optimizer's `Settings`, and changes it from the next step on."""

    def __init__(self, doc: str, fixed: bool = False) -> None:
        self.__doc__, self._fixed = doc, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, optimizer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, optimizer: object, owner: type) -> _Value: ...
    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        if self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        return getattr(optimizer._engine.settings, self._name)

    def __set__(self, optimizer: Any, value: _Value) -> None:
        name, engine = self._name, getattr(optimizer, "_engine", None)
        # A subclass keeps an option of its own by this name, and an attribute that it sets before ours exist.
        if engine is None or name in vars(optimizer) or name not in engine.settings.names:
            vars(optimizer)[name] = value
            return
        new = plain(text_as_number(value))
        if self._fixed and new != getattr(engine.settings, name):
            raise AttributeError(f"{name} cannot change in mid-run. Pass it to the constructor")
        engine.change_settings(optimizer._view(), dataclasses.replace(engine.settings, **{name: new}))
        for holder in (optimizer.defaults, *(group for group in optimizer.param_groups if name in group)):
            holder[name] = new


class Reading(Generic[_Value]):
    """As `property`, but a subclass may use the name for an attribute of its own."""

    def __init__(self, read: Callable[[Any], _Value]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    @overload
    def __get__(self, optimizer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, optimizer: object, owner: type) -> _Value: ...
    def __get__(self, optimizer: Any, owner: type) -> Any:
        return self if optimizer is None else self._read(optimizer)
