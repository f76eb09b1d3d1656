"""Copies the rows that a job picks into dense tensors, and back."""

import torch
from torch import Tensor

from ...rule.ir import PICKED
from ..job import Job, Memory


class GatheredRows:
    def __init__(self, job: Job, memory: Memory) -> None:
        """`nonzero` waits for the device. That costs little, since checking the indices has just waited."""
        program = job.program
        self._index = job.tensor(PICKED, memory.tensors)
        self._used = torch.nonzero(self._index >= 0)[:, 0]
        self._tables = [
            (place, job.rows_of(buffer, memory.tensors[place]), buffer in program.written)
            for place, buffer in enumerate(program.tensors, job.first)
            if program.is_picked(buffer)
        ]

    def gather(self, tensors: list[Tensor]) -> None:
        index = self._index.clamp(min=0)
        for place, table, _ in self._tables:
            tensors[place] = table.index_select(0, index.to(table.device)).to(index.device)

    def scatter(self, tensors: list[Tensor]) -> None:
        index = self._index[self._used]
        for place, table, written in self._tables:
            if written:
                rows = tensors[place].index_select(0, self._used)
                table.index_copy_(0, index.to(table.device), rows.to(table.device))
