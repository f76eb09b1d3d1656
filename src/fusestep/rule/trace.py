"""Runs a rule once on stand-ins, and records what it computes and what it read."""

from __future__ import annotations

import functools
import inspect
import numbers
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, get_args

import torch

from . import global_sums, ir
from .calls import Kept, Result, Seed, WeightIndex
from .ir import DType, Level, Node
from .maths import where
from .option_values import shape_of
from .reductions import LEVELS
from .samples import every_nth, round_to_bf16
from .value import Operand, RuleError, Value, lift

StateFormat = Literal["fp32", "scaled_fp16", "bf16", "int8", "int4"]
# The optimizer itself gives these keys of a group a meaning, so they cannot be a rule's options.
_TAKEN_OPTIONS = ("params", "param_names", "seed", "max_grad_norm")
MASKS = ("caution", "cautious_weight_decay")  # options of every class, which `common.masked` serves
# Prefixes with which `is_on` and `optional` read through `Options`. The space keeps them from any real name.
_COMMON, _OPTIONAL = "common ", "optional "
# With an epsilon of this size, flushing changes no result: even sqrt(1e5 * subnormal) + eps rounds to eps.
_HIDES_SUBNORMALS = 1e-10


@dataclass(frozen=True)
class Slot:
    """Declares one entry of an optimizer's state.

    Args:
        kind: `"signed"`, or `"square"` for a second moment, which is never negative. It picks the code that a
            narrow `state_format` uses.
        per: One value for each `"element"`, `"row"`, `"column"` or `"matrix"`, or one for the `"tensor"`, the
            `"group"` or the `"optimizer"`. The last two are kept in the groups, under the slot's name.
        init: The starting value, or the name of the option that holds it.
        narrowest: The narrowest `state_format` that this slot can bear.
        keepdim: Whether a row or column slot keeps the other dimensions, with size 1.
        flush: Whether subnormal values are stored as zero. An idle average would otherwise stay subnormal for
            good, which many processors are slow at. The name of an epsilon does so only while that option is
            at least 1e-10, and so hides such values.
        every: n keeps only the elements `w.flatten()[::n]`, and the others read as 0. Such a sample is
            rounded to bf16 at each assignment, whatever the `state_format`, unless the weight is fp64.

    Examples:
        >>> slots = {"exp_avg": Slot("signed"), "row_sums": Slot("square", per="row")}
    """

    kind: Literal["signed", "square"] = "signed"
    per: Literal["element", "row", "column", "matrix", "tensor", "group", "optimizer"] = "element"
    init: float | str = 0.0
    narrowest: StateFormat = "int4"
    keepdim: bool = False
    flush: bool | str = False
    every: int = 1

    def __post_init__(self) -> None:
        choices = {"kind": ("signed", "square"), "per": tuple(LEVELS), "narrowest": get_args(StateFormat)}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"Slot {name}={getattr(self, name)!r} is not one of {allowed}")
        if not isinstance(self.init, numbers.Real | str):
            raise ValueError(f"Slot init={self.init!r} is neither a number nor the name of an option")
        if (
            type(self.every) is not int
            or self.every < 1
            or (self.every > 1 and (self.per != "element" or self.init))
        ):
            raise ValueError(f"Slot every={self.every!r} is a positive integer, for elements that start at 0")


Start: TypeAlias = Callable[[tuple[int, ...], Mapping[str, Any]], torch.Tensor | None]


@dataclass(frozen=True, init=False)
class Opaque(Slot):
    """Declares state of any shape for each matrix, which only `call` reads and renews.

    Args:
        init: Gets a matrix's shape and the group, and returns the starting value. It is kept in fp32, or in
            fp64 for such weights. With None that weight has no such state, and a call gets None.

    Examples:
        >>> slots = {"left": Opaque(lambda shape, group: torch.eye(shape[0]))}
    """

    start: Start = field(kw_only=True)

    def __init__(self, init: Start) -> None:
        if not callable(init):
            raise ValueError(f"Opaque init={init!r} is not a function of a matrix's shape and the group")
        super().__init__(per="matrix")
        object.__setattr__(self, "start", init)


def weight_input(name: Literal["weight", "grad"], real: DType) -> Node:
    return ir.node("input", dtype=real, level=Level.ELEMENT, attr=(name,))


def slot_input(name: str, slot: Slot, real: DType) -> Node:
    if slot.per in global_sums.SHARED:
        return global_sums.shared_input(name, slot.per)
    dtype = real if slot.per == "element" else "f64"
    return ir.node("input", dtype=dtype, level=LEVELS[slot.per], attr=("state", name))


def setting(name: str) -> Value:
    """A number that the runtime passes to the kernel at each launch."""
    return Value(ir.load(ir.Buffer("setting", name, "f64", Level.TENSOR)))


