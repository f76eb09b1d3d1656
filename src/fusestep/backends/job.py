"""What the runtime gives a backend, and what it gets back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from ..rule.ir import AXES, BLOCK_SIZE, Buffer, Level
from ..rule.passes import Program

ABSENT = -1
_SHORT_ROW = 8
ITEM_BYTES = {
    "f32": 4,
    "f64": 8,
    "i32": 4,
    "i64": 8,
    "bool": 1,
    "i16": 2,
    "u16": 2,
    "i8": 1,
    "u8": 1,
    "u4": 1,
}


@dataclass(frozen=True)
class Job:
    """One run of a program over one tensor. It holds no tensor and no address, so it outlives both.

    With `rank` 0, each buffer is dense, in the order of its level's axes. Otherwise the buffers that
    `is_strided` are laid out by the facts `size{d}` and `{name}.stride{d}`, for d below `rank`.
    """

    program: Program
    extents: tuple[int, int, int]  # batches, rows, columns
    # For each buffer but scratch: its place in `Memory.tensors`, and, if that is a flat tensor shared
    # with other buffers, the element at which it starts.
    operands: Mapping[str, tuple[int, int | None]]
    facts: Mapping[str, int]
    rank: int = 0
    # A place in `Memory.addresses`. While that address is `ABSENT`, the job reads and writes nothing,
    # its results included.
    gate: int | None = None

    def shape(self, level: Level) -> tuple[int, ...]:
        """The extents of a buffer or pass, with 1 for the axes that it lacks."""
        if level == Level.BLOCK:
            return (*self.extents[:2], -(-self.extents[2] // BLOCK_SIZE))
        return tuple(
            [n if axis.value & level.value else 1 for axis, n in zip(AXES, self.extents, strict=True)]
        )

    def size(self, level: Level) -> int:
        return math.prod(self.shape(level)) if level else 1

    @property
    def short_rows(self) -> bool:
        """Whether it goes by many rows that do not fill a vector, as in a convolution's kernel."""
        return not self.program.flat and self.extents[2] < _SHORT_ROW < self.size(Level.ROW)

    def is_absent(self, memory: "Memory") -> bool:
        return self.gate is not None and memory.addresses[self.gate] == ABSENT

    def passes(self, phase: int | None) -> range:
        """Which passes a phase runs; None runs them all."""
        if phase is None:
            return range(len(self.program.passes))
        return self.program.phases[phase] if phase < len(self.program.phases) else range(0)


def is_strided(buffer: Buffer) -> bool:
    """Whether the buffer has the weight's shape, and so may have any layout."""
    return buffer.level == Level.ELEMENT and buffer.storage != "u4"


@dataclass(frozen=True)
class Memory:
    """The live tensors of one step, already checked."""

    tensors: list[torch.Tensor]
    addresses: list[int]  # the same list object for as long as no address changes
    skip: torch.Tensor | None  # a 0-dim bool on the launch's device; if true, nothing may be written


class Launch(Protocol):
    """A backend's `Launcher(jobs, device, phased)`. It keeps no reference to the user's tensors."""

    def run(self, memory: Memory, phase: int | None) -> None:
        """Runs one phase of every job if the launch is phased, and otherwise (None) every pass.

        The results of a phase's reductions are complete when its work is.
        """
