"""What marks a checkpoint as ours, and how a class reads and writes its peer's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..weights.definition import Group, StateDict

FORMAT_VERSION = 2


class Translation(NamedTuple):
    """`fusestep.Optimizer` describes each."""

    check_group: Callable[[Group], None]
    group_from_peer: Callable[[dict[str, Any]], dict[str, Any]]
    to_peer: Callable[[dict[str, Any], list[StateDict], Mapping[str, Any]], None]
