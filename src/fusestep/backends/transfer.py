"""Sends small host arrays to a device without waiting for it."""

from array import array
from typing import Any

import torch


class Mirror:
    """A device tensor that follows a host array."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(length, dtype=dtype, device=device)
        self._sent: array[Any] | None = None

    def send(self, words: "array[Any]") -> None:
        if words == self._sent or not words:
            return
        host = torch.frombuffer(words, dtype=torch.float64 if words.typecode == "d" else torch.int64)
        if self.tensor.is_cuda:
            # A fresh pinned copy each time: torch does not reuse it until a lagging device has read it.
            self.tensor.copy_(host.pin_memory(), non_blocking=True)
        else:
            self.tensor.copy_(host.to(self.tensor.dtype))
        self._sent = words
