"""Brings the pieces of each matrix that a call needs whole to one rank, and takes the results back.

Pieces travel along one dimension of the mesh at a time, so the mesh's own process groups are enough.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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


class Cargo(NamedTuple):
    """A tensor that goes to a weight's owner, or comes back from it."""

    weight: int
    shard: Shard
    dtype: torch.dtype


class Piece(NamedTuple):
    cargo: int
    offset: Shape
    shape: Shape
    size: int  # in bytes


Wholes = dict[int, Tensor]  # by cargo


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
        return [[sum(x.size for x in pieces) for pieces in side] for side in (self.sent, self.received)]

    def run(self, held: dict[Piece, Tensor], like: Tensor) -> None:
        sent_sizes, received_sizes = self.sizes()
        sent = torch.cat([like[:0], *(held[piece] for piece in itertools.chain(*self.sent))])
        received = like.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.ranks.process_group)
        if pieces := list(itertools.chain(*self.received)):
            held.update(zip(pieces, received.split([x.size for x in pieces]), strict=True))


@dataclass
class _Way:
    """How some cargo travels in one direction."""

    by_axis: dict[int, Hop] = field(default_factory=dict)
    mine: list[Piece] = field(default_factory=list)
    owned: list[list[Piece]] = field(default_factory=list)


@dataclass
class _Round:
    """Weights that travel together. It gives no rank more than a bucket of them, or else only one."""

    inward: _Way = field(default_factory=_Way)
    outward: _Way = field(default_factory=_Way)

    def hops(self) -> list[list[Hop]]:
        # A mesh's last dimension has the fastest links.
        return [
            [self.inward.by_axis[axis] for axis in sorted(self.inward.by_axis, reverse=True)],
            [self.outward.by_axis[axis] for axis in sorted(self.outward.by_axis)],
        ]


def _shared_axes(geometry: Geometry, mesh: DeviceMesh) -> tuple[int, ...]:
    """The mesh's dimensions, last first, but for those that split a stack between whole matrices."""
    shard = geometry.shard
    axes = axes_of(len(shard.shape), geometry.matrix_view)
    return tuple(
        axis
        for axis, split in reversed(list(enumerate(shard.splits)))
        if mesh.size(axis) > 1 and (split.dim is None or axes[split.dim] != Level.BATCH_AXIS)
    )


def _assign(
    geometries: dict[int, Geometry], sizes: Mapping[int, int], ranks: int
) -> Iterator[tuple[int, int, int]]:
    """Each matrix, its owner and its round. The costliest one left goes to the rank with the least work."""
    extents = {i: extents_of(each.shard.shape, each.matrix_view) for i, each in geometries.items()}
    costs = {i: math.prod(each) * min(each[1:]) for i, each in extents.items()}
    loads, rounds, filled = [0] * ranks, [0] * ranks, [0] * ranks
    for i in sorted(costs, key=costs.__getitem__, reverse=True):
        owner, size = loads.index(min(loads)), sizes[i]
        if filled[owner] and filled[owner] + size > collectives.BUCKET_BYTES:
            rounds[owner], filled[owner] = rounds[owner] + 1, 0
        loads[owner] += costs[i]
        filled[owner] += size
        yield i, owner, rounds[owner]


def _moved(place: Shape, axis: int, to: int) -> Shape:
    return (*place[:axis], to, *place[axis + 1 :])


