"""Keeps each weight's task, and the launches that are built from those tasks."""

from array import array
from collections.abc import Mapping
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


class LaunchCache:
    """For one kind of work on an optimizer's weights, such as its step or its gradients' norm."""

    def __init__(self, backend: Backend, count: int) -> None:
        """`count` is how many weights the optimizer has."""
        self._backend, self._count = backend, count
        self._tasks: dict[Param, Task] = {}
        # A weight that runs alone, as in backward, has its own launch. Under None is the launch for several.
        self._launches: dict[Param | None, Launch] = {}
        self._growing = False  # whether a weight has got its first task since the last launch was built
        self._spent = 0  # on building launches of only some weights, in tasks

    def unplanned(self, params: list[Param]) -> list[int]:
        """The places of the weights that have no task."""
        launch = self._launches.get(None)
        if len(self._tasks) == self._count or (launch is not None and launch.params == params):
            return []
        return [i for i, param in enumerate(params) if param not in self._tasks]

    def store(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.param not in self._tasks:
                self._growing = True
            elif task != self._tasks[task.param]:
                self.forget(task.param)
            self._tasks.setdefault(task.param, task)

    def forget(self, param: Param) -> None:
        # The launches go first, so that an exception cannot leave one whose task is gone.
        for key in (param, None):
            if key in self._launches and param in self._launches[key].places:
                del self._launches[key]
        self._tasks.pop(param, None)

    def forget_group(self, group: int) -> None:
        for param in [each for each in self._tasks if each.group == group]:
            self.forget(param)

    def try_bind(self, params: list[Param], inputs: Inputs) -> tuple[Launch, Arguments, list[int]]:
        """A launch for these weights, its checked arguments, and the places of those that need a new task.

        A weight needs one if its tensors no longer have the dtypes, shapes or strides of its task.
        """
        launch, chosen = self._launch_for(params)
        arguments, misfits = launch.pointers.collect(chosen, inputs)
        if not misfits:
            launch.pointers.check_overlap(chosen, arguments.addresses)
        return launch, arguments, misfits

    def bind(self, params: list[Param], inputs: Inputs) -> tuple[Launch, Arguments]:
        """The same for tasks that were just made for these tensors, so that a misfit is an error."""
        launch, arguments, misfits = self.try_bind(params, inputs)
        for i in misfits:
            chosen = array("q", map(launch.places.__getitem__, params))
            launch.pointers.explain_misfit(chosen, inputs, i)
        return launch, arguments

    def _launch_for(self, params: list[Param]) -> tuple[Launch, "array[int]"]:
        """A launch that covers the weights, and their places in it."""
        key = params[0] if len(params) == 1 else None
        launch = self._launches.get(key)
        if launch is not None and launch.params == params:
            return launch, launch.everything
        # The collectives of a sharded launch carry all of its tasks, so it cannot run a subset.
        if launch is None or launch.sharded or not launch.places.keys() >= set(params):
            launch = self._build(params, key)
        return launch, array("q", map(launch.places.__getitem__, params))

    def _build(self, params: list[Param], key: Param | None) -> Launch:
        """A launch of all known weights serves any subset, until another weight gets its first gradient.

        So while that keeps happening, each step builds a launch of only its own weights, and drops it.
        """
        tasks, too_early = [self._tasks[param] for param in params], False
        if key is None:
            self._spent += len(params) + _LAUNCH_COST
            known = self._tasks.values()
            too_early = len(known) < self._count and (self._growing or self._spent < len(known))
            self._growing = False
            if not too_early and not any(task.sharded for task in known):
                tasks, self._spent = sorted(known, key=lambda task: task.param.index), 0
        launch = Launch(tasks, self._backend)
        if not (too_early and key in self._launches):
            self._launches[key] = launch
        return launch


def bind_once(tasks: list[Task], inputs: Inputs, backend: Backend) -> tuple[Launch, Arguments]:
    cache = LaunchCache(backend, len(tasks))
    cache.store(tasks)
    return cache.bind([task.param for task in tasks], inputs)


def run_once(
    param: Param,
    program: Program,
    geometry: Geometry,
    pieces: Mapping[Name, Tensor],
    backend: Backend,
    numbers: Mapping[str, Any],
) -> None:
    """Runs a program with no reductions on this rank's pieces of some tensors."""
    task = make_task(param, program, geometry, pieces)
    launch, arguments = bind_once([task], Inputs.of([pieces]), backend)
    launch.run(arguments, numbers=numbers)
