"""Renders one pass as a Triton kernel. Its items are pairs: a job's row of the table, and a tile.

A chunk is a Triton tensor of up to four dimensions: batches, rows, blocks and lanes. Those of size 1 are
left out, and a value broadcasts over those that its level lacks. A pass with no use for blocks has all
of the chunk's columns as lanes.

A tile's chunks go through two loops. The first has no masks and moves 128 bits at a time. It takes the
whole chunks if the addresses are aligned, which the kernel tests itself; the second takes what is left.
"""

import functools
from collections.abc import Sequence

from ...rule import ir
from ...rule.ir import AXES, BLOCK_SIZE, IDENTITY, PICKED, Buffer, Level, Node
from ...rule.lowering import lowered
from ...rule.passes import Pass, Reduction
from ..job import ITEM_BYTES, is_strided, stride_fact
from ..table import EXTENTS, columns, partial_buffer
from . import words
from .peephole import magnitude_of, rewritten
from .text import (
    RUNS,
    STORED,
    TYPES,
    Function,
    Source,
    address,
    constant,
    merge,
    operation,
    pointer,
)
from .tiling import BATCH, COLUMN, ROW, Kind, tiling

_VECTOR_BYTES = 16
_HALF_BLOCK = BLOCK_SIZE // 2
_DIMS = (Level.BATCH_AXIS, Level.ROW_AXIS, Level.BLOCK_AXIS, Level.LANE_AXIS)


