"""Splits a program anew for many tiny matrices, such as a convolution's kernels.

They have about as many rows and columns as elements, so a pass for those would cost as much as the step. Only
a sum over the whole tensor ends a pass here. The other reductions stay within it, for the backend to render.
"""

import functools

from . import ir
from .ir import Buffer, Level, Node
from .maths import sqrt, where
from .passes import Pass, Program, Reduction, Splitter
from .value import Value, convert

_TINY = 16  # a tiny matrix has fewer rows and columns than this, and a stack needs at least this many


class _TensorSplitter(Splitter):
    """Ends a pass only at a reduction over the whole tensor."""

    small = (Level.TENSOR,)

    def __init__(self, roots: list[Node]) -> None:
        super().__init__(roots)
        self._roots = roots
        self.pending = [x for x in self.pending if x.level == Level.TENSOR]

    def _worth_keeping(self, values: list[Node]) -> list[Node]:
        """The coarse values that cost a square root or a division, and that a later pass needs again."""
        later = set(ir.walk(self._roots, self.results.__contains__))
        nodes = ir.walk(values, lambda x: x.level == Level.TENSOR or x in self.scratch)
        taken = dict.fromkeys(arg for x in nodes if x.level == Level.ELEMENT for arg in x.args)
        coarse = (
            x for x in taken if x.level in (Level.ROW, Level.COLUMN, Level.MATRIX) and x not in self.scratch
        )
        return [x for x in coarse if x in later and any(each.op in ("sqrt", "div") for each in ir.walk([x]))]

    def advance(self) -> None:
        ready = [x for x in self.pending if self.is_known(x.args)]
        results = [Buffer("result", str(len(self.results) + i), "f64", x.level) for i, x in enumerate(ready)]
        values = [x.args[0] for x in ready]
        self.prepare(values)
        self.results.update(zip(ready, map(ir.load, results), strict=True))
        kept = {
            x: Buffer("scratch", str(i), x.dtype, x.level)
            for i, x in enumerate(self._worth_keeping(values), len(self.scratch))
        }
        reductions = [Reduction(x.attr, x.args[0], result) for x, result in zip(ready, results, strict=True)]
        self.emit(Level.ELEMENT, tuple((buffer, x) for x, buffer in kept.items()), reductions)
        self.scratch.update((x, ir.load(buffer)) for x, buffer in kept.items())
        self.pending = [x for x in self.pending if x not in ready]


def _in_fp32(x: Node) -> Value:
    """An fp64 value as fp32. A final square root or reciprocal is taken in fp32, which is 4 times faster."""
    if x.op == "div" and x.args[0] is ir.const(1, "f64"):
        return 1 / _in_fp32(x.args[1])
    if x.op != "sqrt":
        return convert(Value(x), "f32")
    square = Value(x.args[0])  # it is scaled, since it may lie outside fp32's range when its root does not
    small, large = square < 2.0**-64, square > 2.0**64
    root = sqrt(convert(where(small, square * 2.0**128, where(large, square * 2.0**-128, square)), "f32"))
    return where(small, root * 2.0**-64, where(large, root * 2.0**64, root))


def _with_fp32_roots(x: Node) -> Node:
    if (x.op, x.dtype) == ("cast", "f32") and x.args[0].dtype == "f64" and x.level != Level.TENSOR:
        return _in_fp32(x.args[0])._node
    return x


@functools.cache
def _split(program: Program, lanes: Level) -> Program:
    stores = Pass(Level.ELEMENT, program.stores).rewritten(_with_fp32_roots).stores
    names = tuple((name, ir.rewrite([x], _with_fp32_roots)[0]) for name, x in program.names)
    splitter = _TensorSplitter([*(value for _, value in stores), *(x.args[0] for _, x in names)])
    named = splitter.finish(stores, names)
    return Program(tuple(splitter.passes), lanes=lanes, named=named)


def for_tiny_matrices(program: Program, extents: tuple[int, int, int]) -> Program:
    """The program, split anew if the tensor is many tiny matrices, or many short and independent rows."""
    batches, rows, columns = extents
    special = program.stops or program.global_sums or program.picks or Level.BLOCK in program.levels
    coarse_sums = any(x.args[0].level != Level.ELEMENT for _, x in program.names)
    if program.flat or special or coarse_sums or not 0 < columns < _TINY:
        return program
    if batches >= _TINY > rows > 0:
        return _split(program, Level.BATCH_AXIS)
    if batches == 1 and rows >= _TINY and not program.levels & {Level.COLUMN, Level.MATRIX}:
        return _split(program, Level.ROW_AXIS)
    return program
