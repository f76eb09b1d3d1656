"""What `Optimizer.step_in_backward` returns."""

from torch import Tensor

from .driver import Driver


class StepInBackward:
    """The handle of an optimizer that steps in backward."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def updated(self) -> list[Tensor]:
        """The weights that have moved since the last `step()`, in the order in which they did."""
        return [param.tensor for param in self._driver.progress.moved.values()]

    def remove(self) -> None:
        """Goes back to the ordinary step."""
        self._driver.remove()
