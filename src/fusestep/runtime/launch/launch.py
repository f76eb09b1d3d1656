"""A launch: tasks that run together, phase by phase on all of their devices."""

import contextlib
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...backends.transfer import wait_for
from ..params import Groups, Param
from .device import SHARED_TENSORS, Device, Write
from .pointers import Arguments, Pointers
from .task import Task


def known_to_skip(skip: Tensor | None) -> bool:
    """Whether an update is skipped, as far as the host can tell without waiting for a device."""
    return skip is not None and skip.is_cpu and bool(skip)


class Launch:
    """It is compiled for its tasks, and runs any of them on any tensors that its `pointers` accept."""

    def __init__(self, tasks: Sequence[Task], backend: Backend) -> None:
        self.tasks = tasks
        self.params = [task.param for task in tasks]
        self.places = {param: i for i, param in enumerate(self.params)}
        self.everything = array("q", range(len(tasks)))
        indirect = [task for task in tasks if task.outer_specs is not None]
        self.indirect, self.sharded = bool(indirect), [task for task in indirect if task.sharded]
        signatures = {task.signature for task in tasks}
        self.writes_weights = any(each.writes_weight for each in signatures)
        self.pointers = Pointers(tasks, SHARED_TENSORS * len({each.device for each in signatures}))
        by_device: dict[torch.device, dict[int, Task]] = defaultdict(dict)
        for task, first in zip(tasks, self.pointers.firsts, strict=True):
            by_device[task.signature.device][first] = task
        # An inference tensor could not be written once inference mode has ended.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            self.devices = [
                Device(device, its, self.pointers.count + SHARED_TENSORS * i, backend)
                for i, (device, its) in enumerate(by_device.items())
            ]
        self.communicates = any(device.communicates for device in self.devices)
        # Whether all that it writes is written by one native call.
        self.atomic = len(self.devices) == 1 and self.devices[0].atomic
        self._reading_phases = max(device.reading_phases for device in self.devices)
        self._calls = any(device.calls for device in self.devices)
        self._counts = any(device.counts for device in self.devices)
        self._awaited = [each.device for each in self.devices if each.uses_host]

    def run(
        self,
        arguments: Arguments,
        groups: Groups = (),
        numbers: Mapping[str, Any] | None = None,
        skip: Tensor | None = None,
        log: list[Write] | None = None,
    ) -> None:
        """A bad option is found before the first write. A true `skip` writes nothing."""
        for device in self.devices:
            device.refresh(groups, numbers or {})
        if known_to_skip(skip) or (self._counts and skip is not None and skip):  # the second waits
            return
        try:
            if self._calls:
                with torch.inference_mode(False), torch.no_grad():  # so that tensors have versions
                    self._run(arguments, skip, [] if log is None else log)
            else:
                self._run(arguments, skip, [] if log is None else log)
        finally:
            # Users read, edit and drop offloaded state as any tensor on the CPU, and torch would not wait.
            for awaited in self._awaited:
                wait_for(awaited)

    def tasks_by_device(self) -> list[Task]:
        """In the order of their results."""
        return [self.tasks[self.places[p]] for device in self.devices for p in device.params]

    def results_of(
        self, params: Sequence[Param], arguments: Arguments, groups: Groups, numbers: Mapping[str, Any]
    ) -> Tensor:
        """Runs it. The results of all devices are on the first, with zeros for all but `params`."""
        if len(params) < len(self.params):
            for device in self.devices:
                device.results.zero_()
        self.run(arguments, groups, numbers)
        home = self.devices[0].device
        return torch.cat([each.results.to(home, non_blocking=home.type != "cpu") for each in self.devices])

    def _run(self, arguments: Arguments, skip: Tensor | None, log: list[Write]) -> None:
        runs = [(device, device.begin(arguments, skip)) for device in self.devices]
        for phase in range(self._reading_phases):
            for device, run in runs:
                device.run_reading_phase(run, phase)
            for device, run in runs:
                device.communicate(run, phase)
        for device, run in runs:
            device.run_remaining_phases(run, log)
