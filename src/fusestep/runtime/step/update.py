"""An update of some weights that has been planned and checked. It is written whole or not at all."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backends.job import BEGUN, FINISHED
from ..launch.cache import LaunchCache
from ..launch.device import Write
from ..launch.launch import Launch, known_to_skip
from ..launch.pointers import Arguments, Inputs
from ..notes import add_note
from ..params import Param, listed
from ..ranks.rows import RowGather
from ..ranks.shards import local
from ..ranks.wrappers import inside
from ..weights.definition import OptimizerView, StateDict
from ..weights.install import install
from .interrupts import interrupts_put_off


@dataclass(slots=True)
class Update:
    """Until `write`, nothing in the optimizer has changed.

    An exception, such as Ctrl-C, can come at any line. So a caller that records anything after `write`
    also records it in an `except` clause, if the update is `written`.
    """

    opt: OptimizerView
    params: list[Param]
    inputs: Inputs  # with gradients that kernels can read
    new_states: dict[Param, StateDict]  # made aside, for the weights that were planned anew
    launch: Launch
    arguments: Arguments
    numbers: dict[str, Any]  # for the kernels, beside the groups' options
    weight_norms: LaunchCache  # with `track_norms`, tasks that only take a weight's norm
    needs: dict[int, Any]  # for each group, what its rule asks of other weights; see `global_sums.py`
    begun: bool = False  # whether any of it may have been written
    written: bool = False  # whether all of it has been, or was skipped

    def write(self, skip: Tensor | None = None) -> None:
        """Runs the kernels, and puts the new state into the optimizer. A second call does nothing."""
        if self.begun:
            return
        if known_to_skip(skip):
            self.launch.run(self.arguments, self.opt.applied_groups, self.numbers, skip)  # checks the options
            self.begun = self.written = True
            return
        gather = self._row_gather() if self.launch.sharded else None
        gathered = gather is None
        log: list[Write] = []
        with contextlib.nullcontext() if self.launch.atomic and not gather else interrupts_put_off():
            try:
                self.launch.run(self.arguments, self.opt.applied_groups, self.numbers, skip, log)
                if gather:
                    gather.run()
                    gathered = True
                self._record(self.params)
                self.begun = self.written = True
            except BaseException as error:
                self._recover(error, log, gathered)
                raise

    def install_state_only(self) -> None:
        try:
            self._install(self.params)
        except BaseException:
            self._install(self.params)
            raise

    def _row_gather(self) -> RowGather | None:
        """Under `shard_state`, the all-gather that gives each rank the rows that the others have updated."""
        rows = [task.param.tensor for task in self.launch.sharded if task.geometry.shard.kind == "rows"]
        mesh = self.opt.settings.shard_state
        return RowGather(rows, mesh) if rows and mesh is not None and self.launch.writes_weights else None

    def _install(self, params: list[Param]) -> None:
        for param in params:
            if param in self.new_states:
                install(self.opt, param.tensor, self.new_states[param])

    def _record(self, written: list[Param]) -> None:
        if self.new_states:
            self._install(written)
        if self.launch.writes_weights:
            # Autograd does not see a kernel's writes. A new version makes it refuse an old graph.
            weights = self.inputs.weights if written is self.params else [param.tensor for param in written]
            if self.launch.indirect:
                weights = weights + [x for each in weights for x in (local(each), inside(local(each)))]
            torch.autograd.graph.increment_version(weights)

    def _recover(self, error: BaseException, log: list[Write], gathered: bool) -> None:
        """Records whatever the `log` shows was written, and says so in a note on the exception."""
        present = set(self.params)
        finished = [p for params, progress in log for p in params[: progress[FINISHED]] if p in present]
        begun = [p for params, progress in log for p in params[progress[FINISHED] : progress[BEGUN]]]
        unsure = [p for p in dict.fromkeys(begun) if p in present and p not in finished]
        if not finished and not unsure:
            return
        self._record(finished + unsure)
        self.begun, self.written = True, gathered and len(finished) == len(present)
        if self.written:
            add_note(error, "fusestep had completed this update before the exception.")
            return
        text = f"fusestep has updated {len(finished)} of {len(present)} weights"
        text += f": {listed(finished)}." if finished else "."
        if unsure:
            text += f" It may have written part of {len(unsure)} more: {listed(unsure)}."
        if not gathered:
            text += " The other ranks may lack this rank's rows of them."
        add_note(error, f"{text} Load a checkpoint to undo that.")
