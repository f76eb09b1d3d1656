"""Creates a weight's state, and brings state from anywhere into the form that its plan expects."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.job import is_strided
from ...formats import state as formats
from ...formats.floats import REALS
from ...formats.noise import Noise
from ...formats.state import BLOCK_FORMATS, Blocked, Codec, Part, Plain
from ...formats.weights import REMAINDERS, convert_remainder
from ...rule import ir
from ...rule.ir import Level
from ...rule.passes import split
from ...rule.trace import setting
from ...rule.value import Value
from ..launch.cache import run_once
from ..launch.task import Name
from ..launch.tensors import check_storage
from ..members import Member
from ..options import Settings
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard, local
from .definition import Group, Live, StateDict
from .memory import zeros
from .plan import Plan, block_geometry, check_blocks

LOW_BITS = {each.buffer.name: each for each in REMAINDERS.values()}


def stored_codec(plan: Plan, codec: Codec, state: Mapping[str, Any]) -> Codec | None:
    """The format that `state` holds a slot in, if it holds it."""
    if not state:
        return None
    value = state.get(codec.name)
    if value is not None:
        return Plain(codec.name, codec.slot, value.dtype if isinstance(value, Tensor) else torch.float64)
    for format in BLOCK_FORMATS:
        candidate = formats.codec(codec.name, codec.slot, format, torch.float32)
        if any(part.key in state and part.key not in plan.codecs for part in candidate.parts):
            return candidate
    return None


def conformed(
    live: Live, member: Member, plan: Plan, state: Mapping[str, Any], copy: bool = False
) -> StateDict:
    """`state` with each slot in its format, place and split, and every slot in use present."""
    group = live.groups[member.group]
    state = live.definition.state_from_peer(dict(state), group) if state else state
    return StateConverter(member, plan, live.settings).conform(state, group, copy)


class StateConverter:
    """For one weight. It changes nothing that it is given."""

    def __init__(self, member: Member, plan: Plan, settings: Settings) -> None:
        self.member, self.plan, self.settings = member, plan, settings

    def weight_piece(self) -> Tensor:
        return self.plan.geometry.shard.unwrap(self.member.param.data)

    def run(
        self, stores: ir.Stores, geometry: Geometry, pieces: Mapping[Name, Tensor], **numbers: Any
    ) -> None:
        numbers["seed"] = self.settings.seed % 2**32
        run_once(self.member, split(stores), geometry, pieces, self.settings.backend, numbers)

    def _allocate(self, part: Part, shard: Shard) -> Tensor:
        shape = shard.piece()[1]
        # The weight's own layout keeps a channels_last or transposed weight on the fast path.
        strides = None
        if len(shape) > 1 and not local(self.member.param).is_contiguous() and is_strided(part.buffer):
            strides = torch.empty_like(self.weight_piece(), device="meta").stride() if all(shape) else None
        return zeros(shape, strides, part.dtype, self.plan.device)

    def _shards(self, codec: Codec) -> list[tuple[Part, Shard]]:
        if codec is self.plan.codecs.get(codec.name) and codec.name in self.plan.slot_tensors:
            return self.plan.slot_tensors[codec.name]  # worked out once for all weights that are alike
        return self.plan.shards_of(codec)

    def _piece(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor:
        """This rank's piece of a stored tensor, on whatever device it is."""
        name, where = part.key, f"the state of {self.member.label}"
        value = state.get(name)
        if isinstance(value, numbers.Real) and not shard.shape:
            return torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{where} has {'no' if value is None else f'a {type(value).__name__} for'} {name!r}"
            )
        if not shard.shape and value.numel() == 1:
            value = value.reshape(())
        if tuple(value.shape) != shard.shape:
            raise ValueError(
                f"{where} has {name!r} of shape {tuple(value.shape)}, where {shard.shape} is needed"
            )
        if value.dtype != part.dtype:
            raise ValueError(f"{where} has {name!r} of dtype {value.dtype}, where {part.dtype} is needed")
        if local(value).is_meta:
            raise ValueError(f"{where} has {name!r} on the meta device")
        value = value if value.layout == torch.strided else value.to_dense()
        check_storage(local(value), f"{name!r} in {where}")
        return shard.unwrap(value.detach())

    def _adopt(self, state: Mapping[str, Any], old: Part, new: Part, shard: Shard, copy: bool) -> Any:
        """The stored tensor itself if a kernel can use it, otherwise a copy that one can."""
        value, piece = state.get(old.key), self._piece(state, old, shard)
        if new.buffer.level != Level.TENSOR and (old.dtype.is_complex != new.dtype.is_complex):
            raise ValueError(f"the state of {self.member.label} has {old.key!r} of dtype {old.dtype}")
        if (
            not copy
            and shard.describes(value)
            and (piece.dtype, piece.device) == (new.dtype, self.plan.device)
            and not (piece.is_neg() or piece.is_conj())
            and (is_strided(new.buffer) or piece.is_contiguous())
        ):
            return value
        return shard.wrap(self._allocate(new, shard).copy_(piece.reshape(shard.piece()[1])))

    def _encoded(self, new: Codec, value: Value, sources: Mapping[str, Tensor], **numbers: Any) -> StateDict:
        """New tensors that hold `value`, from one kernel and with no full-size copy between."""
        geometry = block_geometry(self.plan.geometry.shard)
        check_blocks(geometry, self.member.label)
        targets = {part.key: self._allocate(part, shard) for part, shard in self._shards(new)}
        noise = Noise(Value(ir.const(0, "f64")), geometry.indexing, "convert")
        pieces: dict[Name, Tensor] = {("state", key): x for key, x in {**sources, **targets}.items()}
        self.run(new.encode(value, noise), geometry, pieces, **numbers)
        return {part.key: shard.wrap(targets[part.key]) for part, shard in self._shards(new)}

    def _recode(self, pieces: list[Tensor], old: Codec, new: Codec) -> StateDict:
        old = dataclasses.replace(old, name=f"former {old.name}")
        sources = {}
        for part, piece in zip(old.parts, pieces, strict=True):
            piece = piece.to(self.plan.device).resolve_neg()
            sources[part.key] = piece if is_strided(part.buffer) else piece.contiguous()
        return self._encoded(new, old.decode(), sources)

    def convert(self, state: Mapping[str, Any], old: Codec, new: Codec, copy: bool) -> StateDict:
        if isinstance(old, Plain) and old.slot.per != "tensor" and old.dtype not in REALS:
            raise ValueError(f"the state of {self.member.label} has {old.name!r} of dtype {old.dtype}")
        if old == new or not (isinstance(old, Blocked) or isinstance(new, Blocked)):
            # A count may be an integer, which has no buffer of its own.
            stored = (Part(new.parts[0].buffer, old.dtype),) if isinstance(old, Plain) else old.parts
            return {
                part.key: self._adopt(state, was, part, shard, copy)
                for was, (part, shard) in zip(stored, self._shards(new), strict=True)
            }
        if len(self.plan.geometry.shard.shape) < 2 or old.slot.per != "element" or self.plan.geometry.complex:
            raise ValueError(
                f"the state of {self.member.label} has {old.name!r} in blocks, which do not fit it"
            )
        return self._recode([self._piece(state, *each) for each in self._shards(old)], old, new)

    def _create(self, codec: Codec, group: Group) -> StateDict:
        init = codec.slot.init
        start = group[init] if isinstance(init, str) else init
        if init == "lr":
            start = start * group["lr_multiplier"]
        if init and isinstance(codec, Blocked):
            # The new tensors decode to zeros, and reading them gives the sum its shape.
            return self._encoded(codec, codec.decode() + setting("start"), {}, start=start)
        created = {}
        for part, shard in self._shards(codec):
            piece = self._allocate(part, shard)
            if init:
                real = torch.view_as_real(piece) if piece.is_complex() else piece
                real.fill_(start.detach().reshape(()) if isinstance(start, Tensor) else start)
            created[part.key] = shard.wrap(piece)
        return created

    def conform(self, state: Mapping[str, Any], group: Group, copy: bool = False) -> StateDict:
        if torch.is_inference_mode_enabled():  # state made in it could not be written afterwards
            with torch.inference_mode(False):
                return self.conform(state, group, copy)
        result = {key: x for key, x in state.items() if key not in LOW_BITS}
        for name, codec in self.plan.codecs.items():
            if old := stored_codec(self.plan, codec, state):
                for key in [name] if isinstance(old, Plain) else [part.key for part in old.parts]:
                    result.pop(key, None)
                result |= self.convert(state, old, codec, copy)
            elif name in self.plan.slot_tensors:
                result |= self._create(codec, group)
        return result | self.low_bits(state, copy)

    def low_bits(self, state: Mapping[str, Any], copy: bool) -> StateDict:
        """The rest of a 16-bit weight, in the plan's format."""
        new = self.plan.weight.remainder
        if new is None or self.plan.low_bits is None:
            return {}
        part, shard = self.plan.low_bits
        old = next((each for key, each in LOW_BITS.items() if key in state), None)
        if old == new:
            return {part.key: self._adopt(state, part, part, shard, copy)}
        piece = self._allocate(part, shard)
        if old is not None:
            piece.copy_(convert_remainder(self._piece(state, Part(old.buffer, old.dtype), shard), old, new))
        return {part.key: shard.wrap(piece)}

    def decoded(self, state: Mapping[str, Any]) -> StateDict:
        """A copy with every slot as ordinary floats of at least 32 bits."""
        wide = torch.promote_types(self.member.param.dtype, torch.float32)
        result: StateDict = {}
        for codec in self.plan.codecs.values():
            if old := stored_codec(self.plan, codec, state):
                dtype = codec.parts[0].dtype if codec.slot.per == "tensor" else wide
                result |= self.convert(state, old, Plain(codec.name, codec.slot, dtype), copy=True)
        return result
