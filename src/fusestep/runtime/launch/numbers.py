"""Passes options such as the learning rate to kernels, as one vector on each device."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...backends.job import residues_of
from ...backends.reference import widest_float
from ...backends.transfer import Mirror
from ...rule.ir import Buffer
from ..options import ALWAYS_FINITE
from ..params import Groups


class Numbers:
    def __init__(self, wanted: Sequence[tuple[int, Buffer]], device: torch.device) -> None:
        """`wanted` lists the vector's entries, each with the index of its parameter group."""
        self._wanted = [(group, x.role == "option", x.name, x.indices) for group, x in wanted]
        self._mirror = Mirror(len(wanted), widest_float(device), device)
        self.tensor = self._mirror.tensor
        # Without float64, a second vector holds what fp32 rounds off each number.
        narrow = self.tensor.dtype != torch.float64
        self._residues = Mirror(len(wanted), self.tensor.dtype, device) if narrow else None
        self.residues = None if self._residues is None else self._residues.tensor

    def refresh(self, groups: Groups, numbers: Mapping[str, Any]) -> None:
        """`numbers` are the runtime's own numbers. One that differs between groups is a dict."""
        values = array("d")
        on_device: list[tuple[int, Tensor]] = []
        for group, is_option, name, indices in self._wanted:
            value = (groups[group] if is_option else numbers)[name]
            if type(value) is not float:
                if type(value) is dict and not is_option:
                    value = value[group]
                for index in indices:
                    value = value[index]
            if type(value) is not float:
                if isinstance(value, Tensor):
                    if value.numel() != 1:
                        raise ValueError(f"Tensor {name} must be 1-element")
                    value = value.detach()
                    if not (value.is_cpu or self.tensor.is_cpu):  # reading it would wait for the device
                        on_device.append((len(values), value))
                        values.append(math.nan)  # no option is NaN, so a later float is sure to be sent
                        continue
                value = float(value)
            values.append(value)
            if is_option and not math.isfinite(value) and (math.isnan(value) or name in ALWAYS_FINITE):
                raise ValueError(f"Invalid {name} in group {group}: {value}")
        self._mirror.send(values)
        if self._residues is not None:
            self._residues.send(residues_of(values))
        if on_device:
            targets = [self.tensor[index] for index, _ in on_device]
            copy_each = _torch.foreach("copy_", "An option that is a tensor on a GPU")
            copy_each(targets, [value.reshape(()) for _, value in on_device], non_blocking=True)
