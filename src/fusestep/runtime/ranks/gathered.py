"""FSDP2 keeps whole copies of some weights after a forward pass, and uses them for the next one."""

import gc
import sys
from collections.abc import Sequence

from torch import Tensor

from .shards import is_dtensor


def drop_gathered_weights(tensors: Sequence[Tensor]) -> None:
    """Makes FSDP2 gather these weights anew, as it does after backward. For writes outside a step."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and any(map(is_dtensor, tensors)):
        # Nothing leads from a weight to its module. Resharding another model only costs it a gather.
        for module in [each for each in gc.get_objects() if issubclass(type(each), fsdp.FSDPModule)]:
            module.reshard()
