"""Spreads one step over the backward pass and the `step()` that follows it."""

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ...rule.trace import MASKS
from ..options import Settings
from ..params import Groups, Param
from ..step.global_sums import refuse_in_backward
from ..step.interrupts import interrupts_put_off
from ..step.scaling import UNSCALED, Scaling, inverse_scale
from ..step.stepper import Stepper
from ..weights.definition import MicroBatchRules, OptimizerView
from ..weights.plan import Planner
from . import guard
from .freed import FreedGradients
from .graphs import MovedWeights
from .hooks import GradientHooks, OpenPasses
from .late import LateCode, in_the_velocity, late_scaler
from .progress import Progress
from .ranks import wait_for_offload

_NO_NORM = "needs all gradients at once, and step_in_backward() frees each one as it comes"


class Access(NamedTuple):
    """How a hook reaches the optimizer."""

    opt: OptimizerView
    lock: threading.RLock
    stepper: Callable[[OptimizerView], Stepper]
    accumulating: bool


def _refuse(settings: Settings) -> None:
    if settings.max_grad_norm is not None:
        raise ValueError(f"max_grad_norm {_NO_NORM}. Build the optimizer with max_grad_norm=None")
    if settings.skip_nonfinite:
        raise ValueError(f"skip_nonfinite {_NO_NORM}. Build the optimizer without it")
    if settings.shard_state is not None:
        raise ValueError(
            "shard_state is for replicated weights, whose gradients are averaged only after "
            "step_in_backward() would have used them. Shard the model with FSDP2's fully_shard instead"
        )


def _groups(access: weakref.WeakMethod[Callable[[], Access]]) -> Groups:
    method = access()
    return () if method is None else method().opt.groups


