"""Work on the gradients alone: making them dense, their norm, and scaling them in place."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.transfer import capturing, keep_for_replays, upload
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


def settled(param: Any, grad: Any, label: str = "a weight") -> Tensor:
    """A gradient with its values in memory, and split as its weight is. Usually the gradient itself."""
    if is_dtensor(grad) and is_dtensor(param):
        if grad.device_mesh != param.device_mesh:
            raise ValueError(f"{label} is on {param.device_mesh}, but its gradient is on {grad.device_mesh}")
        # A weight that is itself partial is refused by the planner.
        if grad.placements != param.placements and not any(x.is_partial() for x in param.placements):
            grad = grad.redistribute(placements=param.placements)
        held, expected = local(grad).shape, local(param).shape
        if held != expected and (held.numel() or expected.numel()):
            raise ValueError(
                f"{label} has a local shape of {tuple(expected)}, but its gradient has {tuple(held)}"
            )
    result: Tensor = grad.resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad
    return result


def _pending_sums(param: Any, grad: Any) -> tuple[tuple[int, str], ...]:
    """The mesh's dimensions, with "sum" or "avg", if all-reducing along them gives the weight's split."""
    if not is_dtensor(param) or grad._spec is param._spec or grad.device_mesh != param.device_mesh:
        return ()
    sums = []
    for axis, (wanted, found) in enumerate(zip(param.placements, grad.placements, strict=True)):
        if type(found).__name__ == "Partial" and found.reduce_op in ("sum", "avg") and wanted.is_replicate():
            sums.append((axis, found.reduce_op))
        elif wanted != found:
            return ()
    return tuple(sums)


def summed(members: Sequence[Member], grads: Sequence[Any]) -> list[Tensor]:
    """The gradients, with new ones for those that are `Partial` where their weights are replicated.

    Sequence parallelism gives every norm such a gradient. They share an all-reduce, where `settled`
    would take one for each.
    """
    result = list(grads)
    alike = defaultdict(list)
    for i, (member, grad) in enumerate(zip(members, grads, strict=False)):
        if is_dtensor(grad) and (sums := _pending_sums(member.param, grad)):
            alike[grad.device_mesh, sums, grad.dtype, local(grad).device].append(i)
    for (mesh, sums, *_), places in alike.items():
        pieces = [local(grads[i]).detach() for i in places]
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        for axis, op in sums:
            line = collectives.Line.of(mesh, axis)
            flat = line.all_reduce(flat / line.size if op == "avg" else flat, "sum")
        for i, old, new in zip(places, pieces, flat.split([x.numel() for x in pieces]), strict=True):
            result[i] = shard_of(members[i].param, members[i].label).wrap(new.view(old.shape))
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
        self._shares: dict[object, tuple[Batch, list[collectives.Line], Tensor | None]] = {}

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
        self,
        members: Sequence[Member],
        grads: list[Tensor],
        settings: Settings,
        order: float = 2,
        absent: Sequence[int] = (),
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
        batch.run(tensors, extras={"order": order}, absent=absent)
        home = batch.results()[0].device
        parts = torch.cat([each.to(home, non_blocking=home.type != "cpu") for each in batch.results()])
        if self._shares.get(kind, (None,))[0] is not batch:
            in_order = [members[task.parameter] for tasks in batch.tasks.values() for task in tasks]
            self._shares[kind] = batch, *_shares(in_order, settings, parts)
        _, lines, shares = self._shares[kind]
        if shares is not None and capturing(home):
            keep_for_replays(shares)
        if order == math.inf:
            op, total = "max", parts.amax()
        else:
            parts = parts if shares is None else parts * shares
            # In sequence, so that neither threads nor the zeros of absent gradients change a bit.
            op, total = "sum", parts.cumsum(0)[-1] if parts.is_cpu else parts.sum()
        for line in lines:
            total = line.all_reduce(total, op)
        return total

    def scale_(
        self, members: Sequence[Member], grads: list[Tensor], settings: Settings, factor: Tensor
    ) -> None:
        batch, tensors = self._batch("scale", _scale_program, members, grads, settings.backend)
        batch.run(tensors, extras={"factor": factor}, skip=factor == 1)
        torch.autograd.graph.increment_version(grads)


def _shares(
    members: Sequence[Member], settings: Settings, like: Tensor
) -> tuple[list[collectives.Line], Tensor | None]:
    """The lines to add a total along, and the weight of each gradient's part in it.

    The total is the mean over all ranks of each part times the number of its tensor's pieces. So replicas
    count once, and every rank gets the same answer even from gradients that should be equal and are not.
    """
    shards = [shard_of(each.param, each.label, settings.shard_state, math.inf) for each in members]
    lines = collectives.lines_of(shard.mesh for shard in shards)
    ranks = math.prod(line.size for line in lines)
    shares = torch.tensor([shard.pieces / ranks for shard in shards], dtype=like.dtype, device="cpu")
    return lines, upload(shares, like.device) if lines else None
