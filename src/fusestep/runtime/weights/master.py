"""Joins a 16-bit weight and its low bits into an fp32 master, and splits a master into the two."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...formats.floats import read_float, write_float
from ...formats.noise import Noise
from ...rule import ir
from ...rule.value import Value
from ..launch.task import WEIGHT, Name
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard, is_dtensor, local
from ..ranks.wrappers import inside
from .definition import StateDict
from .memory import zeros
from .state import LOW_BITS, StateConverter

_MASTER: Name = ("state", "master")


def widened(tensor: Tensor) -> Tensor:
    """A copy in at least fp32, of a tensor of any dtype."""
    wide = tensor.dtype.is_complex or tensor.dtype == torch.float64
    values: Tensor = (tensor if is_dtensor(tensor) else inside(tensor)).detach()
    return values.to(torch.promote_types(tensor.dtype, torch.float32) if wide else torch.float32, copy=True)


def join_master(converter: StateConverter, state: Mapping[str, Any]) -> Tensor:
    tensor, plan = converter.param.tensor, converter.plan
    if plan.low_bits is None or not state.keys() & LOW_BITS.keys():
        return widened(tensor)
    shard = plan.geometry.shard
    master = torch.empty(shard.piece()[1], dtype=torch.float32, device=plan.device)
    pieces = {WEIGHT: converter.weight_piece(), _MASTER: master}
    pieces |= {("state", key): local(x) for key, x in converter.low_bits(state, False).items()}
    store = write_float(plan.weight.decode(), "state", torch.float32, "master")
    converter.run((store,), Geometry(shard, "stack"), pieces)
    result: Any = plan.low_bits[1].wrap(master)
    whole: Tensor = result.full_tensor() if shard.kind == "rows" else result
    return whole


def split_master(converter: StateConverter, state: Mapping[str, Any], master: Tensor) -> StateDict:
    """Writes the master into the weight, a new plain tensor. Returns the state with its low bits."""
    codec, weight = converter.plan.weight, converter.param.tensor
    rest = {key: x for key, x in state.items() if key not in LOW_BITS}
    if codec.remainder is None:
        weight.copy_(master)
        return rest
    # Every row, also under `shard_state`, so that the replicas are equal without a collective.
    geometry, key = Geometry(Shard(tuple(weight.shape)), "stack"), codec.remainder.buffer.name
    strides = weight.stride() if weight.numel() else None
    low_bits = zeros(weight.shape, strides, codec.remainder.dtype, weight.device)
    noise = Noise(Value(ir.const(0, "f64")), geometry.indexing, "narrow")
    stores = codec.encode(read_float("state", torch.float32, "master"), noise)
    converter.run(stores, geometry, {_MASTER: master, WEIGHT: weight, ("state", key): low_bits})
    return rest | {key: low_bits}
