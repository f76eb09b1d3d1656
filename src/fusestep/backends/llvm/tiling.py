"""Picks a job's code and its tiles. Neither depends on the number of threads, so no sum's bits do."""

import math

from ...rule.ir import BLOCK_SIZE, Level
from ...rule.passes import Program
from ..job import Job, has_short_rows, is_strided, stride_fact
from ..table import Extents
from . import layouts, stacks
from .kernel import Variant
from .target import Target

_TILE = 1 << 16
# With column sums, a tile keeps its part in the L1 cache, and is tall enough to keep the parts small.
_COLUMN_TILE = (128, 4096)
_STACK_TILE = 1 << 14  # each of its elements takes several times as long
# Its copies stay in the L1 cache, unless its lines are long: a transposition needs a block's worth of them.
_REORDERED_TILE = (4608, 1 << 19)


def variant_of(job: Job, target: Target) -> Variant:
    program, sizes = job.program, [job.facts[f"size{dim}"] for dim in range(job.ndim)]
    reordered = frozenset(
        buffer
        for buffer in filter(is_strided, program.buffers if sizes else ())
        if any(job.facts[stride_fact(buffer, dim)] != math.prod(sizes[dim + 1 :]) for dim in range(job.ndim))
    )
    _, rows, columns = job.extents
    matrix = (rows if program.lanes == Level.BATCH_AXIS else 1, columns) if program.lanes else (0, 0)
    line = sizes[-1] if len(sizes) > 1 and sizes[-1] < layouts.SHORT_LINE else 0
    return Variant(target, job.ndim, reordered, line, has_short_rows(program, job.extents), matrix)


def line_of(job: Job) -> int:
    """The last dimension of a tensor that `layouts.py` may transpose."""
    return job.facts[f"size{job.ndim - 1}"] if job.ndim > 1 else 1


def tile_of(program: Program, extents: Extents, variant: Variant, line: int) -> Extents:
    _, rows, columns = (max(1, extent) for extent in extents)
    if program.lanes:
        count = _STACK_TILE // math.prod(variant.matrix) // stacks.WIDTH * stacks.WIDTH
        return (count, rows, columns) if program.lanes == Level.BATCH_AXIS else (1, count, columns)
    size, (least_rows, most_columns) = _TILE, _COLUMN_TILE if Level.COLUMN in program.levels else (1, _TILE)
    if variant.reordered:
        (usual, most), unit = _REORDERED_TILE, BLOCK_SIZE * line
        unit = max(unit, BLOCK_SIZE * columns) if Level.COLUMN in program.levels else unit
        size = most_columns = min(most, unit * max(1, usual // unit))
        least_rows = 1
    columns = min(columns, most_columns)
    rows = min(rows, max(least_rows, size // columns))
    return max(1, size // (rows * columns)), rows, columns
