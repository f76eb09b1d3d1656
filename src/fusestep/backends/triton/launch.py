"""Launches a schedule on the current stream of its device. Nothing here waits for the device."""

import importlib
from collections.abc import Callable, Sequence

import torch

from ..job import BEGUN, FINISHED, Job, Memory
from ..transfer import Mirror, capturing, keep_for_replays, upload
from .schedule import Schedule
from .text import Source


def refuse_capture(device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError(
            "this step would create state or compile kernels while a CUDA graph is being captured. "
            "Run one step with the same parameters, gradients and options before the capture"
        )


def runner(source: Source, count: int, device: torch.device) -> Callable[..., None]:
    """Builds and loads a kernel. Triton is first imported here."""
    module = importlib.import_module(".interpreter" if device.type == "cpu" else ".compiler", __package__)
    run: Callable[..., None] = module.runner(source, count, device)
    return run


class Launcher:
    atomic = False

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        refuse_capture(device)
        schedule = Schedule(jobs)
        self._device, self._table = device, schedule.table
        self._words = upload(schedule.words, device)
        self._scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        self._addresses = Mirror(self._table.address_count, torch.int64, device)
        self._never = torch.zeros((), dtype=torch.bool, device=device)
        self._launches = [
            (each.phase, runner(each.source, each.count, device), self._words[each.start :])
            for each in schedule.grids
        ]
        # The places in `Memory` of the runtime's numbers and results.
        self._shared = {place for job in jobs for place, _ in (job.numbers, job.results)}
        self._count = len(jobs)
        self._streams: set[int] = set()

    def run(self, memory: Memory, phase: int | None) -> None:
        if self._device.type == "cpu":
            self._launch(memory, phase, None)
            return
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if capturing(self._device):
                keep_for_replays(*self._lasting(memory))
            elif stream.cuda_stream not in self._streams:
                # So that torch does not reuse this launcher's memory before the stream is done with it.
                for tensor in self._lasting(memory):
                    tensor.record_stream(stream)
                self._streams.add(stream.cuda_stream)
            self._launch(memory, phase, stream.cuda_stream)

    def _lasting(self, memory: Memory) -> list[torch.Tensor]:
        """The tensors, other than the user's, that the kernels use at every step."""
        own = [self._words, self._scratch, self._addresses.tensor, self._never]
        return own + [memory.tensors[index] for index in self._shared]

    def _launch(self, memory: Memory, phase: int | None, stream: int | None) -> None:
        self._addresses.send(self._table.addresses(memory, self._scratch.data_ptr()))
        args = self._words, self._addresses.tensor, self._never if memory.skip is None else memory.skip
        memory.progress[BEGUN] = self._count
        for when, run, items in self._launches:
            if phase is None or phase == when:
                run(items, *args, stream=stream)
        memory.progress[FINISHED] = self._count
