"""Runs a program on made-up tensors, on a backend and on the reference, and raises where they differ."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rule.ir import Buffer
from ..rule.passes import Program
from . import reference
from .error_bounds import error_bounds, is_approximate
from .job import LAST_PHASE, Job, Launcher
from .samples import Samples
from .transfer import pinned_empty

_CPU = torch.device("cpu")
_TOLERANCE = {"f32": 2.0**-16, "f64": 2.0**-36}


class WrongResult(RuntimeError):
    pass


class _Phase(NamedTuple):
    """The reference's memory before and after one phase, and the results of `error_bounds`."""

    number: int
    before: Tensor
    after: Tensor
    bounds: Tensor


def trial(
    backend: Callable[[Sequence[Job], torch.device], Launcher], samples: Samples, device: torch.device
) -> None:
    """Each phase starts from the reference's memory, so a sum's rounding error never reaches the next."""
    launcher, phases = backend(samples.jobs, device), _best_reference_run(samples)
    content = torch.empty_like(phases[0].before, device=device)
    host = pinned_empty(len(content), content.dtype) if samples.jobs[0].offloaded else None

    def run(before: Tensor, phase: int | None, skip: Tensor | None = None) -> Tensor:
        content.copy_(before)
        launcher.run(samples.memory(content, skip, None if host is None else host.copy_(before)), phase)
        found = content.to(_CPU, copy=True)  # this waits for the device
        return found if host is None else torch.where(host != before, host, found)

    skipped = run(phases[0].before, None, torch.ones((), dtype=torch.bool, device=device))
    if not torch.equal(skipped, phases[0].before):
        raise WrongResult("a kernel wrote in a step that was to be skipped")

    for phase in phases:
        found = run(phase.before, phase.number)
        memories = [samples.memory(each).tensors for each in (found, phase.after, phase.bounds)]
        for job in samples.jobs:
            for buffer in _outputs(job.program, phase.number):
                x, y, bound = (job.tensor(buffer, tensors) for tensors in memories)
                _compare(job, buffer, x, y, bound)
                x.copy_(y)
        if not torch.equal(found, phase.after):
            raise WrongResult("a kernel wrote outside its results")


def _best_reference_run(samples: Samples) -> list[_Phase]:
    """Tries samples until the results are worth comparing. Made-up options can give all NaN, or no step."""
    best, least = [], math.inf
    for content in samples.contents():
        phases = _reference_run(samples, content)
        if (share := _untested_share(samples, phases[-1])) < least:
            best, least = phases, share
        if least < 0.5:
            break
    return best


def _reference_run(samples: Samples, content: Tensor) -> list[_Phase]:
    program, phases = samples.jobs[0].program, []
    bounds = error_bounds(program)
    launcher = reference.Launcher(samples.jobs, _CPU)
    bounds_launcher = reference.Launcher([job._replace(program=bounds) for job in samples.jobs], _CPU)
    for number in [*range(len(program.phases) - 1), LAST_PHASE]:
        phases.append(_Phase(number, content, content.clone(), content.clone()))
        content = phases[-1].after
        with _CPU:  # whatever the default device is
            launcher.run(samples.memory(content), number)
            bounds_launcher.run(samples.memory(phases[-1].bounds), number)
    return phases


def _untested_share(samples: Samples, phase: _Phase) -> float:
    """The share of entries that a wrong kernel could match too, summed over the first job's outputs."""
    job, total = samples.jobs[0], 0.0
    for buffer in _outputs(job.program, phase.number):
        before, after, bound = (job.tensor(buffer, samples.memory(each).tensors) for each in phase[1:])
        untested = ~after.isfinite()
        if buffer.role != "result":
            untested |= bound != 0
        if buffer.role == "weight":
            untested |= after == before
        total += untested.double().mean().item()
    return total


def _outputs(program: Program, phase: int) -> list[Buffer]:
    passes = [program.passes[i] for i in program.phases[phase]]
    stored = [buffer for each in passes for buffer, _ in each.stores if buffer.role != "scratch"]
    return stored + [reduction.result for each in passes for reduction in each.reductions]


def _compare(job: Job, buffer: Buffer, found: Tensor, expected: Tensor, bound: Tensor) -> None:
    x, y = found.double(), expected.double()
    approximate = is_approximate(job.program)
    allowed = 0.0  # the share of the entries that may be off
    if buffer.role == "result":
        close = (x - y).abs() <= _TOLERANCE["f32"] * bound.nan_to_num(0, 0, 0)
    elif buffer.storage in _TOLERANCE:
        size = y.abs().nan_to_num(0, 0, 0)
        close = ((x - y).abs() <= _TOLERANCE[buffer.storage] * (size + size.median())) | (bound != 0)
        allowed = approximate / 1000
    else:
        # Codes must be equal, because rounding that is biased by one code spoils training. After an
        # approximate function, some codes round the other way and a master weight's low bits differ.
        close = ((x - y).abs() <= (64 if approximate and buffer.storage == "i16" else 0)) | (bound != 0)
        allowed = approximate / 8
    wrong = ~(close | (x == y) | (x.isnan() & y.isnan()))
    if (count := int(wrong.sum())) > allowed * wrong.numel():
        name = f"{buffer.role} {buffer.name}".strip()
        raise WrongResult(
            f"a kernel got {count} of {wrong.numel()} entries of {name} wrong, "
            f"such as {found[wrong][0].item()} for {expected[wrong][0].item()}"
        )
