"""Jobs of any program on made-up tensors, which lie in one piece of memory with gaps between them."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rule.ir import BLOCK_SIZE, PICKED, Buffer, Level
from ..rule.passes import Program
from ..rule.reductions import SIZE_FACTS
from .job import Job, Memory, is_strided, matrix_starts, result_starts, size_at, stride_fact
from .table import Extents
from .torch_ops import DTYPES

_GAP = 256  # bytes
_FILLING = 0x3C  # a small positive number in every floating format


class _Place(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


def _factors(count: int, ndim: int) -> list[int]:
    """A shape with `count` elements."""
    shape = []
    for _ in range(ndim - 1):
        shape.append(next((n for n in range(2, count) if count % n == 0), 1))
        count //= shape[-1]
    return [count, *shape]


def _layout(buffer: Buffer, extents: Extents, ndim: int, index: int) -> tuple[list[int], list[int]]:
    """A buffer's shape and strides. Strided buffers are alternately transposed and given gaps."""
    if buffer.storage == "u4":
        return [size_at(Level.BLOCK, extents) * BLOCK_SIZE // 2], [1]
    shape = _factors(size_at(buffer.level, extents), ndim if is_strided(buffer) else 1)
    dense = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    if not ndim or not is_strided(buffer) or buffer.role == "matrix":
        return shape, dense
    return shape, [math.prod(shape[:dim]) for dim in range(ndim)] if index % 2 else [2 * n for n in dense]


def _values(buffer: Buffer, shape: Sequence[int], signed: bool, generator: torch.Generator) -> Tensor:
    """Random values near 1 in size, also for options, so that no term of a rule is negligible."""
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    negative = (torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") < 0.5) & signed
    if buffer == PICKED:  # a shuffle, with every fourth row left out
        rows = uniform.argsort()
        return torch.where(rows % 4 == 1, -1, rows)
    if buffer.dtype in ("f32", "f64"):
        return torch.where(negative, -1, 1) * (0.1 + 0.8 * uniform)
    if buffer.storage == "u16":  # from 1/32 to 1 as bf16, and from 1.25 to 1.9 as fp16
        return 0x3D00 + (0x280 * uniform).long() - 0x8000 * negative
    if buffer.storage in ("i32", "i64"):  # a count
        return (9 * uniform).floor()
    limits = torch.iinfo(DTYPES[buffer.storage])
    return (limits.min + uniform * (limits.max - limits.min + 1)).floor()


class Samples:
    """One job for each of `extents`. The second job's tensors are misaligned, and never negative.

    State is never negative, since any of it may be a second moment.
    """

    def __init__(
        self, program: Program, ndim: int, extents: Sequence[Extents], offloaded: bool = False
    ) -> None:
        self.jobs: list[Job] = []
        self._places: list[_Place] = []
        self._offloadable: set[int] = set()  # the places of state, but for single numbers
        self._bytes = _GAP
        for i, each in enumerate(extents):
            self._add_job(program, ndim, each, shift=int(i == 1))
        self.jobs = [job._replace(offloaded=offloaded) for job in self.jobs]

    def contents(self) -> Iterator[Tensor]:
        """Contents for the memory: first with all options positive, then with each one negative in index."""
        program = self.jobs[0].program
        content = torch.full((self._bytes,), _FILLING, dtype=torch.uint8, device="cpu")
        tensors, generator = self.memory(content).tensors, torch.Generator().manual_seed(0)
        for i, job in enumerate(self.jobs):
            for buffer in (*program.tensors, *program.numbers):
                tensor = job.tensor(buffer, tensors)
                signed = i != 1 and buffer.role in ("weight", "grad")
                tensor.copy_(_values(buffer, tensor.shape, signed, generator))
        yield content
        for buffer in program.numbers:
            other = content.clone()
            for job in self.jobs:
                job.tensor(buffer, self.memory(other).tensors).neg_()
            yield other

    def _add_job(self, program: Program, ndim: int, extents: Extents, shift: int) -> None:
        facts = {name: 3 + 2 * i for i, name in enumerate(program.facts)}
        facts |= dict(zip(SIZE_FACTS, extents, strict=True))
        elements, first = math.prod(extents), len(self._places)
        facts |= {f"size{dim}": size for dim, size in enumerate(_factors(elements, ndim))}
        for index, buffer in enumerate([*program.tensors, *program.matrices]):
            shape, strides = _layout(buffer, extents, ndim, index)
            facts |= {stride_fact(buffer, dim): stride for dim, stride in enumerate(strides)}
            if buffer.role != "matrix":
                place = self._add(DTYPES[buffer.storage], shape, strides, shift)
                if buffer.role == "state" and buffer.level != Level.TENSOR:
                    self._offloadable.add(place)
        numbers = self._add(torch.float64, [len(program.numbers)], [1])
        results = self._add(torch.float64, [result_starts(program, extents)[-1]], [1])
        matrix = self._add(torch.uint8, [matrix_starts(program, extents)[-1]], [1])
        self.jobs.append(Job(program, extents, facts, ndim, first, (numbers, 0), (results, 0), (matrix, 0)))

    def _add(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> int:
        self._places.append(_Place(dtype, shape, strides, self._bytes // dtype.itemsize + shift))
        span = max(size * stride for size, stride in zip(shape, strides, strict=True)) * dtype.itemsize
        self._bytes += (span // _GAP + 2) * _GAP
        return len(self._places) - 1

    def memory(self, content: Tensor, skip: Tensor | None = None, host: Tensor | None = None) -> Memory:
        """The jobs' tensors as views of one of the `contents`, which may be on any device.

        Offloaded state is in `host`, a second copy of that content.
        """
        tensors = []
        for i, place in enumerate(self._places):
            source = host if host is not None and i in self._offloadable else content
            tensors.append(source.view(place.dtype).as_strided(place.shape, place.strides, place.offset))
        return Memory(tensors, array("q", [x.data_ptr() for x in tensors]), skip, array("q", [0, 0]))
