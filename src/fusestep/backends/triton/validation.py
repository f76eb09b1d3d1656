"""No kernel touches a user's tensors before it has passed a trial on that kind of device."""

import contextlib
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..job import Job
from ..samples import Samples
from ..table import Extents
from ..trial import trial
from . import launch, trial_cache
from .schedule import sources_of
from .text import Source
from .tiling import Kind, ShapeClass, kind_of, shape_class_of, tiling

# The jobs of a trial. The first has several tiles, and whole and partial chunks. The second has no whole one.
_EXTENTS: dict[ShapeClass, list[Extents]] = {
    "line": [(1, 1, 18476), (1, 1, 70)],
    "wide": [(1, 37, 528), (2, 3, 130)],
    "narrow": [(1, 267, 48), (2, 5, 7)],
    "tiny": [(523, 3, 3), (2, 4, 2)],
}

# Triton, the GPU's runtime and torch's CPU allocator report a lack of memory as a plain RuntimeError.
_NO_MEMORY = re.compile(r"out ?of ?memory|not enough memory|can(no|')t allocate memory", re.IGNORECASE)

_validated: dict[tuple[torch.device, Kind, bool], set[Source]] = defaultdict(set)


def validate(jobs: Sequence[Job], device: torch.device) -> Exception | None:
    """Builds and tries the jobs' kernels. Returns the error if that fails, and None if they can be used."""
    launch.refuse_capture(device)
    return _failure(functools.partial(_validate, jobs, device))


def _failure(action: Callable[[], object]) -> Exception | None:
    """The error that `action` raises, if any. Triton's have no common type, so all are caught.

    A lack of memory is raised instead: it says nothing about the kernels, and the next step may have enough.
    """
    try:
        action()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as failure:
        if _NO_MEMORY.search(str(failure)):
            raise torch.OutOfMemoryError(
                f"fusestep ran out of memory while loading its kernels ({str(failure).strip()}). "
                "Free some, and the next step tries again"
            ) from failure
        return failure
    return None


def _validate(jobs: Sequence[Job], device: torch.device) -> None:
    """Offloaded state needs a trial of its own, which shows that the device can address the CPU's memory."""
    new: dict[tuple[Kind, bool], dict[Source, Extents]] = defaultdict(dict)
    for kind, offloaded, extents in dict.fromkeys((kind_of(job), job.offloaded, job.extents) for job in jobs):
        for source in sources_of(kind, extents):
            if source not in _validated[device, kind, offloaded]:
                new[kind, offloaded][source] = extents
    for (kind, offloaded), needed in new.items():
        _validate_kind(kind, needed, device, offloaded)
        _validated[device, kind, offloaded].update(needed)


def _validate_kind(kind: Kind, needed: dict[Source, Extents], device: torch.device, offloaded: bool) -> None:
    """`needed` has the kernels to try, each with the extents of a job that needs it."""
    extents = [(1, b * r, c) if kind.program.picks else (b, r, c) for b, r, c in _EXTENTS[kind.shape_class]]
    for source, large in needed.items():
        if not any(source in sources_of(kind, each) for each in extents):
            extents.append(_smallest(kind, source, large))
    sources = {source for each in extents for source in sources_of(kind, each)}
    # A record that cannot be read or written costs only another trial.
    if _failure(lambda: trial_cache.check(sources, device, offloaded)) is None:
        for source in needed:  # the compiler that built them may have gone since
            launch.runner(source, 1, device)
        return
    with _waiting_allowed(device):
        trial(launch.Launcher, Samples(kind.program, kind.ndim, extents, offloaded), device)
    _failure(lambda: trial_cache.add(sources, device, offloaded))


def _smallest(kind: Kind, source: Source, large: Extents) -> Extents:
    """Small extents that still need a kernel which combines the parts of a reduction."""
    tiles = [tiling(kind, each).tile for each in kind.program.passes]
    batches, rows, columns = (
        {max(1, min(extent, size)) for size in (2, 17, 130, *(tile[axis] + 5 for tile in tiles))}
        for axis, extent in enumerate(large)
    )
    for each in sorted(itertools.product(batches, rows, columns), key=lambda x: (math.prod(x), x)):
        if shape_class_of(kind.program, each) == kind.shape_class and source in sources_of(kind, each):
            return each
    return large  # only an empty tensor gets here


@contextlib.contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    """Suspends torch's sync debug mode, because a trial has to wait for its results."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode("default")
        yield
