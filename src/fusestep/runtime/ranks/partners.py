"""The ranks among which a wrapper has dealt out plain weights, so that each optimizer has only some."""

import sys
import traceback
from collections.abc import Sequence

import torch.distributed as dist

from ... import _torch
from ..params import Groups, Param
from .collectives import RankGroup

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def _zeros_group() -> dist.ProcessGroup | None:
    """ZeroRedundancyOptimizer tells the optimizer inside it nothing, but is on the stack in each step."""
    if _ZERO not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == _ZERO and hasattr(frame.f_locals.get("self"), "process_group"):
            group: dist.ProcessGroup = frame.f_locals["self"].process_group
            return group
    return None


def partners(groups: Groups, params: Sequence[Param]) -> list[RankGroup]:
    """Under ZeroRedundancyOptimizer or the first FSDP, their ranks; otherwise none."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    process_group = _zeros_group()
    declared = any(group.get("fsdp_in_use") for group in groups)
    if process_group is None and (declared or any(_torch.is_piece_of_flat_shard(m.tensor) for m in params)):
        process_group = dist.group.WORLD
    if process_group is None or process_group.size() == 1:
        return []
    carried = [each.partition(":")[0] for each in dist.get_backend_config(process_group).split(",")]
    own = params[0].tensor.device.type if params else None
    return [RankGroup(process_group, process_group.size(), own if own in carried else carried[0])]
