"""Creates a weight's state, and brings state from anywhere into the form that its plan expects."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.job import is_strided
from ...backends.reference import widest_float
from ...formats.floats import HALVES, REALS, float_buffer
from ...formats.noise import Nearest
from ...formats.state import Blocked, Codec, Part, Plain
from ...formats.weights import REMAINDERS, convert_remainder
from ...rule import ir
from ...rule.option_values import plain
from ...rule.passes import split
from ...rule.trace import Opaque, setting
from ...rule.value import Value
from ..launch.cache import run_once
from ..launch.task import Name
from ..launch.tensors import check_storage
from ..options import Settings, check_number
from ..params import Param
from ..ranks.geometry import Geometry
from ..ranks.shards import Shard, is_dtensor, local
from ..ranks.wrappers import inside
from .definition import Group, StateDict
from .memory import zeros
from .plan import COMPENSATION, Plan, SharedDtypes, block_geometry, check_blocks

LOW_BITS = {each.buffer.name: each for each in REMAINDERS.values()}
BESIDE_THE_WEIGHT = (*LOW_BITS, COMPENSATION)


def _part_beside_the_weight(key: str, value: Any) -> Part:
    if key in LOW_BITS:
        return Part(LOW_BITS[key].buffer, LOW_BITS[key].dtype)
    dtype = value.dtype if isinstance(value, Tensor) and value.dtype in HALVES else torch.float32
    return Part(float_buffer("state", dtype, key), dtype)


def stored_codecs(plan: Plan, codec: Codec, state: Mapping[str, Any]) -> list[Codec]:
    """The formats that `state` holds a slot in, the plain one first."""
    keys = state.keys()
    found = [each for each in plan.block_codecs[codec.name] if any(part.key in keys for part in each.parts)]
    if codec.name not in keys:
        return found
    if (value := state[codec.name]) is None:  # the user has emptied the slot
        return []
    return [
        Plain(codec.name, codec.slot, value.dtype if isinstance(value, Tensor) else torch.float64),
        *found,
    ]


def stored_codec(plan: Plan, codec: Codec, state: Mapping[str, Any]) -> Codec | None:
    """The one that counts: a tensor under torch's key, and otherwise what has been loaded beside ours."""
    found = stored_codecs(plan, codec, state) if state else []
    return next(
        (each for each in found if isinstance(each, Plain) or each != codec), found[0] if found else None
    )


def shared_dtypes(state: Mapping[str, Any]) -> SharedDtypes:
    tensors = [(key, x) for key, x in state.items() if type(x) is Tensor and x.layout == torch.strided]
    return tuple([(key, x.dtype) for key, x in tensors if x.is_cpu and x.is_shared()])


