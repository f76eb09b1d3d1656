"""An update of some weights by one rule: checked and prepared aside, then written whole or not at all."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.job import BEGUN, FINISHED
from ...rule.trace import Rule
from ...rule.value import RuleError
from ..launch import counts
from ..launch.cache import Launches
from ..launch.device import Write
from ..launch.launch import Launch, known_to_skip
from ..launch.pointers import Arguments, Inputs
from ..launch.task import GRAD, INDEX, Task, make_indirect_task, make_task
from ..params import Param
from ..ranks.rows import RowGather
from ..ranks.shards import local
from ..ranks.wrappers import inside, is_wrapper
from ..weights.average import AT_REST
from ..weights.definition import OptimizerView, StateDict
from ..weights.flags import ReadFlags
from ..weights.install import conformed, install
from ..weights.plan import Planner
from ..weights.program import PARTIAL_SUMS, GradTransform
from ..weights.slow_paths import SlowPaths, slow_path
from ..weights.state import shared_dtypes
from .global_sums import NOTHING, Pool, Shape
from .interrupts import interrupts_put_off
from .picking import Picker

_PARAM = operator.attrgetter("tensor")
_LISTED = 6  # weights named in a message

# Bookkeeping that belongs to an update, told whether all of it was written. It may be called twice.
Record = Callable[[bool], None]


def listed(params: Sequence[Param]) -> str:
    return ", ".join(param.label for param in params[:_LISTED]) + (", ..." if params[_LISTED:] else "")


class Update(NamedTuple):
    """Everything is checked, and nothing in the optimizer has changed."""

    opt: OptimizerView
    params: list[Param]
    inputs: Inputs  # with gradients that kernels can read
    new_states: dict[Param, StateDict]
    launch: Launch
    arguments: Arguments
    global_sums: tuple[Pool, Shape] | None  # if the rule joins the weights

    def commit(self, settings: Mapping[str, Any], skip: Tensor | None, record: Record) -> None:
        """Writes it. After an exception at any point, the optimizer knows of whatever was written."""
        if known_to_skip(skip):
            self.launch.run(self.arguments, self.opt.applied_groups, settings, skip)
            record(True)
            return
        gather = self._row_gather()
        log: list[Write] = []
        whole = False
        with contextlib.nullcontext() if self.launch.atomic and not gather else interrupts_put_off():
            try:
                self.launch.run(self.arguments, self.opt.applied_groups, settings, skip, log)
                if gather:
                    gather.run()
                whole = True
                self._keep(self.params)
                record(True)
            except BaseException as error:
                self._recover(error, log, record, shared=whole or not gather)
                raise

    def keep_state_only(self) -> None:
        try:
            self._install(self.params)
        except BaseException:
            self._install(self.params)
            raise

    def _row_gather(self) -> RowGather | None:
        rows = [task.param.tensor for task in self.launch.sharded if task.geometry.shard.kind == "rows"]
        mesh = self.opt.settings.shard_state
        return RowGather(rows, mesh) if rows and mesh is not None and self.launch.writes_weights else None

    def _install(self, params: list[Param]) -> None:
        if not self.new_states:
            return
        for param in params:
            if param in self.new_states:
                install(self.opt, param.tensor, self.new_states[param])

    def _keep(self, written: list[Param]) -> None:
        self._install(written)
        if self.launch.writes_weights:
            # Kernels write behind autograd's back; this makes a graph that saved an old weight complain.
            weights = self.inputs.weights if written is self.params else list(map(_PARAM, written))
            pieces = (
                [x for p in weights for x in (local(p), inside(local(p)))] if self.launch.indirect else []
            )
            torch.autograd.graph.increment_version(weights + pieces if pieces else weights)

    def _recover(self, error: BaseException, log: list[Write], record: Record, shared: bool) -> None:
        """`shared` is whether the other ranks have this rank's rows, if they need them."""
        present = set(self.params)
        finished = [m for params, progress in log for m in params[: progress[FINISHED]] if m in present]
        begun = [m for params, progress in log for m in params[progress[FINISHED] : progress[BEGUN]]]
        unsure = [m for m in dict.fromkeys(begun) if m in present and m not in finished]
        if not finished and not unsure:
            return
        whole = shared and len(finished) == len(present)
        self._keep(finished + unsure)
        record(whole)
        if whole:
            error.add_note("fusestep had completed this update before the exception.")
            return
        text = f"fusestep has updated {len(finished)} of {len(present)} weights"
        text += f": {listed(finished)}." if finished else "."
        if unsure:
            text += f" It may have written part of {len(unsure)} more: {listed(unsure)}."
        if not shared:
            text += " The other ranks may lack this rank's rows of them."
        error.add_note(f"{text} Load a checkpoint to undo that.")


