"""Finds the plan for an update, and makes a new one only when it must."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ..rule.trace import Rule
from .members import Member
from .plan import Bound, Plan, fill_gaps
from .recipes import Prologue

if TYPE_CHECKING:
    from .optimizer import Optimizer


class PlanCache:
    """One plan for each kind of update. It grows to cover weights whose gradients come and go."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}

    def bind(
        self,
        optimizer: Optimizer,
        members: Sequence[Member],
        grads: list[Tensor],
        prologue: Prologue,
        rule: Rule | None,
        purpose: str,
    ) -> Bound:
        members = list(members)
        # Stepping in backward takes the weights one by one, so a single weight has a plan of its own.
        key = rule, purpose, prologue, members[0] if len(members) == 1 else None
        old = self._plans.get(key)
        if old and (bound := old.match(optimizer, members, grads)):
            return bound
        grads = optimizer._engine._dense(optimizer, members, grads)
        if old and (bound := old.match(optimizer, members, grads)):
            return bound

        make = functools.partial(Plan.make, optimizer, prologue=prologue, rule=rule, purpose=purpose)
        bound = None
        if old and (idle := old.idle(optimizer, members)):
            # A weight with no gradient takes no part in this step, so whatever is wrong with it is no error.
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                covered = sorted([*members, *idle], key=lambda member: member.index)
                bound = make(covered, *fill_gaps(covered, members, grads))
        bound = bound or make(members, grads, [])
        self._plans[key] = bound.plan
        return bound
