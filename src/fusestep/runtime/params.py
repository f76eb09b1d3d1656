"""An optimizer's weights, each with its place and its name."""

import itertools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Groups = Sequence[Mapping[str, Any]]
_GRAD = operator.attrgetter("grad")
_LISTED = 6  # weights named in a message


@dataclass(eq=False, slots=True)
class Param:
    """One weight of an optimizer."""

    tensor: Tensor
    group: int  # the index of its parameter group
    index: int  # as in `state_dict`
    label: str  # its name in messages


def labelled(groups: Groups) -> Iterator[tuple[Tensor, int, str]]:
    """Yields each parameter with the number of its group and its name for error messages.

    Args:
        groups: Parameter groups.

    Examples:
        >>> next(labelled([{"params": [torch.ones(1)]}]))[1:]
        (0, 'parameter 0 of group 0')
    """
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for i, tensor in enumerate(group["params"]):
            label = f"parameter {names[i]!r}" if i < len(names) else f"parameter {i} of group {number}"
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{label} is a {type(tensor).__name__}, not a tensor")
            yield tensor, number, label


def listed(params: Sequence[Param]) -> str:
    return ", ".join(param.label for param in params[:_LISTED]) + (", ..." if params[_LISTED:] else "")


class ParamList:
    """The weights of some groups: each weight once, at its first place."""

    def __init__(self, groups: Groups) -> None:
        params: dict[int, Param] = {}
        for index, (tensor, group, label) in enumerate(labelled(groups)):
            params.setdefault(id(tensor), Param(tensor, group, index, label))
        self.by_id = params
        self.params = list(params.values())
        self._tensors = [param.tensor for param in self.params]
        self._listed = [list(group["params"]) for group in groups]

    def is_of(self, groups: Groups) -> bool:
        if len(groups) != len(self._listed):
            return False
        for group, listed in zip(groups, self._listed, strict=True):
            if len(group["params"]) != len(listed) or not all(map(operator.is_, group["params"], listed)):
                return False
        return True

    def with_gradients(self, left_out: Container[int] = ()) -> tuple[list[Param], list[Tensor]]:
        """`left_out` has the ids of weights to pass over."""
        grads = list(map(_GRAD, self._tensors))
        if left_out:
            grads = [
                None if id(x) in left_out else grad for x, grad in zip(self._tensors, grads, strict=True)
            ]
        present = list(map(operator.is_not, grads, itertools.repeat(None)))
        if all(present):
            return self.params, grads
        return list(itertools.compress(self.params, present)), list(itertools.compress(grads, present))
