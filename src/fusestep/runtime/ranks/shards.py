"""Which part of a tensor this rank holds."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ... import _torch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Shape = tuple[int, ...]
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in PLAIN_TYPES:
        return False
    # The module is slow to import, and no DTensor exists before it is.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    part: Tensor = _torch.local_tensor(tensor) if is_dtensor(tensor) else tensor
    return part


def on_its_mesh(dtensor: Any) -> Any:
    """A DTensor that collectives can carry. The piece of an offloaded one is on the CPU."""
    kind = dtensor.device_mesh.device_type
    return dtensor if local(dtensor).device.type == kind else dtensor.to(kind)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Split:
    """A tensor's placement on one mesh dimension: torch's `Shard`, `_StridedShard` or `Replicate`."""

    dim: int | None = None  # None replicates it
    factor: int = 1  # `split_factor`: FSDP2 over tensor parallelism splits each of so many pieces again


@dataclass(frozen=True)
class Shard:
    """A tensor's global shape, and how a mesh splits it.

    `kind` says what the user holds: a DTensor, a plain tensor of which we update some rows
    (`shard_state`), or a plain tensor that we update whole.
    """

    shape: Shape
    mesh: DeviceMesh | None = None
    splits: tuple[Split, ...] = ()
    kind: Literal["dtensor", "rows", "whole"] = "whole"

    def piece(self, coordinate: Sequence[int] | None = None) -> tuple[Shape, Shape]:
        """The offset and shape of the piece at a place in the mesh, by default this rank's."""
        if self.mesh is None:
            return (0,) * len(self.shape), self.shape
        if coordinate is None:
            return self._own_piece
        offset, shape = [0] * len(self.shape), list(self.shape)
        for axis, split in sorted(enumerate(self.splits), key=lambda each: each[1].factor):
            if split.dim is not None:
                chunk = -(-shape[split.dim] // self.mesh.size(axis))
                start = min(chunk * coordinate[axis], shape[split.dim])
                offset[split.dim] += start
                shape[split.dim] = min(chunk, shape[split.dim] - start)
        return tuple(offset), tuple(shape)

    @functools.cached_property
    def _own_piece(self) -> tuple[Shape, Shape]:
        assert self.mesh is not None
        return self.piece(self.mesh.get_coordinate() or ())

    @property
    def pieces(self) -> int:
        """How many different pieces there are, counting empty ones."""
        sizes = () if self.mesh is None else self.mesh.shape
        return math.prod(
            size for size, split in zip(sizes, self.splits, strict=True) if split.dim is not None
        )

    def select(self, whole: Tensor) -> Tensor:
        """This rank's piece of a tensor of the global shape, as a view."""
        for dim, (start, size) in enumerate(zip(*self.piece(), strict=True)):
            whole = whole.narrow(dim, start, size) if size != self.shape[dim] else whole
        return whole

    def check_piece(self, tensor: Tensor, label: str) -> None:
        """Refuses a DTensor whose local shape contradicts its placements. torch does not check that."""
        held, expected = tuple(local(tensor).shape), self.piece()[1]
        # An empty piece may have any shape.
        if held != expected and (all(held) or all(expected)):
            raise ValueError(f"{label} has a local shape of {held}, but {self.placements} give {expected}")

    def derive(self, shape: Shape, dims: Mapping[int, int]) -> Shard:
        """The shard of a state tensor that keeps some of this tensor's dimensions, renumbered."""
        if self.kind == "whole" or not shape:
            return Shard(shape)
        splits = tuple(
            Split(dims[c.dim], c.factor) if c.dim is not None and c.dim in dims else Split()
            for c in self.splits
        )
        return Shard(shape, self.mesh, splits, "dtensor")

    @property
    def placements(self) -> tuple[Any, ...]:
        from torch.distributed.tensor import placement_types as kinds

        def placement(split: Split) -> Any:
            if split.dim is None:
                return kinds.Replicate()
            return (
                kinds.Shard(split.dim) if split.factor == 1 else _torch.strided_shard(split.dim, split.factor)
            )

        return tuple(map(placement, self.splits))

    def wrap(self, piece: Tensor) -> Tensor:
        """What the user sees of this rank's piece."""
        if self.kind == "whole":
            return piece
        return _torch.dtensor(piece, self.mesh, self.placements, self.shape, contiguous_strides(self.shape))

    def describes(self, tensor: Any) -> bool:
        """Whether `wrap` could have returned this."""
        if self.kind == "whole":
            same = type(tensor) is Tensor and tensor.layout == torch.strided
        else:
            same = is_dtensor(tensor) and (tensor.device_mesh, tensor.placements) == (
                self.mesh,
                self.placements,
            )
        return same and (tuple(tensor.shape) == self.shape or (not self.shape and tensor.numel() == 1))

    def unwrap(self, tensor: Any) -> Tensor:
        """This rank's piece of a plain tensor, or of a DTensor with any placements."""
        if not is_dtensor(tensor):
            return self.select(tensor)
        if self.kind != "whole" and tensor.device_mesh == self.mesh:
            same = tuple(tensor.placements) == self.placements
            tensor = tensor if same else on_its_mesh(tensor).redistribute(placements=self.placements)
            self.check_piece(tensor, f"a DTensor of shape {self.shape}")
            return local(tensor)
        return self.select(on_its_mesh(tensor).full_tensor())


_whole = functools.lru_cache(maxsize=4096)(Shard)


def _splits(tensor: Any, label: str) -> tuple[Split, ...]:
    mesh, splits = tensor.device_mesh, []
    for axis, placement in enumerate(tensor.placements):
        kind, strided = type(placement).__name__, _torch.is_strided_shard(placement)
        if kind not in ("Replicate", "Shard") and not strided:
            raise ValueError(f"{label} has the placement {placement!r}. Use Shard or Replicate")
        dim = None if kind == "Replicate" else placement.dim % tensor.ndim
        splits.append(Split(dim, int(getattr(placement, "split_factor", 1))))
        later = [
            i for i, other in enumerate(tensor.placements) if i > axis and getattr(other, "dim", None) == dim
        ]
        if strided and splits[-1].factor != math.prod(map(mesh.size, later)):
            raise ValueError(f"{label} has the placement {placement!r}, whose pieces are not contiguous")
    return tuple(splits)


def shard_of(tensor: Any, label: str, mesh: DeviceMesh | None = None, min_bytes: float = 0) -> Shard:
    """How a weight is split. `mesh` and `min_bytes` are the optimizer's `shard_state` options."""
    shape = tuple(tensor.shape)
    if is_dtensor(tensor):
        if mesh is not None:
            raise ValueError(f"{label} is a DTensor, whose state is split with it already. Drop shard_state")
        shard = Shard(shape, tensor.device_mesh, _splits(tensor, label), "dtensor")
    elif mesh is None:
        return _whole(shape)
    elif shape and tensor.nbytes >= min_bytes:
        shard = Shard(shape, mesh, (Split(0),), "rows")
    else:
        shard = Shard(shape, mesh, (Split(),))
    if shard.mesh is not None and shard.mesh.get_coordinate() is None:
        raise ValueError(f"{label} is on a mesh that this rank is not part of")
    if shard.kind == "dtensor":
        shard.check_piece(tensor, label)
    return shard
