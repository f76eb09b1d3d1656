"""Joins a traced rule, the unscaling and clipping of its gradient, and the formats into one program."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...formats.floats import HALVES, REALS, read, read_float
from ...formats.noise import Indexing, Nearest, Noise
from ...formats.state import BLOCK_FORMATS, Codec, Linear, Logarithmic, Plain, StepTest
from ...formats.weights import WeightCodec
from ...rule import ir
from ...rule.global_sums import total_name
from ...rule.ir import PICKED, Buffer, Level
from ...rule.maths import flush_to_zero, maximum, minimum, sqrt, where
from ...rule.passes import CHECKED, Named, Program, split
from ...rule.reductions import sum_of_squares
from ...rule.samples import stride_of
from ...rule.trace import Slot, Trace, setting, slot_input, weight_input
from ...rule.value import RuleError, Value, convert
from ..options import PER_WEIGHT_LIMIT
from . import average
from .named import is_named, kept_elsewhere, with_idle_blocks_kept

STEP = Slot(per="tensor")
NORMS = ("grad", "weight", "update")  # the names under which a program leaves their squares
_CLIP_EPSILON = 1e-6  # torch's, in `clip_grad_norm_`


class Action(enum.IntEnum):
    """What a weight's program does."""

    STEP = enum.auto()
    PARTIAL_SUMS = enum.auto()  # only reads, and leaves the weight's part of each sum over many weights
    OTHER_RULE = enum.auto()  # applies a rule that is not counted as a step, such as schedule-free's `eval()`
    AVERAGE = enum.auto()  # updates only the average, for a weight that has no gradient
    WEIGHT_NORM = enum.auto()  # only reads the weight, and leaves its squared norm


class Variant(NamedTuple):
    """Which of a plan's programs is wanted."""

    action: Action = Action.STEP
    unscale: bool = False
    clip: bool = False
    clip_alone: bool = False  # clips by the weight's own gradient norm; its plan sets this
    check_alone: bool = False  # leaves everything as it is if that norm is not finite
    track: bool = False  # leaves the squares of the `NORMS`
    marked: bool = False  # whether -0.0 marks the entries that a sparse gradient lacks, which then stay
    noise_name: str = ""  # gives each `OTHER_RULE` rounding noise of its own
    nearest: bool = False  # rounds the weight to nearest, also in a format that has noise


STEP_ONLY, PARTIAL_SUMS = Variant(), Variant(Action.PARTIAL_SUMS)


def _unscaled_and_clipped(g: Value, variant: Variant) -> Value:
    factor = setting("inverse_scale") if variant.unscale else None
    if variant.clip:
        norm = sqrt(setting("grad_square_sum")) * (1 if factor is None else factor)
        clipping = minimum(setting("max_grad_norm") / (norm + setting("clip_epsilon")), 1)
        factor = clipping if factor is None else clipping * factor
    if variant.clip_alone:
        norm = sqrt(sum_of_squares(g)) * (1 if factor is None else factor)
        limit = read(Buffer("option", PER_WEIGHT_LIMIT, "f64", Level.TENSOR))
        clipping = minimum(limit / (norm + _CLIP_EPSILON), 1)
        factor = clipping if factor is None else clipping * factor
    return g if factor is None else g * factor


def _only_if(condition: Value, stores: ir.Stores) -> ir.Stores:
    return tuple((buffer, ir.node("select", condition._node, x, ir.load(buffer))) for buffer, x in stores)


def _norms(g: Value | None, weight: WeightCodec, stores: ir.Stores, picked: bool) -> Named:
    """The squares of a step's `NORMS`. That of the weight is left out if the step visits only some rows."""
    before, after = weight.decode(), weight.decode_stored(stores)
    if (x := after._node).level != Level.ELEMENT:  # a rule that gives many elements one value
        after = Value(ir.node("select", ir.const(True, "bool"), x, x, level=Level.ELEMENT), after._real)
    values = (g, None, where(read(PICKED) >= 0, after - before, 0)) if picked else (g, after, after - before)
    return tuple(
        (name, sum_of_squares(x)._node) for name, x in zip(NORMS, values, strict=True) if x is not None
    )


