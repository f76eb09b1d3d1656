"""Gives an optimizer's weights other dtypes, and keeps the bits that the cast drops in their state."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from .launch.tensors import is_passive
from .optimizer import Optimizer
from .params import Param
from .step.interrupts import interrupts_put_off
from .weights.chunks import anywhere
from .weights.install import conformed, install
from .weights.master import awaits_the_weight, join_master, split_master
from .weights.plan import Planner
from .weights.state import BESIDE_THE_WEIGHT, StateConverter


def overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    return anywhere(lambda x: x.to(dtype).isinf() & x.isfinite(), tensor.detach())


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """By those of another dtype. Its gradient follows."""
    grad, tensor.grad = tensor.grad, None
    tensor.data = values
    if grad is not None:
        tensor.grad = grad.to(getattr(tensor, "grad_dtype", None) or values.dtype)


class Recast:
    """The constructor refuses what cannot be cast. Only `run` changes anything."""

    def __init__(self, optimizer: Optimizer, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        optimizer._engine.refuse_inside_ema_weights("decorate()")
        opt = self._opt = optimizer._view()
        self._planner = Planner(opt)
        self._params = [param for param in optimizer._engine.params(opt) if not is_passive(param.tensor)]
        weights = [param.tensor for param in self._params]
        self.dtypes = {
            x: dtypes[x] for x in weights if dtypes.get(x, x.dtype) != x.dtype
        }  # those that change
        for param in self._params:
            state = {k: x for k, x in opt.state.get(param.tensor, {}).items() if k not in BESIDE_THE_WEIGHT}
            state = opt.definition.state_from_peer(state, opt.groups[param.group]) if state else state
            self._converter(self._recast(param, "meta")).check(state)

    def _recast(self, param: Param, device: torch.device | str) -> Param:
        """With an empty tensor of the new dtype. How state is split depends on that tensor's bytes."""
        if param.tensor not in self.dtypes:
            return param
        empty = torch.empty_like(param.tensor.detach(), dtype=self.dtypes[param.tensor], device=device)
        return dataclasses.replace(param, tensor=empty)

    def _converter(self, param: Param) -> StateConverter:
        return StateConverter(param, self._planner.plan(param), self._opt.settings)

    def run(self) -> None:
        """One weight at a time, so that the model is never in memory in both dtypes."""
        for param in self._params:
            self._cast(param)

    def _cast(self, param: Param) -> None:
        tensor, new = param.tensor, self._recast(param, param.tensor.device)
        state = self._opt.state.get(tensor, {})
        if new is not param:
            master = tensor.detach()
            if master.dtype != torch.float32 or awaits_the_weight(tensor, state):
                master = join_master(self._converter(param), state).float()
            state = split_master(self._converter(new), state, master)
        state = conformed(self._opt, new, self._planner.plan(new), state)
        with interrupts_put_off():
            if new is not param:
                replace_values(tensor, new.tensor)
            install(self._opt, tensor, state)
