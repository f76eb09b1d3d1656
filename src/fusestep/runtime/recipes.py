"""Joins a traced rule, the gradient's prologue and the formats into one program."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..formats.floats import HALVES, REALS, read_float
from ..formats.noise import Indexing, Noise
from ..formats.state import Blocked, Codec, Part
from ..formats.weights import WeightCodec
from ..rule import ir
from ..rule.maths import minimum, sqrt
from ..rule.passes import Program, split
from ..rule.trace import Slot, Trace, number, slot_input, weight_input
from ..rule.value import Value, convert

STEP = Slot(per="tensor")


@dataclass(frozen=True)
class Prologue:
    """What happens to a gradient before the rule sees it."""

    unscale: bool = False
    clip: bool = False

    def apply(self, g: Value) -> Value:
        factor = number("inverse_scale") if self.unscale else None
        if self.clip:
            norm = sqrt(number("grad_square_sum")) * (1 if factor is None else factor)
            clipping = minimum(number("max_grad_norm") / (norm + number("clip_epsilon")), 1)
            factor = clipping if factor is None else clipping * factor
        return g if factor is None else g * factor


@dataclass(frozen=True)
class Recipe:
    """All that decides one weight's kernel, apart from its gradient."""

    trace: Trace
    weight: WeightCodec
    codecs: tuple[Codec, ...]  # of the slots in use; `step` is last if it is among them
    indexing: Indexing
    maximize: bool

    @functools.cached_property
    def parts(self) -> list[Part]:
        parts = [part for codec in self.codecs for part in codec.parts]
        remainder = self.weight.remainder
        return parts if remainder is None else [*parts, Part(remainder.buffer, remainder.dtype)]


def rounds_at_random(weight: WeightCodec, codecs: list[Codec]) -> bool:
    narrow = any(isinstance(each, Blocked) or each.parts[0].dtype in HALVES for each in codecs)
    return narrow or (weight.dtype in HALVES and weight.format in ("stochastic", "master24"))


@functools.lru_cache(maxsize=1024)
def program(recipe: Recipe, grad: torch.dtype | None, prologue: Prologue, purpose: str = "") -> Program:
    """A step, or with a `purpose` some other update, which is not counted as one."""
    trace, real = recipe.trace, REALS[recipe.weight.dtype]
    old = {weight_input("weight", real): recipe.weight.decode()}
    old |= {slot_input(each.name, each.slot, real): each.decode() for each in recipe.codecs}
    if grad is not None:
        g = prologue.apply(convert(read_float("grad", grad), real))
        old[weight_input("grad", real)] = -g if recipe.maximize else g

    stores: ir.Stores = ()
    step = old.get(slot_input("step", STEP, real), Value(ir.const(0, "f64")))
    counter = next((each for each in recipe.codecs if each.name == "step"), None)
    if counter is not None and not purpose:
        step = old[slot_input("step", STEP, real)] = step + 1
        stores += counter.encode(step, Noise(step, recipe.indexing))
    noise = Noise(step, recipe.indexing, purpose)

    inputs = {leaf: ir.cast(value._node, leaf.dtype) for leaf, value in old.items()}
    weight, *values = (Value(x, real) for x in ir.substitute([trace.weight, *trace.state.values()], inputs))
    new = dict(zip(trace.state, values, strict=True))
    for each in recipe.codecs:
        unchanged = slot_input(each.name, each.slot, real)
        if trace.state.get(each.name, unchanged) is not unchanged:
            stores += each.encode(new[each.name], noise)
    if trace.weight is not weight_input("weight", real):
        stores += recipe.weight.encode(weight, noise)
    return split(stores)
