"""Finds the all-reduces that complete a program's sums and maxima over a sharded weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...rule.ir import Buffer
from ...rule.passes import Program, Reduction
from .collectives import RankGroup
from .geometry import Geometry, axes_of


class AllReduce(NamedTuple):
    """One all-reduce. It carries the partial results of every tensor that needs it."""

    phase: int
    ranks: RankGroup
    op: str


def _partial_results(program: Program, geometry: Geometry) -> Iterator[tuple[int, int, Reduction]]:
    """The phase, the mesh dimension and the reduction, for each reduction over a split dimension."""
    shard = geometry.shard
    if shard.mesh is None:
        return
    axes = axes_of(len(shard.shape), geometry.view)
    for phase, passes in enumerate(program.phases):
        pass_ = program.passes[passes[-1]]
        for (axis, split), each in itertools.product(enumerate(shard.splits), pass_.reductions):
            summed_over = split.dim is not None and axes[split.dim] & pass_.level & ~each.result.level
            if summed_over and shard.mesh.size(axis) > 1:
                yield phase, axis, each


def all_reduces_of(program: Program, geometry: Geometry) -> Iterator[tuple[AllReduce, Buffer]]:
    """Each reduction's result that is only this rank's part, with the all-reduce that completes it."""
    mesh: Any = geometry.shard.mesh
    for phase, axis, each in _partial_results(program, geometry):
        # These have an all-reduce of their own, for all weights.
        if each.result not in (*program.global_sums, *program.last_results):
            yield AllReduce(phase, RankGroup.of(mesh, axis), each.op), each.result


def count_parts(result: Buffer, program: Program, geometry: Geometry) -> int:
    """How many different parts of one weight's term in a global sum the ranks hold."""
    mesh: Any = geometry.shard.mesh
    return math.prod(
        mesh.size(axis) for _, axis, x in _partial_results(program, geometry) if x.result == result
    )
