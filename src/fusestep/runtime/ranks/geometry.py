"""How a tensor's dimensions map to a kernel's axes, and its strides to the kernel's addressing."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...backends.job import stride_fact
from ...formats.noise import Indexing
from ...rule.ir import AXES, BLOCK_SIZE, Buffer, Level
from ...rule.reductions import SIZE_FACTS
from .shards import Shape, Shard, Split, contiguous_strides

View = Literal["stack", "flatten"]


def axes_of(ndim: int, view: View) -> tuple[Level, ...]:
    """The axis that each dimension belongs to. A vector is one row."""
    batch, row, column = AXES
    if ndim < 2:
        return (column,) * ndim
    return (row, *[column] * (ndim - 1)) if view == "flatten" else (*[batch] * (ndim - 2), row, column)


def extents_of(shape: Shape, view: View) -> tuple[int, int, int]:
    pairs = list(zip(shape, axes_of(len(shape), view), strict=True))
    batches, rows, columns = (math.prod(size for size, its in pairs if its == axis) for axis in AXES)
    return batches, rows, columns


def matrix_shape(shape: Shape, view: View) -> Shape:
    """What a call gets of a weight: one matrix of a stack, or else all of it."""
    return shape[-2:] if view == "stack" else shape


def merge_dims(shape: Shape, layouts: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """The fewest dimensions that walk every one of the stride `layouts` in the same order."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in layouts]
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        joins = bool(sizes) and all(
            new[-1] == old[dim] * size for new, old in zip(merged, layouts, strict=True)
        )
        sizes.append(size * sizes.pop() if joins else size)
        for new, old in zip(merged, layouts, strict=True):
            new[len(sizes) - 1 :] = [old[dim]]
    return (sizes, merged) if sizes and all(sizes) else ([1], [[1] for _ in layouts])