class Exchange:
    """The routes of some weights' cargo on one mesh. Every rank works out the same owners by itself."""

    def __init__(
        self,
        geometries: Sequence[Geometry],
        mesh: DeviceMesh,
        inward: Sequence[Cargo],
        outward: Sequence[Cargo],
    ) -> None:
        self._here = tuple(mesh.get_coordinate() or ())
        self._groups = [RankGroup.of(mesh, axis) for axis in range(mesh.ndim)]
        self.inward, self.outward = inward, outward
        sizes: Counter[int] = Counter()
        for cargo in inward:
            sizes[cargo.weight] += math.prod(cargo.shard.shape) * cargo.dtype.itemsize
        alike: dict[tuple[int, ...], dict[int, Geometry]] = defaultdict(dict)
        for i, geometry in enumerate(geometries):
            alike[_shared_axes(geometry, mesh)][i] = geometry
        rounds: dict[tuple[tuple[int, ...], int], _Round] = defaultdict(_Round)
        routes = {}
        for axes, params in alike.items():
            # The first dimension varies fastest, so that few matrices still spread over all nodes.
            places = list(itertools.product(*(range(mesh.size(axis)) for axis in axes)))
            for i, owner, number in _assign(params, sizes, len(places)):
                routes[i] = rounds[axes, number], axes, places[owner]
        for back, cargoes in ((False, inward), (True, outward)):
            for i, cargo in enumerate(cargoes):
                turn, axes, place = routes[cargo.weight]
                self._route(turn.outward if back else turn.inward, back, i, cargo, axes, place)
        self._rounds = list(rounds.values())

    def _pieces(self, i: int, cargo: Cargo, axes: Sequence[int], place: Shape) -> list[Piece]:
        """What the rank at `place` holds once it has gathered along `axes`."""
        places = [place]
        for axis in axes:
            if cargo.shard.splits[axis].dim is not None:
                places = [_moved(at, axis, to) for at in places for to in range(self._groups[axis].size)]
        pieces = map(cargo.shard.piece, places)
        return [
            Piece(i, at, shape, math.prod(shape) * cargo.dtype.itemsize) for at, shape in pieces if all(shape)
        ]

    def _route(
        self, way: _Way, back: bool, i: int, cargo: Cargo, axes: tuple[int, ...], owner: Shape
    ) -> None:
        here, holds = self._here, True
        way.mine += self._pieces(i, cargo, (), here)
        for depth, (axis, target) in enumerate(zip(axes, owner, strict=True)):
            ranks, gathers = self._groups[axis], holds and here[axis] == target
            if back or cargo.shard.splits[axis].dim is not None:  # a replica has nothing to send in
                if axis not in way.by_axis:
                    way.by_axis[axis] = Hop.empty(ranks)
                hop = way.by_axis[axis]
                with_owner, with_others = (hop.received, hop.sent) if back else (hop.sent, hop.received)
                if holds:
                    with_owner[target] += self._pieces(i, cargo, axes[:depth], here)
                if gathers:
                    for rank in range(ranks.size):
                        with_others[rank] += self._pieces(i, cargo, axes[:depth], _moved(here, axis, rank))
            holds = gathers
        if holds and (pieces := self._pieces(i, cargo, axes, here)):
            way.owned.append(pieces)

    def hops(self) -> list[Hop]:
        return [hop for turn in self._rounds for hop in itertools.chain(*turn.hops())]

    def run(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], transform: Callable[[Wholes], Wholes]
    ) -> None:
        """Takes this rank's contiguous piece of each inward cargo, and fills in that of each outward one.

        `transform` makes the one from the other, for the weights that this rank owns in a round.
        """
        device = self._groups[0].device_for([*sources, *targets][0].device)
        like = torch.empty(0, dtype=torch.uint8, device=device)
        for turn in self._rounds:
            inward, outward = turn.hops()
            held = {piece: _bytes(sources[piece.cargo]).to(device) for piece in turn.inward.mine}
            for hop in inward:
                hop.run(held, like)
            wholes = {}
            for pieces in turn.inward.owned:
                dtype = self.inward[pieces[0].cargo].dtype
                whole = wholes[pieces[0].cargo] = like.new_empty(_bounds(pieces)[1], dtype=dtype)
                for piece, part in zip(pieces, _parts(pieces, whole), strict=True):
                    part.copy_(_typed(held[piece], dtype).view(piece.shape))
            results, held = transform(wholes), {}
            for pieces in turn.outward.owned:
                whole = results[pieces[0].cargo].reshape(_bounds(pieces)[1])
                held.update(zip(pieces, map(_bytes, _parts(pieces, whole)), strict=True))
            for hop in outward:
                hop.run(held, like)
            for piece in turn.outward.mine:
                _bytes(targets[piece.cargo]).copy_(held[piece])


def _bytes(x: Tensor) -> Tensor:
    flat = x.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


def _typed(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return (raw.clone() if raw.storage_offset() % dtype.itemsize else raw).view(dtype)


def _bounds(pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
    """The offset and shape of the tensor that the pieces fill."""
    dims = range(len(pieces[0].shape))
    starts = [min(piece.offset[dim] for piece in pieces) for dim in dims]
    return starts, [max(x.offset[dim] + x.shape[dim] for x in pieces) - starts[dim] for dim in dims]


def _parts(pieces: Sequence[Piece], whole: Tensor) -> list[Tensor]:
    starts = _bounds(pieces)[0]
    corners = ([at - start for at, start in zip(x.offset, starts, strict=True)] for x in pieces)
    return [
        whole[tuple(slice(at, at + size) for at, size in zip(corner, x.shape, strict=True))]
        for x, corner in zip(pieces, corners, strict=True)
    ]
