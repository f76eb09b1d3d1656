"""A sweep: one stage's code on one tile."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...rule.ir import AXES, Buffer, Level
from ..job import Job
from .calls import Position, Skip
from .code import code_of
from .stages import TABLE_ROLES, Stage, Variant
from .tables import Tables
from .tiles import Bucket, Tile
from .windows import Window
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


class Sweep:
    def __init__(
        self,
        stage: Stage,
        guarded: bool,
        bucket: Bucket,
        tile: Tile,
        jobs: Sequence[Job],
        tables: Tables,
        workspace: Workspace,
    ) -> None:
        """`jobs` are the bucket's."""
        self._code = code_of(stage, _variant(stage.pass_.level, tile, jobs), guarded, tables.widest)
        self._copy = _torch.foreach("copy_", 'backend="torch"')
        frame = workspace.frame(self._code, tile)
        self._tensors: list[Any] = [frame.tensors.get(i) for i in range(len(self._code.operands))]
        self._flag: int | None = None
        self._positions: list[tuple[int, Tensor]] = []
        self._windows: dict[Buffer, tuple[Window, list[int]]] = {}  # each with its operands
        for i, (place, dtype, _) in enumerate(self._code.operands):
            if isinstance(place, Skip):
                self._flag = i
            elif isinstance(place, Position):
                self._positions.append((tile.start(place.axis), self._tensors[i].view(-1)))
            elif isinstance(place, Buffer) and place.role in TABLE_ROLES:
                self._tensors[i] = _as(tables.view(place, bucket, tile), dtype)
            elif isinstance(place, Buffer):
                if place not in self._windows:
                    self._windows[place] = Window(place, tile, jobs, frame.memory[place]), []
                self._windows[place][1].append(i)

    def run(
        self, present: Sequence[int], tensors_of: Callable[[Buffer], list[Tensor]], skip: Tensor | None
    ) -> None:
        """`tensors_of` gives a buffer of each job that is present. The others' values are dropped."""
        code, tensors = self._code, self._tensors.copy()
        if self._flag is not None:
            tensors[self._flag] = skip
        for start, indices in self._positions:
            torch.arange(start, start + len(indices), device=indices.device, out=indices)
        outgoing = []
        for buffer, (window, operands) in self._windows.items():
            theirs = tensors_of(buffer)
            if (view := window.in_place(theirs[0])) is not None:
                for i in operands:
                    tensors[i] = _as(view, code.operands[i].dtype)
                continue
            ours, theirs = window.copies(present, theirs)
            if buffer in code.loads:
                self._copy(ours, theirs)
            if buffer in code.stores:
                outgoing.append((theirs, ours))
        for function, args, out in code.calls:
            function(*[tensors[i] for i in args], out=tensors[out])
        for theirs, ours in outgoing:
            self._copy(theirs, ours)
