"""`call`: torch code on whole matrices, between two passes of a rule."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, overload

import torch

from . import ir
from .halves import BF16
from .ir import DType, Level, Node
from .maths import canonical_nan, where
from .option_values import plain
from .reductions import LEVELS, SIZE_FACTS
from .value import RuleError, Value, convert

Group = Mapping[str, Any]
ResultPer = Literal["element", "row", "column", "matrix"]
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_PYTHON_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "sqrt": lambda x: x**0.5,
}


class Kept:
    """An `Opaque` slot inside a rule. All that a rule can do with it is to pass it to `call`."""

    def __init__(self, name: str, real: DType, *output: Node) -> None:
        self.node = ir.node("kept", *output, dtype="f32", level=Level.TENSOR, attr=name)
        self.real = real


class Result(Value):
    """What a call returns: a value like any other, unless it is assigned to an `Opaque` slot."""

    __slots__ = ("_output",)

    def __init__(self, output: Node, real: DType) -> None:
        value = BF16.decode(Value(output)) if output.dtype == "i32" else Value(output)
        if output.level != Level.ELEMENT:  # no call runs for a weight without elements
            for size in SIZE_FACTS:
                value = where(Value(ir.cast(ir.fact(size), "f64")) == 0, 0, value)
        super().__init__(ir.cast(value._node, real), real)
        self._output = output


@dataclass(frozen=True)
class GroupArgument:
    """An argument that comes from the group, afresh at each step."""

    source: Callable[[Group], Any] | Node

    def of(self, group: Group) -> Any:
        return _evaluate(self.source, group) if isinstance(self.source, Node) else self.source(group)


@dataclass(frozen=True)
class TensorArgument:
    """An argument that is a tensor: its place among the arguments of the call's node."""

    place: int


@dataclass(frozen=True)
class Constant:
    value: Any
    kind: type  # keeps 1, 1.0 and True apart, which Python finds equal


@dataclass(frozen=True)
class StepCount:
    """An argument that is `state.step`."""


@dataclass(frozen=True)
class WeightIndex:
    """An argument that is `w.index`."""


@dataclass(frozen=True)
class Seed:
    """An argument that is `w.seed`."""


Argument = GroupArgument | TensorArgument | Constant | StepCount | WeightIndex | Seed | tuple["Argument", ...]


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Argument, ...]
    results: int | None
    every: GroupArgument | Constant | None
    out: bool

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    @property
    def leaves(self) -> list[Argument]:
        return _leaves((*self.arguments, *([] if self.every is None else [self.every])))

    @property
    def counts(self) -> bool:
        """Whether it depends on the weight's step count, which Python must then read."""
        return self.every is not None or StepCount() in self.leaves or Seed() in self.leaves


def _leaves(tree: Argument) -> list[Argument]:
    return [leaf for each in tree for leaf in _leaves(each)] if isinstance(tree, tuple) else [tree]


def _evaluate(x: Node, group: Group) -> Any:
    if x.op == "const":
        return x.attr
    if x.op != "load":
        return _PYTHON_OPS[x.op](*(_evaluate(each, group) for each in x.args))
    value = plain(group[x.attr.name])
    for index in x.attr.indices:
        value = value[index]
    return value.detach().reshape(()) if isinstance(value, torch.Tensor) else value


def _is_of_options(x: Node) -> bool:
    return all(
        each.op == "const" or each.op in _PYTHON_OPS or (each.op == "load" and each.attr.role == "option")
        for each in ir.walk([x])
    )


def from_group(read: Callable[[Group], Any]) -> Any:
    """An argument for `call`: `read(group)`, which runs at each step before anything is written.

    Args:
        read: A function of a parameter group.

    Examples:
        >>> result = call(torch.mul, g, from_group(lambda group: 2 * group["lr"]))
    """
    return GroupArgument(read)


def _bf16_codes(x: Value) -> Node:
    return BF16.nearest(canonical_nan(convert(x, "f32")))._node


