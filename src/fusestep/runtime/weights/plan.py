"""A plan: how one kind of weight is updated, and the form that its state takes."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ... import _torch
from ...backends import Backend, choose
from ...backends.reference import widest_float
from ...formats import state as formats
from ...formats.floats import HALVES, REALS
from ...formats.noise import Indexing
from ...formats.state import BLOCK_FORMATS, INTEGERS, Blocked, Codec, Count, Part, Plain
from ...formats.weights import REMAINDERS, WeightCodec
from ...rule import ir
from ...rule.global_sums import SHARED
from ...rule.ir import BLOCK_SIZE, Level
from ...rule.passes import Program
from ...rule.tiny_matrices import for_tiny_matrices
from ...rule.trace import Opaque, Rule, Slot, StateFormat, Trace
from ..launch.tensors import check_kind
from ..options import check_common_options
from ..params import Param
from ..ranks.geometry import Geometry, matrix_shape
from ..ranks.shards import Shape, Shard, local, shard_of
from ..ranks.wrappers import is_wrapper
from . import average, named
from .definition import Group, OptimizerView
from .flags import ANY_MATRIX, Flags, check_masks_are_served, traced
from .program import STEP_ONLY, Variant, update_program

# What a peer has kept beside a 16-bit weight, as a number to add to it. The next step makes low bits of it.
COMPENSATION = "weight_compensation"
SharedDtypes = tuple[tuple[str, torch.dtype], ...]  # of the state's tensors that are in shared memory
OpaqueShapes = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True, eq=False)
class Plan:
    flags: Flags
    trace: Trace
    weight: WeightCodec
    codecs: Mapping[str, Codec]  # of every declared slot
    used: tuple[Codec, ...]  # of the slots in use
    averages: tuple[Codec, ...]  # those of them that hold the weight's average
    geometry: Geometry
    device: torch.device  # the weight's, where the step runs
    state_device: torch.device
    tasks: dict[Hashable, Any] = field(default_factory=dict)  # for `step/updater.py` to lend to new weights
    _programs: dict[Hashable, Program] = field(default_factory=dict)

    def program(
        self, grad: torch.dtype | None, variant: Variant = STEP_ONLY, indexing: Indexing | None = None
    ) -> Program:
        indexing = indexing or self.geometry.indexing
        key = grad, variant, indexing
        if key not in self._programs:
            own = self.trace, self.weight, self.used, self.averages, indexing, self.flags.maximize
            variant = variant._replace(clip_alone=self.flags.clips_alone)
            self._programs[key] = update_program(*own, grad, variant)
        return self._programs[key]

    def fitted(self, program: Program, backend: Backend) -> Program:
        """The CPU's kernels have a way of their own with tiny matrices."""
        extents = self.geometry.whole_matrices if self.geometry.by_rows else None
        if extents is None or choose(backend, self.device)[0] != "llvm":
            return program
        return for_tiny_matrices(program, extents)

    def why_every_row(self, sparse_dim: int, weight: torch.Tensor, state: Mapping[str, object]) -> str | None:
        """Why a step cannot visit just the rows of a sparse gradient."""
        tensors = [
            x for x in (weight, *(state.get(part.key) for part, _ in self.state)) if torch.is_tensor(x)
        ]
        geometry, shape = self.geometry, self.geometry.shard.shape
        whole_rows = sparse_dim == 1 and (len(shape) == 2 or (len(shape) > 2 and geometry.view == "flatten"))
        if self.averages:
            return "ema_decay averages every row"
        if geometry.shard.mesh is not None:
            return "the weight or its state is split over ranks"
        if not all(shape) or any(is_wrapper(x) or x.is_sparse or not x.is_contiguous() for x in tensors):
            return "the weight or its state is not a plain, contiguous tensor"
        if self.in_blocks and not whole_rows:
            return "the gradient's entries are not whole rows, as the state's blocks are"
        return named.obstacle(self.trace, whole_rows)

    @functools.cached_property
    def in_blocks(self) -> bool:
        return any(isinstance(each, Blocked) for each in self.used)

    @functools.cached_property
    def in_order(self) -> bool:
        """Whether a step must take the elements in their own order, however the weight is laid out."""
        return _rounds_at_random(self.weight, list(self.used))

    @property
    def offloaded(self) -> bool:
        return self.state_device != self.device

    def device_of(self, part: Part) -> torch.device:
        """Where a tensor of the state lies. Counts and other single numbers stay with the weight."""
        return self.device if part.buffer.level == Level.TENSOR else self.state_device

    def shards_of(self, codec: Codec) -> list[tuple[Part, Shard]]:
        """The tensors that hold a slot in any format, with their shapes and splits."""
        return [(part, self.geometry.state_shard(part.buffer, codec.slot.keepdim)) for part in codec.parts]

    @functools.cached_property
    def decoded_keys(self) -> tuple[str, ...]:
        """The slots that are stored as codes. A tensor under such a key is a user's, read or assigned."""
        return tuple(each.name for each in self.used if isinstance(each, Blocked))

    @functools.cached_property
    def block_codecs(self) -> dict[str, list[Codec]]:
        """Each slot's block formats, but for those whose keys are other slots' names."""
        every = {
            name: formats.sampled(name, own.slot)
            if own.slot.every > 1
            else [formats.codec(name, own.slot, format, torch.float32) for format in BLOCK_FORMATS]
            for name, own in self.codecs.items()
        }
        return {
            name: [each for each in codecs if not any(part.key in self.codecs for part in each.parts)]
            for name, codecs in every.items()
        }

    @functools.cached_property
    def own_keys(self) -> set[str]:
        """Every key that we may store anything under, in any format."""
        codes = {part.key for codecs in self.block_codecs.values() for each in codecs for part in each.parts}
        return {*self.codecs, *codes, COMPENSATION, *(each.buffer.name for each in REMAINDERS.values())}

    @functools.cached_property
    def shards_by_key(self) -> dict[str, Shard]:
        """The shapes and splits of those that a checkpoint can be read into piece by piece."""
        keys = average.AVERAGE, *(each.buffer.name for each in REMAINDERS.values())
        shards = dict.fromkeys(keys, self.element_shard)
        blocks = bool(self.geometry.shard.shape) and not block_geometry(self.geometry.shard).cuts_a_block()
        for name, own in self.codecs.items():
            for codec in (Plain(name, own.slot, torch.float32), *(self.block_codecs[name] if blocks else ())):
                shards |= {part.key: shard for part, shard in self.shards_of(codec)}
        return shards

    @functools.cached_property
    def slot_tensors(self) -> dict[str, list[tuple[Part, Shard]]]:
        return {codec.name: self.shards_of(codec) for codec in self.used}

    @functools.cached_property
    def element_shard(self) -> Shard:
        """The shape and split of state that has a value for each element of the weight."""
        return self.geometry.state_shard(REMAINDERS["master32"].buffer)

    @functools.cached_property
    def low_bits(self) -> tuple[Part, Shard] | None:
        """The tensor that holds the rest of a 16-bit weight, if its format has one."""
        remainder = self.weight.remainder
        if remainder is None:
            return None
        return Part(remainder.buffer, remainder.dtype), self.element_shard

    @functools.cached_property
    def state(self) -> list[tuple[Part, Shard]]:
        """Every tensor of the state that is in use."""
        slots = [each for tensors in self.slot_tensors.values() for each in tensors]
        return slots if self.low_bits is None else [*slots, self.low_bits]

    @functools.cached_property
    def zeros(self) -> list[tuple[str, Shape, torch.dtype]] | None:
        """The key, shape and dtype of each tensor, if new state is plain zeros on the weight's device."""
        special = any(isinstance(each.slot, Opaque) or each.slot.init for each in self.used)
        if special or self.offloaded or self.geometry.shard.mesh is not None:
            return None
        return [(part.key, shard.shape, part.dtype) for part, shard in self.state]

    @property
    def state_bytes(self) -> int:
        """On this rank."""
        return sum(math.prod(shard.piece()[1]) * part.dtype.itemsize for part, shard in self.state)


