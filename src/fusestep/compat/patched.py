"""The classes that torch's optimizers turn into under `patch_torch`. Pickles name them."""

from collections.abc import Callable
from typing import Any

import torch

from ..optimizers import adam, adaptive, averaged, factored, muon, rprop, sgd, sparse
from ..runtime.optimizer import Optimizer


class _SkipsTorchs(torch.optim.Optimizer):
    """It stands between our class and torch's, so that `super()` in ours passes torch's by."""

    __init__ = torch.optim.Optimizer.__init__
    __setstate__ = torch.optim.Optimizer.__setstate__


class Replacement(Optimizer):
    """Ours in all that it does, and an instance of torch's class too."""

    # Not in pickles, which take only the groups and the state.
    after_first_step: list[Callable[[Any], None]]

    def _step(self) -> None:
        super()._step()
        while waiting := getattr(self, "after_first_step", None):
            waiting.pop()(self)


def _replacing(ours: type[Optimizer]) -> type[Replacement]:
    bases = Replacement, ours, _SkipsTorchs, getattr(torch.optim, ours.__name__)
    return type(ours.__name__, bases, {"__module__": __name__, "__doc__": ours.__doc__})


ASGD = _replacing(averaged.ASGD)
Adadelta = _replacing(adaptive.Adadelta)
Adafactor = _replacing(factored.Adafactor)
Adagrad = _replacing(adaptive.Adagrad)
Adam = _replacing(adam.Adam)
AdamW = _replacing(adam.AdamW)
Adamax = _replacing(adam.Adamax)
Muon = _replacing(muon.Muon)
NAdam = _replacing(adam.NAdam)
RAdam = _replacing(adam.RAdam)
RMSprop = _replacing(adaptive.RMSprop)
Rprop = _replacing(rprop.Rprop)
SGD = _replacing(sgd.SGD)
SparseAdam = _replacing(sparse.SparseAdam)

REPLACEMENTS = {each.__bases__[-1]: each for each in Replacement.__subclasses__()}
