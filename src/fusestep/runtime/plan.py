"""A compiled update of a fixed set of weights, and the quick test of whether it still applies."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..rule.trace import Rule, shape_of
from . import checks, collectives, recipes
from .batch import Batch, Task
from .members import RUNTIME_FLAGS, Member, Planner
from .recipes import Prologue
from .shards import is_dtensor, local
from .state import StateDict

if TYPE_CHECKING:
    from .optimizer import Optimizer


def _getter(keys: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda state: [state[key] for key in keys]


class Plan:
    """Its tensors are the weights, then their gradients (if it takes any), then their state."""

    def __init__(
        self,
        optimizer: Optimizer,
        members: Sequence[Member],
        grads: list[Tensor],
        prologue: Prologue,
        rule: Rule | None = None,
        purpose: str = "",
    ) -> None:
        """Checks everything, and prepares state in `new_states`. It changes nothing in the optimizer."""
        engine, groups = optimizer._engine, optimizer.param_groups
        planner = Planner(optimizer, rule=rule)
        specs = [planner.spec(member) for member in members]
        for member, grad in zip(members, grads, strict=False):
            checks.check_gradient(member.param, grad, member.label)
        self.params = [member.param for member in members]
        self.new_states: list[StateDict] = [
            engine.conformed(optimizer, member, spec, optimizer.state.get(member.param) or {})
            for member, spec in zip(members, specs, strict=True)
        ]

        labels = [member.label for member in members]
        labels += [f"the gradient of {label}" for label in labels[: len(grads)]]
        tasks, self._getters = [], []
        watched: dict[tuple[int, str], bool] = {}
        for i, (member, spec) in enumerate(zip(members, specs, strict=True)):
            keys = [part.buffer.name for part in spec.recipe.parts]
            places = {"weight": i, **({"grad": len(members) + i} if grads else {})}
            places.update(zip(keys, itertools.count(len(labels))))
            labels += [f"{key!r} of {member.label}" for key in keys]
            program = recipes.program(spec.recipe, grads[i].dtype if grads else None, prologue, purpose)
            tasks.append(Task(program, spec.geometry, places, member.group, member.index))
            self._getters.append(_getter(keys))
        for group, trace in {
            (member.group, spec.recipe.trace) for member, spec in zip(members, specs, strict=True)
        }:
            for name, tested in [
                *trace.options.items(),
                *((name, False) for name in (*RUNTIME_FLAGS, "lr_multiplier")),
            ]:
                watched[group, name] = watched.get((group, name), False) or tested
        self._watched = [(*key, tested) for key, tested in watched.items()]
        self._flags = self._read_flags(groups)

        self._sharded = any(spec.geometry.shard.mesh is not None for spec in specs)
        self._rows = [
            (i, spec.geometry.shard) for i, spec in enumerate(specs) if spec.geometry.shard.kind == "rows"
        ]
        self._with_grads = bool(grads)
        tensors = self._gather(grads, self.new_states)
        self._layouts = _layouts(tensors) if self._sharded else None
        self.new_tensors = self._localize(tensors)
        self._batch = Batch(tasks, self.new_tensors, labels, engine.settings.backend)

    def _read_flags(self, groups: list[dict[str, Any]]) -> list[Any]:
        return [shape_of(groups[group].get(name), tested) for group, name, tested in self._watched]

    def _gather(self, grads: list[Tensor], states: Any) -> list[Tensor]:
        return [
            *self.params,
            *grads,
            *itertools.chain.from_iterable(map(operator.call, self._getters, states)),
        ]

    def _localize(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self._sharded:
            return tensors
        tensors = [getattr(x, "_local_tensor", x) for x in tensors]
        for i, shard in self._rows:
            for j in (i, len(self.params) + i)[: 1 + self._with_grads]:
                tensors[j] = shard.select(tensors[j].detach())
        return tensors

    def match(self, optimizer: Optimizer, grads: list[Tensor]) -> list[Tensor] | None:
        """The live tensors, if this plan is right for them and for the groups' flags."""
        if self._read_flags(optimizer.param_groups) != self._flags:
            return None
        try:
            tensors = self._gather(grads, map(optimizer.state.get, self.params))
        except (KeyError, TypeError):  # some state has been removed
            return None
        if self._sharded and _layouts(tensors) != self._layouts:
            return None
        if self._rows and any(grad.layout != torch.strided for grad in grads):
            return None
        tensors = self._localize(tensors)
        return tensors if self._batch.watch.fits(tensors) else None

    def run(
        self, optimizer: Optimizer, tensors: list[Tensor], extras: Mapping[str, Any], skip: Tensor | None
    ) -> None:
        self._batch.run(tensors, optimizer.param_groups, extras, skip)
        if skip is not None and skip.is_cpu and skip:
            return
        if self._rows:
            mesh = self._rows[0][1].mesh
            assert mesh is not None
            collectives.share_rows([self.params[i] for i, _ in self._rows], mesh)
        # Kernels write behind autograd's back; this makes a graph that saved an old weight complain.
        torch.autograd.graph.increment_version(self.params)
        if self._sharded:
            torch.autograd.graph.increment_version([local(p) for p in self.params if is_dtensor(p)])


def _layouts(tensors: list[Any]) -> list[Any]:
    """What the local tensors do not show: each DTensor's mesh, placements and shape."""
    return [getattr(x, "_spec", None) or getattr(x, "shape", None) for x in tensors]