class Sequel:
    """A `Record` that first writes a second update, once. So an exception finds both written, or neither."""

    def __init__(
        self, update: Update, settings: Mapping[str, Any], skip: Tensor | None, record: Record
    ) -> None:
        self._update, self._settings, self._skip, self._record = update, settings, skip, record
        self._written = False

    def __call__(self, whole: bool) -> None:
        if whole and not self._written:
            self._update.commit(self._settings, self._skip, self._note)
        self._record(whole)

    def _note(self, whole: bool) -> None:
        self._written = True


class Updater:
    """Prepares the updates by one rule. It plans each weight once, and again only if something changes."""

    def __init__(
        self, rule: Rule, purpose: str, transform: GradTransform, new_launches: Callable[[], Launches]
    ) -> None:
        """A `purpose` makes the update no step: it is not counted, and has rounding noise of its own."""
        self._rule, self._purpose, self._transform = rule, purpose, transform
        self._launches, self._new_launches = new_launches(), new_launches
        self._slow_paths = SlowPaths()
        self._flags: dict[int, ReadFlags] = {}
        self._shapes: dict[Param, Shape] = {}
        self._picker = Picker(None if purpose else rule, self._launches)
        self._pool: Pool | None = None  # once the rule has joined any weights

    def _shape(self, opt: OptimizerView, params: list[Param]) -> Shape:
        first, *others = {self._shapes.get(param, NOTHING): param for param in params}.items()
        for _, param in others:
            raise ValueError(
                f"{opt.definition.name} has sums or state of the whole optimizer, and they differ between "
                f"{first[1].label} and {param.label}. Give their groups the same options"
            )
        return first[0]

    def prepare(self, opt: OptimizerView, params: list[Param], grads: Sequence[Tensor | None]) -> Update:
        """The gradients are split as their weights are, or all None."""
        # Stepping in backward comes here for each weight, and must not read every group each time.
        for group in [params[0].group] if len(params) == 1 else list(self._flags):
            if group in self._flags and not self._flags[group].hold_for(opt.groups[group]):
                self._launches.forget_group(group)
                del self._flags[group]
        weights = list(map(_PARAM, params))
        inputs = Inputs(weights, list(grads), list(map(opt.state.get, weights)), [None] * len(params))
        self._picker.refresh(opt, params, inputs)
        new_states: dict[Param, StateDict] = {}
        planner = Planner(opt, self._rule)
        renew = functools.partial(self._renew, opt, planner, params, grads, inputs, new_states)
        launch, arguments = self._launches.prepare(params, inputs, renew)
        self._slow_paths.warn(opt)
        global_sums = None
        if self._pool is not None and (shape := self._shape(opt, params)) != NOTHING:
            global_sums = self._pool, shape
        return Update(opt, params, inputs, new_states, launch, arguments, global_sums)

    def _renew(
        self,
        opt: OptimizerView,
        planner: Planner,
        params: list[Param],
        grads: Sequence[Tensor | None],
        inputs: Inputs,
        new_states: dict[Param, StateDict],
        i: int,
    ) -> Task:
        param, grad = params[i], grads[i]
        held = inputs.states[i] or {}
        plan, group = planner.plan(param, shared_dtypes(held)), opt.groups[param.group]
        tensors, geometry, marked = self._picker.usable(opt, param, plan, grad, held)
        state = new_states[param] = inputs.states[i] = conformed(opt, param, plan, held)
        counts.forget(state.get("step"))  # another program may have counted since
        for part, _ in plan.state:
            tensors["state", part.key] = state[part.key]
        transform = self._transform._replace(marked=True) if marked else self._transform
        inputs.grads[i], inputs.indices[i] = tensors.get(GRAD), tensors.get(INDEX)
        flags = self._flags.get(param.group) or ReadFlags(group)
        self._flags[param.group] = flags.widened(
            group, {**plan.trace.options, **planner.flags_of(param).read_for_slots}
        )
        direct = plan.geometry.shard.mesh is None and not is_wrapper(param.tensor)

        def task(purpose: str) -> Task:
            program = plan.program(
                None if grad is None else grad.dtype, transform, purpose, geometry.indexing
            )
            make = make_task if direct else make_indirect_task
            program = plan.fitted(program, opt.settings.backend)
            return make(param, program, geometry, tensors, plan.decoded_keys)

        self._shapes.pop(param, None)
        if plan.trace.spans_weights and self._purpose != AT_REST:
            if self._purpose and (plan.trace.global_sums or plan.trace.assigns_shared):
                raise RuleError("Only a step may sum over the optimizer, or assign a slot of the optimizer.")
            self._shapes[param] = Shape.of(plan.trace)
            self._pool = self._pool or Pool(self._new_launches)
            self._pool.note(param, task(PARTIAL_SUMS if plan.trace.global_sums else self._purpose))
        made = task(self._purpose)
        if not self._purpose:
            layout = made.signature.ndim, made.signature.facts
            self._slow_paths.note(param, slow_path(opt, param, plan, made.program, grad, layout))
        return made
