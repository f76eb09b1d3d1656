"""The one way in for a checkpoint: read, migrate, validate, install. Only the last changes the optimizer."""

import copy
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..notes import add_note
from ..params import Param
from ..ranks.shards import is_dtensor, local
from ..weights.definition import OptimizerView
from ..weights.install import conformed, install
from ..weights.plan import Planner
from ..weights.state import BESIDE_THE_WEIGHT, LOW_BITS
from .distributed import Request
from .layout import Checkpoint, Translation
from .pieces import refused_together
from .reading import read
from .validation import holds_slots, unwanted_average, validate
from .versions import migrated


def load(
    opt: OptimizerView,
    params: Sequence[Param],
    translation: Translation,
    saved: Mapping[str, Any],
    request: Request | None,
    in_use: Container[int],
) -> None:
    """Loads a state dict in torch's layout, whoever wrote it.

    `request` is there if `set_state_dict` is the caller. `in_use` has the ids of other optimizers' state.
    """
    with refused_together(opt, params, saved):
        checkpoint = migrated(opt, read(opt, translation, saved, request))
        validate(opt, params, translation, checkpoint)
    try:
        _install(opt, params, checkpoint, in_use, in_place=request is not None)
    except BaseException as error:  # such as Ctrl-C, or a lack of memory
        add_note(error, "The optimizer may have only part of the checkpoint. Load it again before you train.")
        raise


def _install(
    opt: OptimizerView,
    params: Sequence[Param],
    checkpoint: Checkpoint,
    in_use: Container[int],
    in_place: bool,
) -> None:
    """One tensor at a time, so that the state is never in memory twice.

    With `in_place`, the checkpoint may be our own tensors, which `dcp.load` has filled. Those need no copy.
    """

    def after_copy(original: Any, copied: Tensor) -> None:
        if id(original) not in in_use:  # a CUDA graph may have recorded the address of such a tensor
            _free_original(local(original), copied)

    own = weakref.WeakValueDictionary(
        {id(x): x for param in params if in_place for x in _tensors_in(opt.state.get(param.tensor, {}))}
    )
    extras = copy.deepcopy(checkpoint.extras())
    for held, group in zip(opt.groups, checkpoint.groups, strict=True):
        held.update(group)
    opt.state.clear()
    opt.state.update(extras)
    planner = Planner(opt)
    for param in params:
        if not (saved := checkpoint.state_of(param)):
            continue
        plan = planner.plan(param)
        is_own = all(id(x) in own for x in _tensors_in(saved))
        state = conformed(opt, param, plan, saved, not is_own, after_copy) if holds_slots(plan, saved) else {}
        state.update({key: _copied(x, param) for key, x in saved.items() if key not in plan.own_keys})
        for key in unwanted_average(plan, checkpoint, saved):
            del state[key]
        if checkpoint.version is None and saved.keys().isdisjoint(BESIDE_THE_WEIGHT):
            # Our first step makes these zeros. A program with a step of its own never needs them.
            for key in state.keys() & LOW_BITS.keys():
                del state[key]
        install(opt, param.tensor, state)
        del saved  # before the next weight's is read


def _tensors_in(state: Mapping[str, Any]) -> list[Tensor]:
    return [x for x in state.values() if isinstance(x, Tensor)]


def _free_original(original: Any, copied: Any) -> None:
    """The caller holds the checkpoint until the load returns, and may go on using it.

    So its tensor keeps its values, but shares our copy's memory until one of the two is written.
    """
    if type(original) is not Tensor or type(copied) is not Tensor or original.layout != torch.strided:
        return
    special = original.requires_grad or original.is_inference() or original.is_pinned() or copied.is_pinned()
    if special or not original.ndim or (original.is_cpu and original.is_shared()):
        return
    forms = [(x.dtype, x.device, x.shape, x.stride()) for x in (original, copied)]
    if forms[0] == forms[1] and torch.equal(original, copied):
        _torch.share_until_written(original, copied)


def _copied(value: Any, param: Param) -> Any:
    """A wrapper's own entry, which goes to its weight's device as in torch."""
    if isinstance(value, Tensor) and not is_dtensor(value):
        return value.detach().to(param.tensor.device if value.ndim else value.device, copy=True)
    return copy.deepcopy(value)