@functools.lru_cache(maxsize=1024)
def _needs_matrices(trace: Trace) -> bool:
    return any(x.level not in (Level.TENSOR, Level.ELEMENT) for x in ir.walk(trace.roots))


def _opaque_shapes(flags: Flags, shape: Shape, group: Group) -> OpaqueShapes:
    if not flags.opaque:
        return ()
    matrix = matrix_shape(shape, flags.view_of(shape))
    with torch.device("meta"):
        starts = [(name, slot.start(matrix, group)) for name, slot in flags.opaque.items()]
    return tuple((name, tuple(x.shape)) for name, x in starts if x is not None and x.numel())


def _rounds_at_random(weight: WeightCodec, codecs: list[Codec]) -> bool:
    narrow = any(isinstance(each, Blocked) or each.parts[0].dtype in HALVES for each in codecs)
    return narrow or (weight.dtype in HALVES and weight.format in ("stochastic", "master24"))


def _kept_codec(name: str, slot: Slot, dtype: torch.dtype, usual: Codec) -> Codec:
    """Other processes use this very tensor, so the kernel takes it as it is."""
    if dtype in INTEGERS and name == "step":
        return Count(name, slot, dtype)
    same_kind = dtype in REALS and dtype.is_complex == usual.parts[0].dtype.is_complex
    return Plain(name, slot, dtype) if same_kind else usual


