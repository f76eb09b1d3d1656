"""Brings the pieces of each of Muon's matrices to one rank, and takes the results back.

Pieces travel along one dimension of the mesh at a time, so the mesh's own process groups are enough.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...rule.ir import Level
from . import collectives
from .collectives import RankGroup
from .geometry import Geometry, axes_of, extents_of
from .shards import Shape, Shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

ITEM_BYTES = torch.bfloat16.itemsize


class Piece(NamedTuple):
    matrix: int
    offset: Shape
    shape: Shape


@dataclass(frozen=True)
class Hop:
    """One all-to-all: the pieces for each rank of a group, and those from each."""

    ranks: RankGroup
    sent: list[list[Piece]]
    received: list[list[Piece]]

    @classmethod
    def empty(cls, ranks: RankGroup) -> Hop:
        return cls(ranks, [[] for _ in range(ranks.size)], [[] for _ in range(ranks.size)])

    def sizes(self) -> list[list[int]]:
        """The bytes for each rank, and from each."""
        return [
            [ITEM_BYTES * sum(math.prod(piece.shape) for piece in pieces) for pieces in side]
            for side in (self.sent, self.received)
        ]

    def run(self, held: dict[Piece, Tensor], like: Tensor) -> None:
        sent_sizes, received_sizes = self.sizes()
        sent = torch.cat([like[:0], *(held[piece] for piece in itertools.chain(*self.sent))])
        received = like.new_empty(sum(received_sizes) // ITEM_BYTES)
        dist.all_to_all_single(
            received.view(torch.uint8),
            sent.view(torch.uint8),
            received_sizes,
            sent_sizes,
            self.ranks.process_group,
        )
        if pieces := list(itertools.chain(*self.received)):
            held.update(zip(pieces, received.split([math.prod(x.shape) for x in pieces]), strict=True))


@dataclass
class _Round:
    """Matrices that travel together. It gives no rank more than a bucket of them, or else only one."""

    inward: dict[int, Hop] = field(default_factory=dict)  # by the mesh's dimension
    outward: dict[int, Hop] = field(default_factory=dict)
    mine: list[Piece] = field(default_factory=list)
    owned: list[list[Piece]] = field(default_factory=list)

    def hops(self) -> list[list[Hop]]:
        # A mesh's last dimension has the fastest links.
        return [
            [self.inward[axis] for axis in sorted(self.inward, reverse=True)],
            [self.outward[axis] for axis in sorted(self.outward)],
        ]


def _shared_axes(geometry: Geometry, mesh: DeviceMesh) -> tuple[int, ...]:
    """The mesh's dimensions, last first, but for those that split a stack between whole matrices."""
    shard = geometry.shard
    axes = axes_of(len(shard.shape), geometry.view)
    return tuple(
        axis
        for axis, cut in reversed(list(enumerate(shard.cuts)))
        if mesh.size(axis) > 1 and (cut.dim is None or axes[cut.dim] != Level.BATCH_AXIS)
    )


def _assign(geometries: dict[int, Geometry], ranks: int) -> Iterator[tuple[int, int, int]]:
    """Each matrix, its owner and its round. The costliest one left goes to the rank with the least work."""
    extents = {i: extents_of(each.shard.shape, each.view) for i, each in geometries.items()}
    costs = {i: math.prod(each) * min(each[1:]) for i, each in extents.items()}
    loads, rounds, filled = [0] * ranks, [0] * ranks, [0] * ranks
    for i in sorted(costs, key=costs.__getitem__, reverse=True):
        owner, size = loads.index(min(loads)), ITEM_BYTES * math.prod(extents[i])
        if filled[owner] and filled[owner] + size > collectives.BUCKET_BYTES:
            rounds[owner], filled[owner] = rounds[owner] + 1, 0
        loads[owner] += costs[i]
        filled[owner] += size
        yield i, owner, rounds[owner]


def _moved(place: Shape, axis: int, to: int) -> Shape:
    return (*place[:axis], to, *place[axis + 1 :])


