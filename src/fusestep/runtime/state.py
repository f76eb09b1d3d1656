"""Creates a weight's state, and brings state from anywhere into the form that its kernel expects."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.job import is_strided
from ..formats import state as formats
from ..formats.floats import REALS, read_float, write_float
from ..formats.noise import Noise
from ..formats.state import BLOCK_FORMATS, Blocked, Codec, Part, Plain
from ..formats.weights import REMAINDERS, convert_remainder
from ..rule import ir
from ..rule.ir import Level
from ..rule.passes import split
from ..rule.trace import number
from ..rule.value import Value
from .batch import Batch, Task
from .geometry import Geometry
from .members import Member, Spec, block_geometry, check_blocks
from .memory import zeros
from .shards import Shard, local

StateDict = dict[str, Any]
_REMAINDER_KEYS = {each.buffer.name: each for each in REMAINDERS.values()}


def stored_codec(codec: Codec, state: Mapping[str, Any]) -> Codec | None:
    """The format that `state` holds a slot in, if it holds it."""
    if not state:
        return None
    value = state.get(codec.name)
    if value is not None:
        return Plain(codec.name, codec.slot, value.dtype if isinstance(value, Tensor) else torch.float64)
    candidates = [formats.codec(codec.name, codec.slot, each, torch.float32) for each in BLOCK_FORMATS]
    return next((each for each in candidates if any(part.buffer.name in state for part in each.parts)), None)


@dataclasses.dataclass(frozen=True)
class Keeper:
    """Looks after one weight's state. It changes nothing that it is given."""

    member: Member
    spec: Spec
    backend: Backend
    seed: int

    def _weight(self) -> Tensor:
        return self.spec.geometry.shard.unwrap(self.member.param.data)

    def _allocate(self, part: Part, shard: Shard) -> Tensor:
        shape = shard.piece()[1]
        like_weight = is_strided(part.buffer) and len(shape) > 1
        # The weight's own layout keeps a channels_last or transposed weight on the fast path.
        strides = None
        if like_weight and all(shape) and not local(self.member.param).is_contiguous():
            strides = torch.empty_like(self._weight(), device="meta").stride()
        return zeros(shape, strides, part.dtype, self.spec.device)

    def _shards(self, codec: Codec) -> list[tuple[Part, Shard]]:
        if codec not in self.spec.recipe.codecs:
            geometry = self.spec.geometry
            return [(part, geometry.state_shard(part.buffer, codec.slot.keepdim)) for part in codec.parts]
        # Weights that are alike share a spec, which has worked these out once.
        return [each for each in self.spec.state if each[0] in codec.parts]

    def _piece(self, state: Mapping[str, Any], part: Part, shard: Shard) -> Tensor:
        """This rank's piece of a stored tensor, on whatever device it is."""
        name, where = part.buffer.name, f"the state of {self.member.label}"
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
        piece = shard.unwrap(value).detach()
        if (
            piece.numel()
            and piece.device.type in ("cpu", "cuda")
            and piece.untyped_storage().nbytes() < piece.itemsize
        ):
            raise ValueError(f"the storage of {name!r} in {where} has been freed")
        return piece

    def _adopt(self, state: Mapping[str, Any], old: Part, new: Part, shard: Shard, copy: bool) -> Any:
        """The stored tensor itself if a kernel can use it, otherwise a copy that one can."""
        value, piece = state.get(old.buffer.name), self._piece(state, old, shard)
        if new.buffer.level != Level.TENSOR and (old.dtype.is_complex != new.dtype.is_complex):
            raise ValueError(f"the state of {self.member.label} has {old.buffer.name!r} of dtype {old.dtype}")
        if (
            not copy
            and shard.describes(value)
            and (piece.dtype, piece.device) == (new.dtype, self.spec.device)
            and not (piece.is_neg() or piece.is_conj())
            and (is_strided(new.buffer) or piece.is_contiguous())
        ):
            return value
        return shard.wrap(self._allocate(new, shard).copy_(piece.reshape(shard.piece()[1])))

    def _run(
        self, stores: ir.Stores, geometry: Geometry, tensors: Mapping[str, Tensor], **extras: Any
    ) -> None:
        task = Task(
            split(stores), geometry, {name: i for i, name in enumerate(tensors)}, 0, self.member.index
        )
        labels = [f"{name!r} of {self.member.label}" for name in tensors]
        values = list(tensors.values())
        Batch([task], values, labels, self.backend).run(values, extras={"seed": self.seed, **extras})

    def _encoded(self, new: Codec, value: Value, sources: Mapping[str, Tensor], **extras: Any) -> StateDict:
        """New tensors that hold `value`, from one kernel and with no full-size copy between."""
        geometry = block_geometry(self.spec.geometry.shard)
        check_blocks(geometry, self.member.label)
        targets = {part.buffer.name: self._allocate(part, shard) for part, shard in self._shards(new)}
        noise = Noise(Value(ir.const(0, "f64")), geometry.indexing, "convert")
        self._run(new.encode(value, noise), geometry, {**sources, **targets}, **extras)
        return {part.buffer.name: shard.wrap(targets[part.buffer.name]) for part, shard in self._shards(new)}

    def _recode(self, pieces: list[Tensor], old: Codec, new: Codec) -> StateDict:
        old = dataclasses.replace(old, name=f"old_{old.name}")
        sources = {}
        for part, piece in zip(old.parts, pieces, strict=True):
            piece = piece.to(self.spec.device).resolve_neg()
            sources[part.buffer.name] = piece if is_strided(part.buffer) else piece.contiguous()
        return self._encoded(new, old.decode(), sources)

    def convert(self, state: Mapping[str, Any], old: Codec, new: Codec, copy: bool) -> StateDict:
        if isinstance(old, Plain) and old.slot.per != "tensor" and old.dtype not in REALS:
            raise ValueError(f"the state of {self.member.label} has {old.name!r} of dtype {old.dtype}")
        if old == new or not (isinstance(old, Blocked) or isinstance(new, Blocked)):
            return {
                part.buffer.name: self._adopt(state, was, part, shard, copy)
                for was, (part, shard) in zip(self._stored_parts(old, new), self._shards(new), strict=True)
            }
        if len(self.spec.geometry.shard.shape) < 2 or old.slot.per != "element" or self.spec.geometry.complex:
            raise ValueError(
                f"the state of {self.member.label} has {old.name!r} in blocks, which do not fit it"
            )
        return self._recode([self._piece(state, *each) for each in self._shards(old)], old, new)

    @staticmethod
    def _stored_parts(old: Codec, new: Codec) -> tuple[Part, ...]:
        # A count may be an integer, which has no buffer of its own.
        return (Part(new.parts[0].buffer, old.dtype),) if isinstance(old, Plain) else old.parts

    def _create(self, codec: Codec, group: Mapping[str, Any]) -> StateDict:
        init = codec.slot.init
        start = group[init] if isinstance(init, str) else init
        if init == "lr":
            start = start * group["lr_multiplier"]
        if isinstance(codec, Blocked) and init:
            # The new tensors decode to zeros, and reading them gives the sum its shape.
            return self._encoded(codec, codec.decode() + number("start"), {}, start=start)
        created = {}
        for part, shard in self._shards(codec):
            piece = self._allocate(part, shard)
            if init:
                real = torch.view_as_real(piece) if piece.is_complex() else piece
                real.fill_(start.detach().reshape(()) if isinstance(start, Tensor) else start)
            created[part.buffer.name] = shard.wrap(piece)
        return created

    def conform(self, state: Mapping[str, Any], group: Mapping[str, Any], copy: bool = False) -> StateDict:
        """`state` with each slot in its format, place and split, and every slot in use present."""
        result, in_use = dict(state), {each.name for each in self.spec.recipe.codecs}
        with torch.inference_mode(False), torch.no_grad():
            for codec in self.spec.codecs.values():
                old = stored_codec(codec, state)
                for part in self._stored_parts(old, codec) if old else ():
                    result.pop(codec.name if isinstance(old, Plain) else part.buffer.name, None)
                if old:
                    result |= self.convert(state, old, codec, copy)
                elif codec.name in in_use:
                    result |= self._create(codec, group)
            return {key: x for key, x in result.items() if key not in _REMAINDER_KEYS} | self._remainder(
                state, copy
            )

    def _remainder(self, state: Mapping[str, Any], copy: bool) -> StateDict:
        new = self.spec.recipe.weight.remainder
        if new is None:
            return {}
        part, shard = self.spec.state[-1]
        old = next((each for key, each in _REMAINDER_KEYS.items() if key in state), None)
        if old == new:
            return {part.buffer.name: self._adopt(state, part, part, shard, copy)}
        piece = self._allocate(part, shard)
        if old is not None:
            piece.copy_(convert_remainder(self._piece(state, Part(old.buffer, old.dtype), shard), old, new))
        return {part.buffer.name: shard.wrap(piece)}

    def decoded(self, state: Mapping[str, Any]) -> StateDict:
        """A copy with every slot as ordinary floats of at least 32 bits."""
        wide = torch.promote_types(self.member.param.dtype, torch.float32)
        result: StateDict = {}
        for codec in self.spec.codecs.values():
            if old := stored_codec(codec, state):
                dtype = codec.parts[0].dtype if codec.slot.per == "tensor" else wide
                result |= self.convert(state, old, Plain(codec.name, codec.slot, dtype), copy=True)
        return result

    def master_weight(self, state: Mapping[str, Any]) -> Tensor:
        param, codec = self.member.param, self.spec.recipe.weight
        if codec.remainder is None or not state.keys() & _REMAINDER_KEYS.keys():
            return param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
        shard = self.spec.geometry.shard
        master = torch.empty(shard.piece()[1], dtype=torch.float32, device=self.spec.device)
        tensors = {name: local(x) for name, x in self._remainder(state, False).items()}
        stores = (write_float("master", torch.float32, codec.decode()),)
        self._run(stores, Geometry(shard, "stack"), tensors | {"weight": self._weight(), "master": master})
        result: Any = self.spec.state[-1][1].wrap(master)
        whole: Tensor = result.full_tensor() if shard.kind == "rows" else result
        return whole

    def narrow(self, state: Mapping[str, Any], master: Tensor) -> StateDict:
        """Writes an fp32 master into the weight, a new plain tensor. Returns the state with its low bits."""
        codec, weight = self.spec.recipe.weight, self.member.param
        rest = {key: x for key, x in state.items() if key not in _REMAINDER_KEYS}
        if codec.remainder is None:
            weight.copy_(master)
            return rest
        # Every row, also under `shard_state`, so that the replicas are equal without a collective.
        geometry = Geometry(Shard(tuple(weight.shape)), "stack")
        strides = weight.stride() if weight.numel() else None
        dropped = {
            codec.remainder.buffer.name: zeros(weight.shape, strides, codec.remainder.dtype, weight.device)
        }
        noise = Noise(Value(ir.const(0, "f64")), geometry.indexing, "narrow")
        stores = codec.encode(read_float("master", torch.float32), noise)
        self._run(stores, geometry, {"master": master, "weight": weight} | dropped)
        return rest | dropped
