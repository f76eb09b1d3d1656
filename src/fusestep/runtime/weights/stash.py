"""Sets copies of weights aside, where they take no room from the model."""

import functools
import math
import os
import tempfile
from typing import IO

import torch
from torch import Tensor

from .chunks import SPARE_BYTES, Lazy, chunks


class Stash:
    """A device's tensors go to the CPU's memory, and the CPU's go to a temporary file."""

    def __init__(self) -> None:
        self._room = SPARE_BYTES  # a small model's copy stays beside it
        self._file: IO[bytes] | None = None

    def copy_of(self, values: Tensor) -> Tensor | Lazy:
        if values.nbytes <= self._room or values.numel() <= 1:
            self._room -= values.nbytes
            return values.clone()
        if not values.is_cpu:
            return values.cpu()
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        shape, origin = tuple(values.shape), self._file.seek(0, os.SEEK_END)
        for rows in chunks(shape):
            data = bytearray(values[rows].nbytes)
            torch.frombuffer(data, dtype=values.dtype).view(-1, *shape[1:]).copy_(values[rows])
            self._file.write(data)
        self._file.flush()  # a full disk must show before the tensor is overwritten
        return Lazy(
            shape, values.dtype, functools.partial(_read, self._file, origin, shape[1:], values.dtype)
        )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _read(
    file: IO[bytes], origin: int, row: tuple[int, ...], dtype: torch.dtype, start: int, stop: int
) -> Tensor:
    row_bytes = math.prod(row) * dtype.itemsize
    file.seek(origin + start * row_bytes)
    return torch.frombuffer(bytearray(file.read((stop - start) * row_bytes)), dtype=dtype).view(
        stop - start, *row
    )
