"""Updates each weight as soon as its gradient is complete, and frees the gradient."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.utils.hooks import RemovableHandle

from ..rule.trace import Rule
from . import backward_guard
from .backward_ranks import complete_in_backward
from .engine import Scaling
from .gradients import Gradients
from .members import Member
from .shards import local

if TYPE_CHECKING:
    from .optimizer import Optimizer

_LISTED = 6  # weights named in a message
_NO_NORM = "needs all gradients at once, and step_in_backward() frees each one as it comes"


@dataclass(frozen=True)
class Accumulator:
    """A rule in pieces, for an optimizer whose state can sum micro-batches in place of `.grad`."""

    first: Rule  # takes the first micro-batch
    next: Rule  # takes one more
    last: Rule  # takes one more, and moves the weight
    move: Rule  # moves the weight, with no gradient
    options: tuple[str, ...]  # those that `first` reads


class StepInBackward:
    """What `Optimizer.step_in_backward` returns. The optimizer owns it, and it holds the optimizer weakly."""

    def __init__(self, optimizer: Optimizer, scaler: Any) -> None:
        self._hooks: dict[int, tuple[Member, RemovableHandle]] = {}
        self._moved: dict[int, Member] = {}
        self._summing: dict[int, tuple[Member, Accumulator]] = {}  # micro-batches are in their state
        self._used: dict[tuple[int, str], Any] = {}  # the options that this step has applied
        self._squares: list[Tensor] | None = None
        self._norms: dict[int, Gradients] = defaultdict(Gradients)
        self._passes: set[int] = set()  # backward passes that have changed something and not yet ended
        self._steps = 0
        self._begun = self._removed = False
        self._scaling = Scaling()
        self._optimizer = weakref.ref(optimizer)
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"step_in_backward() takes a GradScaler, not a {type(scaler).__name__}")
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._members: list[Member] | None = None
        self._eligible: Sequence[Member] = ()
        self._refuse(optimizer)
        self._attach(optimizer)
        self._members = None  # the model may yet be wrapped, so the first backward looks again

    @property
    def updated(self) -> list[Tensor]:
        """The weights that have moved since the last `step()`, in the order in which they did."""
        return [member.param for member in self._moved.values()]

    def remove(self) -> None:
        """Goes back to the ordinary step."""
        self._removed = True
        self._release()
        while self._hooks:
            self._hooks.popitem()[1][1].remove()
        optimizer = self._optimizer()
        # Micro-batches that are in the state already need one more `_finish`.
        if optimizer is not None and optimizer._engine.backward is self and not self._summing:
            optimizer._engine.backward = None

    def __del__(self) -> None:
        self.remove()

    def _refuse(self, optimizer: Optimizer) -> None:
        engine = optimizer._engine
        if engine.backward is not None:
            engine.backward._check_between_steps("step_in_backward()")
            raise RuntimeError("this optimizer steps in backward already. Call remove() on that handle first")
        if engine.settings.max_grad_norm is not None:
            raise ValueError(f"max_grad_norm {_NO_NORM}. Build the optimizer with max_grad_norm=None")
        if engine.settings.skip_nonfinite:
            raise ValueError(f"skip_nonfinite {_NO_NORM}. Build the optimizer without it")
        if engine.settings.shard_state is not None:
            raise ValueError(
                "shard_state is for replicated weights, whose gradients are averaged only after "
                "step_in_backward() would have used them. Shard the model with FSDP2's fully_shard instead"
            )
        self._refuse_dynamic_scale()

    def _refuse_dynamic_scale(self) -> None:
        if self._scaler is not None and getattr(self._scaler, "dynamic", True):
            raise ValueError(f"a dynamic scaler {_NO_NORM}. Use fusestep.amp.GradScaler(dynamic=False)")

    def _attach(self, optimizer: Optimizer) -> None:
        """Follows the groups as they are now. A weight without a hook is left to `step()`."""
        members = optimizer._engine.members(optimizer)
        if members is not self._members:
            self._eligible = complete_in_backward(members)
            self._members = members
            live = {id(member.param): member for member in self._eligible}
            for key in self._hooks.keys() - live.keys():
                self._hooks.pop(key)[1].remove()
            self._hooks = {key: (live[key], hook) for key, (_, hook) in self._hooks.items()}
        new = [m for m in self._eligible if id(m.param) not in self._hooks and m.param.requires_grad]
        for member in new:
            if any(isinstance(x, _Hook) for x in (member.param._post_accumulate_grad_hooks or {}).values()):
                raise RuntimeError(
                    f"another optimizer steps {member.label} in backward. Call remove() on its handle first"
                )
        for member in new:
            hook = member.param.register_post_accumulate_grad_hook(_Hook(self))
            self._hooks[id(member.param)] = member, hook

    def _measure(self) -> None:
        """Makes the coming step leave its gradient norm in `optimizer.grad_norm`, if it can be known."""
        if not self._summing:
            self._squares = []

    def _on_gradient(self, param: Tensor) -> None:
        optimizer, key = self._optimizer(), id(param)
        if optimizer is None or (grad := param.grad) is None:
            return
        engine = optimizer._engine
        with engine.lock, torch.no_grad():
            if key in self._moved:
                param.grad = None
                raise RuntimeError(
                    f"{self._moved[key].label} got a second gradient after step_in_backward() had updated "
                    "it. Run every backward pass of a step but the last inside `with "
                    "optimizer.accumulate():`, end every step with optimizer.step(), and pass "
                    "use_reentrant=False to a checkpoint that shares a weight"
                )
            if not self._begun:
                self._begin(optimizer)
            if key not in self._hooks:
                return
            member = self._hooks[key][0]
            if engine.accumulating:
                self._sum(optimizer, member, grad)
            else:
                self._move(optimizer, member, grad)

    def _begin(self, optimizer: Optimizer) -> None:
        self._attach(optimizer)
        optimizer._before_step()
        optimizer._engine.check_ranks(optimizer, ())
        self._scaling = self._unscaling()
        self._begun = True

    def _unscaling(self) -> Scaling:
        if self._scaler is None:
            return Scaling()
        self._refuse_dynamic_scale()  # a checkpoint can change it
        if self._scaler._scale is None:
            raise RuntimeError("step_in_backward() has a scaler. Call scaler.scale(loss).backward()")
        return Scaling(self._scaler._inverse_scale())

    def _sum(self, optimizer: Optimizer, member: Member, grad: Tensor) -> None:
        key, group = id(member.param), optimizer.param_groups[member.group]
        begun = key in self._summing
        pieces = self._summing[key][1] if begun else optimizer._accumulator(group)
        if pieces is None:
            return
        self._note(optimizer, [member.group], pieces.options)
        rule = pieces.next if begun else pieces.first
        # The weight is not written, so a retained graph stays valid.
        with _unsafe_preserve_version_counter((member.param, local(member.param))):
            optimizer._engine.update(optimizer, [member], [grad], rule, "sum", scaling=self._scaling)
        self._summing[key] = member, pieces
        self._squares = None  # the whole gradient will never exist
        member.param.grad = None
        self._watch_pass()

    def _move(self, optimizer: Optimizer, member: Member, grad: Tensor) -> None:
        engine, key = optimizer._engine, id(member.param)
        if not self._moved:
            self._note(optimizer, range(len(optimizer.param_groups)), optimizer.defaults)
        rule = self._summing[key][1].last if key in self._summing else None
        engine.update(optimizer, [member], [grad], rule, scaling=self._scaling)
        self._add_squares(optimizer, member, grad)
        self._summing.pop(key, None)
        self._moved[key] = member
        member.param.grad = None
        backward_guard.guard(member.param, member.label)
        self._watch_pass()

    def _add_squares(self, optimizer: Optimizer, member: Member, grad: Tensor) -> None:
        if self._squares is not None:
            engine = optimizer._engine
            dense = engine._dense(optimizer, [member], [grad])
            self._squares.append(self._norms[member.index].power_sum([member], dense, engine.settings))

    def _note(self, optimizer: Optimizer, groups: Iterable[int], names: Iterable[str]) -> None:
        for group in groups:
            for name in names:
                self._used.setdefault((group, name), _value(optimizer.param_groups[group].get(name)))

    def _watch_pass(self) -> None:
        task = torch._C._current_graph_task_id()
        # Compiled autograd runs no callbacks, so there every pass would seem to have failed.
        if (
            task >= 0
            and task not in self._passes
            and not torch._dynamo.compiled_autograd.in_compiled_autograd_region
        ):
            self._passes.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(_EndOfPass(self, task))

    def _progress(self) -> str:
        """What a failed backward pass leaves behind. The caller tells the user."""
        self._passes.clear()
        labels = [member.label for member in self._moved.values()]
        listed = ", ".join(labels[:_LISTED]) + (", ..." if len(labels) > _LISTED else "")
        text = f"In step {self._steps + 1}, step_in_backward() has updated {len(labels)} of "
        text += f"{len(self._hooks)} weights" + (f": {listed}" if labels else "")
        if self._summing:
            text += f", and added gradients to the momentum of {len(self._summing)}"
        return (
            f"{text}. The handle's `updated` lists them. Load a checkpoint, or call optimizer.step() to "
            "accept this step as it is."
        )

    def _warn_of_failure(self) -> None:
        warnings.warn(f"Backward stopped at an exception. {self._progress()}", RuntimeWarning, stacklevel=1)

    def _check_between_steps(self, action: str) -> None:
        if self._summing:
            raise RuntimeError(
                f"{action} cannot come in the middle of this step: accumulate() has added micro-batches to "
                "the momentum. Call optimizer.step() first"
            )

    def _check_gradients_kept(self, action: str) -> None:
        if self._moved or self._summing:
            raise RuntimeError(f"{action} {_NO_NORM}. Turn clipping off, or do not step in backward")

    def _release(self) -> None:
        while self._moved:
            backward_guard.release(self._moved.popitem()[1].param)
        self._passes.clear()

    def _forget_step(self) -> None:
        self._release()
        self._summing, self._used, self._squares, self._begun = {}, {}, None, False
        if self._removed:
            self.remove()

    def _finish(self, optimizer: Optimizer) -> None:
        """`step()`: updates the weights that the last backward pass did not reach."""
        if self._passes:
            self._warn_of_failure()
        engine, moved = optimizer._engine, dict(self._moved)
        asked = engine.scaling
        scaled = asked.inverse is not None or asked.skip is not None
        self._release()
        try:
            members, grads = engine.with_gradients(optimizer)
            fault = self._fault(optimizer, [m for m in members if id(m.param) in moved], scaled)
            # After an explicit `unscale_`, the scaler gives no inverse: what is left is unscaled.
            scaling = Scaling(asked.inverse) if scaled else self._scaling
            if self._scaler is None and not moved and not self._summing:
                scaling = asked
            left = {m: grad for m, grad in zip(members, grads, strict=True) if id(m.param) not in moved}
            self._finish_sums(optimizer, left, scaling)
            engine.step_on(optimizer, list(left), list(left.values()), scaling)
            for member, grad in left.items():
                self._add_squares(optimizer, member, grad)
            if self._squares:
                norm = torch.stack([each.to(self._squares[0].device) for each in self._squares]).sum().sqrt()
                engine.grad_norm = norm if scaling.inverse is None else norm * scaling.inverse.to(norm)
            for member in members:
                member.param.grad = None
        finally:
            self._steps += 1
            self._forget_step()
        if fault:
            raise RuntimeError(fault)
        if not self._removed:
            self._attach(optimizer)

    def _finish_sums(self, optimizer: Optimizer, left: dict[Member, Tensor], scaling: Scaling) -> None:
        for member in optimizer._engine.members(optimizer) if self._summing else ():
            if entry := self._summing.pop(id(member.param), None):
                grads = [left.pop(member)] if member in left else []
                rule = entry[1].last if grads else entry[1].move
                optimizer._engine.update(optimizer, [member], grads, rule, scaling=scaling)

    def _fault(self, optimizer: Optimizer, rewritten: list[Member], scaled: bool) -> str | None:
        """Why this step differs from the ordinary one, if it does."""
        if rewritten:
            return (
                f"something gave {rewritten[0].label} a gradient after step_in_backward() had updated it. "
                "Code that edits or averages gradients after backward needs the ordinary step"
            )
        if scaled and self._scaler is None and self._used:
            return (
                "the weights have been updated with scaled gradients. Pass the scaler to "
                "step_in_backward(scaler), as a fusestep.amp.GradScaler(dynamic=False)"
            )
        groups = optimizer.param_groups
        for (group, name), value in self._used.items():
            if group < len(groups) and _value(groups[group].get(name)) != value:
                return (
                    f"{name} of group {group} changed between backward and step(), after "
                    "step_in_backward() had used the old value. Set it before backward, and call "
                    "scheduler.step() after optimizer.step()"
                )
        return None


def _value(option: Any) -> Any:
    if isinstance(option, tuple | list):
        return tuple(map(_value, option))
    if isinstance(option, Tensor):  # reading it from a device would wait
        return option.item() if option.is_cpu else (id(option), option._version)
    return option


class _Hook:
    """Holds its owner weakly: a weight must not keep an optimizer's state alive."""

    def __init__(self, owner: StepInBackward) -> None:
        self._owner = weakref.ref(owner)

    @_disable_dynamo
    def __call__(self, param: Tensor) -> None:
        owner = self._owner()
        if owner is None:
            return
        try:
            owner._on_gradient(param)
        except Exception as error:
            if owner._moved or owner._summing:
                error.add_note(owner._progress())
            raise


class _EndOfPass:
    """Autograd calls this when a backward pass ends, and drops it uncalled when one fails."""

    def __init__(self, owner: StepInBackward, task: int) -> None:
        self._owner, self._task = weakref.ref(owner), task

    @_disable_dynamo
    def __call__(self) -> None:
        owner, outer = self._owner(), torch._C._current_autograd_node()
        if owner is None:
            return
        owner._passes.discard(self._task)
        if outer is not None:  # a reentrant checkpoint ran this pass, and the pass around it may yet fail
            reference = self._owner

            def watch_outer(*_: object) -> None:
                hook.remove()
                if (owner := reference()) is not None:
                    owner._watch_pass()

            hook = outer.register_hook(watch_outer)

    def __del__(self) -> None:
        owner = self._owner()
        if owner is not None and self._task in owner._passes:
            owner._warn_of_failure()