class Exchange:
    """The routes of some matrices on one mesh. Every rank works out the same owners by itself."""

    def __init__(self, geometries: Sequence[Geometry], mesh: DeviceMesh) -> None:
        self._here = tuple(mesh.get_coordinate() or ())
        self._groups = [RankGroup.of(mesh, axis) for axis in range(mesh.ndim)]
        alike: dict[tuple[int, ...], dict[int, Geometry]] = defaultdict(dict)
        for i, geometry in enumerate(geometries):
            alike[_shared_axes(geometry, mesh)][i] = geometry
        rounds: dict[tuple[tuple[int, ...], int], _Round] = defaultdict(_Round)
        for axes, members in alike.items():
            # The first dimension varies fastest, so that few matrices still spread over all nodes.
            places = list(itertools.product(*(range(mesh.size(axis)) for axis in axes)))
            for i, owner, number in _assign(members, len(places)):
                self._route(rounds[axes, number], i, members[i].shard, axes, places[owner])
        self._rounds = list(rounds.values())

    def _pieces(self, i: int, shard: Shard, axes: Sequence[int], place: Shape) -> list[Piece]:
        """What the rank at `place` holds once it has gathered along `axes`."""
        places = [place]
        for axis in axes:
            if shard.cuts[axis].dim is not None:
                places = [_moved(at, axis, to) for at in places for to in range(self._groups[axis].size)]
        return [piece for at in places if all((piece := Piece(i, *shard.piece(at))).shape)]

    def _route(self, turn: _Round, i: int, shard: Shard, axes: tuple[int, ...], owner: Shape) -> None:
        here, holds = self._here, True
        turn.mine += self._pieces(i, shard, (), here)
        for depth, (axis, target) in enumerate(zip(axes, owner, strict=True)):
            ranks, split = self._groups[axis], shard.cuts[axis].dim is not None
            # A replica has nothing to send in.
            for hops in (turn.outward, turn.inward) if split else (turn.outward,):
                if axis not in hops:
                    hops[axis] = Hop.empty(ranks)
            if holds:
                pieces = self._pieces(i, shard, axes[:depth], here)
                turn.outward[axis].received[target] += pieces
                if split:
                    turn.inward[axis].sent[target] += pieces
            holds = holds and here[axis] == target
            for rank in range(ranks.size) if holds else ():
                pieces = self._pieces(i, shard, axes[:depth], _moved(here, axis, rank))
                turn.outward[axis].sent[rank] += pieces
                if split:
                    turn.inward[axis].received[rank] += pieces
        if holds and (pieces := self._pieces(i, shard, axes, here)):
            turn.owned.append(pieces)

    def hops(self) -> list[Hop]:
        return [hop for turn in self._rounds for hop in itertools.chain(*turn.hops())]

    def run(self, values: Sequence[Tensor], transform: Callable[[int, Tensor], None]) -> None:
        """Replaces each matrix's flat piece, in `values`, by its piece of the result.

        `transform(i, whole)` changes matrix i in place, on its owner.
        """
        like = values[0].new_empty(0, device=self._groups[0].device_for(values[0].device))
        for turn in self._rounds:
            inward, outward = turn.hops()
            held = {piece: values[piece.matrix].to(like.device) for piece in turn.mine}
            for hop in inward:
                hop.run(held, like)
            for pieces in turn.owned:
                whole, parts = _assemble(pieces, like)
                for piece, part in zip(pieces, parts, strict=True):
                    part.copy_(held[piece].view(piece.shape))
                transform(pieces[0].matrix, whole)
                held.update(zip(pieces, map(torch.flatten, parts), strict=True))
            for hop in outward:
                hop.run(held, like)
            for piece in turn.mine:
                values[piece.matrix].copy_(held[piece])


def _assemble(pieces: Sequence[Piece], like: Tensor) -> tuple[Tensor, list[Tensor]]:
    """An empty tensor that the pieces fill, and each one's place in it."""
    dims = range(len(pieces[0].shape))
    starts = [min(piece.offset[dim] for piece in pieces) for dim in dims]
    whole = like.new_empty([max(x.offset[dim] + x.shape[dim] for x in pieces) - starts[dim] for dim in dims])
    strides = whole.stride()
    return whole, [
        whole.as_strided(x.shape, strides, sum((x.offset[dim] - starts[dim]) * strides[dim] for dim in dims))
        for x in pieces
    ]
