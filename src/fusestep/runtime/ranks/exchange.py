"""Gathers each sharded matrix on one rank, its owner, and scatters the owner's results back.

Pieces move by all-to-all along one mesh dimension at a time, so the mesh's own process groups are enough.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import NamedTuple

from ...rule.ir import Level
from . import collectives
from .collectives import RankGroup
from .geometry import Geometry, axes_of, extents_of
from .shards import Shape, Shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Key = TypeVar("Key")
Tensors = dict[int, dict[Key, Tensor]]  # by weight, then by key


class Transfer(NamedTuple, Generic[Key]):
    """A sharded tensor that is gathered on a weight's owner, or scattered from it."""

    weight: int
    key: Key  # the caller's name for it
    shard: Shard
    dtype: torch.dtype


class Piece(NamedTuple):
    """One rank's part of a transfer."""

    transfer: int
    offset: Shape
    shape: Shape
    nbytes: int


@dataclass(frozen=True)
class AllToAll:
    """One collective: the pieces that this rank sends to each rank of a group, and receives from each."""

    ranks: RankGroup
    sent: list[list[Piece]]
    received: list[list[Piece]]

    @classmethod
    def empty(cls, ranks: RankGroup) -> AllToAll:
        return cls(ranks, [[] for _ in range(ranks.size)], [[] for _ in range(ranks.size)])

    @property
    def sent_bytes(self) -> list[int]:
        return [sum(x.nbytes for x in pieces) for pieces in self.sent]

    def run(self, held: dict[Piece, Tensor], device: torch.device) -> None:
        """Sends from `held`, which has each piece's bytes, and adds to it what arrives."""
        received_bytes = [sum(x.nbytes for x in pieces) for pieces in self.received]
        received = torch.empty(sum(received_bytes), dtype=torch.uint8, device=device)
        sent = torch.cat([received[:0], *(held[piece] for piece in itertools.chain(*self.sent))])
        dist.all_to_all_single(received, sent, received_bytes, self.sent_bytes, self.ranks.process_group)
        if pieces := list(itertools.chain(*self.received)):
            held.update(zip(pieces, received.split([x.nbytes for x in pieces]), strict=True))


@dataclass
class _Direction:
    """This rank's part in a gather or in a scatter."""

    scatters: bool
    by_axis: dict[int, AllToAll] = field(default_factory=dict)
    local: list[Piece] = field(default_factory=list)  # this rank's own pieces
    owned: dict[int, list[Piece]] = field(default_factory=dict)  # all pieces of the transfers that it owns

    def all_to_alls(self) -> list[AllToAll]:
        # A mesh's last dimension has the fastest links, so a gather starts there and a scatter ends there.
        return [self.by_axis[axis] for axis in sorted(self.by_axis, reverse=not self.scatters)]


class _Round(NamedTuple):
    """Weights that travel together. No rank owns more than `BUCKET_BYTES` of them, unless it owns one."""

    gather: _Direction
    scatter: _Direction


def _shared_axes(geometry: Geometry, mesh: DeviceMesh) -> tuple[int, ...]:
    """The mesh dimensions, last first, along which ranks hold parts or replicas of the same matrices."""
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
    """Each weight, its owner and its round. The costliest one left goes to the rank with the least work."""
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


def _moved(coordinate: Shape, axis: int, to: int) -> Shape:
    return (*coordinate[:axis], to, *coordinate[axis + 1 :])


