"""The classes that torch's optimizers turn into under `patch_torch`. Pickles name them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from ..optimizers import adam, adaptive, averaged, factored, muon, rprop, sgd, sparse
from ..runtime import persistence
from ..runtime.attributes import Setting
from ..runtime.optimizer import Optimizer


class _SkipsTorchs(torch.optim.Optimizer):
    """It stands between our class and torch's, so that `super()` in ours passes torch's by."""

    __init__ = torch.optim.Optimizer.__init__
    __setstate__ = torch.optim.Optimizer.__setstate__


class _Assignable:
    """A property of ours that a program may set for its own use, as it can on torch's classes."""

    def __init__(self, ours: Any) -> None:
        self._ours = ours

    def __get__(self, optimizer: object, owner: type) -> Any:
        return self._ours.__get__(optimizer, owner)


class Replacement(Optimizer):
    """Ours in all that it does, and an instance of torch's class too."""

    options: ClassVar[Mapping[str, Any]] = {}  # of the patch that is in force
    grad_norm: Any = _Assignable(Optimizer.grad_norm)
    step_skipped: Any = _Assignable(Optimizer.step_skipped)

    # Not in pickles, which take only the groups and the state.
    after_first_step: list[Callable[[Any], None]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Under torch, a group's `lr_multiplier` is the program's to apply.
        super().__init__(*args, **{"apply_lr_multiplier": False, **self.options, **kwargs})
        if not persistence.shards_state(self):  # under FSDP2, torch's class has pieces too, and saves them
            self.allow_per_rank_checkpoints()
        if isinstance(self, adaptive.Adagrad):  # torch's has its state from the start
            adaptive.start_sums(self)

    def _step(self) -> None:
        for group in self.param_groups:
            if "state_format" not in group:  # the program has built it by hand
                group.update({name: x for name, x in self.defaults.items() if name not in group})
        super()._step()
        while waiting := getattr(self, "after_first_step", None):
            waiting.pop()(self)


for _name, _setting in vars(Optimizer).items():
    if isinstance(_setting, Setting):
        setattr(Replacement, _name, _Assignable(_setting))


def _replacing(ours: type[Optimizer]) -> type[Replacement]:
    bases = Replacement, ours, _SkipsTorchs, getattr(torch.optim, ours.__name__)
    members = {"__module__": __name__, "__doc__": ours.__doc__, "__signature__": inspect.signature(ours)}
    return type(ours.__name__, bases, members)


ASGD = _replacing(averaged.ASGD)
Adadelta = _replacing(adaptive.Adadelta)
Adafactor = _replacing(factored.Adafactor)
Adagrad = _replacing(adaptive.Adagrad)
Adam = _replacing(adam.Adam)
AdamW = _replacing(adam.AdamW)
Adamax = _replacing(adam.Adamax)
NAdam = _replacing(adam.NAdam)
RAdam = _replacing(adam.RAdam)
RMSprop = _replacing(adaptive.RMSprop)
Rprop = _replacing(rprop.Rprop)
SGD = _replacing(sgd.SGD)
SparseAdam = _replacing(sparse.SparseAdam)
if hasattr(torch.optim, "Muon"):  # from torch 2.9
    Muon = _replacing(muon.Muon)

REPLACEMENTS = {each.__bases__[-1]: each for each in Replacement.__subclasses__()}
