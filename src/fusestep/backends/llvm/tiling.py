"""Picks a job's code and its tiles. Neither depends on the number of threads, so a sum's bits do not."""

import functools
import math

from ...rule.ir import BLOCK_SIZE, Level
from ...rule.passes import Program
from ..job import Job, has_short_rows, is_strided, stride_fact
from ..table import Extents
from . import layouts, tiny_matrices
from .kernel import Variant
from .target import Target

_TILE = 1 << 16
# With column sums, a tile keeps its part in the L1 cache, and is tall enough to keep the parts small.
_COLUMN_TILE = (128, 4096)
# The rest were measured on an Intel Xeon, Emerald Rapids.
_STACK_TILE = 1 << 14  # an element of a tiny matrix takes several times as long as another
# The copies stay in the L1 cache, unless lines are long: a transposition needs a block's worth of them.
_REORDERED_TILE, _LARGEST_REORDERED_TILE = 4608, 1 << 19
_plain_variant = functools.cache(Variant)


def variant_of(job: Job, target: Target) -> Variant:
    if job.program.flat and not job.ndim:  # a shortcut for the usual case: a first step has thousands
        return _plain_variant(target)
    program, sizes = job.program, [job.facts[f"size{dim}"] for dim in range(job.ndim)]
    reordered = frozenset(
        buffer
        for dim in range(job.ndim)
        for buffer in filter(is_strided, program.buffers)
        if job.facts[stride_fact(buffer, dim)] != math.prod(sizes[dim + 1 :])
    )
    _, rows, columns = job.extents
    matrix = 0, 0
    if program.lanes:
        matrix = (rows if program.lanes == Level.BATCH_AXIS else 1), columns
    line = sizes[-1] if len(sizes) > 1 and sizes[-1] < layouts.SHORT_LINE else 0
    return Variant(target, job.ndim, reordered, line, has_short_rows(program, job.extents), matrix)


def line_of(job: Job) -> int:
    """The last dimension of a tensor that `layouts.py` may transpose."""
    return job.facts[f"size{job.ndim - 1}"] if job.ndim > 1 else 1


def tile_of(program: Program, extents: Extents, variant: Variant, line: int) -> Extents:
    _, rows, columns = (max(1, extent) for extent in extents)
    if program.lanes:
        count = _STACK_TILE // math.prod(variant.matrix) // tiny_matrices.WIDTH * tiny_matrices.WIDTH
        return (count, rows, columns) if program.lanes == Level.BATCH_AXIS else (1, count, columns)
    sums_columns = Level.COLUMN in program.levels
    if variant.reordered:
        unit = BLOCK_SIZE * (max(line, columns) if sums_columns else line)
        size = min(_LARGEST_REORDERED_TILE, unit * max(1, _REORDERED_TILE // unit))
        least_rows, most_columns = 1, size
    else:
        size = _TILE
        least_rows, most_columns = _COLUMN_TILE if sums_columns else (1, _TILE)
    columns = min(columns, most_columns)
    rows = min(rows, max(least_rows, size // columns))
    return max(1, size // (rows * columns)), rows, columns