def _parts_of_sums(sums: list[ir.Node], stores: ir.Stores) -> Named:
    """The weight's parts of sums over many, for the step itself to take."""
    wide = any(buffer.level == Level.BLOCK for buffer, _ in stores)  # a pass that encodes sums only in f64
    parts = []
    for each in sums:
        x = ir.cast(each.args[0], "f64") if wide else each.args[0]
        parts.append(
            (total_name(*each.attr), ir.node("reduce", x, dtype="f64", level=Level.TENSOR, attr="sum"))
        )
    return tuple(parts)


def _away_from_subnormals(trace: Trace, codec: Codec, x: Value) -> Value:
    """Stores as zero what does not matter, and never a second moment that the rule may divide by."""
    if codec.slot.per != "element":
        return x
    if codec.slot.every > 1 and codec.name in trace.flushes:
        return flush_to_zero(x, torch.finfo(torch.bfloat16).tiny, trace.flushes[codec.name])
    if codec.name in trace.unguarded and codec.least:
        return where(x > 0, maximum(x, codec.least), x)
    # A narrow format rounds an idle average all the way to zero by itself.
    if codec.name in trace.flushes and isinstance(codec, Plain) and codec.dtype not in HALVES:
        return flush_to_zero(x, torch.finfo(codec.dtype).tiny, trace.flushes[codec.name])
    return x


def _has_unlimited_noise(trace: Trace) -> bool:
    """Whether the rule may divide a signed slot's rounding noise by a tiny second moment.

    It cannot if it limits that slot's rounding for its beta, or if the slot averages what is divided already.
    """
    slots = {name: trace.slots[name] for name in trace.state if trace.slots[name].per == "element"}
    squares = {("state", name) for name, slot in slots.items() if slot.kind == "square"}
    return any(
        not any(x.op == "input" and x.attr in squares for x in ir.walk([trace.state[name]]))
        for name, slot in slots.items()
        if slot.kind == "signed"
        and slot.narrowest in BLOCK_FORMATS
        and slot.every == 1
        and name not in trace.betas
    )


def _too_coarse(
    trace: Trace, codec: Codec, inputs: Mapping[ir.Node, ir.Node], real: ir.DType, short_range: bool
) -> StepTest | None:
    """Where a step between codes exceeds the rule's limit for this slot's rounding, if it has one.

    Roundings add up over 1 / (1 - beta) steps, so in int8 a beta above 0.9 lowers the limit. Below a tenth
    of it, a slow average of steady gradients would be rounded towards zero at every step.
    """
    if codec.name not in trace.limits or not isinstance(codec, Linear):
        return None
    limit = Value(ir.substitute([trace.limits[codec.name]], inputs)[0], real)
    if short_range or codec.name not in trace.betas or codec.format != "int8":
        return lambda step: step > limit
    beta = Value(ir.substitute([trace.betas[codec.name]], inputs)[0])
    factor = convert(1 / minimum(maximum(10 * (1 - beta), 0.1), 1), "f32")
    return lambda step: step * factor > limit  # one product for each block, not each element


def _average(codecs: tuple[Codec, ...], old: Value, new: Value) -> ir.Stores:
    values = average.averaged(codecs[0].decode(), codecs[1].decode(), old, new)
    return tuple(store for each in codecs for store in each.encode(values[each.name], Nearest()))


