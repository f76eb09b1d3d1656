"""The ranks among which a wrapper has dealt out plain weights, so that each optimizer has only some."""

from __future__ import annotations

import sys

import torch.distributed as dist

from ... import _torch
from ..params import Groups
from .collectives import RankGroup

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def zero_redundancy_group() -> dist.ProcessGroup | None:
    """The ranks of the ZeroRedundancyOptimizer that is building this optimizer, and tells it nothing."""
    module = sys.modules.get(_ZERO)
    found = module and _torch.caller_variables([module.ZeroRedundancyOptimizer.__init__], "self")
    return found[1][0].process_group if found else None


def partners(groups: Groups, process_group: dist.ProcessGroup | None) -> list[RankGroup]:
    """The ranks of a ZeroRedundancyOptimizer's `process_group`, or of the first FSDP; otherwise none."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    tensors = [tensor for group in groups for tensor in group["params"]]
    declared = any(group.get("fsdp_in_use") for group in groups)
    if process_group is None and (declared or any(map(_torch.is_piece_of_flat_shard, tensors))):
        process_group = dist.group.WORLD
    if process_group is None or process_group.size() == 1:
        return []
    carried = [each.partition(":")[0] for each in dist.get_backend_config(process_group).split(",")]
    own = tensors[0].device.type if tensors else None
    return [RankGroup(process_group, process_group.size(), own if own in carried else carried[0])]
