"""What `optimizer.norms` is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..params import Groups, Param


@dataclass(frozen=True, eq=False, repr=False)
class Norms:
    """The L2 norms of one step, with an entry for each weight in the order of the parameter groups.

    Printing it gives a table, the largest gradient first. A weight without a gradient has zeros.

    Attributes:
        names: those of `named_parameters()`, if the optimizer was given them.
        grad: of the gradient, after unscaling and before any clipping.
        weight: of the weight after the step, with the extra bits that its format keeps.
        update: of the change of that weight.
    """

    names: list[str]
    grad: Tensor
    weight: Tensor
    update: Tensor

    def __repr__(self) -> str:
        from tabulate import tabulate  # a step does not need it

        columns = (
            self.grad,
            self.weight,
            self.update,
            (self.update / self.weight).where(self.update != 0, 0),
        )
        rows = list(zip(self.names, *(each.tolist() for each in columns), strict=True))
        rows.sort(key=lambda row: -math.inf if math.isnan(row[1]) else -row[1])
        headers = ["name", "grad", "weight", "update", "update / weight"]
        return tabulate(rows, headers, floatfmt=".3g", disable_numparse=[0] if rows else False)


def names_of(groups: Groups, params: Sequence[Param]) -> list[str]:
    given = {
        id(tensor): str(name)
        for group in reversed(groups)
        for tensor, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    return [given.get(id(param.tensor), param.label) for param in params]
