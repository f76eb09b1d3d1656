"""The fused optimizers and mixed precision of Ascend's torch_npu, on any device.

A script moves over by changing its imports. 16-bit weights are rounded to nearest, as they are there,
unless `weight_format` says otherwise. The keyword options of `fusestep.Optimizer` are all accepted.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import amp
from ..extend import CommonOptions, Optimizer, Params
from ..optimizers.adam import Adam, AdamW
from ..optimizers.adaptive import Adadelta, RMSprop, RMSpropTF
from ..optimizers.bert_adam import BertAdam
from ..optimizers.lamb import Lamb
from ..optimizers.projected import AdamP
from ..optimizers.sgd import SGD
from ..optimizers.signatures import Betas, OptionsAfterClipping

__all__ = [
    "GradScaler",
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
    "autocast",
]


class _Npu(Optimizer):
    """What torch_npu's optimizers share. It comes between a class of ours and the base class."""

    def __init__(self, params: Params, defaults: dict[str, Any], **options: Unpack[CommonOptions]) -> None:
        options.setdefault("weight_format", "nearest")
        super().__init__(params, defaults | self._variant(), **options)

    def _variant(self) -> dict[str, Any]:
        """The flags that turn our rule into torch_npu's."""
        return {}

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Fills the gradients with zeros, or with `set_to_none` frees them."""
        super().zero_grad(set_to_none)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float | str = 2) -> Tensor:
        """Scales the gradients in place to a norm of at most `max_norm`. Returns the old norm."""
        return self.clip_grad_norm_(max_norm, norm_type)


class NpuFusedSGD(SGD, _Npu):
    """`fusestep.SGD`, which is `torch.optim.SGD`."""


class NpuFusedAdam(Adam, _Npu):
    """`fusestep.Adam`, which is `torch.optim.Adam`."""


class NpuFusedAdamW(AdamW, _Npu):
    """`fusestep.AdamW`, which is `torch.optim.AdamW`."""


class NpuFusedAdadelta(Adadelta, _Npu):
    """`fusestep.Adadelta`, which is `torch.optim.Adadelta`."""


class NpuFusedRMSprop(RMSprop, _Npu):
    """`fusestep.RMSprop`, which is `torch.optim.RMSprop`."""


class NpuFusedAdamP(AdamP, _Npu):
    """`fusestep.AdamP`, which is `timm.optim.AdamP`."""


class NpuFusedBertAdam(BertAdam, _Npu):
    """`fusestep.BertAdam`. It clips by the norm of all gradients; torch_npu clips each group and dtype."""


class NpuFusedLamb(Lamb, _Npu):
    """LAMB without bias correction.

        u = m / (√v + ε) + λw;  w ← w − lr·r·u;  r = min(‖w‖, 10) / ‖u‖

    r is 1 if either norm is 0, or with `adam`. `use_global_grad_norm` clips the gradients to a norm of 1.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
        **options: Unpack[OptionsAfterClipping],
    ) -> None:
        self._adam = bool(adam)
        super().__init__(
            params,
            lr,
            bias_correction=False,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            max_grad_norm=1.0 if use_global_grad_norm else None,
            always_adapt=True,
            max_weight_norm=10.0,
            **options,
        )

    def _variant(self) -> dict[str, Any]:
        return {"adam": self._adam}


class NpuFusedRMSpropTF(RMSpropTF, _Npu):
    """`fusestep.RMSpropTF`, except that `decoupled_decay` is w ← (1 − λ)w, with no lr."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            alpha,
            eps,
            weight_decay,
            momentum,
            centered,
            decoupled_decay,
            lr_in_momentum=lr_in_momentum,
            **options,
        )

    def _variant(self) -> dict[str, Any]:
        return {"fixed_decay": True}


def _device_type() -> str:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return "cpu" if accelerator is None else accelerator.type


class GradScaler(amp.GradScaler):
    """`fusestep.amp.GradScaler` for this machine's accelerator, or for the CPU if it has none.

    With `dynamic=False` it still skips a step whose gradients are not finite; torch_npu's does not look.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            _device_type(),
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            enabled,
            dynamic=dynamic,
        )


class autocast(torch.autocast):
    """`torch.autocast` for this machine's accelerator, or for the CPU if it has none."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(_device_type(), dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)
