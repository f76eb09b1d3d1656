"""Spreads one step over the backward pass and the `step()` that follows it."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ...rule.trace import MASKS
from ..notes import add_note
from ..options import PER_WEIGHT_LIMIT, check_before_step
from ..params import Groups, Param
from ..step.interrupts import interrupts_put_off
from ..step.outcome import note_update
from ..step.scaling import UNSCALED, Scaling, inverse_scale
from ..step.stepper import Stepper
from ..step.update import Update
from ..weights.definition import MicroBatchRules, OptimizerView
from ..weights.master import widened
from . import global_hooks, stale_reads
from .hooks import GradientHooks
from .placeholders import (
    Spent,
    Summed,
    Zeros,
    allocate_zeros,
    in_the_momentum,
    put,
    second_gradient,
    too_late,
)
from .progress import Progress, Sum
from .requirements import NEEDS_ALL, check_optimizer, check_scaler, wait_for_offload


class Access(NamedTuple):
    """How a hook reaches the optimizer."""

    opt: OptimizerView
    lock: threading.RLock
    stepper: Callable[[OptimizerView], Stepper]
    accumulating: bool


class Driver:
    """The optimizer owns it, and it holds the optimizer's `access` method weakly."""

    def __init__(self, access: Callable[[], Access], scaler: Any) -> None:
        self.progress = Progress()
        self._hooks = GradientHooks()
        self._access = weakref.WeakMethod(access)
        self._removed = self._told_of_alias = False
        # The weights whose gradients the ordinary step would have left in `.grad` until `zero_grad()`, by id.
        self._freed: dict[int, Param] = {}
        self._sparse_zeros: dict[int, Tensor] = {}  # for those among them whose gradients were sparse
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"step_in_backward() takes a GradScaler, not a {type(scaler).__name__}")
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        opt, _, stepper, _ = access()
        _torch.require_autograd_internals()
        check_optimizer(opt, stepper(opt).param_list.params)
        check_scaler(self._scaler)
        self._follow(stepper(opt))
        self._hooks.look_again()  # the model may yet be wrapped
        global_hooks.add(self)

    @property
    def active(self) -> bool:
        """Micro-batches that are in the state already need one more `finish`, even after `remove`."""
        return not self._removed or bool(self.progress.summing)

    def remove(self) -> None:
        self._removed = True
        for param in self._hooks.followed:
            allocate_zeros(param.tensor)
        self._hooks.remove()
        global_hooks.remove(self)
        self.progress.forget_moves()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the modules that this needs may be gone
            self.remove()
            self.forget_step()

    def _follow(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._hooks.follow(stepper.param_list.params, self._on_gradient)

    # During backward.

    @contextlib.contextmanager
    def backward_pass(self, roots: Any, has_inputs: bool) -> Iterator[None]:
        progress = self.progress
        before = len(progress.moved), len(progress.summing)
        try:
            if progress.moved:
                stale_reads.refuse_graph(roots, has_inputs, progress.moved)
                for param in progress.moved.values():
                    stale_reads.guard(param)
            yield
        except BaseException as error:
            self._add_note(error)
            if (len(progress.moved), len(progress.summing)) != before:
                warnings.warn(f"Backward stopped at an exception. {self._describe()}", RuntimeWarning, 1)
            raise
        finally:
            for param in list(progress.moved.values()):
                stale_reads.release(param)

    def _on_gradient(self, weight: Tensor) -> None:
        """Autograd's hook, once the weight's gradient is complete."""
        access = self._access()
        # A pipeline schedule makes FSDP2 call the hooks after backward, and then scales the gradients.
        if access is None or weight.grad is None or not _torch.in_backward():
            return
        opt, lock, stepper, accumulating = access()
        with lock:
            progress = self.progress
            if moved := progress.moved.get(id(weight)):  # the loop has dropped the placeholder
                raise second_gradient(moved.label)
            scaling = progress.scaling or self._begin(opt, stepper(opt))
            if (param := self._hooks.params.get(id(weight))) is None:
                return
            allocate_zeros(weight)
            begun = progress.summing.get(id(weight))
            grad = begun.added() if begun else weight.grad
            if grad is None:
                raise RuntimeError(in_the_momentum(f"discarding the gradient of {param.label}"))
            wait_for_offload(grad)
            # Under FSDP2 another node calls the hook, and graphs hold a gathered copy instead of the weight.
            in_graph = getattr(_torch.autograd_node(), "variable", None) is weight
            if not accumulating and not (in_graph and self._must_wait(param)):
                self._move(opt, param, [grad], scaling)
                if in_graph:
                    stale_reads.guard(param)
            elif begun:
                self._sum(opt, param, grad, scaling, begun.rules)
            elif accumulating and (rules := _micro_batch_rules(opt, param)):
                self._sum(opt, param, grad, scaling, rules)

    def _begin(self, opt: OptimizerView, stepper: Stepper) -> Scaling:
        self._follow(stepper)
        check_before_step(opt.groups, opt.settings)
        opt.definition.check_step()
        stepper.agreement.check_once(opt, ())
        check_scaler(self._scaler)  # a checkpoint can change it
        if self._scaler is not None and _torch.loss_scale(self._scaler) is None:
            raise RuntimeError("step_in_backward() has a scaler. Call scaler.scale(loss).backward()")
        self._freed = {}
        self.progress.scaling = UNSCALED if self._scaler is None else Scaling(inverse_scale(self._scaler))
        return self.progress.scaling

    def _must_wait(self, param: Param) -> bool:
        waits = stale_reads.has_alias(param.tensor)
        if waits and not self._told_of_alias:
            self._told_of_alias = True
            warnings.warn(
                f"step_in_backward() leaves {param.label} to step(), and so keeps its gradient until then: "
                "another tensor shares its memory, such as a detach(), a state_dict() or a retained graph",
                stacklevel=1,
            )
        return waits

    def _sum(
        self, opt: OptimizerView, param: Param, grad: Tensor, scaling: Scaling, rules: MicroBatchRules
    ) -> None:
        """Adds a micro-batch to the weight's state."""
        progress = self.progress
        progress.note_options(opt.groups, [param.group], rules.options)
        rule = rules.next if id(param.tensor) in progress.summing else rules.first

        def record() -> None:
            progress.summing[id(param.tensor)] = Sum(param, rules, put(Summed, param))
            if opt.settings.track_norms:
                self._add_to_total(param, grad, scaling)

        _write(self._stepper.prepare(opt, [param], [grad], rule, "sum", scaling), record)

    def _move(self, opt: OptimizerView, param: Param, grads: list[Tensor], scaling: Scaling) -> None:
        """Steps one weight. It needs no gradient if its state has micro-batches."""
        progress, key = self.progress, id(param.tensor)
        if not progress.moved:
            progress.note_options(
                opt.groups, range(len(opt.groups)), [*opt.defaults, *MASKS, PER_WEIGHT_LIMIT]
            )
        begun = progress.summing.get(key)
        rule = None if begun is None else begun.rules.last if grads else begun.rules.move

        def record() -> None:
            self._note_layout(param)
            progress.moved[key] = param
            progress.summing.pop(key, None)
            put(Spent, param)

        update = self._stepper.prepare(opt, [param], grads, rule, scaling=scaling)
        _write(update, record)
        note_update(self._stepper.outcome, update)
        if key in progress.totals:
            for grad in grads:
                self._add_to_total(param, grad, scaling)
            self._stepper.outcome.runs |= self._stepper.gradients.squares(
                opt, [param], [progress.totals.pop(key)]
            )

    def _add_to_total(self, param: Param, grad: Tensor, scaling: Scaling) -> None:
        totals, part = self.progress.totals, scaling.unscaled(widened(grad))
        totals[id(param.tensor)] = part + totals[id(param.tensor)] if id(param.tensor) in totals else part

    def _note_layout(self, param: Param) -> None:
        if (grad := param.tensor.grad) is not None and grad.is_sparse:
            self._sparse_zeros[id(param.tensor)] = torch.zeros_like(grad)

    def _add_note(self, error: BaseException) -> None:
        if self.progress.begun:
            add_note(error, self._describe())

    def _describe(self) -> str:
        return self.progress.describe(self._stepper.outcome.number + 1, len(self._hooks.params))

    # In `step()`.

    def finish(self, opt: OptimizerView, stepper: Stepper, asked: Scaling) -> None:
        """Updates the weights that backward has not moved, and ends the step.

        After an exception the step is still open, and another `step()` goes on with it.
        """
        self._stepper, progress = stepper, self.progress
        scaled = asked.inverse is not None or asked.skip is not None
        if self._scaler is None and not progress.begun:
            scaling = asked
        else:  # after an explicit `unscale_`, the scaler gives no inverse: what is left is unscaled
            scaling = Scaling(asked.inverse) if scaled else progress.scaling or UNSCALED
        with interrupts_put_off():
            try:
                progress.find_fault(opt.groups, scaled and self._scaler is None)
                self._step_the_rest(opt, scaling)
            except BaseException as error:
                self._add_note(error)
                raise
            self._freed = dict(progress.moved)
            self.forget_step()
        if progress.fault:
            raise RuntimeError(progress.fault)
        if not self._removed:
            self._follow(stepper)

    def _step_the_rest(self, opt: OptimizerView, scaling: Scaling) -> None:
        progress, stepper = self.progress, self._stepper
        for param in stepper.param_list.params:
            allocate_zeros(param.tensor)
            if begun := progress.summing.get(id(param.tensor)):
                self._move(opt, param, [] if (grad := begun.added()) is None else [grad], scaling)
        params, _ = stepper.param_list.with_gradients(progress.moved)
        number = stepper.outcome.number
        try:
            stepper.step(opt, scaling, progress.moved)
            self._note_rest(params)
        except BaseException:
            if stepper.outcome.number > number:
                self._note_rest(params)
            raise

    def _note_rest(self, params: list[Param]) -> None:
        for param in params:
            self._note_layout(param)
            self.progress.moved[id(param.tensor)] = param

    def forget_step(self) -> None:
        """Takes the placeholders away."""
        self.progress.forget_moves()
        for begun in self.progress.summing.values():
            begun.param.tensor.grad = None
        self.progress = Progress()

    # What else a training loop may do.

    def check_between_steps(self, action: str) -> None:
        if self.progress.summing:
            raise RuntimeError(in_the_momentum(action))

    def check_step_ended(self, action: str) -> None:
        if self.progress.begun:
            raise RuntimeError(f"step_in_backward() has begun a step. Call optimizer.step() before {action}")

    def check_gradients_kept(self, action: str) -> None:
        if self.progress.begun:
            raise RuntimeError(
                f"{action} {NEEDS_ALL}. Clip with max_grad_norm_per_weight, or do not step in backward"
            )

    def before_unscale(self, scaler: object) -> set[int]:
        """Returns the ids of the weights whose gradients the kernels have unscaled already."""
        if self.progress.begun and scaler is not self._scaler:
            raise RuntimeError(
                f"{too_late('the loss scaler')}s. Pass it a fusestep.amp.GradScaler(dynamic=False), or train "
                "in bf16, which needs no scaler"
            )
        if self.progress.scaling is not None:
            self.progress.scaling = UNSCALED  # for the gradients that are left
        return {*self.progress.moved, *self.progress.summing}

    def before_zero_grad(self, set_to_none: bool) -> None:
        self.check_between_steps("zero_grad()")
        if self.progress.moved:  # no error yet, since the loop may be about to load a checkpoint
            message = f"{too_late('zero_grad()')}s. step() will raise, unless a checkpoint is loaded first"
            warnings.warn(message, stacklevel=3)
        for param in self.progress.moved.values():
            param.tensor.grad = None
        for key, param in self._freed.items():
            if set_to_none or param.tensor.grad is not None:
                continue
            if key in self._sparse_zeros:
                param.tensor.grad = self._sparse_zeros.pop(key)
            else:
                put(Zeros, param)
        self._freed = {}

    def refuse_a_second_optimizer(self, groups: Groups) -> None:
        """After our `step()` there is no placeholder left to raise, and it would find no gradient."""
        if not self._freed or (access := self._access()) is None:
            return
        own = set(map(id, access().opt.groups))  # a wrapper of ours shares them
        for weight in (weight for group in groups if id(group) not in own for weight in group["params"]):
            if id(weight) in self._freed and weight.grad is None:
                raise RuntimeError(
                    f"a second optimizer steps {self._freed[id(weight)].label}, whose gradient "
                    "step_in_backward() has used and freed. Give the weight to one optimizer, or do not step "
                    "in backward. If that gradient is not meant for the second, call the first's zero_grad() "
                    "after its step()"
                )


def _micro_batch_rules(opt: OptimizerView, param: Param) -> MicroBatchRules | None:
    """None if something needs the sum in `.grad`: another gradient hook, or a clip or check of its norm."""
    group, settings = opt.groups[param.group], opt.settings
    needs_sum = settings.skip_nonfinite or settings.clips_each_weight(group)
    alone = len(_torch.gradient_hooks(param.tensor)) == 1
    return opt.definition.micro_batch_rules(group) if alone and not needs_sum else None


def _write(update: Update, record: Callable[[], None]) -> None:
    """Calls `record` if and only if the weight has changed, whatever exception comes."""
    try:
        update.write()
        record()
    except BaseException:
        if update.begun:
            record()
        raise


class StepInBackward:
    """The handle of an optimizer that steps in backward."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def updated(self) -> list[Tensor]:
        """The weights that have moved since the last `step()`, in the order in which they did."""
        return [param.tensor for param in self._driver.progress.moved.values()]

    def remove(self) -> None:
        """Goes back to the ordinary step."""
        self._driver.remove()
