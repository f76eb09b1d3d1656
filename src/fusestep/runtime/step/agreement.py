"""Compares the ranks' optimizers, before any collective that would hang or mix up different weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...backends.transfer import capturing
from ...rule import ir
from ...rule.option_values import plain
from ...rule.trace import MASKS
from ..options import EXPERTS, MESHES, PER_WEIGHT_LIMIT
from ..params import Param
from ..ranks import collectives
from ..ranks.shards import is_dtensor
from ..weights.definition import OptimizerView
from ..weights.plan import Planner
from .replicas import check_replicas

_SUBJECTS = ("class", "parameters", "parameters that have gradients", "options")
SENT_BYTES = 2 * (1 + len(_SUBJECTS)) * torch.int64.itemsize


def _placements(tensor: Any) -> tuple[Any, Any]:
    return (tensor.placements, tensor.device_mesh.shape) if is_dtensor(tensor) else (None, None)


def _plain(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.tolist() if isinstance(value, Tensor) else value


def _options(opt: OptimizerView) -> object:
    names = opt.settings.names
    settings = [getattr(opt.settings, name) for name in names if name not in (*MESHES, "backend")]
    options = [name for name in dict.fromkeys([*opt.defaults, *MASKS, PER_WEIGHT_LIMIT]) if name not in names]
    if opt.settings.expert_mesh is not None:
        options.append(EXPERTS)
    return settings, [[(name, _plain(group.get(name))) for name in options] for group in opt.groups]


def may_mix_weights(opt: OptimizerView, params: Sequence[Param]) -> bool:
    """Whether a step may send values of single weights, whichever of them have gradients on this rank."""
    if opt.settings.shard_state is not None:
        return True
    sharded, settings = [param for param in params if is_dtensor(param.tensor)], opt.settings
    if any(
        settings.skip_nonfinite == "weight" or settings.clips_each_weight(opt.groups[p.group])
        for p in sharded
    ):
        return True
    traces = Planner(opt).traces(sharded)
    return any(x.op in ("reduce", "call") for trace in traces for x in ir.walk(trace.roots))


class Agreement:
    """The first step compares the ranks' classes, weights, options, and which weights have gradients.

    If a step sends values of single weights, the last of these is compared again at every step.
    """

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._digests: list[int] | None = None  # of class and parameters, once the ranks have agreed
        self._own: set[Param] = set()  # this rank's experts
        self._replicas: list[Param] = []  # weights that ranks should hold alike, until that is verified
        self.every_step = False
        self.sharded = False
        self.rank_groups: list[collectives.RankGroup] = []

    def check(self, opt: OptimizerView, present: Sequence[Param]) -> None:
        """Raises on every rank if they differ. `present` are the weights that have gradients."""
        self.check_again(present)
        self.check_once(opt, present)

    def check_once(self, opt: OptimizerView, present: Sequence[Param]) -> None:
        if self._digests is None:
            self._check_everything(opt, present)

    def check_replicas_are_equal(self) -> None:
        """Before a norm, a sum or an all-gather whose result would be wrong if the replicas were experts."""
        if self._replicas and check_replicas(self._replicas, self.rank_groups):
            self._replicas = []

    def before_mixing(self, present: Sequence[Param]) -> None:
        """Before a collective on values of single weights, which needs the comparison at every step."""
        if not self.every_step:
            self.every_step = True
            self.check_again(present)

    def check_again(self, present: Sequence[Param]) -> None:
        if not (self.every_step and self.rank_groups and self._digests):
            return
        if not capturing(torch.device(self.rank_groups[0].device_type)):  # a CUDA graph cannot wait
            self._compare([*self._digests, collectives.digest(self._shared(present)), 0])

    def _shared(self, present: Sequence[Param]) -> list[int]:
        """An expert that one rank holds whole may have had no tokens, and concerns no other rank."""
        return [param.index for param in present if param not in self._own]

    def _check_experts(self, opt: OptimizerView) -> None:
        if not any(group.get(EXPERTS) for group in opt.groups):
            raise ValueError(f'expert_mesh needs a parameter group with "{EXPERTS}": True')
        across: Any = opt.settings.expert_mesh
        for param in (each for each in self._params if opt.groups[each.group].get(EXPERTS)):
            tensor: Any = param.tensor
            ranks = tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []
            if len(set(ranks).intersection(across.mesh.tolist())) > 1:
                raise ValueError(
                    f"{param.label} is a DTensor across the ranks of expert_mesh, which shows its split. "
                    f'Put it in a group without "{EXPERTS}"'
                )
            if len(ranks) <= 1:
                self._own.add(param)

    def _check_everything(self, opt: OptimizerView, present: Sequence[Param]) -> None:
        tensors: list[Any] = [param.tensor for param in self._params]
        settings = opt.settings
        given = [getattr(settings, name) for name in MESHES]
        meshes = dict.fromkeys([*(p.device_mesh for p in tensors if is_dtensor(p)), *given])
        if settings.expert_mesh is not None:
            self._check_experts(opt)
        self.sharded = any(mesh is not None for mesh in meshes)
        if not self.sharded:
            self._digests = []
            return
        usable = [mesh for mesh in meshes if mesh is not None and mesh.get_coordinate() is not None]
        self.rank_groups = collectives.rank_groups(usable)
        parameters = [
            (m.group, tuple(m.tensor.shape), m.tensor.dtype, *_placements(m.tensor)) for m in self._params
        ]
        subjects = opt.definition.name, parameters, self._shared(present), _options(opt)
        digests = list(map(collectives.digest, subjects))
        # Pieces go by the place in the mesh and collectives by the rank in the group.
        shuffled = any(
            mesh.get_local_rank(axis) != place
            for mesh in usable
            for axis, place in enumerate(mesh.get_coordinate() or ())
        )
        self._compare(digests, shuffled)
        self.every_step = may_mix_weights(opt, self._params)
        self._digests = digests[:2]
        in_job = {
            rank for each in self.rank_groups for rank in dist.get_process_group_ranks(each.process_group)
        }
        self._replicas = [param for param in self._params if self._is_replica(opt, param, in_job)]

    def _is_replica(self, opt: OptimizerView, param: Param, in_job: set[int]) -> bool:
        """Whether some ranks are taken to hold the same values, although no placement says so."""
        tensor: Any = param.tensor
        ranks = tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []
        trained = tensor.requires_grad or tensor.grad is not None
        return (
            trained and not in_job <= set(ranks) and opt.settings.expert_count(opt.groups[param.group]) == 1
        )

    def _compare(self, digests: list[int], shuffled: bool = False) -> None:
        least, largest = collectives.bounds([*digests, shuffled], self.rank_groups)
        if largest[-1]:
            raise ValueError("a mesh lists its ranks in another order than its process groups do. Sort them")
        if differing := [name for name, a, b in zip(_SUBJECTS, least, largest, strict=False) if a != b]:
            raise RuntimeError(
                f"the ranks' optimizers differ in their {' and '.join(differing)}. Build the optimizer in "
                "the same way on every rank, and give the same parameters gradients on all of them"
            )
