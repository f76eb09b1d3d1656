"""`check`: what is installed, and whether the kernels agree with torch on this machine."""

import torch
from tabulate import tabulate

from .. import backends
from . import exercises, machine
from .workers import attempt


def backend_line(device: torch.device) -> str:
    backend, reason = backends.choose("auto", device)
    return f"{device.type} tensors use the {backend} backend" + (f", because {reason}" if reason else "")


def run() -> int:
    print(tabulate(machine.describe().items(), tablefmt="plain", disable_numparse=True))
    verdicts = []
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        print()
        for check in exercises.against_torch(device, backend="auto"):
            verdicts.append(attempt(check.run))
            print(verdicts[-1].line(check))
        print(backend_line(device))  # last, because a fault that the steps find changes the backend
    return int(any(verdict.failed for verdict in verdicts))
