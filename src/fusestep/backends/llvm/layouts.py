"""Copies a stretch of a tensor of any layout into the order of its elements, and back.

The stretch is cut into rectangles of the last two dimensions: some lines, and some entries of each. Where the
lines lie side by side, as the channels of a channels-last weight do, they are transposed in registers.
"""

import functools

from . import jit
from .target import Target
from .text import Function, module, vector

CACHE_LINE = 64  # bytes
_HALF = 16  # bytes within which every processor interleaves two vectors in one instruction
# Measured on an Intel Xeon, Emerald Rapids:
_MOST_ENTRIES = 8  # of each line, in one transposition
SHORT_LINE = 16  # entries below which a line is worth code of its own


def function_name(size: int, inward: bool) -> str:
    return f"copy_{'in' if inward else 'out'}{size}"


class _Copy:
    def __init__(self, size: int, inward: bool, line: int) -> None:
        self.line = line
        arguments = "i8* %copy, i8* %tensor, i64 %first, i64 %count, i64 %ndim, i64* %sizes, i64* %strides"
        self.f = Function(f"@{function_name(size, inward)}({arguments})")
        self.size, self.inward, self.item = size, inward, f"i{8 * size}"
        self.half = _HALF // size
        self.width = 2 * self.half

    def word(self, words: str, index: str) -> str:
        return self.f.load("i64", self.f.at("i64", words, index))

    def render(self) -> Function:
        f, item = self.f, self.item
        last = f.index("sub", "%ndim", 1)
        before = f.index("smax", f.index("sub", last, 1), 0)
        self.entries = str(self.line) if self.line else self.word("%sizes", last)
        self.entry_stride = self.word("%strides", last)
        lines, self.line_stride = self.word("%sizes", before), self.word("%strides", before)
        copy, tensor = (f.let(f"bitcast i8* {name} to {item}*") for name in ("%copy", "%tensor"))
        with f.loop_with_any_stride("%count") as (done, advance):
            index, left = f.index("add", "%first", done), f.index("sub", "%count", done)
            line, entry = (f.index(op, index, self.entries) for op in ("udiv", "urem"))
            rest = [("i64", line), ("i64", f.index("mul", entry, self.entry_stride))]
            with f.loop(0, last, carried=rest) as depth:
                (_, outer), (_, offset) = rest
                dim = f.index("sub", before, depth)
                size = self.word("%sizes", dim)
                step = f.index("mul", f.index("urem", outer, size), self.word("%strides", dim))
                rest[:] = ("i64", f.index("udiv", outer, size)), ("i64", f.index("add", offset, step))
            _, (_, offset) = rest
            self.copy, self.tensor = f.at(item, copy, done), f.at(item, tensor, offset)
            entries = f.index("smin", f.index("sub", self.entries, entry), left)
            whole = f.index(
                "smin", f.index("sub", lines, f.index("urem", line, lines)), f.index("udiv", left, entries)
            )
            count = f.let(f"select i1 {f.let(f'icmp eq i64 {entries}, {self.entries}')}, i64 {whole}, i64 1")
            self.rectangle(count, entries)
            advance(f.index("mul", count, entries))
        return f

    def in_vectors(self, count: str, stride: str) -> str:
        """`count` rounded down to whole vectors if the stride is 1, and otherwise 0."""
        f = self.f
        rounded = f.index("and", count, -self.width)
        return f.let(f"select i1 {f.let(f'icmp eq i64 {stride}, 1')}, i64 {rounded}, i64 0")

    def rectangle(self, lines: str, entries: str) -> None:
        f = self.f
        transposed = self.in_vectors(lines, self.line_stride)
        transpose = self.transpose_in if self.inward else self.transpose_out
        with f.loop(0, transposed, self.width) as line:
            start, some = "0", min(self.half, _MOST_ENTRIES)
            while some:
                stop = str(self.line & -some) if self.line else f.index("and", entries, -some)
                if self.line:
                    for known in range(int(start), int(stop), some):
                        transpose(line, str(known), some)
                else:
                    with f.loop(start, stop, some) as entry:
                        transpose(line, entry, some)
                start, some = stop, some // 2
        straight = self.in_vectors(entries, self.entry_stride)
        with f.loop(transposed, lines) as line:
            for start, stop, width in (("0", straight, self.width), (straight, entries, 1)):
                with f.loop(start, stop, width) as entry:
                    places = self.in_tensor(line, entry), self.in_copy(line, entry)
                    source, target = places if self.inward else reversed(places)
                    f.store(self.item, target, f.load(self.item, source, width), width)

    def in_copy(self, line: str, entry: str) -> str:
        return self.f.at(
            self.item, self.copy, self.f.index("add", self.f.index("mul", line, self.entries), entry)
        )

    def in_tensor(self, line: str, entry: str) -> str:
        f = self.f
        offset = f.index(
            "add", f.index("mul", line, self.line_stride), f.index("mul", entry, self.entry_stride)
        )
        return f.at(self.item, self.tensor, offset)

    def places(self, first: str, stride: str, count: int) -> list[str]:
        places = [first]
        while len(places) < count:
            places.append(self.f.at(self.item, places[-1], stride))
        return places

    def interleaved(self, vectors: list[str], rounds: int) -> list[str]:
        """Interleaves the vectors. Each round rotates the bits of (vector, index within its half) by one."""
        half, width, count = self.half, self.width, len(vectors) // 2
        if not count:
            return vectors
        low, high = (
            [
                start + part + i + other
                for start in (0, half)
                for i in range(half // 2)
                for other in (0, width)
            ]
            for part in (0, half // 2)
        )
        for _ in range(rounds):
            pairs = zip(vectors[:count], vectors[count:], strict=True)
            vectors = [
                self.f.shuffle(self.item, width, *pair, lanes) for pair in pairs for lanes in (low, high)
            ]
        return vectors

    def pieces(self, line: str, entry: str, some: int) -> tuple[str, int, list[list[str]]]:
        """The type and the number of a vector's words, and the places of the lines in each vector."""
        bits = min(64, 8 * self.size * some)
        places = self.places(self.in_copy(line, entry), self.entries, self.width)
        places = [self.f.let(f"bitcast {self.item}* {place} to i{bits}*") for place in places]
        share = self.half // some
        lines = [
            [start + i * share + j for start in (0, self.half) for j in range(share)] for i in range(some)
        ]
        return f"i{bits}", 2 * _HALF * 8 // bits, [[places[i] for i in its] for its in lines]

    def transpose_in(self, line: str, entry: str, some: int) -> None:
        f = self.f
        word, words, places = self.pieces(line, entry, some)
        sources = self.places(self.in_tensor(line, entry), self.entry_stride, some)
        vectors = self.interleaved([f.load(self.item, x, self.width) for x in sources], some.bit_length() - 1)
        for x, its in zip(vectors, places, strict=True):
            x = f.let(f"bitcast {vector(self.item, self.width)} {x} to {vector(word, words)}")
            for i, place in enumerate(its):
                if words == len(its):
                    f.store(word, place, f.let(f"extractelement {vector(word, words)} {x}, i32 {i}"))
                else:
                    f.store(word, place, f.shuffle(word, words, x, "undef", [2 * i, 2 * i + 1]), 2)

    def transpose_out(self, line: str, entry: str, some: int) -> None:
        f = self.f
        word, words, places = self.pieces(line, entry, some)
        vectors = []
        for its in places:
            if words == len(its):
                x = f.assemble(word, [f.load(word, place) for place in its])
            else:
                low, high = (f.load(word, place, 2) for place in its)
                x = f.shuffle(word, 2, low, high, range(4))
            vectors.append(f.let(f"bitcast {vector(word, words)} {x} to {vector(self.item, self.width)}"))
        targets = self.places(self.in_tensor(line, entry), self.entry_stride, some)
        for place, x in zip(targets, self.interleaved(vectors, self.half.bit_length() - 1), strict=True):
            f.store(self.item, place, x, self.width)


def module_text(size: int, line: int) -> str:
    return module([_Copy(size, inward, line).render() for inward in (True, False)])


@functools.cache
def functions(size: int, line: int, target: Target) -> dict[str, int]:
    """The addresses of both copies for items of `size` bytes, by name. A `line` of 0 takes any length."""
    return jit.link(
        module_text(size, line), [function_name(size, inward) for inward in (True, False)], target
    )
