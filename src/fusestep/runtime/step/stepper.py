"""Takes steps, applies other rules and works on gradients, for one set of weights."""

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
from ..options import Settings
from ..params import Groups, Param, ParamList
from ..ranks.gradients import is_split_otherwise, split_like_weights
from ..ranks.partners import partners
from ..weights.average import AT_REST, AVERAGE
from ..weights.definition import OptimizerView
from ..weights.flags import traced
from ..weights.plan import Planner
from ..weights.program import GradTransform
from .agreement import Agreement
from .global_sums import NOTHING, Pool, Ranks, Shape, ranks_for, refuse_in_backward
from .gradients import Gradients, for_a_norm, in_memory
from .multipliers import warn_if_applied_twice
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
        self.param_list = ParamList(groups)
        self.agreement = Agreement(self.param_list.params)
        self.outcome = outcome
        self._settings = settings
        self._watch_multipliers = settings.apply_lr_multiplier
        self._new_launches = functools.partial(Launches, settings.backend, len(self.param_list.params))
        self._gradients = Gradients(self._new_launches, list(map(settings.expert_count, groups)))
        self._ranks: Ranks | None = None  # that share the sums over the optimizer
        self._updaters: dict[tuple[Rule, str, GradTransform], Updater] = {}

    def step(
        self,
        opt: OptimizerView,
        params: list[Param],
        grads: list[Tensor],
        scaling: Scaling = UNSCALED,
        rule: Rule | None = None,
        record: Record | None = None,
        resting: list[Param] | None = None,
    ) -> None:
        """Steps some weights, by the definition's rule unless another is given. There may be no `grads`.

        The averages of those that are `resting` move on too.
        """
        settings = self._settings
        self.agreement.check(opt, params)
        grads = self._split_like_weights(params, grads)
        if grads and self._only_allocates(opt, params, grads):
            self._prepare(opt, params, grads, rule, "", GradTransform()).keep_state_only()
            self._record(None, None, record, True)
            return
        opt.definition.check_step()
        # Stepping in backward comes here for each weight, and once more with the rest.
        if self._watch_multipliers and len(opt.groups) > 1 and (record is None or len(params) != 1):
            self._watch_multipliers = not warn_if_applied_twice(opt.groups)
        clips, checks = settings.max_grad_norm is not None, settings.skip_nonfinite or scaling.check
        numbers, norm, skip = self._numbers(scaling), None, scaling.skip
        update = None
        if params:
            transform = GradTransform(scaling.inverse is not None and bool(grads), clips)
            update = self._prepare(opt, params, grads, rule, "", transform)
            if update.global_sums and record is not None:
                refuse_in_backward(opt.definition.name)
        if clips or checks:  # with no gradients too, since other ranks may wait for this one's share
            squares = self._gradients.power_sum(
                params, update.inputs.grads if update else [], self.agreement.groups
            )
            numbers["grad_square_sum"], numbers["clip_epsilon"] = squares, opt.definition.clip_epsilon
            norm = scaling.unscaled(squares.sqrt()) if update else None
            if checks:
                skip = ~squares.isfinite() if skip is None else ~squares.isfinite() | skip.to(squares.device)
        if update.global_sums if update else record is None:
            skip, record = self._join_weights(opt, update, numbers, skip)
        record = functools.partial(self._record, norm, skip if update else None, record)
        record = self._then_average(opt, resting, numbers, skip, record)
        if update:
            update.commit(numbers, skip, record)
        else:
            record(True)

    def _join_weights(
        self, opt: OptimizerView, update: Update | None, numbers: dict[str, Any], skip: Tensor | None
    ) -> tuple[Tensor | None, Record | None]:
        """Adds the sums over the optimizer to `numbers`. The record keeps the optimizer's new state."""
        if self._ranks is None:
            self._ranks = ranks_for(self.agreement.groups, partners(opt.groups, self.param_list.params))
        if update and update.global_sums:
            pool, shape = update.global_sums
            return pool.prepare(opt, shape, update.params, update.inputs, numbers, skip, self._ranks)
        # No weight here has a gradient, but those of other ranks may.
        shape = Shape.of(traced(Planner(opt).flags(0), "f32", 2)) if self._ranks.groups else NOTHING
        if shape == NOTHING:
            return skip, None
        return Pool(self._new_launches).prepare(opt, shape, [], None, numbers, skip, self._ranks)

    def resting(self, opt: OptimizerView, moving: Collection[Param]) -> list[Param] | None:
        """The other weights that have an average, or are to get one."""
        if self._settings.ema_decay is None or moving is self.param_list.params:
            return None
        moved = {id(param.tensor) for param in moving}
        others = [m for m in self.param_list.params if id(m.tensor) not in moved and not is_passive(m.tensor)]
        return [m for m in others if m.tensor.requires_grad or AVERAGE in opt.state.get(m.tensor, ())]

    def _then_average(
        self,
        opt: OptimizerView,
        resting: list[Param] | None,
        numbers: dict[str, Any],
        skip: Tensor | None,
        record: Record,
    ) -> Record:
        if not resting:
            return record
        return Sequel(self._prepare(opt, resting, [], None, AT_REST, GradTransform()), numbers, skip, record)

    def apply(
        self,
        opt: OptimizerView,
        rule: Rule,
        purpose: str,
        params: list[Param],
        grads: list[Tensor],
        record: Record,
        scaling: Scaling = UNSCALED,
    ) -> None:
        """Applies a rule that is no step: it is not counted, clipped or skipped. There may be no `grads`."""
        self.agreement.check_again(params)
        grads = self._split_like_weights(params, grads)
        if params:
            update = self._prepare(
                opt, params, grads, rule, purpose, GradTransform(scaling.inverse is not None)
            )
            shared = update.global_sums[1].numbers(opt) if update.global_sums else {}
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
        opt: OptimizerView,
        params: list[Param],
        grads: Sequence[Tensor],
        rule: Rule | None,
        purpose: str,
        transform: GradTransform,
    ) -> Update:
        key = rule or opt.definition.rule, purpose, transform
        if key not in self._updaters:
            self._updaters[key] = Updater(*key, self._new_launches)
        update = self._updaters[key].prepare(opt, params, grads or [None] * len(params))
        if update.launch.communicates:
            self.agreement.before_mixing(params)
        return update

    def _split_like_weights(self, params: list[Param], grads: list[Tensor]) -> list[Tensor]:
        if not (self.agreement.sharded and any(map(is_split_otherwise, params, grads))):
            return grads
        self.agreement.before_mixing(params)
        return split_like_weights(params, grads)

    def _only_allocates(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> bool:
        """Distributed Checkpoint creates state with a first step of lr 0 and zero gradients."""
        if any(opt.state.values()):
            return False
        rates = [group.get("lr") for group in opt.groups]
        if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
            return False
        return bool(self.sum_of_squares(opt, params, grads) == 0)

    def sum_of_squares(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> Tensor:
        """Of the gradients, as a step would see them."""
        grads = split_like_weights(params, grads)
        usable = [for_a_norm(opt, param, grad) for param, grad in zip(params, grads, strict=True)]
        return self._gradients.power_sum(params, usable, self.agreement.groups)

    def _writable_gradients(self, opt: OptimizerView) -> tuple[list[Param], list[Tensor]]:
        """The weights with gradients, each `.grad` now in a form that a kernel can write."""
        params, grads = self.param_list.with_gradients()
        self.agreement.check(opt, params)
        for i, grad in enumerate(self._split_like_weights(params, grads)):
            new = grad.detach().coalesce() if grad.is_sparse else in_memory(params[i], grad)
            if (
                new.layout == torch.strided and not new.is_nested and 0 in new.stride()
            ):  # expanded by autograd
                new = new.contiguous()
            if new is not grads[i]:
                params[i].tensor.grad = grads[i] = new
        return params, grads

    def clip_gradients(self, opt: OptimizerView, max_norm: float, order: float) -> Tensor:
        params, grads = self._writable_gradients(opt)
        total = self._gradients.power_sum(params, grads, self.agreement.groups, order)
        norm = total if order == math.inf else total ** (1 / order)
        self._gradients.scale_(params, grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def unscale_gradients(self, opt: OptimizerView, inverse: Tensor) -> Tensor:
        """Returns whether any is not finite."""
        params, grads = self._writable_gradients(opt)
        self._gradients.scale_(params, grads, inverse)
        # Afterwards, because a scale below 1 can itself make a gradient overflow.
        return ~self._gradients.power_sum(params, grads, self.agreement.groups).isfinite()
