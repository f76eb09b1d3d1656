"""What all functions of a program share: `void f(i64* row, i64* addresses, i64 tile, i8* staging)`.

`staging` is the calling thread's own memory, for `layouts.py`.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ...rule.ir import AXES, Buffer, Level, Node
from ...rule.passes import Pass, Program
from ..job import ITEM_BYTES, stride_fact
from ..table import EXTENTS, TILES, columns, partial_buffer
from . import layouts
from .target import Target
from .text import STORED, TYPES, Function, literal

Scope = dict[tuple[Node, int], str]  # the LLVM value that holds a node, at a vector width


class Variant(NamedTuple):
    """All that selects a program's code."""

    target: Target
    ndim: int = 0
    reordered: frozenset[Buffer] = frozenset()  # the buffers that are not contiguous
    line: int = 0  # their last dimension, if it is short
    short_rows: bool = False  # asks for scalar loops, which beat vectors that are mostly empty
    matrix: tuple[int, int] = (0, 0)  # the rows and columns that one lane holds, if the program has `lanes`


class Kernel:
    def __init__(self, name: str, program: Program, pass_: Pass, variant: Variant) -> None:
        self.f = Function(f"@{name}(i64* noalias %row, i64* noalias %addresses, i64 %tile, i8* %staging)")
        self.program, self.pass_, self.variant = program, pass_, variant
        self.layout = columns(program, variant.ndim)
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

    def get(self, scope: Scope, node: Node, width: int) -> str:
        if node.op == "const":
            return literal(node.attr, node.dtype, width)
        if (node, width) not in scope:
            scope[node, width] = self.f.splat(TYPES[node.dtype], scope[node, 1], width)
        return scope[node, width]

    @contextlib.contextmanager
    def tile(self) -> Iterator[None]:
        """Sets the tile's bounds and the buffers' bases. Within it, every buffer is dense and in order."""
        f = self.f
        self.bases = {buffer: self.base(buffer) for buffer in self.pass_.buffers}
        self.starts, self.stops, place, rest = ["0"] * 3, list(self.extents), ["0"] * 3, "%tile"
        if self.pass_.level == Level.ELEMENT:
            for i in reversed(self.axes):
                size = self.number(TILES[i])
                place[i], rest = f.index("urem", rest, self.tiles[i]), f.index("udiv", rest, self.tiles[i])
                self.starts[i] = f.index("mul", place[i], size)
                self.stops[i] = f.index("smin", f.index("add", self.starts[i], size), self.extents[i])
        for each in self.pass_.reductions:
            partial = partial_buffer(each)
            part = self.flatten(place, self.tiles, ~partial.level)
            offset = f.index("mul", part, self.product(self.extents, partial.level))
            self.bases[partial] = f.at(STORED[partial.storage], self.base(partial), offset)
        self.originals = {x: base for x, base in self.bases.items() if x in self.variant.reordered}
        with self._in_order() if self.originals else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """Swaps each reordered buffer for a contiguous copy of its tile in `staging`, and writes it back."""
        f, staging = self.f, "%staging"
        copies: dict[Buffer, str] = {}
        first = self.flatten(self.starts, self.extents, Level.ELEMENT)
        sizes = [f.index("sub", *bounds) for bounds in zip(self.stops, self.starts, strict=True)]
        self.count = self.product(sizes, Level.ELEMENT)

        def copy(buffer: Buffer, inward: bool) -> None:
            original = f.let(f"bitcast {STORED[buffer.storage]}* {self.originals[buffer]} to i8*")
            shape, strides = (
                ("i64*", f.at("i64", "%row", self.layout.numbers[name]))
                for name in ("size0", stride_fact(buffer, 0))
            )
            numbers = (("i64", str(x)) for x in (first, self.count, self.variant.ndim))
            name = layouts.function_name(ITEM_BYTES[buffer.storage], inward)
            f.call_external(
                name, "void", ("i8*", copies[buffer]), ("i8*", original), *numbers, shape, strides
            )

        for buffer in self.originals:
            scalar, copies[buffer] = STORED[buffer.storage], staging
            self.bases[buffer] = f.at(
                scalar, f.let(f"bitcast i8* {staging} to {scalar}*"), f.index("sub", 0, first)
            )
            size = f.index("mul", self.count, ITEM_BYTES[buffer.storage])
            staging = f.at(
                "i8",
                staging,
                f.index("and", f.index("add", size, layouts.CACHE_LINE - 1), -layouts.CACHE_LINE),
            )
            if buffer in self.pass_.loads:
                copy(buffer, inward=True)
        yield
        for buffer, _ in self.pass_.stores:
            if buffer in copies:
                copy(buffer, inward=False)


class Combine(Kernel):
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
