"""Renders a pass as loops over batches and rows, with vectors along each row.

An element pass does one tile. A small pass does its whole level, one value at a time.
A row's tail, which fills no whole vector, is copied through vectors on the stack.
"""

import contextlib
import functools
from collections.abc import Iterator

from ...rule.ir import BLOCK_SIZE, IDENTITY, PICKED, Buffer, Level, Node, Stores, squared_f32
from ...rule.passes import Reduction
from ..job import ITEM_BYTES, is_strided, stored_bytes
from ..table import partial_buffer
from . import fp16, permutes, storage, x86
from .kernel import Kernel, Scope
from .layouts import CACHE_LINE
from .text import STORED, TYPES, Function, elements, literal, vector

_WIDTH = 16
SUM_WIDTH = 8  # lanes of a running sum; wider ones do not fit AVX2's registers
_SUM_LENGTH = 1024  # elements summed in their own dtype before the sum moves to f64
_ROWS_AHEAD, _COLUMNS_AHEAD = 8, 256  # how far picked rows are prefetched (Intel Xeon, Emerald Rapids)

Sums = list[tuple[str, str]]  # the type and the value of each running sum


class Rows(Kernel):
    def render(self) -> Function:
        f, pass_ = self.f, self.pass_
        scalar = pass_.level != Level.ELEMENT or self.variant.short_rows
        self.width = BLOCK_SIZE if pass_.uses_blocks else 1 if scalar else _WIDTH
        self.at = ["0"] * 3
        self.columnwise = [each for each in pass_.reductions if each.result.level == Level.COLUMN]
        self.running = [each for each in pass_.reductions if each not in self.columnwise]
        self.totals = {each: f.local("double") for each in self.running}
        wide = [each for each in pass_.buffers if each.level & Level.LANE_AXIS]
        wide += map(partial_buffer, self.columnwise)
        # 16-bit buffers alone are moved in pairs, which reorders the lanes: see `storage.paired_order`.
        self.paired = self.width > 1 and all(ITEM_BYTES[each.storage] == 2 for each in wide)
        self.paired &= not any(node.op in fp16.CONVERSIONS for node in pass_.nodes)
        self.paired &= all(each.value.dtype == "f64" for each in self.running)  # fp32 sums would change
        self.permutes = self.variant.target.permutes_bytes and self.width == BLOCK_SIZE and not self.paired
        self.order = storage.paired_order(self.width) if self.paired else list(range(self.width))
        self.broadcast = {arg for node in pass_.nodes if self.lanes(node.level) > 1 for arg in node.args}
        self.tails = {
            buffer: f.zeros(STORED[buffer.storage], self.width)
            for buffer in wide
            if self.width > 1 and buffer.storage != "u4"
        }
        if pass_ is self.program.passes[0] and pass_.level == Level.TENSOR:
            self.prefetch_start()
        with (
            self.tile(),
            self.scope({}, Level.TENSOR) as tensor,
            self.axis(0),
            self.scope(tensor, Level.MATRIX) as matrix,
        ):
            self.clear_columns()
            with self.axis(1), self.picked_row(), self.scope(matrix, Level.ROW) as row:
                self.row(row)
        return f

    def lanes(self, level: Level) -> int:
        return self.width if level & Level.LANE_AXIS else 1

    @contextlib.contextmanager
    def axis(self, i: int) -> Iterator[None]:
        if i in self.axes:
            with self.f.loop(self.starts[i], self.stops[i]) as self.at[i]:
                yield
        else:
            yield

    @contextlib.contextmanager
    def picked_row(self) -> Iterator[None]:
        """Skips a row of padding, and prefetches a later row, whose place the processor cannot predict."""
        f = self.f
        if not self.program.picks or 1 not in self.axes:
            yield
            return
        numbers = self.base(PICKED)
        ahead = f.index("smin", f.index("add", self.at[1], _ROWS_AHEAD), f.index("sub", self.extents[1], 1))
        self.picked = f.index("smax", f.load("i64", f.at("i64", numbers, ahead)), 0)
        first = self.at[2]
        for buffer in filter(self.program.is_picked, self.pass_.loads):
            start, line = self.starts[2], CACHE_LINE // ITEM_BYTES[buffer.storage]
            stop = f.index("smin", self.stops[2], f.index("add", start, _COLUMNS_AHEAD))
            with f.loop(start, stop, line if buffer.level == Level.ELEMENT else _COLUMNS_AHEAD) as self.at[2]:
                f.prefetch(f.let(f"bitcast {STORED[buffer.storage]}* {self.pointer(buffer)} to i8*"))
        self.at[2] = first
        self.picked = f.load("i64", f.at("i64", numbers, self.at[1]))
        with f.when(f.let(f"icmp sge i64 {self.picked}, 0")):
            yield

    @contextlib.contextmanager
    def scope(self, outer: Scope, level: Level) -> Iterator[Scope]:
        """Computes what is constant within `level`, and afterwards stores the reductions to it."""
        scope = dict(outer)
        for node in self.pass_.nodes:
            # A vector of conditions stays in the loop: LLVM would pack it into bytes to carry it there.
            of_lanes = node.level == Level.LANE_AXIS and node.dtype != "bool"
            of_lanes = of_lanes and all(
                x.op == "const" or (x, self.lanes(x.level)) in scope for x in node.args
            )
            constant = node.level | level == level or of_lanes
            if constant and node.op != "const" and (node, self.lanes(node.level)) not in scope:
                self.define(scope, node, None)
                if node in self.broadcast and node.dtype != "bool":
                    self.get(scope, node, self.width)
        ending = [each for each in self.running if each.result.level == level]
        for each in ending:
            self.f.store("double", self.totals[each], literal(IDENTITY[each.op], "f64"))
        yield scope
        for each in ending:
            self.f.store(
                "double", self.pointer(partial_buffer(each)), self.f.load("double", self.totals[each])
            )

    def clear_columns(self) -> None:
        for each in self.columnwise:
            partial = partial_buffer(each)
            with self.axis(2):
                start = literal(IDENTITY[each.op], partial.dtype)
                self.f.store(STORED[partial.storage], self.pointer(partial), start)

    def row(self, scope: Scope) -> None:
        f = self.f
        if not self.running or 2 not in self.axes:
            self.run(scope, self.starts[2], self.stops[2])
            return
        with f.loop(self.starts[2], self.stops[2], _SUM_LENGTH) as start:
            self.run(scope, start, f.index("smin", f.index("add", start, _SUM_LENGTH), self.stops[2]))

    def run(self, scope: Scope, start: str, stop: str) -> None:
        f, width = self.f, self.width
        narrow = min(width, SUM_WIDTH)
        sums = [
            (vector(TYPES[each.value.dtype], narrow), literal(IDENTITY[each.op], each.value.dtype, narrow))
            for each in self.running
        ]
        whole = start
        if 2 not in self.axes:
            self.body(dict(scope), sums, None)
        else:
            whole = f.index("add", start, f.index("and", f.index("sub", stop, start), -width))
            self.whole_vectors(scope, sums, start, whole)
        if width > 1:
            with f.loop(whole, stop, width, sums) as self.at[2]:
                self.tail(dict(scope), sums, f.index("sub", stop, self.at[2]))
        for each, (_, lanes) in zip(self.running, sums, strict=True):
            total = f.load("double", self.totals[each])
            more = f.fold(each.op, each.value.dtype, narrow, lanes)
            f.store("double", self.totals[each], f.combine(each.op, "f64", 1, total, more))

    def whole_vectors(self, scope: Scope, sums: Sums, start: str, stop: str) -> None:
        with self.f.loop(start, stop, self.width, sums) as self.at[2]:
            self.prefetch()
            self.body(dict(scope), sums, None)

    def prefetch(self) -> None:
        f, sums = self.f, bool(self.program.results)
        distance = self.variant.target.prefetch(self.pass_.uses_blocks, sums)
        if self.width == 1:
            return
        for buffer in filter(is_strided, self.pass_.loads):
            size, scalar = ITEM_BYTES[buffer.storage], STORED[buffer.storage]
            if buffer in self.originals:  # with channels-last, the next tile lies near its dense position
                index = f.index("add", self.flatten(self.at, self.extents, Level.ELEMENT), self.count)
                ahead = f.at(scalar, self.originals[buffer], index)
            elif distance and not self.program.is_picked(buffer):
                ahead = f.at(scalar, self.pointer(buffer), distance)
            else:
                continue
            first = f.let(f"bitcast {scalar}* {ahead} to i8*")
            for line in range(0, self.width * size, CACHE_LINE):
                f.prefetch(f.at("i8", first, line), soon=buffer not in self.originals)

    def prefetch_start(self) -> None:
        """Of the first element pass, which that pass cannot prefetch itself. It is all of a small tensor."""
        f, distance = self.f, self.variant.target.prefetch(busy=False)
        first = next((each for each in self.program.passes if each.level == Level.ELEMENT), None)
        for buffer in filter(is_strided, first.loads if first and not self.program.picks else ()):
            start = f.let(f"bitcast {STORED[buffer.storage]}* {self.base(buffer)} to i8*")
            for line in range(0, distance * ITEM_BYTES[buffer.storage], CACHE_LINE):
                f.prefetch(f.at("i8", start, line), soon=False)

    def tail(self, scope: Scope, sums: Sums, count: str) -> None:
        f, width = self.f, self.width
        partials = [partial_buffer(each) for each in self.columnwise]
        self.copy([*self.pass_.loads, *partials], count, inward=True)
        limit = f.splat("i32", f.cast(count, "i64", "i32", 1), width)
        self.body(
            scope, sums, f.let(f"icmp slt {vector('i32', width)} {elements('i32', self.order)}, {limit}")
        )
        self.copy([*(buffer for buffer, _ in self.pass_.stores), *partials], count, inward=False)

    def copy(self, buffers: list[Buffer], count: str, inward: bool) -> None:
        """Moves `count` elements of each buffer to or from its vector on the stack."""
        f = self.f
        pointers = {buffer: self.pointer(buffer) for buffer in buffers if buffer in self.tails}
        with f.loop(0, count) as lane:
            for buffer, pointer in pointers.items():
                scalar = STORED[buffer.storage]
                outside, inside = f.at(scalar, pointer, lane), f.at(scalar, self.tails[buffer], lane)
                f.store(scalar, inside if inward else outside, f.load(scalar, outside if inward else inside))

    def body(self, scope: Scope, sums: Sums, valid: str | None) -> None:
        """Computes and stores one vector. In a row's tail, `valid` is the mask of the lanes that exist."""
        for node in self.pass_.nodes:
            if node.op != "const" and (node, self.lanes(node.level)) not in scope:
                self.define(scope, node, valid)
        self.reduce(scope, sums, valid)
        self.store(scope, self.pass_.stores, valid)

    def place(self, buffer: Buffer, valid: str | None) -> str:
        return self.tails[buffer] if valid and buffer in self.tails else self.pointer(buffer)

    def reduce(self, scope: Scope, sums: Sums, valid: str | None) -> None:
        f, width = self.f, self.width
        for each in self.pass_.reductions:
            if each in self.running:
                i = self.running.index(each)
                kind, total = sums[i]
                sums[i] = kind, self.accumulate(scope, each, total, valid, min(width, SUM_WIDTH))
            else:
                partial = partial_buffer(each)
                scalar, place = STORED[partial.storage], self.place(partial, valid)
                total = self.accumulate(scope, each, f.load(scalar, place, width), None, width)
                f.store(scalar, place, total, width)

    def store(self, scope: Scope, stores: Stores, valid: str | None) -> None:
        for buffer, node in stores:
            width, place = self.lanes(buffer.level), self.place(buffer, valid)
            source, byte = stored_bytes(node, buffer.storage)
            narrow = width > 1 and buffer.storage in ("i8", "u8", "i16", "u16") and node.op != "to_fp16"
            if self.permutes and narrow and (not byte or (source, width) in scope):
                permutes.store(self.f, buffer, place, self.get(scope, source, width), width, byte)
                continue
            value = self.get(scope, node, width)
            if buffer.storage == "u4":  # its rows have whole blocks, so the unused lanes are stored too
                value = self.masked(value, "i32", valid)
            if self.paired and width > 1:
                storage.store_paired(self.f, place, value, width)
            else:
                storage.store(self.f, buffer, place, value, width, self.variant.target)

    def accumulate(
        self, scope: Scope, reduction: Reduction, total: str, valid: str | None, lanes: int
    ) -> str:
        dtype, exact = reduction.value.dtype, squared_f32(reduction.value) is not None
        value = self.get(scope, reduction.value, self.width)
        value = self.masked(value, TYPES[dtype], valid, literal(IDENTITY[reduction.op], dtype, self.width))
        value = self.f.halve(reduction.op, dtype, self.width, value, lanes, fuse=exact)
        return self.f.combine(reduction.op, dtype, lanes, total, value, fuse=exact)

    def masked(self, x: str, scalar: str, valid: str | None, other: str = "zeroinitializer") -> str:
        if valid is None:
            return x
        kind = vector(scalar, self.width)
        return self.f.let(f"select {vector('i1', self.width)} {valid}, {kind} {x}, {kind} {other}")

    def define(self, scope: Scope, node: Node, valid: str | None) -> None:
        f, width = self.f, self.lanes(node.level)
        match node.op:
            case "load":
                load = storage.load_paired if self.paired and width > 1 else storage.load
                value = load(f, node.attr, self.place(node.attr, valid), width)
            case "shl" if self.permutes and width > 1 and permutes.high_half_of(node):
                codes = f.let(
                    f"trunc {vector('i32', width)} {scope[node.args[0], width]} to {vector('i16', width)}"
                )
                value = permutes.high_halves(f, codes)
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
                get, target = functools.partial(self.get, scope, width=width), self.variant.target
                shorter = width == BLOCK_SIZE and target.vectors != "other"
                found = x86.block_operation(f, node, get, target) if shorter else None
                value = found or f.operation(node, list(map(get, node.args)), width)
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
