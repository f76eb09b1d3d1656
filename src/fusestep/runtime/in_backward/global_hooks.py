"""Tells each optimizer that steps in backward of every backward pass, and of other optimizers' steps."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _torch
from ..params import Groups, Param
from . import stale_reads

drivers: dict[int, weakref.ref[Any]] = {}  # each `Driver` that is in use, by its id
_undo: list[Callable[[], None]] = []


def add(driver: object) -> None:
    _hook_other_optimizers()
    if not drivers:
        _undo.append(_torch.wrap_backward(_around_backward))
    drivers[id(driver)] = weakref.ref(driver)


def remove(driver: object) -> None:
    if drivers.pop(id(driver), None) and not drivers:
        _undo.pop()()


def _alive() -> list[Any]:
    return [driver for each in list(drivers.values()) if (driver := each()) is not None]


@contextlib.contextmanager
def _around_backward(roots: Any, has_inputs: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not _torch.in_backward():  # a reentrant checkpoint's pass is part of the one around it
            moved: dict[int, Param] = {}
            for driver in _alive():
                stack.enter_context(driver.backward_pass(roots, has_inputs))
                moved.update(driver.progress.moved)
            stack.enter_context(stale_reads.refusing_reads(moved))  # one for all: they are slow when nested
        yield


def refuse_a_second_optimizer(groups: Groups) -> None:
    for driver in _alive():
        driver.refuse_a_second_optimizer(groups)


@functools.cache
def _hook_other_optimizers() -> None:
    """Never removed, because torch raises if a hook is removed while it runs."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if drivers:  # tested out here, so that a compiled step has no graph break without need
            check(optimizer.param_groups)

    check = _torch.outside_compiled_graphs(refuse_a_second_optimizer)
    _torch.before_other_optimizers(before_step)
