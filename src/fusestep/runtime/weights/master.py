"""Joins a 16-bit weight and its low bits into an fp32 master, and splits a master into the two."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...formats.floats import HALVES, read_float, write_float
from ...formats.noise import Noise
from ...formats.state import Part
from ...formats.weights import REMAINDERS, WeightCodec, convert_remainder
from ...rule import ir
from ...rule.value import Value
from ..launch.task import WEIGHT, Name
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard, is_dtensor, local
from ..ranks.wrappers import inside
from .chunks import anywhere, fill
from .definition import StateDict
from .plan import COMPENSATION
from .state import BESIDE_THE_WEIGHT, LOW_BITS, StateConverter

_MASTER: Name = ("state", "master")


def widened(tensor: Tensor) -> Tensor:
    """A copy in at least fp32, of a tensor of any dtype."""
    wide = tensor.dtype.is_complex or tensor.dtype == torch.float64
    values: Tensor = (tensor if is_dtensor(tensor) else inside(tensor)).detach()
    return values.to(torch.promote_types(tensor.dtype, torch.float32) if wide else torch.float32, copy=True)


def _narrowed(weight: Tensor) -> Tensor | None:
    """The 16-bit weight that low bits belong to, or None if a wider weight has bits of its own by now.

    A checkpoint does not say which 16-bit dtype its weights had, but their values do.
    """
    if weight.dtype in HALVES:
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        if not anywhere(functools.partial(_is_beyond, dtype), weight):
            return weight.to(dtype)
    return None


def _is_beyond(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype).ne(values) & ~values.isnan()


def _as_low_bits(weight: Tensor, addend: Tensor) -> Tensor:
    """`master32`'s low bits for `weight + addend`: the share of the gap to the next value, times 2¹⁶."""
    addend = addend.to(weight.device)
    outwards = torch.where(addend.sign() == weight.sign(), 1, -1).to(torch.int16)
    neighbour = (weight.view(torch.int16) + outwards).view(weight.dtype)
    share = addend.float() / (neighbour.float() - weight.float())
    return (share * outwards * 2**16).nan_to_num(0).round().clamp(-(2**15), 2**15 - 1).to(torch.int16)


def _master_piece(converter: StateConverter, state: Mapping[str, Any]) -> Tensor | None:
    """This rank's piece of the master in fp32, or None if the weight is all that there is."""
    plan = converter.plan
    held = converter.low_bits(state, copy=False) if state.keys() & BESIDE_THE_WEIGHT else {}
    if not held or (weight := _narrowed(converter.weight_piece())) is None:
        return None
    ((key, stored),) = held.items()
    low_bits = local(stored)
    if key == COMPENSATION:
        key = REMAINDERS["master32"].buffer.name
        low_bits = fill(torch.empty_like(weight, dtype=torch.int16), weight, low_bits, by=_as_low_bits)
    codec = WeightCodec(weight.dtype, "master24" if LOW_BITS[key].dropped else "master32")
    master = torch.empty(plan.element_shard.piece()[1], dtype=torch.float32, device=plan.device)
    store = write_float(codec.decode(), "state", torch.float32, "master")
    pieces = {WEIGHT: weight, ("state", key): low_bits, _MASTER: master}
    converter.run((store,), Geometry(plan.geometry.shard, "stack"), pieces)
    return master


def join_master(converter: StateConverter, state: Mapping[str, Any]) -> Tensor:
    """A new tensor of at least fp32. Under `shard_state`, every rank makes this call."""
    tensor, plan = converter.param.tensor, converter.plan
    piece = _master_piece(converter, state)
    if plan.geometry.shard.kind == "rows" and state.keys() & BESIDE_THE_WEIGHT:
        piece = widened(converter.weight_piece()) if piece is None else piece  # other ranks' rows may differ
    if piece is None:
        return widened(tensor)
    result: Any = plan.element_shard.wrap(piece.to(torch.promote_types(tensor.dtype, torch.float32)))
    whole: Tensor = result.full_tensor() if plan.geometry.shard.kind == "rows" else result
    return whole


def compensation(converter: StateConverter, state: Mapping[str, Any]) -> Tensor:
    """The master less the weight, split as the state is. An infinite weight has none."""
    weight, master = converter.weight_piece(), _master_piece(converter, state)
    rest = torch.zeros_like(weight, dtype=torch.float32, device=converter.plan.state_device)
    if master is not None:
        fill(rest, master, weight, by=lambda exact, rounded: (exact - rounded.float()).nan_to_num(0))
    return converter.plan.element_shard.wrap(rest)


def awaits_the_weight(weight: Tensor, state: Mapping[str, Any]) -> bool:
    """Whether the state has bits of the weight in a form that a step does not use."""
    unused = (COMPENSATION,) if weight.dtype in HALVES else BESIDE_THE_WEIGHT
    return not state.keys().isdisjoint(unused)


def take_in_low_bits(converter: StateConverter, state: Mapping[str, Any]) -> StateDict:
    """Moves such bits into a wide weight, or into a 16-bit weight's low bits. Returns the state that is left.

    It waits for the first step after a load, because the model may be loaded before or after the optimizer.
    The master keeps its value, and a second call finds nothing to add, so a step that fails does no harm.
    """
    weight, remainder = converter.weight_piece(), converter.plan.weight.remainder
    rest = {key: x for key, x in state.items() if key not in BESIDE_THE_WEIGHT}
    if weight.dtype not in HALVES:
        if (master := _master_piece(converter, state)) is not None:
            weight.copy_(master)  # under `shard_state`, the step then sends these rows to the other ranks
    elif remainder is not None and (addend := converter.low_bits(state, False).get(COMPENSATION)) is not None:
        shard = converter.plan.element_shard
        low_bits = fill(
            converter.allocate(Part(remainder.buffer, remainder.dtype), shard),
            weight,
            local(addend),
            by=lambda *both: convert_remainder(_as_low_bits(*both), REMAINDERS["master32"], remainder),
        )
        rest[remainder.buffer.name] = shard.wrap(low_bits)
    return rest


def split_master(converter: StateConverter, state: Mapping[str, Any], master: Tensor) -> StateDict:
    """Writes the master into the weight, a new plain tensor. Returns the state with its low bits."""
    codec, weight = converter.plan.weight, converter.param.tensor
    rest = {key: x for key, x in state.items() if key not in BESIDE_THE_WEIGHT}
    if codec.remainder is None:
        weight.copy_(master)
        return rest
    # Every row, also under `shard_state`, so that the replicas are equal without a collective.
    geometry, key = Geometry(Shard(tuple(weight.shape)), "stack"), codec.remainder.buffer.name
    strides = weight.stride() if weight.numel() else None
    low_bits = converter.zeros(
        Part(codec.remainder.buffer, codec.remainder.dtype), geometry.local_shape, strides
    )
    noise = Noise(Value(ir.const(0, "f64")), geometry.indexing, "narrow")
    stores = codec.encode(read_float("state", torch.float32, "master"), noise)
    converter.run(stores, geometry, {_MASTER: master, WEIGHT: weight, ("state", key): low_bits})
    return rest | {key: low_bits}
