"""Rewrites a program's passes to run on tiles that hold many jobs side by side."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ...rule import ir
from ...rule.ir import AXES, BLOCK_SIZE, Buffer, Level, Node, Stores
from ...rule.passes import Pass, Program, Reduction
from ...rule.value import Value, convert
from .native import lower_for_torch
from .no_float64 import without_64_bit_maths

EXTENT_FACTS = ("local_batches", "local_rows", "local_columns")
# The launcher keeps these for all of its jobs at once. Every other buffer is a tensor of one job.
TABLE_ROLES = ("scratch", "option", "setting")
# Every job has as many values of these levels, so they are computed once for all jobs and all tiles.
COMMON_LEVELS = (Level.TENSOR, Level.LANE_AXIS)


class Variant(NamedTuple):
    """How a tile's place changes a pass's code."""

    padded: Level  # the axes along which the tile reaches beyond some job
    continued: Level  # the axes along which an earlier tile has begun the reductions
    blocks: bool  # whether its columns are laid out as blocks of lanes


@dataclass(frozen=True, eq=False)
class TiledPass:
    pass_: Pass
    source: int  # the index of the program's pass that it stands for

    def stores(self, variant: Variant) -> Stores:
        """The stores, with one for each reduction. Padding holds garbage, so it is masked where it counts."""
        stores = list(self.pass_.stores)
        stores += [(each.result, self._reduced(each, variant)) for each in self.pass_.reductions]
        ragged = variant.padded & Level.COLUMN_AXIS
        roots = [
            _masked(value, ragged, 0, variant) if buffer.storage == "u4" else value
            for buffer, value in stores
        ]

        def mask_block(x: Node) -> Node:
            return ir.with_args(x, [_masked(x.args[0], ragged, 0, variant)]) if x.op == "block_max" else x

        return tuple(zip((buffer for buffer, _ in stores), ir.rewrite(roots, mask_block), strict=True))

    def _reduced(self, reduction: Reduction, variant: Variant) -> Node:
        over = self.pass_.level & ~reduction.result.level
        neutral = 0 if reduction.op == "sum" else -float("inf")
        value = _masked(reduction.value, variant.padded & over, neutral, variant)
        part = ir.node("reduce", value, dtype="f64", level=reduction.result.level, attr=reduction.op)
        if not variant.continued & over:
            return part
        return ir.node("add" if reduction.op == "sum" else "max", ir.load(reduction.result), part)


def fact_buffer(name: str) -> Buffer:
    return Buffer("scratch", f"fact {name}", "i64", Level.TENSOR)


def _extent(axis: Level) -> Value:
    return Value(ir.load(fact_buffer(EXTENT_FACTS[AXES.index(axis)])))


def _position(axis: Level) -> Value:
    return Value(ir.node("position", dtype="i64", level=axis))


def _masked(x: Node, axes: Level, neutral: float, variant: Variant) -> Node:
    for axis in filter(axes.__and__, AXES):
        if axis != Level.COLUMN_AXIS:
            index = _position(axis)
        elif variant.blocks:
            index = _position(Level.BLOCK_AXIS) * BLOCK_SIZE + _position(Level.LANE_AXIS)
        else:
            index = _position(Level.LANE_AXIS)
        x = ir.node("select", (index < _extent(axis))._node, x, ir.const(neutral, x.dtype))
    return x


def _leaf(node: Node) -> Node:
    if node.op == "fact":
        return ir.load(fact_buffer(node.attr))
    if node.op == "lane":
        return convert(_position(Level.LANE_AXIS), "i32")._node
    row = _position(Level.BATCH_AXIS) * _extent(Level.ROW_AXIS) + _position(Level.ROW_AXIS)
    return (row * _extent(Level.COLUMN_AXIS) + _position(Level.BLOCK_AXIS) * BLOCK_SIZE)._node


def _is_free(node: Node) -> bool:
    return node.op in ("const", "position") or (node.op == "load" and node.attr.role in TABLE_ROLES)


def _hoisted(roots: list[Node], level: Level, name: str) -> Stores:
    """Stores to scratch for the values of `level` that finer values are computed from."""
    nodes = ir.walk(roots, lambda x: x.level == level)
    values = [x for x in nodes if x.level == level and not _is_free(x)]
    return tuple((Buffer("scratch", f"{name}.{i}", x.dtype, x.level), x) for i, x in enumerate(values))


@functools.cache
def tiled_passes(program: Program, has_float64: bool) -> list[TiledPass]:
    passes = []
    for index, old in enumerate(program.passes):
        leaves = {x: _leaf(x) for x in old.nodes if x.op in ("fact", "lane", "start")}
        roots = ir.substitute(old.roots, leaves)
        roots = ir.rewrite(roots if has_float64 else without_64_bit_maths(roots), lower_for_torch)
        if old.level != Level.TENSOR:
            for level in COMMON_LEVELS:
                if hoisted := _hoisted(roots, level, f"pass {index}"):
                    passes.append(TiledPass(Pass(level, hoisted), index))
                    roots = ir.substitute(roots, {value: ir.load(buffer) for buffer, value in hoisted})
        passes.append(TiledPass(old.with_roots(roots), index))
    return passes
