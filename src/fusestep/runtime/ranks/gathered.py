"""FSDP2 keeps whole copies of some weights after a forward pass, and uses them for the next one."""

from collections.abc import Sequence

from torch import Tensor

from ... import _torch


def drop_gathered_weights(tensors: Sequence[Tensor]) -> None:
    """Makes FSDP2 gather these weights anew, as it does after backward. For writes outside a step."""
    written = set(map(id, tensors))
    for module in {module for module, shard, _ in _torch.fsdp_weights() if id(shard) in written}:
        module.reshard()
