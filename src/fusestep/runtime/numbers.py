"""Passes options such as the learning rate to kernels, as one vector on each device."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.reference import widest_float
from ..backends.transfer import Mirror
from ..rule.trace import OptionPath

Groups = Sequence[Mapping[str, Any]]


class Numbers:
    def __init__(self, wanted: Sequence[tuple[int, OptionPath]], device: torch.device) -> None:
        """`wanted` lists the vector's entries: a group, and a path in it."""
        self._wanted = wanted
        self._mirror = Mirror(len(wanted), widest_float(device), device)
        self.tensor = self._mirror.tensor

    def refresh(self, groups: Groups, extras: Mapping[str, Any]) -> None:
        """`extras` are the runtime's own numbers, the same for every group."""
        values = array("d")
        on_device: list[tuple[int, Tensor]] = []
        for group, (name, *indices) in self._wanted:
            value = extras[name] if name in extras else groups[group][name]
            for index in indices:
                value = value[index]
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ValueError(f"Tensor {name} must be 1-element")
                value = value.detach()
                if not (value.is_cpu or self.tensor.is_cpu):  # reading it would wait for the device
                    on_device.append((len(values), value))
                    value = math.nan  # not a number that the entry could go back to unnoticed
            values.append(float(value))
        self._mirror.send(values)
        if on_device:
            targets = [self.tensor[index] for index, _ in on_device]
            torch._foreach_copy_(targets, [value.reshape(()) for _, value in on_device], non_blocking=True)
