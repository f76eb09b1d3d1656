"""Renders a pass that encodes blocks in strips of many, so that the blocks' own maths runs in vectors too.

*Early* work on elements leads up to the blocks' maxima, and *late* work is the rest. One loop does a strip's
early work and the late work of the strip before, so the divider and the other units are busy together. What
the late work needs waits on the stack, and so in the L1 cache.
"""

import contextlib
from collections.abc import Iterator

from ...rule import ir
from ...rule.ir import BLOCK_SIZE, Buffer, Level, Node
from . import storage
from .kernel import Scope
from .rows import SUM_WIDTH, Rows, Sums
from .text import STORED, elements, vector

_BLOCKS = 16  # in a strip; measured on an Intel Xeon, Emerald Rapids
_STRIP = _BLOCKS * BLOCK_SIZE
_EARLY, _LATE = range(2)


class Strips(Rows):
    def row(self, scope: Scope) -> None:
        assert all(each.value.dtype == "f64" for each in self.running)  # so a sum needs no breaks
        self.run(scope, self.starts[2], self.stops[2])

    def whole_vectors(self, scope: Scope, sums: Sums, start: str, stop: str) -> None:
        f = self.f
        self.partition(scope)
        # The running sums wait on the stack too, since only some turns of the loop add to them.
        self.sums = f.stack_array("f64", SUM_WIDTH * len(sums)) if sums else ""
        for i, (_, total) in enumerate(sums):
            f.put("f64", self.sums, i, total, SUM_WIDTH)
        with f.loop(start, f.index("add", stop, _STRIP), _STRIP) as self.first:
            self.blocks = self.count_blocks(self.first, stop)
            blockwise = dict(scope)
            self.compute_blocks(blockwise, _EARLY)
            before = f.index("sub", self.first, _STRIP)
            started = f.let(f"icmp sge i64 {before}, {start}")
            behind = f.let(f"select i1 {started}, i64 {self.count_blocks(before, stop)}, i64 0")
            with f.loop(0, f.index("smax", behind, self.blocks)) as block:
                with f.when(f.let(f"icmp slt i64 {block}, {behind}")):
                    self.late(dict(scope), before, block)
                with f.when(f.let(f"icmp slt i64 {block}, {self.blocks}")):
                    self.early(dict(scope), block)
            with f.when(f.let(f"icmp sgt i64 {self.blocks}, 0")):
                self.compute_blocks(blockwise, _LATE)
        sums[:] = [(kind, f.take("f64", self.sums, i, SUM_WIDTH)) for i, (kind, _) in enumerate(sums)]

    def count_blocks(self, first: str, stop: str) -> str:
        f = self.f
        return f.index(
            "udiv", f.index("smin", f.index("smax", f.index("sub", stop, first), 0), _STRIP), BLOCK_SIZE
        )

    def partition(self, scope: Scope) -> None:
        """Finds the values that early and late work compute, and those that each reloads from the stack."""
        f, pass_ = self.f, self.pass_
        self.depths = ir.depths(pass_.nodes, "block_max")
        self.varying = [x for x in pass_.nodes if x.op != "const" and (x, self.lanes(x.level)) not in scope]
        self.part = 16 if self.variant.target.vectors == "avx512" else 8
        self.maxima = {
            x: f.stack_array("i32", _BLOCKS * self.part) for x in self.varying if x.op == "block_max"
        }
        # Formats take maxima only to encode, which is the last thing that a program does.
        assert max(self.depths.values()) <= _LATE and not self.columnwise
        self.stores = tuple(each for each in pass_.stores if each[0].level != Level.BLOCK)
        early = [x.args[0] for x in self.maxima]
        late = [*(x for _, x in self.stores), *(each.value for each in self.running)]
        available = {x for x in pass_.nodes if x.level == Level.BLOCK or x not in self.varying}
        self.work: list[list[Node]] = []
        self.arrays: list[dict[Node, str]] = []
        for wanted in (early, late):
            nodes = ir.walk(wanted, available.__contains__)
            self.work.append([x for x in nodes if x in self.varying])
            self.arrays.append(
                {
                    x: f.stack_array(x.dtype, _BLOCKS * self.lanes(x.level))
                    for x in self.work[-1]
                    if x in available
                }
            )
            # A load is simply repeated, and so is a comparison, whose result is slow to store.
            available.update(x for x in nodes if x.op != "load" and x.dtype != "bool")

    @contextlib.contextmanager
    def scales(self, buffer: Buffer, inward: bool) -> Iterator[str]:
        """The strip's entries of a buffer, as a whole vector on the stack."""
        f, scalar = self.f, STORED[buffer.storage]
        self.at[2] = self.first
        inside, outside = f.zeros(scalar, _BLOCKS), self.pointer(buffer)
        source, target = (outside, inside) if inward else (inside, outside)
        if not inward:
            yield inside
        with f.when(f.let(f"icmp eq i64 {self.blocks}, {_BLOCKS}")):
            f.store(scalar, target, f.load(scalar, source, _BLOCKS), _BLOCKS)
        with f.loop(0, f.index("urem", self.blocks, _BLOCKS)) as i:
            f.store(scalar, f.at(scalar, target, i), f.load(scalar, f.at(scalar, source, i)))
        if inward:
            yield inside

    def compute_blocks(self, scope: Scope, when: int) -> None:
        f = self.f
        for node in (x for x in self.varying if x.level == Level.BLOCK and self.depths[x] == when):
            match node.op:
                case "load":
                    with self.scales(node.attr, inward=True) as place:
                        value = storage.load(f, node.attr, place, _BLOCKS)
                case "start":
                    first = self.flatten([*self.at[:2], self.first], self.extents, Level.ELEMENT)
                    steps = elements("i64", range(0, _STRIP, BLOCK_SIZE))
                    value = f.let(f"add {vector('i64', _BLOCKS)} {f.splat('i64', first, _BLOCKS)}, {steps}")
                case "block_max":
                    value = self.block_maxima(self.maxima[node])
                case _:
                    value = f.operation(node, [self.get(scope, x, _BLOCKS) for x in node.args], _BLOCKS)
            scope[node, _BLOCKS] = value
        for node, array in self.arrays[when].items():
            if node.level == Level.BLOCK:
                f.put(node.dtype, array, 0, scope[node, _BLOCKS], _BLOCKS)
        if when == _EARLY:
            return
        for buffer, node in (x for x in self.pass_.stores if x not in self.stores):
            with self.scales(buffer, inward=False) as place:
                storage.store(f, buffer, place, self.get(scope, node, _BLOCKS), _BLOCKS, self.variant.target)

    def compute_elements(self, scope: Scope, when: int, first: str, block: str) -> None:
        self.at[2] = self.f.index("add", first, self.f.index("mul", block, BLOCK_SIZE))
        for node in self.work[when]:
            if array := self.arrays[when].get(node):
                width = self.lanes(node.level)
                scope[node, width] = self.f.take(node.dtype, array, block, width)
            else:
                self.define(scope, node, None)

    def early(self, scope: Scope, block: str) -> None:
        f = self.f
        self.compute_elements(scope, _EARLY, self.first, block)
        self.prefetch()
        for node, array in self.arrays[_LATE].items():
            if node.level != Level.BLOCK:
                f.put(node.dtype, array, block, scope[node, BLOCK_SIZE], BLOCK_SIZE)
        for node, array in self.maxima.items():
            x = self.get(scope, node.args[0], BLOCK_SIZE)
            f.put("i32", array, block, f.halve("max", "i32", BLOCK_SIZE, x, self.part), self.part)

    def late(self, scope: Scope, first: str, block: str) -> None:
        self.compute_elements(scope, _LATE, first, block)
        self.store(scope, self.stores, None)
        for i, each in enumerate(self.running):
            total = self.accumulate(scope, each, self.f.take("f64", self.sums, i, SUM_WIDTH), None, SUM_WIDTH)
            self.f.put("f64", self.sums, i, total, SUM_WIDTH)

    def block_maxima(self, array: str) -> str:
        """Reduces each block's vector to one lane of the result, by joining two vectors' lanes in rounds."""
        f, width = self.f, self.part
        vectors = [f.take("i32", array, i, width) for i in range(_BLOCKS)]
        # The first two rounds stay within runs of 4 lanes, where x86 shuffles in one instruction.
        runs = range(0, width, 4)
        within = [[side + run + i + j for run in runs for side in (0, width) for j in (0, 2)] for i in (0, 1)]
        across = [[run + i + j for run in range(0, 2 * width, 8) for j in range(4)] for i in (0, 4)]
        for round_ in range(width.bit_length() - 1):
            even, odd = within if round_ < 2 else across
            vectors = [
                f.combine(
                    "max",
                    "i32",
                    width,
                    f.shuffle("i32", width, a, b, even),
                    f.shuffle("i32", width, a, b, odd),
                )
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return f.join("i32", width, vectors)
