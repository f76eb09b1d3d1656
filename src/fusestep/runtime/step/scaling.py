"""What a loss scaler asks of a step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _torch
from ...backends.reference import widest_float


class Scaling(NamedTuple):
    inverse: Tensor | None = None  # to multiply the gradients by
    check: bool = False  # whether to skip the step if they are not finite
    skip: Tensor | None = None  # the verdict, if it is in already

    def unscaled(self, norm: Tensor) -> Tensor:
        return norm if self.inverse is None else norm * self.inverse.to(norm)


UNSCALED = Scaling()


def inverse_scale(scaler: torch.amp.GradScaler) -> Tensor:
    scale = _torch.checked_loss_scale(scaler, "step")
    return scale.to(widest_float(scale.device)).reciprocal().float()
