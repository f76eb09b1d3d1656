"""Gives an optimizer's weights other dtypes, and keeps the bits that the cast drops in their state."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .optimizer import Optimizer
from .weights.definition import StateDict
from .weights.install import conformed, install
from .weights.master import join_master, split_master
from .weights.plan import Planner
from .weights.state import StateConverter


class Recast:
    """The new weights and state, made aside. The optimizer changes only with `install`."""

    def __init__(self, optimizer: Optimizer, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        optimizer._engine.check_own_weights("decorate()")
        live = self._live = optimizer._live()
        planner = Planner(live)
        self.values: dict[Tensor, Tensor] = {}  # of the weights whose dtype changes
        self._states: dict[Tensor, StateDict] = {}
        for member in optimizer._engine.members(live):
            param = member.param
            if is_passive(param):
                continue
            state = live.state.get(param, {})
            if dtypes.get(param, param.dtype) != param.dtype:
                master = param.detach()
                if master.dtype != torch.float32:
                    master = join_master(
                        StateConverter(member, planner.plan(member), live.settings), state
                    ).float()
                self.values[param] = torch.empty_like(param.detach(), dtype=dtypes[param])
                # How state is split depends on the weight's bytes, so the plan is made for the new tensor.
                member = dataclasses.replace(member, param=self.values[param])
                state = split_master(
                    StateConverter(member, planner.plan(member), live.settings), state, master
                )
            self._states[param] = conformed(live, member, planner.plan(member), state)

    def install(self) -> None:
        for param, state in self._states.items():
            install(self._live, param, state)