def _sample_codec(name: str, slot: Slot, wide: torch.dtype, shard: Shard | None) -> Codec:
    """Only the samples where the weight can have blocks, and otherwise a tensor of its shape."""
    if wide != torch.float32:
        return Plain(name, slot, wide)
    fits = shard and formats.format_for_shape("int8", shard.shape) == "int8"
    compact = (
        formats.sampled(name, slot) if shard and fits and not block_geometry(shard).cuts_a_block() else []
    )
    return compact[0] if compact else Plain(name, slot, torch.bfloat16)


def _make_plan(
    flags: Flags,
    shard: Shard,
    dtype: torch.dtype,
    device: torch.device,
    shared: SharedDtypes,
    state_format: StateFormat,
    opaque: OpaqueShapes,
) -> Plan:
    trace = traced(flags, REALS[dtype], len(shard.shape))
    by_rows, view = _needs_matrices(trace), flags.view_of(shard.shape)
    wanted: StateFormat = "fp32" if dtype.is_complex else formats.format_for_shape(state_format, shard.shape)
    # The rule's rows are not the rows that hold the blocks. A call could bear that, but checkpoints of
    # whole groups of stacks have bf16.
    unblocked = (
        (by_rows or (trace.calls and flags.view == "stack")) and view == "stack" and len(shard.shape) > 2
    )
    if wanted in BLOCK_FORMATS and unblocked:
        wanted = "bf16"
    if wanted in BLOCK_FORMATS and len(shard.shape) == 1 and block_geometry(shard).cuts_a_block():
        wanted = "bf16"
    codecs = {}
    for name, slot in flags.slots.items():
        wide = widest_float(device) if slot.per == "tensor" else torch.float32 if dtype in HALVES else dtype
        if slot.every > 1:
            codecs[name] = _sample_codec(name, slot, wide, None if unblocked else shard)
        elif slot.per not in SHARED and (not isinstance(slot, Opaque) or name in dict(opaque)):
            codecs[name] = formats.codec(name, slot, formats.format_for_slot(wanted, slot), wide)
    for name, held in shared:
        if name in codecs:
            codecs[name] = _kept_codec(name, flags.slots[name], held, codecs[name])

    weight = WeightCodec(dtype, flags.options["weight_format"])
    used = [
        codec for name, codec in codecs.items() if name in {**trace.state, **trace.kept} and name != "step"
    ]
    for codec in used:
        for part in codec.parts:
            if part.key != codec.name and part.key in codecs:
                raise ValueError(
                    f"a slot cannot be named {part.key!r}: {codec.name!r} is stored under that key"
                )
    counted = flags.counts_steps or "step" in trace.state or any(x.attr.counts for x in trace.calls)
    if counted or _rounds_at_random(weight, used):
        used.append(codecs["step"])
    averages = tuple(codecs[name] for name in average.SLOTS if flags.averages)
    geometry = Geometry(shard, view, dtype.is_complex, by_rows, opaque=opaque)
    if not by_rows and any(isinstance(each, Blocked) for each in used):
        geometry = replace(block_geometry(shard), rule_view=view, opaque=opaque)
    return Plan(
        flags,
        trace,
        weight,
        codecs,
        (*used, *averages),
        averages,
        geometry,
        device,
        state_device=torch.device("cpu") if flags.offloads and device.type != "meta" else device,
    )


