"""Sums over all of an optimizer's weights, and the state that belongs to the optimizer.

A program sees one weight. So the runtime first runs another that leaves each weight's part of every sum,
and then passes the totals, and the optimizer's state, to the step as numbers.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from . import ir
from .ir import Buffer, Level, Node
from .value import RuleError, Value

_TOTAL, _SLOT = "total ", "optimizer "
_asked: ContextVar[list[Node]] = ContextVar("asked")


def total_name(index: int) -> str:
    return f"{_TOTAL}{index}"


def slot_name(name: str) -> str:
    return _SLOT + name


def _number(name: str) -> Node:
    return ir.load(Buffer("setting", name, "f64", Level.TENSOR))


def shared_input(name: str) -> Node:
    return _number(slot_name(name))


@contextlib.contextmanager
def collecting() -> Iterator[list[Node]]:
    """Collects the sums that a rule asks for. Their order is what matches them across weights."""
    token = _asked.set([])
    try:
        yield _asked.get()
    finally:
        _asked.reset(token)


def global_sum(x: Node, like: Value) -> Value:
    """The sum of all entries of `x` over every weight in the step."""
    if any(each.op == "load" and each.attr.name.startswith(_TOTAL) for each in ir.walk([x])):
        raise RuleError(
            "A sum over the optimizer cannot depend on another. If it uses a slot of the optimizer, read "
            "that before you assign it."
        )
    if any(each.op == "call" for each in ir.walk([x])):
        raise RuleError("A sum over the optimizer cannot depend on a call().")
    asked = _asked.get()
    asked.append(ir.node("global_sum", x, dtype="f64", level=Level.TENSOR, attr=len(asked)))
    return Value(_number(total_name(len(asked) - 1)), like._real)


def is_shared(x: Node) -> bool:
    """Whether a value is the same for every weight of a group."""
    return not any(each.op in ("input", "fact", "call") for each in ir.walk([x]))