@functools.lru_cache(maxsize=1024)
def update_program(
    trace: Trace,
    weight: WeightCodec,
    codecs: tuple[Codec, ...],
    averages: tuple[Codec, ...],
    indexing: Indexing,
    maximize: bool,
    grad: torch.dtype | None,
    variant: Variant,
) -> Program:
    """`averages` are the codecs of the weight's average and of its count, if it has them."""
    action = variant.action
    if action == Action.AVERAGE:
        return split(_average(averages, weight.decode(), weight.decode()))
    if action == Action.WEIGHT_NORM:
        return split((), names=(("weight", sum_of_squares(weight.decode())._node),))
    if short_range := _has_unlimited_noise(trace):
        codecs = tuple(
            dataclasses.replace(x, short_range=True) if isinstance(x, Logarithmic) else x for x in codecs
        )
    real = REALS[weight.dtype]
    old = {weight_input("weight", real): weight.decode()}
    old |= {slot_input(each.name, each.slot, real): each.decode() for each in codecs}
    old |= {x: indexing.every_nth(n) for x in ir.walk(trace.roots) if (n := stride_of(x))}
    raw = g = named = finite = None
    if grad is not None:
        raw = convert(read_float("grad", grad), real)
        named = is_named(raw) if variant.marked else None
        g = _unscaled_and_clipped(raw, variant)
        if variant.check_alone:
            finite = sum_of_squares(raw) < math.inf
            # torch's decompositions raise on a NaN. And a sum over many weights must keep this one's state:
            # without it, Prodigy's denominator would drop, and its step size would jump for good.
            g = where(finite, g, 0) if trace.calls or trace.global_sums else g
        old[weight_input("grad", real)] = -g if maximize else g

    stores: ir.Stores = ()
    step = old.get(slot_input("step", STEP, real), Value(ir.const(0, "f64")))
    counter = next((each for each in codecs if each.name == "step"), None)
    if counter is not None and action != Action.OTHER_RULE:
        step = old[slot_input("step", STEP, real)] = step + 1
        stores += counter.encode(step, Noise(step, indexing))
    noise = Noise(step, indexing, variant.noise_name, g)

    if grad is None and weight_input("grad", real) in ir.walk(trace.roots):
        raise RuleError("This rule is applied with no gradient, so it cannot read g.")
    inputs = {leaf: ir.cast(value._node, leaf.dtype) for leaf, value in old.items()}
    if action == Action.PARTIAL_SUMS:
        parts = ir.substitute(trace.global_sums if trace.needs_totals else (), inputs)
        return split((), tuple(parts))
    if action == Action.OTHER_RULE and any(each.attr.counts for each in trace.calls):
        raise RuleError("Only a step may call() with `every` or with state.step.")
    moved, *values = (Value(x, real) for x in ir.substitute([trace.weight, *trace.state.values()], inputs))
    new = dict(zip(trace.state, values, strict=True))
    if named is not None:
        moved = where(named, moved, weight.decode())
        new = {each.name: kept_elsewhere(named, each, new[each.name]) for each in codecs if each.name in new}
    for each in codecs:
        unchanged = slot_input(each.name, each.slot, real)
        if trace.state.get(each.name, unchanged) is not unchanged:
            too_coarse = _too_coarse(trace, each, inputs, real, short_range)
            stores += each.encode(_away_from_subnormals(trace, each, new[each.name]), noise, too_coarse)
    if trace.weight is not weight_input("weight", real):
        stores += weight.encode_nearest(moved) if variant.nearest else weight.encode(moved, noise)
    if named is not None:
        stores = with_idle_blocks_kept(named, codecs, stores)
    if averages and action == Action.STEP:
        stores += _average(averages, weight.decode(), moved)
    kept = tuple(ir.substitute([x for x in trace.kept.values() if x.args], inputs))
    names: Named = ()
    if raw is not None and finite is not None:
        stores, names = _only_if(finite, stores), ((CHECKED, sum_of_squares(raw)._node),)
    if not trace.needs_totals:
        names += _parts_of_sums(ir.substitute(trace.global_sums, inputs), stores)
    if variant.track:
        unscaled = None if raw is None else _unscaled_and_clipped(raw, Variant(unscale=variant.unscale))
        names += _norms(unscaled, weight, stores, indexing.picked)
    return split(stores, kept, indexing.picked, names)
