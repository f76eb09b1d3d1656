"""Keeps each member's task and the launches built from them, and renews only what no longer fits."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ...backends import Backend
from ...rule.passes import Program
from ..members import Member
from ..ranks.geometry import Geometry
from .launch import Launch
from .pointers import Arguments, Inputs
from .task import Name, Task, make_task

_LAUNCH_COST = 32  # what building a launch costs beyond its tasks, in tasks


class Launches:
    """For one kind of work on an optimizer's members, such as its step or its gradients' norm."""

    def __init__(self, backend: Backend, count: int) -> None:
        """`count` is how many members there are to come."""
        self._backend, self._count = backend, count
        self._tasks: dict[Member, Task] = {}
        self._singles: dict[Member, Launch] = {}  # stepping in backward takes the members one by one
        self._wide: Launch | None = None  # of every member that had a task then; it serves any subset
        self._recent: Launch | None = None  # of just some members
        self._built = 0  # the cost of the launches built since the wide one

    def prepare(
        self, members: list[Member], inputs: Inputs, renew: Callable[[int], Task]
    ) -> tuple[Launch, Arguments]:
        """A launch that covers some members, and their checked tensors.

        `renew(i)` is called for a member that has no task yet, or tensors that no longer fit it. It makes
        that member's `inputs` usable, and returns the task for them.
        """
        found = self._find(members)
        new = [] if found else [renew(i) for i, member in enumerate(members) if member not in self._tasks]
        if new:
            self._store(new)
        launch, chosen = found or self._build(members, arriving=bool(new))
        arguments, misfits = launch.pointers.collect(chosen, inputs)
        if misfits:
            self._store([renew(i) for i in misfits])
            launch, chosen = self._find(members) or self._build(members)
            arguments, misfits = launch.pointers.collect(chosen, inputs)
            for i in misfits:
                launch.pointers.explain_misfit(chosen, inputs, i)
        launch.pointers.check_overlap(chosen, arguments.addresses)
        return launch, arguments

    def forget(self, members: Iterable[Member]) -> None:
        """Launches go first, so that after an exception none has a task that is not here."""
        for member in members:
            self._singles.pop(member, None)
            if self._wide is not None and member in self._wide.places:
                self._wide = None
            if self._recent is not None and member in self._recent.places:
                self._recent = None
            self._tasks.pop(member, None)

    def forget_group(self, group: int) -> None:
        self.forget([member for member in self._tasks if member.group == group])

    def _store(self, tasks: list[Task]) -> None:
        changed = {task.member: task for task in tasks if task != self._tasks.get(task.member)}
        self.forget(changed.keys() & self._tasks.keys())
        self._tasks.update(changed)

    def _find(self, members: list[Member]) -> tuple[Launch, "array[int]"] | None:
        """A launch that covers the members, and their places in it."""
        wide = self._wide
        for launch in [self._singles.get(members[0])] if len(members) == 1 else [wide, self._recent]:
            if launch is not None and launch.members == members:
                return launch, launch.everything
        # The collectives of a sharded launch carry all of its tasks, so ranks run it only whole.
        if len(members) == 1 or wide is None or wide.sharded or not wide.places.keys() >= set(members):
            return None
        return wide, array("q", map(wide.places.__getitem__, members))

    def _build(self, members: list[Member], arriving: bool = False) -> tuple[Launch, "array[int]"]:
        """Builds for just these members, until that has cost as much as one launch of all members would.

        While members are `arriving`, a launch of all would soon be outdated. Once all have arrived, there
        is nothing to wait for.
        """
        tasks = [self._tasks[member] for member in members]
        if len(members) == 1:
            launch = self._singles[members[0]] = Launch(tasks, self._backend)
            return launch, launch.everything
        self._built += len(members) + _LAUNCH_COST
        early = len(self._tasks) < self._count and (arriving or self._built < len(self._tasks))
        if early or any(task.sharded for task in self._tasks.values()):
            launch = self._recent = Launch(tasks, self._backend)
            return launch, launch.everything
        launch = Launch(sorted(self._tasks.values(), key=lambda task: task.member.index), self._backend)
        self._wide, self._recent, self._built = launch, None, 0
        return launch, array("q", map(launch.places.__getitem__, members))


def run_once(
    member: Member,
    program: Program,
    geometry: Geometry,
    pieces: Mapping[Name, Tensor],
    backend: Backend,
    settings: Mapping[str, Any],
) -> None:
    """Runs a program with no reductions on this rank's pieces of some tensors."""
    task = make_task(member, program, geometry, pieces)
    launch, arguments = Launches(backend, 1).prepare([member], Inputs.of([pieces]), lambda _: task)
    launch.run(arguments, settings=settings)
