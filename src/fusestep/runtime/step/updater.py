"""Turns weights and gradients into an `Update`: it plans what is new or has changed, and checks the rest."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...backends import Backend
from ...rule.trace import Rule
from ...rule.value import RuleError
from ..launch import counts
from ..launch.cache import LaunchCache
from ..launch.pointers import Inputs
from ..launch.task import GRAD, INDEX, Task, make_indirect_task, make_task
from ..options import check_flags
from ..params import Param
from ..ranks.wrappers import is_wrapper
from ..weights.chunks import SPARE_BYTES
from ..weights.definition import OptimizerView, StateDict
from ..weights.flags import ReadFlags
from ..weights.install import install, ready_for_a_step, replaced_bytes
from ..weights.plan import Planner
from ..weights.program import Action, Variant
from ..weights.slow_paths import SlowPaths, slow_path
from ..weights.state import shared_memory_dtypes
from .global_sums import GlobalSums
from .sparse_rows import SparseRows
from .update import Update

_TENSOR = operator.attrgetter("tensor")


class Updater:
    """For one variant of one rule. It plans each weight once, and again only if something changes."""

    def __init__(self, rule: Rule, variant: Variant, backend: Backend, count: int) -> None:
        """`count` is how many weights the optimizer has."""
        self._rule, self._variant = rule, variant
        self._launches = LaunchCache(backend, count)
        self._weight_norms = LaunchCache(backend, count)
        self._flags: dict[int, ReadFlags] = {}  # for each group, those that its weights were planned with
        self._slow_paths = SlowPaths()
        self._sparse = SparseRows(rule if variant.action == Action.STEP else None, self._launches)
        self.global_sums = GlobalSums(backend, count)

    def prepare(
        self, opt: OptimizerView, params: list[Param], grads: Sequence[Tensor | None], numbers: dict[str, Any]
    ) -> Update:
        """The gradients are split over ranks as their weights are, or are all None."""
        # Stepping in backward comes here for each weight, and must not read every group each time.
        for group in [params[0].group] if len(params) == 1 else list(self._flags):
            if group in self._flags and not self._flags[group].hold_for(opt.groups[group]):
                self._launches.forget_group(group)
                del self._flags[group]
        weights = list(map(_TENSOR, params))
        inputs = Inputs(weights, list(grads), list(map(opt.state.get, weights)), [None] * len(params))
        self._sparse.refresh(opt, params, inputs)

        new_states: dict[Param, StateDict] = {}
        if unplanned := self._launches.unplanned(params):
            new_states |= self._plan(opt, params, grads, inputs, unplanned)
        launch, arguments, misfits = self._launches.try_bind(params, inputs)
        if misfits:
            new_states |= self._plan(opt, params, grads, inputs, misfits)
            launch, arguments = self._launches.bind(params, inputs)
        needs = self.global_sums.needs(opt, params)
        return Update(opt, params, inputs, new_states, launch, arguments, numbers, self._weight_norms, needs)

    def _plan(
        self,
        opt: OptimizerView,
        params: list[Param],
        grads: Sequence[Tensor | None],
        inputs: Inputs,
        places: list[int],
    ) -> dict[Param, StateDict]:
        """Gives the weights at these places new tasks. Returns their state, for the write to install."""
        for group in {params[i].group for i in places}:
            check_flags(opt.groups[group], opt.defaults)
        planner = Planner(opt, self._rule)
        tasks, doubled = [], 0
        for i in places:
            held = inputs.states[i] or {}
            tasks.append(self._task(opt, planner, params[i], grads[i], inputs, i))
            # After a change of format or device, all state would be in memory twice until the write. So
            # most of it is installed now. If the step is refused, the next one needs the same conversion.
            if held and (replaced := replaced_bytes(held, inputs.states[i])):
                doubled += replaced
                if doubled > SPARE_BYTES:
                    install(opt, params[i].tensor, inputs.states[i])
        self._launches.store(tasks)
        self._slow_paths.warn(opt)
        return {params[i]: inputs.states[i] for i in places}

    def _task(
        self, opt: OptimizerView, planner: Planner, param: Param, grad: Tensor | None, inputs: Inputs, i: int
    ) -> Task:
        """Also replaces the gradient and the state at place `i` of `inputs` by ones that fit the task."""
        held, group = inputs.states[i] or {}, opt.groups[param.group]
        plan = planner.plan(param, shared_memory_dtypes(held))
        tensors, geometry, marked = self._sparse.kernel_inputs(opt, param, plan, grad, held)
        inputs.grads[i], inputs.indices[i] = tensors.get(GRAD), tensors.get(INDEX)
        state = inputs.states[i] = ready_for_a_step(opt, param, plan, held)
        counts.forget(state.get("step"))  # another program may have counted since
        for part, _ in plan.state:
            tensors["state", part.key] = state[part.key]
        flags = self._flags.get(param.group) or ReadFlags(group)
        options_read = {**plan.trace.options, **planner.flags_of(param).read_for_slots}
        self._flags[param.group] = flags.widened(group, options_read)

        direct = plan.geometry.shard.mesh is None and not is_wrapper(param.tensor)
        make = make_task if direct else make_indirect_task

        def task_for(variant: Variant) -> Task:
            program = plan.program(None if grad is None else grad.dtype, variant, geometry.indexing)
            return make(
                param, plan.fitted(program, opt.settings.backend), geometry, tensors, plan.decoded_keys
            )

        variant = self._variant._replace(marked=True) if marked else self._variant
        task = task_for(variant)
        if variant.action == Action.STEP:
            sums = (
                task_for(variant._replace(action=Action.PARTIAL_SUMS, track=False))
                if plan.trace.needs_totals
                else None
            )
            self.global_sums.note(param, plan.trace, sums)
            if variant.track:
                whole = {name: x for name, x in tensors.items() if name not in (GRAD, INDEX)}
                program = plan.program(None, Variant(Action.WEIGHT_NORM))
                self._weight_norms.store([make(param, program, plan.geometry, whole, ())])
            layout = task.signature.ndim, task.signature.facts
            self._slow_paths.note(param, slow_path(opt, param, plan, task.program, grad, layout))
        elif variant.action == Action.OTHER_RULE and (plan.trace.global_sums or plan.trace.assigns_shared):
            raise RuleError("Only a step may sum over the optimizer or a group, or assign a slot of theirs.")
        return task