def _option(name: str, indices: tuple[int, ...], real: DType) -> Value:
    return Value(ir.load(ir.Buffer("option", name, "f64", Level.TENSOR, indices)), real)


class Weight(Value):
    """The weight inside a rule.

    `ndim` is a Python integer, so a rule may branch on it. `epsilon` is the machine epsilon of its maths.
    `index` is for `call`, whose function gets a list with each matrix's weight's number in `state_dict()`. So
    is `seed`: a list of seeds, each from the optimizer's `seed`, the weight's number and its step count.

    Examples:
        >>> scale = mean(g * g, "row") if w.ndim > 1 else g * g
    """

    __slots__ = ("epsilon", "ndim")
    index = WeightIndex()
    seed = Seed()

    def __init__(self, real: DType, ndim: int) -> None:
        super().__init__(weight_input("weight", real), real)
        self.ndim = ndim
        self.epsilon = 2.0 ** (-52 if real == "f64" else -23)


class _Attributes:
    """Answers `state["name"]`, which torch's optimizers use, with an error that shows the right spelling."""

    if not TYPE_CHECKING:

        def __getitem__(self, name, *_):
            owner = "state" if isinstance(self, State) else "h"
            raise RuleError(f"Write {owner}.{name}, not {owner}[{name!r}].")

        __setitem__ = __getitem__


class State(_Attributes):
    """A weight's state inside a rule: read and assign its slots as attributes.

    `step` counts this weight's updates, and is 1 in the first one.

    Examples:
        >>> state.exp_avg = where(state.step == 1, g, ema(state.exp_avg, g, 0.9))
    """

    _slots: Mapping[str, Slot]
    _real: DType
    _values: dict[str, Value]
    _limits: dict[str, tuple[Value, Value | None]]
    _kept: dict[str, Any]

    def __init__(self, slots: Mapping[str, Slot], real: DType) -> None:
        vars(self).update(_slots=slots, _real=real, _values={}, _limits={}, _kept={})

    def _slot(self, name: str) -> Slot:
        if name not in self._slots:
            raise RuleError(f"state.{name} is not declared. Add it to the class's `slots`.")
        return self._slots[name]

    def __getattr__(self, name: str) -> Value:
        if isinstance(self._slot(name), Opaque):
            kept: Value = self._kept.setdefault(name, Kept(name, self._real))
            return kept
        slot = self._slot(name)
        stored = Value(slot_input(name, slot, self._real), self._real)
        value = self._values.setdefault(name, stored)
        # A format may leave anything between the samples.
        return (
            where(every_nth(slot.every), value, 0)
            if slot.every > 1 and value._node is stored._node
            else value
        )

    def __setattr__(self, name: str, value: Operand) -> None:
        if name == "step":
            raise RuleError("state.step is counted for you; do not assign it.")
        if isinstance(self._slot(name), Opaque):
            if not isinstance(value, Result):
                raise RuleError(f"state.{name} is Opaque, so it takes only a result of call(), as that is.")
            self._kept[name] = Kept(name, self._real, value._output)
            return
        old = slot_input(name, self._slot(name), self._real)
        new = lift(value)._node
        if (per := self._slot(name).per) in global_sums.SHARED and not global_sums.is_shared(new, per):
            raise RuleError(
                f"state.{name} holds one value for the {per}, but this value differs between its weights. "
                f'Sum it first, as in total(x, per="{per}").'
            )
        if new.level | old.level != old.level:
            raise RuleError(
                f"state.{name} holds one value per {self._slot(name).per}, but this value has more. "
                f"Reduce it first, as in mean(x, per={self._slot(name).per!r})."
            )
        # A coarser value is broadcast, so that reading the slot back gives the slot's own level.
        wide = ir.cast(new, old.dtype)
        if wide.level != old.level:
            wide = ir.node("select", ir.const(True, "bool"), wide, wide, level=old.level)
        value = Value(wide, self._real)
        if (every := self._slot(name).every) > 1:
            value = where(every_nth(every), round_to_bf16(value), 0)
        self._values[name] = value


def limit_rounding(state: State, name: str, limit: Value, beta: Operand | None = None) -> None:
    """Keeps `int8` and `int4` state from rounding a signed slot up by more than a limit.

    A rule needs it if it divides that slot by a second moment. One spike would otherwise set the error of its
    whole block, and give the other weights there steps that are far too long.

    Args:
        state: The rule's `state`.
        name: A signed slot.
        limit: For each element, the most that rounding may add to its size.
        beta: The slot's decay rate, if it is a moving average. `int8` second moments then get their long
            range, with which a spike does not stall its block either.

    Examples:
        >>> limit_rounding(state, "exp_avg", sqrt(state.exp_avg_sq), beta=h.betas[0])
    """
    state._slot(name)
    state._limits[name] = lift(limit), None if beta is None else lift(beta)


