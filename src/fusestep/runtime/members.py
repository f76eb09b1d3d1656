"""An optimizer's weights, each with its place and its name."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Groups = Sequence[Mapping[str, Any]]
_GRAD = operator.attrgetter("grad")


@dataclass(eq=False, slots=True)
class Member:
    param: Tensor
    group: int
    index: int  # as in `state_dict`
    label: str


def labelled(groups: Groups) -> Iterator[tuple[Tensor, int, str]]:
    """Each weight of some parameter groups, with its group's number and its name in error messages."""
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            label = f"parameter {names[i]!r}" if i < len(names) else f"parameter {i} of group {number}"
            if not isinstance(param, Tensor):
                raise TypeError(f"{label} is a {type(param).__name__}, not a tensor")
            yield param, number, label


class Roster:
    """The members of some groups: each weight once, at its first place."""

    def __init__(self, groups: Groups) -> None:
        members: dict[int, Member] = {}
        for index, (param, group, label) in enumerate(labelled(groups)):
            members.setdefault(id(param), Member(param, group, index, label))
        self.members = list(members.values())
        self._params = [member.param for member in self.members]
        self._listed = [list(group["params"]) for group in groups]

    def is_of(self, groups: Groups) -> bool:
        if len(groups) != len(self._listed):
            return False
        for group, listed in zip(groups, self._listed, strict=True):
            if len(group["params"]) != len(listed) or not all(map(operator.is_, group["params"], listed)):
                return False
        return True

    def with_gradients(self) -> tuple[list[Member], list[Tensor]]:
        grads = list(map(_GRAD, self._params))
        present = [grad is not None for grad in grads]
        if all(present):
            return self.members, grads
        return list(itertools.compress(self.members, present)), list(itertools.compress(grads, present))
