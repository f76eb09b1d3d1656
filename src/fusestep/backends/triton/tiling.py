"""How a pass is cut up. A program of the grid does one tile, by looping over chunks along one axis.

The sizes follow from the hardware's geometry and the compiler's register counts, not from timings.
"""

import functools
from dataclasses import dataclass
from typing import Literal

from ...rule.ir import AXES, Level
from ...rule.passes import Pass, Program
from ..job import ITEM_BYTES, Job, is_strided

BATCH, ROW, COLUMN = range(3)

# One long row; matrices with many columns or few; a stack of tiny ones, such as convolution kernels.
ShapeClass = Literal["line", "wide", "narrow", "tiny"]
Triple = tuple[int, int, int]

# Four warps give each thread 8 elements: 128 bits of bf16.
_CHUNKS: dict[ShapeClass, Triple] = {
    "line": (1, 1, 1024),
    "wide": (1, 4, 256),
    "narrow": (1, 32, 32),
    "tiny": (64, 4, 4),
}
_ITERATIONS = 8  # chunks in a tile: enough to pay for reading the table and hashing the lanes
_COLUMN_SUM_ROWS = 256  # so the parts of a column sum are 1/256 of the matrix
_ROW_SUM_COLUMNS = 4096


@dataclass(frozen=True)
class Kind:
    """Jobs of one kind share their kernels and launches."""

    program: Program
    ndim: int
    shape_class: ShapeClass


def kind_of(job: Job) -> Kind:
    return Kind(job.program, job.ndim, shape_class_of(job.program, job.extents))


def shape_class_of(program: Program, extents: Triple) -> ShapeClass:
    batches, rows, columns = extents
    if batches == rows == 1:
        return "line"
    if batches > 1 and max(rows, columns) <= 4 and Level.BLOCK not in program.levels:
        return "tiny"
    return "narrow" if columns < 128 else "wide"


@dataclass(frozen=True)
class Tiling:
    axes: tuple[int, ...]  # those that the pass runs over; the others have one index
    chunk: Triple = (1, 1, 1)
    loop: int | None = None
    iterations: int = 1
    warps: int = 1
    vectors: bool = False  # whether whole, aligned chunks get a loop of their own, with no masks
    shrink: int = 1  # the masked loop's chunks are this many times shorter
    words: bool = False  # whether the loop with no masks moves its codes as `words.py` does

    @property
    def masked_chunk(self) -> tuple[int, ...]:
        return tuple(size // self.shrink if i == self.loop else size for i, size in enumerate(self.chunk))

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple(size * self.iterations if i == self.loop else size for i, size in enumerate(self.chunk))


@functools.cache
def tiling(kind: Kind, pass_: Pass) -> Tiling:
    axes = tuple(i for i in ((COLUMN,) if kind.shape_class == "line" else range(3)) if AXES[i] & pass_.level)
    if not axes:
        return Tiling(axes)
    if pass_.level == Level.ELEMENT:
        return _element_tiling(kind, pass_, axes)
    chunk, loop = [1, 1, 1], axes[-1]
    if kind.shape_class == "tiny" and loop != BATCH:
        chunk[loop], loop = 4, BATCH
    chunk[loop] = 128 // max(chunk)
    return Tiling(axes, (chunk[0], chunk[1], chunk[2]), loop, _ITERATIONS, warps=4)


def _element_tiling(kind: Kind, pass_: Pass, axes: tuple[int, ...]) -> Tiling:
    batches, rows, columns = _CHUNKS[kind.shape_class]
    # Masks and strides take many registers, and the larger loop limits how many programs run at once.
    # So those loops give each thread fewer elements, unless a reduction's totals need one shape in both.
    shrink = 1 if pass_.reductions else 4
    warps = 8 if kind.ndim and pass_.reductions else 4
    if kind.shape_class == "tiny":
        return Tiling(axes, (batches, rows, columns), BATCH, _ITERATIONS, warps, shrink=shrink)
    # A pass that only reads one tensor needs more of it in flight to fill the memory bus.
    light = not pass_.stores and len(pass_.reductions) <= 2 and sum(map(is_strided, pass_.loads)) == 1
    words = kind.shape_class == "line" and not kind.ndim and not pass_.reductions and _moves_only_codes(pass_)
    scale = 2 if light or words else 1
    results = {each.result.level for each in pass_.reductions}
    if kind.shape_class == "line":
        columns, loop, iterations = columns * scale, COLUMN, _ITERATIONS
    elif Level.COLUMN in results:
        rows, loop, iterations = rows * scale, ROW, _COLUMN_SUM_ROWS // (rows * scale)
    elif Level.ROW in results:
        rows, loop, iterations = rows * scale, COLUMN, _ROW_SUM_COLUMNS // columns
    else:
        rows, loop, iterations = rows * scale, ROW, _ITERATIONS
    vectors = not kind.ndim and not kind.program.picks
    return Tiling(
        axes, (batches, rows, columns), loop, iterations, warps, vectors, shrink * (1 + words), words
    )


def _moves_only_codes(pass_: Pass) -> bool:
    """Whether it has block formats and 16-bit weights. Such a pass is bound by instructions, not memory."""
    sizes = [ITEM_BYTES[each.storage] for each in pass_.buffers if each.level == Level.ELEMENT]
    return any(buffer.level == Level.BLOCK for buffer, _ in pass_.stores) and max(sizes, default=4) <= 2
