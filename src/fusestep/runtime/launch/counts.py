"""Keeps a copy on the CPU of step counts that are on a GPU, so that reading one does not synchronize."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch

_FEATURE = "A call() that counts steps on a GPU"
_known = WeakIdKeyDictionary()


def read(step: Tensor) -> int:
    """The count before a step. The copy is dropped until `note`, since an exception may end that step."""
    version, count = _known.pop(step, (None, 0))
    return count if version is not None and version == _torch.version(step, _FEATURE) else int(step)


def note(step: Tensor, count: int) -> None:
    """Records the count after a step, with the tensor's version, which changes if the user edits it."""
    if not step.is_cpu:
        _known[step] = _torch.version(step, _FEATURE), count


def forget(step: object) -> None:
    if isinstance(step, Tensor) and not step.is_cpu:
        _known.pop(step, None)