class _Option(Value):
    """A numeric option. Asking whether it is zero makes that a flag of the kernel."""

    __slots__ = ("_is_set",)

    def __init__(self, value: Value, is_set: Callable[[], bool]) -> None:
        super().__init__(value._node, value._real)
        self._is_set = is_set

    def __bool__(self) -> bool:
        return self._is_set()


if TYPE_CHECKING:

    class AnyOption(Value, Any):  # type: ignore[misc]
        """To a type checker, an option computes like a `Value`, and may also be a flag or a tuple."""

        def __iter__(self) -> Iterator[Value]: ...

        def __getitem__(self, index: int) -> Value: ...


class Options(_Attributes):
    """A parameter group's options inside a rule, as attributes.

    Numbers are run-time values, so changing one compiles nothing. Booleans, strings and None are themselves.
    `lr` includes the group's `lr_multiplier`.

    Examples:
        >>> beta1, beta2 = h.betas
    """

    def __init__(self, read: Callable[[str], AnyOption]) -> None:
        self.__read = read  # mangled, so that it hides no option

    def __getattr__(self, name: str) -> AnyOption:
        return self.__read(name)


def is_on(h: Options, mask: str) -> bool:
    """Whether one of `MASKS` is set. False if the class uses that name for an option of its own."""
    return bool(getattr(h, _COMMON + mask))


def optional(h: Options, name: str) -> AnyOption:
    """An option that a group has only when it is set, or else None.

    Args:
        h: The rule's `h`.
        name: The option's name.

    Examples:
        >>> clipped = g if optional(h, "limit") is None else clamp(g, high=h.limit)
    """
    return getattr(h, _OPTIONAL + name)  # type: ignore[no-any-return]


class _OptionReader:
    """Gives a rule its options, and records which it has read and which it has tested for zero."""

    def __init__(
        self, group: Mapping[str, Any], real: DType, own: frozenset[str], fixed: Mapping[str, Any]
    ) -> None:
        self._group = group
        self._fixed = fixed
        self._real = real
        self._own = own
        self.tested: dict[str, bool] = {}

    def __call__(self, name: str) -> Any:
        if name.startswith(_COMMON):
            mask = name.removeprefix(_COMMON)
            self.tested[mask] = True
            return mask not in self._own and self._group.get(mask)
        if name.startswith(_OPTIONAL):
            name = name.removeprefix(_OPTIONAL)
            self.tested.setdefault(name, False)
            return self(name) if name in self._group else None
        if name in self._fixed:
            return self._fixed[name]
        if name in _TAKEN_OPTIONS:
            raise RuleError(f"fusestep uses the name {name!r} itself. Give the option another.")
        if name not in self._group:
            raise RuleError(
                f"h.{name} is not an option. Add it to the defaults that the constructor passes on."
            )
        self.tested.setdefault(name, False)
        return self._wrap(self._group[name], name, ())

    def describe(self) -> str:
        """The options read so far, for an error message: the fault may lie in one of them."""
        read = ", ".join(f"{name}={self._group[name]!r}" for name in self.tested if name in self._group)
        return f"\nThe options that the rule had read: {read}" if read else ""

    def _wrap(self, option: Any, name: str, indices: tuple[int, ...]) -> Any:
        if option is None or isinstance(option, bool | str):
            return option
        if isinstance(option, tuple | list):
            return tuple(self._wrap(each, name, (*indices, i)) for i, each in enumerate(option))
        if shape_of(option, False) is not float:
            raise RuleError(
                f"h.{name} is a {type(option).__name__}; a rule reads numbers, flags and strings."
            )

        def is_set() -> bool:
            self.tested[name] = True
            return shape_of(option, True) == (float, True)

        value = _option(name, indices, self._real)
        if name == "lr" and not indices:
            value = value * _option("lr_multiplier", (), "f32")
        return _Option(value, is_set)


Rule: TypeAlias = Callable[[Weight, Value, State, Options], Value]


