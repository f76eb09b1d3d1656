"""Muon's Newton-Schulz iteration: the one step that torch runs, between two passes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.floats import BF16
from ..rule import ir
from ..rule.value import Value, convert
from .geometry import Geometry, extents_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def orthogonalized(x: Value) -> Value:
    """In a rule: each matrix of `x`, rounded to bf16 and orthogonalised by its group's options."""
    codes = ir.node("orthogonalize", BF16.nearest(convert(x, "f32"))._node)
    return convert(BF16.decode(Value(codes)), x._real)


@functools.cache
def _matmul_dtype(device: torch.device) -> torch.dtype:
    """A processor without bf16 instructions multiplies the same values hundreds of times faster in fp32."""
    native = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _iterate(x: Tensor, options: Mapping[str, Any]) -> None:
    """Orthogonalises a bf16 matrix in place. Every product is rounded to bf16, on any processor."""
    a, b, c = options["ns_coefficients"]
    dtype = _matmul_dtype(x.device)
    wide = x.T if x.shape[0] > x.shape[1] else x
    y = (wide / wide.norm().clamp(min=options["eps"])).to(dtype)
    for _ in range(options["ns_steps"]):
        gram = (y @ y.T).bfloat16().to(dtype)
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
        y = torch.addmm(y, polynomial, y, beta=a).bfloat16().to(dtype)
    wide.copy_(y)


@dataclass(frozen=True)
class Matrix:
    """This rank's piece of an update, flat, in bf16."""

    values: Tensor
    geometry: Geometry
    options: Mapping[str, Any]

    def orthogonalize(self, whole: Tensor) -> None:
        with torch.autocast(whole.device.type, enabled=False):
            for matrix in whole.view(extents_of(self.geometry.shard.shape, self.geometry.view)):
                _iterate(matrix, self.options)


def owners(geometries: Sequence[Geometry], ranks: int) -> list[int]:
    """The costliest matrix left goes to the rank with the least work."""
    extents = [extents_of(each.shard.shape, each.view) for each in geometries]
    costs = [math.prod(each) * min(each[1:]) for each in extents]
    loads, chosen = [0] * ranks, [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        chosen[i] = loads.index(min(loads))
        loads[chosen[i]] += costs[i]
    return chosen


def _exchange(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], mesh: DeviceMesh) -> None:
    """Sends each rank its list of tensors, and fills in the list from each."""
    sent_sizes, received_sizes = (
        [sum(x.nbytes for x in each) for each in side] for side in (outgoing, incoming)
    )
    sent, received = (
        torch.empty(sum(sizes) // 2, dtype=torch.bfloat16, device=mesh.device_type)
        for sizes in (sent_sizes, received_sizes)
    )
    sources, targets = list(itertools.chain(*outgoing)), list(itertools.chain(*incoming))
    for place, x in zip(sent.split([x.numel() for x in sources]) if sources else (), sources, strict=True):
        place.view(x.shape).copy_(x)
    dist.all_to_all_single(
        received.view(torch.uint8), sent.view(torch.uint8), received_sizes, sent_sizes, mesh.get_group()
    )
    for place, x in zip(
        received.split([x.numel() for x in targets]) if targets else (), targets, strict=True
    ):
        x.copy_(place.view(x.shape))


def orthogonalize_shards(matrices: Sequence[Matrix], mesh: DeviceMesh) -> None:
    """Brings each matrix to one rank of the mesh, orthogonalises it there, and sends the pieces back."""
    flat = mesh if mesh.ndim == 1 else mesh._flatten()
    places = dict(zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)), strict=True))
    coordinates = [places[rank] for rank in dist.get_process_group_ranks(flat.get_group())]
    me = dist.get_rank(flat.get_group())
    mine_out, mine_back, whole_in, whole_out = ([[] for _ in coordinates] for _ in range(4))  # type: ignore[var-annotated]
    owned = []
    for matrix, owner in zip(
        matrices, owners([each.geometry for each in matrices], len(coordinates)), strict=True
    ):
        shard = matrix.geometry.shard
        # Of a piece's replicas, only the one in line with the owner sends it.
        replicated = [axis for axis, cut in enumerate(shard.cuts) if cut.dim is None]
        sends = [all(at[axis] == coordinates[owner][axis] for axis in replicated) for at in coordinates]
        mine_back[owner].append(matrix.values)
        if sends[me]:
            mine_out[owner].append(matrix.values)
        if owner == me:
            whole = matrix.values.new_empty(shard.shape)
            owned.append((matrix, whole))
            for rank, at in enumerate(coordinates):
                piece = whole[
                    tuple(slice(start, start + size) for start, size in zip(*shard.piece(at), strict=True))
                ]
                whole_out[rank].append(piece)
                if sends[rank]:
                    whole_in[rank].append(piece)
    _exchange(mine_out, whole_in, flat)
    for matrix, whole in owned:
        matrix.orthogonalize(whole)
    _exchange(whole_out, mine_back, flat)