class _Arguments:
    """Describes the arguments of a `call`, and collects the tensors among them as its node's arguments."""

    def __init__(self, narrow: bool) -> None:
        self._narrow = narrow
        self.nodes: list[Node] = []
        self.real: DType = "f32"

    def _operand(self, x: Node, real: DType) -> TensorArgument:
        self.nodes.append(x)
        self.real = "f64" if real == "f64" else self.real
        return TensorArgument(len(self.nodes) - 1)

    def describe(self, x: Any) -> Argument:
        if isinstance(x, tuple | list):
            return tuple(map(self.describe, x))
        if isinstance(x, GroupArgument | WeightIndex | Seed):
            return x
        if isinstance(x, _CONSTANTS):
            return Constant(x, type(x))
        if isinstance(x, Kept):
            return self._operand(x.node, x.real)
        if isinstance(x, Value):
            if x._node.level == Level.ELEMENT:
                return self._operand(_bf16_codes(x) if self._narrow else ir.cast(x._node, x._real), x._real)
            if x._node.op == "input" and x._node.attr == ("state", "step"):
                return StepCount()
            if _is_of_options(x._node):
                return GroupArgument(x._node)
        raise RuleError(
            "call() takes values with an entry for each element of the weight, Opaque slots, state.step, "
            "w.index, w.seed, options and arithmetic on them, from_group(), constants, and lists of those."
        )


@overload
def call(
    function: Callable[..., Any],
    *args: Any,
    dtype: torch.dtype | None = None,
    every: Any = None,
    per: ResultPer = "element",
    out: bool = False,
) -> Value: ...
@overload
def call(
    function: Callable[..., Any],
    *args: Any,
    results: int,
    dtype: torch.dtype | None = None,
    every: Any = None,
    per: ResultPer = "element",
) -> tuple[Value, ...]: ...
def call(
    function: Callable[..., Any],
    *args: Any,
    results: int | None = None,
    dtype: torch.dtype | None = None,
    every: Any = None,
    per: ResultPer = "element",
    out: bool = False,
) -> Value | tuple[Value, ...]:
    """Runs torch code on whole matrices, even if the weight is sharded.

    Each tensor that `function` gets or returns has one more dimension in front, which counts matrices of one
    shape. It must treat those apart, and leave its arguments unchanged.

    Args:
        function: Returns a tensor of the matrices' shape, or one to assign to an `Opaque` slot.
        *args: Values with an entry for each element, `Opaque` slots, `state.step`, `w.index`, `w.seed`,
            options, `from_group()`, constants, or lists of those.
        results: The length of the sequence that `function` returns, if it returns one.
        dtype: `torch.bfloat16` hands elements over and back in that type. By default they are fp32, or fp64
            for such weights.
        every: A whole number n, or an option that holds one. The call then runs only in steps 1, n + 1, 2n +
            1 and so on. In the others its results are its first arguments, which are `Opaque` slots. With
            `from_group()` it may be a function of the step count, which says whether the call runs.
        per: With `"row"`, `"column"` or `"matrix"`, the results have one entry for each of those. Their shape
            is (matrices, rows, 1), (matrices, 1, columns) or (matrices, 1, 1).
        out: `function` gets the keyword `out`, a tensor to write its one result into and to return. If it
            takes no elements, that is the scratch itself, which saves a temporary of the matrices' size.

    Examples:
        >>> whitened = call(lambda g: torch.linalg.qr(g)[0], g)
    """
    if per not in get_args(ResultPer):
        raise RuleError(f"per={per!r} is not one of {get_args(ResultPer)}.")
    if out and (results is not None or per != "element"):
        raise RuleError("`out` is for a call with one result, which has an entry for each element.")
    if not callable(function) or dtype not in (None, torch.bfloat16):
        raise RuleError("call() takes a function first, and no dtype but torch.bfloat16.")
    if results is not None and (type(results) is not int or results < 1):
        raise RuleError(f"results={results!r} is not a positive whole number.")
    taken = _Arguments(narrow=dtype is not None)
    arguments = tuple(map(taken.describe, args))
    period = None if every is None else taken.describe(every)
    if not (period is None or isinstance(period, GroupArgument | Constant)):
        raise RuleError("`every` is a whole number, or an option that holds one.")
    if period is not None and sum(x.op == "kept" for x in taken.nodes[: results or 1]) < (results or 1):
        raise RuleError(
            "A call with `every` takes first the Opaque slots that it renews, one for each result."
        )
    kind: DType = taken.real if dtype is None else "i32"
    attr = Call(function, arguments, results, period, bool(out))
    node = ir.node("call", *taken.nodes, dtype=kind, level=Level.ELEMENT, attr=attr)
    outputs = (ir.node("output", node, level=LEVELS[per], attr=i) for i in range(results or 1))
    values = tuple(Result(output, taken.real) for output in outputs)
    return values[0] if results is None else values