@dataclass(frozen=True, eq=False)
class Trace:
    """What a rule computes, over input nodes."""

    slots: Mapping[str, Slot]  # as declared
    weight: Node
    state: Mapping[str, Node]  # the final value of each slot that was read or written
    options: Mapping[str, bool]  # each option read, and whether the rule asked if it is zero
    limits: Mapping[str, Node]  # from `limit_rounding`
    betas: Mapping[str, Node]  # likewise
    flushes: Mapping[str, Value | bool]  # for each slot that asks for flushing, the condition for it
    unguarded: frozenset[str]  # second moments with no epsilon, which must never be rounded to zero
    global_sums: tuple[Node, ...]  # the weight's part of each sum over its group or the optimizer
    shared: Mapping[str, Node]  # as `state`, for the slots of the group and of the optimizer
    kept: Mapping[str, Node]  # as `state`, for opaque slots

    @property
    def roots(self) -> list[Node]:
        return [self.weight, *self.state.values(), *self.global_sums, *self.kept.values()]

    @functools.cached_property
    def calls(self) -> list[Node]:
        return [x for x in ir.walk(self.roots) if x.op == "call"]

    @property
    def spans_weights(self) -> bool:
        return bool(self.global_sums or self.shared)

    @functools.cached_property
    def needs_totals(self) -> bool:
        """Whether a weight's update reads a sum over other weights. If not, sums affect only later steps."""
        own = [self.weight, *self.state.values(), *self.kept.values(), *self.limits.values()]
        return global_sums.reads_a_total(own)

    @property
    def assigns_shared(self) -> bool:
        return any(x is not slot_input(name, self.slots[name], "f64") for name, x in self.shared.items())


def trace(
    rule: Rule,
    slots: Mapping[str, Slot],
    group: Mapping[str, Any],
    real: DType,
    ndim: int,
    own: frozenset[str],
    fixed: Mapping[str, Any],
) -> Trace:
    """Traces a rule for one parameter group.

    `own` are the names of common options that the class uses for options of its own. `fixed` are further
    options, which the rule gets as Python values.
    """
    if inspect.ismethod(rule) and not isinstance(rule.__self__, type):
        # Whatever it read from `self` would be frozen into the kernel.
        _refuse(rule, "A rule takes no `self`. Make it a @staticmethod, and read options from `h`.")
    state, options = State(slots, real), _OptionReader(group, real, own, fixed)
    try:
        with global_sums.collecting() as sums:
            weight = rule(
                Weight(real, ndim), Value(weight_input("grad", real), real), state, Options(options)
            )
    except RuleError as error:
        _point_at_rule(error, options.describe())
    if not isinstance(weight, Value):
        _refuse(rule, f"A rule must return the new weight, not {type(weight).__name__}.")
    values = {name: value._node for name, value in state._values.items()}
    shared = {name: values.pop(name) for name in sorted(values) if slots[name].per in global_sums.SHARED}
    for name in values:
        if isinstance(init := slots[name].init, str) and init not in group:
            _refuse(rule, f"The slot {name} starts at the option {init!r}, which is not among the defaults.")
    limits = {name: ir.cast(limit._node, real) for name, (limit, _) in state._limits.items()}
    betas = {name: beta._node for name, (_, beta) in state._limits.items() if beta is not None}
    flushes: dict[str, Value | bool] = {}
    unguarded = {name for name in values if slots[name].kind == "square"}
    for name in values:
        if (flush := slots[name].flush) is True:
            flushes[name] = True
        elif flush and shape_of(group.get(flush), False) is float and (epsilon := options(flush)):
            flushes[name] = epsilon >= _HIDES_SUBNORMALS
            unguarded.discard(name)
    moved = ir.cast(weight._node, real)
    kept = {name: each.node for name, each in state._kept.items()}
    result = Trace(
        slots,
        moved,
        values,
        options.tested,
        limits,
        betas,
        flushes,
        frozenset(unguarded),
        tuple(sums),
        shared,
        kept,
    )
    _check_periodic_calls(rule, result)
    return result


def _check_periodic_calls(rule: Rule, result: Trace) -> None:
    """A call with `every` has no results in the steps that it skips, so a rule may read only its slots."""
    uses = [(None, x) for x in result.roots] + [(x, arg) for x in ir.walk(result.roots) for arg in x.args]
    for user, x in uses:
        if x.op == "output" and x.args[0].attr.every is not None:
            slot = x.args[0].args[x.attr].attr
            if user is None or user.op != "kept" or user.attr != slot:
                _refuse(
                    rule, f"A call with `every` renews state.{slot}. Assign its result there, and read that."
                )


def _refuse(rule: Rule, reason: str) -> NoReturn:
    code = getattr(rule, "__code__", None)
    place = f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(rule)
    raise RuleError(f"{place}:\n{reason}")


def _point_at_rule(error: RuleError, options: str) -> NoReturn:
    frames = traceback.extract_tb(error.__traceback__)
    # Report the innermost line of the user's code, and not one in fusestep or torch.
    foreign = (Path(__file__).parent, Path(torch.__file__).parent)
    own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, foreign))]
    if not own:
        raise error
    frame = own[-1]
    raise RuleError(f"{frame.filename}, line {frame.lineno}:\n    {frame.line}\n{error}{options}") from None
