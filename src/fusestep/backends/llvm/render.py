"""Renders a program's passes as loops: `void f(i64* row, i64* addresses, i64 tile)`.

An element pass does one tile, in vectors. A small pass does its whole level, one value at a time.
The end of a row, and every element of a strided tensor, goes through vectors on the stack.
"""

import contextlib
import math
from collections.abc import Iterator

from ...rule.ir import AXES, BLOCK_SIZE, PICKED, Buffer, Level, Node
from ...rule.passes import Pass, Program, Reduction
from ..job import ITEM_BYTES, is_strided, stride_fact
from ..table import EXTENTS, TILES, Columns, columns, partial_buffer
from . import storage
from .target import Target
from .text import STORED, TYPES, Function, elements, literal, vector

_WIDTH = 16
_SUM_WIDTH = 8  # lanes of a running sum; wider ones do not fit AVX2's registers
_RUN = 1024  # elements summed in their own dtype before the sum moves to f64
_ROWS_AHEAD, _COLUMNS_AHEAD = 8, 256  # of picked rows
_IDENTITY = {"sum": 0.0, "max": -math.inf}

Scope = dict[tuple[Node, int], str]  # the LLVM value that holds a node, at a vector width


class _Kernel:
    """What every function of a program starts with: its row of the table."""

    def __init__(self, name: str, program: Program, layout: Columns, pass_: Pass) -> None:
        self.f = Function(f"@{name}(i64* noalias %row, i64* noalias %addresses, i64 %tile)")
        self.program, self.layout = program, layout
        self.pass_ = pass_
        axes = pass_.level & (Level.COLUMN_AXIS if program.flat else Level.ELEMENT)
        self.axes = [i for i, axis in enumerate(AXES) if axis & axes]
        self.extents = [self.number(EXTENTS[i]) if i in self.axes else "1" for i in range(3)]
        self.tiles = ["1"] * 3
        if pass_.level == Level.ELEMENT:
            for i in self.axes:
                before = self.f.index("smax", self.f.index("sub", self.extents[i], 1), 0)
                self.tiles[i] = self.f.index("add", self.f.index("udiv", before, self.number(TILES[i])), 1)

    def word(self, column: int) -> str:
        return self.f.load("i64", self.f.at("i64", "%row", column))

    def number(self, name: str) -> str:
        return self.word(self.layout.numbers[name])

    def base(self, buffer: Buffer) -> str:
        column = self.layout.buffers[buffer]
        address = self.f.load("i64", self.f.at("i64", "%addresses", self.word(column)))
        address = self.f.index("add", address, self.word(column + 1))
        return self.f.let(f"inttoptr i64 {address} to {STORED[buffer.storage]}*")

    def flatten(self, indices: list[str], sizes: list[str], level: Level) -> str:
        """The row-major position of `indices` along the axes of `level`."""
        position = "0"
        for i in self.axes:
            if AXES[i] & level:
                scaled = self.f.index("mul", position, sizes[i]) if position != "0" else 0
                position = self.f.index("add", indices[i], scaled)
        return position

    def product(self, sizes: list[str], level: Level) -> str:
        result = "1"
        for i in self.axes:
            if AXES[i] & level:
                result = self.f.index("mul", sizes[i], result)
        return result


class _Combine(_Kernel):
    """Adds up the tiles' parts of each reduction, in a fixed order."""

    def render(self) -> Function:
        f = self.f
        for each in self.pass_.reductions:
            partial = partial_buffer(each)
            scalar, source, target = STORED[partial.storage], self.base(partial), self.base(each.result)
            size, parts = self.product(self.extents, partial.level), self.product(self.tiles, ~partial.level)
            with f.loop(0, size) as i:
                f.store("double", f.at("double", target, i), self.part(partial, source, i))
            with f.loop(1, parts) as part:
                start = f.at(scalar, source, f.index("mul", part, size))
                with f.loop(0, size) as i:
                    place = f.at("double", target, i)
                    value = f.combine(
                        each.op, "f64", 1, f.load("double", place), self.part(partial, start, i)
                    )
                    f.store("double", place, value)
        return f

    def part(self, partial: Buffer, start: str, index: str) -> str:
        scalar = STORED[partial.storage]
        return self.f.cast(self.f.load(scalar, self.f.at(scalar, start, index)), partial.dtype, "f64", 1)


