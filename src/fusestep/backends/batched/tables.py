"""The tensors that hold the facts, numbers and scratch of one program's jobs, side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...rule.ir import BLOCK_SIZE, Buffer
from ..job import Job, Memory, shape_at
from ..torch_ops import dtype_of
from ..transfer import upload
from .emitter import axes_of
from .no_float64 import residue_of
from .passes import COMMON_LEVELS, EXTENT_FACTS, TiledPass, fact_buffer
from .tiles import Bucket, Tile


class Tables:
    def __init__(
        self,
        jobs: Sequence[Job],
        buckets: Sequence[Bucket],
        passes: Sequence[TiledPass],
        widest: torch.dtype,
        device: torch.device,
    ) -> None:
        self.widest = widest
        program, count = jobs[0].program, len(jobs)
        facts = [[job.facts[name] for job in jobs] for name in program.facts]
        facts += [[job.extents[axis] for job in jobs] for axis in range(len(EXTENT_FACTS))]
        places = [[job.numbers[1] + i for job in jobs] for i in range(len(program.numbers))]
        uploaded = upload(torch.tensor(facts + places, dtype=torch.int64, device="cpu"), device)
        self._place, self._places = jobs[0].numbers[0], uploaded[len(facts) :].flatten()
        self._numbers = torch.empty(len(places) * count, dtype=widest, device=device)
        self._residues = None if widest == torch.float64 else torch.zeros_like(self._numbers)

        names = [*program.facts, *EXTENT_FACTS]
        self._vectors = _rows([*map(fact_buffer, names)], uploaded[: len(facts)], count)
        self._vectors |= _rows(program.numbers, self._numbers, count)
        if self._residues is not None:
            self._vectors |= _rows([*map(residue_of, program.numbers)], self._residues, count)
        self._by_bucket: dict[tuple[Buffer, range], Tensor] = {}
        for buffer in (each for tiled in passes for each, _ in tiled.pass_.stores if each.role == "scratch"):
            dtype = dtype_of(buffer.storage, widest)
            if buffer.level in COMMON_LEVELS:
                lanes = BLOCK_SIZE if buffer.level else 1
                self._vectors[buffer] = torch.empty(count, 1, 1, 1, lanes, dtype=dtype, device=device)
                continue
            for bucket in buckets:
                shape = len(bucket.jobs), *shape_at(buffer.level, bucket.extents)
                self._by_bucket[buffer, bucket.jobs] = torch.empty(shape, dtype=dtype, device=device)

    def tensors(self) -> list[Tensor]:
        return [self._places, *self._vectors.values(), *self._by_bucket.values()]

    def refresh(self, memory: Memory) -> None:
        """Gives each job the numbers of its group."""
        if len(self._places):
            torch.index_select(memory.tensors[self._place], 0, self._places, out=self._numbers)
            if self._residues is not None and memory.residues is not None:
                torch.index_select(memory.residues, 0, self._places, out=self._residues)

    def view(self, buffer: Buffer, bucket: Bucket, tile: Tile) -> Tensor:
        if buffer.level in COMMON_LEVELS:
            lanes = tile.dims(axes_of(buffer))[-1]
            return self._vectors[buffer][bucket.jobs.start : bucket.jobs.stop, ..., :lanes]
        start, (batches, rows, columns) = tile.slice_of(axes_of(buffer), bucket.extents)
        entries = self._by_bucket[buffer, bucket.jobs].flatten(1).narrow(1, start, batches * rows * columns)
        return entries.view(tile.dims(axes_of(buffer)))


def _rows(buffers: Sequence[Buffer], table: Tensor, count: int) -> dict[Buffer, Tensor]:
    return dict(zip(buffers, table.view(len(buffers), count, 1, 1, 1, 1).unbind(), strict=True))
