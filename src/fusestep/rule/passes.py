"""Splits a graph at its reductions and calls into passes, each one loop over one level.

Only the last phase of passes writes weights and state; earlier ones recompute from the old values.
Whatever an element pass needs of a coarser level is computed beforehand by a small pass, into scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from . import ir
from .ir import PICKED, SMALL_LEVELS, Buffer, Level, Node, Storage, Stores
from .stops import Stop

# Zeros for a call that takes no elements, because only a pass can end a phase.
_NO_MATRIX = ir.node("select", ir.const(True, "bool"), *[ir.const(0, "i32")] * 2, level=Level.ELEMENT)
_REDUCING = ("reduce", "global_sum")

Named = tuple[tuple[str, Node], ...]
CHECKED = "checked"  # the name of a sum that must be finite, or the program writes only what it has read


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

    @property
    def roots(self) -> list[Node]:
        """The values that it stores, followed by those that it reduces."""
        return [*(value for _, value in self.stores), *(each.value for each in self.reductions)]

    def with_roots(self, roots: Iterable[Node]) -> Pass:
        values = iter(roots)
        stores = tuple((buffer, next(values)) for buffer, _ in self.stores)
        reductions = tuple(Reduction(each.op, next(values), each.result) for each in self.reductions)
        return Pass(self.level, stores, reductions)

    def rewritten(self, rule: Callable[[Node], Node]) -> Pass:
        return self.with_roots(ir.rewrite(self.roots, rule))

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ir.walk(self.roots)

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
    def ends_phase(self) -> bool:
        return bool(self.reductions) or any(buffer.role == "matrix" for buffer, _ in self.stores)


@dataclass(frozen=True, eq=False)
class Program:
    passes: tuple[Pass, ...]
    global_sums: tuple[Buffer, ...] = ()  # the results that are parts of sums over many weights
    stops: tuple[Stop, ...] = ()
    kept: tuple[Node, ...] = ()  # the new values of opaque slots
    picks: bool = False  # whether it runs on the rows that `PICKED` lists
    stores: Stores = ()  # the graph that the passes were split from
    lanes: Level = Level.TENSOR  # the axis that holds tiny matrices, in a program from `tiny_matrices.py`
    first_buffers: tuple[Buffer, ...] = ()  # they come first in `buffers`, even if no pass uses them
    names: Named = ()  # sums over the tensor that the runtime reads afterwards
    named: Mapping[str, Buffer] = field(default_factory=dict)  # their results

    def with_passes(self, passes: Iterable[Pass]) -> Program:
        """Other passes on the same buffers in the same order, so that both programs can share a job."""
        return replace(self, passes=tuple(passes), first_buffers=tuple(self.buffers))

    def is_picked(self, buffer: Buffer) -> bool:
        return self.picks and buffer.role in ("weight", "state") and bool(buffer.level & Level.ROW_AXIS)

    @functools.cached_property
    def calls(self) -> list[Node]:
        return [each for stop in self.stops for each in stop.calls]

    @functools.cached_property
    def counts(self) -> bool:
        """Whether a call needs the weight's step count on the host."""
        return any(each.attr.counts for each in self.calls)

    @functools.cached_property
    def matrices(self) -> list[Buffer]:
        return [each for each in self.buffers if each.role == "matrix"]

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        used = [*self.first_buffers, *(x for each in self.passes for x in each.buffers), *self.results]
        if self.picks:
            used.append(PICKED)
        return list(dict.fromkeys(used))

    @functools.cached_property
    def tensors(self) -> list[Buffer]:
        """The buffers that are separate torch tensors, and not slices of memory that jobs share."""
        return [each for each in self.buffers if each.role in ("weight", "grad", "state", "index")]

    @functools.cached_property
    def numbers(self) -> list[Buffer]:
        return [each for each in self.buffers if each.role in ("option", "setting")]

    @functools.cached_property
    def results(self) -> list[Buffer]:
        return [reduction.result for each in self.passes for reduction in each.reductions]

    @functools.cached_property
    def last_results(self) -> list[Buffer]:
        """Those that no pass reads. For a sharded weight they are only this rank's parts."""
        return [reduction.result for each in self.passes[-1:] for reduction in each.reductions]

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
        return not self.lanes and self.levels <= {Level.ELEMENT, Level.TENSOR}

    @functools.cached_property
    def ordered(self) -> bool:
        """Whether the order of the elements within a row matters."""
        by_columns = Level.COLUMN in self.levels or self.lanes == Level.BATCH_AXIS
        return by_columns or bool(self.stops) or any(each.uses_blocks for each in self.passes)

    @functools.cached_property
    def phases(self) -> list[range]:
        """The passes, cut wherever the runtime may step in. Only the last phase writes weights and state."""
        ends = [i + 1 for i, each in enumerate(self.passes) if each.ends_phase]
        cuts = sorted({0, *ends, len(self.passes)})
        if (
            self.stops and self.stops[-1].phase == len(cuts) - 2
        ):  # a rule that changes nothing but opaque slots
            cuts.append(cuts[-1])
        return list(map(range, cuts, cuts[1:]))


