"""Work on the gradients alone: making them dense, their norm, and scaling them in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends import Backend
from ..formats.floats import REALS, read_float, write_float
from ..rule import maths
from ..rule.passes import Program, split
from ..rule.trace import number
from ..rule.value import convert
from . import checks, collectives
from .batch import Batch, Task
from .geometry import Geometry
from .members import Member
from .options import Settings
from .shards import Shard, is_dtensor, local, shard_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def settled(param: Any, grad: Any) -> Tensor:
    """A gradient with its values in memory, and split as its weight is. Usually the gradient itself."""
    if is_dtensor(grad) and is_dtensor(param) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    result: Tensor = grad.resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad
    return result


@functools.cache
def _norm_program(dtype: torch.dtype, order: float | None) -> Program:
    """The sum of |g|^order, or the largest |g|. None takes the order at run time."""
    g = read_float("grad", dtype)
    if order == 2:
        result = maths.sum_of_squares(g)
    elif order == math.inf:
        result = maths.amax(abs(g))
    else:
        size = abs(convert(g, "f64"))
        result = maths.total(size if order == 1 else size ** number("order"))
    return split((), (result._node,))


@functools.cache
def _scale_program(dtype: torch.dtype) -> Program:
    return split(
        (write_float("grad", dtype, convert(read_float("grad", dtype), REALS[dtype]) * number("factor")),)
    )


def _values(grad: Tensor) -> Tensor:
    if grad.layout == torch.strided:
        return local(grad)
    return grad._values() if grad.is_sparse else grad.values()


class Gradients:
    """The plans for one optimizer's gradients."""

    def __init__(self) -> None:
        self._batches: dict[object, tuple[Sequence[Member], Batch]] = {}
        self._shares: tuple[Batch, list[DeviceMesh], Tensor] | None = None

    def _batch(
        self,
        purpose: object,
        program: Callable[[torch.dtype], Program],
        members: Sequence[Member],
        grads: list[Tensor],
        backend: Backend,
    ) -> tuple[Batch, list[Tensor]]:
        known, batch = self._batches.get(purpose, (None, None))
        if batch is not None and known == members and batch.watch.fits(grads):
            return batch, grads
        tensors = list(map(_values, grads))
        if batch is None or known != members or not batch.watch.fits(tensors):
            labels = [f"the gradient of {member.label}" for member in members]
            tasks = []
            for i, (x, label) in enumerate(zip(tensors, labels, strict=True)):
                checks.check_kind(x, label)
                geometry = Geometry(Shard(tuple(x.shape)), "stack", x.is_complex())
                tasks.append(Task(program(x.dtype), geometry, {"grad": i}, parameter=i))
            batch = Batch(tasks, tensors, labels, backend)
            self._batches[purpose] = members, batch
        return batch, tensors

    def power_sum(
        self, members: Sequence[Member], grads: list[Tensor], settings: Settings, order: float = 2
    ) -> Tensor:
        """The sum of |g|^order over all gradients on all ranks, or for inf the largest |g|, in float64."""
        if not grads:
            return torch.zeros((), dtype=torch.float64, device="cpu")
        if order != 2:
            grads = [g.abs() if g.is_complex() else g for g in grads]
        kind = order if order in (1, 2, math.inf) else None
        batch, tensors = self._batch(
            kind, lambda dtype: _norm_program(dtype, kind), members, grads, settings.backend
        )
        batch.run(tensors, extras={"order": order})
        home = batch.results()[0].device
        parts = torch.cat([each.to(home, non_blocking=home.type != "cpu") for each in batch.results()])
        meshes, shares = self._spread(batch, members, settings, parts)
        op = "max" if order == math.inf else "sum"
        join: Callable[[Tensor], Tensor] = torch.amax if op == "max" else torch.sum
        if not meshes:
            return join(parts)
        # Row 0 is the gradients on no mesh. Each other row gives a replica its share of one mesh's.
        rows = torch.where(shares > 0, parts * (shares if op == "sum" else 1), 0)
        total = join(rows[0])
        for mesh, row in zip(meshes, rows[1:], strict=True):
            # A gradient that is not finite spoils the total of every rank, whichever mesh it is on.
            part = join(row) + torch.where(total.isfinite(), 0, total)
            for axis in range(mesh.ndim):
                part = collectives.all_reduce(part, op, mesh, axis)
            total = join(torch.stack([total, part]))
        return total

    def _spread(
        self, batch: Batch, members: Sequence[Member], settings: Settings, like: Tensor
    ) -> tuple[list[DeviceMesh], Tensor]:
        if self._shares is None or self._shares[0] is not batch:
            order = [members[task.parameter] for tasks in batch.tasks.values() for task in tasks]
            shards = [shard_of(each.param, each.label, settings.shard_state, math.inf) for each in order]
            meshes = sorted(
                dict.fromkeys(s.mesh for s in shards if s.mesh is not None), key=lambda m: m.size()
            )
            shares = [
                [_share(shard) if shard.mesh == mesh else 0.0 for shard in shards] for mesh in (None, *meshes)
            ]
            self._shares = batch, meshes, like.new_tensor(shares) if meshes else like
        return self._shares[1:]

    def scale_(
        self, members: Sequence[Member], grads: list[Tensor], settings: Settings, factor: Tensor
    ) -> None:
        batch, tensors = self._batch("scale", _scale_program, members, grads, settings.backend)
        batch.run(tensors, extras={"factor": factor}, skip=factor == 1)
        torch.autograd.graph.increment_version(grads)


def _share(shard: Shard) -> float:
    """Replicas count once between them."""
    mesh = shard.mesh
    return (
        1 / math.prod(mesh.size(axis) for axis, cut in enumerate(shard.cuts) if cut.dim is None)
        if mesh
        else 1.0
    )