class Driver:
    """The optimizer owns it, and it holds the optimizer's `access` method weakly."""

    def __init__(self, access: Callable[[], Access], scaler: Any) -> None:
        self.progress = Progress()
        self._hooks = GradientHooks()
        self._passes = OpenPasses(self._warn_of_failure)
        self._access = weakref.WeakMethod(access)
        self._late = LateCode()
        self._moved = MovedWeights()
        self._freed = FreedGradients(functools.partial(_groups, self._access))
        self._removed = False
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"step_in_backward() takes a GradScaler, not a {type(scaler).__name__}")
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        opt, _, stepper, _ = access()
        _torch.require_autograd_internals()
        _refuse(opt.settings)
        if any(trace.spans_weights for trace in Planner(opt).traces(stepper(opt).param_list.params)):
            refuse_in_backward(opt.definition.name)
        self._refuse_dynamic_scale()
        self._follow(stepper(opt))
        self._hooks.look_again()  # the model may yet be wrapped
        self._freed.open()

    @property
    def active(self) -> bool:
        """Micro-batches that are in the state already need one more `finish`, even after `remove`."""
        return not self._removed or bool(self.progress.summing)

    def remove(self) -> None:
        self._freed.zeros.supply_all()
        self._stop()

    def _stop(self) -> None:
        self._removed = True
        self._release()
        self._hooks.remove()
        self._freed.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the modules that this needs may be gone
            self._stop()
            self.forget_step()

    def _refuse_dynamic_scale(self) -> None:
        if self._scaler is not None and getattr(self._scaler, "dynamic", True):
            raise ValueError(f"a dynamic scaler {_NO_NORM}. Use fusestep.amp.GradScaler(dynamic=False)")

    def _follow(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._late.params = stepper.param_list.params
        self._hooks.follow(stepper.param_list.params, self._on_gradient)

    def measure_norm(self) -> None:
        """Makes the coming step leave its gradient norm in `optimizer.grad_norm`, if it can be known."""
        if not self.progress.summing:
            self.progress.squares = []

    def _on_gradient(self, tensor: Tensor) -> None:
        access = self._access()
        if access is None or (grad := tensor.grad) is None:
            return
        try:
            opt, lock, stepper, accumulating = access()
            with lock:
                self._refuse_a_second_gradient(tensor)
                self._freed.got_gradient(tensor)
                # A pipeline schedule makes FSDP2 call the hooks after backward, and then scales the sum.
                if _torch.backward_pass() < 0 and not _torch.in_compiled_autograd():
                    return
                scaling = self.progress.scaling or self._begin(opt, stepper(opt))
                if param := self._hooks.params.get(id(tensor)):
                    guard.release(tensor)
                    wait_for_offload(grad)
                    (self._sum if accumulating else self._move)(opt, param, grad, scaling)
        except BaseException as error:
            self._add_note(error)
            raise

    def _refuse_a_second_gradient(self, tensor: Tensor) -> None:
        if param := self.progress.moved.get(id(tensor)):
            tensor.grad = None
            raise RuntimeError(
                f"{param.label} got a second gradient after step_in_backward() had updated it. Run every "
                "backward pass of a step but the last inside `with optimizer.accumulate():`, end every step "
                "with optimizer.step(), and pass use_reentrant=False to a checkpoint that shares a weight"
            )

    def _begin(self, opt: OptimizerView, stepper: Stepper) -> Scaling:
        self._follow(stepper)
        opt.definition.check_step()
        stepper.agreement.check_once(opt, ())
        scaling = UNSCALED
        if self._scaler is not None:
            self._refuse_dynamic_scale()  # a checkpoint can change it
            if _torch.loss_scale(self._scaler) is None:
                raise RuntimeError("step_in_backward() has a scaler. Call scaler.scale(loss).backward()")
            scaling = Scaling(inverse_scale(self._scaler))
        self._freed.params.clear()  # the loop has dropped the last step's, perhaps unseen
        self.progress.scaling = scaling
        return scaling

    def _sum(self, opt: OptimizerView, param: Param, grad: Tensor, scaling: Scaling) -> None:
        begun = self.progress.summing.get(id(param.tensor))
        if not begun and len(_torch.gradient_hooks(param.tensor)) > 1:
            return  # the other hook expects the sum so far in `.grad`
        rules = begun[1] if begun else opt.definition.micro_batch_rules(opt.groups[param.group])
        if rules is not None:
            self.progress.note_options(opt.groups, [param.group], rules.options)
            record = functools.partial(self._record_sum, param, rules)
            self._stepper.apply(
                opt, rules.next if begun else rules.first, "sum", [param], [grad], record, scaling
            )
            self._passes.watch_this_one()

    def _record_sum(self, param: Param, rules: MicroBatchRules, whole: bool) -> None:
        self.progress.summing[id(param.tensor)] = param, rules
        self.progress.squares = None  # the whole gradient will never exist
        param.tensor.grad = None
        self._freed.params[id(param.tensor)] = param
        guard.guard(param.tensor, param.label, False, self._late)

    def _move(self, opt: OptimizerView, param: Param, grad: Tensor, scaling: Scaling) -> None:
        if not self.progress.moved:
            self.progress.note_options(opt.groups, range(len(opt.groups)), [*opt.defaults, *MASKS])
        begun = self.progress.summing.get(id(param.tensor))
        record = functools.partial(self._record_moves, [param])
        self._stepper.step(opt, [param], [grad], scaling, begun[1].last if begun else None, record)
        self._moved.add(param)
        self._add_squares(opt, [param], [grad])
        self._passes.watch_this_one()

    def _record_moves(self, params: list[Param], whole: bool) -> None:
        if not whole and len(params) != 1:
            return
        for param in params:
            self.progress.summing.pop(id(param.tensor), None)
            self.progress.moved[id(param.tensor)] = param
            param.tensor.grad = None
            self._freed.params[id(param.tensor)] = param
            guard.guard(param.tensor, param.label, True, self._late)

    def _add_squares(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> None:
        if self.progress.squares is not None:
            self.progress.squares.append(self._stepper.sum_of_squares(opt, params, grads))

    def _add_note(self, error: BaseException) -> None:
        if self.progress.moved or self.progress.summing:
            error.add_note(self._describe())

    def _describe(self) -> str:
        """What a failure leaves behind. The caller tells the user."""
        self._passes.numbers.clear()
        return self.progress.describe(self._freed.steps + 1, len(self._hooks.params))

    def _warn_of_failure(self) -> None:
        warnings.warn(f"Backward stopped at an exception. {self._describe()}", RuntimeWarning, stacklevel=1)

    def check_between_steps(self, action: str) -> None:
        if self.progress.summing:
            raise in_the_velocity(action)

    def check_step_ended(self, action: str) -> None:
        if self.progress.moved or self.progress.summing:
            raise RuntimeError(f"step_in_backward() has begun a step. Call optimizer.step() before {action}")

    def before_zero_grad(self, set_to_none: bool) -> None:
        self.check_between_steps("zero_grad()")
        self._freed.zero_grad(set_to_none, self.progress.moved)

    def check_gradients_kept(self, action: str) -> None:
        if self.progress.moved or self.progress.summing:
            raise RuntimeError(f"{action} {_NO_NORM}. Turn clipping off, or do not step in backward")

    def before_unscale(self, scaler: object) -> None:
        if (self.progress.moved or self.progress.summing) and scaler is not self._scaler:
            raise late_scaler()
        if self.progress.scaling is not None:
            self.progress.scaling = UNSCALED  # for the gradients that are left

    def _release(self) -> None:
        for param in self.progress.moved.values():
            guard.release(param.tensor)
        self.progress.moved = {}
        self._passes.numbers.clear()
        self._moved.clear()
        self._late.forget_step()

    def forget_step(self) -> None:
        self._release()
        for param, _ in self.progress.summing.values():
            guard.release(param.tensor)
        self.progress = Progress()

    def finish(self, opt: OptimizerView, stepper: Stepper, asked: Scaling) -> None:
        """`step()`: updates the weights that the last backward pass did not reach.

        After an exception the step is still open, and another `step()` goes on with it.
        """
        if self._passes.numbers:
            self._warn_of_failure()
        self._stepper = stepper
        with interrupts_put_off():
            try:
                fault = self._finish_weights(opt, asked)
            except BaseException as error:
                self._add_note(error)
                raise
            self._freed.end_step(self.progress.moved)
            self.forget_step()
        if fault:
            raise RuntimeError(fault)
        if not self._removed:
            self._follow(stepper)

    def _finish_weights(self, opt: OptimizerView, asked: Scaling) -> str | None:
        """Returns why this step differs from the ordinary one, if it does."""
        progress, stepper = self.progress, self._stepper
        for param in (*progress.moved.values(), *(param for param, _ in progress.summing.values())):
            guard.release(param.tensor)
        self._freed.zeros.supply_all()
        left = dict(zip(*stepper.param_list.with_gradients(), strict=True))
        rewritten = [param for param in left if id(param.tensor) in progress.moved]
        for param in rewritten:
            param.tensor.grad = None
            del left[param]
        scaled = asked.inverse is not None or asked.skip is not None
        fault = self._fault(opt, rewritten, scaled)
        # After an explicit `unscale_`, the scaler gives no inverse: what is left is unscaled.
        scaling = Scaling(asked.inverse) if scaled else progress.scaling or UNSCALED
        if self._scaler is None and not progress.moved and not progress.summing:
            scaling = asked

        if progress.summing:
            for param in stepper.param_list.params:
                if begun := progress.summing.get(id(param.tensor)):
                    grads = [left.pop(param)] if param in left else []
                    record = functools.partial(self._record_moves, [param])
                    _, rules = begun
                    stepper.step(opt, [param], grads, scaling, rules.last if grads else rules.move, record)
        params, grads = list(left), list(left.values())
        resting = stepper.resting(opt, [*progress.moved.values(), *params])
        record = functools.partial(self._record_moves, params)
        stepper.step(opt, params, grads, scaling, None, record, resting)
        self._add_squares(opt, params, grads)
        if progress.squares:
            total = torch.stack([each.to(progress.squares[0].device) for each in progress.squares]).sum()
            stepper.outcome.grad_norm = scaling.unscaled(total.sqrt())
        return fault

    def _fault(self, opt: OptimizerView, rewritten: list[Param], scaled: bool) -> str | None:
        if self._late.fault:
            return self._late.fault
        if rewritten:
            return (
                f"something gave {rewritten[0].label} a gradient after step_in_backward() had updated it. "
                "Code that edits or averages gradients after backward needs the ordinary step"
            )
        if scaled and self._scaler is None and self.progress.used_options:
            return (
                "the weights have been updated with scaled gradients. Pass the scaler to "
                "step_in_backward(scaler), as a fusestep.amp.GradScaler(dynamic=False)"
            )
        if option := self.progress.changed_option(opt.groups):
            return (
                f"{option} changed between backward and step(), after step_in_backward() had used the old "
                "value. Set it before backward, and call scheduler.step() after optimizer.step()"
            )
        return None