class _Kernel:
    registers = 128  # for each thread, so that four programs run at once

    def __init__(self, kind: Kind, pass_: Pass) -> None:
        self.f = Function(f"fusestep_{str(pass_.level.name).lower().replace('batch_axis', 'matrix')}")
        self.program, self.pass_, self.ndim = kind.program, lowered(pass_), kind.ndim
        self.layout = columns(kind.program, kind.ndim)
        self.tiling = tiling(kind, pass_)
        self.values: dict[Node, str] = {}
        self.use(self.tiling.chunk, masked=True)

    def use(self, chunk: tuple[int, ...], masked: bool) -> None:
        self.chunk, self.masked = chunk, masked
        batches, rows, width = chunk
        lanes = min(width, BLOCK_SIZE) if self.pass_.uses_blocks else width
        sizes = zip(_DIMS, (batches, rows, width // lanes, lanes), strict=True)
        self.dims = {dim: size for dim, size in sizes if size > 1}
        self.shape = list(self.dims.values())

    def render(self) -> Source:
        f, pass_, loop = self.f, self.pass_, self.tiling.loop
        f.do("item = items + 2 * tl.program_id(0).to(tl.int64)")
        f.do("row = table + tl.load(item)")
        f.do("tile = tl.load(item + 1)")
        self.find_tile()
        buffers = [*pass_.buffers, *map(partial_buffer, pass_.reductions)]
        if self.program.picks:
            buffers.append(PICKED)
        self.bases = {x: f.let(address(f"row + {self.layout.buffers[x]}"), "base") for x in buffers}
        with f.block(f"if {RUNS}"):
            self.define([node for node in pass_.nodes if node.level == Level.TENSOR])
            # These accumulate over the loop and are folded after it. The rest are folded in each iteration.
            self.totals = {
                each: f.variable(constant(IDENTITY[each.op], each.value.dtype, self.shape), "total")
                for each in pass_.reductions
                if loop is not None and not AXES[loop] & each.result.level
            }
            if loop is None:
                self.body()
            else:
                self.loops(loop)
            for each, total in self.totals.items():
                self.store_part(each, total)
        # With block scales the assembler would take so many registers that only two programs run at once.
        scaled = any(buffer.level == Level.BLOCK for buffer, _ in pass_.stores)
        return f.source(self.tiling.warps, registers=self.registers if scaled else None)

    def number(self, name: str) -> str:
        return self.f.let(f"tl.load(row + {self.layout.numbers[name]})")

    def find_tile(self) -> None:
        """Sets, for each axis, its extent, its number of tiles, this tile's place and its first index."""
        f, axes, sizes = self.f, self.tiling.axes, self.tiling.tile
        self.extents = {i: self.number(EXTENTS[i]) for i in axes}
        self.counts: dict[int, str] = {}
        self.places: dict[int, str] = {}
        rest = "tile"
        for i in reversed(axes[1:]):
            self.counts[i] = f.let(f"tl.maximum(({self.extents[i]} + {sizes[i] - 1}) // {sizes[i]}, 1)")
            self.places[i], rest = f.let(f"{rest} % {self.counts[i]}"), f.let(f"{rest} // {self.counts[i]}")
        self.places |= dict.fromkeys(axes[:1], rest)
        self.at = {i: f.let(f"{self.places[i]} * {sizes[i]}", "first") for i in axes}

    def loops(self, axis: int) -> None:
        f, start, chunk = self.f, self.at[axis], self.tiling.chunk
        stop = f.let(f"tl.minimum({start} + {self.tiling.tile[axis]}, {self.extents[axis]})", "stop")
        if self.tiling.vectors:
            tests = [f"({self.at[i]} + {chunk[i]} <= {self.extents[i]})" for i in self.at if i != axis]
            moved = [each for each in self.pass_.buffers if each.level == Level.ELEMENT]
            bits = [self.bases[each] for each in moved]
            if moved and ROW in self.at:
                bits.append(f"{self.extents[COLUMN]} * {min(ITEM_BYTES[each.storage] for each in moved)}")
            tests.append(f"((({' | '.join(bits) or 0}) & {_VECTOR_BYTES - 1}) == 0)")
            whole = f.let(f"tl.where({' & '.join(tests)}, {stop} & -{chunk[axis]}, {start})", "whole")
            self.loop(axis, start, whole, masked=False)
            start = whole
        self.loop(axis, start, stop, masked=True)

    def loop(self, axis: int, start: str, stop: str, masked: bool) -> None:
        f, outer = self.f, (self.values, self.at)
        self.values = dict(self.values)
        self.use(self.tiling.masked_chunk if masked else self.tiling.chunk, masked)
        # Each loop has its own copy of what is constant in it, so that only one is in registers.
        with f.block(f"if {start} < {stop}"):
            self.define([node for node in self.pass_.nodes if not node.level & _DIMS[axis]])
            self.at = self.at | {axis: f.variable(start, "at")}
            self.iterations(axis, stop)
        self.values, self.at = outer

    def iterations(self, axis: int, stop: str) -> None:
        with self.f.block(f"while {self.at[axis]} < {stop}"):
            self.body()
            self.f.do(f"{self.at[axis]} += {self.chunk[axis]}")

    def body(self) -> None:
        f, pass_ = self.f, self.pass_
        self.define(pass_.nodes)
        for each in pass_.reductions:
            if each in self.totals and each.op == "sum" and (root := ir.squared_f32(each.value)):
                # The square of an f32 is exact in f64, so here a fused multiply-add changes no bit.
                x = f.let(f"wide_size({self.broadcast(self.values[root], f.let(constant(0, 'f32')))})")
                f.do(f"{self.totals[each]} = tl.fma({x}, {x}, {self.totals[each]})")
                continue
            identity = f.let(constant(IDENTITY[each.op], each.value.dtype))
            x = self.broadcast(self.values[each.value], identity)
            if each in self.totals:
                f.do(f"{self.totals[each]} = {merge(each.op, self.totals[each], x)}")
            else:
                self.store_part(each, x)
        if any(buffer in pass_.loads for buffer, _ in pass_.stores):
            # Several threads may load an entry that one of them stores, so all loads must come first.
            f.do("tl.debug_barrier()")
        for buffer, node in pass_.stores:
            self.store(buffer, self.values[node])

    def define(self, nodes: Sequence[Node]) -> None:
        # Loads go first, so that they are all in flight before the branch that a division compiles to.
        for node in sorted(nodes, key=lambda node: node.op != "load"):
            if node not in self.values:
                x = self.compute(node)
                self.values[node] = self.condition(x, node.level) if node.dtype == "bool" else self.f.let(x)

    def condition(self, x: str, level: Level) -> str:
        """Triton's interpreter gives a scalar comparison the wrong type when it broadcasts it."""
        scalar = not any(dim & level for dim in self.dims)
        return self.f.let(f"tl.where({x}, True, False)" if scalar else x)

    def compute(self, node: Node) -> str:
        match node.op:
            case "const":
                return constant(node.attr, node.dtype)
            case "fact":
                return self.number(node.attr)
            case "load":
                return self.load(node.attr)
            case "lane":
                return self.arange(Level.LANE_AXIS)
            case "start":
                inner = self.inner() | {COLUMN: _product(self.arange(Level.BLOCK_AXIS), BLOCK_SIZE)}
                return _sum(*(self.flatten(each, self.extents, Level.ELEMENT) for each in (self.at, inner)))
            case "block_max":
                x = self.broadcast(self.values[node.args[0]], "0")
                return f"fold_max({x}, {len(self.shape) - 1}, keep_dims=True)"
        return operation(node, [self.values[arg] for arg in node.args])

    def arange(self, dim: Level, size: int | None = None) -> str:
        if dim not in self.dims:
            return "0"
        place = ", ".join(":" if each == dim else "None" for each in self.dims)
        return self.f.let(f"tl.arange(0, {size or self.dims[dim]})[{place}]", "index")

    def inner(self) -> dict[int, str]:
        """Each axis's index within the chunk."""
        blocks = _product(self.arange(Level.BLOCK_AXIS), BLOCK_SIZE)
        column = _sum(blocks, self.arange(Level.LANE_AXIS))
        return {BATCH: self.arange(Level.BATCH_AXIS), ROW: self.arange(Level.ROW_AXIS), COLUMN: column}

    def flatten(self, indices: dict[int, str], sizes: dict[int, str], level: Level) -> str:
        """The row-major position of `indices` along the axes of `level`."""
        position = "0"
        for i in self.tiling.axes:
            if AXES[i] & level:
                position = _sum(_product(position, sizes.get(i, 1)), indices[i])
        return position if position == "0" else self.f.let(position)

    def mask(self, level: Level) -> str | None:
        """Which of the chunk's indices at `level` exist."""
        if not self.masked:
            return None
        inner, tests = self.inner(), []
        if level == Level.BLOCK:
            inner[COLUMN] = _product(self.arange(Level.BLOCK_AXIS), BLOCK_SIZE)
        for i in self.tiling.axes:
            if AXES[i] & level:
                left = f"tl.minimum({self.extents[i]} - {self.at[i]}, {self.chunk[i]}).to(tl.int32)"
                tests.append(self.condition(f"{self.f.let(left)} > {inner[i]}", AXES[i] & level))
        return self.f.let(" & ".join(tests), "mask") if tests else None

    def picked(self) -> str:
        """The numbers of the chunk's rows in the weight. They are negative where there is none."""
        return self.f.let(f"tl.load({self.pointers(PICKED)}{_keyword(self.mask(Level.ROW))}, other=-1)")

    def guard(self, buffer: Buffer, level: Level) -> str:
        """The mask of a load or a store, as a keyword."""
        if not self.program.is_picked(buffer):
            return _keyword(self.mask(level))
        return _keyword(f"{self.mask(level)} & {self.condition(f'{self.picked()} >= 0', Level.ROW)}")

    def broadcast(self, x: str, other: str) -> str:
        """`x` in the chunk's shape, with `other` where the tensor has ended."""
        mask = self.mask(self.pass_.level)
        x = f"tl.where({mask}, {x}, {other})" if mask else x
        return self.f.let(f"tl.broadcast_to({x}, {self.shape})" if self.shape else x)

    def pointers(self, buffer: Buffer, byte: str = "0") -> str:
        """Where the chunk is in a buffer. `byte` is the place within a block of 4-bit codes."""
        f, size = self.f, ITEM_BYTES[buffer.storage]
        at, inner, extents = self.at, self.inner(), self.extents
        hinted = not self.masked and buffer.level == Level.ELEMENT
        if self.ndim and is_strided(buffer):
            return f.let(f"{pointer(self.bases[buffer], buffer.storage)} + ({self.strided(buffer)})")
        if buffer.level == Level.BLOCK or buffer.storage == "u4":
            width = _HALF_BLOCK if buffer.storage == "u4" else 1
            at = at | {COLUMN: _product(f"{at[COLUMN]} // {BLOCK_SIZE}", width)}
            inner[COLUMN] = _sum(_product(self.arange(Level.BLOCK_AXIS), width), byte)
            blocks = f"({extents[COLUMN]} + {BLOCK_SIZE - 1}) // {BLOCK_SIZE}"
            extents = extents | {COLUMN: _product(blocks, width)}
        elif hinted:  # the same number, in a form that shows the compiler that rows are aligned
            unit = _VECTOR_BYTES // size
            extents = extents | {COLUMN: f"{extents[COLUMN]} // {unit} * {unit}"}
        if self.program.is_picked(buffer):
            at, inner[ROW] = at | {ROW: "0"}, self.picked()
        first = _sum(self.bases[buffer], _product(self.flatten(at, extents, buffer.level), size))
        start = pointer(first, buffer.storage)
        if hinted:
            start = f"tl.multiple_of({start}, {_VECTOR_BYTES})"
        return f.let(_sum(start, self.flatten(inner, extents, buffer.level)), "place")

    def strided(self, buffer: Buffer) -> str:
        f = self.f
        index = f.let(_sum(*(self.flatten(x, self.extents, Level.ELEMENT) for x in (self.at, self.inner()))))
        terms = []
        for dim in range(self.ndim - 1, 0, -1):
            size = self.number(f"size{dim}")
            terms.append(_product(f.let(f"{index} % {size}"), self.number(stride_fact(buffer, dim))))
            index = f.let(f"{index} // {size}")
        return _sum(*terms, _product(index, self.number(stride_fact(buffer, 0))))

    def nibble(self) -> str:
        """How far up its byte each lane's 4-bit code is."""
        return self.f.let(f"{self.arange(Level.LANE_AXIS)} // {_HALF_BLOCK} * 4")

    def load(self, buffer: Buffer) -> str:
        byte = f"{self.arange(Level.LANE_AXIS)} % {_HALF_BLOCK}" if buffer.storage == "u4" else "0"
        other = ", other=0" if self.program.is_picked(buffer) else ""
        x = f"tl.load({self.pointers(buffer, byte)}{self.guard(buffer, buffer.level)}{other})"
        if buffer.storage != buffer.dtype:
            x += ".to(tl.int32)"
        if buffer.storage == "u4":
            return f"({x} >> {self.nibble()}) & 15"
        return f"{x} != 0" if buffer.storage == "bool" else x

    def store(self, buffer: Buffer, x: str) -> None:
        level, byte = buffer.level, "0"
        if buffer.storage == "u4":
            shape = [*self.shape[:-1], 2, _HALF_BLOCK]
            x = f"tl.reshape(({self.broadcast(x, '0')} & 15) << {self.nibble()}, {shape})"
            x = f"fold_sum({x}, {len(shape) - 2})"
            level, byte = Level.BLOCK, self.arange(Level.LANE_AXIS, _HALF_BLOCK)
        if STORED[buffer.storage] != TYPES[buffer.dtype]:
            x += f".to({STORED[buffer.storage]})"
        self.f.do(f"tl.store({self.pointers(buffer, byte)}, {x}{self.guard(buffer, level)})")

    def store_part(self, reduction: Reduction, x: str) -> None:
        """Folds a chunk, and stores it in this tile's copy of the result."""
        f, partial = self.f, partial_buffer(reduction)
        dims = [i for i, dim in enumerate(self.dims) if not dim & partial.level]
        x = f.fold(reduction.op, reduction.value.dtype, x, dims)
        offset = self.flatten(self.places, self.counts, ~partial.level)
        for i in self.tiling.axes:
            if AXES[i] & partial.level:
                offset = _product(offset, self.extents[i])
        # The zeros give a lone pointer the dimensions that the fold has kept.
        place = _sum(self.pointers(partial), offset, constant(0, "i32", [1] * len(self.shape)))
        f.do(f"tl.store({place}, {x}.to({STORED[partial.storage]}){_keyword(self.mask(partial.level))})")


class _WordKernel(_Kernel):
    """For one long row of narrow codes. Its first loop moves them as `words.py` describes."""

    registers = 168  # so that three programs run at once, with twice the elements each

    def __init__(self, kind: Kind, pass_: Pass) -> None:
        super().__init__(kind, pass_)
        self.pass_ = rewritten(self.pass_)

    def iterations(self, axis: int, stop: str) -> None:
        if self.masked:
            super().iterations(axis, stop)
            return
        f, at = self.f, self.at[axis]
        moved = [each for each in self.pass_.buffers if each.level in (Level.ELEMENT, Level.BLOCK)]
        firsts = {each: f.let(self.first_pointers(each), "place") for each in moved}
        done = f.variable(constant(0, "i32"), "done")
        total = f.let(f"({stop} - {at}).to(tl.int32) // {BLOCK_SIZE}", "total")
        with f.block(f"while {done} < {total}"):
            # A fixed pointer and a 32-bit offset make an address in one instruction, and 64 bits in four.
            # The pointer must differ between threads, or it is copied to a thread's registers each time.
            first = f.let(f"hide({done}).to(tl.int64)")
            blocks = f.let(f"hide({done} + {self.arange(Level.BLOCK_AXIS)}).to(tl.int64)")
            self.moving = {}
            for buffer, place in firsts.items():
                offset = (
                    first if buffer.level == Level.BLOCK else f"{blocks} * {words.in_block(buffer.storage)}"
                )
                self.moving[buffer] = f.let(f"{place} + {offset}", "place")
            self.body_in_words()
            f.do(f"{at} += {self.chunk[axis]}")
            f.do(f"{done} += {self.chunk[axis] // BLOCK_SIZE}")

    def first_pointers(self, buffer: Buffer) -> str:
        """Pointers to the scales, or to the words of the first block's first half."""
        if buffer.level == Level.BLOCK:
            return super().pointers(buffer)
        block = f"{self.at[COLUMN]} // {BLOCK_SIZE}"
        start = pointer(f"{self.bases[buffer]} + {block} * {4 * words.in_block(buffer.storage)}", "i32")
        word = self.arange(Level.LANE_AXIS, words.in_half(buffer.storage))
        return f"tl.multiple_of({start}, {_VECTOR_BYTES}) + {word}"

    def pointers(self, buffer: Buffer, byte: str = "0") -> str:
        moving = not self.masked and buffer.level == Level.BLOCK
        return self.moving[buffer] if moving else super().pointers(buffer, byte)

    def load(self, buffer: Buffer) -> str:
        if self.masked or buffer.level != Level.ELEMENT:
            return super().load(buffer)
        converted = any(x.op == "cast" and x.args[0] is ir.load(buffer) for x in self.pass_.nodes)
        return words.load(self.f, self.moving[buffer], buffer.storage, self.shape[0], picked=not converted)

    def compute(self, node: Node) -> str:
        real = magnitude_of(node.args[0]) if node.op == "block_max" and not self.masked else None
        if real is None:
            return super().compute(node)
        # As floats, because their maximum instruction takes absolute values at no cost.
        x = self.broadcast(f"tl.abs({self.values[real]})", "0")
        low, high = words.halves(self.f, x, self.shape[0])
        larger = f"tl.maximum({low}, {high}, propagate_nan=tl.PropagateNan.ALL).to(tl.int32, bitcast=True)"
        return f"fold_max({larger}, 1, keep_dims=True)"

    def body_in_words(self) -> None:
        """Each result is stored as soon as it is known, since a thread has no registers for all of them."""
        self.define([node for node in self.pass_.nodes if node.op == "load"])
        self.f.do("tl.debug_barrier()")
        for buffer, node in sorted(self.pass_.stores, key=lambda store: len(_branches(store[1]))):
            self.define(ir.walk([*_branches(node), node]))
            if buffer.level == Level.ELEMENT:
                field = words.field_of(node, buffer.storage)
                x = self.broadcast(self.values[field.source], "0")
                words.store(self.f, self.moving[buffer], x, field, buffer.storage, self.shape[0])
            elif buffer.level == Level.BLOCK and buffer.storage == "u16":
                self.f.do(f"store_scale({self.moving[buffer]}, {self.values[node]})")
            else:
                self.store(buffer, self.values[node])


def _branches(node: Node) -> list[Node]:
    """The divisions and square roots under a node. Every live value is kept across their slow paths."""
    return [x for x in ir.walk([node]) if x.op in ("div", "sqrt") and x.dtype == "f32"]


def _sum(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"


def _product(x: str, y: str | int) -> str:
    if x == "0" or y == 1:
        return x
    return " * ".join(each if each.isalnum() else f"({each})" for each in (x, str(y)))


def _keyword(mask: str | None) -> str:
    return f", mask={mask}" if mask else ""


@functools.cache
def render(kind: Kind, pass_: Pass) -> Source:
    return (_WordKernel if tiling(kind, pass_).words else _Kernel)(kind, pass_).render()
