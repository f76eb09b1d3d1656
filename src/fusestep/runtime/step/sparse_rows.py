"""Lets a step visit only the rows that a sparse gradient names, where the optimizer asks for that."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ...rule.trace import Rule
from ..launch.cache import LaunchCache
from ..launch.pointers import Inputs
from ..launch.task import GRAD, INDEX, WEIGHT, Name, label_of
from ..launch.tensors import check_gradient, check_kind
from ..params import Param
from ..ranks.geometry import Geometry
from ..weights.definition import OptimizerView, StateDict
from ..weights.plan import Plan
from .gradients import dense, entries_of

_MARKED = 0  # the capacity of a task that visits every row


class KernelInputs(NamedTuple):
    tensors: dict[Name, Tensor]
    geometry: Geometry
    marked: bool = False


class SparseRows:
    def __init__(self, rule: Rule | None, launches: LaunchCache) -> None:
        """`rule` is the step's, or None for an update that is no step."""
        self._rule, self._launches = rule, launches
        self._capacities: dict[Param, int] = {}  # how many rows each sparse weight's task has room for

    def _applies(self, opt: OptimizerView, param: Param, grad: Tensor | None) -> bool:
        definition, group = opt.definition, opt.groups[param.group]
        sparse = grad is not None and grad.is_sparse
        return sparse and self._rule == definition.rule and definition.updates_named_entries(group)

    def _note(self, param: Param, capacity: int | None) -> None:
        """Drops the weight's task if its capacity differs, or a dense gradient of that shape would fit it."""
        if capacity != self._capacities.get(param):
            self._launches.forget(param)
            self._capacities.pop(param, None)
            if capacity is not None:
                self._capacities[param] = capacity

    def refresh(self, opt: OptimizerView, params: list[Param], inputs: Inputs) -> None:
        """Replaces each sparse gradient in `inputs` by its summed rows, if its task expects those."""
        if not self._capacities:
            return
        for i in [i for i, x in enumerate(params) if x in self._capacities]:
            param, grad = params[i], inputs.grads[i]
            if not self._applies(opt, param, grad):
                self._note(param, None)
            elif (capacity := self._capacities[param]) != _MARKED:
                rows = entries_of(opt, param, grad).summed(opt.settings.backend, capacity)
                inputs.indices[i], inputs.grads[i] = rows

    def kernel_inputs(
        self, opt: OptimizerView, param: Param, plan: Plan, grad: Tensor | None, state: StateDict
    ) -> KernelInputs:
        """The weight, and the gradient in a form that a kernel can read."""
        tensors = {WEIGHT: param.tensor}
        if grad is None:
            return KernelInputs(tensors, plan.geometry)
        if not self._applies(opt, param, grad):
            grad = dense(opt, param, grad)
            check_gradient(param.tensor, grad, param.label)
            return KernelInputs({**tensors, GRAD: grad}, plan.geometry)
        entries, backend = entries_of(opt, param, grad), opt.settings.backend
        check_kind(entries.values, label_of(GRAD, param))
        if plan.why_every_row(entries.sparse_dim, param.tensor, state):
            self._note(param, _MARKED)
            return KernelInputs({**tensors, GRAD: entries.dense(backend)}, plan.geometry, marked=True)
        numbers, values = entries.summed(backend, self._capacities.get(param, 0))
        self._note(param, len(values))
        geometry = replace(plan.geometry, picked=(len(values), values.shape[1]))
        return KernelInputs({**tensors, GRAD: values, INDEX: numbers}, geometry)
