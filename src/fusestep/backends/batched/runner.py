"""Runs the code of one pass on one tile."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...rule.ir import AXES, Buffer, Level
from ..job import Job
from .code import code_of
from .emitter import Position, Skip
from .passes import TABLE_ROLES, TiledPass, Variant
from .tables import Tables
from .tiles import Bucket, Tile
from .views import TileView
from .workspace import Workspace


def _joined(axes: list[Level]) -> Level:
    return functools.reduce(operator.or_, axes, Level.TENSOR)


def _variant(level: Level, tile: Tile, jobs: Sequence[Job]) -> Variant:
    padded, continued = [], []
    for i, axis in enumerate(AXES):
        if axis & level and any(job.extents[i] < tile.origin[i] + tile.extents[i] for job in jobs):
            padded.append(axis)
        if tile.origin[i]:
            continued.append(axis)
    return Variant(_joined(padded), _joined(continued), tile.blocks)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Also between devices, where each copy is complete when it returns."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class TileRunner:
    def __init__(
        self,
        tiled: TiledPass,
        skippable: bool,
        bucket: Bucket,
        tile: Tile,
        jobs: Sequence[Job],
        tables: Tables,
        workspace: Workspace,
    ) -> None:
        """`jobs` are those of the bucket."""
        self._code = code_of(tiled, _variant(tiled.pass_.level, tile, jobs), skippable, tables.widest)
        offloaded = any(job.offloaded for job in jobs)
        self._copy = _copy_each if offloaded else _torch.foreach("copy_", 'backend="torch"')
        frame = workspace.frame(self._code, tile)
        self._tensors: list[Any] = [frame.tensors.get(i) for i in range(len(self._code.operands))]
        self._flag: int | None = None
        self._positions: list[tuple[int, Tensor]] = []
        self._views: dict[Buffer, tuple[TileView, list[int]]] = {}  # each with its operands
        for i, (place, dtype, _) in enumerate(self._code.operands):
            if isinstance(place, Skip):
                self._flag = i
            elif isinstance(place, Position):
                self._positions.append((tile.start(place.axis), self._tensors[i].view(-1)))
            elif isinstance(place, Buffer) and place.role in TABLE_ROLES:
                self._tensors[i] = _as(tables.view(place, bucket, tile), dtype)
            elif isinstance(place, Buffer):
                if place not in self._views:
                    self._views[place] = TileView(place, tile, jobs, frame.memory[place]), []
                self._views[place][1].append(i)

    def run(
        self, present: Sequence[int], tensors_of: Callable[[Buffer], list[Tensor]], skip: Tensor | None
    ) -> None:
        """`tensors_of` gives a buffer's tensor for each job in `present`. Other jobs are not written back."""
        code, tensors = self._code, self._tensors.copy()
        if self._flag is not None:
            tensors[self._flag] = skip
        for start, indices in self._positions:
            torch.arange(start, start + len(indices), device=indices.device, out=indices)
        outgoing = []
        for buffer, (tile_view, operands) in self._views.items():
            outside = tensors_of(buffer)
            if (view := tile_view.in_place(outside[0])) is not None:
                for i in operands:
                    tensors[i] = _as(view, code.operands[i].dtype)
                continue
            inside, outside = tile_view.copies(present, outside)
            if buffer in code.loads:
                self._copy(inside, outside)
            if buffer in code.stores:
                outgoing.append((outside, inside))
        for function, args, out in code.calls:
            function(*[tensors[i] for i in args], out=tensors[out])
        for outside, inside in outgoing:
            self._copy(outside, inside)
