"""All of an optimizer that is not its checkpoint. It chooses the ordinary step or the one in backward."""

import threading
from collections.abc import Callable
from typing import Any

from .in_backward import freed
from .in_backward.driver import Access, Driver
from .options import Settings
from .params import Param
from .step.scaling import UNSCALED
from .step.stepper import Outcome, Stepper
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
        self._stepper: Stepper | None = None
        self._driver: Driver | None = None

    def stepper(self, opt: OptimizerView) -> Stepper:
        if self._stepper is None or not self._stepper.param_list.is_of(opt.groups):
            self._stepper = Stepper(opt.groups, self.settings, self.outcome)
        return self._stepper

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

    def check_own_weights(self, action: str = "a step") -> None:
        if self.shows_averages:
            raise RuntimeError(f"{action} cannot run inside ema_weights(), where the model holds the average")

    def before_zero_grad(self, set_to_none: bool) -> None:
        if self.backward is not None:
            self.backward.before_zero_grad(set_to_none)

    def step(self, opt: OptimizerView) -> None:
        with self.lock:
            if freed.everyones:
                freed.refuse_a_second_optimizer(opt.groups)
            stepper = self.stepper(opt)
            if (backward := self.backward) is not None:
                backward.finish(opt, stepper, self.scaling)
            else:
                params, grads = stepper.param_list.with_gradients()
                stepper.step(opt, params, grads, self.scaling, resting=stepper.resting(opt, params))
