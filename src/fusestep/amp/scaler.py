"""Loss scaling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..runtime import integration
from ..runtime.optimizer import Optimizer
from .wrappers import unwrapped

_SAVED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def _runs_other_code(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, a subclass or a wrapper takes part in the step, and so may read the gradients."""
    step: Any = getattr(optimizer.step, "__func__", optimizer.step)
    if getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler):  # it only counts the calls
        step = getattr(step, "__wrapped__", step)
    return step is not Optimizer.step or _torch.has_step_hooks(optimizer)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with a static mode and with the unscaling inside our optimizers' kernels.

    With our optimizers, `step` leaves `.grad` scaled, waits for no device and allows fp16 gradients, and
    all ranks agree on a skip. If a step hook, a subclass's `step` or a wrapper could read `.grad`, it is
    unscaled first. Any other optimizer is treated as torch's scaler treats it.

    With `dynamic=False` the scale stays at `init_scale`. A step with an inf or NaN gradient is still skipped.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        dynamic: bool = True,
    ) -> None:
        if enabled and not 0 < init_scale < math.inf:
            raise ValueError(f"Invalid init_scale: {init_scale}. It is positive and finite")
        super().__init__(device, float(init_scale), growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = bool(dynamic)

    @property
    def dynamic(self) -> bool:
        """Whether `update` changes the scale."""
        return self._dynamic

    def _note(self, optimizer: Optimizer, overflow: Tensor | None, stage: str) -> None:
        scale = _torch.checked_loss_scale(self, "step")
        found = torch.zeros_like(scale) if overflow is None else overflow.float()
        # torch's `update` copies without blocking, which towards the CPU would read a stale value.
        found = found.to(scale.device, non_blocking=not scale.is_cpu)
        _torch.scaler_records(self)[id(optimizer)].update(
            stage=_torch.scaler_stage(stage), found_inf_per_device={scale.device: found}, overflow=overflow
        )

    def _is_at(self, optimizer: Optimizer, stage: str) -> bool:
        return _torch.scaler_records(self)[id(optimizer)]["stage"] is _torch.scaler_stage(stage)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides `.grad` by the scale, in place, and notes whether it is finite. Once for each step."""
        ours = unwrapped(optimizer)
        if ours is None or not self.is_enabled():
            return super().unscale_(optimizer)
        _torch.checked_loss_scale(self, "unscale_")
        if self._is_at(ours, "UNSCALED"):
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        if self._is_at(ours, "STEPPED"):
            raise RuntimeError("unscale_() is being called after step().")
        self._note(ours, integration.unscale(ours, self), "UNSCALED")

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Steps on the unscaled gradients, unless one is not finite. Returns what `optimizer.step` does."""
        ours = unwrapped(optimizer)
        if ours is None or not self.is_enabled():
            return super().step(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        _torch.checked_loss_scale(self, "step")
        if self._is_at(ours, "STEPPED"):
            raise RuntimeError("step() has already been called since the last update().")
        step: Callable[[], float | None] = functools.partial(optimizer.step, *args, **kwargs)
        if self._is_at(ours, "READY") and _runs_other_code(optimizer):
            with integration.fp16_gradients_widened(ours):
                self.unscale_(ours)
                return self._step(ours, step)
        return self._step(ours, step)

    def _step(self, ours: Optimizer, step: Callable[[], float | None]) -> float | None:
        known = _torch.scaler_records(self)[id(ours)].get("overflow")
        result, overflow = integration.step_scaled(ours, self, known, step)
        self._note(ours, overflow, "STEPPED")
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the iteration, and adjusts a dynamic scale. `new_scale` sets the scale in either mode."""
        if self._dynamic or new_scale is not None:
            super().update(new_scale)
        elif self.is_enabled():
            _torch.scaler_records(self).clear()

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and `"dynamic"`. torch's scaler loads it too."""
        return super().state_dict() | {"dynamic": self._dynamic} if self.is_enabled() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our checkpoint, or torch's, which leaves `dynamic` as it is."""
        if self.is_enabled() and state_dict:
            if missing := [key for key in _SAVED if key not in state_dict]:
                raise ValueError(f"the scaler's checkpoint lacks {missing}")
            self._dynamic = bool(state_dict.get("dynamic", self._dynamic))
        super().load_state_dict(state_dict)
