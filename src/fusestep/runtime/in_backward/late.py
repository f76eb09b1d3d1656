"""Answers code that comes for a gradient after stepping in backward has used and freed it."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ... import _torch
from ..params import Param
from . import readers
from .readers import Intent

_FREED = "comes too late: step_in_backward() has used and freed the gradients"
_NO_CLIPPING = (
    "Turn clipping off (max_grad_norm=0 in Trainer, gradient_clip_val=None in Lightning), or do not step in "
    "backward"
)


def in_the_velocity(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} cannot come in the middle of this step: accumulate() has added micro-batches to "
        "the momentum. Call optimizer.step() first"
    )


def late_scaler() -> RuntimeError:
    return RuntimeError(
        f"the loss scaler {_FREED}. Pass it a fusestep.amp.GradScaler(dynamic=False), or train in bf16, "
        "which needs no scaler"
    )


def _refuse_filtered_clipping(parameters: Any, max_norm: float, *_: object, **__: object) -> None:
    """A list that was filtered by `p.grad is not None` holds no weight that could see the clipping.

    What gives it away is that a gradient has been read, and the list is empty or has the weights left over.
    """
    if isinstance(parameters, list) and max_norm != math.inf:
        own = {id(param.tensor) for late in list(_have_been_read.values()) for param in late.params}
        if not parameters or not own.isdisjoint(map(id, parameters)):
            raise RuntimeError(f"clip_grad_norm_() {_FREED}. {_NO_CLIPPING}")


_have_been_read: dict[int, "LateCode"] = {}
_clipping = _torch.before_clipping(_refuse_filtered_clipping)


@dataclass(eq=False)
class LateCode:
    """What such code has done to one optimizer's weights."""

    params: Sequence[Param] = ()
    fault: str | None = None  # for `step()` to raise
    _warned: bool = False
    _read: set[str] = field(default_factory=set)  # the labels, in this step

    def reads(self, label: str, moved: bool, frame: FrameType) -> None:
        intent = readers.intent(frame)
        if intent is Intent.CLIP:
            name = next(f.f_code.co_name for f in readers.callers(frame) if "clip" in f.f_code.co_name)
            raise RuntimeError(f"{name}() {_FREED}. {_NO_CLIPPING}")
        if intent is Intent.UNSCALE:
            raise late_scaler()
        if intent is Intent.WRITE:
            self._writes(label, moved, frame)
        elif intent is Intent.READ:
            self._read.add(label)
            _have_been_read[id(self)] = self
            _clipping.hold(id(self))
            if not self._warned:
                self._warned = True
                _warn(
                    f"the .grad of {label} is None, because step_in_backward() has used and freed it. Code "
                    "that would clip, scale or log it does nothing. Do that in a Tensor.register_hook hook, "
                    "or do not step in backward",
                    frame,
                )

    def assigns(self, label: str, moved: bool, value: object, frame: FrameType) -> None:
        # `step()` finds a tensor on a moved weight. And code that has seen None adds to the sum, as we do.
        if value is None or not (moved or label in self._read or readers.is_machinery(frame)):
            self._writes(label, moved, frame)

    def _writes(self, label: str, moved: bool, frame: FrameType) -> None:
        action = f"{frame.f_code.co_name}(), which changes or discards the gradient of {label},"
        if not moved:
            raise in_the_velocity(action)
        # Not an error yet: a loop may be about to load a checkpoint, which makes all well.
        if self.fault is None:
            self.fault = f"{action} {_FREED}. Decide before backward, or do not step in backward"
            _warn(f"{self.fault}. step() will raise, unless a checkpoint is loaded first", frame)

    def forget_step(self) -> None:
        self.fault = None
        self._read.clear()
        _clipping.let_go(id(self))
        _have_been_read.pop(id(self), None)


def _warn(message: str, frame: FrameType) -> None:
    warnings.warn_explicit(
        message, UserWarning, frame.f_code.co_filename, frame.f_lineno, readers.module_of(frame)
    )
