"""Host memory that a device uses: offloaded state, and small arrays that are sent without waiting for it."""

from array import array
from typing import Any

import torch
from torch import Tensor

_SPARES = 8  # different contents that may be captured with no ordinary step between them
_WITH_PINNED_MEMORY = ("cuda", "xpu", "npu")

# Never freed, because a CUDA graph holds only addresses and does not say when it is destroyed.
_replayed: dict[int, Tensor] = {}


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_replays(*tensors: Tensor) -> None:
    """Keeps tensors that a captured graph uses, for the life of the process."""
    _replayed.update((id(each), each) for each in tensors)


def needs_pinning(device: torch.device) -> bool:
    """Whether the device's kernels work on offloaded state where it lies, which must then be pinned."""
    return device.type == "cuda"


def pinned_empty(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def wait_for(device: torch.device) -> None:
    """Waits for the kernels that this thread has launched on such a device."""
    torch.cuda.current_stream(device).synchronize()


def _pinned(host: Tensor) -> Tensor:
    """A fresh pinned copy. torch reuses that memory only after the device has read it."""
    return host.pin_memory()


def upload(host: Tensor, device: torch.device) -> Tensor:
    """A host tensor on a device. On a GPU the copy is queued, not waited for."""
    return _pinned(host).to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Mirror:
    """A copy of a host array on a device, uploaded again when the array changes."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(length, dtype=dtype, device=device)
        self._device = device
        self._sent: bytes | None = None
        self._captured: dict[bytes, Tensor] = {}
        self._spares: list[Tensor] = []

    def send(self, words: "array[Any]") -> None:
        if not words:
            return
        content = words.tobytes()
        if capturing(self._device):
            self.tensor.copy_(self._constant_copy(words, content), non_blocking=True)
        elif content != self._sent or self._captured:  # a replay may have overwritten what was sent
            self._sent = None  # in case of an exception before it is set again
            if self._device.type == "cuda":
                self.tensor.copy_(_pinned(_view(words)), non_blocking=True)
                self._reserve()
            else:
                host = _view(words)
                self.tensor.copy_(host if host.dtype == self.tensor.dtype else host.to(self.tensor.dtype))
            self._sent = content

    def _reserve(self) -> None:
        """Memory cannot be pinned safely during a capture, so some is kept ready."""
        if len(self._spares) < _SPARES:
            with torch.inference_mode(False):
                rows = torch.empty(_SPARES, *self.tensor.shape, dtype=self.tensor.dtype, device="cpu")
                self._spares += _pinned(rows).unbind()

    def _constant_copy(self, words: "array[Any]", content: bytes) -> Tensor:
        """Pinned memory that never changes again, for every replay to copy from."""
        if content not in self._captured:
            if not self._spares:
                raise RuntimeError(
                    "a step can be captured in a CUDA graph only after an ordinary one, and with at most "
                    f"{_SPARES} different sets of gradients or options in a row. Run an ordinary step first"
                )
            self._captured[content] = self._spares.pop().copy_(_view(words))
            keep_for_replays(self._captured[content])
        return self._captured[content]


class Lagging:
    """Reads a vector that is on a device without waiting, and so gets what an earlier call asked for."""

    def __init__(self) -> None:
        self._host: Tensor | None = None

    def read(self, values: Tensor) -> list[float]:
        """Zeros until a copy has arrived. One that is arriving gives a mix of old and new entries."""
        if values.device.type not in _WITH_PINNED_MEMORY:
            return values.tolist()
        if self._host is None or (self._host.shape, self._host.dtype) != (values.shape, values.dtype):
            with torch.inference_mode(False):
                self._host = _pinned(torch.zeros_like(values, device="cpu"))
        seen = self._host.tolist()
        self._host.copy_(values, non_blocking=True)
        return seen


def _view(words: "array[Any]") -> Tensor:
    return torch.frombuffer(words, dtype=torch.float64 if words.typecode == "d" else torch.int64)
