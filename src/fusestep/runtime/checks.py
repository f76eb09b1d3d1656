"""Proves that tensors are safe to hand to a kernel as raw pointers."""

from __future__ import annotations

import functools
import itertools
import operator
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards

from ..formats.floats import REALS
from .shards import is_dtensor, local

_ADDRESSABLE = ("cpu", "cuda")


def check_kind(tensor: Tensor, label: str) -> None:
    """Refuses whatever is not an ordinary dense tensor of floats. It may be on the meta device."""
    piece = local(tensor)
    # A subclass that leaves dispatch alone, such as Parameter, keeps its values where a plain tensor does.
    if type(piece).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(piece):
        raise TypeError(f"{label} is a {type(piece).__name__}; fusestep updates plain tensors and DTensors")
    if piece.layout != torch.strided or piece.is_nested:
        raise TypeError(
            f"{label} is {'nested' if piece.is_nested else piece.layout}; fusestep needs a dense tensor"
        )
    if piece.dtype not in REALS:
        raise TypeError(f"{label} has dtype {piece.dtype}; fusestep takes {', '.join(map(str, REALS))}")
    if piece.is_conj() or piece.is_neg():
        raise TypeError(
            f"{label} is a lazily conjugated or negated view. Use resolve_conj() and resolve_neg()"
        )


def check_gradient(param: Tensor, grad: Tensor, label: str) -> None:
    check_kind(grad, f"the gradient of {label}")
    if is_dtensor(param) != is_dtensor(grad):
        raise TypeError(f"one of {label} and its gradient is a DTensor, and the other is not")
    described = [
        (tuple(x.shape), str(local(x).device), "complex" if x.is_complex() else "real") for x in (param, grad)
    ]
    if described[0] != described[1]:
        raise ValueError(f"{label} is {described[0]}, but its gradient is {described[1]}")


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, bool]:
    """Elements from the first to the last, and whether the strides alone rule out self-overlap."""
    if not all(shape):
        return 0, True
    span, disjoint = 1, True
    for stride, size in sorted(zip(strides, shape, strict=True)):
        disjoint &= size == 1 or stride >= span
        span += (size - 1) * stride
    return span, disjoint


def _collide(tensors: Sequence[Tensor]) -> bool:
    """Whether any byte belongs to two elements. Exact, so interleaved slices of one buffer pass."""
    start = min(x.data_ptr() for x in tensors)
    end = max(x.data_ptr() - start + _span(x.shape, x.stride())[0] * x.itemsize for x in tensors)
    marks = torch.zeros(end, dtype=torch.bool, device="cpu")
    for x in tensors:
        strides = (*(stride * x.itemsize for stride in x.stride()), 1)
        marks.as_strided((*x.shape, x.itemsize), strides, x.data_ptr() - start).fill_(True)
    return int(marks.count_nonzero()) != sum(x.nbytes for x in tensors)


