"""Loss scaling."""

from __future__ import annotations

import contextlib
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
    """Whether a hook, a subclass or a wrapper takes part in the step, and so may use the gradients."""
    step: Any = getattr(optimizer.step, "__func__", optimizer.step)
    # A scheduler wraps `step`, but only to note that it was called.
    if getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler):
        step = getattr(step, "__wrapped__", step)
    return step is not Optimizer.step or _torch.has_step_hooks(optimizer)


def _with_gradients(optimizer: torch.optim.Optimizer) -> set[Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"] if param.grad is not None}


class GradScaler(torch.amp.GradScaler):
    """Loss scaling for fp16 automatic mixed precision (AMP), in place of `torch.amp.GradScaler`.

    With a fusestep optimizer, `step` unscales inside the kernel: it leaves `.grad` scaled, does not
    synchronize with the GPU, and allows fp16 gradients. All ranks agree on a skip. If a step hook, a wrapper
    or a replaced `step` takes part, it does as torch's scaler: it unscales `.grad` first, and calls none of
    them after an overflow. It does the same with any other optimizer.

    Args:
        device: The type of the device that the loss is on.
        init_scale: The first loss scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: That number of steps.
        enabled: False turns loss scaling off.
        dynamic: False keeps the scale at `init_scale`. A step with an inf or NaN gradient is still skipped.

    Examples:
        >>> optimizer = fusestep.AdamW(model.parameters(), max_grad_norm=1.0)
        >>> scaler = fusestep.amp.GradScaler("cpu")
        >>> scaler.scale(loss_fn(model(x), y)).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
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
            raise ValueError(f"Invalid init_scale: {init_scale}. It must be positive and finite")
        super().__init__(device, float(init_scale), growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = bool(dynamic)

    @property
    def dynamic(self) -> bool:
        """Whether `update` changes the scale."""
        return self._dynamic

    def _record(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """What is known of an optimizer until `update`: torch's entries, and some of ours."""
        return _torch.scaler_records(self)[id(optimizer)]

    def _note(self, optimizer: Optimizer, overflow: Tensor | None, stage: str) -> None:
        scale = _torch.checked_loss_scale(self, "step")
        found = torch.zeros_like(scale) if overflow is None else overflow.float()
        # Copied here, because torch's `update` does not wait for a copy to the CPU to finish.
        found = found.to(scale.device, non_blocking=not scale.is_cpu)
        self._record(optimizer).update(
            stage=_torch.scaler_stage(stage), found_inf_per_device={scale.device: found}, overflow=overflow
        )

    def _is_at(self, optimizer: Optimizer, stage: str) -> bool:
        return self._record(optimizer)["stage"] is _torch.scaler_stage(stage)

    def _check_still_scaled(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuses to unscale a gradient that was already unscaled for another optimizer."""
        for record in _torch.scaler_records(self).values():
            other = record.get("unscaled", optimizer)
            if other is not optimizer and _with_gradients(other) & _with_gradients(optimizer):
                raise RuntimeError(
                    "two optimizers share a weight, and its gradient is already unscaled for the first. "
                    "Give the weight to one of them, or run a backward pass for each"
                )

    def scale(self, outputs: Any) -> Any:
        """Multiplies a loss, or an iterable of them, by the scale."""
        if self.is_enabled():
            for record in _torch.scaler_records(self).values():
                record.pop("unscaled", None)  # a new backward pass brings scaled gradients
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides `.grad` by the scale, in place, and notes whether it is finite. Once for each step.

        With our optimizers, fp16 gradients are fp32 from here until the step ends, so that none underflows.
        """
        if not self.is_enabled():
            return
        ours = unwrapped(optimizer)
        self._check_still_scaled(ours or optimizer)
        if ours is None:
            super().unscale_(optimizer)
        else:
            self._unscale(ours)
        self._record(ours or optimizer)["unscaled"] = ours or optimizer

    def _unscale(self, ours: Optimizer) -> None:
        _torch.checked_loss_scale(self, "unscale_")
        if self._is_at(ours, "UNSCALED"):
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        if self._is_at(ours, "STEPPED"):
            raise RuntimeError("unscale_() is being called after step().")
        with contextlib.ExitStack() as widened:
            widened.enter_context(integration.fp16_gradients_widened(ours))
            self._note(ours, integration.unscale(ours, self), "UNSCALED")
            self._record(ours)["widened"] = widened.pop_all()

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
        self._check_still_scaled(ours)
        record = self._record(ours)
        step: Callable[[], float | None] = functools.partial(optimizer.step, *args, **kwargs)
        if _runs_other_code(optimizer):
            if self._is_at(ours, "READY"):
                self.unscale_(ours)
            # Only our kernels skip by themselves. A step in backward has begun, and so must be ended.
            if record["overflow"] and not integration.steps_in_backward(ours):
                step = functools.partial(integration.skip_step, ours)
        with record.pop("widened", contextlib.nullcontext()):
            result, overflow = integration.step_scaled(ours, self, record.get("overflow"), step)
        self._note(ours, overflow, "STEPPED")
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the iteration, and adjusts a dynamic scale. `new_scale` sets the scale in either mode."""
        if not self.is_enabled():
            return
        for record in _torch.scaler_records(self).values():
            if "widened" in record:  # the loop has left out the step
                record.pop("widened").close()
        if self._dynamic or new_scale is not None:
            super().update(new_scale)
        else:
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