@dataclass(frozen=True)
class Geometry:
    """How a kernel sees this rank's shard of a weight: as batches, rows and columns."""

    shard: Shard
    view: View
    complex: bool = False
    by_rows: bool = False  # false if the kernel may take the tensor for one long row
    rule_view: View | None = None  # the rule's own view, where a block format gives the kernel another
    opaque: tuple[tuple[str, Shape], ...] = ()  # the shape of each opaque slot, for one matrix
    picked: tuple[int, int] | None = None  # for a sparse gradient: how many rows, and their length

    @property
    def matrix_view(self) -> View:
        return self.rule_view or self.view

    @property
    def matrix_shape(self) -> Shape:
        return matrix_shape(self.shard.shape, self.matrix_view)

    def opaque_shard(self, name: str) -> Shard:
        """How an opaque slot is split.

        Where a mesh dimension splits a stack between matrices, the slot follows. Where it splits a matrix,
        the slot is split along its own first dimension.
        """
        shard, own = self.shard, dict(self.opaque)[name]
        stacked = len(shard.shape) - len(self.matrix_shape)
        splits = tuple(
            split if split.dim is None or split.dim < stacked else Split(stacked if own else None)
            for split in shard.splits
        )
        shape = (*shard.shape[:stacked], *own)
        return Shard(shape, shard.mesh, splits, "dtensor" if shape and shard.kind != "whole" else "whole")

    def shard_at(self, level: Level) -> Shard:
        """How a call's argument or result is split. The dimensions that it does not vary over have size 1."""
        shard = self.shard
        if level == Level.ELEMENT:
            return shard
        varies = [bool(axis & level) for axis in axes_of(len(shard.shape), self.matrix_view)]
        shape = tuple(size if kept else 1 for size, kept in zip(shard.shape, varies, strict=True))
        splits = tuple(x if x.dim is not None and varies[x.dim] else Split() for x in shard.splits)
        return replace(shard, shape=shape, splits=splits)

    def _real(self, shape: Shape, last: int = 2) -> Shape:
        """With the extra dimension of `view_as_real`, if the weight is complex."""
        return (*shape, last) if self.complex else shape

    @functools.cached_property
    def local_shape(self) -> Shape:
        return self.shard.piece()[1]

    @functools.cached_property
    def without_mesh(self) -> Geometry:
        """The geometry of this rank's piece alone. As a cache key, it keeps no process group alive."""
        return self if self.shard.mesh is None else replace(self, shard=Shard(self.local_shape))

    @functools.cached_property
    def flat_extents(self) -> tuple[int, int, int]:
        return 1, 1, math.prod(self._real(self.local_shape))

    @functools.cached_property
    def extents(self) -> tuple[int, int, int]:
        if self.picked:
            return 1, *self.picked
        return extents_of(self.local_shape, self.view) if self.by_rows else self.flat_extents

    @functools.cached_property
    def _index(self) -> tuple[int, list[int], list[int]]:
        """The offset, sizes and strides that give each local element its index in the whole tensor."""
        strides = contiguous_strides(self._real(self.shard.shape))
        offset = sum(map(int.__mul__, self._real(self.shard.piece()[0], 0), strides))
        sizes, (merged,) = merge_dims(self._real(self.local_shape), [strides])
        return offset, sizes, merged

    @functools.cached_property
    def indexing(self) -> Indexing:
        offset, sizes, strides = self._index
        batches, rows, columns = self.extents
        multiples = [offset, *sizes[1:][-1:], *strides[:-1], columns if batches * rows > 1 else 0]
        aligned = strides[-1] == 1 and not any(each % BLOCK_SIZE for each in multiples)
        return Indexing(len(sizes), aligned, self.picked is not None)

    @functools.cached_property
    def facts(self) -> dict[str, int]:
        offset, sizes, strides = self._index
        facts = dict(zip(SIZE_FACTS, extents_of(self._real(self.shard.shape), self.matrix_view), strict=True))
        for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            facts |= {f"index_size{dim}": size, f"index_stride{dim}": stride}
        return facts | {"index_offset": offset, "picked_columns": self.extents[2]}

    def addressing(
        self, strides: Mapping[Buffer, Shape], any_order: bool, rows_only: bool
    ) -> tuple[int, dict[str, int]]:
        """A job's `ndim` and stride facts.

        Tensors that share a dense layout are walked in memory order if `any_order`, or if the program is
        `rows_only` (it ignores the order within a row) and each row is in one piece.
        """
        shape = self._real(self.local_shape)
        layouts = [
            self._real(tuple(2 * s for s in each), 1) if self.complex else each for each in strides.values()
        ]
        order = list(range(len(shape)))
        if any_order or rows_only:
            fixed = 0 if any_order else axes_of(len(shape), self.view).index(AXES[2])
            order[fixed:] = sorted(order[fixed:], key=lambda dim: -layouts[0][dim])
        sizes, merged = merge_dims(
            tuple(shape[d] for d in order), [tuple(x[d] for d in order) for x in layouts]
        )
        if all(each == [1] for each in merged):
            return 0, {}
        facts = {f"size{dim}": size for dim, size in enumerate(sizes)}
        for buffer, layout in zip(strides, merged, strict=True):
            facts.update((stride_fact(buffer, dim), stride) for dim, stride in enumerate(layout))
        return len(sizes), facts

    def state_shard(self, buffer: Buffer, keepdim: bool = False) -> Shard:
        """The shape and split of the state tensor behind a buffer."""
        shape = self.shard.shape
        if buffer.name in dict(self.opaque):
            return self.opaque_shard(buffer.name)
        if buffer.level == Level.BLOCK or buffer.storage == "u4":
            rows = shape[:1] if len(shape) > 1 else ()  # a vector is one row
            blocks = -(-math.prod(shape[len(rows) :]) // BLOCK_SIZE)
            width = blocks * BLOCK_SIZE // 2 if buffer.storage == "u4" else blocks
            return self.shard.derive((*rows, width), {0: 0, 1: 1})
        kept = [dim for dim, axis in enumerate(axes_of(len(shape), self.view)) if axis & buffer.level]
        if keepdim and buffer.level:
            sizes = tuple(size if dim in kept else 1 for dim, size in enumerate(shape))
            return self.shard.derive(sizes, {dim: dim for dim in kept})
        return self.shard.derive(tuple(shape[dim] for dim in kept), {dim: i for i, dim in enumerate(kept)})

    @property
    def whole_matrices(self) -> tuple[int, int, int] | None:
        """The whole tensor's extents, if ranks split only its outermost axis; otherwise None."""
        extents, axes = extents_of(self.shard.shape, self.view), axes_of(len(self.shard.shape), self.view)
        outermost = AXES[0] if extents[0] > 1 else AXES[1]
        return extents if all(x.dim is None or axes[x.dim] == outermost for x in self.shard.splits) else None

    def cuts_a_block(self) -> bool:
        """Whether some rank's piece would not be whole blocks. Every rank gives the same answer."""
        shard = self.shard
        if len(shard.shape) == 1:
            return shard.pieces > 1 and shard.shape[0] % (shard.pieces * BLOCK_SIZE) != 0
        for axis, split in enumerate(shard.splits):
            assert shard.mesh is not None
            if split.dim and shard.mesh.size(axis) > 1:
                ranks = math.prod(
                    shard.mesh.size(i) for i, other in enumerate(shard.splits) if other.dim == 1
                )
                run = -(-shard.shape[1] // ranks) * math.prod(shard.shape[2:])
                blocks = -(-math.prod(shard.shape[1:]) // BLOCK_SIZE)
                uneven_twice = shard.shape[1] % ranks and ranks != shard.mesh.size(axis)
                if split.dim > 1 or uneven_twice or run * ranks != blocks * BLOCK_SIZE or blocks % ranks:
                    return True
        return False
