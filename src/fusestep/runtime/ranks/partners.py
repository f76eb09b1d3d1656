"""Wrappers that give each rank's optimizer only some plain weights, or only flat pieces of them."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ... import _torch
from ..params import Groups
from .collectives import RankGroup

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


class Share(NamedTuple):
    """Which part of the model an optimizer has. By default it has all."""

    wrapper: Literal["ZeroRedundancyOptimizer", "FSDP1", "DeepSpeed"] | None = None
    partners: tuple[RankGroup, ...] = ()  # the ranks that have the rest, as far as we know them

    @property
    def flat(self) -> bool:
        """Whether its tensors are pieces of flattened weights."""
        return self.wrapper in ("FSDP1", "DeepSpeed")


class Wrappers:
    """None of them tells an optimizer anything, so this notes what the optimizer sees while it is built."""

    def __init__(self) -> None:
        module = sys.modules.get(_ZERO)
        found = module and _torch.caller_variables([module.ZeroRedundancyOptimizer.__init__], "self")
        self._zero: weakref.ref[Any] | None = weakref.ref(found[1][0]) if found else None
        self._process_group = found[1][0].process_group if found else None
        self._given_shapes: set[tuple[int, ...]] = set()

    def note_group(self, tensors: Iterable[Tensor]) -> None:
        """Of a group that the user has given to the constructor or to `add_param_group`."""
        parameters = (x for x in tensors if isinstance(x, nn.Parameter) and not nn.parameter.is_lazy(x))
        self._given_shapes.update(x.shape for x in parameters)

    def share(self, groups: Groups) -> Share:
        tensors = [tensor for group in groups for tensor in group["params"]]
        if self._process_group is not None:
            return Share("ZeroRedundancyOptimizer", _partners(self._process_group, tensors))
        if self._are_flat_replacements(tensors):
            return Share("DeepSpeed")
        if not (dist.is_available() and dist.is_initialized()):
            return Share()
        if any(map(_torch.is_piece_of_flat_shard, tensors)) and all(x.ndim == 1 for x in tensors):
            return Share("FSDP1", _partners(dist.group.WORLD, tensors))
        declared = any(group.get("fsdp_in_use") for group in groups)  # an option of some peers
        return Share(None, _partners(dist.group.WORLD, tensors) if declared else ())

    def _are_flat_replacements(self, tensors: list[Tensor]) -> bool:
        """DeepSpeed and Megatron replace the groups' parameters by plain vectors of other sizes."""
        vectors = all(
            isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and x.ndim == 1 for x in tensors
        )
        return (
            vectors and bool(self._given_shapes) and any(x.shape not in self._given_shapes for x in tensors)
        )

    def send_weights(self) -> None:
        """Under ZeroRedundancyOptimizer, gives every rank the weights that the others have just changed."""
        if self._zero is not None and (zero := self._zero()) is not None:
            _torch.broadcast_weights(zero)


def _partners(process_group: Any, tensors: list[Tensor]) -> tuple[RankGroup, ...]:
    if process_group.size() == 1:
        return ()
    carried = [each.partition(":")[0] for each in dist.get_backend_config(process_group).split(",")]
    own = tensors[0].device.type if tensors else None
    return (RankGroup(process_group, process_group.size(), own if own in carried else carried[0]),)
