"""Which weights have their final gradient when autograd's hook fires, in a job of several ranks."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..params import Param
from ..ranks.shards import is_dtensor, local

_WAY_OUT = "Shard the model with FSDP2's fully_shard, or do not step in backward"


def complete_in_backward(params: Sequence[Param]) -> Sequence[Param]:
    """The weights that may move in backward. Raises if that would mean training on one rank's gradients."""
    if not (dist.is_available() and dist.is_initialized()):
        return params
    plain = {id(param.tensor): param for param in params if not is_dtensor(param.tensor)}
    # DDP leaves no mark on a parameter, and may wrap a model that the optimizer never sees.
    for each in gc.get_objects() if plain else ():
        if issubclass(type(each), DistributedDataParallel) and "_modules" in vars(each):
            for key in filter(plain.__contains__, map(id, each.parameters())):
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
