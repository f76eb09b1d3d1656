"""Makes a checkpoint whole, for trainers that have one rank write the file that all ranks load."""

from collections.abc import Mapping
from typing import Any

import torch

from ..ranks.shards import is_dtensor


def _whole(value: Any, keep: bool) -> Any:
    if not is_dtensor(value):
        return value
    # Neither gloo nor NCCL carries int16.
    whole = (value.to(torch.int32) if value.dtype == torch.int16 else value).full_tensor()
    return whole.to(value.dtype).cpu() if keep else value


def gathered(saved: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Every rank makes this call. Those that `keep` the result get the checkpoint of one process.

    Split tensors go to the CPU one at a time, since no device may have room for them all.
    """
    states = {
        index: {key: _whole(x, keep) for key, x in state.items()} if isinstance(state, dict) else state
        for index, state in saved["state"].items()
    }
    return {**saved, "state": states}


def gathered_state_dict(weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """The same for a model's. Tied weights stay tied."""
    distinct = {id(x): x for x in weights.values()}
    whole = {key: _whole(x, keep) for key, x in distinct.items()}
    return {name: whole[id(x)] for name, x in weights.items()}
