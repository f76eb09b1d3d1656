"""Sums over all weights of a group or of the optimizer, and the state that belongs to either.

A program sees one weight, and leaves its part of each sum. The runtime adds the parts up, and passes the
totals and that state to programs as numbers.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from . import ir
from .ir import Buffer, Level, Node
from .value import RuleError, Value

SHARED = ("group", "optimizer")  # the values of `per` that span weights
_asked: ContextVar[list[Node]] = ContextVar("asked")


def total_name(index: int, per: str) -> str:
    return f"{per} total {index}"


def slot_name(name: str, per: str) -> str:
    return f"{per} slot {name}"


def _number(name: str) -> Node:
    return ir.load(Buffer("setting", name, "f64", Level.TENSOR))


def shared_input(name: str, per: str) -> Node:
    return _number(slot_name(name, per))


def _reads(roots: Iterable[Node], *prefixes: str) -> bool:
    loads = (x.attr for x in ir.walk(roots) if x.op == "load")
    return any(each.role == "setting" and each.name.startswith(prefixes) for each in loads)


def reads_a_total(roots: Iterable[Node]) -> bool:
    return _reads(roots, *(f"{per} total " for per in SHARED))


@contextlib.contextmanager
def collecting() -> Iterator[list[Node]]:
    """Collects the sums that a rule asks for. Their order is what matches them across weights."""
    token = _asked.set([])
    try:
        yield _asked.get()
    finally:
        _asked.reset(token)


def global_sum(x: Node, like: Value, per: str) -> Value:
    """The sum of all entries of `x` over every weight in the step, or over those of one group."""
    if reads_a_total([x]):
        raise RuleError(
            f"A sum over the {per} cannot depend on another. If it uses a slot of the {per}, read "
            "that before you assign it."
        )
    if any(each.op == "call" for each in ir.walk([x])):
        raise RuleError(f"A sum over the {per} cannot depend on a call().")
    asked = _asked.get()
    asked.append(ir.node("global_sum", x, dtype="f64", level=Level.TENSOR, attr=(len(asked), per)))
    return Value(_number(total_name(len(asked) - 1, per)), like._real)


def is_shared(x: Node, per: str) -> bool:
    """Whether a value is the same for every weight of a group, or of all groups that have equal options."""
    of_the_weight = any(each.op in ("input", "fact", "call") for each in ir.walk([x]))
    return not of_the_weight and (per == "group" or not _reads([x], "group "))
