"""The gradients that the ordinary step would have left in `.grad`, where others can still want them.

One is a second optimizer of the same weight. The other is `zero_grad(set_to_none=False)`.
"""

import functools
from collections.abc import Callable, Container

import torch
from torch import Tensor

from ... import _torch
from ..params import Groups, Param
from .zeros import OwedZeros

everyones: dict[int, "FreedGradients"] = {}


class FreedGradients:
    """Those of one optimizer. Weights are keyed by their weights' ids."""

    def __init__(self, groups: Callable[[], Groups]) -> None:
        self.params: dict[int, Param] = {}
        self.steps = 0
        self.steps_before: dict[int, int] = {}  # by the id of each other optimizer that is in its `step`
        self.zeros = OwedZeros()
        self._groups = groups

    def open(self) -> None:
        _follow_other_optimizers()
        everyones[id(self)] = self

    def close(self) -> None:
        everyones.pop(id(self), None)
        self.zeros.forget_all()

    def got_gradient(self, tensor: Tensor) -> None:
        self.params.pop(id(tensor), None)
        self.zeros.forget(tensor)

    def zero_grad(self, set_to_none: bool, moved: Container[int]) -> None:
        if set_to_none:
            self.params.clear()
            self.zeros.forget_all()
        for key, param in self.params.items():
            if key not in moved:
                self.zeros.owe(param)

    def end_step(self, moved: dict[int, Param]) -> None:
        self.params = dict(moved)
        self.steps += 1

    def refuse_another_optimizer(self, groups: Groups) -> None:
        if not self.params:
            return
        own = set(map(id, self._groups()))  # a wrapper shares the groups
        for tensor in (tensor for group in groups if id(group) not in own for tensor in group["params"]):
            if id(tensor) in self.params and tensor.grad is None:
                raise RuntimeError(
                    f"a second optimizer steps {self.params[id(tensor)].label}, whose gradient "
                    "step_in_backward() has used and freed. Give the weight to one optimizer, or do not step "
                    "in backward. If that gradient is not meant for the second, call the first's zero_grad() "
                    "after its step()"
                )


def refuse_a_second_optimizer(groups: Groups) -> None:
    for freed in list(everyones.values()):
        freed.refuse_another_optimizer(groups)


@functools.cache
def _follow_other_optimizers() -> None:
    """For good: to remove a hook while torch is calling it is an error."""
    _torch.around_other_optimizers(_before_step, _after_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if everyones:
        _note_steps(optimizer)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if everyones:
        _check_steps(optimizer)


@_torch.outside_compiled_graphs
def _note_steps(optimizer: torch.optim.Optimizer) -> None:
    for freed in list(everyones.values()):
        freed.steps_before[id(optimizer)] = freed.steps


@_torch.outside_compiled_graphs
def _check_steps(optimizer: torch.optim.Optimizer) -> None:
    """Only afterwards can a second optimizer be told from a wrapper, which has stepped the first."""
    for freed in list(everyones.values()):
        if freed.steps_before.pop(id(optimizer), None) == freed.steps:
            freed.refuse_another_optimizer(optimizer.param_groups)
