"""Keeps each weight's task and the launches built from them, and renews only what no longer fits."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ...backends import Backend
from ...rule.passes import Program
from ..params import Param
from ..ranks.geometry import Geometry
from .launch import Launch
from .pointers import Arguments, Inputs
from .task import Name, Task, make_task

_LAUNCH_COST = 32  # what building a launch costs beyond its tasks, in tasks


class Launches:
    """For one kind of work on an optimizer's weights, such as its step or its gradients' norm."""

    def __init__(self, backend: Backend, count: int) -> None:
        """`count` is how many weights there are to come."""
        self._backend, self._count = backend, count
        self._tasks: dict[Param, Task] = {}
        self._singles: dict[Param, Launch] = {}  # stepping in backward takes the weights one by one
        self._wide: Launch | None = None  # of every weight that had a task then; it serves any subset
        self._recent: Launch | None = None  # of just some weights
        self._built = 0  # the cost of the launches built since the wide one

    def prepare(
        self, params: list[Param], inputs: Inputs, renew: Callable[[int], Task]
    ) -> tuple[Launch, Arguments]:
        """A launch that covers some weights, and their checked tensors.

        `renew(i)` is called for a weight that has no task yet, or tensors that no longer fit it. It makes
        that weight's `inputs` usable, and returns the task for them.
        """
        found = self._find(params)
        new = [] if found else [renew(i) for i, param in enumerate(params) if param not in self._tasks]
        if new:
            self._store(new)
        launch, chosen = found or self._build(params, arriving=bool(new))
        arguments, misfits = launch.pointers.collect(chosen, inputs)
        if misfits:
            self._store([renew(i) for i in misfits])
            launch, chosen = self._find(params) or self._build(params)
            arguments, misfits = launch.pointers.collect(chosen, inputs)
            for i in misfits:
                launch.pointers.explain_misfit(chosen, inputs, i)
        launch.pointers.check_overlap(chosen, arguments.addresses)
        return launch, arguments

    def forget(self, params: Iterable[Param]) -> None:
        """Launches go first, so that after an exception none has a task that is not here."""
        for param in params:
            self._singles.pop(param, None)
            if self._wide is not None and param in self._wide.places:
                self._wide = None
            if self._recent is not None and param in self._recent.places:
                self._recent = None
            self._tasks.pop(param, None)

    def forget_group(self, group: int) -> None:
        self.forget([param for param in self._tasks if param.group == group])

    def _store(self, tasks: list[Task]) -> None:
        changed = {task.param: task for task in tasks if task != self._tasks.get(task.param)}
        self.forget(changed.keys() & self._tasks.keys())
        self._tasks.update(changed)

    def _find(self, params: list[Param]) -> tuple[Launch, "array[int]"] | None:
        """A launch that covers the weights, and their places in it."""
        wide = self._wide
        for launch in [self._singles.get(params[0])] if len(params) == 1 else [wide, self._recent]:
            if launch is not None and launch.params == params:
                return launch, launch.everything
        # The collectives of a sharded launch carry all of its tasks, so ranks run it only whole.
        if len(params) == 1 or wide is None or wide.sharded or not wide.places.keys() >= set(params):
            return None
        return wide, array("q", map(wide.places.__getitem__, params))

    def _build(self, params: list[Param], arriving: bool = False) -> tuple[Launch, "array[int]"]:
        """Builds for just these weights, until that has cost as much as one launch of all weights would.

        While weights are `arriving`, a launch of all would soon be outdated. Once all have arrived, there
        is nothing to wait for.
        """
        tasks = [self._tasks[param] for param in params]
        if len(params) == 1:
            launch = self._singles[params[0]] = Launch(tasks, self._backend)
            return launch, launch.everything
        self._built += len(params) + _LAUNCH_COST
        early = len(self._tasks) < self._count and (arriving or self._built < len(self._tasks))
        if early or any(task.sharded for task in self._tasks.values()):
            launch = self._recent = Launch(tasks, self._backend)
            return launch, launch.everything
        launch = Launch(sorted(self._tasks.values(), key=lambda task: task.param.index), self._backend)
        self._wide, self._recent, self._built = launch, None, 0
        return launch, array("q", map(launch.places.__getitem__, params))


def run_once(
    param: Param,
    program: Program,
    geometry: Geometry,
    pieces: Mapping[Name, Tensor],
    backend: Backend,
    settings: Mapping[str, Any],
) -> None:
    """Runs a program with no reductions on this rank's pieces of some tensors."""
    task = make_task(param, program, geometry, pieces)
    launch, arguments = Launches(backend, 1).prepare([param], Inputs.of([pieces]), lambda _: task)
    launch.run(arguments, settings=settings)
