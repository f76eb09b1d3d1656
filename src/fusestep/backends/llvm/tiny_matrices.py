"""Renders a pass over a stack of tiny matrices, with one matrix in each lane.

The sums within a matrix are part of the pass. For each level of them there is one loop over the matrix, the
rows, the columns and the elements. What a later loop needs of an earlier one waits on the stack.
"""

import contextlib
import itertools
from collections.abc import Iterator

from ...rule import ir
from ...rule.ir import IDENTITY, Buffer, Level, Node
from ..job import ITEM_BYTES
from ..table import partial_buffer
from . import storage
from .kernel import Kernel, Scope
from .layouts import CACHE_LINE
from .text import STORED, Function, elements, literal, vector

WIDTH = 16
_LEVELS = (Level.MATRIX, Level.ROW, Level.COLUMN, Level.ELEMENT)

Loop = tuple[int, Level]  # how many sums within the matrix come before it, and what it runs over


def _within(level: Level) -> Level:
    """The level of the loop that computes a value. A row is at most one block here."""
    columns = Level.COLUMN_AXIS if level & Level.LANE_AXIS else Level.TENSOR
    return Level.MATRIX | (level & Level.ROW_AXIS) | columns


class TinyMatrices(Kernel):
    def render(self) -> Function:
        f, pass_ = self.f, self.pass_
        self.depths = ir.depths(pass_.nodes, "reduce")
        self.varying = [x for x in pass_.nodes if x.level != Level.TENSOR]
        with self.tile():
            self.common: Scope = {}
            for node in (x for x in pass_.nodes if x.level == Level.TENSOR and x.op != "const"):
                self.common[node, 1] = self.compute_scalar(self.common, node)
            axis = ir.AXES.index(self.program.lanes)
            start, stop = self.starts[axis], self.stops[axis]
            whole = f.index("add", start, f.index("and", f.index("sub", stop, start), -WIDTH))
            in_vectors, left_over = self.matrices(start, whole, WIDTH), self.matrices(whole, stop, 1)
            for each, a, b in zip(pass_.reductions, in_vectors, left_over, strict=True):
                f.store("double", self.bases[partial_buffer(each)], f.combine(each.op, "f64", 1, a, b))
        return f

    def compute_scalar(self, scope: Scope, node: Node) -> str:
        if node.op == "load":
            return storage.load(self.f, node.attr, self.bases[node.attr], 1)
        if node.op == "fact":
            return self.number(node.attr)
        return self.f.operation(node, [self.get(scope, arg, 1) for arg in node.args], 1)

    def matrices(self, start: str, stop: str, width: int) -> list[str]:
        """Loops over matrices, `width` at a time. Returns their part of each reduction over the tensor."""
        f, reductions, self.width = self.f, self.pass_.reductions, width
        self.totals = {each: f.stack_array("f64", width) for each in reductions}
        for each, total in self.totals.items():
            f.put("f64", total, 0, literal(IDENTITY[each.op], "f64", width), width)
        self.arrays = {x: f.stack_array(x.dtype, width * self.entries(x.level)) for x in self.kept_on_stack()}
        with f.loop(start, stop, width) as self.batch:
            self.prefetch()
            for node in (x for x in self.varying if x.op == "reduce"):
                with f.loop(0, self.entries(node.level)) as i:
                    f.put("f64", self.arrays[node], i, literal(IDENTITY[node.attr], "f64", width), width)
            for depth, level in itertools.product(range(max(self.depths.values()) + 1), _LEVELS):
                with self.over(level):
                    self.body((depth, level))
        return [f.fold(x.op, "f64", width, f.take("f64", self.totals[x], 0, width)) for x in reductions]

    def prefetch(self) -> None:
        f, ahead = self.f, self.variant.target.prefetch(busy=False)
        if not ahead or self.width == 1:
            return
        for buffer in self.pass_.loads:
            if buffer.level != Level.TENSOR and buffer not in self.originals:
                scalar, entries = STORED[buffer.storage], self.entries(buffer.level)
                index = f.index("add", f.index("mul", self.batch, entries), max(ahead, 2 * WIDTH * entries))
                first = f.let(f"bitcast {scalar}* {f.at(scalar, self.bases[buffer], index)} to i8*")
                with f.loop(0, WIDTH * entries * ITEM_BYTES[buffer.storage], CACHE_LINE) as line:
                    f.prefetch(f.at("i8", first, line))

    def loop_of(self, node: Node, level: Level | None = None) -> Loop:
        """The earliest loop that can compute a node, so that every load comes before the store over it."""
        return self.depths[node], _within(node.level if level is None else level)

    def kept_on_stack(self) -> list[Node]:
        uses = [(x, self.loop_of(user)) for user in self.varying if user.op != "reduce" for x in user.args]
        uses += [(x, self.loop_of(x, buffer.level)) for buffer, x in self.pass_.stores]
        apart = {x for x, loop in uses if loop != self.loop_of(x)}
        return [x for x in self.varying if x in apart or x.op == "reduce"]

    def entries(self, level: Level) -> int:
        rows, columns = self.variant.matrix
        return (rows if level & Level.ROW_AXIS else 1) * (columns if level & Level.LANE_AXIS else 1)

    @contextlib.contextmanager
    def over(self, level: Level) -> Iterator[None]:
        rows, columns = (self.entries(level & axis) for axis in (Level.ROW_AXIS, Level.LANE_AXIS))
        with self.f.loop(0, rows) as self.row, self.f.loop(0, columns) as self.column:
            yield

    def entry(self, level: Level) -> str:
        """The current place within one matrix's share of a level."""
        _, columns = self.variant.matrix
        row = self.row if level & Level.ROW_AXIS else "0"
        if not level & Level.LANE_AXIS:
            return row
        return self.f.index("add", self.f.index("mul", row, columns), self.column)

    def places(self, buffer: Buffer) -> list[str]:
        """Each lane's address in a buffer, or only the first lane's if the lanes are contiguous."""
        f, scalar, entries = self.f, STORED[buffer.storage], self.entries(buffer.level)
        offset = f.index("add", f.index("mul", self.batch, entries), self.entry(buffer.level))
        first = f.at(scalar, self.bases[buffer], offset)
        return [f.at(scalar, first, lane * entries) for lane in range(self.width if entries > 1 else 1)]

    def value(self, scope: Scope, node: Node) -> str:
        if node in self.arrays and (node, self.width) not in scope:
            scope[node, self.width] = self.f.take(
                node.dtype, self.arrays[node], self.entry(node.level), self.width
            )
        return self.get(scope, node, self.width)

    def body(self, loop: Loop) -> None:
        f, width, scope = self.f, self.width, dict(self.common)
        for node in (x for x in self.varying if self.loop_of(x) == loop and x.op != "reduce"):
            scope[node, width] = self.compute(scope, node)
            if node in self.arrays:
                f.put(node.dtype, self.arrays[node], self.entry(node.level), scope[node, width], width)
        sums = [(x.attr, x.args[0], self.arrays[x], x.level) for x in self.varying if x.op == "reduce"]
        sums += [(x.op, x.value, self.totals[x], Level.TENSOR) for x in self.pass_.reductions]
        for op, node, array, level in sums:
            if self.loop_of(node) == loop:
                entry, x = self.entry(level), f.cast(self.value(scope, node), node.dtype, "f64", width)
                exact = ir.squared_f32(node) is not None
                total = f.combine(op, "f64", width, f.take("f64", array, entry, width), x, fuse=exact)
                f.put("f64", array, entry, total, width)
        for buffer, node in self.pass_.stores:
            if self.loop_of(node, buffer.level) == loop:
                storage.scatter(f, buffer, self.places(buffer), self.value(scope, node), width)

    def compute(self, scope: Scope, node: Node) -> str:
        f, width = self.f, self.width
        match node.op:
            case "load":
                return storage.gather(f, node.attr, self.places(node.attr), width)
            case "lane":
                return f.splat("i32", f.cast(self.column, "i64", "i32", 1), width)
            case "start":
                rows, columns = self.variant.matrix
                size = rows * columns
                first = f.index("add", f.index("mul", self.batch, size), f.index("mul", self.row, columns))
                steps = elements("i64", range(0, width * size, size)) if width > 1 else "0"
                return f.let(f"add {vector('i64', width)} {f.splat('i64', first, width)}, {steps}")
        return f.operation(node, [self.value(scope, arg) for arg in node.args], width)