class _Loops(_Kernel):
    def render(self, ndim: int, target: Target, short_rows: bool) -> Function:
        f, pass_ = self.f, self.pass_
        self.target = target
        scalar = pass_.level != Level.ELEMENT or (short_rows and not ndim)
        self.width = BLOCK_SIZE if pass_.uses_blocks else 1 if scalar else _WIDTH
        self.ndim = ndim if self.width > 1 else 0
        self.at = ["0"] * 3
        wide = [each for each in pass_.buffers if each.level & Level.LANE_AXIS]
        wide += [partial_buffer(each) for each in pass_.reductions if each.result.level == Level.COLUMN]
        self.paired = self.width > 1 and all(ITEM_BYTES[each.storage] == 2 for each in wide)
        self.paired &= all(each.value.dtype == "f64" for each in pass_.reductions)  # others show their order
        self.order = storage.paired_order(self.width) if self.paired else list(range(self.width))
        self.bases = {
            buffer: self.base(buffer) for buffer in [*pass_.buffers, *[PICKED] * self.program.picks]
        }
        self.spread = {arg for node in pass_.nodes if self.lanes(node.level) > 1 for arg in node.args}
        self.find_tile()
        self.columnwise = [each for each in pass_.reductions if each.result.level == Level.COLUMN]
        self.running = [each for each in pass_.reductions if each not in self.columnwise]
        self.totals = {each: f.local("double") for each in self.running}
        self.staged = {
            buffer: f.let(f"bitcast {kind}* {self.zeroed(kind)} to {STORED[buffer.storage]}*")
            for buffer in self.bases
            if self.lanes(buffer.level) > 1 and buffer.storage != "u4"
            for kind in [vector(STORED[buffer.storage], self.width)]
        }
        with self.scope({}, Level.TENSOR) as tensor, self.axis(0), self.scope(tensor, Level.MATRIX) as matrix:
            self.clear_columns()
            with self.axis(1), self.picked_row(), self.scope(matrix, Level.ROW) as row:
                self.row(row)
        return f

    def zeroed(self, kind: str) -> str:
        local = self.f.local(kind)
        self.f.do(f"store {kind} zeroinitializer, {kind}* {local}")
        return local

    def lanes(self, level: Level) -> int:
        return self.width if level & Level.LANE_AXIS else 1

    def find_tile(self) -> None:
        """Sets the tile's bounds, and points each reduction at the tile's part."""
        f = self.f
        self.starts, self.stops, place, rest = ["0"] * 3, list(self.extents), ["0"] * 3, "%tile"
        for i in reversed(self.axes if self.pass_.level == Level.ELEMENT else []):
            size = self.number(TILES[i])
            place[i], rest = f.index("urem", rest, self.tiles[i]), f.index("udiv", rest, self.tiles[i])
            self.starts[i] = f.index("mul", place[i], size)
            self.stops[i] = f.index("smin", f.index("add", self.starts[i], size), self.extents[i])
        for each in self.pass_.reductions:
            partial = partial_buffer(each)
            part = self.flatten(place, self.tiles, ~partial.level)
            offset = f.index("mul", part, self.product(self.extents, partial.level))
            self.bases[partial] = f.at(STORED[partial.storage], self.base(partial), offset)

    @contextlib.contextmanager
    def axis(self, i: int) -> Iterator[None]:
        if i in self.axes:
            with self.f.loop(self.starts[i], self.stops[i]) as self.at[i]:
                yield
        else:
            yield

    @contextlib.contextmanager
    def picked_row(self) -> Iterator[None]:
        """Skips a spare row, and asks early for a later one, since no processor can guess where that is."""
        f = self.f
        if not self.program.picks or 1 not in self.axes:
            yield
            return
        ahead = f.index("smin", f.index("add", self.at[1], _ROWS_AHEAD), f.index("sub", self.extents[1], 1))
        self.picked = f.index("smax", f.load("i64", f.at("i64", self.bases[PICKED], ahead)), 0)
        first = self.at[2]
        for buffer in filter(self.program.is_picked, self.pass_.loads):
            start, line = self.starts[2], 64 // ITEM_BYTES[buffer.storage]
            stop = f.index("smin", self.stops[2], f.index("add", start, _COLUMNS_AHEAD))
            with f.loop(start, stop, line if buffer.level == Level.ELEMENT else _COLUMNS_AHEAD) as self.at[2]:
                f.prefetch(f.let(f"bitcast {STORED[buffer.storage]}* {self.pointer(buffer)} to i8*"))
        self.at[2] = first
        self.picked = f.load("i64", f.at("i64", self.bases[PICKED], self.at[1]))
        with f.when(f.let(f"icmp sge i64 {self.picked}, 0")):
            yield

    @contextlib.contextmanager
    def scope(self, outer: Scope, level: Level) -> Iterator[Scope]:
        """Computes what is constant within `level`, and afterwards stores the reductions to it."""
        scope = dict(outer)
        for node in self.pass_.nodes:
            constant = node.level | level == level or node.level == Level.LANE_AXIS
            if constant and node.op != "const" and (node, self.lanes(node.level)) not in scope:
                self.define(scope, node, {}, None)
                if node in self.spread and node.dtype != "bool":
                    self.get(scope, node, self.width)
        ending = [each for each in self.running if each.result.level == level]
        for each in ending:
            self.f.store("double", self.totals[each], literal(_IDENTITY[each.op], "f64"))
        yield scope
        for each in ending:
            self.f.store(
                "double", self.pointer(partial_buffer(each)), self.f.load("double", self.totals[each])
            )

    def clear_columns(self) -> None:
        for each in self.columnwise:
            partial = partial_buffer(each)
            with self.axis(2):
                start = literal(_IDENTITY[each.op], partial.dtype)
                self.f.store(STORED[partial.storage], self.pointer(partial), start)

    def row(self, scope: Scope) -> None:
        f = self.f
        if not self.running or 2 not in self.axes:
            self.run(scope, self.starts[2], self.stops[2])
            return
        with f.loop(self.starts[2], self.stops[2], _RUN) as start:
            self.run(scope, start, f.index("smin", f.index("add", start, _RUN), self.stops[2]))

    def run(self, scope: Scope, start: str, stop: str) -> None:
        f, width = self.f, self.width
        narrow = min(width, _SUM_WIDTH)
        sums = [
            (vector(TYPES[each.value.dtype], narrow), literal(_IDENTITY[each.op], each.value.dtype, narrow))
            for each in self.running
        ]
        whole = start
        if 2 not in self.axes:
            self.body(dict(scope), sums, {}, None)
        elif not self.ndim:
            whole = f.index("add", start, f.index("and", f.index("sub", stop, start), -width))
            with f.loop(start, whole, width, sums) as self.at[2]:
                self.prefetch()
                self.body(dict(scope), sums, {}, None)
        if width > 1:
            with f.loop(whole, stop, width, sums) as self.at[2]:
                self.staged_body(dict(scope), sums, f.index("smin", f.index("sub", stop, self.at[2]), width))
        for each, (_, lanes) in zip(self.running, sums, strict=True):
            total, more = (
                f.load("double", self.totals[each]),
                f.fold(each.op, each.value.dtype, narrow, lanes),
            )
            f.store("double", self.totals[each], f.combine(each.op, "f64", 1, total, more))

    def prefetch(self) -> None:
        distance = self.target.prefetch(busy=self.pass_.uses_blocks)
        for buffer in filter(is_strided, self.pass_.loads if distance and self.width > 1 else ()):
            if self.program.is_picked(buffer):
                continue
            size, scalar = ITEM_BYTES[buffer.storage], STORED[buffer.storage]
            here = self.f.let(f"bitcast {scalar}* {self.pointer(buffer)} to i8*")
            for line in range(0, self.width * size, 64):
                self.f.prefetch(self.f.at("i8", here, distance * size + line))

    def staged_body(self, scope: Scope, sums: list[tuple[str, str]], count: str) -> None:
        f, width = self.f, self.width
        partials = [partial_buffer(each) for each in self.columnwise]
        self.copy([*self.pass_.loads, *partials], count, inward=True)
        limit = f.splat("i32", f.cast(count, "i64", "i32", 1), width)
        valid = f.let(f"icmp slt {vector('i32', width)} {elements('i32', self.order)}, {limit}")
        self.body(scope, sums, self.staged, valid)
        self.copy([*(buffer for buffer, _ in self.pass_.stores), *partials], count, inward=False)

    def copy(self, buffers: list[Buffer], count: str, inward: bool) -> None:
        """Moves `count` elements of each buffer to or from its vector on the stack."""
        f = self.f
        buffers = [buffer for buffer in buffers if buffer in self.staged]
        pointers = {buffer: self.pointer(buffer) for buffer in buffers}
        first = self.flatten(self.at, self.extents, Level.ELEMENT)
        with f.loop(0, count) as lane:
            indices = self.unravel(f.index("add", first, lane))
            for buffer in buffers:
                scalar = STORED[buffer.storage]
                outside = f.at(scalar, pointers[buffer], lane)
                if self.ndim and is_strided(buffer):
                    outside = self.bases[buffer]
                    for dim, index in indices.items():
                        stride = self.number(stride_fact(buffer, dim))
                        outside = f.at(scalar, outside, f.index("mul", index, stride))
                inside = f.at(scalar, self.staged[buffer], lane)
                f.store(scalar, inside if inward else outside, f.load(scalar, outside if inward else inside))

    def unravel(self, index: str) -> dict[int, str]:
        indices = {}
        for dim in range(self.ndim - 1, 0, -1):
            size = self.number(f"size{dim}")
            indices[dim], index = self.f.index("urem", index, size), self.f.index("udiv", index, size)
        return indices | {0: index}

    def body(
        self, scope: Scope, sums: list[tuple[str, str]], staged: dict[Buffer, str], valid: str | None
    ) -> None:
        f, width = self.f, self.width
        for node in self.pass_.nodes:
            if node.op != "const" and (node, self.lanes(node.level)) not in scope:
                self.define(scope, node, staged, valid)
        for i, each in enumerate(self.running):
            sums[i] = (sums[i][0], self.accumulate(scope, each, sums[i][1], valid, min(width, _SUM_WIDTH)))
        for each in self.columnwise:
            partial = partial_buffer(each)
            scalar, place = STORED[partial.storage], staged.get(partial) or self.pointer(partial)
            f.store(
                scalar, place, self.accumulate(scope, each, f.load(scalar, place, width), None, width), width
            )
        for buffer, node in self.pass_.stores:
            value = self.get(scope, node, self.lanes(buffer.level))
            if buffer.storage == "u4":  # its rows have whole blocks, so the spare lanes are stored too
                value = self.masked(value, "i32", valid)
            place = staged.get(buffer) or self.pointer(buffer)
            if self.paired and self.lanes(buffer.level) > 1:
                storage.store_paired(f, place, value, width)
            else:
                storage.store(f, buffer, place, value, self.lanes(buffer.level), self.target)

    def accumulate(
        self, scope: Scope, reduction: Reduction, total: str, valid: str | None, lanes: int
    ) -> str:
        dtype = reduction.value.dtype
        value = self.get(scope, reduction.value, self.width)
        value = self.masked(value, TYPES[dtype], valid, literal(_IDENTITY[reduction.op], dtype, self.width))
        value = self.f.halve(reduction.op, dtype, self.width, value, lanes)
        return self.f.combine(reduction.op, dtype, lanes, total, value)

    def masked(self, x: str, scalar: str, valid: str | None, other: str = "zeroinitializer") -> str:
        if valid is None:
            return x
        kind = vector(scalar, self.width)
        return self.f.let(f"select {vector('i1', self.width)} {valid}, {kind} {x}, {kind} {other}")

    def get(self, scope: Scope, node: Node, width: int) -> str:
        if node.op == "const":
            return literal(node.attr, node.dtype, width)
        if (node, width) not in scope:
            scope[node, width] = self.f.splat(TYPES[node.dtype], scope[node, 1], width)
        return scope[node, width]

    def define(self, scope: Scope, node: Node, staged: dict[Buffer, str], valid: str | None) -> None:
        f, width = self.f, self.lanes(node.level)
        match node.op:
            case "load":
                load = storage.load_paired if self.paired and width > 1 else storage.load
                value = load(f, node.attr, staged.get(node.attr) or self.pointer(node.attr), width)
            case "fact":
                value = self.number(node.attr)
            case "lane":
                value = elements("i32", self.order)
            case "start":
                value = self.flatten(self.at, self.extents, Level.ELEMENT)
            case "block_max":
                lanes = self.masked(self.get(scope, node.args[0], BLOCK_SIZE), "i32", valid)
                value = f.call(
                    f"vector.reduce.smax.v{BLOCK_SIZE}i32", "i32", (vector("i32", BLOCK_SIZE), lanes)
                )
            case _:
                value = f.operation(node, [self.get(scope, arg, width) for arg in node.args], width)
        scope[node, width] = value

    def pointer(self, buffer: Buffer) -> str:
        """Where the current index is in a dense buffer."""
        f, at, sizes = self.f, self.at, self.extents
        if self.program.is_picked(buffer):
            at = [at[0], self.picked, at[2]]
        if buffer.level == Level.BLOCK or buffer.storage == "u4":
            at = [*at[:2], f.index("udiv", at[2], BLOCK_SIZE)]
            sizes = [*sizes[:2], f.index("udiv", f.index("add", sizes[2], BLOCK_SIZE - 1), BLOCK_SIZE)]
        offset = f.index(
            "mul", self.flatten(at, sizes, buffer.level), storage.HALF_BLOCK if buffer.storage == "u4" else 1
        )
        return f.at(STORED[buffer.storage], self.bases[buffer], offset)


def function_names(program: Program) -> list[list[str]]:
    """For each pass, its function, then the one that combines its tiles if it needs one."""
    return [
        [f"pass{i}", f"combine{i}"] if pass_.level == Level.ELEMENT and pass_.reductions else [f"pass{i}"]
        for i, pass_ in enumerate(program.passes)
    ]


def render(program: Program, ndim: int, target: Target, short_rows: bool = False) -> str:
    """`short_rows` asks for scalar loops, which beat vectors that are mostly empty."""
    layout = columns(program, ndim)
    functions = []
    for pass_, (name, *combine) in zip(program.passes, function_names(program), strict=True):
        functions.append(_Loops(name, program, layout, pass_).render(ndim, target, short_rows))
        functions += [_Combine(each, program, layout, pass_).render() for each in combine]
    declarations = sorted({line for each in functions for line in each.declarations})
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    return "\n".join([*(each.text() for each in functions), *declarations, attributes])
