"""Collects sums that kernels have left for each weight, into a table in the order of the groups."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.reference import widest_float
from ...backends.transfer import capturing, keep_for_replays, upload
from ...rule.ir import Level
from ..launch.launch import Launch
from ..launch.task import Task
from ..options import Settings
from ..params import Groups, Param
from ..ranks.shards import local, shard_of
from .agreement import Agreement

Runs = Mapping[Launch, list[Param]]  # launches that have run, each with the weights that took part


class Table(NamedTuple):
    """One row for each name, and one column for each weight."""

    parts: Tensor  # this rank's, times its share of the total over all ranks
    present: Tensor  # false where no kernel has left a sum, and the part is zero


class PerWeight:
    """It waits for no device."""

    def __init__(
        self, groups: Groups, settings: Settings, params: Sequence[Param], agreement: Agreement
    ) -> None:
        self.params, self._agreement, self._expert_mesh = params, agreement, settings.expert_mesh
        self.expert_counts = list(map(settings.expert_count, groups))
        self._layouts: dict[Hashable, tuple[Runs, Tensor, Tensor]] = {}
        self._experts: Tensor | None = None
        self._groups: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return local(self.params[0].tensor).device if self.params else torch.device("cpu")

    @property
    def groups(self) -> Tensor:
        """The number of each weight's group."""
        if self._groups is None or self._groups.device != self.device:
            numbers = torch.tensor([param.group for param in self.params], dtype=torch.int64, device="cpu")
            self._groups = upload(numbers, self.device)
        return self._groups

    def share(self, task: Task, partial: bool = True) -> float:
        """The factor of this rank's part in a total over all ranks.

        The total is the mean over all ranks of each part times the number of its tensor's pieces. So replicas
        count once, and every rank gets the same answer even from gradients that should be equal and are not.
        """
        param, ranks = task.param, math.prod(each.size for each in self._agreement.rank_groups)
        shard = task.geometry.shard if task.sharded else shard_of(param.tensor, param.label)
        return (shard.pieces if partial else 1) * self.expert_counts[param.group] / ranks

    def table(self, runs: Runs, *names: str) -> Table:
        """The results that the programs have under these names. Of two for one entry, the later counts."""
        home = self.device
        results = [each.tensor_results() for launch in runs for each in launch.devices]
        zero = torch.zeros(1, dtype=widest_float(home), device=home)
        results = [zero, *(x.to(zero, non_blocking=home.type != "cpu") for x in results)]
        known = self._layouts.get(names)
        if known is None or list(known[0].items()) != list(runs.items()) or known[1].device != home:
            known = self._layouts[names] = dict(runs), *self._layout(runs, names, zero)
        _, places, shares = known
        if capturing(home):
            keep_for_replays(places, shares)
        return Table(torch.cat(results)[places] * shares, places > 0)

    def _layout(self, runs: Runs, names: Sequence[str], like: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry, its place among a zero and all the results, and its share."""
        columns = {id(param.tensor): i for i, param in enumerate(self.params)}
        places, shares = [[0] * len(columns) for _ in names], [[0.0] * len(columns) for _ in names]
        first = 1
        for launch, params in runs.items():
            present = {param for param in params if id(param.tensor) in columns}
            for task in launch.tasks_by_device():
                program = task.program
                results = [each for each in program.results if each.level == Level.TENSOR]
                for row, name in enumerate(names):
                    if task.param in present and (result := program.named.get(name)):
                        column = columns[id(task.param.tensor)]
                        places[row][column] = first + results.index(result)
                        shares[row][column] = self.share(task, partial=result in program.last_results)
                first += len(results)
        with torch.inference_mode(False):
            tables = (
                torch.tensor(places, dtype=torch.int64, device="cpu"),
                torch.tensor(shares, dtype=like.dtype, device="cpu"),
            )
            return upload(tables[0], like.device), upload(tables[1], like.device)

    def totals(self, parts: Tensor) -> Tensor:
        """The whole weights' sums, by one all-reduce on each mesh dimension. Experts are this rank's own."""
        return self._of_every_expert(parts)[self._own_row]

    def finite_and_whole_sum(self, parts: Tensor) -> Tensor:
        """Of one row, over all ranks: the sum without the weights that are not finite, and that with them."""
        totals = self._of_every_expert(parts)
        if self._experts is not None:
            totals = torch.where(self._experts, totals, totals / len(totals))
        return torch.stack([totals.nan_to_num(0, 0, 0), totals]).flatten(1).cumsum(1)[:, -1]

    @property
    def _own_row(self) -> int:
        return 0 if self._expert_mesh is None else self._expert_mesh.get_local_rank()

    def _of_every_expert(self, parts: Tensor) -> Tensor:
        """The totals as each rank of `expert_mesh` sees them, in one more dimension."""
        rows = parts.new_zeros(1 if self._expert_mesh is None else self._expert_mesh.size(), *parts.shape)
        rows[self._own_row] = parts
        for ranks in self._agreement.rank_groups:
            rows = ranks.all_reduce(rows, "sum")
        if len(rows) == 1:
            return rows
        if self._experts is None or self._experts.device != rows.device:
            experts = [self.expert_counts[param.group] > 1 for param in self.params]
            self._experts = upload(torch.tensor(experts, device="cpu"), rows.device)
        return torch.where(self._experts, rows, rows.sum(0))
