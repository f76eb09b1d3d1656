"""Work on the gradients alone: making them usable, their norm, and scaling them in place."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable

import torch
from torch import Tensor

from ... import _torch
from ...backends.transfer import capturing, keep_for_replays, upload
from ...formats.floats import REALS, read_float, write_float
from ...rule import reductions
from ...rule.passes import Program, split
from ...rule.trace import setting
from ...rule.value import convert
from ..launch.cache import LaunchCache
from ..launch.launch import Launch
from ..launch.pointers import Arguments, Inputs
from ..launch.task import GRAD, Task, label_of, make_task
from ..launch.tensors import TensorSpec, check_kind
from ..options import Settings
from ..params import Groups, Param, ParamList
from ..ranks.geometry import Geometry
from ..ranks.gradients import check_local_shape, is_split_otherwise, split_like_weights
from ..ranks.partners import Share
from ..ranks.shards import Shard, local, shard_of
from ..ranks.wrappers import inside, is_wrapper
from ..weights.definition import OptimizerView
from .agreement import Agreement
from .per_weight import PerWeight, Runs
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
        values = piece.detach()  # this raises for a gradient that stepping in backward has freed
        if is_wrapper(values) and inside(values) is values:
            check_kind(values, label_of(GRAD, param))
        copy = torch.empty(piece.shape, dtype=piece.dtype, device=piece.device).copy_(values)
        return copy if piece is grad else shard_of(grad, param.label).wrap(copy)
    return grad.detach().resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad


def entries_of(opt: OptimizerView, param: Param, grad: Tensor) -> Entries:
    opt.definition.check_sparse(opt.groups[param.group], param.label)
    return Entries.of(param, grad)


def dense(opt: OptimizerView, param: Param, grad: Tensor) -> Tensor:
    if grad.is_sparse:
        return entries_of(opt, param, grad).dense(opt.settings.backend)
    return in_memory(param, grad)


def _for_a_norm(opt: OptimizerView, param: Param, grad: Tensor) -> Tensor:
    """A dense tensor with the gradient's norm."""
    if grad.is_sparse:
        return entries_of(opt, param, grad).summed(opt.settings.backend).values
    return in_memory(param, grad)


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
    return split((), (result._node,), names=(("grad", result._node),))


@functools.cache
def _scale_program(dtype: torch.dtype) -> Program:
    scaled = convert(read_float("grad", dtype), REALS[dtype]) * setting("factor")
    return split((write_float(scaled, "grad", dtype),))


def _values(grad: Tensor) -> Tensor:
    if grad.layout == torch.strided:
        return local(grad)
    return _torch.stored_values(grad) if grad.is_sparse else grad.values()


