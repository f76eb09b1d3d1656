"""The collectives of one step, worked out from its plan without running it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..backends.job import Job
from . import collectives
from .batch import Task
from .exchange import Exchange
from .geometry import Geometry
from .joins import Join, joins_of, matrix_phases

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Call(NamedTuple):
    collective: str
    size: int  # the bytes that this rank puts in


def calls_of(tasks: Sequence[Task], params: Sequence[Tensor], takes_norm: bool) -> list[Call]:
    """For a step in which each of `params`, whose `tasks` these are, has a gradient split like itself."""
    number = torch.float64.itemsize
    shards = [task.geometry.shard for task in tasks]
    lines = collectives.lines_of(shard.mesh for shard in shards)
    calls = [Call("all-reduce", number) for _ in lines if takes_norm]
    joins: Counter[Join] = Counter()
    matrices: dict[tuple[int, DeviceMesh], list[Geometry]] = defaultdict(list)
    for task, shard in zip(tasks, shards, strict=True):
        job = Job(task.program, task.geometry.extents, {}, {})
        for join, result in joins_of(task.program, task.geometry):
            joins[join] += job.size(result.level) * number * (2 if join.op == "max" else 1)
        if shard.mesh is not None:
            for phase in matrix_phases(task.program):
                matrices[phase, shard.mesh].append(task.geometry)
    calls += [Call("all-reduce", size) for size in joins.values()]
    for (_, mesh), geometries in matrices.items():
        calls += [Call("all-to-all", sum(hop.sizes()[0])) for hop in Exchange(geometries, mesh).hops()]
    if lines and (rows := [p for p, shard in zip(params, shards, strict=True) if shard.kind == "rows"]):
        calls += [Call("all-gather", sum(sizes)) for _, sizes in collectives.buckets(rows, lines[0].size)]
    return calls
