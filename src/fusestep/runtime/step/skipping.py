"""Finds spikes in the gradient norm, counts skipped steps, and warns when a run has stopped learning.

Nothing here waits for a device.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.transfer import Lagging, capturing, upload
from ..options import HISTORY
from ..params import Param, listed

_HISTORY_LENGTH, _LEAST_HISTORY = 128, 64
# A loss scaler that starts too high skips some twenty steps in a row. More than that is a fault.
_STALLED = 50
_LOOK_EVERY = 10  # steps


def _history(group: dict[str, Any], like: Tensor) -> Tensor:
    """The recent norms, the latest last, and NaN before the first. A checkpoint has them as a list."""
    held = group.get(HISTORY, ())
    if isinstance(held, Tensor):
        return held.to(like)
    padded = ([math.nan] * _HISTORY_LENGTH + list(held))[-_HISTORY_LENGTH:]
    return upload(torch.tensor(padded, dtype=like.dtype, device="cpu"), like.device)


def find_spike(
    group: dict[str, Any], norm: Tensor, deviations: float, whole: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether a finite norm is a spike, and the group's history with that norm in it if it is `whole`."""
    history, finite = _history(group, norm), norm.isfinite()
    count = history.isfinite().sum()
    mean = history.nansum() / count
    deviation = ((history - mean).square().nansum() / (count - 1)).sqrt()
    spike = finite & (count >= _LEAST_HISTORY) & (norm > mean + deviations * deviation)
    return spike, torch.where(finite & whole, torch.cat([history[1:], norm[None]]), history)


def store_history(group: dict[str, Any], history: Tensor) -> None:
    """On a GPU it goes into the tensor that the group has, which a CUDA graph may hold."""
    held = group.get(HISTORY)
    with torch.inference_mode(False):
        fits = isinstance(held, Tensor) and held.is_cuda and held.device == history.device
        group[HISTORY] = group[HISTORY].copy_(history) if fits else history.clone()


class Skips:
    """Of one optimizer object. On a GPU, a warning comes some steps late."""

    def __init__(self) -> None:
        self._counts: Tensor | None = None  # of all skipped steps, and of the latest ones in a row
        self._streaks: Tensor | None = None  # for each weight, of the steps in a row that it has sat out
        self._steps = 0
        self._seen, self._seen_streaks = Lagging(), Lagging()
        self._told = False
        self._told_of: set[Param] = set()

    @property
    def count(self) -> Tensor:
        return (
            torch.zeros((), dtype=torch.int64, device="cpu")
            if self._counts is None
            else self._counts[0].clone()
        )

    def note(self, skipped: Tensor, params: Sequence[Param], squares: Callable[[], Tensor]) -> None:
        """After each step that could have been skipped. `squares` has this rank's part of each gradient's."""
        if self._counts is None and skipped.is_cpu and not skipped:
            return
        self._counts = _on(skipped.device, self._counts, 2).add_(skipped)
        self._counts[1].mul_(skipped)
        self._steps += 1
        if self._steps % _LOOK_EVERY or capturing(skipped.device):
            return
        sizes = squares()
        streak, *seen = self._seen.read(torch.cat([self._counts[1:].to(sizes), sizes]))
        stalled, told, self._told = streak >= _STALLED, self._told, streak >= _STALLED
        if stalled and not told:
            message = f"The optimizer has skipped {streak:.0f} steps in a row, so the run is not learning."
            warnings.warn(f"{message} {_culprits(params, seen)}", RuntimeWarning, stacklevel=1)

    def note_weights(self, stayed: Tensor, present: Tensor, params: Sequence[Param], number: int) -> None:
        """Under `skip_nonfinite="weight"`. `present` are the weights that had a gradient in step `number`."""
        streaks = self._streaks = _on(stayed.device, self._streaks, len(params))
        streaks.add_(stayed).mul_(stayed | ~present)
        if number % _LOOK_EVERY or capturing(stayed.device):
            return
        seen = self._seen_streaks.read(streaks)
        stalled = [param for param, streak in zip(params, seen, strict=True) if streak >= _STALLED]
        news, self._told_of = [param for param in stalled if param not in self._told_of], set(stalled)
        if news and not self._told:
            warnings.warn(
                f"{len(news)} of {len(params)} weights were skipped {_STALLED} steps in a row, so they are "
                f"not learning. The gradient is not finite for {listed(news)}.",
                RuntimeWarning,
                stacklevel=1,
            )


def _on(device: torch.device, counts: Tensor | None, length: int) -> Tensor:
    with torch.inference_mode(False):
        if counts is None or len(counts) != length:
            return torch.zeros(length, dtype=torch.int64, device=device)
        return counts.to(device)


def _culprits(params: Sequence[Param], squares: list[float]) -> str:
    if bad := [param for param, x in zip(params, squares, strict=True) if not math.isfinite(x)]:
        return f"The gradient is not finite for {listed(bad)}."
    largest = max(zip(params, squares, strict=True), key=lambda each: each[1], default=None)
    return (
        f"On this rank all gradients are finite, and the largest is that of {largest[0].label}."
        if largest
        else ""
    )
