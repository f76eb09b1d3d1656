"""One optimizer's step: finds the live weights and gradients, and runs the plan that fits them."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..rule.trace import Rule
from . import collectives
from .batch import known_to_skip
from .gradients import Gradients, settled, summed
from .members import Member, Planner, Spec, members_of
from .options import Settings
from .plan_cache import PlanCache
from .recipes import Prologue
from .shards import is_dtensor
from .state import Keeper, StateDict

if TYPE_CHECKING:
    from .backward import StepInBackward
    from .optimizer import Optimizer

_GRAD = operator.attrgetter("grad")


@dataclass(frozen=True)
class Scaling:
    """What a loss scaler asks of the next step."""

    inverse: Tensor | None = None  # to multiply the gradients by
    check: bool = False  # whether to skip the step if they are not finite
    skip: Tensor | None = None  # the verdict, if it is in already


class Engine:
    """All of an optimizer that is not its checkpoint. It holds no reference back to the optimizer."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.scaling = Scaling()
        self.grad_norm: Tensor | None = None
        self.skipped: Tensor | None = None
        self.gradients = Gradients()
        self.lock = threading.RLock()
        self.backward: StepInBackward | None = None
        self.accumulating = 0  # how many `accumulate()` blocks are open
        self._ids: list[list[int]] | None = None
        self._members: list[Member] = []
        self._params: list[Tensor] = []
        self._plans = PlanCache()
        self._ranks_agree = False

    def members(self, optimizer: Optimizer) -> list[Member]:
        ids = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if ids != self._ids:
            self._members = members_of(optimizer.param_groups)
            self._params = [member.param for member in self._members]
            self._ids, self._plans = ids, PlanCache()
            self._ranks_agree = False
        return self._members

    def with_gradients(self, optimizer: Optimizer) -> tuple[list[Member], list[Tensor]]:
        members = self.members(optimizer)
        grads = list(map(_GRAD, self._params))
        present = list(map(operator.is_not, grads, itertools.repeat(None)))
        return list(itertools.compress(members, present)), list(itertools.compress(grads, present))

    def keeper(self, optimizer: Optimizer, member: Member, spec: Spec | None = None) -> Keeper:
        spec = spec or Planner(optimizer).spec(member)
        return Keeper(member, spec, self.settings.backend, self.settings.seed % 2**32)

    def conformed(
        self,
        optimizer: Optimizer,
        member: Member,
        spec: Spec,
        state: Mapping[str, Any],
        group: Mapping[str, Any] | None = None,
        copy: bool = False,
    ) -> StateDict:
        group = optimizer.param_groups[member.group] if group is None else group
        state = optimizer._state_from_peer(dict(state), group) if state else state
        return self.keeper(optimizer, member, spec).conform(state, group, copy)

    def step(self, optimizer: Optimizer) -> None:
        with self.lock:
            if self.backward is not None:
                self.backward._finish(optimizer)
            else:
                self.step_on(optimizer, *self.with_gradients(optimizer), self.scaling)

    def step_on(
        self, optimizer: Optimizer, members: Sequence[Member], grads: list[Tensor], scaling: Scaling
    ) -> None:
        self.check_ranks(optimizer, members)
        if self._only_allocates(optimizer, members, grads):
            skip = torch.ones((), dtype=torch.bool, device="cpu")
            self.update(optimizer, members, grads, skip=skip, keep=True, scaling=scaling)
        else:
            optimizer._before_step()
            self.update(optimizer, members, grads, scaling=scaling)

    def check_ranks(self, optimizer: Optimizer, members: Sequence[Member]) -> None:
        """Once, before any collective that would hang or mix up different tensors."""
        if self._ranks_agree:
            return
        params: list[Any] = self._params
        meshes = [*(p.device_mesh for p in params if is_dtensor(p)), self.settings.shard_state]
        if any(mesh is not None for mesh in meshes):
            settings = {
                name: x for name, x in vars(self.settings).items() if name not in ("shard_state", "backend")
            }
            options = [
                [(name, _plain(group[name])) for name in optimizer.defaults]
                for group in optimizer.param_groups
            ]
            description = {
                "class": type(optimizer).__name__,
                "parameters": [
                    (m.group, tuple(m.param.shape), m.param.dtype, *_spread(m.param)) for m in self._members
                ],
                "parameters that have gradients": [member.index for member in members],
                "options": (settings, options),
            }
            usable = [
                mesh
                for mesh in dict.fromkeys(meshes)
                if mesh is not None and mesh.get_coordinate() is not None
            ]
            collectives.check_agreement(description, usable)
        self._ranks_agree = True

    def _only_allocates(self, optimizer: Optimizer, members: Sequence[Member], grads: list[Tensor]) -> bool:
        """Distributed Checkpoint creates state with a first step of lr 0 and zero gradients."""
        if not members or any(optimizer.state.values()):
            return False
        rates = [group.get("lr") for group in optimizer.param_groups]
        if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
            return False
        return bool(
            self.gradients.power_sum(members, self._dense(optimizer, members, grads), self.settings) == 0
        )

    @staticmethod
    def _dense(optimizer: Optimizer, members: Sequence[Member], grads: list[Tensor]) -> list[Tensor]:
        dense = []
        for member, grad in zip(members, summed(members, grads), strict=False):
            if grad.layout != torch.strided:
                optimizer._check_sparse(optimizer.param_groups[member.group], member.label)
                grad = grad.to_dense()
            dense.append(settled(member.param, grad, member.label))
        return dense

    def update(
        self,
        optimizer: Optimizer,
        members: Sequence[Member],
        grads: list[Tensor],
        rule: Rule | None = None,
        purpose: str = "",
        skip: Tensor | None = None,
        keep: bool = False,
        scaling: Scaling | None = None,
    ) -> None:
        """Steps some weights. With a `purpose`, it applies another `rule`, which is no step.

        Such a rule may go without gradients. `keep` keeps the state that a skipped update has created.
        """
        settings, scaling = self.settings, (scaling or self.scaling) if grads else Scaling()
        clips = settings.max_grad_norm is not None and not purpose
        checks = (settings.skip_nonfinite or scaling.check) and not purpose
        if not purpose:
            self.grad_norm = self.skipped = None
        if not members:
            return
        prologue = Prologue(scaling.inverse is not None, clips)
        bound = self._plans.bind(optimizer, members, grads, prologue, rule, purpose)

        extras: dict[str, Any] = {"seed": settings.seed % 2**32, "inverse_scale": scaling.inverse}
        skip = scaling.skip if skip is None else skip
        if clips or checks:
            squares = self.gradients.power_sum(bound.plan.members, bound.grads, settings, absent=bound.absent)
            extras.update(
                grad_square_sum=squares,
                max_grad_norm=settings.max_grad_norm,
                clip_epsilon=optimizer._clip_epsilon,
            )
            self.grad_norm = (
                squares.sqrt() if scaling.inverse is None else squares.sqrt() * scaling.inverse.to(squares)
            )
            if checks:
                skip = ~squares.isfinite() if skip is None else ~squares.isfinite() | skip.to(squares.device)
        bound.run(optimizer, extras, skip)
        if not purpose:
            self.skipped = None if keep else skip
        if keep or not known_to_skip(skip):
            for member, state in zip(bound.plan.members, bound.new_states, strict=False):
                install(optimizer, member.param, state)


def install(optimizer: Optimizer, param: Tensor, state: StateDict) -> None:
    """Replaces a weight's state, in the dictionary that others may be holding."""
    if state or param in optimizer.state:
        live = optimizer.state[param]
        live.clear()
        live.update(state)


def _spread(param: Any) -> tuple[Any, Any]:
    return (param.placements, param.device_mesh.shape) if is_dtensor(param) else (None, None)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, Tensor) else value
