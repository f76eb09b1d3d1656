"""The step."""

import functools
import math
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...rule.trace import Rule
from ..launch.tensors import is_passive
from ..options import Settings, check_before_step
from ..params import Groups, Param, ParamList
from ..ranks.partners import Share
from ..weights.average import AVERAGE
from ..weights.definition import OptimizerView
from ..weights.program import STEP_ONLY, Action, Variant
from .agreement import Agreement
from .flat import check_flat
from .global_sums import (
    OpenSums,
    Ranks,
    Totals,
    check_groups_agree,
    idle_needs,
    no_parts,
    set_slots,
    slot_numbers,
)
from .gradients import Gradients
from .outcome import Outcome, report
from .scaling import UNSCALED, Scaling
from .skipping import find_spike, store_history
from .update import Update
from .updater import Updater

_AVERAGE_ONLY = Variant(Action.AVERAGE)


class _Verdict(NamedTuple):
    """What the gradients' norm says."""

    norm: Tensor | None = None
    overflow: Tensor | None = None
    spike: Tensor | None = None
    history: Tensor | None = None  # of the norms, with this one

    @property
    def skip(self) -> Tensor | None:
        return self.overflow if self.spike is None else _either(self.spike, self.overflow)


_NO_VERDICT = _Verdict()


class Stepper:
    """Steps one list of weights. When the groups' weights change, another takes its place."""

    def __init__(self, groups: Groups, settings: Settings, outcome: Outcome, share: Share) -> None:
        self.param_list = ParamList(groups)
        self.agreement = Agreement(self.param_list.params)
        self.gradients = Gradients(groups, settings, self.param_list, self.agreement, share)
        self.outcome = outcome
        self.share = share
        self._totals = Totals(settings.backend)
        self._updaters: dict[tuple[Rule, Variant], Updater] = {}

    def step(self, opt: OptimizerView, scaling: Scaling = UNSCALED, moved: Container[int] = ()) -> None:
        """Updates every weight that has a gradient, except those (by id) that have `moved` in backward."""
        settings, number = opt.settings, self.outcome.number + 1

        # 1. Collect.
        params, grads = self.param_list.with_gradients(moved)

        # 2. Check.
        check_before_step(opt.groups, settings)
        if self.share.wrapper and self.share.flat:
            check_flat(opt, self.share)
        self.agreement.check(opt, params)
        grads = self.gradients.split_like_weights(params, grads)
        if params and not moved and self._only_allocates(opt, params, grads):
            self._prepare(self._updater(opt, STEP_ONLY), opt, params, grads, {}).install_state_only()
            self._write_and_record(opt, [], number, _NO_VERDICT, None)
            return
        opt.definition.check_step()

        # 3. Plan. The averages of weights without a gradient move on too, in a second update. The updates
        # hold this very dict of `numbers`, to which stage 4 adds.
        clips, numbers = settings.max_grad_norm is not None, _numbers(settings, scaling)
        updater = self._updater(opt, _step_variant(settings, scaling))
        update = self._prepare(updater, opt, params, grads, numbers) if params else None
        updates = [update] if update else []
        if settings.ema_decay is not None and (idle := self._idle(opt, params, moved)):
            updates.append(self._prepare(self._updater(opt, _AVERAGE_ONLY), opt, idle, [], numbers))
        needs = self.outcome.sums.needs | (update.needs if update else {})
        if not (needs or update) and self.ranks.groups:
            needs = idle_needs(opt, 0)
        if needs:
            check_groups_agree(opt, needs)
            numbers |= slot_numbers(opt)

        # 4. Take the gradients' norm, and the sums over all weights that the update reads. A rank without
        # gradients takes part too, because the others wait for its share.
        counts_replicas_once = clips or settings.track_norms or settings.skip_spikes is not None
        if counts_replicas_once or needs or settings.shard_state is not None:
            self.agreement.check_replicas_are_equal()
        verdict = self._take_norm(opt, update, scaling, numbers)
        skip, sums = verdict.skip, None
        if needs:
            sums = OpenSums(needs, dict(self.outcome.sums.runs))
            if any(each.first for each in needs.values()):
                parts = (
                    updater.global_sums.parts(opt, update, self.ranks.copies) if update else no_parts(needs)
                )
                skip, sums.new_slots = self._totals.add_up(opt, needs, parts, numbers, skip, self.ranks)
            elif update:
                sums.note(update)

        # 5. Launch, and record.
        try:
            self._write_and_record(opt, updates, number, verdict, skip, sums)
        except BaseException:
            if updates and updates[0].written:  # the weights have moved, so the rest must follow
                self._write_and_record(opt, updates, number, verdict, skip, sums)
            raise
        if skip is not None or settings.track_norms or settings.skip_nonfinite:
            report(self.outcome, opt, self.gradients, update, scaling)

    @property
    def ranks(self) -> Ranks:
        """Those that share the sums. DTensors show their own split, whatever a group's `fsdp_in_use` says."""
        partners = self.share.partners if self.share.wrapper or not self.agreement.rank_groups else ()
        return Ranks.of(self.agreement.rank_groups, partners)

    def close_sums(self, opt: OptimizerView, sums: OpenSums, skip: Tensor | None = None) -> None:
        """Renews the slots of the groups and of the optimizer. A second call does not renew them again."""
        if sums.needs:
            if sums.new_slots is None:
                self.agreement.check_replicas_are_equal()
                parts = sums.parts(opt, self.gradients.per_weight)
                _, sums.new_slots = self._totals.add_up(opt, sums.needs, parts, {}, skip, self.ranks)
            set_slots(opt, sums.new_slots)
        self.outcome.sums = OpenSums()

    def _take_norm(
        self, opt: OptimizerView, update: Update | None, scaling: Scaling, numbers: dict[str, Any]
    ) -> _Verdict:
        """If the options need it. It also goes into `numbers`, for the kernels' clipping."""
        settings = opt.settings
        if not (settings.takes_the_norm or scaling.check):
            return _NO_VERDICT if scaling.skip is None else _Verdict(overflow=scaling.skip)
        checks = scaling.check
        params, grads = (update.params, update.inputs.grads) if update else ([], [])
        if settings.skip_nonfinite == "weight":  # a weight that stays put must not spoil the others' clipping
            squares, of_all = self.gradients.finite_and_whole_sum(params, grads)
        else:
            squares = of_all = self.gradients.power_sum(params, grads)
            checks |= bool(settings.skip_nonfinite or settings.skip_spikes)
        numbers["grad_square_sum"], numbers["clip_epsilon"] = squares, opt.definition.clip_epsilon
        norm = scaling.unscaled(squares.sqrt())
        # A sum of squares is not negative, and `isfinite` is four operations.
        overflow = _either(~(of_all < math.inf), scaling.skip) if checks else scaling.skip
        verdict = _Verdict(norm if update else None, overflow)
        if settings.skip_spikes is None or not (
            update or self.gradients.partners or self.agreement.rank_groups
        ):
            return verdict
        spike, history = find_spike(opt.groups[0], norm, settings.skip_spikes, of_all.isfinite())
        return verdict._replace(spike=spike, history=history)

    def skip(self, opt: OptimizerView, scaling: Scaling) -> None:
        """Records a step that a loss scaler has left out."""
        if opt.settings.track_norms:
            self.step(opt, scaling)  # it writes nothing
        else:
            self._write_and_record(
                opt, [], self.outcome.number + 1, _Verdict(overflow=scaling.skip), scaling.skip
            )
            report(self.outcome, opt, self.gradients, None, scaling)

    def _write_and_record(
        self,
        opt: OptimizerView,
        updates: list[Update],
        number: int,
        verdict: _Verdict,
        skip: Tensor | None,
        sums: OpenSums | None = None,
    ) -> None:
        """It may run again after an exception: no update is written twice."""
        for update in updates:
            update.write(skip)
        if sums is not None:
            self.close_sums(opt, sums, skip)
        if verdict.history is not None:
            store_history(opt.groups[0], verdict.history)
        outcome = self.outcome
        outcome.overflow = skip if verdict.spike is None else verdict.overflow
        outcome.number, outcome.grad_norm, outcome.skipped, outcome.norms = number, verdict.norm, skip, None

    def prepare(
        self,
        opt: OptimizerView,
        params: list[Param],
        grads: list[Tensor],
        rule: Rule | None = None,
        name: str = "",
        scaling: Scaling = UNSCALED,
        nearest: bool = False,
    ) -> Update:
        """An update that needs nothing from other weights, for stepping in backward and for `apply_rule`.

        With a `name` it is no step, and is not counted. There may be no `grads`.
        """
        self.agreement.check_again(params)
        grads = self.gradients.split_like_weights(params, grads)
        variant = _step_variant(opt.settings, scaling if grads else UNSCALED)
        if name:
            variant = Variant(Action.OTHER_RULE, variant.unscale, noise_name=name, nearest=nearest)
        updater, numbers = self._updater(opt, variant, rule), _numbers(opt.settings, scaling)
        update = self._prepare(updater, opt, params, grads, numbers)
        if name or update.needs:
            numbers |= slot_numbers(opt, params)
            if any(each.first for each in update.needs.values()):
                raise needs_all_gradients(opt)
            if not update.needs.keys() <= self.outcome.sums.needs.keys():
                check_groups_agree(opt, self.outcome.sums.needs | update.needs)
        return update

    def _updater(self, opt: OptimizerView, variant: Variant, rule: Rule | None = None) -> Updater:
        key = rule or opt.definition.rule, variant
        if (updater := self._updaters.get(key)) is None:
            updater = self._updaters[key] = Updater(*key, opt.settings.backend, len(self.param_list.params))
        return updater

    def _prepare(
        self,
        updater: Updater,
        opt: OptimizerView,
        params: list[Param],
        grads: Sequence[Tensor],
        numbers: dict[str, Any],
    ) -> Update:
        update = updater.prepare(opt, params, grads or [None] * len(params), numbers)
        if update.launch.communicates:
            self.agreement.before_mixing(params)
        return update

    def _idle(self, opt: OptimizerView, params: Collection[Param], moved: Container[int]) -> list[Param]:
        """The weights without a gradient that have an average, or are to get one."""
        if params is self.param_list.params:
            return []
        stepping = set(params)
        others = [p for p in self.param_list.params if p not in stepping and id(p.tensor) not in moved]
        others = [p for p in others if not is_passive(p.tensor)]
        return [p for p in others if p.tensor.requires_grad or AVERAGE in opt.state.get(p.tensor, ())]

    def _only_allocates(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> bool:
        """Distributed Checkpoint creates state by a first step with lr 0 and zero gradients."""
        if any(opt.state.values()):
            return False
        rates = [group.get("lr") for group in opt.groups]
        if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
            return False
        return bool(self.gradients.sum_of_squares(opt, params, grads) == 0)


def _step_variant(settings: Settings, scaling: Scaling) -> Variant:
    unscale, clip = scaling.inverse is not None, settings.max_grad_norm is not None
    return _variant(unscale, clip, settings.skip_nonfinite == "weight", settings.track_norms)


@functools.cache
def _variant(unscale: bool, clip: bool, check_alone: bool, track: bool) -> Variant:
    return Variant(unscale=unscale, clip=clip, check_alone=check_alone, track=bool(track))


def _either(flag: Tensor, other: Tensor | None) -> Tensor:
    return flag if other is None else flag | other.to(flag.device)


def _numbers(settings: Settings, scaling: Scaling) -> dict[str, Any]:
    return {
        "seed": settings.seed % 2**32,
        "max_grad_norm": settings.max_grad_norm,
        "inverse_scale": scaling.inverse,
        "ema_decay": settings.ema_decay,
        "ema_warmup": settings.ema_warmup,
    }


def needs_all_gradients(opt: OptimizerView) -> ValueError:
    return ValueError(
        f"{opt.definition.name} sums over all weights before it moves any, and stepping in backward frees "
        "each gradient as it comes. Use the ordinary step"
    )
