"""Gives an optimizer's weights other dtypes, and keeps the bits that the cast drops in their state."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .optimizer import Optimizer
from .weights.definition import StateDict
from .weights.install import conformed, install
from .weights.master import awaits_the_weight, join_master, split_master
from .weights.plan import Planner
from .weights.state import StateConverter


class Recast:
    """The new weights and state, made aside. The optimizer changes only with `install`."""

    def __init__(self, optimizer: Optimizer, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        optimizer._engine.check_own_weights("decorate()")
        opt = self._opt = optimizer._view()
        planner = Planner(opt)
        self.values: dict[Tensor, Tensor] = {}  # of the weights whose dtype changes
        self._states: dict[Tensor, StateDict] = {}
        for param in optimizer._engine.params(opt):
            tensor = param.tensor
            if is_passive(tensor):
                continue
            state = opt.state.get(tensor, {})
            if dtypes.get(tensor, tensor.dtype) != tensor.dtype:
                master = tensor.detach()
                if master.dtype != torch.float32 or awaits_the_weight(tensor, state):
                    master = join_master(
                        StateConverter(param, planner.plan(param), opt.settings), state
                    ).float()
                self.values[tensor] = torch.empty_like(tensor.detach(), dtype=dtypes[tensor])
                # How state is split depends on the weight's bytes, so the plan is made for the new tensor.
                param = dataclasses.replace(param, tensor=self.values[tensor])
                state = split_master(StateConverter(param, planner.plan(param), opt.settings), state, master)
            self._states[tensor] = conformed(opt, param, planner.plan(param), state)

    def install(self) -> None:
        for tensor, state in self._states.items():
            install(self._opt, tensor, state)
