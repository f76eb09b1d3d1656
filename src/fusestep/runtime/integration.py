"""What a loss scaler, a trainer and `patch_torch` ask of an optimizer, beyond its public methods."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._torch import before_other_optimizers as before_other_optimizers
from .._torch import outside_compiled_graphs as outside_compiled_graphs
from .checkpoint import bitsandbytes as bitsandbytes
from .launch.tensors import is_passive, kind_fault
from .masters import check_averages, master_of
from .optimizer import Optimizer
from .options import FAMILY_KEY as FAMILY_KEY
from .ranks.shards import is_dtensor
from .ranks.shards import local as local
from .step.flat import check_flat, refusal
from .step.scaling import Scaling, inverse_scale
from .weights.definition import OptimizerView as OptimizerView
from .weights.master import widened as widened
from .weights.plan import Planner
from .weights.state import LOW_BITS as LOW_BITS

_Result = TypeVar("_Result")


def unscale(optimizer: Optimizer, scaler: torch.amp.GradScaler) -> Tensor:
    """Divides `.grad` by the scale. Returns whether any gradient, on any rank, is not finite."""
    engine, opt = optimizer._engine, optimizer._view()
    with engine.lock:
        done = () if engine.backward is None else engine.backward.before_unscale(scaler)
        return engine.stepper(opt).gradients.unscale_(opt, inverse_scale(scaler), done)


@contextlib.contextmanager
def fp16_gradients_widened(optimizer: Optimizer) -> Iterator[None]:
    """Inside, dense fp16 gradients are fp32, so that unscaling them flushes none to zero."""
    _, grads = optimizer._engine.stepper(optimizer._view()).param_list.with_gradients()
    # The test of the type leaves out the placeholders of stepping in backward.
    grads = [grad for grad in grads if grad.dtype == torch.float16 and type(local(grad)) is Tensor]
    if any(is_dtensor(grad) or grad.layout != torch.strided for grad in grads):
        raise ValueError(
            "sparse or sharded fp16 gradients would underflow if unscaled in place. Keep those weights in "
            "fp32, or call scaler.step() with no unscale_(), hook or wrapper, and clip by max_grad_norm"
        )
    halves = [(grad, grad.data) for grad in grads]
    try:
        for grad, half in halves:
            grad.data = half.float()
        yield
    finally:
        for grad, half in halves:
            grad.data = half.copy_(grad.data)  # its own memory, which may be part of DDP's bucket


def step_scaled(
    optimizer: Optimizer, scaler: torch.amp.GradScaler, overflow: Tensor | None, step: Callable[[], _Result]
) -> tuple[_Result, Tensor | None]:
    """Calls `step`, which steps the optimizer. Returns its result, and whether a gradient was not finite.

    `overflow` is what `unscale` has returned. With None, the kernels unscale and check the gradients.
    """
    engine = optimizer._engine
    with engine.lock:
        before = engine.scaling
        engine.outcome.skipped = engine.outcome.overflow = overflow
        try:
            engine.scaling = (
                Scaling(inverse_scale(scaler), True) if overflow is None else Scaling(skip=overflow)
            )
            result = step()
        finally:
            engine.scaling = before
        return result, engine.outcome.overflow if overflow is None else overflow


def skip_step(optimizer: Optimizer) -> None:
    """Stands in for the step after an overflow, inside `step_scaled`. It calls no hook and no wrapper."""
    engine, opt = optimizer._engine, optimizer._view()
    engine.stepper(opt).skip(opt, engine.scaling)


def forget_grad_norm(optimizer: Optimizer) -> None:
    optimizer._engine.outcome.grad_norm = optimizer._engine.outcome.norms = None


def steps_in_backward(optimizer: Optimizer) -> bool:
    return optimizer._engine.backward is not None


def masters(optimizer: Optimizer, average: bool) -> dict[Tensor, Callable[[], Tensor]]:
    """For each weight, how to get its master or its average."""
    engine, opt = optimizer._engine, optimizer._view()
    if wrapper := engine.stepper(opt).share.wrapper:
        raise ValueError(
            f"under {wrapper}, this rank's optimizer has only a part of the model's weights. Save "
            "model.state_dict(), inside ema_weights() for the average, or use shard_state or FSDP2"
        )
    if average:
        check_averages(opt, "ema=True")
    planner, average = Planner(opt), average or engine.shows_averages
    return {m.tensor: functools.partial(master_of, opt, m, planner, average) for m in engine.params(opt)}


def why_not_stepped(tensor: Tensor) -> str | None:
    """A lazy module's weight is yet to be made, and a frozen one is left alone."""
    return None if is_lazy(tensor) or is_passive(tensor) else kind_fault(tensor)


def check_flat_pieces(optimizer: Optimizer, needs_blocks: bool) -> None:
    """Raises if DeepSpeed or FSDP1 has flattened the weights, and this optimizer needs them whole.

    With `needs_blocks`, the 16-bit state that FSDP1's pieces get instead of blocks would be too large.
    """
    opt = optimizer._view()
    share = optimizer._engine.stepper(opt).share
    if share.flat:
        check_flat(opt, share)
    if share.wrapper == "FSDP1" and needs_blocks:
        raise refusal("8-bit and 4-bit state has scales that FSDP1 cannot save", share)
    if share.wrapper == "DeepSpeed" and hasattr(optimizer, "eval"):
        raise refusal("eval() changes the model's own weights", share)


def slot_elements(optimizer: Optimizer) -> dict[Tensor, int]:
    """For each weight with state, how many values its rule keeps on this rank, in whatever format."""
    opt, counts = optimizer._view(), {}
    planner = Planner(opt)
    for param in optimizer._engine.params(opt):
        if param.tensor.requires_grad and opt.state.get(param.tensor) and kind_fault(param.tensor) is None:
            plan = planner.plan(param)
            counts[param.tensor] = sum(
                math.prod((plan.element_shard if codec.slot.per == "element" else tensors[0][1]).piece()[1])
                for codec in plan.used
                if codec not in plan.averages and (tensors := plan.slot_tensors[codec.name])
            )
    return counts


def state_bytes(optimizer: Optimizer) -> int:
    """On this rank."""
    held = (x for state in optimizer.state.values() for x in state.values() if isinstance(x, Tensor))
    return sum(local(x).nbytes for x in held)
