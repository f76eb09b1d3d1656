"""The kernels that add up the tiles' parts of a reduction, in f64 and in a fixed order."""

import functools

from ...rule.ir import IDENTITY, DType
from .text import RUNS, Function, Source, address, constant, merge, pointer

_CHUNK = 1024


def entries_per_item(size: int) -> int:
    """A result with few entries may have very many parts, so its threads spread over those."""
    return 1 if size < 16 else 128


@functools.cache
def combine(op: str, dtype: DType, entries: int) -> Source:
    """An item is six words: a job's row, the columns of its parts and of its result, the result's size,
    the number of parts, and the first entry to do."""
    f, shape = Function(f"fusestep_combine_{op}"), [_CHUNK // entries, entries]
    f.do("item = items + 6 * tl.program_id(0).to(tl.int64)")
    f.do("row = table + tl.load(item)")
    with f.block(f"if {RUNS}"):
        f.do(f"source = {pointer(address('row + tl.load(item + 1)'), dtype)}")
        f.do(f"target = {pointer(address('row + tl.load(item + 2)'), 'f64')}")
        f.do("size = tl.load(item + 3)")
        f.do("parts = tl.load(item + 4)")
        f.do(f"entry = tl.load(item + 5) + tl.arange(0, {entries})[None, :]")
        f.do(f"identity = {constant(IDENTITY[op], 'f64', shape)}")
        f.do("total = identity")
        f.do(f"done = {constant(0, 'i64')}")
        with f.block("while done < parts"):
            f.do(f"part = done + tl.arange(0, {shape[0]})[:, None]")
            f.do("mask = (part < parts) & (entry < size)")
            f.do("x = tl.load(source + part * size + entry, mask=mask).to(tl.float64)")
            f.do(f"total = {merge(op, 'total', f.let('tl.where(mask, x, identity)'))}")
            f.do(f"done += {shape[0]}")
        f.do(f"tl.store(target + entry, {f.fold(op, 'f64', 'total', [0])}, mask=entry < size)")
    return f.source(warps=4)
