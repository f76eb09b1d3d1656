"""The collectives that we use, on top of torch.distributed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

BUCKET_BYTES = 1 << 27  # the most that one collective gathers, unless a single tensor is larger


@dataclass(frozen=True)
class RankGroup:
    """The process group of one mesh dimension. It compares equal for meshes that share that group."""

    process_group: dist.ProcessGroup
    size: int
    device_type: str

    @classmethod
    def of(cls, mesh: DeviceMesh, axis: int = 0) -> RankGroup:
        return cls(mesh.get_group(axis), mesh.size(axis), mesh.device_type)

    def device_for(self, device: torch.device) -> torch.device:
        """Where to put what is sent from `device`: offloaded weights are on the CPU under a GPU mesh."""
        return device if device.type == self.device_type else torch.device(self.device_type)

    def all_reduce(self, values: Tensor, op: str) -> Tensor:
        """The sum or maximum of every rank's `values`, which it may overwrite."""
        sent = values.to(self.device_for(values.device))
        if op == "sum":
            dist.all_reduce(sent, dist.ReduceOp.SUM, self.process_group)
            return sent.to(values.device)
        # ReduceOp.MAX may drop a NaN, depending on the order of the ranks, so NaNs travel as flags.
        sent = torch.stack([sent, sent.isnan().to(sent.dtype)])
        dist.all_reduce(sent, dist.ReduceOp.MAX, self.process_group)
        return sent[0].masked_fill(sent[1] > 0, math.nan).to(values.device)

    def all_gather(self, rows: Tensor) -> None:
        """Fills in the other ranks' rows of a contiguous tensor that has one for each rank."""
        # torch 2.13 renamed it, and warns of the old name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(rows.view(-1), rows[dist.get_rank(self.process_group)], self.process_group)


def rank_groups(meshes: Iterable[DeviceMesh | None]) -> list[RankGroup]:
    """Each group of more than one rank, once."""
    distinct = [mesh for mesh in dict.fromkeys(meshes) if mesh is not None]
    axes = [(mesh, axis) for mesh in distinct for axis in range(mesh.ndim) if mesh.size(axis) > 1]
    return list(dict.fromkeys(RankGroup.of(mesh, axis) for mesh, axis in axes))


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")


def bounds(numbers: Sequence[int], groups: Sequence[RankGroup]) -> tuple[list[int], list[int]]:
    """The least and the largest of each number over all ranks. It waits for them."""
    both = torch.tensor([*numbers, *(-number for number in numbers)], device="cpu")
    for ranks in groups:
        # On the CPU if the group has a backend for it, so as not to wait for the GPU's queued work.
        on_host = "cpu:" in dist.get_backend_config(ranks.process_group)
        both = both.to("cpu" if on_host else ranks.device_for(both.device))
        dist.all_reduce(both, dist.ReduceOp.MAX, ranks.process_group)
    largest, negated = both.view(2, -1).tolist()
    return [-number for number in negated], largest
