"""What keeps copies of the weights, and has to be told when they change outside a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _torch


def drop_copies(tensors: Sequence[Tensor]) -> None:
    """Makes autocast cast these weights anew, and FSDP2 gather them anew, in the next forward pass."""
    torch.clear_autocast_cache()
    written = set(map(id, tensors))
    for module in {module for module, shard, _ in _torch.fsdp_weights() if id(shard) in written}:
        module.reshard()
