"""Loss scaling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from ..backends.reference import widest_float
from ..runtime.engine import Scaling
from ..runtime.optimizer import Optimizer
from .wrappers import unwrapped

_SAVED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with a static mode and with the unscaling inside our optimizers' kernels.

    With our optimizers, `step` leaves `.grad` scaled, waits for no device and allows fp16 gradients, and
    all ranks agree on a skip. Any other optimizer is treated as torch's scaler treats it.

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

    def _inverse_scale(self) -> Tensor:
        scale, _ = self._check_scale_growth_tracker("step")
        return scale.to(widest_float(scale.device)).reciprocal().float()

    def _record(self, optimizer: Optimizer, overflow: Tensor | None, stage: OptState) -> None:
        scale, _ = self._check_scale_growth_tracker("step")
        found = torch.zeros_like(scale) if overflow is None else overflow.float()
        # torch's `update` copies without blocking, which towards the CPU would read a stale value.
        found = found.to(scale.device, non_blocking=not scale.is_cpu)
        self._per_optimizer_states[id(optimizer)].update(
            stage=stage, found_inf_per_device={scale.device: found}, overflow=overflow
        )

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides `.grad` by the scale, in place, and notes whether it is finite. Once for each step."""
        ours = unwrapped(optimizer)
        if ours is None or not self._enabled:
            return super().unscale_(optimizer)
        self._check_scale_growth_tracker("unscale_")
        stage = self._per_optimizer_states[id(ours)]["stage"]
        if stage is OptState.UNSCALED:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()."
            )
        if stage is OptState.STEPPED:
            raise RuntimeError("unscale_() is being called after step().")
        engine, overflow = ours._engine, None
        with engine.lock, torch.no_grad():
            members, grads = ours._settle_gradients()
            if grads:
                engine.gradients.scale_(members, grads, engine.settings, self._inverse_scale())
                # Afterwards, because a scale below 1 can itself make a gradient overflow.
                overflow = ~engine.gradients.power_sum(members, grads, engine.settings).isfinite()
        self._record(ours, overflow, OptState.UNSCALED)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Steps on the unscaled gradients, unless one is not finite. Returns what `optimizer.step` does."""
        ours = unwrapped(optimizer)
        if ours is None or not self._enabled:
            return super().step(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        self._check_scale_growth_tracker("step")
        record, engine = self._per_optimizer_states[id(ours)], ours._engine
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if record["stage"] is OptState.READY and not isinstance(optimizer, Optimizer):
            self.unscale_(ours)  # a wrapper with a step of its own may read the gradients
        unscaled = record["stage"] is OptState.UNSCALED
        with engine.lock:
            before, engine.skipped = engine.scaling, None
            engine.scaling = (
                Scaling(skip=record["overflow"]) if unscaled else Scaling(self._inverse_scale(), check=True)
            )
            try:
                result: float | None = optimizer.step(*args, **kwargs)
            finally:
                engine.scaling = before
            self._record(ours, record["overflow"] if unscaled else engine.skipped, OptState.STEPPED)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the iteration, and adjusts a dynamic scale. `new_scale` sets the scale in either mode."""
        if self._dynamic or new_scale is not None:
            super().update(new_scale)
        elif self._enabled:
            self._per_optimizer_states.clear()

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and `"dynamic"`. torch's scaler loads it too."""
        return super().state_dict() | {"dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our checkpoint, or torch's, which leaves `dynamic` as it is."""
        if self._enabled and state_dict:
            if missing := [key for key in _SAVED if key not in state_dict]:
                raise ValueError(f"the scaler's checkpoint lacks {missing}")
            self._dynamic = bool(state_dict.get("dynamic", self._dynamic))
        super().load_state_dict(state_dict)