class Gradients:
    """Norms, clipping and unscaling of one optimizer's gradients, over all ranks."""

    def __init__(
        self, groups: Groups, settings: Settings, param_list: ParamList, agreement: Agreement, share: Share
    ) -> None:
        self._param_list, self._agreement = param_list, agreement
        self.partners = share.partners if share.wrapper else ()
        self.per_weight = PerWeight(groups, settings, param_list.params, agreement)
        self._last: Runs = {}  # the launch that has last summed squares
        self._caches: dict[Hashable, LaunchCache] = defaultdict(
            functools.partial(LaunchCache, settings.backend, len(param_list.params))
        )
        self._shares: tuple[Launch, Tensor] | None = None

    def split_like_weights(self, params: list[Param], grads: list[Tensor]) -> list[Tensor]:
        if not (self._agreement.sharded and any(map(is_split_otherwise, params, grads))):
            return grads
        self._agreement.before_mixing(params)
        return split_like_weights(params, grads)

    def clip_(self, opt: OptimizerView, max_norm: float, order: float) -> Tensor:
        """Returns the norm from before."""
        params, grads = self._writable(opt)
        self._agreement.check_replicas_are_equal()
        total = self.power_sum(params, grads, order)
        norm = total if order == math.inf else total ** (1 / order)
        self._scale_(params, grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def unscale_(self, opt: OptimizerView, inverse: Tensor, left_out: Container[int]) -> Tensor:
        """Returns whether any gradient is not finite. `left_out` has the ids of weights to pass over."""
        params, grads = self._writable(opt, left_out)
        self._scale_(params, grads, inverse)
        # Checked afterwards, because a scale below 1 can itself make a gradient overflow.
        return ~self.power_sum(params, grads).isfinite()

    def sum_of_squares(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> Tensor:
        """Of gradients as autograd gives them: sparse, wrapped, or split unlike their weights."""
        return self.power_sum(params, self._for_norms(opt, params, grads))

    def squares(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> Runs:
        """The same for each weight, as this rank's part."""
        self._own_sum(params, self._for_norms(opt, params, grads), 2)
        return self._last

    def _for_norms(self, opt: OptimizerView, params: list[Param], grads: list[Tensor]) -> list[Tensor]:
        pairs = zip(params, split_like_weights(params, grads), strict=True)
        return [_for_a_norm(opt, param, grad) for param, grad in pairs]

    def last_squares(self) -> Tensor:
        """This rank's part of each gradient's squared norm, as the last check or clipping found it."""
        return self.per_weight.table(self._last, "grad").parts[0]

    def finite_and_whole_sum(self, params: list[Param], grads: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The sum of squares over all ranks: without the gradients that are not finite, and with them."""
        self._own_sum(params, grads, 2)
        both = self.per_weight.finite_and_whole_sum(self.last_squares())
        for ranks in self.partners:
            both = ranks.all_reduce(both, "sum")
        return both[0], both[1]

    def power_sum(self, params: list[Param], grads: list[Tensor], order: float = 2) -> Tensor:
        """The sum of |g|^order over all gradients on all ranks, or for inf the largest |g|, in float64.

        A rank that has no gradients takes part too.
        """
        total = self._own_sum(params, grads, order)
        for ranks in (*self._agreement.rank_groups, *self.partners):
            total = ranks.all_reduce(total, "max" if order == math.inf else "sum")
        return total

    def _own_sum(self, params: list[Param], grads: list[Tensor], order: float) -> Tensor:
        if not params:
            self._last = {}
            return torch.zeros((), dtype=torch.float64, device="cpu")
        groups = self._agreement.rank_groups
        if order != 2:
            grads = [g.detach().abs() if g.is_complex() else g for g in grads]
        kind = order if order in (1, 2, math.inf) else None
        values = list(map(_values, grads)) if groups else grads
        launch, arguments = self._bind(kind, functools.partial(_norm_program, kind), params, values)
        parts = launch.results_of(params, arguments, (), {"order": order})
        if order == 2:
            self._last = {launch: params}
        if order == math.inf:
            return parts.amax()
        if groups:
            parts = parts * self._shares_of(launch, parts)
        # Added in sequence, so that neither threads nor the zeros of absent gradients change a bit.
        return parts.cumsum(0)[-1] if parts.is_cpu else parts.sum()

    def _shares_of(self, launch: Launch, like: Tensor) -> Tensor:
        if self._shares is None or self._shares[0] is not launch:
            shares = list(map(self.per_weight.share, launch.tasks_by_device()))
            self._shares = launch, upload(torch.tensor(shares, dtype=like.dtype, device="cpu"), like.device)
        if capturing(like.device):
            keep_for_replays(self._shares[1])
        return self._shares[1]

    def _writable(
        self, opt: OptimizerView, left_out: Container[int] = ()
    ) -> tuple[list[Param], list[Tensor]]:
        """The weights with gradients, each `.grad` now in a form that a kernel can write."""
        params, grads = self._param_list.with_gradients(left_out)
        self._agreement.check(opt, params)
        for i, grad in enumerate(self.split_like_weights(params, grads)):
            new = grad.detach().coalesce() if grad.is_sparse else in_memory(params[i], grad)
            expanded = new.layout == torch.strided and not new.is_nested and 0 in new.stride()
            new = new.contiguous() if expanded else new
            if new is not grads[i]:
                params[i].tensor.grad = grads[i] = new
        return params, grads

    def _scale_(self, params: list[Param], grads: list[Tensor], factor: Tensor) -> None:
        if params:
            launch, arguments = self._bind("scale", _scale_program, params, list(map(_values, grads)))
            torch.autograd.graph.increment_version(grads)
            launch.run(arguments, numbers={"factor": factor}, skip=factor == 1)

    def _bind(
        self,
        key: Hashable,
        program: Callable[[torch.dtype], Program],
        params: list[Param],
        grads: list[Tensor],
    ) -> tuple[Launch, Arguments]:
        """The launch of a `program` for each gradient's dtype. `key` tells the programs apart."""
        cache, nothing = self._caches[key], [None] * len(params)
        inputs = Inputs(nothing, list(grads), nothing, nothing)

        def task_at(i: int) -> Task:
            values = inputs.grads[i] = _values(grads[i])
            check_kind(values, label_of(GRAD, params[i]))
            geometry = Geometry(Shard(tuple(values.shape)), "stack", values.is_complex())
            return make_task(params[i], program(values.dtype), geometry, {GRAD: values})

        cache.store(list(map(task_at, cache.unplanned(params))))
        launch, arguments, misfits = cache.try_bind(params, inputs)
        if not misfits:
            return launch, arguments
        cache.store(list(map(task_at, misfits)))
        return cache.bind(params, inputs)
