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
    """torch_npu's `NpuFusedSGD`, on any device.

    It has the paper, equations and arguments of [fusestep.SGD][]. 16-bit weights are rounded to nearest by
    default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedSGD
        >>> optimizer = NpuFusedSGD(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedAdam(Adam, _Npu):
    """torch_npu's `NpuFusedAdam`, on any device.

    It has the paper, equations and arguments of [fusestep.Adam][]. 16-bit weights are rounded to nearest by
    default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedAdam
        >>> optimizer = NpuFusedAdam(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedAdamW(AdamW, _Npu):
    """torch_npu's `NpuFusedAdamW`, on any device.

    It has the paper, equations and arguments of [fusestep.AdamW][]. 16-bit weights are rounded to nearest by
    default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedAdamW
        >>> optimizer = NpuFusedAdamW(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedAdadelta(Adadelta, _Npu):
    """torch_npu's `NpuFusedAdadelta`, on any device.

    It has the paper, equations and arguments of [fusestep.Adadelta][]. 16-bit weights are rounded to nearest
    by default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedAdadelta
        >>> optimizer = NpuFusedAdadelta(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedRMSprop(RMSprop, _Npu):
    """torch_npu's `NpuFusedRMSprop`, on any device.

    It has the paper, equations and arguments of [fusestep.RMSprop][]. 16-bit weights are rounded to nearest
    by default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedRMSprop
        >>> optimizer = NpuFusedRMSprop(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedAdamP(AdamP, _Npu):
    """torch_npu's `NpuFusedAdamP`, on any device.

    It has the paper, equations and arguments of [fusestep.AdamP][]. 16-bit weights are rounded to nearest by
    default, and `zero_grad()` fills with zeros.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedAdamP
        >>> optimizer = NpuFusedAdamP(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedBertAdam(BertAdam, _Npu):
    """torch_npu's `NpuFusedBertAdam`, on any device.

    It has the paper, equations and arguments of [fusestep.BertAdam][]. 16-bit weights are rounded to nearest
    by default, and `zero_grad()` fills with zeros. It clips by the norm of all gradients, where torch_npu
    clips each group and dtype.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedBertAdam
        >>> optimizer = NpuFusedBertAdam(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """


class NpuFusedLamb(Lamb, _Npu):
    """torch_npu's `NpuFusedLamb`, on any device: [fusestep.Lamb][] without bias correction.

        u = m / (√v + ε) + λw;  r = min(‖w‖, 10) / ‖u‖;  w ← w − lr·r·u

    r is 1 if either norm is 0.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        adam: Makes r always 1.
        use_global_grad_norm: Clips the gradients to a norm of 1.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedLamb
        >>> optimizer = NpuFusedLamb(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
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
    """torch_npu's `NpuFusedRMSpropTF`, on any device.

    It has the equations of [fusestep.RMSpropTF][].

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        alpha: α, the decay rate of the moving average of g².
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the L2 penalty: λw is added to g.
        momentum: μ, the momentum factor.
        centered: Subtracts the square of g's moving average from v.
        decoupled_decay: Decays by w ← (1 − λ)w, with no lr, instead of adding λw to g.
        lr_in_momentum: False applies lr to the momentum, and not inside it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> from fusestep.compat.torch_npu import NpuFusedRMSpropTF
        >>> optimizer = NpuFusedRMSpropTF(model.parameters(), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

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
    """[fusestep.amp.GradScaler][] for this machine's accelerator, or for the CPU if it has none.

    With `dynamic=False` it still skips a step whose gradients are not finite, where torch_npu's does not
    look.

    Args:
        init_scale: The first loss scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: That number of steps.
        dynamic: False keeps the scale at `init_scale`. A step with an inf or NaN gradient is still skipped.
        enabled: False turns loss scaling off.

    Examples:
        >>> from fusestep.compat.torch_npu import GradScaler
        >>> optimizer = fusestep.AdamW(model.parameters())
        >>> scaler = GradScaler()
        >>> scaler.scale(loss_fn(model(x), y)).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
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
    """`torch.autocast` for this machine's accelerator, or for the CPU if it has none.

    Args:
        enabled: False turns autocast off.
        dtype: The dtype of the operations that it casts.
        cache_enabled: Caches the cast weights, as in torch.

    Examples:
        >>> from fusestep.compat.torch_npu import autocast
        >>> with autocast(dtype=torch.bfloat16):
        ...     loss = loss_fn(model(x), y)
    """

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(_device_type(), dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)
