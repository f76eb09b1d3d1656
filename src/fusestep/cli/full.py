"""`check --full`: everything that a device can show, in one report that is written as it goes."""

import dataclasses
import gc
import itertools
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from .. import backends
from . import bench, cases, check, contenders, exercises, machine
from .workers import Check, Verdict, run_all

_SECONDS = 450  # with the start and the end, under eight minutes
_TIMING_SECONDS = 150
_ROUNDS = 7
_BYTES = 48  # for each parameter: two fp32 optimizers with their weights and gradients, and room to spare
_PROCESSES = 8


def _timed(name: str, setting: contenders.Setting) -> Verdict:
    gc.collect()  # the last case's tensors may fill most of the memory
    case = next(each for each in cases.beside_peers(setting) if each.name == name)
    case = dataclasses.replace(case, peers=[each for each in case.peers if "fused" in each.name])
    result = bench.run_case(case, setting.device, _ROUNDS)
    backend, reason = backends.choose("auto", setting.device)
    ours, (peer,) = result["ours"], result["peers"]
    # Every tensor is read, and all but the gradient are written.
    moved = ours["parameters"] * (2 * ours["bytes_per_parameter"] - case.ours.dtype.itemsize)
    speed, copy = moved / ours["ms"] / 1e6, bench.copy_bandwidth(setting.device) / 1e9
    return Verdict(
        "FALLBACK" if reason else "ok",
        f"{ours['parameters']:,} parameters, {ours['ms']:.3g} ms, {peer['time_over_ours']:.2f}x as fast as "
        f"{peer['name']}; {speed:.0f} GB/s, {speed / copy:.0%} of a copy's {copy:.0f}; "
        f"first step {ours['first_step_ms'] / 1e3:.1f} s"
        + (f"; this was the {backend} backend, because {reason}" if reason else ""),
    )


def _timings(device: torch.device, parameters: int | None) -> Iterator[Check]:
    if parameters is None and device.type == "cuda":
        parameters = min(10**9, torch.cuda.mem_get_info()[0] // _BYTES)
    setting = contenders.Setting(device, parameters)
    for case in cases.beside_peers(setting):
        if case.name.startswith("AdamW"):
            yield Check(f"speed: {case.name}", partial(_timed, case.name, setting))


def plan(device: torch.device, parameters: int | None, only: re.Pattern[str] | None) -> list[list[Check]]:
    """The timings, which need the machine to themselves, and the rest."""
    kinds = exercises.against_torch, exercises.of_streams, exercises.of_offloading, exercises.of_optimizers
    rest = [each for kind in kinds for each in kind(device)]
    parts = _timings(device, parameters), rest
    return [[each for each in part if not only or only.search(each.name)] for part in parts]


def _processes(device: torch.device) -> int:
    """Each process needs a core to compile on, and on a GPU 2 GiB for its CUDA context and tensors."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    room = torch.cuda.mem_get_info()[0] // 2**31 if device.type == "cuda" else _PROCESSES
    return max(1, min(cores, room, _PROCESSES))


def run(timings: list[Check], rest: list[Check], device: torch.device, path: Path) -> int:
    start, words = time.monotonic(), Counter[str]()
    with path.open("w", encoding="utf-8") as file:

        def say(line: str) -> None:
            print(line, file=file, flush=True)
            print(line, flush=True)

        for name, fact in machine.describe().items():
            say(f"{name:<10} {fact}")
        say(f"{check.backend_line(device)}\n")
        for each, verdict in itertools.chain(
            run_all(timings, 1, start + _TIMING_SECONDS), run_all(rest, _processes(device), start + _SECONDS)
        ):
            words[verdict.word] += 1
            say(verdict.line(each))
        counts = ", ".join(f"{count} {word}" for word, count in words.items())
        say(f"\n{counts}, in {time.monotonic() - start:.0f} s")
    print(f"The report is in {path}")
    return int(not all(map(str.islower, words)))
