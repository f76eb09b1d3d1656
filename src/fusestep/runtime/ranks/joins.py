"""Finds the places between a program's phases where ranks have to meet."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...rule.ir import Buffer
from ...rule.passes import Program
from .collectives import RankGroup
from .geometry import Geometry, axes_of


class Join(NamedTuple):
    """One all-reduce. It carries the partial results of every tensor that needs it."""

    phase: int
    ranks: RankGroup
    op: str


def joins_of(program: Program, geometry: Geometry) -> Iterator[tuple[Join, Buffer]]:
    """Each reduction's result that is only this rank's part, with the all-reduce that completes it."""
    shard = geometry.shard
    if shard.mesh is None:
        return
    axes = axes_of(len(shard.shape), geometry.view)
    for phase, passes in enumerate(program.phases):
        pass_ = program.passes[passes[-1]]
        for (axis, cut), each in itertools.product(enumerate(shard.cuts), pass_.reductions):
            summed_over = cut.dim is not None and axes[cut.dim] & pass_.level & ~each.result.level
            if summed_over and shard.mesh.size(axis) > 1:
                yield Join(phase, RankGroup.of(shard.mesh, axis), each.op), each.result


def matrix_phases(program: Program) -> list[int]:
    """The phases after which a matrix is orthogonalised."""
    return [i for i, passes in enumerate(program.phases) if program.passes[passes[-1]].hands_over_matrix]
