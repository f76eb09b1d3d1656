"""Which optimizers, scalers and weights can step in backward."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..options import Settings
from ..params import Param
from ..ranks.shards import is_dtensor, local
from ..step.global_sums import check_groups_agree, idle_needs
from ..step.stepper import needs_all_gradients
from ..weights.definition import OptimizerView
from ..weights.plan import Planner

NEEDS_ALL = "needs all gradients at once, and stepping in backward frees each one as it comes"
_WAY_OUT = "Shard the model with FSDP2's fully_shard, or do not step in backward"

# DDP leaves no mark on a weight, and the optimizer never sees the model. So a global hook notes each one.
_ddp_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _note_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _ddp_models.add(parent)


nn.modules.module.register_module_module_registration_hook(_note_ddp)


def check_settings(settings: Settings) -> None:
    if settings.max_grad_norm is not None:
        raise ValueError(
            f"max_grad_norm {NEEDS_ALL}. Build the optimizer with max_grad_norm=None. To clip each gradient "
            "by its own norm, pass max_grad_norm_per_weight"
        )
    if settings.skip_nonfinite not in (False, "weight"):
        raise ValueError(f'skip_nonfinite=True {NEEDS_ALL}. Pass skip_nonfinite="weight"')
    if settings.skip_spikes is not None:
        raise ValueError(f"skip_spikes {NEEDS_ALL}. Clip with max_grad_norm_per_weight instead")
    if settings.shard_state is not None:
        raise ValueError(
            f"shard_state is for weights whose gradients are averaged after backward. {_WAY_OUT}"
        )


def check_optimizer(opt: OptimizerView, params: Sequence[Param]) -> None:
    check_settings(opt.settings)
    traces = Planner(opt).traces(params)
    if any(trace.needs_totals for trace in traces):
        raise needs_all_gradients(opt)
    if any(trace.spans_weights for trace in traces):
        groups = {param.group for param in params}
        check_groups_agree(opt, {i: needs for each in groups for i, needs in idle_needs(opt, each).items()})


def check_scaler(scaler: object) -> None:
    if scaler is not None and getattr(scaler, "dynamic", True):
        raise ValueError(f"a dynamic scaler {NEEDS_ALL}. Use fusestep.amp.GradScaler(dynamic=False)")


def complete_in_backward(params: Sequence[Param]) -> Sequence[Param]:
    """The weights that may move in backward. Raises if that would mean training on one rank's gradients."""
    if not (dist.is_available() and dist.is_initialized()):
        return params
    plain = {id(param.tensor): param for param in params if not is_dtensor(param.tensor)}
    for model in list(_ddp_models):
        for key in filter(plain.__contains__, map(id, model.parameters())):
            raise RuntimeError(
                f"step_in_backward() would update {plain[key].label} before DistributedDataParallel "
                f"has averaged its gradient, and DDP keeps a copy of every gradient anyway. {_WAY_OUT}"
            )
    if dist.get_world_size() == 1:
        return params
    if plain and len(plain) == len(params):
        raise RuntimeError(
            "step_in_backward() would update replicated weights before their gradients are averaged over "
            f"the ranks, as DistributedDataParallel does only later. {_WAY_OUT}"
        )
    # Whoever averages the gradients of the plain weights has done so by step().
    return [param for param in params if id(param.tensor) not in plain]


def wait_for_offload(grad: Tensor) -> None:
    """Before torch 2.13, FSDP2 calls the hooks while the current stream is copying a gradient to the CPU."""
    mesh: Any = getattr(grad, "device_mesh", None)
    if mesh is not None and mesh.device_type != "cpu" and local(grad).is_cpu:
        torch.get_device_module(mesh.device_type).current_stream().synchronize()