class Watch:
    """Notices when a list of tensors differs from the one that a plan was made for.

    It keeps no reference to them, so tensors that the user replaces are freed at once.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        labels: Sequence[str],
        written: Collection[int],
        twins: Mapping[int, int],
    ) -> None:
        """`twins` maps a gradient to its weight, which it may be the very same view of."""
        self._labels, self._twins = labels, twins
        self._spans = []
        for i, x in enumerate(tensors):
            if x.is_meta:
                raise ValueError(
                    f"{labels[i]} is on the meta device, so it has no values. Materialise it first"
                )
            span, disjoint = _span(x.shape, x.stride())
            self._spans.append(span * x.itemsize if x.device.type in _ADDRESSABLE else 0)
            if i in written and not disjoint and self._spans[i] and _collide([x]):
                raise ValueError(f"{labels[i]} overlaps itself, as an expanded tensor does. Use a clone()")
        self._addressable = all(x.device.type in _ADDRESSABLE for x in tensors)
        self._written = [i in written and span > 0 for i, span in enumerate(self._spans)]
        self._read = [i not in written and span > 0 for i, span in enumerate(self._spans)]
        with torch._C._DisableAutocast():  # the guards compare dispatch keys, which autocast changes
            self._guards = TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(x.shape) for x in tensors],  # type: ignore[misc]
                dynamic_dims_strides=[list(x.stride()) for x in tensors],  # type: ignore[misc]
            )
        self._addresses: list[int] = []
        self._written_addresses: list[int] | None = None
        self._stretches: tuple[list[int], list[int]] = [], []

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether types, dtypes, devices, shapes and strides are all as they were."""
        with torch._C._DisableAutocast():
            return len(tensors) == len(self._spans) and self._guards.check(*tensors)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """The addresses of tensors that fit, checked again if any has moved."""
        if self._addressable:
            addresses = list(map(Tensor.data_ptr, tensors))
        else:
            addresses = [x.data_ptr() if span else 0 for x, span in zip(tensors, self._spans, strict=True)]
        if addresses != self._addresses:
            written = list(itertools.compress(addresses, self._written))
            if written != self._written_addresses:
                self._check_storage(tensors, written, self._written)
                self._stretches = self._check_writes(tensors, addresses)
                self._written_addresses = written
            self._check_reads(tensors, addresses)
            self._addresses = addresses
        return self._addresses

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `addresses` would find nothing wrong."""
        try:
            self.addresses(tensors)
        except ValueError:
            return False
        return True

    def _check_storage(self, tensors: Sequence[Tensor], starts: list[int], chosen: list[bool]) -> list[int]:
        """Returns where each of the chosen tensors ends."""
        ends = list(map(operator.add, starts, itertools.compress(self._spans, chosen)))
        storages = list(map(Tensor.untyped_storage, itertools.compress(tensors, chosen)))
        limits = map(
            operator.add, map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages)
        )
        if any(beyond := list(map(operator.gt, ends, limits))):
            label = list(itertools.compress(self._labels, chosen))[beyond.index(True)]
            raise ValueError(f"the storage of {label} has been freed or is too small for it")
        return ends

    def _check_writes(self, tensors: Sequence[Tensor], addresses: list[int]) -> tuple[list[int], list[int]]:
        """Returns the starts and the ends of the stretches of memory that are written, in order."""
        edges: list[int] = []
        clusters: list[list[int]] = []
        for start, i in sorted(itertools.compress(zip(addresses, itertools.count()), self._written)):
            if not edges or start >= edges[-1]:
                edges += [start, start]
                clusters.append([])
            edges[-1] = max(edges[-1], start + self._spans[i])
            clusters[-1].append(i)
        for cluster in clusters:
            if len(cluster) > 1 and _collide([tensors[i] for i in cluster]):
                for pair in itertools.combinations(cluster, 2):
                    self._check_pair(tensors, *pair)
        return [*edges[::2], 1 << 64], edges[1::2]

    def _check_reads(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        starts = list(itertools.compress(addresses, self._read))
        ends = self._check_storage(tensors, starts, self._read)
        # A tensor is clear of all writes if the first stretch that ends after its start begins after its end.
        begins, stops = self._stretches
        following = map(begins.__getitem__, map(bisect_right, itertools.repeat(stops), starts))
        if not any(suspect := list(map(operator.lt, following, ends))):
            return
        for i in itertools.compress(itertools.compress(itertools.count(), self._read), suspect):
            views = {
                (addresses[k], tensors[k].stride(), tensors[k].dtype) for k in (i, self._twins.get(i, i))
            }
            if i in self._twins and len(views) == 1:
                continue
            for j in itertools.compress(itertools.count(), self._written):
                if -self._spans[i] < addresses[i] - addresses[j] < self._spans[j]:
                    self._check_pair(tensors, i, j)

    def _check_pair(self, tensors: Sequence[Tensor], i: int, j: int) -> None:
        # An expanded gradient collides with itself; one copy of each of its elements is enough.
        pair = [
            x[tuple(slice(None) if s else slice(1) for s in x.stride())] for x in (tensors[i], tensors[j])
        ]
        if _collide(pair):
            raise ValueError(
                f"{self._labels[i]} and {self._labels[j]} share memory, so the update would depend on the "
                "order of writes. Use one Parameter for tied weights, or clone() one of the two"
            )
