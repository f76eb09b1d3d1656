"""The base class of every optimizer."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, cast, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import _torch
from ..rule.global_sums import SHARED
from ..rule.option_values import PYTHON_TYPES, plain
from ..rule.trace import MASKS, Options, Rule, Slot, State, StateFormat, Weight
from ..rule.value import Value
from .attributes import Reading, Setting
from .checkpoint.layout import FORMAT_VERSION
from .engine import Engine
from .explain import explain
from .in_backward.driver import Access
from .in_backward.driver import StepInBackward as StepInBackward
from .masters import averages_in_place, check_averages, master_of
from .options import (
    ALWAYS_FINITE,
    FAMILY_KEY,
    GROUP_DEFAULTS,
    VERSION_KEY,
    CommonOptions,
    check_common_options,
    check_flags,
    check_multiplier_is_claimed,
    check_non_negative,
    check_number,
    split_options,
    text_as_number,
)
from .persistence import Persistent
from .step.norms import Norms
from .weights.definition import Definition, MicroBatchRules, OptimizerView
from .weights.flags import Flags, check_masks_are_served, traced
from .weights.plan import Planner
from .weights.state import LOW_BITS

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
"""What a constructor takes first: parameters, named parameters, or parameter groups."""
_Loss = TypeVar("_Loss")


class Optimizer(Persistent):
    """The base class of every optimizer: a `torch.optim.Optimizer` whose step is compiled from a rule.

    Every optimizer takes the keyword options below. Those marked "per group" may also be keys of a parameter
    group. The others hold for the whole optimizer, and are its attributes.

    In the optimizers' equations, w is a weight, g its gradient, t its step count from 1, and ‖·‖ the L2 norm
    of one tensor. To write an optimizer of your own, declare its state in `slots`, and its maths in `rule`.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        defaults: A subclass's own hyperparameters, such as `lr`, with their values for groups that lack them.
        **options: Any of the following.

    Keyword Args:
        state_format: How the optimizer state is stored: `"fp32"` (default), `"bf16"`, `"scaled_fp16"`, or
            quantized to `"int8"` or `"int4"`. Per group.
        weight_format: How bf16 and fp16 weights keep small updates. `"master32"` (default) keeps an fp32
            master weight in 2 more bytes, and `"master24"` a shorter one in 1. `"stochastic"` rounds
            stochastically and keeps nothing. `"nearest"` rounds as torch does, and loses small updates. It
            has no effect on fp32 weights. Per group.
        offload_state: CPU offload: keeps the state in the CPU's memory, for weights on another device. False
            by default. Per group.
        max_grad_norm: Gradient clipping by the L2 norm of all gradients, inside the step. `.grad` is not
            written. None by default, but 1 in `Lamb` and `BertAdam`.
        max_grad_norm_per_weight: Gradient clipping of each parameter by its own norm, which also works in
            backward. None by default. Per group.
        skip_nonfinite: If True, a step with an inf or NaN gradient changes nothing, not even a step count.
            With `"weight"`, only the parameters whose own gradients are not finite stay put, which also works
            in backward. False by default.
        skip_spikes: Skips a step whose gradient norm is this many standard deviations above the recent mean,
            such as 6. None by default.
        track_norms: Leaves each parameter's gradient norm, weight norm and update norm in `norms`. False by
            default.
        ema_decay: Keeps an exponential moving average (EMA) of the weights in fp32, with this decay; see
            `ema_weights`. None by default.
        ema_warmup: In step t, keeps that decay at most (1 + t) / (10 + t). False by default.
        caution: Drops the entries of the update that disagree with the gradient, and scales up the rest.
            False by default. Per group.
        cautious_weight_decay: Applies decoupled weight decay only where the update shrinks the weight too.
            False by default. Per group.
        lr_multiplier: Multiplies a group's learning rate. Schedulers leave it alone. 1 by default. Per group.
        apply_lr_multiplier: Who applies a group's own key `lr_multiplier`: this optimizer if True, your
            training loop if False. A group with such a key raises until you choose.
        seed: The seed of stochastic rounding, and of a rule's random numbers. 0 by default.
        backend: `"auto"` (default), `"llvm"` for CPU kernels, `"triton"` for GPU kernels, `"torch"` for
            batched torch operations on any device, or the slow `"reference"`. A named one raises where
            `"auto"` would fall back.
        shard_state: ZeRO-1 under DDP: a 1-D `DeviceMesh` to shard the state of replicated weights over.
        shard_min_bytes: With `shard_state`, a smaller weight keeps its state whole. 65,536 by default.
        expert_mesh: For a mixture of experts: a 1-D `DeviceMesh` whose ranks hold different weights in the
            groups with `"experts": True`.
        foreach: Accepted as torch's, with no effect.
        fused: Likewise.
        capturable: Likewise.
        differentiable: Must be False.

    Attributes:
        grad_norm: The last step's gradient norm before clipping, as a tensor; None if it took no norm.
        norms: Each parameter's [norms][fusestep.runtime.step.norms.Norms] in the last step, with
            `track_norms`.
        step_skipped: Whether the last step was skipped, as a tensor.
        skipped_steps: How many steps this object has skipped, as a tensor.

    Examples:
        >>> optimizer = fusestep.AdamW(
        ...     model.parameters(), lr=1e-3, state_format="int8", max_grad_norm=1.0, ema_decay=0.999
        ... )
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    slots: ClassVar[Mapping[str, Slot]] = {}
    """The state that the rule may use, by name."""

    matrix_view: ClassVar[Literal["stack", "flatten"]] = "stack"
    """What rows and columns are: the last two dimensions, or dimension 0 against the rest."""

    max_grad_norm = Setting[float | None]("The norm that gradients are clipped to, or None. It can be set.")
    skip_nonfinite = Setting[bool | str]("Whether an inf or NaN gradient is skipped. It can be set.")
    skip_spikes = Setting[float | None](
        "The standard deviations from which a norm is a spike. It can be set."
    )
    track_norms = Setting[bool]("Whether steps leave their `norms`. It can be set between steps.")
    ema_decay = Setting[float | None]("The decay of the weights' average. Setting None drops the average.")
    ema_warmup = Setting[bool]("Whether that decay is lower in the first steps. It can be set.")
    apply_lr_multiplier = Setting[bool | None]("Whether a group's `lr_multiplier` is applied. It can be set.")
    seed = Setting[int]("The seed of stochastic rounding and of `w.seed`. It can be set.")
    backend = Setting[str]("The backend that the constructor was given.", fixed=True)
    shard_state = Setting[Any]("The mesh that the state is split over, or None.", fixed=True)
    shard_min_bytes = Setting[int]("The size from which a weight's state is split.", fixed=True)
    expert_mesh = Setting[Any]("The mesh whose ranks hold different experts, or None.", fixed=True)

    # The class keywords, mangled so that no attribute of a user's subclass is taken for one.
    __counts_steps: ClassVar[bool] = True
    __clip_epsilon: ClassVar[float] = 1e-6  # torch's, in `clip_grad_norm_`
    __non_negative: ClassVar[tuple[str, ...]] = ()
    __finite: ClassVar[frozenset[str]] = ALWAYS_FINITE
    __family: ClassVar[str | None] = None  # of this very class

    def __init_subclass__(
        cls,
        *,
        family: str | None = None,
        non_negative: Iterable[str] | None = None,
        finite: Iterable[str] = (),
        counts_steps: bool | None = None,
        clip_epsilon: float | None = None,
        **others: Any,
    ) -> None:
        """Takes the keywords of a class statement. Subclasses inherit them.

        Args:
            family: the name that checkpoints carry, and that one must have to be loaded. By default it is
                the name of the class that defines `rule`, so give it before renaming that class.
            non_negative: options that must be at least 0, as `lr` must.
            finite: options that must not be infinite, as `lr`, `weight_decay`, `momentum` and `eps` must not.
            counts_steps: false leaves `step` out of the state, unless the rule or a format needs it.
            clip_epsilon: what `max_grad_norm` adds to the norm before it divides; 1e-6, as in torch.
        """
        super().__init_subclass__(**others)
        cls.__family = family
        if non_negative is not None:
            cls.__non_negative = tuple(non_negative)
        if finite:
            cls.__finite = cls.__finite.union(finite)
        if counts_steps is not None:
            cls.__counts_steps = counts_steps
        if clip_epsilon is not None:
            cls.__clip_epsilon = clip_epsilon

    def __init__(self, params: Params, defaults: dict[str, Any], **options: Unpack[CommonOptions]) -> None:
        defaults, settings = split_options(type(self).__name__, defaults, options)
        for name in self.slots:
            if name in ("step", *LOW_BITS) or name.startswith("_"):
                raise ValueError(f"a slot cannot be named {name!r}: fusestep uses that name")
        defaults |= {
            VERSION_KEY: FORMAT_VERSION,
            FAMILY_KEY: self.__find_family(),
        }
        self._engine = Engine(settings)
        # A class whose peer needs no default lr leaves it to the groups.
        self._check_options(defaults | {"lr": 0.0} if defaults.get("lr", 0) is None else defaults)
        super().__init__(params, defaults)
        self._set_up_checkpoints()

    def __find_family(self) -> str:
        for cls in type(self).__mro__:
            family = cls.__family if issubclass(cls, Optimizer) else None
            if family or "rule" in vars(cls):
                break
        return family or cls.__name__

    def __repr__(self) -> str:
        settings = self._engine.settings
        always = [name for name in ("max_grad_norm", "skip_nonfinite", "ema_decay") if name in settings.names]
        shown = [*always, *(name for name in ("skip_spikes", "track_norms") if getattr(settings, name))]
        head, _, groups = super().__repr__().partition("(")
        return f"{head}(" + "".join(f"\n{name}: {getattr(settings, name)}" for name in shown) + groups

    def _definition(self) -> Definition:
        return Definition(
            type(self).__name__,
            self.rule,
            self.matrix_view,
            self.__counts_steps,
            self.__clip_epsilon,
            self.slots,
            self.slots_for,
            self.flags_for,
            self.check_weight,
            self.check_sparse,
            self.updates_named_entries,
            self._engine.refuse_inside_ema_weights if self._engine.shows_averages else self.check_step,
            self.after_step,
            self.micro_batch_rules,
            self.state_from_peer,
            self._state_format_of,
        )

    def _state_format_of(self, param: Tensor, group: Mapping[str, Any]) -> StateFormat:
        """Classes that stand in for another library's may choose it for each weight."""
        return cast(StateFormat, group["state_format"])

    def _view(self) -> OptimizerView:
        return OptimizerView(
            self._definition(), self._engine.settings, self.defaults, self.param_groups, self.state
        )

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        """The update rule, which a subclass defines as a static method. It returns the new weight.

        It runs on stand-ins that hold no data, when a kernel is needed.

        Args:
            w: The weight, in at least fp32.
            g: Its gradient, after unscaling, clipping and `maximize`.
            state: The `slots`, to read and assign as attributes.
            h: The group's hyperparameters, as attributes.

        Examples:
            >>> class PlainSGD(fusestep.Optimizer):
            ...     rule = staticmethod(lambda w, g, state, h: w - h.lr * g)
            >>> pairs = PlainSGD(model.parameters(), dict(lr=0.1)).minimize(loss_fn(model(x), y))
        """
        raise NotImplementedError("a subclass of fusestep.Optimizer defines `rule`")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients. It runs first.

        Returns:
            What `closure` returns, or None.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_torch.outside_compiled_graphs
    def _step(self) -> None:
        self._engine.step(self._view())

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, in float64; None if that step took no norm."""
        return self._engine.outcome.grad_norm

    @property
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped, for a spike or a gradient that was not finite."""
        skipped = self._engine.outcome.skipped
        return torch.zeros((), dtype=torch.bool, device="cpu") if skipped is None else skipped

    @Reading
    def skipped_steps(self) -> Tensor:
        """How many steps this object has skipped. Checkpoints do not have it."""
        return self._engine.outcome.skips.count

    @Reading
    def norms(self) -> Norms | None:
        """Each weight's norms in the last step; None if `track_norms` was off in it."""
        return self._engine.outcome.norms

    @_torch.outside_compiled_graphs
    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2) -> Tensor:
        """Gradient clipping in place, as `torch.nn.utils.clip_grad_norm_`, over all ranks.

        The option `max_grad_norm` is faster, because it writes no gradient.

        Args:
            max_norm: The largest norm that all gradients together may have.
            norm_type: The order of the norm: any positive number, or inf.

        Returns:
            The norm from before the clipping, in float64.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> norm = optimizer.clip_grad_norm_(1.0)
        """
        order = float(norm_type)
        if not order > 0:
            raise ValueError(f"Invalid norm_type: {norm_type}. It must be positive, or inf")
        if not max_norm >= 0:
            raise ValueError(f"Invalid max_norm: {max_norm}")
        engine, opt = self._engine, self._view()
        if engine.backward is not None:
            engine.backward.check_gradients_kept("clip_grad_norm_()")
        with engine.lock:
            return engine.stepper(opt).gradients.clip_(opt, max_norm, order)

    def minimize(self, loss: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Runs backward and a step, then sets the gradients to None.

        Args:
            loss: The scalar to minimize.

        Returns:
            The `(parameter, gradient)` pairs that took part.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> pairs = optimizer.minimize(loss_fn(model(x), y))
        """
        if self._engine.backward is not None:
            raise RuntimeError(
                "minimize() returns the gradients, which step_in_backward() frees. Call backward() and step()"
            )
        loss.backward()
        params, grads = self._engine.stepper(self._view()).param_list.with_gradients()
        self.step()
        self.zero_grad(set_to_none=True)
        return [(param.tensor, grad) for param, grad in zip(params, grads, strict=True)]

    @_torch.outside_compiled_graphs
    def step_in_backward(self, scaler: torch.amp.GradScaler | None = None) -> StepInBackward:
        """From now on, updates each parameter during backward, and frees its gradient at once.

        That saves the memory of the gradients. The training loop stays as it is, and `step()` ends each step.
        It rules out `max_grad_norm`, which needs all gradients at once: clip with `max_grad_norm_per_weight`.

        Args:
            scaler: The loop's `fusestep.amp.GradScaler(dynamic=False)`, if it has one. No step is then
                skipped.

        Returns:
            A handle. Its `remove()` goes back to the ordinary step, and its `updated` lists the parameters
            that have moved since the last `step()`.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> handle = optimizer.step_in_backward()
            >>> loss_fn(model(x), y).backward()  # the weights move here
            >>> optimizer.step()
            >>> handle.remove()
        """
        # Lightning's wrapper may be gone long before the optimizer inside it.
        optimizer = self if "_engine" in vars(self) else vars(self).get("_optimizer", self)
        return StepInBackward(self._engine.step_in_backward(optimizer._access, scaler))

    @_torch.outside_compiled_graphs
    def step_parameter(
        self, p: Tensor, group: dict[str, Any] | None = None, index: int | None = None
    ) -> None:
        """Updates one parameter now, as `step()` would, for a trainer with a fused backward pass of its own.

        It is also named `step_param`. It leaves `.grad` to the caller, and does nothing if that is None. Sums
        over all weights, as for a step size, are added up by `step()`. If the trainer never calls that, it
        happens when every trainable parameter has come, or when one comes again.

        Args:
            p: The parameter.
            group: Its own parameter group, if given.
            index: Its place in that group. Such trainers pass it, and it is not used.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step_parameter(model[0].weight)
        """
        self._engine.step_parameter(self._view(), p, group)

    step_param = step_parameter

    def _access(self) -> Access:
        return self._engine.access(self._view())

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """A context for gradient accumulation while stepping in backward: its backward passes move no weight.

        Without `step_in_backward()` it does nothing, and is not needed.

        Args:
            enabled: False makes the context do nothing, as for a step's last micro-batch.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> handle = optimizer.step_in_backward()
            >>> for i in range(4):
            ...     with optimizer.accumulate(i < 3):
            ...         (loss_fn(model(x), y) / 4).backward()
            >>> optimizer.step()
        """
        self._engine.accumulating += bool(enabled)
        try:
            yield
        finally:
            self._engine.accumulating -= bool(enabled)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, as torch does.

        Args:
            set_to_none: Frees them. If False, they are filled with zeros.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
            >>> optimizer.zero_grad()
        """
        if self._engine.backward is not None:
            self._engine.backward.before_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def master_weight(self, param: Tensor) -> Tensor:
        """A parameter's master weight: its value with the extra bits that `weight_format` keeps.

        Args:
            param: One of this optimizer's parameters.

        Returns:
            A new tensor of at least fp32.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> optimizer.master_weight(model[0].weight).dtype
            torch.float32
        """
        opt = self._view()
        for each in self._engine.params(opt):
            if each.tensor is param:
                return master_of(opt, each, Planner(opt), self._engine.shows_averages)
        raise ValueError("master_weight() takes one of this optimizer's parameters")

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """A context in which the model holds the EMA that `ema_decay` keeps, to evaluate or save it.

        Afterwards the weights have exactly their own bits again. Meanwhile a GPU's weights wait in the CPU's
        memory, and the CPU's in a temporary file. A `model.state_dict()` shares the weights' memory, so
        save it inside the block, or take a copy with [fusestep.master_state_dict][].

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters(), ema_decay=0.999)
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
            >>> with optimizer.ema_weights():
            ...     validation_loss = loss_fn(model(x), y)
        """
        engine, opt = self._engine, self._view()
        check_averages(opt, "ema_weights()")
        if engine.shows_averages:
            yield
            return
        if engine.backward is not None:
            engine.backward.check_step_ended("ema_weights()")
        try:
            engine.shows_averages = True
            with averages_in_place(opt, engine.params(opt), engine.weights_changed):
                yield
        finally:
            engine.shows_averages = False

    def explain(self) -> str:
        """A table of each group's backend, formats and state size, then every slow path with its reason.

        It runs no step and allocates nothing, so it shows the state's size in advance.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters(), state_format="int8")
            >>> "exp_avg int8" in optimizer.explain()
            True
        """
        opt = self._view()
        return explain(opt, self._engine.params(opt), self.rule_name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a parameter group, as torch does, after checking its options.

        Args:
            param_group: Its parameters under `"params"`, and the options in which it differs from the
                defaults.

        Examples:
            >>> optimizer = fusestep.AdamW(model[0].parameters(), state_format="int8")
            >>> optimizer.add_param_group({"params": model[3].parameters(), "state_format": "fp32"})
        """
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # for torch's error
        own = (param_group.keys() & self.defaults.keys()) - {FAMILY_KEY}
        for name in own:
            param_group[name] = text_as_number(param_group[name])
        whole = self.defaults | param_group
        self._check_options(whole, own)
        check_multiplier_is_claimed(whole, self._engine.settings)
        settings = [name for name in self._engine.settings.names if name not in param_group]
        shared = self.__shared_state(whole)
        super().add_param_group(param_group)
        self._engine.wrappers.note_group(param_group["params"])
        param_group.update(shared)
        for name in settings:  # they hold for the whole optimizer, and are in no checkpoint
            param_group.pop(name, None)

    def __shared_state(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the slots that the groups hold, for a new group."""
        starts = {name: slot.init for name, slot in self.slots.items() if slot.per in SHARED}
        if not starts:
            return {}
        for name in starts.keys() & {*self.defaults, "params", "param_names"}:
            raise ValueError(f"a slot of the optimizer cannot be named {name!r}: the groups have that key")
        return {
            name: self.param_groups[0][name]
            if self.param_groups and self.slots[name].per == "optimizer"
            else float(group.get(name, group[x] if isinstance(x, str) else x))
            for name, x in starts.items()
        }

    def _check_options(self, group: Mapping[str, Any], new: Iterable[str] | None = None) -> None:
        """`new` names the options that are not the defaults' own values, which have been checked."""
        group = {
            name: x if type(x) in PYTHON_TYPES or name in ("params", "param_names") else plain(x)
            for name, x in group.items()
        }
        for name in getattr(self, "defaults", group) if new is None else new:  # other keys are the user's own
            check_number(name, group.get(name), self.__finite)
        check_flags(group, GROUP_DEFAULTS | _declared_defaults(cast(Hashable, type(self))))
        check_common_options(group, self._engine.settings)
        no_rate = group.get("lr", 0) is None
        check_non_negative(group, self.__non_negative if no_rate else ("lr", *self.__non_negative))
        self.check_group(group)
        own = self._engine.settings.own_options or ()
        if "params" in group and (no_rate or any(name not in own and group.get(name) for name in MASKS)):
            self.__try_rule(group, no_rate)

    def __try_rule(self, group: Mapping[str, Any], no_rate: bool) -> None:
        """Only the rule can tell whether it does without an lr, or has something to mask."""
        flags = Flags(self._definition(), self._engine.settings, self.rule, group)
        try:
            trace = traced(flags, "f32", 2)
        except TypeError as error:
            if no_rate:
                raise ValueError("Invalid learning rate: None") from error
            raise
        check_masks_are_served(type(self).__name__, flags, trace)

    # What follows is for subclasses to call and to refine.

    @_torch.outside_compiled_graphs
    def apply_rule(
        self,
        rule: Rule,
        name: str,
        groups: Iterable[dict[str, Any]] | None = None,
        then: Mapping[str, Any] | None = None,
        *,
        round_to_nearest: bool = False,
    ) -> None:
        """Applies a second rule, which reads no gradient and is no step, to the weights that have state.

        Args:
            rule: Written as the class's own is. Pass the same function each time, or it is compiled anew.
            name: Tells its stochastic rounding from that of the step and of other rules.
            groups: Some of `param_groups`; all of them by default.
            then: Options to set in those groups, if and only if the rule has been applied.
            round_to_nearest: Leaves stochastic rounding out for the weights. Set it for a rule that another
                undoes, so that going back and forth adds no noise.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
            >>> optimizer.apply_rule(lambda w, g, state, h: 0.9 * w, "shrink")
        """
        if not name:
            raise ValueError("apply_rule() needs a name for the rule")
        self._engine.refuse_inside_ema_weights(f"{name}()")
        chosen = {id(group): group for group in (self.param_groups if groups is None else groups)}
        if not chosen.keys() <= set(map(id, self.param_groups)):
            raise ValueError("apply_rule() takes groups from this optimizer's param_groups")
        self._engine.apply_rule(self._view(), rule, name, list(chosen.values()), then or {}, round_to_nearest)

    def check_group(self, group: Mapping[str, Any]) -> None:
        """For subclasses: raises on bad options.

        Args:
            group: The defaults, a parameter group's options, or a checkpoint's.
        """

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        """For subclasses: raises on a weight of a shape or dtype that the rule has no meaning for.

        Args:
            param: The weight.
            group: A parameter group's options.
            label: The parameter's name, for the error message.
        """

    def check_sparse(self, group: Mapping[str, Any], label: str) -> None:
        """For subclasses: raises on a sparse gradient. If it returns, the rule gets it with its zeros.

        Args:
            group: A parameter group's options.
            label: The parameter's name, for the error message.
        """
        raise RuntimeError(f"{type(self).__name__} does not support sparse gradients, which {label} has")

    def updates_named_entries(self, group: Mapping[str, Any]) -> bool:
        """For subclasses: whether a sparse gradient leaves weight and state alone wherever it has no entry.

        A step then takes time only for the gradient's own rows, unless the rule sums over all of them.

        Args:
            group: A parameter group's options.
        """
        return False

    def check_step(self) -> None:
        """For subclasses: raises on a step that the optimizer is not ready for, as in an eval mode."""

    def after_step(self) -> None:
        """For subclasses: runs once a step has renewed the slots of the groups and of the optimizer."""

    def slots_for(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        """For subclasses: a group's slots. They may depend on its flags, and on whether a number is zero.

        Args:
            group: A parameter group's options.
        """
        return self.slots

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        """For subclasses: more options for the weights of one shape, which the rule gets as Python values.

        A change of any option that it reads takes effect at the next step.

        Args:
            shape: A weight's whole shape.
            group: A parameter group's options.
        """
        return {}

    def rule_name(self, group: Mapping[str, Any]) -> str:
        """For subclasses: what `explain()` calls a group's rule.

        Args:
            group: A parameter group's options.
        """
        return type(self).__name__

    def micro_batch_rules(self, group: Mapping[str, Any]) -> MicroBatchRules | None:
        """For subclasses: how a group's state sums micro-batches when stepping in backward, if it can.

        Args:
            group: A parameter group's options.
        """
        return None


@functools.lru_cache(maxsize=256)
def _declared_defaults(cls: Any) -> dict[str, Any]:
    """Those in the constructor's signature, which show the options that are flags."""
    return {name: x.default for name, x in inspect.signature(cls).parameters.items()}


Optimizer.step = _torch.with_step_hooks(Optimizer.step)  # type: ignore[method-assign]
