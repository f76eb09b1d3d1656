"""The hooks through which autograd hands over each finished gradient."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ..params import Param
from .requirements import complete_in_backward


class _Hook:
    """Holds its method weakly: a weight must not keep an optimizer's state alive."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._method = weakref.WeakMethod(method)

    @_torch.outside_compiled_graphs
    def __call__(self, tensor: Tensor) -> None:
        if (method := self._method()) is not None:
            method(tensor)


def _takes_a_hook(tensor: Tensor) -> bool:
    return tensor.requires_grad and not nn.parameter.is_lazy(tensor)


class GradientHooks:
    """One for each weight that can move in backward. A weight without one is left to `step()`."""

    def __init__(self) -> None:
        self.params: dict[int, Param] = {}  # by their weights' ids
        self._handles: dict[int, RemovableHandle] = {}
        self.followed: Sequence[Param] = ()
        self._eligible: Sequence[Param] | None = None

    def follow(self, params: Sequence[Param], method: Callable[[Tensor], None]) -> None:
        """Hooks the weights as they are now."""
        if params is not self.followed or self._eligible is None:
            self._eligible = complete_in_backward(params)
            eligible = {id(param.tensor): param for param in self._eligible}
            for key in self._handles.keys() - eligible.keys():
                self._handles.pop(key).remove()
            self.params = {key: eligible[key] for key in self._handles}
            self.followed = params
        new = [m for m in self._eligible if id(m.tensor) not in self.params and _takes_a_hook(m.tensor)]
        for param in new:
            if any(isinstance(each, _Hook) for each in _torch.gradient_hooks(param.tensor)):
                raise RuntimeError(
                    f"another optimizer steps {param.label} in backward. Call remove() on its handle first"
                )
        for param in new:
            self._handles[id(param.tensor)] = param.tensor.register_post_accumulate_grad_hook(_Hook(method))
            self.params[id(param.tensor)] = param

    def look_again(self) -> None:
        """The next `follow` decides anew which weights are eligible."""
        self._eligible = None

    def remove(self) -> None:
        self.params = {}
        while self._handles:
            self._handles.popitem()[1].remove()
