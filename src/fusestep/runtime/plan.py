"""A compiled update of a set of weights, and the quick test of whether it still applies."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..rule.trace import Rule, shape_of
from . import checks, collectives, recipes
from .batch import Batch, Task, known_to_skip
from .members import RUNTIME_FLAGS, Member, Planner, Spec
from .numbers import Groups
from .recipes import Prologue
from .shards import is_dtensor, local
from .state import StateDict

if TYPE_CHECKING:
    from .optimizer import Optimizer


def _getter(keys: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda state: [state[key] for key in keys]


def fill_gaps(
    covered: Sequence[Member], members: Sequence[Member], grads: list[Tensor]
) -> tuple[list[Tensor], list[int]]:
    """A gradient for each of `covered`, and the places of those that only stand in for a missing one."""
    given = dict(zip(members, grads, strict=True))
    absent = [i for i, member in enumerate(covered) if member not in given]
    # A weight has the shape and layout that its gradient would have, and costs no memory.
    return [given[each] if each in given else each.param.detach() for each in covered], absent


@dataclass(frozen=True)
class Bound:
    """A plan with the live tensors of one update."""

    plan: Plan
    tensors: list[Tensor]
    grads: list[Tensor]  # one for each of the plan's members, or none
    absent: list[int]  # the members that sit this update out
    new_states: Sequence[StateDict] = ()  # of a new plan's members, not yet in the optimizer

    def run(self, optimizer: Optimizer, extras: Mapping[str, Any], skip: Tensor | None) -> None:
        plan = self.plan
        plan.batch.run(self.tensors, optimizer.param_groups, extras, skip, self.absent)
        if known_to_skip(skip):
            return
        if plan.rows:
            mesh = plan.rows[0][1].mesh
            assert mesh is not None
            collectives.share_rows([plan.params[i] for i, _ in plan.rows], mesh)
        absent = set(self.absent)
        moved = [p for i, p in enumerate(plan.params) if i not in absent] if absent else plan.params
        # Kernels write behind autograd's back; this makes a graph that saved an old weight complain.
        torch.autograd.graph.increment_version(moved)
        if plan.sharded:
            torch.autograd.graph.increment_version([local(p) for p in moved if is_dtensor(p)])


class Plan:
    """Its tensors are the weights, then their gradients (if it takes any), then their state."""

    batch: Batch
    _layouts: list[Any] | None

    def __init__(self, members: list[Member], specs: list[Spec], groups: Groups, with_grads: bool) -> None:
        self.members = members
        self.params = [member.param for member in members]
        shards = [spec.geometry.shard for spec in specs]
        self.sharded = any(shard.mesh is not None for shard in shards)
        self.rows = [(i, shard) for i, shard in enumerate(shards) if shard.kind == "rows"]
        self._with_grads = with_grads
        self._keys = [[part.buffer.name for part in spec.recipe.parts] for spec in specs]
        self._getters = list(map(_getter, self._keys))
        watched: dict[tuple[int, str], bool] = {}
        for group, trace in {(m.group, spec.recipe.trace) for m, spec in zip(members, specs, strict=True)}:
            for name, tested in (
                dict.fromkeys((*RUNTIME_FLAGS, "lr_multiplier"), False) | dict(trace.options)
            ).items():
                watched[group, name] = watched.get((group, name), False) or tested
        self._watched = [(*key, tested) for key, tested in watched.items()]
        self._flags = self._read_flags(groups)
        self._owners: list[int] | None = None  # the ids of the keys of `optimizer.state`
        self._places: list[int] = []

    @classmethod
    def make(
        cls,
        optimizer: Optimizer,
        members: list[Member],
        grads: list[Tensor],
        absent: list[int],
        *,
        prologue: Prologue,
        rule: Rule | None,
        purpose: str,
    ) -> Bound:
        """Checks everything, and prepares the state. It changes nothing in the optimizer."""
        engine, planner = optimizer._engine, Planner(optimizer, rule=rule)
        specs = [planner.spec(member) for member in members]
        for member, grad in zip(members, grads, strict=False):
            checks.check_gradient(member.param, grad, member.label)
        plan = cls(members, specs, optimizer.param_groups, bool(grads))
        if absent and plan.sharded:
            raise ValueError("ranks plan for exactly the weights that have gradients")
        states = [
            engine.conformed(optimizer, member, spec, optimizer.state.get(member.param) or {})
            for member, spec in zip(members, specs, strict=True)
        ]
        for i in absent:
            old = optimizer.state.get(members[i].param, {})
            if old.keys() != states[i].keys() or any(old[key] is not x for key, x in states[i].items()):
                raise ValueError("a weight without a gradient keeps its state as it is")

        labels = [member.label for member in members]
        labels += [f"the gradient of {label}" for label in labels[: len(grads)]]
        tasks = []
        for i, (member, spec, keys) in enumerate(zip(members, specs, plan._keys, strict=True)):
            places = {"weight": i, **({"grad": len(members) + i} if grads else {})}
            places.update(zip(keys, itertools.count(len(labels))))
            labels += [f"{key!r} of {member.label}" for key in keys]
            program = recipes.program(spec.recipe, grads[i].dtype if grads else None, prologue, purpose)
            tasks.append(Task(program, spec.geometry, places, member.group, member.index))
        tensors = plan._gather(grads, states)
        plan._layouts = _layouts(tensors) if plan.sharded else None
        tensors = plan._localize(tensors)
        plan.batch = Batch(tasks, tensors, labels, engine.settings.backend)
        return Bound(plan, tensors, grads, absent, states)

    def _read_flags(self, groups: Groups) -> list[Any]:
        return [shape_of(groups[group].get(name), tested) for group, name, tested in self._watched]

    def _states(self, state: Mapping[Tensor, StateDict]) -> Iterable[StateDict | None]:
        """Each weight's state. Hashing a tensor is slow, so a large plan remembers where they are."""
        if len(state) > 2 * len(self.params):
            return map(state.get, self.params)
        owners = list(map(id, state))
        if owners != self._owners:
            places = dict(zip(owners, itertools.count()))
            self._owners, self._places = owners, [places.get(id(p), -1) for p in self.params]
        return map([*state.values(), None].__getitem__, self._places)

    def _gather(self, grads: list[Tensor], states: Iterable[StateDict | None]) -> list[Tensor]:
        parts = itertools.chain.from_iterable(map(operator.call, self._getters, states))
        return [*self.params, *grads, *parts]

    def _localize(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self.sharded:
            return tensors
        tensors = [getattr(x, "_local_tensor", x) for x in tensors]
        for i, shard in self.rows:
            for j in (i, len(self.params) + i)[: 1 + self._with_grads]:
                tensors[j] = shard.select(tensors[j].detach())
        return tensors

    def idle(self, optimizer: Optimizer, members: Sequence[Member]) -> list[Member]:
        """Its other members, if they may get gradients again and a plan can cover them meanwhile."""
        if self.sharded or not self._with_grads:
            return []
        present = set(members)
        return [
            each
            for each, keys in zip(self.members, self._keys, strict=True)
            if each not in present and all(key in optimizer.state.get(each.param, ()) for key in keys)
        ]

    def match(self, optimizer: Optimizer, members: list[Member], grads: list[Tensor]) -> Bound | None:
        """The live tensors, if this plan is right for them and for the groups' flags."""
        absent: list[int] = []
        if members != self.members:
            if self.sharded or not (self._with_grads and grads):
                return None
            grads, absent = fill_gaps(self.members, members, grads)
            if len(members) + len(absent) != len(self.members):
                return None
        if self._read_flags(optimizer.param_groups) != self._flags:
            return None
        try:
            tensors = self._gather(grads, self._states(optimizer.state))
        except (KeyError, TypeError):  # some state has been removed
            return None
        if self.sharded and _layouts(tensors) != self._layouts:
            return None
        if self.rows and any(grad.layout != torch.strided for grad in grads):
            return None
        tensors = self._localize(tensors)
        if not self.batch.watch.fits(tensors) or (absent and not self.batch.watch.accepts(tensors)):
            return None
        return Bound(self, tensors, grads, absent)


def _layouts(tensors: list[Any]) -> list[Any]:
    """What the local tensors do not show: each DTensor's mesh, placements and shape."""
    return [getattr(x, "_spec", None) or getattr(x, "shape", None) for x in tensors]
