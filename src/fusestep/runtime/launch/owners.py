"""Sharded weights go through their calls on one rank each, their owner."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...backends.job import Memory
from ...rule.ir import Node
from ...rule.stops import Idle, Stop, source, work_of
from ..params import Param
from ..ranks.exchange import Cargo, Exchange, Wholes
from ..ranks.geometry import Geometry
from .calls import Context, Site, Values, dtype_of, perform, shape_of, wide_dtype
from .rounds import batches_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Renewed = dict[tuple[Param, Node], Tensor]  # this rank's pieces of the new values of opaque slots


class Route:
    """The exchange for one stop of each of some weights. Each comes with the dtype of its opaque slots."""

    def __init__(self, mesh: DeviceMesh, weights: Sequence[tuple[Geometry, Stop, Idle, torch.dtype]]) -> None:
        self.taken: list[Node] = []
        self.given: list[Node] = []
        inward: list[Cargo] = []
        outward: list[Cargo] = []
        for i, (geometry, stop, idle, wide) in enumerate(weights):
            if not all(geometry.shard.shape):
                continue
            work = work_of(stop, idle)
            for values, nodes, cargo in ((work.taken, self.taken, inward), (work.given, self.given, outward)):
                for x in values:
                    if shape_of(x, geometry) is not None:
                        shard = geometry.opaque_shard(x.attr) if x.op == "kept" else geometry.shard
                        nodes.append(x)
                        cargo.append(Cargo(i, shard, dtype_of(x, stop, wide)))
        self.exchange = Exchange([geometry for geometry, *_ in weights], mesh, inward, outward)


class Meeting:
    """The stops that the weights on one mesh have after one phase."""

    def __init__(self, mesh: DeviceMesh, stops: dict[Param, Stop], sites: list[Site]) -> None:
        self._mesh, self._stops, self._sites = mesh, stops, sites
        self._route = functools.lru_cache(maxsize=16)(self._find_route)

    def _find_route(self, idle: tuple[Idle, ...]) -> Route:
        tasks = zip((site.task for site in self._sites), idle, strict=True)
        return Route(self._mesh, [(x.geometry, self._stops[x.param], its, wide_dtype(x)) for x, its in tasks])

    def run(self, memory: Memory, contexts: Mapping[Param, Context], renewed: Renewed) -> None:
        route = self._route(tuple(contexts[site.task.param].idle for site in self._sites))
        sources, targets = [], []
        for x, cargo in zip(route.taken, route.exchange.inward, strict=True):
            task, job = site = self._sites[cargo.weight]
            if x.op != "kept":
                sources.append(job.tensor(self._stops[task.param].inputs[x], memory.tensors))
            else:
                sources.append(renewed[task.param, x] if x.args else site.state(x.attr, memory))
        for x, cargo in zip(route.given, route.exchange.outward, strict=True):
            task, job = site = self._sites[cargo.weight]
            if x.op != "kept":
                targets.append(job.tensor(self._stops[task.param].outputs[x], memory.tensors))
            else:
                targets.append(
                    renewed.setdefault((task.param, x), torch.empty_like(site.state(x.attr, memory)))
                )
        if sources:
            route.exchange.run(sources, targets, functools.partial(self._transform, route, contexts))

    def _transform(self, route: Route, contexts: Mapping[Param, Context], wholes: Wholes) -> Wholes:
        owned: dict[Param, Values] = defaultdict(dict)
        by_context: dict[int, dict[Param, Site]] = defaultdict(dict)
        for i, whole in wholes.items():
            site, x = self._sites[route.exchange.inward[i].weight], route.taken[i]
            owned[site.task.param][x] = whole.view(-1, *shape_of(x, site.task.geometry) or ())
            by_context[id(contexts[site.task.param])][site.task.param] = site
        results: dict[tuple[Param, Node], Tensor] = {}
        for sites in by_context.values():
            for batch in batches_of(list(sites.values()), next(iter(wholes.values())).device):
                params = [site.task.param for site in batch]
                stop, context = self._stops[params[0]], contexts[params[0]]
                taken: Values = dict.fromkeys(work_of(stop, context.idle).taken)
                for x in owned[params[0]]:
                    parts = [part for param in params if (part := owned[param][x]) is not None]
                    taken[x] = torch.cat(parts) if len(parts) > 1 else parts[0]
                    counts = list(map(len, parts))
                for x, value in perform(stop, batch[0].task, sum(counts), taken, context).items():
                    if value is not None:
                        results.update(zip(((m, x) for m in params), value.split(counts), strict=True))
        keys = [
            (self._sites[c.weight].task.param, x)
            for x, c in zip(route.given, route.exchange.outward, strict=True)
        ]
        return {i: results[key] for i, key in enumerate(keys) if key in results}


def meetings_of(sites: Sequence[Site]) -> list[tuple[int, Meeting]]:
    """Each with the phase after which it comes."""
    found: dict[tuple[int, DeviceMesh], list[tuple[Site, Stop]]] = defaultdict(list)
    for site in sites:
        assert site.task.geometry.shard.mesh is not None
        for stop in site.task.program.stops:
            found[stop.phase, site.task.geometry.shard.mesh].append((site, stop))
    return [
        (phase, Meeting(mesh, {site.task.param: stop for site, stop in pairs}, [site for site, _ in pairs]))
        for (phase, mesh), pairs in found.items()
    ]


def keep(sites: Sequence[Site], memory: Memory, contexts: Mapping[Param, Context], renewed: Renewed) -> None:
    for site in sites:
        param = site.task.param
        for x in site.task.program.kept:
            if (new := renewed.get((param, source(x, contexts[param].idle)))) is not None:
                site.keep(x.attr, new, memory)
