"""Takes steps, applies other rules and works on gradients, for one set of members."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...rule.trace import Rule
from ..launch.cache import Launches
from ..launch.tensors import is_passive
from ..members import Groups, Member, Roster
from ..options import Settings
from ..ranks.gradients import is_split_otherwise, split_like_weights
from ..ranks.partners import partners
from ..weights.average import AT_REST, AVERAGE
from ..weights.definition import Live
from ..weights.flags import traced
from ..weights.plan import Planner
from ..weights.program import Prologue
from .agreement import Agreement
from .gradients import Gradients, for_a_norm, in_memory
from .multipliers import warn_if_applied_twice
from .pool import NOTHING, Pool, Ranks, Shape, ranks_for, refuse_in_backward
from .scaling import UNSCALED, Scaling
from .update import Record, Sequel, Update, Updater


@dataclass
class Outcome:
    """What users can ask about the last step."""

    grad_norm: Tensor | None = None
    skipped: Tensor | None = None


class Stepper:
    """When the groups' weights change, another takes its place."""

    def __init__(self, groups: Groups, settings: Settings, outcome: Outcome) -> None:
        self.roster = Roster(groups)
        self.agreement = Agreement(self.roster.members)
        self.outcome = outcome
        self._settings = settings
        self._watch_multipliers = settings.apply_lr_multiplier
        self._new_launches = functools.partial(Launches, settings.backend, len(self.roster.members))
        self._gradients = Gradients(self._new_launches, list(map(settings.versions_of, groups)))
        self._ranks: Ranks | None = None  # that share the sums over the optimizer
        self._updaters: dict[tuple[Rule, str, Prologue], Updater] = {}

    def step(
        self,
        live: Live,
        members: list[Member],
        grads: list[Tensor],
        scaling: Scaling = UNSCALED,
        rule: Rule | None = None,
        record: Record | None = None,
        resting: list[Member] | None = None,
    ) -> None:
        """Steps some members, by the definition's rule unless another is given. There may be no `grads`.

        The averages of those that are `resting` move on too.
        """
        settings = self._settings
        self.agreement.check(live, members)
        grads = self._split_like_weights(members, grads)
        if grads and self._only_allocates(live, members, grads):
            self._prepare(live, members, grads, rule, "", Prologue()).keep_state_only()
            self._record(None, None, record, True)
            return
        live.definition.check_step()
        # Stepping in backward comes here for each weight, and once more with the rest.
        if self._watch_multipliers and len(live.groups) > 1 and (record is None or len(members) != 1):
            self._watch_multipliers = not warn_if_applied_twice(live.groups)
        clips, checks = settings.max_grad_norm is not None, settings.skip_nonfinite or scaling.check
        numbers, norm, skip = self._numbers(scaling), None, scaling.skip
        update = None
        if members:
            prologue = Prologue(scaling.inverse is not None and bool(grads), clips)
            update = self._prepare(live, members, grads, rule, "", prologue)
            if update.pooled and record is not None:
                refuse_in_backward(live.definition.name)
        if clips or checks:  # with no gradients too, since other ranks may wait for this one's share
            squares = self._gradients.power_sum(
                members, update.inputs.grads if update else [], self.agreement.groups
            )
            numbers["grad_square_sum"], numbers["clip_epsilon"] = squares, live.definition.clip_epsilon
            norm = scaling.unscaled(squares.sqrt()) if update else None
            if checks:
                skip = ~squares.isfinite() if skip is None else ~squares.isfinite() | skip.to(squares.device)
        if update.pooled if update else record is None:
            skip, record = self._join_weights(live, update, numbers, skip)
        record = functools.partial(self._record, norm, skip if update else None, record)
        record = self._then_average(live, resting, numbers, skip, record)
        if update:
            update.commit(numbers, skip, record)
        else:
            record(True)

    def _join_weights(
        self, live: Live, update: Update | None, numbers: dict[str, Any], skip: Tensor | None
    ) -> tuple[Tensor | None, Record | None]:
        """Adds the sums over the optimizer to `numbers`. The record keeps the optimizer's new state."""
        if self._ranks is None:
            self._ranks = ranks_for(self.agreement.groups, partners(live.groups, self.roster.members))
        if update and update.pooled:
            pool, shape = update.pooled
            return pool.prepare(live, shape, update.members, update.inputs, numbers, skip, self._ranks)
        # No weight here has a gradient, but those of other ranks may.
        shape = Shape.of(traced(Planner(live).flags(0), "f32", 2)) if self._ranks.groups else NOTHING
        if shape == NOTHING:
            return skip, None
        return Pool(self._new_launches).prepare(live, shape, [], None, numbers, skip, self._ranks)

    def resting(self, live: Live, moving: Collection[Member]) -> list[Member] | None:
        """The other members that have an average, or are to get one."""
        if self._settings.ema_decay is None or moving is self.roster.members:
            return None
        moved = {id(member.param) for member in moving}
        others = [m for m in self.roster.members if id(m.param) not in moved and not is_passive(m.param)]
        return [m for m in others if m.param.requires_grad or AVERAGE in live.state.get(m.param, ())]

    def _then_average(
        self,
        live: Live,
        resting: list[Member] | None,
        numbers: dict[str, Any],
        skip: Tensor | None,
        record: Record,
    ) -> Record:
        if not resting:
            return record
        return Sequel(self._prepare(live, resting, [], None, AT_REST, Prologue()), numbers, skip, record)

    def apply(
        self,
        live: Live,
        rule: Rule,
        purpose: str,
        members: list[Member],
        grads: list[Tensor],
        record: Record,
        scaling: Scaling = UNSCALED,
    ) -> None:
        """Applies a rule that is no step: it is not counted, clipped or skipped. There may be no `grads`."""
        self.agreement.check_again(members)
        grads = self._split_like_weights(members, grads)
        if members:
            update = self._prepare(live, members, grads, rule, purpose, Prologue(scaling.inverse is not None))
            shared = update.pooled[1].numbers(live) if update.pooled else {}
            update.commit(self._numbers(scaling) | shared, None, record)
        else:
            record(True)

    def _numbers(self, scaling: Scaling) -> dict[str, Any]:
        settings = self._settings
        return {
            "seed": settings.seed % 2**32,
            "max_grad_norm": settings.max_grad_norm,
            "inverse_scale": scaling.inverse,
            "ema_decay": settings.ema_decay,
            "ema_warmup": settings.ema_warmup,
        }

    def _record(self, norm: Tensor | None, skip: Tensor | None, more: Record | None, whole: bool) -> None:
        self.outcome.grad_norm, self.outcome.skipped = norm, skip
        if more is not None:
            more(whole)

    def _prepare(
        self,
        live: Live,
        members: list[Member],
        grads: Sequence[Tensor],
        rule: Rule | None,
        purpose: str,
        prologue: Prologue,
    ) -> Update:
        key = rule or live.definition.rule, purpose, prologue
        if key not in self._updaters:
            self._updaters[key] = Updater(*key, self._new_launches)
        update = self._updaters[key].prepare(live, members, grads or [None] * len(members))
        if update.launch.communicates:
            self.agreement.before_mixing(members)
        return update

    def _split_like_weights(self, members: list[Member], grads: list[Tensor]) -> list[Tensor]:
        if not (self.agreement.sharded and any(map(is_split_otherwise, members, grads))):
            return grads
        self.agreement.before_mixing(members)
        return split_like_weights(members, grads)

    def _only_allocates(self, live: Live, members: list[Member], grads: list[Tensor]) -> bool:
        """Distributed Checkpoint creates state with a first step of lr 0 and zero gradients."""
        if any(live.state.values()):
            return False
        rates = [group.get("lr") for group in live.groups]
        if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
            return False
        return bool(self.sum_of_squares(live, members, grads) == 0)

    def sum_of_squares(self, live: Live, members: list[Member], grads: list[Tensor]) -> Tensor:
        """Of the gradients, as a step would see them."""
        grads = split_like_weights(members, grads)
        usable = [for_a_norm(live, member, grad) for member, grad in zip(members, grads, strict=True)]
        return self._gradients.power_sum(members, usable, self.agreement.groups)

    def _writable_gradients(self, live: Live) -> tuple[list[Member], list[Tensor]]:
        """The members with gradients, each `.grad` now in a form that a kernel can write."""
        members, grads = self.roster.with_gradients()
        self.agreement.check(live, members)
        for i, grad in enumerate(self._split_like_weights(members, grads)):
            new = grad.detach().coalesce() if grad.is_sparse else in_memory(members[i], grad)
            if (
                new.layout == torch.strided and not new.is_nested and 0 in new.stride()
            ):  # expanded by autograd
                new = new.contiguous()
            if new is not grads[i]:
                members[i].param.grad = grads[i] = new
        return members, grads

    def clip_gradients(self, live: Live, max_norm: float, order: float) -> Tensor:
        members, grads = self._writable_gradients(live)
        total = self._gradients.power_sum(members, grads, self.agreement.groups, order)
        norm = total if order == math.inf else total ** (1 / order)
        self._gradients.scale_(members, grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def unscale_gradients(self, live: Live, inverse: Tensor) -> Tensor:
        """Returns whether any is not finite."""
        members, grads = self._writable_gradients(live)
        self._gradients.scale_(members, grads, inverse)
        # Afterwards, because a scale below 1 can itself make a gradient overflow.
        return ~self._gradients.power_sum(members, grads, self.agreement.groups).isfinite()
