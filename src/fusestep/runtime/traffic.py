"""The collectives of one step, worked out from its plans without running it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..backends.job import size_at
from ..rule.stops import Skipped, Stop
from .launch.executor import plan_exchange
from .params import Param
from .ranks import collectives, rows
from .ranks.all_reduces import AllReduce, all_reduces_of
from .ranks.geometry import Geometry
from .step import agreement
from .weights.definition import OptimizerView
from .weights.plan import Plan
from .weights.program import NORMS, PARTIAL_SUMS, STEP_ONLY, Variant

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_NUMBER_BYTES = torch.float64.itemsize


class Call(NamedTuple):
    collective: str
    size: int  # the bytes that this rank puts in


def traffic(opt: OptimizerView, plans: Sequence[tuple[Param, Plan]]) -> list[Call]:
    """For a step in which every trainable weight has a gradient that is split like itself, and no
    call with `every` runs.
    """
    groups = collectives.rank_groups(plan.geometry.shard.mesh for _, plan in plans)
    calls = []
    if agreement.may_mix_weights(opt, [param for param, _ in plans]):
        calls += [Call("all-reduce", agreement.SENT_BYTES) for _ in groups]
    settings, alone = opt.settings, opt.settings.skip_nonfinite == "weight"
    count = len({id(param) for group in opt.groups for param in group["params"]})
    column = count * (1 if settings.expert_mesh is None else settings.expert_mesh.size()) * _NUMBER_BYTES
    if settings.takes_the_norm:
        calls += [Call("all-reduce", column if alone else _NUMBER_BYTES) for _ in groups]
    trainable = [(param, plan) for param, plan in plans if param.tensor.requires_grad]
    reduced_bytes: Counter[tuple[Variant, AllReduce]] = Counter()
    matrices: dict[tuple[int, DeviceMesh], list[tuple[Geometry, Stop, Skipped, torch.dtype]]] = defaultdict(
        list
    )
    afterwards: list[Call] = []
    for trace in [plan.trace for _, plan in trainable if plan.trace.spans_weights][:1]:
        # With the count of weights, and the verdict on skipping.
        copies = len(opt.groups) if any(x.attr[1] == "group" for x in trace.global_sums) else 1
        sums = [Call("all-reduce", (copies * len(trace.global_sums) + 2) * _NUMBER_BYTES) for _ in groups]
        (calls if trace.needs_totals else afterwards).extend(sums)
    runs = [(PARTIAL_SUMS, *each) for each in trainable if each[1].trace.needs_totals] + [
        (STEP_ONLY, *each) for each in trainable
    ]
    for variant, param, plan in runs:
        program, geometry = (
            plan.program(param.tensor.dtype, variant._replace(check_alone=alone)),
            plan.geometry,
        )
        for all_reduce, result in all_reduces_of(program, geometry):
            reduced_bytes[variant, all_reduce] += (
                size_at(result.level, geometry.extents) * _NUMBER_BYTES * (2 if all_reduce.op == "max" else 1)
            )
        if geometry.shard.mesh is not None and all(geometry.shard.shape):
            skipped = frozenset(x for x in program.calls if x.attr.every is not None)
            for stop in program.stops:
                matrices[stop.phase, geometry.shard.mesh].append(
                    (geometry, stop, skipped, param.tensor.dtype)
                )
    calls += [Call("all-reduce", size) for size in reduced_bytes.values()]
    for (_, mesh), weights in matrices.items():
        calls += [Call("all-to-all", sum(x.sent_bytes)) for x in plan_exchange(mesh, weights).all_to_alls()]
    gathered = [param.tensor for param, plan in trainable if plan.geometry.shard.kind == "rows"]
    if groups and gathered:
        calls += [Call("all-gather", sum(sizes)) for _, sizes in rows.buckets(gathered, groups[0].size)]
    calls += afterwards
    if settings.track_norms:
        calls += [Call("all-reduce", len(NORMS) * column) for _ in groups]
    return calls
