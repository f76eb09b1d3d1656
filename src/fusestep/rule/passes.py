"""Splits a graph at its reductions into passes, each one loop over one level.

Only the last round of passes writes weights and state; earlier ones recompute from the old values.
Whatever an element pass needs of a coarser level is computed beforehand by a small pass, into scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from . import ir
from .ir import SMALL_LEVELS, Buffer, Level, Node, Stores

# The bf16 copy of a matrix that the runtime orthogonalises in place, between two passes.
MATRIX = Buffer("matrix", "", "u16", Level.ELEMENT)
_REDUCING = ("reduce", "pool")


@dataclass(frozen=True)
class Reduction:
    op: str
    value: Node
    result: Buffer


@dataclass(frozen=True, eq=False)
class Pass:
    """One loop over `level`. At each index, every load comes before any store."""

    level: Level
    stores: Stores
    reductions: tuple[Reduction, ...] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ir.walk([*(value for _, value in self.stores), *(each.value for each in self.reductions)])

    @functools.cached_property
    def loads(self) -> list[Buffer]:
        return [each.attr for each in self.nodes if each.op == "load"]

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """What it loads and stores, apart from its reductions' results."""
        return list(dict.fromkeys([*self.loads, *(buffer for buffer, _ in self.stores)]))

    @functools.cached_property
    def uses_blocks(self) -> bool:
        levels = {each.level for each in self.nodes} | {buffer.level for buffer in self.buffers}
        return bool(levels & {Level.BLOCK, Level.LANE_AXIS})

    @property
    def hands_over_matrix(self) -> bool:
        return any(buffer == MATRIX for buffer, _ in self.stores)


@dataclass(frozen=True, eq=False)
class Program:
    passes: tuple[Pass, ...]
    pooled: tuple[Buffer, ...] = ()  # the results that are parts of sums over the optimizer, in their order

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        used = [buffer for each in self.passes for buffer in each.buffers]
        return list(dict.fromkeys([*used, *self.results]))

    @functools.cached_property
    def tensors(self) -> list[Buffer]:
        """The buffers that are tensors in their own right."""
        return [each for each in self.buffers if each.role in ("weight", "grad", "state")]

    @functools.cached_property
    def numbers(self) -> list[Buffer]:
        return [each for each in self.buffers if each.role in ("option", "setting")]

    @functools.cached_property
    def results(self) -> list[Buffer]:
        return [reduction.result for each in self.passes for reduction in each.reductions]

    @functools.cached_property
    def written(self) -> set[Buffer]:
        return {buffer for each in self.passes for buffer, _ in each.stores}

    @functools.cached_property
    def facts(self) -> list[str]:
        return list(dict.fromkeys(x.attr for each in self.passes for x in each.nodes if x.op == "fact"))

    @functools.cached_property
    def levels(self) -> set[Level]:
        return {buffer.level for buffer in self.buffers}

    @functools.cached_property
    def flat(self) -> bool:
        """Whether the tensor may be viewed as one row."""
        return self.levels <= {Level.ELEMENT, Level.TENSOR}

    @functools.cached_property
    def ordered(self) -> bool:
        """Whether the order of the elements within a row matters."""
        return (
            Level.COLUMN in self.levels or MATRIX in self.buffers or any(p.uses_blocks for p in self.passes)
        )

    @functools.cached_property
    def phases(self) -> list[range]:
        """The passes, cut wherever the runtime may step in. Only the last phase writes weights and state."""
        ends = [i + 1 for i, each in enumerate(self.passes) if each.reductions or each.hands_over_matrix]
        cuts = sorted({0, *ends, len(self.passes)})
        return list(map(range, cuts, cuts[1:]))


class _Splitter:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.results: dict[Node, Node] = {}  # finished reductions, and the loads that stand for them
        self.scratch: dict[Node, Node] = {}  # likewise, coarse values computed for element passes

    def emit(self, level: Level, stores: Stores, reductions: Iterable[Reduction] = ()) -> None:
        reductions = tuple(reductions)
        known = self.results | self.scratch if level == Level.ELEMENT else self.results
        if stores or reductions:
            self.passes.append(
                Pass(
                    level,
                    tuple((buffer, ir.substitute([value], known)[0]) for buffer, value in stores),
                    tuple(Reduction(r.op, ir.substitute([r.value], known)[0], r.result) for r in reductions),
                )
            )

    def prepare(self, roots: Iterable[Node], writes: Stores = ()) -> None:
        """Emits the small passes that an element pass over `roots` needs, and `writes` with them."""

        def is_small(x: Node) -> bool:
            return x.level in SMALL_LEVELS

        stores = list(writes)
        for x in ir.walk(roots, lambda x: is_small(x) or x in self.results):
            if is_small(x) and x.op not in ("const", "fact") and x not in self.scratch:
                buffer = Buffer("scratch", str(len(self.scratch)), x.dtype, x.level)
                self.scratch[x] = ir.load(buffer)
                stores.append((buffer, x))
        for level in SMALL_LEVELS:
            self.emit(level, tuple(store for store in stores if store[0].level == level))

    def finish(self, level: Level, ready: list[Node]) -> None:
        """Emits one pass that completes the `ready` nodes."""
        if level == Level.ELEMENT:
            self.prepare(x.args[0] for x in ready)
        first = len(self.results)
        buffers = [
            Buffer("result", str(first + i), "f64", x.level) if x.op in _REDUCING else MATRIX
            for i, x in enumerate(ready)
        ]
        pairs = list(zip(buffers, ready, strict=True))
        self.emit(
            level,
            tuple((buffer, x.args[0]) for buffer, x in pairs if x.op not in _REDUCING),
            [
                Reduction("sum" if x.op == "pool" else x.attr, x.args[0], buffer)
                for buffer, x in pairs
                if x.op in _REDUCING
            ],
        )
        self.results.update((x, ir.load(buffer)) for buffer, x in pairs)


@functools.cache
def split(stores: Stores, outputs: tuple[Node, ...] = ()) -> Program:
    """The passes that perform `stores`. `outputs` are reductions for the caller, the first results."""
    splitter = _Splitter()
    roots = [*outputs, *(value for _, value in stores)]
    pending = [x for x in ir.walk(roots) if x.op in (*_REDUCING, "orthogonalize")]
    while pending:
        ready = [x for x in pending if not set(pending).intersection(ir.walk(x.args))]
        # Small reductions first: they may let more of the others share one read of the tensor.
        levels = {x.args[0].level for x in ready}
        level = next(each for each in (*SMALL_LEVELS, Level.ELEMENT) if each in levels)
        splitter.finish(level, [x for x in ready if x.args[0].level == level])
        pending = [x for x in pending if x not in splitter.results]
    large = tuple(store for store in stores if store[0].level not in SMALL_LEVELS)
    splitter.prepare((value for _, value in large), tuple(store for store in stores if store not in large))
    splitter.emit(Level.ELEMENT, large)
    return Program(tuple(splitter.passes), tuple(splitter.results[x].attr for x in outputs if x.op == "pool"))
