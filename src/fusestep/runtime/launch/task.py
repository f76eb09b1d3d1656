"""A task: one program, and the spec that each of one weight's tensors must have to run it."""

import functools
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ... import _torch
from ...backends.job import is_strided
from ...rule.ir import Buffer, Role
from ...rule.passes import Program
from ..params import Param
from ..ranks.geometry import Geometry
from ..ranks.shards import Shape, Shard, contiguous_strides, is_dtensor, local
from ..ranks.wrappers import inside, is_wrapper, shows_what_it_holds
from .native import native
from .overlap import collide
from .tensors import TensorSpec, check_storage, reach

# A tensor's role and, if it is state, its key.
Name = tuple[Role, str]
WEIGHT: Name = ("weight", "")
GRAD: Name = ("grad", "")
INDEX: Name = ("index", "")


class Operand(NamedTuple):
    name: Name
    spec: TensorSpec
    span: int
    written: bool


def label_of(name: Name, param: Param) -> str:
    role, key = name
    prefixes = {"weight": "", "grad": "the gradient of ", "index": "the gradient's indices of "}
    return prefixes.get(role, f"{key!r} of ") + param.label


def addressing(
    program: Program, geometry: Geometry, strides: Mapping[Name, Shape]
) -> tuple[int, dict[str, int]]:
    """The `ndim` and the facts of a job whose tensors have these strides."""
    if program.picks:
        return 0, {}
    layouts: dict[Buffer, Shape] = {}
    for buffer in filter(is_strided, program.buffers if all(geometry.local_shape) else ()):
        dense = contiguous_strides(geometry.local_shape)
        layouts[buffer] = dense if buffer.role == "matrix" else strides[buffer.role, buffer.name]
    unordered = not program.ordered and bool(layouts)
    return geometry.addressing(layouts, unordered and program.flat, unordered and bool(geometry.local_shape))


class KernelSignature:
    """The tensors that a program's kernels take, with their specs. Weights that are alike share one.

    `tensors` has each one's name, spec and dispatch keys. `absent` are keys that the state must not have.
    """

    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        tensors: tuple[tuple[Name, TensorSpec, int], ...],
        absent: tuple[str, ...],
    ) -> None:
        specs = {name: spec for name, spec, _ in tensors}
        written = {(buffer.role, buffer.name) for buffer in program.written}
        written |= {("state", each.attr) for each in program.kept}
        # Kernels expect the program's tensors first. The others are only checked.
        names = dict.fromkeys([*((buffer.role, buffer.name) for buffer in program.tensors), *specs])
        self.operands = [Operand(name, specs[name], specs[name].span, name in written) for name in names]
        self.places = {name: i for i, name in enumerate(names)}
        self.absent = absent
        devices = [each.spec.device for each in self.operands]
        self.device = next((each for each in devices if each.type != "cpu"), devices[0])
        self.offloaded = [i for i, each in enumerate(devices) if each != self.device]  # their places
        self.writes_weight = WEIGHT in written
        self.spans = array("q", [each.span for each in self.operands])
        self.written = array("q", [each.written for each in self.operands])
        self.extents = geometry.flat_extents if program.flat else geometry.extents
        self.ndim, self.facts = addressing(program, geometry, {name: specs[name].strides for name in specs})
        self.faults = [(each.name, fault) for each in self.operands if (fault := _fault(each))]
        self.record = array("q", [len(self.operands), len(absent), *map(id, absent)])
        if (checks := native()) is not None and not self.faults:
            dispatch_keys = {name: keys for name, _, keys in tensors}
            for name, spec, *_ in self.operands:
                self.record.fromlist(checks.operand(*name, spec, dispatch_keys[name]))

    def spec(self, name: Name) -> TensorSpec:
        return self.operands[self.places[name]].spec


def _fault(operand: Operand) -> str | None:
    spec = operand.spec
    if spec.device.type == "meta":
        return "is on the meta device, so it has no values. Initialize it on a real device first"
    if operand.written and operand.span and not reach(spec.shape, spec.strides)[1] and collide([(0, spec)]):
        return "overlaps itself, as an expanded tensor does. Use a clone()"
    return None


_signature = functools.lru_cache(maxsize=4096)(KernelSignature)


class Task(NamedTuple):
    param: Param
    program: Program
    geometry: Geometry
    signature: KernelSignature
    # Set if kernels get only the insides of the user's tensors: a DTensor's shard, a wrapper's contents, or
    # this rank's rows. It describes the outer tensors, so that a change of those is noticed too.
    outer_specs: dict[Name, object] | None = None

    def of(self, param: Param) -> "Task":
        return Task(param, self.program, self.geometry, self.signature, self.outer_specs)

    @property
    def sharded(self) -> bool:
        return self.outer_specs is not None and self.geometry.shard.mesh is not None


def make_task(
    param: Param,
    program: Program,
    geometry: Geometry,
    pieces: Mapping[Name, Tensor],
    absent: tuple[str, ...] = (),
) -> Task:
    """For plain dense tensors, which kernels take as they are."""
    checks = native()
    described = [
        (name, TensorSpec.of(x), checks.dispatch_keys(x) if checks else 0) for name, x in pieces.items()
    ]
    signature = _signature(program, geometry.without_mesh, tuple(described), absent)
    for name, fault in signature.faults:
        raise ValueError(f"{label_of(name, param)} {fault}")
    return Task(param, program, geometry, signature)


def make_indirect_task(
    param: Param,
    program: Program,
    geometry: Geometry,
    tensors: Mapping[Name, Tensor],
    absent: tuple[str, ...],
) -> Task:
    """For a weight that is sharded or is a wrapper subclass, with its tensors as the user holds them."""
    weight = local(tensors[WEIGHT])
    if is_wrapper(weight) and not shows_what_it_holds(weight):
        raise TypeError(
            f"{param.label} is a {type(weight).__name__}, whose values are not those that it holds"
        )
    task = make_task(param, program, geometry, pieces_of(param, geometry.shard, tensors), absent)
    return task._replace(outer_specs=outer_specs_of(tensors))


def outer_specs_of(tensors: Mapping[Name, Any]) -> dict[Name, object]:
    return {
        name: _torch.dtensor_spec(x)
        if is_dtensor(x)
        else (getattr(x, "shape", None), getattr(x, "layout", None), isinstance(x, Tensor) and is_wrapper(x))
        for name, x in tensors.items()
    }


def pieces_of(param: Param, shard: Shard, tensors: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
    """The plain tensors that this rank's kernels work on."""
    pieces = {name: local(x) for name, x in tensors.items()}
    pieces[WEIGHT] = inside(pieces[WEIGHT])
    if shard.kind == "rows":
        for name in pieces.keys() & {WEIGHT, GRAD}:
            check_storage(pieces[name], label_of(name, param))  # all of it: the all-gather writes the rest
            pieces[name] = shard.select(pieces[name].detach())
    return pieces
