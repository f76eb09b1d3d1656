"""Work on the gradients alone: making them usable, their norm, and scaling them in place."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ... import _torch
from ...backends.transfer import capturing, keep_for_replays, upload
from ...formats.floats import REALS, read_float, write_float
from ...rule import reductions
from ...rule.passes import Program, split
from ...rule.trace import setting
from ...rule.value import convert
from ..launch.cache import Launches
from ..launch.launch import Launch
from ..launch.pointers import Arguments, Inputs
from ..launch.task import GRAD, Task, label_of, make_task
from ..launch.tensors import TensorSpec, check_kind
from ..params import Param
from ..ranks.collectives import RankGroup
from ..ranks.geometry import Geometry
from ..ranks.gradients import check_local_shape
from ..ranks.shards import Shard, local, shard_of
from ..ranks.wrappers import inside, is_wrapper
from ..weights.definition import OptimizerView
from .sparse import Entries


def _is_autograds_zero(grad: Tensor) -> bool:
    """Some derivatives, such as that of `sgn`, are a tensor that claims a storage and has none."""
    return (
        not grad.is_nested
        and not grad.data_ptr()
        and bool(TensorSpec.of(grad).span)
        and grad.untyped_storage().nbytes() > 0
    )


def in_memory(param: Param, grad: Tensor) -> Tensor:
    """A gradient whose stored values are its values. Usually the gradient itself."""
    check_local_shape(param, grad)
    piece = local(grad)
    if piece.layout == torch.strided and (is_wrapper(piece) or _is_autograds_zero(piece)):
        if is_wrapper(piece) and inside(piece) is piece:
            check_kind(piece, label_of(GRAD, param))
        copy = torch.empty(piece.shape, dtype=piece.dtype, device=piece.device).copy_(piece.detach())
        return copy if piece is grad else shard_of(grad, param.label).wrap(copy)
    return grad.detach().resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad


def entries_of(opt: OptimizerView, param: Param, grad: Tensor) -> Entries:
    opt.definition.check_sparse(opt.groups[param.group], param.label)
    return Entries.of(param, grad)


def dense(opt: OptimizerView, param: Param, grad: Tensor) -> Tensor:
    if grad.is_sparse:
        return entries_of(opt, param, grad).dense(opt.settings.backend)
    return in_memory(param, grad)


def for_a_norm(opt: OptimizerView, param: Param, grad: Tensor) -> Tensor:
    """A dense tensor with the gradient's norm."""
    if grad.is_sparse:
        return entries_of(opt, param, grad).summed(opt.settings.backend).values
    return dense(opt, param, grad)


@functools.cache
def _norm_program(order: float | None, dtype: torch.dtype) -> Program:
    """The sum of |g|^order, or the largest |g|. None takes the order at run time."""
    g = read_float("grad", dtype)
    if order == 2:
        result = reductions.sum_of_squares(g)
    elif order == math.inf:
        result = reductions.amax(abs(g))
    else:
        size = abs(convert(g, "f64"))
        result = reductions.total(size if order == 1 else size ** setting("order"))
    return split((), (result._node,))


@functools.cache
def _scale_program(dtype: torch.dtype) -> Program:
    scaled = convert(read_float("grad", dtype), REALS[dtype]) * setting("factor")
    return split((write_float(scaled, "grad", dtype),))


def _values(grad: Tensor) -> Tensor:
    if grad.layout == torch.strided:
        return local(grad)
    return _torch.stored_values(grad) if grad.is_sparse else grad.values()


class Gradients:
    """The launches for one optimizer's gradients."""

    def __init__(self, new_launches: Callable[[], Launches], versions: Sequence[int]) -> None:
        """`versions` are each group's: how many different weights the ranks hold in one place."""
        self._expert_counts = versions
        self._launches: dict[Hashable, Launches] = defaultdict(new_launches)
        self._pieces: dict[Param, int] = {}  # how many each gradient has over all ranks
        self._shares: tuple[Launch, Tensor] | None = None

    def _prepare(
        self,
        purpose: Hashable,
        program: Callable[[torch.dtype], Program],
        params: list[Param],
        grads: list[Tensor],
        sharded: bool,
    ) -> tuple[Launch, Arguments]:
        nothing = [None] * len(params)
        inputs = Inputs(nothing, list(map(_values, grads) if sharded else grads), nothing, nothing)

        def renew(i: int) -> Task:
            param, values = params[i], _values(grads[i])
            check_kind(values, label_of(GRAD, param))
            inputs.grads[i] = values
            self._pieces[param] = (
                shard_of(param.tensor, param.label).pieces * self._expert_counts[param.group]
            )
            geometry = Geometry(Shard(tuple(values.shape)), "stack", values.is_complex())
            return make_task(param, program(values.dtype), geometry, {GRAD: values})

        return self._launches[purpose].prepare(params, inputs, renew)

    def power_sum(
        self, params: list[Param], grads: list[Tensor], groups: list[RankGroup], order: float = 2
    ) -> Tensor:
        """The sum of |g|^order over all gradients on all ranks, or for inf the largest |g|, in float64.

        A rank that has no gradients takes part too.
        """
        total = self._own_sum(params, grads, groups, order) if params else _zero()
        for ranks in groups:
            total = ranks.all_reduce(total, "max" if order == math.inf else "sum")
        return total

    def _own_sum(
        self, params: list[Param], grads: list[Tensor], groups: list[RankGroup], order: float
    ) -> Tensor:
        if order != 2:
            grads = [g.detach().abs() if g.is_complex() else g for g in grads]
        kind = order if order in (1, 2, math.inf) else None
        program = functools.partial(_norm_program, kind)
        launch, arguments = self._prepare(kind, program, params, grads, bool(groups))
        parts = launch.results_of(params, arguments, (), {"order": order})
        if order == math.inf:
            return parts.amax()
        if groups:
            parts = parts * self._shares_of(launch, math.prod(ranks.size for ranks in groups), parts)
        # In sequence, so that neither threads nor the zeros of absent gradients change a bit.
        return parts.cumsum(0)[-1] if parts.is_cpu else parts.sum()

    def _shares_of(self, launch: Launch, ranks: int, like: Tensor) -> Tensor:
        """The weight of each gradient's part in the total.

        The total is the mean over all ranks of each part times the number of its tensor's pieces. So replicas
        count once, and every rank gets the same answer even from gradients that should be equal and are not.
        """
        if self._shares is None or self._shares[0] is not launch:
            shares = [self._pieces[param] / ranks for device in launch.devices for param in device.params]
            self._shares = launch, upload(torch.tensor(shares, dtype=like.dtype, device="cpu"), like.device)
        if capturing(like.device):
            keep_for_replays(self._shares[1])
        return self._shares[1]

    def scale_(self, params: list[Param], grads: list[Tensor], factor: Tensor) -> None:
        if params:
            launch, arguments = self._prepare("scale", _scale_program, params, grads, sharded=True)
            torch.autograd.graph.increment_version(grads)
            launch.run(arguments, settings={"factor": factor}, skip=factor == 1)


def _zero() -> Tensor:
    return torch.zeros((), dtype=torch.float64, device="cpu")
