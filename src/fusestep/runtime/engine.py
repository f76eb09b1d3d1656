"""What an optimizer keeps beside its groups and state. It picks the ordinary step or the one in backward."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..rule.trace import Rule
from .in_backward import global_hooks
from .in_backward.driver import Access, Driver
from .in_backward.requirements import check_optimizer, check_settings
from .options import Settings, check_before_step
from .params import Param
from .ranks.copies import drop_copies
from .ranks.partners import Wrappers
from .step.flat import check_flat, refusal
from .step.global_sums import OpenSums
from .step.outcome import Outcome, note_update
from .step.scaling import UNSCALED
from .step.stepper import Stepper
from .weights.average import SLOTS as AVERAGE_SLOTS
from .weights.definition import OptimizerView


class Engine:
    """It holds no reference back to the optimizer, which is therefore freed as soon as it is dropped."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.outcome = Outcome()
        self.scaling = UNSCALED  # of the step that a loss scaler is about to ask for
        self.accumulating = 0  # how many `accumulate()` blocks are open
        self.shows_averages = False  # inside `ema_weights()`
        self.lock = threading.RLock()
        self.wrappers = Wrappers()
        # DeepSpeed shows one flat tensor at a time, and each keeps its plans. The keys are the tensors' ids.
        self._flat_steppers: dict[tuple[int, ...], Stepper] = {}
        self._stepped_alone: dict[int, Tensor] = {}  # by `step_parameter`, since the last `step()`
        self._stepper: Stepper | None = None
        self._driver: Driver | None = None

    def stepper(self, opt: OptimizerView) -> Stepper:
        if self._stepper is not None and self._stepper.param_list.is_of(opt.groups):
            return self._stepper
        key = tuple(id(tensor) for group in opt.groups for tensor in group["params"])
        stepper = self._flat_steppers.get(key)
        if stepper is None or not stepper.param_list.is_of(opt.groups):
            stepper = Stepper(opt.groups, self.settings, self.outcome, self.wrappers.share(opt.groups))
        if stepper.share.flat:
            self._flat_steppers[key] = stepper
        self._stepper = stepper
        return stepper

    def change_settings(self, opt: OptimizerView, settings: Settings) -> None:
        with self.lock:
            if self.backward is not None:
                self.backward.check_step_ended("changing an option")
                check_optimizer(opt._replace(settings=settings), self.params(opt))
            if (settings.ema_decay is None) != (self.settings.ema_decay is None):
                self.refuse_inside_ema_weights("turning ema_decay off")
                # An average that is no longer updated would later be taken for a current one.
                for param, key in itertools.product(self.params(opt), AVERAGE_SLOTS):
                    opt.state.get(param.tensor, {}).pop(key, None)
                self.forget_plans()  # they have other slots now
            self.settings, self.outcome.runs = settings, {}

    def weights_changed(self, params: Sequence[Param]) -> None:
        """After a write outside a step."""
        self.wrappers.send_weights()
        drop_copies([param.tensor for param in params])

    def forget_plans(self) -> None:
        """Makes the next step look at each weight's state anew."""
        self._stepper, self._flat_steppers = None, {}

    def params(self, opt: OptimizerView) -> list[Param]:
        return self.stepper(opt).param_list.params

    @property
    def backward(self) -> Driver | None:
        """While the optimizer steps in backward."""
        return self._driver if self._driver is not None and self._driver.active else None

    def access(self, opt: OptimizerView) -> Access:
        return Access(opt, self.lock, self.stepper, self.accumulating > 0)

    def step_in_backward(self, access: Callable[[], Access], scaler: Any) -> Driver:
        with self.lock:
            if self.backward is not None:
                self.check_between_steps("step_in_backward()")
                raise RuntimeError(
                    "this optimizer steps in backward already. Call remove() on that handle first"
                )
            driver = self._driver = Driver(access, scaler)
        return driver

    def check_between_steps(self, action: str) -> None:
        if self.backward is not None:
            self.backward.check_between_steps(action)

    def refuse_inside_ema_weights(self, action: str = "a step") -> None:
        if self.shows_averages:
            raise RuntimeError(f"{action} cannot run inside ema_weights(), where the model holds the EMA")

    def step(self, opt: OptimizerView) -> None:
        with self.lock:
            if global_hooks.drivers:
                global_hooks.refuse_a_second_optimizer(opt.groups)
            if self._driver is not None and self._driver.active:
                self._driver.finish(opt, self.stepper(opt), self.scaling)
            elif self._stepped_alone:  # their averages have moved on already
                once = opt.groups[0].get("fused_back_pass")  # a promise to ignore what is left in .grad
                moved = {key for key, weight in self._stepped_alone.items() if once or weight.grad is None}
                self.stepper(opt).step(opt, self.scaling, moved)
                self._stepped_alone = {}
            else:
                self.stepper(opt).step(opt, self.scaling)

    def step_parameter(self, opt: OptimizerView, weight: Tensor, group: object) -> None:
        with self.lock:
            stepper = self.stepper(opt)
            if (param := stepper.param_list.by_id.get(id(weight))) is None:
                raise ValueError("step_parameter() takes one of this optimizer's parameters")
            if group is not None and group is not opt.groups[param.group]:
                raise ValueError(f"step_parameter() got a group that is not the one of {param.label}")
            if self.backward is not None:
                raise RuntimeError(
                    "step_in_backward() steps each weight already. Drop it, or step_parameter()"
                )
            check_settings(opt.settings)
            check_before_step([opt.groups[param.group]], opt.settings)
            if stepper.share.flat:
                check_flat(opt, stepper.share)
            opt.definition.check_step()
            stepper.agreement.check_once(opt, ())
            if weight.grad is not None:
                if id(weight) in self.outcome.sums.moved:  # the trainer has begun another step
                    stepper.close_sums(opt, self.outcome.sums)
                update = stepper.prepare(opt, [param], [weight.grad])
                update.write()
                self._stepped_alone[id(weight)] = weight
                note_update(self.outcome, update)
                if update.needs:
                    self.outcome.sums.moved.add(id(weight))
            if opt.definition.shared_slots:
                sums = self.outcome.sums
                if sums.expected is None:
                    sums.expected = {
                        id(p.tensor) for p in stepper.param_list.params if p.tensor.requires_grad
                    }
                sums.expected.discard(id(weight))
                if not sums.expected:
                    self.end_single_steps(opt)

    def end_single_steps(self, opt: OptimizerView) -> None:
        """Adds up what `step_parameter` has left. Ranks leave it to a point that all of them reach."""
        with self.lock:
            if self.outcome.sums.expected is not None and not (stepper := self.stepper(opt)).ranks.groups:
                stepper.close_sums(opt, self.outcome.sums)

    def forget_step(self) -> None:
        """Drops what a step that has begun has left."""
        if self.backward is not None:
            self.backward.forget_step()
        self.outcome.runs, self.outcome.sums = {}, OpenSums()

    def apply_rule(
        self,
        opt: OptimizerView,
        rule: Rule,
        name: str,
        groups: list[dict[str, Any]],
        then: Mapping[str, Any],
        nearest: bool,
    ) -> None:
        """As `Optimizer.apply_rule` describes."""
        with self.lock:
            stepper, chosen = self.stepper(opt), set(map(id, groups))
            params = [p for p in stepper.param_list.params if id(opt.groups[p.group]) in chosen]
            with_state = [p for p in params if opt.state.get(p.tensor)]
            if stepper.share.wrapper == "DeepSpeed" and any(opt.state.values()):
                raise refusal(f"{name}() changes the model's own weights", stepper.share)
            if not with_state:
                stepper.agreement.check_again([])
            update = stepper.prepare(opt, with_state, [], rule, name, nearest=nearest) if with_state else None

            def record() -> None:
                for group in groups:
                    group.update(then)
                self.weights_changed(params)

            try:
                if update:
                    update.write()
                record()
            except BaseException:
                if update and update.written:
                    record()
                raise