class StateConverter:
    """For one weight. It changes nothing that it is given."""

    def __init__(self, param: Param, plan: Plan, settings: Settings) -> None:
        self.param, self.plan, self.settings = param, plan, settings

    def weight_piece(self) -> Tensor:
        tensor = self.param.tensor
        piece: Tensor = inside(local(tensor)).data
        return piece if is_dtensor(tensor) else self.plan.geometry.shard.select(piece)

    def run(
        self, stores: ir.Stores, geometry: Geometry, pieces: Mapping[Name, Tensor], **numbers: Any
    ) -> None:
        numbers["seed"] = self.settings.seed % 2**32
        run_once(self.param, split(stores), geometry, pieces, self.settings.backend, numbers)

    def _allocate(self, part: Part, shard: Shard) -> Tensor:
        shape = shard.piece()[1]
        # In a channels_last or transposed weight's own layout, a kernel can go by the order in memory.
        strides, follows = None, is_strided(part.buffer) and not self.plan.in_order
        if len(shape) > 1 and follows and not local(self.param.tensor).is_contiguous():
            strides = torch.empty_like(self.weight_piece(), device="meta").stride() if all(shape) else None
        return zeros(shape, strides, part.dtype, self.plan.device_of(part))

    def _shards(self, codec: Codec) -> list[tuple[Part, Shard]]:
        if codec is self.plan.codecs.get(codec.name) and codec.name in self.plan.slot_tensors:
            return self.plan.slot_tensors[codec.name]  # worked out once for all weights that are alike
        return self.plan.shards_of(codec)

    def _stored(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor:
        """The tensor under a part's key, once its shape, dtype and storage have been checked."""
        name, where = part.key, f"the state of {self.param.label}"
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
        return value.detach()

    def _piece(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor:
        """This rank's piece of a stored tensor, on whatever device it is."""
        return shard.unwrap(self._stored(state, part, shard))

    def _stored_parts(self, old: Codec, new: Codec) -> list[tuple[Part, Shard]]:
        """The tensors of a slot in the format `old`. It raises if they cannot be converted to `new`."""
        where, geometry = f"the state of {self.param.label}", self.plan.geometry
        if isinstance(old, Blocked):
            if old != new and (
                len(geometry.shard.shape) < 2 or old.slot.per != "element" or geometry.complex
            ):
                raise ValueError(f"{where} has {old.name!r} in blocks, which do not fit it")
            check_blocks(block_geometry(geometry.shard), self.param.label)
            return self._shards(old)
        assert isinstance(old, Plain)
        fits = old.dtype in REALS and old.dtype.is_complex == new.parts[0].dtype.is_complex
        if not fits and (old.slot.per != "tensor" or old.dtype.is_complex):
            raise ValueError(f"{where} has {old.name!r} of dtype {old.dtype}")
        # A count may be an integer, which has no buffer of its own.
        ((part, shard),) = self._shards(old if isinstance(new, Blocked) else new)
        return [(Part(part.buffer, old.dtype), shard)]

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises whatever `conform` would about a checkpoint's state, but allocates and sends nothing."""
        parts = [
            each
            for codec in self.plan.codecs.values()
            for old in stored_codecs(self.plan, codec, state)
            for each in self._stored_parts(old, codec)
        ]
        for key in state.keys() & BESIDE_THE_WEIGHT:
            parts.append((_part_beside_the_weight(key, state[key]), self.plan.element_shard))
        for part, shard in parts:
            if shard.describes(value := self._stored(state, part, shard)):
                shard.check_piece(value, f"{part.key!r} in the state of {self.param.label}")

    def _adopt(self, state: Mapping[str, Any], old: Part, new: Part, shard: Shard, copy: bool) -> Any:
        """The stored tensor itself if a kernel can use it, otherwise a copy that one can."""
        value, piece = state.get(old.key), self._piece(state, old, shard)
        if (
            not copy
            and shard.describes(value)
            and (piece.dtype, piece.device) == (new.dtype, self.plan.device_of(new))
            and not (piece.is_neg() or piece.is_conj())
            and (is_strided(new.buffer) or piece.is_contiguous())
        ):
            return value
        return shard.wrap(self._allocate(new, shard).copy_(piece.reshape(shard.piece()[1])))

    def _encoded(self, new: Codec, value: Value, sources: Mapping[str, Tensor], **numbers: Any) -> StateDict:
        """New tensors that hold `value`, from one kernel and with no full-size copy between."""
        geometry = block_geometry(self.plan.geometry.shard)
        targets = {part.key: self._allocate(part, shard) for part, shard in self._shards(new)}
        pieces: dict[Name, Tensor] = {("state", key): x for key, x in {**sources, **targets}.items()}
        self.run(new.encode(value, Nearest()), geometry, pieces, **numbers)
        return {part.key: shard.wrap(targets[part.key]) for part, shard in self._shards(new)}

    def _recode(self, pieces: list[Tensor], old: Codec, new: Codec) -> StateDict:
        old = dataclasses.replace(old, name=f"former {old.name}")
        sources = {}
        for part, piece in zip(old.parts, pieces, strict=True):
            piece = piece.to(self.plan.device).resolve_neg()
            sources[part.key] = piece if is_strided(part.buffer) else piece.contiguous()
        return self._encoded(new, old.decode(), sources)

    def convert(self, state: Mapping[str, Any], old: Codec, new: Codec, copy: bool) -> StateDict:
        stored = self._stored_parts(old, new)
        if old != new and (isinstance(old, Blocked) or isinstance(new, Blocked)):
            return self._recode([self._piece(state, *each) for each in stored], old, new)
        return {
            part.key: self._adopt(state, was, part, shard, copy)
            for (was, _), (part, shard) in zip(stored, self._shards(new), strict=True)
        }

    def _create(self, codec: Codec, group: Group) -> StateDict:
        if isinstance(codec.slot, Opaque):
            ((part, shard),) = self._shards(codec)
            with self.plan.device:
                first = codec.slot.start(self.plan.geometry.matrix_shape, group)
            assert first is not None
            return {
                part.key: shard.wrap(
                    self._allocate(part, shard).copy_(shard.select(first.expand(shard.shape)))
                )
            }
        init = codec.slot.init
        start = plain(group[init]) if isinstance(init, str) else init
        check_number(str(init), start)
        if init == "lr" and self.settings.apply_lr_multiplier:
            start = start * plain(group["lr_multiplier"])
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

    def _only_read(self, state: Mapping[str, Any], codec: Codec) -> bool:
        """Whether the state has a slot's codes, and beside them their values, unedited."""
        if not isinstance(codec, Blocked) or not isinstance(held := state.get(codec.name), Tensor):
            return False
        if any(
            getattr(state.get(part.key), "shape", None) != shard.shape for part, shard in self._shards(codec)
        ):
            return False  # the codes are from before a resize
        values = self.decode(state, codec)
        if (held.shape, held.dtype, held.layout) != (values.shape, values.dtype, values.layout):
            return False
        ours, theirs = (
            self.plan.geometry.shard.unwrap(x.detach()).to(self.plan.device) for x in (values, held)
        )
        return bool(torch.isclose(ours, theirs, 0, 0, equal_nan=True).all())

    def conform(self, state: Mapping[str, Any], group: Group, copy: bool = False) -> StateDict:
        if torch.is_inference_mode_enabled():  # state made in it could not be written afterwards
            with torch.inference_mode(False):
                return self.conform(state, group, copy)
        result = {key: x for key, x in state.items() if key not in self.plan.own_keys}
        for name, codec in self.plan.codecs.items():
            if old := stored_codec(self.plan, codec, state):
                result |= self.convert(state, codec if self._only_read(state, codec) else old, codec, copy)
            elif name in self.plan.slot_tensors:
                result |= self._create(codec, group)
        return result | self.low_bits(state, copy)

    def low_bits(self, state: Mapping[str, Any], copy: bool) -> StateDict:
        """The rest of a 16-bit weight, in the plan's format.

        What can be converted only with the weight's own values is kept as it is, since the model may yet be
        loaded: a peer's compensation, and low bits beside a wider weight. See `master.take_in_low_bits`.
        """
        new, shard = self.plan.weight.remainder, self.plan.element_shard
        # A resized weight's are of no use.
        keys = [key for key in BESIDE_THE_WEIGHT if getattr(state.get(key), "shape", None) == shard.shape]
        wide = self.plan.weight.dtype in (torch.float32, torch.float64)
        if keys and (wide or (new is not None and COMPENSATION in keys)):
            kept = _part_beside_the_weight(keys[-1], state[keys[-1]])
            return {kept.key: self._adopt(state, kept, kept, shard, copy)}
        if new is None:
            return {}
        # If torch has merged a checkpoint's with ours, the checkpoint's count.
        found = [LOW_BITS[key] for key in keys]
        old = next((each for each in found if each != new), found[0] if found else None)
        part = Part(new.buffer, new.dtype)
        if old == new:
            return {part.key: self._adopt(state, part, part, shard, copy)}
        piece = self._allocate(part, shard)
        if old is not None:
            piece.copy_(convert_remainder(self._piece(state, Part(old.buffer, old.dtype), shard), old, new))
        return {part.key: shard.wrap(piece)}

    def decode(self, state: Mapping[str, Any], old: Codec) -> Any:
        """A slot as a new tensor of ordinary floats, of at least 32 bits."""
        dtype = torch.promote_types(self.plan.weight.dtype, torch.float32)
        dtype = widest_float(self.plan.device) if old.slot.per == "tensor" else dtype
        return self.convert(state, old, Plain(old.name, old.slot, dtype), copy=True)[old.name]
