"""What the runtime gives a backend, and what it gets back."""

import functools
import itertools
import math
from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from ..rule.ir import AXES, BLOCK_SIZE, Buffer, Level, Node, Storage
from ..rule.passes import Program
from .torch_ops import DTYPES

ABSENT = -1
LAST_PHASE = -1
BEGUN, FINISHED = range(2)
_SHORT_ROW = 8
_MATRIX_ALIGNMENT = 16
MATRIX_DTYPES = {"u16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
ITEM_BYTES = {storage: dtype.itemsize for storage, dtype in DTYPES.items()}


def shape_at(level: Level, extents: tuple[int, int, int]) -> tuple[int, ...]:
    """The extents of a buffer or pass, with 1 for the axes that it lacks."""
    if level == Level.BLOCK:
        return (*extents[:2], -(-extents[2] // BLOCK_SIZE))
    return tuple([n if axis.value & level.value else 1 for axis, n in zip(AXES, extents, strict=True)])


def size_at(level: Level, extents: tuple[int, int, int]) -> int:
    return math.prod(shape_at(level, extents)) if level else 1


@functools.lru_cache(maxsize=4096)
def result_starts(program: Program, extents: tuple[int, int, int]) -> list[int]:
    """Where each of a job's results starts among them, and where the last one ends."""
    return [0, *itertools.accumulate(size_at(each.level, extents) for each in program.results)]


@functools.lru_cache(maxsize=4096)
def matrix_starts(program: Program, extents: tuple[int, int, int]) -> list[int]:
    """The byte at which each of a job's matrices starts among them, and where the last one ends."""
    sizes = (size_at(each.level, extents) * ITEM_BYTES[each.storage] for each in program.matrices)
    return [0, *itertools.accumulate(-(-size // _MATRIX_ALIGNMENT) * _MATRIX_ALIGNMENT for size in sizes)]


def is_strided(buffer: Buffer) -> bool:
    """Whether the buffer has the weight's shape, and so may have any layout."""
    return buffer.level == Level.ELEMENT and buffer.storage != "u4"


def stored_bytes(code: Node, storage: Storage) -> tuple[Node, int]:
    """The i32 that a narrow store takes its bytes from, and the first of them. Packing them saves a shift."""
    count = code.args[1].attr if code.op in ("shr", "sar") else 0
    whole_bytes = count and count % 8 == 0 and count + 8 * ITEM_BYTES[storage] <= 32
    return (code.args[0], count // 8) if whole_bytes else (code, 0)


def stride_fact(buffer: Buffer, dim: int) -> str:
    return f"{buffer.role}.{buffer.name}.stride{dim}"


def has_short_rows(program: Program, extents: tuple[int, int, int]) -> bool:
    """Whether the program loops over many rows that are shorter than a vector, as in a convolution."""
    return not (program.flat or program.lanes) and extents[2] < _SHORT_ROW < size_at(Level.ROW, extents)


def residues_of(numbers: "array[float]") -> "array[float]":
    """The error of rounding each number to fp32. Without it, 1 - 0.9999 is off by a part in 6,000."""
    pairs = zip(numbers, array("f", numbers), strict=True)
    return array("d", [exact - rounded if math.isfinite(rounded) else 0.0 for exact, rounded in pairs])


class Memory(NamedTuple):
    """The tensors of one run, already checked."""

    tensors: list[torch.Tensor]
    addresses: "array[int]"
    skip: torch.Tensor | None  # a 0-dim bool on the launcher's device; if true, nothing may be written
    # How many jobs, from the first on, have `BEGUN` to write and how many have `FINISHED`. The launcher keeps
    # it up to date, so that after an exception the runtime can tell which weights have moved.
    progress: "array[int]"
    # On a device without float64: the `residues_of` the numbers. None is all zeros.
    residues: torch.Tensor | None = None


class Job(NamedTuple):
    """One program over one weight's tensors. It holds no tensor or address, so both may change.

    With `ndim` 0, each buffer is dense, in the order of its level's axes. Otherwise the buffers that
    `is_strided` are laid out by the facts `size{d}` and `stride_fact(buffer, d)`, for d below `ndim`.
    Each of its tensors has the same dtype, shape and strides at every run.
    """

    program: Program
    extents: tuple[int, int, int]  # batches, rows, columns
    facts: Mapping[str, int]
    ndim: int
    # The index in `Memory` of the first of `program.tensors`; the others follow it. While that address is
    # `ABSENT`, the job is skipped, and does not write even its results.
    first: int
    # Slices of flat tensors that jobs share: the tensor's index in `Memory`, and this job's offset in it.
    numbers: tuple[int, int]
    results: tuple[int, int]
    matrix: tuple[int, int]  # a tensor of bytes
    offloaded: bool = False  # whether some of its state is on the CPU, and the launcher's device is another

    def shape(self, level: Level) -> tuple[int, ...]:
        return shape_at(level, self.extents)

    def size(self, level: Level) -> int:
        return size_at(level, self.extents)

    def rows_of(self, buffer: Buffer, tensor: torch.Tensor) -> torch.Tensor:
        """A buffer's contiguous tensor, viewed as the matrix whose rows `PICKED` indexes."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        packed = self.shape(Level.BLOCK)[2] * BLOCK_SIZE // 2
        return real.view(-1, packed if buffer.storage == "u4" else self.shape(buffer.level)[2])

    def is_absent(self, memory: Memory) -> bool:
        return memory.addresses[self.first] == ABSENT

    def tensor(self, buffer: Buffer, tensors: list[torch.Tensor]) -> torch.Tensor:
        """The tensor behind any buffer but scratch."""
        program = self.program
        if buffer in program.tensors:
            return tensors[self.first + program.tensors.index(buffer)]
        if buffer.role == "matrix":
            place, start = self.matrix
            start += matrix_starts(program, self.extents)[program.matrices.index(buffer)]
            size = self.size(buffer.level) * ITEM_BYTES[buffer.storage]
            return tensors[place].narrow(0, start, size).view(MATRIX_DTYPES[buffer.storage])
        if buffer.role == "result":
            place, start = self.results
            start += result_starts(program, self.extents)[program.results.index(buffer)]
        else:
            place, start = self.numbers
            start += program.numbers.index(buffer)
        return tensors[place].narrow(0, start, self.size(buffer.level))


def passes_of(program: Program, phase: int | None) -> range:
    """The passes of a phase, or all for None. A program's last passes run only in `LAST_PHASE`."""
    if phase is None or not program.passes:
        return range(len(program.passes))
    return program.phases[phase] if phase < len(program.phases) - 1 else range(0)


class Launcher(Protocol):
    """A backend's `Launcher(jobs, device)`. It keeps no reference to the user's tensors."""

    atomic: bool  # whether a run is one native call, which no exception or signal handler can cut short

    def run(self, memory: Memory, phase: int | None) -> None:
        """Runs one phase of every job, or with None every pass.

        The results of a phase's reductions are complete when its work is.
        """