# Optimizers share the plans of whole weights. That of a sharded one would keep its mesh alive.
_shared_plan = functools.lru_cache(maxsize=4096)(_make_plan)


def _shape_of(param: Param) -> Shape:
    """A lazy module's weight has none before its first forward pass."""
    return ANY_MATRIX if torch.nn.parameter.is_lazy(param.tensor) else tuple(param.tensor.shape)


class Planner:
    """Makes plans for the groups as they are now. Weights that are alike share one."""

    def __init__(self, opt: OptimizerView, rule: Rule | None = None) -> None:
        self._opt = opt
        self._rule = rule or opt.definition.rule
        self._flags: dict[Hashable, Flags] = {}
        self._plans: dict[Hashable, Plan] = {}

    def flags(self, group: int, shape: Shape = ANY_MATRIX) -> Flags:
        opt, options = self._opt, self._opt.groups[group]
        key = group, *opt.definition.flags_for(shape, options).items()
        if key not in self._flags:
            check_common_options(options, opt.settings)
            self._flags[key] = Flags(opt.definition, opt.settings, self._rule, options, shape)
        return self._flags[key]

    def flags_of(self, param: Param) -> Flags:
        return self.flags(param.group, _shape_of(param))

    def traces(self, params: Iterable[Param]) -> list[Trace]:
        """Of the rule for these weights, which need not be ready for a step."""
        kinds = [
            (self.flags_of(m), REALS[m.tensor.dtype], len(_shape_of(m)))
            for m in params
            if m.tensor.dtype in REALS
        ]
        return [traced(*kind) for kind in dict.fromkeys(kinds)]

    def plan(self, param: Param, shared: SharedDtypes = ()) -> Plan:
        tensor, settings, definition = param.tensor, self._opt.settings, self._opt.definition
        check_kind(tensor, param.label)
        shard = shard_of(tensor, param.label, settings.shard_state, settings.shard_min_bytes)
        group = self._opt.groups[param.group]
        definition.check_weight(tensor, group, param.label)
        state_format = definition.state_format_of(tensor, group)
        if state_format in BLOCK_FORMATS and tensor.ndim == 1 and _torch.is_piece_of_flat_shard(tensor):
            state_format = "bf16"  # FSDP1 saves only state that has its weight's shape, and so no scales
        key = param.group, shard, tensor.dtype, local(tensor).device, shared, state_format
        if (plan := self._plans.get(key)) is None:
            flags = self.flags(param.group, shard.shape)
            make = _shared_plan if shard.mesh is None else _make_plan
            plan = make(flags, *key[1:], _opaque_shapes(flags, shard.shape, group))
            if flags.masks and flags.rule == definition.rule:
                check_masks_are_served(definition.name, flags, plan.trace)
            if tensor.is_complex() and (plan.geometry.by_rows or plan.trace.calls):
                raise RuntimeError(
                    f"{definition.name} does not support complex parameters, such as {param.label}"
                )
            if plan.in_blocks:
                check_blocks(plan.geometry, param.label)
            self._plans[key] = plan
        return plan


def block_geometry(shard: Shard) -> Geometry:
    """Blocks lie within a vector, or a row of `w.flatten(1)`. Rows of whole blocks may be run as one."""
    return Geometry(shard, "flatten", by_rows=math.prod(shard.shape[1:]) % BLOCK_SIZE != 0)


def check_blocks(geometry: Geometry, label: str) -> None:
    if geometry.cuts_a_block():
        raise ValueError(
            f"{label} is split as {geometry.shard.placements}, which cuts through the "
            f'{BLOCK_SIZE}-element blocks of its state format. Use state_format="bf16" for it'
        )