class Splitter:
    small: tuple[Level, ...] = SMALL_LEVELS  # the levels that have passes of their own

    def __init__(self, roots: list[Node]) -> None:
        nodes = ir.walk(roots)
        self.pending = [x for x in nodes if x.op in (*_REDUCING, "call")]
        self._kept = [x for x in nodes if x.op == "kept" and x.args]
        users = [*roots, *(arg for x in nodes if x.op != "kept" for arg in x.args)]
        self._outputs = list(dict.fromkeys(x for x in users if x.op == "output"))
        self._reductions = self._matrices = 0
        self._free: list[Buffer] = []  # matrix buffers that are no longer read, and can be reused
        self.stops: list[Stop] = []
        self.passes: list[Pass] = []
        self.results: dict[Node, Node] = {}  # finished reductions and outputs, and the loads for them
        self.scratch: dict[Node, Node] = {}  # coarse values already in scratch, and the loads for them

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
            return x.level in self.small

        stores = list(writes)
        for x in ir.walk(roots, lambda x: is_small(x) or x in self.results or x in self.scratch):
            if is_small(x) and x.op not in ("const", "fact") and x not in self.scratch:
                buffer = Buffer("scratch", str(len(self.scratch)), x.dtype, x.level)
                self.scratch[x] = ir.load(buffer)
                stores.append((buffer, x))
        for level in self.small:
            self.emit(level, tuple(store for store in stores if store[0].level == level))

    def is_known(self, values: Iterable[Node]) -> bool:
        return set(self.pending).isdisjoint(ir.walk(values))

    def _ready_calls(self) -> list[Node]:
        """A call may take the opaque results of one before it in the same stop."""
        ready: list[Node] = []
        for x in self.pending:
            others = (a for a in x.args if not (a.op == "kept" and a.args and a.args[0].args[0] in ready))
            if x.op == "call" and self.is_known(others):
                ready.append(x)
        return ready

    def _matrix_for(self, x: Node) -> Buffer:
        storage: Storage = "u16" if x.dtype == "i32" else x.dtype
        for buffer in self._free:
            if (buffer.storage, buffer.level) == (storage, x.level):
                self._free.remove(buffer)
                return buffer
        self._matrices += 1
        return Buffer("matrix", str(self._matrices), storage, x.level)

    def _stop(self, calls: list[Node]) -> Stop:
        handed = dict.fromkeys(x for each in calls for x in each.args if x.op != "kept") or [_NO_MATRIX]
        inputs = {x: self._matrix_for(x) for x in handed}
        self._free += inputs.values()
        outputs = {x: self._matrix_for(x) for x in self._outputs if x.args[0] in calls}
        kept = tuple(x for x in self._kept if x.args[0].args[0] in calls)
        return Stop(sum(each.ends_phase for each in self.passes), tuple(calls), inputs, outputs, kept)

    def advance(self) -> None:
        """Emits one pass that completes some of the pending nodes."""
        ready = [x for x in self.pending if x.op != "call" and self.is_known(x.args)]
        # Small reductions first: they may let more of the others share one read of the tensor.
        levels = {x.args[0].level for x in ready}
        level = next((each for each in SMALL_LEVELS if each in levels), Level.ELEMENT)
        ready = [x for x in ready if x.args[0].level == level]
        calls = self._ready_calls() if level == Level.ELEMENT else []
        inputs: Mapping[Node, Buffer] = {}
        finished = {
            x: Buffer("result", str(i), "f64", x.level) for i, x in enumerate(ready, self._reductions)
        }
        self._reductions += len(ready)
        reductions = [
            Reduction("sum" if x.op == "global_sum" else x.attr, x.args[0], finished[x]) for x in ready
        ]
        if calls:
            self.stops.append(stop := self._stop(calls))
            inputs = stop.inputs
            finished.update(stop.outputs)
        if level == Level.ELEMENT:
            self.prepare([*(x.args[0] for x in ready), *inputs])
        self.emit(level, tuple((buffer, x) for x, buffer in inputs.items()), reductions)
        self.results.update((x, ir.load(buffer)) for x, buffer in finished.items())
        self.pending = [x for x in self.pending if x not in ready and x not in calls]

    def finish(self, stores: Stores, names: Named = ()) -> dict[str, Buffer]:
        """Emits the passes that are left, and returns the results of the sums with `names`.

        One that no store needs is taken by the pass that writes, and so costs no pass of its own.
        """
        while self.pending:
            self.advance()
        sums = {name: x for name, x in names if x not in self.results}
        last = {
            name: Reduction("sum", x.args[0], Buffer("result", name, "f64", x.level))
            for name, x in sums.items()
        }
        large = tuple(store for store in stores if store[0].level not in self.small)
        values = [*(value for _, value in large), *(each.value for each in last.values())]
        self.prepare(values, tuple(store for store in stores if store not in large))
        self.emit(Level.ELEMENT, large, last.values())
        return {name: last[name].result if name in last else self.results[x].attr for name, x in names}


@functools.cache
def split(stores: Stores, outputs: tuple[Node, ...] = (), picks: bool = False, names: Named = ()) -> Program:
    """The passes that perform `stores`.

    `outputs` are for the caller: reductions, which are the first results, or new values of opaque slots.
    """
    # The pass that writes can take only sums of elements.
    sums = (x.args[0] if x.args[0].level == Level.ELEMENT else x for _, x in names)
    splitter = Splitter([*outputs, *(value for _, value in stores), *sums])
    named = splitter.finish(stores, names)
    global_sums = tuple(splitter.results[x].attr for x in outputs if x.op == "global_sum")
    kept = tuple(x for x in outputs if x.op == "kept")
    passes, stops = tuple(splitter.passes), tuple(splitter.stops)
    return Program(passes, global_sums, stops, kept, picks, stores, names=names, named=named)
