"""Creates a weight's state, and brings state from anywhere into the form that its plan expects."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.job import is_strided
from ...backends.reference import widest_float
from ...backends.transfer import needs_pinning
from ...formats.floats import HALVES, REALS, float_buffer
from ...formats.noise import Nearest
from ...formats.state import Blocked, Codec, Part, Plain
from ...formats.weights import REMAINDERS, convert_remainder
from ...rule import ir
from ...rule.ir import BLOCK_SIZE
from ...rule.option_values import plain
from ...rule.passes import split
from ...rule.trace import Opaque, setting
from ...rule.value import Value
from ..launch.cache import run_once
from ..launch.task import WEIGHT, Name
from ..launch.tensors import check_storage
from ..options import Settings, check_number
from ..params import Param
from ..ranks.geometry import Geometry
from ..ranks.shards import Shape, Shard, is_dtensor, local
from ..ranks.wrappers import inside
from .chunks import Lazy, chunks, fill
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


def _rows_of(part: Part, rows: slice, ndim: int) -> slice:
    """What a tensor of the state has for some of its weight's rows, or for whole blocks of a vector."""
    if ndim > 1 or is_strided(part.buffer):
        return rows
    width = BLOCK_SIZE // 2 if part.buffer.storage == "u4" else 1
    return slice(rows.start // BLOCK_SIZE * width, -(-rows.stop // BLOCK_SIZE) * width)


def stored_codecs(plan: Plan, codec: Codec, state: Mapping[str, Any]) -> list[Codec]:
    """The formats that `state` holds a slot in, the plain one first."""
    keys = state.keys()
    found = [each for each in plan.block_codecs[codec.name] if any(part.key in keys for part in each.parts)]
    if codec.name not in keys:
        return found
    if (value := state[codec.name]) is None:  # the user has emptied the slot
        return []
    return [
        Plain(codec.name, codec.slot, value.dtype if isinstance(value, Tensor | Lazy) else torch.float64),
        *found,
    ]


def stored_codec(plan: Plan, codec: Codec, state: Mapping[str, Any]) -> Codec | None:
    """The one that counts: a plain tensor, then a format other than the plan's, then the plan's.

    A slot is there twice if a user has read it, or if torch has merged a checkpoint into our own state.
    """
    found = stored_codecs(plan, codec, state) if state else []
    return next(
        (each for each in found if isinstance(each, Plain) or each != codec), found[0] if found else None
    )


def shared_memory_dtypes(state: Mapping[str, Any]) -> SharedDtypes:
    tensors = [(key, x) for key, x in state.items() if type(x) is Tensor and x.layout == torch.strided]
    return tuple([(key, x.dtype) for key, x in tensors if x.is_cpu and x.is_shared()])


@dataclasses.dataclass
class StateConverter:
    """For one weight. It changes nothing that it is given."""

    param: Param
    plan: Plan
    settings: Settings
    after_copy: Callable[[Any, Tensor], None] | None = None  # gets a stored tensor, and our copy of it
    for_steps: bool = True  # false if the results are for the user, and so need not be pinned

    def weight_piece(self) -> Tensor:
        tensor = self.param.tensor
        piece: Tensor = inside(local(tensor)).data
        return piece if is_dtensor(tensor) else self.plan.geometry.shard.select(piece)

    def run(
        self, stores: ir.Stores, geometry: Geometry, pieces: Mapping[Name, Tensor], **numbers: Any
    ) -> None:
        numbers["seed"] = self.settings.seed % 2**32
        # Offloaded state is converted on the CPU, which the backend for its weight may not serve.
        backend = "auto" if self.plan.offloaded and WEIGHT not in pieces else self.settings.backend
        run_once(self.param, split(stores), geometry, pieces, backend, numbers)

    def _pins(self, part: Part) -> bool:
        device = self.plan.device
        return self.for_steps and self.plan.device_of(part) != device and needs_pinning(device)

    def allocate(self, part: Part, shard: Shard) -> Tensor:
        shape = shard.piece()[1]
        # In a channels_last or transposed weight's own layout, a kernel can go by the order in memory.
        strides, follows = None, is_strided(part.buffer) and not self.plan.in_order
        if len(shape) > 1 and follows and not local(self.param.tensor).is_contiguous():
            strides = torch.empty_like(self.weight_piece(), device="meta").stride() if all(shape) else None
        return self.zeros(part, shape, strides)

    def zeros(self, part: Part, shape: Shape, strides: Shape | None) -> Tensor:
        return zeros(shape, strides, part.dtype, self.plan.device_of(part), self._pins(part))

    def _shards(self, codec: Codec) -> list[tuple[Part, Shard]]:
        if codec is self.plan.codecs.get(codec.name) and codec.name in self.plan.slot_tensors:
            return self.plan.slot_tensors[codec.name]  # worked out once for all weights that are alike
        return self.plan.shards_of(codec)

    def _stored(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor | Lazy:
        """The tensor under a part's key, once its shape, dtype and storage have been checked."""
        name, where = part.key, f"the state of {self.param.label}"
        value = state.get(name)
        if isinstance(value, numbers.Real) and not shard.shape:
            return torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor | Lazy):
            raise ValueError(
                f"{where} has {'no' if value is None else f'a {type(value).__name__} for'} {name!r}"
            )
        if isinstance(value, Tensor) and not shard.shape and value.numel() == 1:
            value = value.reshape(())
        if tuple(value.shape) != shard.shape:
            raise ValueError(
                f"{where} has {name!r} of shape {tuple(value.shape)}, where {shard.shape} is needed"
            )
        if value.dtype != part.dtype:
            raise ValueError(f"{where} has {name!r} of dtype {value.dtype}, where {part.dtype} is needed")
        if isinstance(value, Lazy):
            return value
        if local(value).is_meta:
            raise ValueError(f"{where} has {name!r} on the meta device")
        value = value if value.layout == torch.strided else value.to_dense()
        check_storage(local(value), f"{name!r} in {where}")
        return value.detach()

    def _piece(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor | Lazy:
        """This rank's piece of a stored tensor, on whatever device it is."""
        return shard.unwrap(self._stored(state, part, shard))

    def _of_whole_weight(self, old: Codec) -> "StateConverter | None":
        """A converter for all of a vector or a sample, if it was saved in blocks that the ranks now cut."""
        shard = self.plan.geometry.shard
        has_other_form = len(shard.shape) == 1 or old.slot.every > 1
        if not (isinstance(old, Blocked) and has_other_form and block_geometry(shard).cuts_a_block()):
            return None
        plan = dataclasses.replace(self.plan, geometry=block_geometry(Shard(shard.shape)))
        return StateConverter(self.param, plan, self.settings)

    def _stored_parts(self, old: Codec, new: Codec) -> list[tuple[Part, Shard]]:
        """The tensors of a slot in the format `old`. It raises if they cannot be converted to `new`."""
        where, geometry = f"the state of {self.param.label}", self.plan.geometry
        if isinstance(old, Blocked):
            if old != new and (not geometry.shard.shape or old.slot.per != "element" or geometry.complex):
                raise ValueError(f"{where} has {old.name!r} in blocks, which do not fit it")
            if whole := self._of_whole_weight(old):
                return whole._shards(old)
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
            value = self._stored(state, part, shard)
            if isinstance(value, Tensor) and shard.describes(value):
                shard.check_piece(value, f"{part.key!r} in the state of {self.param.label}")

    def _adopt(self, state: Mapping[str, Any], old: Part, new: Part, shard: Shard, copy: bool) -> Any:
        """The stored tensor itself if a kernel can use it, otherwise a copy that one can."""
        value, piece = state.get(old.key), self._piece(state, old, shard)
        if (
            not copy
            and shard.describes(value)
            and isinstance(piece, Tensor)
            and (piece.dtype, piece.device) == (new.dtype, self.plan.device_of(new))
            and not (piece.is_neg() or piece.is_conj())
            and (is_strided(new.buffer) or piece.is_contiguous())
            and (not self._pins(new) or not piece.numel() or piece.is_pinned())
        ):
            return value
        copied = fill(self.allocate(new, shard), piece)
        del piece  # or `after_copy` would find that the stored tensor's memory has another user
        if self.after_copy is not None:
            self.after_copy(value, copied)
        return shard.wrap(copied)

    def _encoded(
        self, new: Codec, value: Value, sources: Mapping[Part, Tensor | Lazy], **numbers: Any
    ) -> StateDict:
        """New tensors that hold `value`. One chunk of the sources at a time comes to their device."""
        targets = {part: self.allocate(part, shard) for part, shard in self._shards(new)}
        stores, shape = new.encode(value, Nearest()), self.plan.geometry.local_shape
        for rows in chunks(shape) if all(shape) else ():
            pieces: dict[Name, Tensor] = {}
            for part, whole in {**sources, **targets}.items():
                chunk = whole[_rows_of(part, rows, len(shape))].to(self.plan.state_device).resolve_neg()
                pieces["state", part.key] = chunk if is_strided(part.buffer) else chunk.contiguous()
            self.run(stores, block_geometry(Shard((rows.stop - rows.start, *shape[1:]))), pieces, **numbers)
        return {part.key: shard.wrap(targets[part]) for part, shard in self._shards(new)}

    def convert(self, state: Mapping[str, Any], old: Codec, new: Codec, copy: bool) -> StateDict:
        if whole := self._of_whole_weight(old):
            values = whole.decode(state, old)
            state, old = {old.name: values}, Plain(old.name, old.slot, values.dtype)
        stored = self._stored_parts(old, new)
        if old != new and (isinstance(old, Blocked) or isinstance(new, Blocked)):
            former = dataclasses.replace(old, name=f"former {old.name}")
            pieces = [self._piece(state, *each) for each in stored]
            return self._encoded(new, former.decode(), dict(zip(former.parts, pieces, strict=True)))
        return {
            part.key: self._adopt(state, was, part, shard, copy)
            for (was, _), (part, shard) in zip(stored, self._shards(new), strict=True)
        }

    def _create(self, codec: Codec, group: Group) -> StateDict:
        if isinstance(codec.slot, Opaque):
            ((part, shard),) = self._shards(codec)
            with self.plan.state_device:
                first = codec.slot.start(self.plan.geometry.matrix_shape, group)
            assert first is not None
            return {
                part.key: shard.wrap(
                    self.allocate(part, shard).copy_(shard.select(first.expand(shard.shape)))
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
            piece = self.allocate(part, shard)
            if init:
                real = torch.view_as_real(piece) if piece.is_complex() else piece
                real.fill_(start.detach().reshape(()).to(real.device) if isinstance(start, Tensor) else start)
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
        ours, theirs = (self.plan.geometry.shard.unwrap(x.detach()) for x in (values, held))
        return all(
            torch.isclose(ours[rows], theirs[rows].to(ours.device), 0, 0, equal_nan=True).all()
            for rows in chunks(ours.shape)
        )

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
        piece = self.allocate(part, shard)
        if old is not None:
            stored = self._piece(state, Part(old.buffer, old.dtype), shard)
            fill(piece, stored, by=functools.partial(convert_remainder, old=old, new=new))
        return {part.key: shard.wrap(piece)}

    def decode(self, state: Mapping[str, Any], old: Codec) -> Any:
        """A slot as a new tensor of ordinary floats, of at least 32 bits."""
        dtype = torch.promote_types(self.plan.weight.dtype, torch.float32)
        dtype = widest_float(self.plan.device) if old.slot.per == "tensor" else dtype
        for_user = dataclasses.replace(self, for_steps=False)
        return for_user.convert(state, old, Plain(old.name, old.slot, dtype), copy=True)[old.name]