class Exchange(Generic[Key]):
    """The all-to-alls for some weights on one mesh. Every rank works out the same owners by itself."""

    def __init__(
        self,
        geometries: Sequence[Geometry],
        mesh: DeviceMesh,
        gathered: Sequence[Transfer[Key]],
        scattered: Sequence[Transfer[Key]],
    ) -> None:
        self._here = tuple(mesh.get_coordinate() or ())
        self._groups = [RankGroup.of(mesh, axis) for axis in range(mesh.ndim)]
        self._transfers = [*gathered, *scattered]
        sizes: Counter[int] = Counter()
        for each in gathered:
            sizes[each.weight] += math.prod(each.shard.shape) * each.dtype.itemsize
        alike: dict[tuple[int, ...], dict[int, Geometry]] = defaultdict(dict)
        for i, geometry in enumerate(geometries):
            alike[_shared_axes(geometry, mesh)][i] = geometry
        rounds: dict[object, _Round] = defaultdict(lambda: _Round(_Direction(False), _Direction(True)))
        routes = {}
        for axes, weights in alike.items():
            # The first dimension varies fastest, so that a few matrices already reach all nodes.
            owners = list(itertools.product(*(range(mesh.size(axis)) for axis in axes)))
            for i, owner, number in _assign(weights, sizes, len(owners)):
                routes[i] = rounds[axes, number], axes, owners[owner]
        for i, each in enumerate(self._transfers):
            round_, axes, coordinate = routes[each.weight]
            self._route(round_.gather if i < len(gathered) else round_.scatter, i, axes, coordinate)
        self._rounds = list(rounds.values())

    def _pieces(self, i: int, axes: Sequence[int], coordinate: Shape) -> list[Piece]:
        """What the rank at `coordinate` holds of a transfer, once it has gathered along `axes`."""
        _, _, shard, dtype = self._transfers[i]
        holders = [coordinate]
        for axis in axes:
            if shard.splits[axis].dim is not None:
                holders = [_moved(at, axis, to) for at in holders for to in range(self._groups[axis].size)]
        pieces = map(shard.piece, holders)
        return [Piece(i, at, shape, math.prod(shape) * dtype.itemsize) for at, shape in pieces if all(shape)]

    def _route(self, direction: _Direction, i: int, axes: tuple[int, ...], owner: Shape) -> None:
        """Follows a transfer to its owner, one mesh dimension at a time. A scatter is a gather reversed."""
        here, splits = self._here, self._transfers[i].shard.splits
        direction.local += self._pieces(i, (), here)
        holds = True  # whether the transfer still passes through this rank
        for depth, (axis, target) in enumerate(zip(axes, owner, strict=True)):
            ranks, gathers = self._groups[axis], holds and here[axis] == target
            if direction.scatters or splits[axis].dim is not None:  # replicas have nothing to gather
                if axis not in direction.by_axis:
                    direction.by_axis[axis] = AllToAll.empty(ranks)
                with_owner, with_others = direction.by_axis[axis].sent, direction.by_axis[axis].received
                if direction.scatters:
                    with_owner, with_others = with_others, with_owner
                if holds:
                    with_owner[target] += self._pieces(i, axes[:depth], here)
                if gathers:
                    for rank in range(ranks.size):
                        with_others[rank] += self._pieces(i, axes[:depth], _moved(here, axis, rank))
            holds = gathers
        if holds and (pieces := self._pieces(i, axes, here)):
            direction.owned[i] = pieces

    def all_to_alls(self) -> list[AllToAll]:
        return [each for round_ in self._rounds for direction in round_ for each in direction.all_to_alls()]

    def device_for(self, device: torch.device) -> torch.device:
        return self._groups[0].device_for(device)

    def run(
        self,
        read: Callable[[int, Key], Tensor],
        compute: Callable[[Tensors[Key]], Tensors[Key]],
        device: torch.device,
    ) -> Iterator[tuple[int, Key, Tensor]]:
        """Yields this rank's piece of each scattered tensor, with its weight and key.

        `read` gives this rank's piece of a gathered tensor. `compute` turns the gathered tensors into the
        scattered ones, for the weights that this rank owns in a round.
        """
        for gather, scatter in self._rounds:
            wholes: Tensors[Key] = {self._transfers[i].weight: {} for i in (*gather.owned, *scatter.owned)}
            for (weight, key, *_), whole in self._gather(gather, read, device):
                wholes[weight][key] = whole
            yield from self._scatter(scatter, compute(wholes), device)

    def _gather(
        self, gather: _Direction, read: Callable[[int, Key], Tensor], device: torch.device
    ) -> Iterator[tuple[Transfer[Key], Tensor]]:
        held = {}
        for piece in gather.local:
            weight, key, *_ = self._transfers[piece.transfer]
            held[piece] = _bytes(read(weight, key)).to(device)
        for each in gather.all_to_alls():
            each.run(held, device)
        for i, pieces in gather.owned.items():
            whole = torch.empty(_bounds(pieces)[1], dtype=self._transfers[i].dtype, device=device)
            for piece, part in zip(pieces, _parts(pieces, whole), strict=True):
                part.copy_(_typed(held[piece], whole.dtype, piece.shape))
            yield self._transfers[i], whole

    def _scatter(
        self, scatter: _Direction, results: Tensors[Key], device: torch.device
    ) -> Iterator[tuple[int, Key, Tensor]]:
        held: dict[Piece, Tensor] = {}
        for i, pieces in scatter.owned.items():
            weight, key, *_ = self._transfers[i]
            whole = results[weight][key].reshape(_bounds(pieces)[1])
            held.update(zip(pieces, map(_bytes, _parts(pieces, whole)), strict=True))
        for each in scatter.all_to_alls():
            each.run(held, device)
        for piece in scatter.local:
            weight, key, _, dtype = self._transfers[piece.transfer]
            yield weight, key, _typed(held[piece], dtype, piece.shape)


def _bytes(x: Tensor) -> Tensor:
    flat = x.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride


def _typed(raw: Tensor, dtype: torch.dtype, shape: Shape) -> Tensor:
    aligned = raw.clone() if raw.storage_offset() % dtype.itemsize else raw
    return aligned.view(dtype).view(shape)


def _bounds(pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
    """The offset and shape of the tensor that the pieces fill."""
    dims = range(len(pieces[0].shape))
    starts = [min(piece.offset[dim] for piece in pieces) for dim in dims]
    return starts, [max(x.offset[dim] + x.shape[dim] for x in pieces) - starts[dim] for dim in dims]


def _parts(pieces: Sequence[Piece], whole: Tensor) -> list[Tensor]:
    """Each piece's view of the tensor that they fill."""
    starts = _bounds(pieces)[0]
    corners = ([at - start for at, start in zip(x.offset, starts, strict=True)] for x in pieces)
    return [
        whole[tuple(slice(at, at + size) for at, size in zip(corner, x.shape, strict=True))]
        for x, corner in zip(pieces, corners, strict=True)
    ]
