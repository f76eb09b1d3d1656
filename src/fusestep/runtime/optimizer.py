"""The base class of every optimizer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, Unpack, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ..rule.trace import Options, Slot, State, Weight
from ..rule.value import Value
from . import checkpoint
from .backward import Accumulator, StepInBackward
from .engine import Engine
from .explain import explain
from .gradients import settled, summed
from .options import CommonOptions, check_group, check_number, split_options

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_Loss = TypeVar("_Loss")
_RESERVED_SLOTS = (
    "step",
    "weight",
    "grad",
    "matrix",
    "master",
    "result",
    "scratch",
    "partial_",
    "old_",
    "weight_master",
)


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose step is compiled from a rule.

    A subclass declares its state in `slots`, writes the maths in `rule`, and passes its hyperparameters
    to this constructor as `defaults`.

    Keyword Args:
        weight_format: how 16-bit weights keep small updates: `"master32"` (default), `"master24"`,
            `"stochastic"` or `"nearest"`. Per group.
        state_format: `"fp32"` (default), `"bf16"`, `"scaled_fp16"`, `"int8"` or `"int4"`. Per group.
        lr_multiplier: multiplies a group's lr; schedulers leave it alone. Per group.
        max_grad_norm: clips by the norm of all gradients, inside the step. `.grad` is not written.
        skip_nonfinite: a step with an inf or NaN gradient changes nothing.
        seed: of stochastic rounding; 0 by default.
        backend: `"auto"` (default), or `"llvm"`, `"triton"` or `"reference"`, which never fall back.
        shard_state: a 1-D `DeviceMesh` to split the state of replicated weights over.
        shard_min_bytes: a weight smaller than this keeps its state whole; 65,536 by default.
        foreach, fused, capturable: accepted as torch's, with no effect. `differentiable` must be false.
    """

    slots: ClassVar[Mapping[str, Slot]] = {}
    """The state that the rule may use, by name."""

    matrix_view: ClassVar[Literal["stack", "flatten"]] = "stack"
    """What rows and columns are: the last two dimensions, or dimension 0 against the rest."""

    _counts_steps: ClassVar[bool] = True  # false where the peer keeps no count and the rule needs none
    _clip_epsilon: ClassVar[float] = 1e-6  # torch's, in `clip_grad_norm_`
    _non_negative: ClassVar[tuple[str, ...]] = ()

    # Hosts such as Lightning wrap an optimizer in a subclass that forwards unknown attributes. So all
    # that changes is inside this object, and no attribute is assigned after construction.
    _engine: Engine

    def __init__(self, params: Params, defaults: dict[str, Any], **options: Unpack[CommonOptions]) -> None:
        common, settings = split_options(type(self).__name__, options)
        for name in self.slots:
            if name.rstrip("0123456789") in _RESERVED_SLOTS or name.startswith(("partial_", "old_", "_")):
                raise ValueError(f"a slot cannot be named {name!r}: fusestep uses that name")
        family = next(each for each in type(self).__mro__ if "rule" in vars(each)).__name__
        defaults = (
            defaults
            | common
            | {checkpoint.VERSION_KEY: checkpoint.FORMAT_VERSION, checkpoint.FAMILY_KEY: family}
        )
        self._engine = Engine(settings)
        self._check_options(defaults)
        super().__init__(params, defaults)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        """Returns the new value of the weight `w`, given its gradient, its state and the group's options."""
        raise NotImplementedError("a subclass of fusestep.Optimizer defines `rule`")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates every weight that has a gradient. Returns what `closure`, which runs first, returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_disable_dynamo
    def _step(self) -> None:
        with torch.no_grad():
            self._engine.step(self)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, in float64; None if that step took no norm."""
        return self._engine.grad_norm

    @property
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped because a gradient was not finite."""
        skipped = self._engine.skipped
        return torch.zeros((), dtype=torch.bool, device="cpu") if skipped is None else skipped

    @_disable_dynamo
    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2) -> Tensor:
        """Scales the gradients in place to a norm of at most `max_norm`. Returns the old norm, in float64."""
        order = float(norm_type)
        if not order > 0:
            raise ValueError(f"Invalid norm_type: {norm_type}. It is positive, or inf")
        if not max_norm >= 0:
            raise ValueError(f"Invalid max_norm: {max_norm}")
        engine = self._engine
        if engine.backward is not None:
            engine.backward._check_gradients_kept("clip_grad_norm_()")
        with engine.lock, torch.no_grad():
            members, grads = self._settle_gradients()
            total = engine.gradients.power_sum(members, grads, engine.settings, order)
            norm = total if order == math.inf else total ** (1 / order)
            engine.gradients.scale_(members, grads, engine.settings, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _settle_gradients(self) -> tuple[list[Any], list[Tensor]]:
        """The members with gradients, each `.grad` now in a form that a kernel can write."""
        members, grads = self._engine.with_gradients(self)
        self._engine.check_ranks(self, members)
        for i, (member, grad) in enumerate(zip(members, summed(members, grads), strict=True)):
            new = grad.coalesce() if grad.is_sparse else settled(member.param, grad, member.label)
            if new is not grads[i]:
                member.param.grad = grads[i] = new
        return members, grads

    def minimize(self, loss: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Runs backward and a step, then sets the gradients to None.

        Returns the `(parameter, gradient)` pairs that took part.
        """
        if self._engine.backward is not None:
            raise RuntimeError(
                "minimize() returns the gradients, which step_in_backward() frees. Call backward() and step()"
            )
        loss.backward()
        members, grads = self._engine.with_gradients(self)
        self.step()
        self.zero_grad(set_to_none=True)
        return [(member.param, grad) for member, grad in zip(members, grads, strict=True)]

    @_disable_dynamo
    def step_in_backward(self, scaler: torch.amp.GradScaler | None = None) -> StepInBackward:
        """From now on, updates each weight during backward and frees its gradient at once.

        The training loop stays as it is, and `step()` ends each step. `scaler` is the loop's
        `fusestep.amp.GradScaler(dynamic=False)`, if it has one; no step is then skipped. Returns a handle,
        whose `remove()` goes back to the ordinary step.
        """
        # Lightning's wrapper may be gone long before the optimizer inside it.
        optimizer = self if "_engine" in vars(self) else vars(self).get("_optimizer", self)
        with self._engine.lock:
            handle = self._engine.backward = StepInBackward(optimizer, scaler)
        return handle

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """A context in which backward passes only accumulate, although the optimizer steps in backward.

        It does nothing if `enabled` is false, or without `step_in_backward()`.
        """
        self._engine.accumulating += bool(enabled)
        try:
            yield
        finally:
            self._engine.accumulating -= bool(enabled)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, as torch does."""
        self._check_between_steps("zero_grad()")
        super().zero_grad(set_to_none)

    def _check_between_steps(self, action: str) -> None:
        if self._engine.backward is not None:
            self._engine.backward._check_between_steps(action)

    def master_weight(self, param: Tensor) -> Tensor:
        """A weight's value in at least fp32, with the bits that its format keeps, as a new tensor."""
        for member in self._engine.members(self):
            if member.param is param:
                return self._engine.keeper(self, member).master_weight(self.state.get(param, {}))
        raise ValueError("master_weight() takes one of this optimizer's parameters")

    def explain(self) -> str:
        """A table of each group's backend, formats, passes and bytes, then every fallback with its reason."""
        return explain(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, as torch does, after checking its options."""
        if isinstance(param_group, dict):
            self._check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, in the formats that the state is stored in. It loads with `weights_only=True`."""
        self._check_between_steps("state_dict()")
        saved = super().state_dict()
        checkpoint.fill_for_distributed_checkpoint(self, saved)
        return saved

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint with the state decoded to fp32, for the torch or timm class of the same name."""
        return checkpoint.for_peer(self)

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of our checkpoint or the peer's, converted to this optimizer's formats.

        Options that the checkpoint lacks stay as they are. After an error, so does everything.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict() takes a dict, not a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = before(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        with self._engine.lock:
            checkpoint.load(self, state_dict)
            if self._engine.backward is not None:
                self._engine.backward._forget_step()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._check_between_steps("a copy of the optimizer")
        return super().__getstate__() | {"_settings": self._engine.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_settings" in state:
            self._engine = Engine(state.pop("_settings"))
        super().__setstate__(state)

    def _patch_step_function(self) -> None:
        # torch wraps each class's own `step` to call the hooks. Ours is wrapped once, below; wrapping a
        # subclass's too would call them twice.
        self._zero_grad_profile_name = f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"

    # What follows is for our own optimizers to refine.

    def _check_options(self, group: Mapping[str, Any]) -> None:
        for name in getattr(self, "defaults", group):  # a group's other keys are the user's own
            check_number(name, group.get(name))
        check_group(group, self._engine.settings)
        for name in ("lr", *self._non_negative):
            value = group.get(name, 0)
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"Tensor {name} must be 1-element")
            if isinstance(value, str) or value is None or not value >= 0:
                described = {"lr": "learning rate", "eps": "epsilon value"}.get(name, f"{name} value")
                raise ValueError(f"Invalid {described}: {value}")

    def _check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        """Refuses a weight of a shape or dtype that the rule has no meaning for."""

    def _check_sparse(self, group: Mapping[str, Any], label: str) -> None:
        raise RuntimeError(f"{type(self).__name__} does not support sparse gradients, which {label} has")

    def _before_step(self) -> None:
        """Refuses a step that the optimizer is not ready for."""

    def _accumulator(self, group: Mapping[str, Any]) -> Accumulator | None:
        """How a group's state can take micro-batches in place of `.grad`, if it can."""
        return None

    def _slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        return self.slots

    def _rule_name(self, group: Mapping[str, Any]) -> str:
        return type(self).__name__

    def _group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's group, without what we keep for each weight."""
        group.pop("step", None)
        return group

    def _state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """A weight's state, with what the peer keeps in the group."""
        return {"step": group["step"], **state} if "step" in group else state

    def _to_peer(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Rearranges a decoded group and its weights' states, in place, as the peer keeps them."""


Optimizer.step = torch.optim.Optimizer.profile_hook_step(Optimizer.step)  # type: ignore[method-assign,assignment]
Optimizer.step.hooked = True  # type: ignore[attr-defined]
