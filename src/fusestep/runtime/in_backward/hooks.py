"""The hooks through which autograd hands over each finished gradient, and tells of a pass that fails."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ..members import Member
from .ranks import complete_in_backward


class _Hook:
    """Holds its method weakly: a weight must not keep an optimizer's state alive."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._method = weakref.WeakMethod(method)

    @_torch.outside_compiled_graphs
    def __call__(self, param: Tensor) -> None:
        if (method := self._method()) is not None:
            method(param)


def _takes_a_hook(param: Tensor) -> bool:
    return param.requires_grad and not nn.parameter.is_lazy(param)


class GradientHooks:
    """One for each member that can move in backward. A weight without one is left to `step()`."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}  # by their weights' ids
        self._handles: dict[int, RemovableHandle] = {}
        self._followed: Sequence[Member] | None = None
        self._eligible: Sequence[Member] = ()

    def follow(self, members: Sequence[Member], method: Callable[[Tensor], None]) -> None:
        """Hooks the members as they are now."""
        if members is not self._followed:
            self._eligible = complete_in_backward(members)
            eligible = {id(member.param): member for member in self._eligible}
            for key in self._handles.keys() - eligible.keys():
                self._handles.pop(key).remove()
            self.members = {key: eligible[key] for key in self._handles}
            self._followed = members
        new = [m for m in self._eligible if id(m.param) not in self.members and _takes_a_hook(m.param)]
        for member in new:
            if any(isinstance(each, _Hook) for each in _torch.gradient_hooks(member.param)):
                raise RuntimeError(
                    f"another optimizer steps {member.label} in backward. Call remove() on its handle first"
                )
        for member in new:
            self._handles[id(member.param)] = member.param.register_post_accumulate_grad_hook(_Hook(method))
            self.members[id(member.param)] = member

    def look_again(self) -> None:
        """The next `follow` decides anew which members are eligible."""
        self._followed = None

    def remove(self) -> None:
        self.members = {}
        while self._handles:
            self._handles.popitem()[1].remove()


class OpenPasses:
    """The backward passes that have changed something and not yet ended."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.numbers: set[int] = set()
        self.on_failure = weakref.WeakMethod(on_failure)

    def watch_this_one(self) -> None:
        number = _torch.backward_pass()
        # Compiled autograd runs no callbacks, so there every pass would seem to have failed.
        if number >= 0 and number not in self.numbers and not _torch.in_compiled_autograd():
            self.numbers.add(number)
            _torch.call_after_backward(_EndOfPass(self, number))


class _EndOfPass:
    """Autograd calls this when a backward pass ends, and drops it uncalled when one fails."""

    def __init__(self, passes: OpenPasses, number: int) -> None:
        self._passes, self._number = passes, number

    @_torch.outside_compiled_graphs
    def __call__(self) -> None:
        passes, outer = self._passes, _torch.autograd_node()
        passes.numbers.discard(self._number)
        if outer is not None:  # a reentrant checkpoint ran this pass, and the pass around it may yet fail

            def watch_outer(*_: object) -> None:
                hook.remove()
                passes.watch_this_one()

            hook = outer.register_hook(watch_outer)

    def __del__(self) -> None:
        if not hasattr(self, "_number"):  # an exception cut its construction short
            return
        if self._number in self._passes.numbers and (on_failure := self._passes.on_failure()) is not None:
            on_failure()
