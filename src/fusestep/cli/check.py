"""`check`: what is installed, and whether the kernels agree with torch on this machine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from .. import backends, create
from . import machine
from .workers import Check, Verdict

_SHAPES = [(301, 257), (1031,), (8, 3, 5, 5), ()]
_STEPS = 20
# Name, its options, the weights' dtype, our own options, and the movement error that is allowed.
_CASES: list[tuple[str, dict[str, Any], torch.dtype, dict[str, Any], float]] = [
    ("SGD", {"momentum": 0.9}, torch.float32, {}, 1e-5),
    ("AdamW", {}, torch.float32, {}, 1e-5),
    ("RMSprop", {}, torch.float32, {}, 1e-5),
    ("Adafactor", {}, torch.float32, {}, 1e-5),
    ("AdamW", {}, torch.bfloat16, {"weight_format": "master32"}, 1e-5),
    ("AdamW", {}, torch.bfloat16, {"weight_format": "master24", "state_format": "int8"}, 0.05),
]


def _movement_error(
    name: str, options: dict[str, Any], dtype: torch.dtype, own: dict[str, Any], device: torch.device
) -> float:
    generator = torch.Generator().manual_seed(0)

    def draw() -> list[Tensor]:
        return [(0.1 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in _SHAPES]

    start = draw()
    ours, theirs = [x.clone() for x in start], [x.to(torch.float32, copy=True) for x in start]
    optimizer = create(name, ours, lr=1e-2, **options, **own)
    peer = getattr(torch.optim, name)(theirs, lr=1e-2, **options)
    for _ in range(_STEPS):
        for mine, other, grad in zip(ours, theirs, draw(), strict=True):
            mine.grad, other.grad = grad, grad.to(torch.float32, copy=True)
        optimizer.step()
        peer.step()
    error = sum(
        (optimizer.master_weight(x) - y).abs().sum().item() for x, y in zip(ours, theirs, strict=True)
    )
    return float(error / sum((x - y).abs().sum().item() for x, y in zip(start, theirs, strict=True)))


def _formats(dtype: torch.dtype, own: dict[str, Any]) -> str:
    return " ".join([str(dtype).removeprefix("torch."), *own.values()])


def _verdict(limit: float, *arguments: Any) -> Verdict:
    error = _movement_error(*arguments)
    return Verdict(
        "ok" if error < limit else "WRONG", f"off by {error:.1e} of the movement, limit {limit:.0e}"
    )


def against_torch(device: torch.device) -> Iterator[Check]:
    """The same cases, for `check --full`. The backend is named, so that no fallback hides a failure."""
    backend = {"backend": backends.choose("auto", device)[0]}
    for name, options, dtype, own, limit in _CASES:
        run = partial(_verdict, limit, name, options, dtype, own | backend, device)
        yield Check(f"against torch: {name}, {_formats(dtype, own)}", run)


def backend_line(device: torch.device) -> str:
    backend, reason = backends.choose("auto", device)
    return f"{device.type} tensors use the {backend} backend" + (f", because {reason}" if reason else "")


def run() -> int:
    print(tabulate(machine.describe().items(), tablefmt="plain", disable_numparse=True), end="\n\n")
    devices = [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]
    rows, failed = [], False
    for device in devices:
        for name, options, dtype, own, limit in _CASES:
            try:
                error = _movement_error(name, options, dtype, own, device)
                verdict = ("ok" if error < limit else "WRONG", f"{error:.1e}")
            except Exception as problem:  # the report is most needed when something breaks
                verdict = ("FAILED", repr(problem))
            failed |= verdict[0] != "ok"
            rows.append((device.type, name, _formats(dtype, own), *verdict, f"{limit:.0e}"))
        print(backend_line(device))  # after the steps, which are what finds a fault in the kernels
    print(f"\nAgainst torch in fp32, over {_STEPS} steps: sum|ours - torch| / sum|torch's movement|")
    print(tabulate(rows, ["device", "optimizer", "formats", "", "error", "limit"], disable_numparse=True))
    return int(failed)
