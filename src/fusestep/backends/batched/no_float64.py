"""Rewrites graphs for a device that has neither float64 nor a division of 64-bit integers.

There every f64 is an fp32. That is enough except where a subtraction cancels, as in 1 - 0.999**t. So the
operands of a tensor's own sums and differences are computed as pairs.
"""

from collections.abc import Callable, Iterable

from ...rule import ir
from ...rule.ir import Buffer, Level, Node
from ...rule.lowering import lower
from ...rule.maths import where
from ...rule.value import Value, convert
from . import pairs
from .pairs import Pair

_ON_PAIRS: dict[str, Callable[..., Pair]] = {
    "neg": pairs.neg,
    "add": pairs.add,
    "sub": pairs.sub,
    "mul": pairs.mul,
    "div": pairs.div,
    "sqrt": pairs.sqrt,
    "log": pairs.log,
    "exp": pairs.exp,
    "pow": pairs.power,
}


def residue_of(number: Buffer) -> Buffer:
    """The buffer that holds the number's entry of `Memory.residues`."""
    return Buffer("scratch", f"residue of {number.role} {number.name}", "f32", Level.TENSOR, number.indices)


def _quotient(x: Value, y: Value) -> Value:
    """Divides two i64. Each estimate in fp32 gets 22 more bits right, and comparisons settle the last one."""

    def estimate(rest: Value) -> Value:
        return convert(Value(ir.node("div", *(ir.cast(v._node, "f32") for v in (rest, y)))), "i64")

    quotient = estimate(x)
    for _ in range(3):
        quotient = quotient + estimate(x - quotient * y)
    rest = x - quotient * y
    return quotient + convert(rest >= y, "i64") - convert(rest < 0, "i64")


class _Rewriter:
    """Builds each value both as one float and as a pair. Only the forms that a root needs are ever run."""

    def __init__(self) -> None:
        self.plain: dict[Node, Node] = {}
        self.pairs: dict[Node, Pair] = {}

    def add(self, roots: Iterable[Node]) -> None:
        for node in ir.walk(roots, self.plain.__contains__):
            if node not in self.plain:
                self._add(node)

    def _add(self, node: Node) -> None:
        args = [self.plain[arg] for arg in node.args]
        self.plain[node] = ir.with_args(node, args)
        if node.dtype == "f64" and node.level == Level.TENSOR:
            self.pairs[node] = self.pair(node)
            self.plain[node] = ir.cast(self.rounded(node)._node, "f64")
        elif node.dtype == "i64" and node.op in ("div", "rem"):
            x, y = map(Value, args)
            self.plain[node] = (_quotient(x, y) if node.op == "div" else x - _quotient(x, y) * y)._node
        elif node.dtype == "i64" and node.op == "cast" and node.args[0] in self.pairs:
            high, low = self.pairs[node.args[0]]
            if low is not None:  # a seed has more bits than an fp32
                self.plain[node] = (convert(high, "i64") + convert(pairs.finite(low), "i64"))._node

    def single(self, node: Node) -> Value:
        return convert(Value(self.plain[node]), "f32")

    def pair(self, node: Node) -> Pair:
        if node.op == "const":
            return pairs.constant(node.attr)
        if node.op == "load" and node.attr.role in ("option", "setting"):
            return Pair(self.single(node), Value(ir.load(residue_of(node.attr))))
        if node.op == "select":
            condition, x, y = node.args
            return pairs.select(Value(self.plain[condition]), self.pairs[x], self.pairs[y])
        if node.op in ("maximum", "minimum"):
            self.add([select := lower(node)])
            return self.pairs[select]
        if node.op in _ON_PAIRS:
            return _ON_PAIRS[node.op](*(self.pairs[arg] for arg in node.args))
        return Pair(self.single(node))

    def rounded(self, node: Node) -> Value:
        """The value to a few units in the last place of an fp32, with as few calls as that takes."""
        if node.op == "sub" and node.args[0] is ir.const(1, "f64") and node.args[1].op == "pow":
            base, exponent = node.args[1].args
            logarithm = self.single(exponent) * pairs.rounded_log(self.pairs[base])
            return where(abs(logarithm) < 1, -pairs.expm1(logarithm), 1 - self.single(node.args[1]))
        if node.op in ("add", "sub"):
            return self.pairs[node].high
        if node.op == "log":
            return pairs.rounded_log(self.pairs[node.args[0]])
        if node.op == "pow":
            return pairs.rounded_pow(self.pairs[node.args[0]], self.single(node.args[1]))
        return self.single(node)


def without_64_bit_maths(roots: Iterable[Node]) -> list[Node]:
    roots, rewriter = list(roots), _Rewriter()
    rewriter.add(roots)
    return [rewriter.plain[root] for root in roots]
