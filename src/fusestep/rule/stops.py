"""A stop: the calls that run between two phases of a program, and the tensors that they take and give."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .ir import Buffer, Node

Idle = frozenset[Node]  # the calls with `every` that sit a step out


@dataclass(frozen=True, eq=False)
class Stop:
    phase: int  # after which it comes
    calls: tuple[Node, ...]
    inputs: Mapping[Node, Buffer]  # where the pass before it leaves their arguments
    outputs: Mapping[Node, Buffer]  # where later passes read their results
    kept: tuple[Node, ...]  # their results that go to opaque slots


class Work(NamedTuple):
    """What a stop does in one step."""

    calls: tuple[Node, ...]
    taken: tuple[Node, ...]
    given: tuple[Node, ...]


def source(x: Node, idle: Idle) -> Node:
    """The value that stands for `x`, since an idle call passes its slots on as they are."""
    while x.op == "kept" and x.args and x.args[0].args[0] in idle:
        output = x.args[0]
        x = output.args[0].args[output.attr]
    return x


@functools.lru_cache(maxsize=1024)
def work_of(stop: Stop, idle: Idle) -> Work:
    calls = tuple(each for each in stop.calls if each not in idle)
    given = (*stop.outputs, *(x for x in stop.kept if source(x, idle) is x))
    needed = dict.fromkeys(source(x, idle) for each in calls for x in each.args)
    return Work(calls, tuple(x for x in needed if x not in given), given)
