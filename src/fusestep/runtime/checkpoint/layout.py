"""The one form that every checkpoint is read into, and what a class says about its peer's checkpoints."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from ..params import Param
from ..weights.definition import Group, StateDict

FORMAT_VERSION = 3


class Checkpoint(NamedTuple):
    """A checkpoint in our names, matched with the groups and weights of the optimizer that loads it."""

    version: int | None  # None if another library wrote it
    groups: list[dict[str, Any]]  # the optimizer's groups as they will be after the load
    # A function, since it may decode or receive tensors, and only one weight's should be in memory.
    # A migration sets a slot to None to have it start anew.
    state_of: Callable[[Param], StateDict]
    extras: Callable[[], dict[Any, Any]]  # what a wrapper keeps in `optimizer.state` beside the weights
    has_every_slot: bool  # whether even a weight that never had a gradient was saved with all of its slots


class Translation(NamedTuple):
    """The methods and class keywords of `fusestep.Optimizer` that bear on checkpoints."""

    check_group: Callable[[Group], None]
    group_from_peer: Callable[[dict[str, Any]], dict[str, Any]]
    to_peer: Callable[[dict[str, Any], list[StateDict], Mapping[str, Any]], None]
    peer_always_has: tuple[str, ...]
    peer_low_bits: str | None
    all_peer_keys: Set[str]  # the `peer_keys` of every class
