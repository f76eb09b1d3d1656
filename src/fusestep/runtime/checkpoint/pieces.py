"""State that is split over ranks: gathering it, and keeping one rank's pieces from passing for the whole."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ... import _torch
from ..params import Param
from ..ranks import collectives
from ..ranks.shards import is_dtensor, on_its_mesh
from ..weights.definition import OptimizerView

ONLY_PIECES = (
    "this rank holds only its own shards of the optimizer's state, so one file of it cannot resume the run. "
    "Save with torch.distributed.checkpoint's get_state_dict (full_state_dict=True gives one file), or under "
    "shard_state with fusestep.compat.accelerate.save_state or fusestep's Trainer. If every rank keeps a "
    "state dict of its own, call optimizer.allow_per_rank_checkpoints() first"
)


def is_piece(value: Any) -> bool:
    """Whether other ranks hold the rest of this tensor."""
    return is_dtensor(value) and any(
        not placement.is_replicate() and value.device_mesh.size(axis) > 1
        for axis, placement in enumerate(value.placements)
    )


def holds_pieces(states: Any) -> bool:
    """Of an optimizer's `state`, or a checkpoint's."""
    return isinstance(states, Mapping) and any(
        is_piece(x) for state in states.values() if isinstance(state, Mapping) for x in state.values()
    )


class Unpicklable(int):
    """A weight's number in a state dict of pieces.

    As a key it survives whatever a program does to the tensors, and Distributed Checkpoint, which saves every
    rank's pieces, turns it into text. Only `torch.save` and `pickle` meet the refusal.
    """

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(ONLY_PIECES)

    def __deepcopy__(self, memo: Any) -> "Unpicklable":
        return self


def unpicklable(saved: Mapping[str, Any]) -> dict[str, Any]:
    # accelerate pickles on its main process only. Its other ranks would go on as if the save had worked.
    accelerate = sys.modules.get("accelerate.checkpointing")
    if accelerate is not None and _torch.caller_variables([accelerate.save_accelerator_state]):
        raise RuntimeError(ONLY_PIECES)
    states = {Unpicklable(key) if type(key) is int else key: x for key, x in saved["state"].items()}
    return {**saved, "state": states}


@contextlib.contextmanager
def refused_together(opt: OptimizerView, params: Sequence[Param], saved: Mapping[str, Any]) -> Iterator[None]:
    """If one rank refuses its pieces, all raise. Otherwise the rest would wait for it in their next step."""
    meshes = [opt.settings.shard_state, *(getattr(x.tensor, "device_mesh", None) for x in params)]
    ranks = collectives.rank_groups(meshes)
    ranks = ranks if ranks and holds_pieces(saved.get("state")) else []
    try:
        yield
    except Exception:
        collectives.bounds([1], ranks)
        raise
    _, (refused,) = collectives.bounds([0], ranks)
    if refused:
        raise ValueError("another rank has refused its shard of the checkpoint. Its error says why")


def whole(value: Any, keep: bool) -> Any:
    """A DTensor as one tensor on the CPU, for the ranks that `keep` it. Every rank makes this call."""
    if not is_dtensor(value):
        return value
    # Neither gloo nor NCCL carries int16.
    full = on_its_mesh(value.to(torch.int32) if value.dtype == torch.int16 else value).full_tensor()
    return full.to(value.dtype).cpu() if keep else value


def gathered(saved: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Every rank makes this call. Those that `keep` the result get the checkpoint of one process.

    Split tensors go to the CPU one at a time, since no device may have room for them all.
    """
    states = {
        index: {key: whole(x, keep) for key, x in state.items()} if isinstance(state, dict) else state
        for index, state in saved["state"].items()
    }
    return {**saved, "state": states}


def gathered_state_dict(weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """The same for a model's. Tied weights stay tied."""
    distinct = {id(x): x for x in weights.values()}
    wholes = {key: whole(x, keep) for key, x in distinct.items()}
    return {name: wholes[id(x)] for name, x in weights.items()}
