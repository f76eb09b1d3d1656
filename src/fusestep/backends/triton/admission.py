"""First contact: no kernel touches a user's tensors before it has passed a trial on that kind of device."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..job import Job
from ..samples import Samples
from ..table import Extents
from ..trial import trial
from . import launch, records
from .schedule import sources_of
from .text import Source
from .tiling import Kind, Outline, kind_of, outline_of, tiling

# The first has several tiles, and whole chunks and an edge along each axis. The second is all edge.
_EXTENTS: dict[Outline, list[Extents]] = {
    "line": [(1, 1, 18476), (1, 1, 70)],
    "wide": [(1, 37, 528), (2, 3, 130)],
    "narrow": [(1, 267, 48), (2, 5, 7)],
    "tiny": [(523, 3, 3), (2, 4, 2)],
}

_admitted: dict[tuple[torch.device, Kind], set[Source]] = defaultdict(set)


def objection(jobs: Sequence[Job], device: torch.device) -> Exception | None:
    """Why the jobs' kernels cannot be trusted here, if they cannot be built, or fail their trial."""
    launch.refuse_capture(device)
    return _failure(functools.partial(_admit, jobs, device))


def _failure(action: Callable[[], object]) -> Exception | None:
    """Triton's faults have no common type: they come from compilers, the linker, the driver and the disk."""
    try:
        action()
    except (MemoryError, torch.OutOfMemoryError):
        raise  # this says nothing about the kernels, and the caller may free some and try again
    except Exception as failure:
        return failure
    return None


def _admit(jobs: Sequence[Job], device: torch.device) -> None:
    new: dict[Kind, dict[Source, Extents]] = defaultdict(dict)
    for kind, extents in dict.fromkeys((kind_of(job), job.extents) for job in jobs):
        for source in sources_of(kind, extents):
            if source not in _admitted[device, kind]:
                new[kind][source] = extents
    for kind, users in new.items():
        _admit_kind(kind, users, device)
        _admitted[device, kind].update(users)


def _admit_kind(kind: Kind, users: dict[Source, Extents], device: torch.device) -> None:
    """`users` has the kernels to try, each with the extents of a job that needs it."""
    extents = [(1, b * r, c) if kind.program.picks else (b, r, c) for b, r, c in _EXTENTS[kind.outline]]
    for source, large in users.items():
        if not any(source in sources_of(kind, each) for each in extents):
            extents.append(_smallest(kind, source, large))
    sources = {source for each in extents for source in sources_of(kind, each)}
    # A record that cannot be read or written costs only another trial.
    if _failure(lambda: records.check(sources, device)) is None:
        for source in users:  # the compiler that built them may have gone since
            launch.runner(source, 1, device)
        return
    with _waiting_allowed(device):
        trial(launch.Launcher, Samples(kind.program, kind.ndim, extents), device)
    _failure(lambda: records.add(sources, device))


def _smallest(kind: Kind, source: Source, large: Extents) -> Extents:
    """Small extents that still need a kernel which combines the parts of a reduction."""
    tiles = [tiling(kind, each).tile for each in kind.program.passes]
    batches, rows, columns = (
        {max(1, min(extent, size)) for size in (2, 17, 130, *(tile[axis] + 5 for tile in tiles))}
        for axis, extent in enumerate(large)
    )
    for each in sorted(itertools.product(batches, rows, columns), key=lambda x: (math.prod(x), x)):
        if outline_of(kind.program, each) == kind.outline and source in sources_of(kind, each):
            return each
    return large  # only an empty tensor gets here


@contextlib.contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    """A trial reads its results back, which is no fault of the kernels even where waits are errors."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode("default")
        yield
