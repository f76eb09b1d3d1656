"""Turns weights and gradients into an `Update`: it plans what is new or has changed, and checks the rest."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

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
from ..weights.plan import Plan, Planner
from ..weights.program import Action, Variant
from ..weights.slow_paths import SlowPaths, slow_path
from ..weights.state import shared_memory_dtypes
from .global_sums import GlobalSums
from .sparse_rows import SparseRows
from .update import Update

_TENSOR = operator.attrgetter("tensor")


class _Tasks(NamedTuple):
    """One weight's."""

    update: Task
    partial_sums: Task | None
    weight_norm: Task | None

    def of(self, param: Any) -> "_Tasks":
        """The same for another weight. Those that a plan keeps are of None, so that no weight stays alive."""
        update, sums, norm = self
        return _Tasks(update.of(param), sums and sums.of(param), norm and norm.of(param))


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
        inputs = Inputs(weights, list(grads), _states_of(opt.state, weights), [None] * len(params))
        self._sparse.refresh(opt, params, inputs)

        new_states: dict[Param, StateDict] = {}
        if unplanned := self._launches.unplanned(params):
            new_states |= self._plan(opt, params, grads, inputs, unplanned, borrow=True)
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
        borrow: bool = False,
    ) -> dict[Param, StateDict]:
        """Gives the weights at these places new tasks. Returns their state, for the write to install.

        With `borrow`, a weight without state takes the tasks of an earlier one of its plan and strides. That
        skips the checks in Python. Binding makes the same checks, and reports a misfit.
        """
        for group in {params[i].group for i in places}:
            check_flags(opt.groups[group], opt.defaults)
        planner, backend = Planner(opt, self._rule), opt.settings.backend
        tasks, doubled = [], 0
        plans: dict[int, set[Plan]] = defaultdict(set)  # by group
        for i in places:
            param, grad, held = params[i], grads[i], inputs.states[i] or {}
            plan = planner.plan(param, shared_memory_dtypes(held) if held else ())
            plans[param.group].add(plan)
            key = self._variant, backend, _layout(param.tensor, grad)
            shared = borrow and not held and key[-1] is not None
            if shared and (found := plan.tasks.get(key)):
                inputs.states[i] = ready_for_a_step(opt, param, plan, held)
                its = found.of(param)
            else:
                its = self._tasks(opt, plan, param, grad, inputs, i)
                if shared and its.update.outer_specs is None:
                    plan.tasks[key] = its.of(None)
            self._note(opt, plan, its, grad)
            tasks.append(its.update)
            # After a change of format or device, all state would be in memory twice until the write. So
            # most of it is installed now. If the step is refused, the next one needs the same conversion.
            if held and (replaced := replaced_bytes(held, inputs.states[i])):
                doubled += replaced
                if doubled > SPARE_BYTES:
                    install(opt, param.tensor, inputs.states[i])
        for group, used in plans.items():
            kinds = {plan.trace: plan.flags for plan in used}
            read = [each for trace, flags in kinds.items() for each in (trace.options, flags.read_for_slots)]
            self._flags[group] = ReadFlags(opt.groups[group], read, self._flags.get(group))
        self._launches.store(tasks)
        self._slow_paths.warn(opt)
        return {params[i]: inputs.states[i] for i in places}

    def _tasks(
        self, opt: OptimizerView, plan: Plan, param: Param, grad: Tensor | None, inputs: Inputs, i: int
    ) -> _Tasks:
        """Also replaces the gradient and the state at place `i` of `inputs` by ones that fit the tasks."""
        held = inputs.states[i] or {}
        tensors, geometry, marked = self._sparse.kernel_inputs(opt, param, plan, grad, held)
        inputs.grads[i], inputs.indices[i] = tensors.get(GRAD), tensors.get(INDEX)
        state = inputs.states[i] = ready_for_a_step(opt, param, plan, held)
        counts.forget(state.get("step"))  # another program may have counted since
        for part, _ in plan.state:
            tensors["state", part.key] = state[part.key]

        direct = plan.geometry.shard.mesh is None and not is_wrapper(param.tensor)
        make = make_task if direct else make_indirect_task

        def task_for(variant: Variant) -> Task:
            program = plan.program(None if grad is None else grad.dtype, variant, geometry.indexing)
            return make(
                param, plan.fitted(program, opt.settings.backend), geometry, tensors, plan.decoded_keys
            )

        variant = self._variant._replace(marked=True) if marked else self._variant
        update, sums, norm = task_for(variant), None, None
        if variant.action == Action.STEP:
            if plan.trace.needs_totals:
                sums = task_for(variant._replace(action=Action.PARTIAL_SUMS, track=False))
            if variant.track:
                whole = {name: x for name, x in tensors.items() if name not in (GRAD, INDEX)}
                norm = make(param, plan.program(None, Variant(Action.WEIGHT_NORM)), plan.geometry, whole, ())
        elif variant.action == Action.OTHER_RULE and (plan.trace.global_sums or plan.trace.assigns_shared):
            raise RuleError("Only a step may sum over the optimizer or a group, or assign a slot of theirs.")
        return _Tasks(update, sums, norm)

    def _note(self, opt: OptimizerView, plan: Plan, tasks: _Tasks, grad: Tensor | None) -> None:
        """Keeps what a step needs of a weight beside its update."""
        if self._variant.action == Action.STEP:
            param, program, _, signature, _ = tasks.update
            self.global_sums.note(param, plan.trace, tasks.partial_sums)
            if tasks.weight_norm:
                self._weight_norms.store([tasks.weight_norm])
            layout = signature.ndim, signature.facts
            self._slow_paths.note(param, slow_path(opt, param, plan, program, grad, layout))


def _layout(weight: Tensor, grad: Tensor | None) -> Hashable:
    """What picks a new weight's tasks beside its plan; None for a sparse gradient, whose rows do too."""
    if grad is None:
        return type(weight), weight.stride()
    return None if grad.is_sparse else (type(weight), weight.stride(), grad.dtype)


def _states_of(state: Mapping[Tensor, StateDict], weights: list[Tensor]) -> list[Any]:
    """A lookup calls `Tensor.__hash__`, which is Python. Usually the state is in the weights' order."""
    if len(state) == len(weights) and all(map(operator.is_, state, weights)):
        return list(state.values())
    return list(map(state.get, weights))
