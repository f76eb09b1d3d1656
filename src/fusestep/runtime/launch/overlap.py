"""Finds tensors that share memory with one that is written."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .tensors import TensorSpec


class Region(NamedTuple):
    """The addresses that a tensor spans."""

    start: int
    end: int
    spec: TensorSpec
    written: bool
    place: int  # in the launch's list of tensors


def collide(tensors: Sequence[tuple[int, TensorSpec]]) -> bool:
    """Whether any byte belongs to two elements of the tensors at these addresses.

    It is exact, so interleaved slices of one buffer pass.
    """
    start = min(address for address, _ in tensors)
    end = max(address + spec.span for address, spec in tensors)
    marks = torch.zeros(end - start, dtype=torch.bool, device="cpu")
    count = 0
    for address, spec in tensors:
        size = spec.dtype.itemsize
        strides = (*(stride * size for stride in spec.strides), 1)
        count += marks.as_strided((*spec.shape, size), strides, address - start).fill_(True).numel()
    return int(marks.count_nonzero()) != count


def _clusters(regions: Sequence[Region]) -> Iterator[list[Region]]:
    """Splits regions, sorted by their starts, into lists whose address ranges intersect."""
    cluster: list[Region] = []
    end = 0
    for region in regions:
        if cluster and region.start >= end:
            yield cluster
            cluster = []
        cluster.append(region)
        end = max(end, region.end)
    if cluster:
        yield cluster


def _distinct(region: Region) -> tuple[int, TensorSpec]:
    """The region without its expanded dimensions, along which it would collide with itself."""
    spec = region.spec
    shape = tuple(size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True))
    return region.start, spec._replace(shape=shape)


def collisions(regions: Sequence[Region]) -> Iterator[tuple[Region, Region]]:
    """The pairs of sorted regions that share a byte, and of which at least one is written."""
    for cluster in _clusters(regions):
        if len(cluster) == 1:
            continue
        written = [each for each in cluster if each.written]
        pairs = list(itertools.product([each for each in cluster if not each.written], written))
        if len(written) > 1 and collide([(each.start, each.spec) for each in written]):
            pairs += itertools.combinations(written, 2)
        for a, b in pairs:
            if a.start < b.end and b.start < a.end and collide([_distinct(a), _distinct(b)]):
                yield a, b


def written_stretches(regions: Sequence[Region]) -> tuple[list[int], list[int]]:
    """The starts and the ends of the separate stretches of memory that are written, in order."""
    clusters = list(_clusters([each for each in regions if each.written]))
    return [each[0].start for each in clusters], [max(x.end for x in each) for each in clusters]
