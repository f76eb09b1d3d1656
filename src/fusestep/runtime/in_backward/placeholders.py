"""Tensors without storage, for `.grad`. torch's dispatcher shows them every use, whoever makes it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ... import _torch
from ..params import Param
from ..ranks.shards import is_dtensor, local
from ..ranks.wrappers import inside

_aten = torch.ops.aten
_ADDITIONS = (_aten.add_.Tensor, _aten.add.Tensor)  # by which autograd and FSDP2 accumulate a gradient


def too_late(action: str) -> str:
    return f"{action} comes too late: step_in_backward() has used and freed the gradient"


def second_gradient(label: str) -> RuntimeError:
    return RuntimeError(
        f"{label} got a second gradient after step_in_backward() had updated it. Run every backward pass of "
        "a step but the last inside `with optimizer.accumulate():`, end every step with optimizer.step(), "
        "and pass use_reentrant=False to a checkpoint that shares a weight"
    )


def in_the_momentum(action: str) -> str:
    return (
        f"{action} cannot come in the middle of this step: accumulate() has added micro-batches to the "
        "momentum. Call optimizer.step() first"
    )


class Placeholder(Tensor):
    label: str
    value: Tensor | None = None  # what has been added to it, if it allows that

    __torch_function__ = nn.Parameter.__torch_function__  # which passes everything on to the dispatcher

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<step_in_backward()'s placeholder for the gradient of {self.label}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        used = next(x for x in _torch.leaves((args, kwargs)) if isinstance(x, cls))
        return used.apply(func, args, kwargs or {})

    def apply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Spent(Placeholder):
    """The gradient of a weight that has moved. Every use is an error."""

    def apply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func in _ADDITIONS and _torch.in_backward():
            raise second_gradient(self.label)
        raise RuntimeError(
            f"{too_late(f'this use of the .grad of {self.label}')}. Gradient clipping and a second optimizer "
            "of that weight need the ordinary step. Log or edit a gradient in a Tensor.register_hook hook. "
            "For loss scaling, pass step_in_backward() a fusestep.amp.GradScaler(dynamic=False). Under "
            "transformers, use fusestep.compat.transformers.Trainer(step_in_backward=True)"
        )


class Summed(Placeholder):
    """The micro-batches so far, which are in the weight's momentum. Only backward may add the next one."""

    def apply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not (func in _ADDITIONS and args[0] is self and not kwargs and _torch.in_backward()):
            raise RuntimeError(in_the_momentum(f"this use of the .grad of {self.label}"))
        self.value = args[1].detach() if self.value is None else self.value + args[1].detach()
        return self if func is _aten.add_.Tensor else args[1].clone()


class Zeros(Placeholder):
    """What `zero_grad(set_to_none=False)` leaves. It takes memory only once it is used."""

    def apply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is _aten.zero_.default:
            self.value = None
            return self
        if _torch.is_foreach(func, "zero_"):
            for each in args[0]:
                each.zero_()
            return None
        args, kwargs = _torch.map_leaves(Zeros, Zeros.allocated, (args, kwargs))
        return func(*args, **kwargs)

    def allocated(self) -> Tensor:
        if self.value is None:
            self.value = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device)
            self.value.zero_()
        return self.value


_Kind = TypeVar("_Kind", bound=Placeholder)


def put(kind: type[_Kind], param: Param) -> _Kind:
    """Puts a new placeholder into the weight's `.grad`, which frees the gradient."""
    weight = param.tensor
    like = inside(local(weight))
    like = like if like.is_contiguous() else torch.empty_like(like, device="meta")
    dtype = getattr(weight, "grad_dtype", None) or weight.dtype
    placeholder = _torch.tensor_without_storage(kind, like.shape, like.stride(), dtype, local(weight).device)
    placeholder.label = param.label
    weight.grad = split_like(weight, placeholder)
    return placeholder


def split_like(weight: Any, piece: Tensor) -> Tensor:
    """This rank's piece of a gradient, as a DTensor if the weight is one."""
    if not is_dtensor(weight):
        return piece
    return _torch.dtensor(piece, weight.device_mesh, weight.placements, weight.shape, weight.stride())


def allocate_zeros(weight: Tensor) -> None:
    """Replaces a `Zeros` in `.grad` by an ordinary tensor, with whatever has been added to it."""
    if isinstance(piece := local(weight.grad), Zeros):
        weight.grad = split_like(weight, piece.allocated())
