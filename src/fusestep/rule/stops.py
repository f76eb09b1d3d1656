"""A stop: the calls that run between two phases of a program, with their arguments and results."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .ir import Buffer, Node

Skipped = frozenset[Node]  # the calls with `every` that do not run in a step


@dataclass(frozen=True, eq=False)
class Stop:
    phase: int  # the phase that it follows
    calls: tuple[Node, ...]
    inputs: Mapping[Node, Buffer]  # the scratch in which the pass before it leaves the calls' arguments
    outputs: Mapping[Node, Buffer]  # the scratch from which later passes read the calls' results
    kept: tuple[Node, ...]  # the results that are assigned to opaque slots


class Work(NamedTuple):
    """What is left of a stop in a step that skips some calls."""

    calls: tuple[Node, ...]
    arguments: tuple[Node, ...]
    results: tuple[Node, ...]


def source(x: Node, skipped: Skipped) -> Node:
    """The node that has the value of `x`. A skipped call returns the opaque slots that it was given."""
    while x.op == "kept" and x.args and x.args[0].args[0] in skipped:
        output = x.args[0]
        x = output.args[0].args[output.attr]
    return x


@functools.lru_cache(maxsize=1024)
def work_of(stop: Stop, skipped: Skipped) -> Work:
    calls = tuple(each for each in stop.calls if each not in skipped)
    results = (*stop.outputs, *(x for x in stop.kept if source(x, skipped) is x))
    needed = dict.fromkeys(source(x, skipped) for each in calls for x in each.args)
    return Work(calls, tuple(x for x in needed if x not in results), results)
