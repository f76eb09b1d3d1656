"""Uploads to a simulated GPU, whose copies run late or are recorded in a graph. No GPU needed."""

import types
from array import array

import pytest
import torch

from fusestep.backends import transfer


class Simulated:
    """A mirror on a device that does nothing until `run`."""

    def __init__(self, monkeypatch):
        self.queue, self.graph, self.content = [], None, None
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.graph is not None)
        monkeypatch.setattr(transfer, "_pinned", self.pin)
        monkeypatch.setattr(transfer, "_replayed", {})
        self.mirror = transfer.Mirror(1, torch.int64, torch.device("cpu"))
        self.mirror._device = torch.device("cuda")
        self.mirror.tensor = types.SimpleNamespace(copy_=self.copy, dtype=torch.int64, shape=(1,))

    def pin(self, host):
        assert self.graph is None, "memory was pinned during a capture"
        return host.clone()

    def copy(self, source, non_blocking):
        assert non_blocking
        (self.queue if self.graph is None else self.graph).append(source)

    def step(self, word):
        """Sends a word, and queues a kernel (None) that reads it."""
        self.mirror.send(array("q", [word]))
        (self.queue if self.graph is None else self.graph).append(None)

    def capture(self, word):
        self.graph = graph = []
        try:
            self.step(word)
        finally:
            self.graph = None
        return graph

    def run(self):
        """What each kernel saw."""
        seen = []
        for source in self.queue:
            if source is None:
                seen.append(self.content)
            else:
                self.content = source.item()
        return seen


@pytest.fixture
def gpu(monkeypatch):
    return Simulated(monkeypatch)


def test_a_lagging_device_sees_each_steps_words_and_only_changes_are_sent(gpu):
    for word in (1, 1, 2, 2, 2, 1):
        gpu.step(word)
    assert gpu.run() == [1, 1, 2, 2, 2, 1]
    assert sum(each is not None for each in gpu.queue) == 3


def test_replays_and_ordinary_steps_may_alternate(gpu):
    gpu.step(1)
    unmoved, moved = gpu.capture(1), gpu.capture(2)
    for work in (moved, 1, moved, unmoved, 3, unmoved, 3, moved):
        gpu.step(work) if isinstance(work, int) else gpu.queue.extend(work)
    assert gpu.run() == [1, 2, 1, 2, 1, 3, 1, 3, 2]
    assert sorted(each.item() for each in transfer._replayed.values()) == [1, 2]


def test_a_capture_needs_an_ordinary_step_before_it(gpu):
    with pytest.raises(RuntimeError, match="ordinary step first"):
        gpu.capture(1)
    for first in (0, 8):
        gpu.step(-1)
        for word in range(first, first + 8):
            gpu.queue += gpu.capture(word)
    with pytest.raises(RuntimeError, match="at most 8"):
        gpu.capture(99)
    assert gpu.run() == [-1, *range(8), -1, *range(8, 16)]
