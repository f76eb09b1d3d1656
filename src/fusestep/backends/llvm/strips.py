"""Renders a pass with blocks in strips of many, so that the blocks' own maths runs in vectors too.

A strip takes one loop over its blocks for each level of block maxima. What a later loop needs of an earlier
one waits on the stack, and so in the L1 cache.
"""

import contextlib
from collections.abc import Iterator

from ...rule import ir
from ...rule.ir import BLOCK_SIZE, Buffer, Level, Node
from . import storage
from .kernel import Scope
from .rows import Rows, Sums
from .text import STORED, elements, vector

_BLOCKS = 16


class Strips(Rows):
    def whole_vectors(self, scope: Scope, sums: Sums, start: str, stop: str) -> None:
        f, pass_ = self.f, self.pass_
        self.depths = ir.depths(pass_.nodes, "block_max")
        self.varying = [x for x in pass_.nodes if x.op != "const" and (x, self.lanes(x.level)) not in scope]
        self.loops = self.share_out()
        self.shelves: dict[Node, str] = {}
        self.maxima: dict[Node, str] = {}
        self.part = _BLOCKS if self.variant.target.vectors == "avx512" else _BLOCKS // 2
        with f.loop(start, stop, _BLOCKS * BLOCK_SIZE, sums) as self.first:
            self.blocks = f.index(
                "smin", f.index("udiv", f.index("sub", stop, self.first), BLOCK_SIZE), _BLOCKS
            )
            blockwise = dict(scope)
            for depth in range(len(self.loops)):
                self.of_blocks(blockwise, depth)
                with f.loop(0, self.blocks, 1, sums) as block:
                    self.at[2] = f.index("add", self.first, f.index("mul", block, BLOCK_SIZE))
                    self.of_elements(dict(scope), sums, depth, block)

    def roots(self, depth: int) -> list[Node]:
        """What a loop has to deliver. Every load is in the first, before anything is stored."""
        stored = [x for buffer, x in self.pass_.stores if buffer.level != Level.BLOCK]
        largest = [x.args[0] for x in self.varying if x.op == "block_max"]
        loads = [x for x in self.varying if x.op == "load" and x.level != Level.BLOCK]
        wanted = [*loads, *stored, *largest, *(each.value for each in self.pass_.reductions)]
        return [x for x in wanted if self.depths[x] == depth]

    def share_out(self) -> list[list[Node]]:
        """For each loop, the values that it computes or takes from a shelf."""
        loops: list[list[Node]] = []
        at_hand = {x for x in self.pass_.nodes if x.level == Level.BLOCK or x not in self.varying}
        for depth in range(max(self.depths.values()) + 1):
            loops.append([x for x in ir.walk(self.roots(depth), at_hand.__contains__) if x in self.varying])
            at_hand.update(loops[-1])
        return loops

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

    def of_blocks(self, scope: Scope, depth: int) -> None:
        f = self.f
        for node in (x for x in self.varying if x.level == Level.BLOCK and self.depths[x] == depth):
            match node.op:
                case "load":
                    with self.scales(node.attr, inward=True) as place:
                        value = storage.load(f, node.attr, place, _BLOCKS)
                case "start":
                    first = self.flatten([*self.at[:2], self.first], self.extents, Level.ELEMENT)
                    steps = elements("i64", range(0, _BLOCKS * BLOCK_SIZE, BLOCK_SIZE))
                    value = f.let(f"add {vector('i64', _BLOCKS)} {f.splat('i64', first, _BLOCKS)}, {steps}")
                case "block_max":
                    value = self.largest_of_each(self.maxima[node])
                case _:
                    value = f.operation(node, [self.get(scope, x, _BLOCKS) for x in node.args], _BLOCKS)
            scope[node, _BLOCKS] = value
            if any(node in loop for loop in self.loops):
                self.shelves[node] = f.shelf(node.dtype, _BLOCKS)
                f.put(node.dtype, self.shelves[node], 0, value, _BLOCKS)
        for buffer, node in self.pass_.stores:
            if buffer.level == Level.BLOCK and self.depths[node] == depth:
                with self.scales(buffer, inward=False) as place:
                    storage.store(
                        f, buffer, place, self.get(scope, node, _BLOCKS), _BLOCKS, self.variant.target
                    )

    def of_elements(self, scope: Scope, sums: Sums, depth: int, block: str) -> None:
        f, later = self.f, {x for loop in self.loops[depth + 1 :] for x in loop}
        if not depth:
            self.prefetch()
        for node in self.loops[depth]:
            width = self.lanes(node.level)
            if node in self.shelves:
                scope[node, width] = f.take(node.dtype, self.shelves[node], block, width)
                continue
            self.define(scope, node, None)
            if node in later:
                self.shelves[node] = f.shelf(node.dtype, _BLOCKS * BLOCK_SIZE)
                f.put(node.dtype, self.shelves[node], block, scope[node, width], width)
        for node in (x for x in self.varying if x.op == "block_max" and self.depths[x] == depth + 1):
            x = f.halve("max", "i32", BLOCK_SIZE, self.get(scope, node.args[0], BLOCK_SIZE), self.part)
            self.maxima[node] = f.shelf("i32", _BLOCKS * self.part)
            f.put("i32", self.maxima[node], block, x, self.part)
        self.reduce(scope, (x for x in self.pass_.reductions if self.depths[x.value] == depth), sums, None)
        stores = (x for x in self.pass_.stores if x[0].level != Level.BLOCK and self.depths[x[1]] == depth)
        self.store(scope, tuple(stores), None)

    def largest_of_each(self, shelf: str) -> str:
        """Folds one vector for each block into one lane for each. Every turn joins neighbouring lanes."""
        f, width = self.f, self.part
        vectors = [f.take("i32", shelf, i, width) for i in range(_BLOCKS)]

        def joined(a: str, b: str) -> str:
            even, odd = (f.shuffle("i32", width, a, b, range(i, 2 * width, 2)) for i in (0, 1))
            return f.combine("max", "i32", width, even, odd)

        while len(vectors) * width > _BLOCKS:
            vectors = list(map(joined, vectors[::2], vectors[1::2]))
        return (
            vectors[0]
            if width == _BLOCKS
            else f.shuffle("i32", width, vectors[0], vectors[1], range(_BLOCKS))
        )
