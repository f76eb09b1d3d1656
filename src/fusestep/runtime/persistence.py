"""The methods that save, load and pickle an optimizer, and what trainers need around them."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from .. import _torch
from ..formats.state import BLOCK_FORMATS
from .checkpoint import distributed, folders, loading, saving, templates, versions
from .checkpoint.gathering import gathered
from .checkpoint.gathering import gathered_state_dict as gathered_state_dict
from .checkpoint.layout import Translation
from .checkpoint.templates import spare_our_options as spare_our_options
from .engine import Engine
from .options import FAMILY_KEY
from .weights.coded_state import CodedState
from .weights.definition import OptimizerView
from .weights.install import make_codes_readable

_ALL_PEER_KEYS: set[str] = set()


class Persistent(_torch.OptimizerBase):
    """The part of `fusestep.Optimizer` that deals with checkpoints."""

    # Trainers such as Lightning wrap an optimizer in a subclass that forwards unknown attributes. So all
    # that changes is inside this object, and no attribute is assigned after construction.
    _engine: Engine
    __peer_always_has: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(
        cls, *, peer_keys: Iterable[str] = (), peer_always_has: Iterable[str] = (), **others: Any
    ) -> None:
        """Takes the class keywords that tell whose a checkpoint is, since other libraries' name no class.

        Args:
            peer_keys: options and slots that mark the peer's checkpoints. A class that lacks one of them
                refuses a checkpoint that has it.
            peer_always_has: options without which a checkpoint is not the peer's. They mark it too.
        """
        super().__init_subclass__(**others)
        cls.__peer_always_has = tuple(peer_always_has) or cls.__peer_always_has
        _ALL_PEER_KEYS.update(peer_keys, cls.__peer_always_has)

    def _view(self) -> OptimizerView:
        raise NotImplementedError

    def _check_options(self, group: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _set_up_checkpoints(self) -> None:
        self.register_state_dict_post_hook(_complete_state_dict, prepend=True)  # before users' hooks see it
        if any(group["state_format"] in BLOCK_FORMATS for group in self.param_groups):
            self.state.default_factory = CodedState

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, in the formats that the state is stored in. It loads with `weights_only=True`."""
        self._engine.check_between_steps("state_dict()")
        return super().state_dict()

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint with the state decoded to fp32, for the torch or timm class of the same name."""
        opt = self._view()
        return saving.for_peer(opt, self._engine.params(opt), self._translation(), self.state_dict())

    def _translation(self) -> Translation:
        return Translation(
            self._check_options, self.group_from_peer, self.to_peer, self.__peer_always_has, _ALL_PEER_KEYS
        )

    @_torch.outside_compiled_graphs
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of our checkpoint or the peer's, converted to this optimizer's formats.

        Options that the checkpoint lacks stay as they are. After an error, so does everything.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict() takes a dict, not a {type(state_dict).__name__}")
        self._engine.check_own_weights("load_state_dict()")
        state_dict = dict(state_dict)
        if (request := distributed.current_request()) is not None:
            state_dict = distributed.received(state_dict, request)
        for before in _torch.load_hooks(self, "pre"):
            replacement = before(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        with self._engine.lock:
            opt = self._view()
            loading.load(opt, self._engine.params(opt), self._translation(), state_dict, request)
            if self._engine.backward is not None:
                self._engine.backward.forget_step()
        for after in _torch.load_hooks(self, "post"):
            after(self)

    def load_distributed_checkpoint(
        self,
        model: torch.nn.Module,
        folder: str | os.PathLike[str],
        key: str = "optimizer",
        process_group: Any = None,
    ) -> None:
        """Loads a Distributed Checkpoint folder, whichever class and formats it was saved with.

        Args:
            model: the one whose weights this optimizer has. Their names find their state.
            folder: as `dcp.save` has written it, with the result of `get_state_dict`.
            key: under which that result was saved; "app.optimizer" for a nested one, or "" for none.
            process_group: as for `dcp.load`. All of its ranks make this call.
        """
        opt = self._view()
        names = folders.names_of(model, opt)
        params = self._engine.params(opt)
        self.load_state_dict(folders.read_folder(opt, params, names, folder, key, process_group))

    def __getstate__(self) -> dict[str, Any]:
        self._engine.check_between_steps("a copy of the optimizer")
        self._engine.check_own_weights("a copy of the optimizer")
        state = super().__getstate__() | {"_settings": self._engine.settings}
        return state | {"state": defaultdict(dict, self.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_settings" not in state:  # a trainer is replacing the state or the groups
            return super().__setstate__(state)
        versions.migrate_pickle(state)
        self._engine = Engine(state.pop("_settings"))
        super().__setstate__(state)
        self._set_up_checkpoints()
        opt = self._view()
        make_codes_readable(opt, self._engine.params(opt))

    def _is_count(self, group: Mapping[str, Any]) -> bool:
        """Whether the group's `step` is a peer's count of steps, and not somebody's option."""
        return "step" in group and "step" not in self.defaults and FAMILY_KEY not in group

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        """The options in a checkpoint's group, ours or the peer's, without what we keep for each weight."""
        return {key: x for key, x in group.items() if key != "step"} if self._is_count(group) else group

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """A weight's state in our layout. It comes in ours, or in the peer's with the peer's group."""
        return {"step": group["step"], **state} if self._is_count(group) else state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        """Rearranges a group and its weights' decoded states, in place, as the peer keeps them.

        `settings` are the options of the whole optimizer, such as `max_grad_norm`.
        """


def _complete_state_dict(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    opt, request = optimizer._view(), distributed.current_request()
    params = optimizer._engine.params(opt)
    if saved.keys() >= {"state", "param_groups"}:
        if request is not None and request.loading and request.whole:
            return distributed.blank_template(params, saved, request)
        saving.complete(opt, params, request, saved)
    return saved


def shards_state(optimizer: Persistent) -> bool:
    return optimizer._engine.settings.shard_state is not None


@contextlib.contextmanager
def saving_whole(optimizer: Persistent, keep: bool) -> Iterator[None]:
    """Every rank enters. On those that `keep` it, `state_dict()` then has all that `shard_state` splits."""
    with contextlib.ExitStack() as stack:
        if shards_state(optimizer):
            whole = gathered(optimizer.state_dict(), keep)
            stack.enter_context(optimizer.register_state_dict_post_hook(lambda *_: whole))
        yield


def ask_for_stored_state(optimizers: Iterable[Persistent], template: Any, metadata: Any) -> None:
    """Makes a template for `dcp.load` ask for the state that the folder holds of these optimizers."""
    for optimizer in optimizers:
        opt = optimizer._view()
        templates.ask_for_stored_state(opt, optimizer._engine.params(opt), template, metadata)
