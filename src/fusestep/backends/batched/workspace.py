"""The memory that tiles are computed in. Launchers share it, so it does not grow with their number."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...rule.ir import Buffer
from ..transfer import capturing
from .code import Code
from .emitter import Constant, Operand, Place, Skip
from .passes import TABLE_ROLES
from .tiles import Tile

_LEAST_BYTES = 512


class Frame(NamedTuple):
    """Memory for one code on tiles of one shape."""

    tensors: dict[int, Tensor]  # for the operands, by index, apart from tables and the flag
    memory: dict[Place, Tensor]  # the bytes of each register, position and buffer


class Workspace:
    """The temporaries of all tiles. Only constants outlast a tile, so all frames overlay the same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: dict[tuple[int, int], Tensor] = {}  # by size, which is a power of two, and number
        self._constants: dict[Operand, Tensor] = {}
        self._frames: dict[Hashable, Frame] = {}

    def frame(self, code: Code, tile: Tile) -> Frame:
        key = code, tile.jobs, tile.extents, tile.blocks
        if key not in self._frames:
            self._frames[key] = self._lay_out(code, tile)
        return self._frames[key]

    def _lay_out(self, code: Code, tile: Tile) -> Frame:
        frame, taken = Frame({}, {}), Counter[int]()
        for i, operand in enumerate(code.operands):
            place, dtype, axes = operand
            if isinstance(place, Constant):
                if operand not in self._constants:
                    self._constants[operand] = torch.full(
                        tile.dims(0), place.value, dtype=dtype, device=self._device
                    )
                frame.tensors[i] = self._constants[operand]
            elif not (isinstance(place, Skip) or (isinstance(place, Buffer) and place.role in TABLE_ROLES)):
                if place not in frame.memory:
                    frame.memory[place] = self._take(math.prod(tile.dims(axes)) * dtype.itemsize, taken)
                frame.tensors[i] = frame.memory[place].view(dtype).view(tile.dims(axes))
        return frame

    def _take(self, count: int, taken: Counter[int]) -> Tensor:
        size = max(_LEAST_BYTES, 1 << (count - 1).bit_length())
        key = size, taken[size]
        taken[size] += 1
        if key not in self._memory:
            self._memory[key] = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._memory[key][:count]


_in_use: "weakref.WeakValueDictionary[Hashable, Workspace]" = weakref.WeakValueDictionary()


def current_workspace(device: torch.device) -> Workspace:
    """The workspace of this thread and stream. Each CUDA graph gets its own, as it may replay on any."""
    if capturing(device):
        return Workspace(device)
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    has_streams = accelerator is not None and accelerator.type == device.type
    stream = torch.accelerator.current_stream(device).stream_id if has_streams else None
    key = device, stream, threading.get_ident()
    return _in_use.get(key) or _in_use.setdefault(key, Workspace(device))
