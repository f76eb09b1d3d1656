"""The host's copy of step counts that lie on a device, so that asking for one does not wait."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch

_FEATURE = "A call() that counts steps on a GPU"
_known = WeakIdKeyDictionary()


def read(step: Tensor) -> int:
    """The count before a step. It is forgotten until `note`, in case that step is cut short."""
    version, count = _known.pop(step, (None, 0))
    return count if version is not None and version == _torch.version(step, _FEATURE) else int(step)


def note(step: Tensor, count: int) -> None:
    """After a step. The tensor's version will tell of a user's edit."""
    if not step.is_cpu:
        _known[step] = _torch.version(step, _FEATURE), count


def forget(step: object) -> None:
    if isinstance(step, Tensor) and not step.is_cpu:
        _known.pop(step, None)
