"""The methods that save, load and pickle an optimizer, and what trainers need around them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _torch
from ..formats.state import BLOCK_FORMATS
from .checkpoint import distributed, folders, loading, pieces, saving, templates, versions
from .checkpoint.layout import Translation
from .checkpoint.pieces import gathered_state_dict as gathered_state_dict
from .engine import Engine
from .options import FAMILY_KEY
from .weights.coded_state import CodedState
from .weights.definition import OptimizerView
from .weights.install import make_codes_readable
from .weights.master import awaits_the_weight

_ALL_PEER_KEYS: set[str] = set()
# The optimizers that have handed out a state dict, the latest last, and what those called their weights.
_NAMES: weakref.WeakKeyDictionary[Persistent, dict[str, Tensor]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Permissions:
    per_rank: bool = False


class Persistent(_torch.OptimizerBase):
    """The part of `fusestep.Optimizer` that deals with checkpoints."""

    # Trainers such as Lightning wrap an optimizer in a subclass that forwards unknown attributes. So all
    # that changes is inside these objects, and no attribute is assigned after construction.
    _engine: Engine
    _permissions: _Permissions
    __peer_always_has: ClassVar[tuple[str, ...]] = ()
    __peer_low_bits: ClassVar[str | None] = None

    def __init_subclass__(
        cls,
        *,
        peer_keys: Iterable[str] = (),
        peer_always_has: Iterable[str] = (),
        peer_low_bits: str | None = None,
        **others: Any,
    ) -> None:
        """Takes the class keywords that describe the peer's checkpoints, which name no class.

        Args:
            peer_keys: options and slots that mark the peer's checkpoints. A class that lacks one of them
                refuses a checkpoint that has it.
            peer_always_has: options without which a checkpoint is not the peer's. They mark it too.
            peer_low_bits: the key under which the peer keeps what rounding has taken from a 16-bit weight,
                as a Kahan sum does.
        """
        super().__init_subclass__(**others)
        if peer_always_has := tuple(peer_always_has):
            cls.__peer_always_has = peer_always_has
        if peer_low_bits:
            cls.__peer_low_bits = peer_low_bits
        _ALL_PEER_KEYS.update(peer_keys, cls.__peer_always_has)

    def _view(self) -> OptimizerView:
        raise NotImplementedError

    def _check_options(self, group: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _set_up_checkpoints(self) -> None:
        self._permissions = _Permissions()
        self.register_state_dict_post_hook(_complete_state_dict, prepend=True)  # before users' hooks see it
        if any(group["state_format"] in BLOCK_FORMATS for group in self.param_groups):
            self.state.default_factory = CodedState

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, in the formats that the state is stored in. It loads with `weights_only=True`.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
            >>> torch.save(optimizer.state_dict(), "optimizer.pt")
        """
        self._engine.check_between_steps("state_dict()")
        self._engine.refuse_inside_ema_weights("state_dict()")
        self._engine.end_single_steps(self._view())
        return super().state_dict()

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint for the class that this one replaces, such as torch's, with the state decoded to fp32.

        Under `shard_state` every rank makes this call, and gets the whole state on its CPU.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters(), state_format="int8")
            >>> loss_fn(model(x), y).backward()
            >>> optimizer.step()
            >>> torch.optim.AdamW(model.parameters()).load_state_dict(optimizer.torch_state_dict())
        """
        opt = self._view()
        with _allowing_pieces(self):
            saved = saving.for_peer(opt, self._engine.params(opt), self._translation(), self.state_dict())
        return pieces.unpicklable(saved) if _must_guard(self, saved["state"]) else saved

    def allow_per_rank_checkpoints(self) -> None:
        """Says that every rank saves and loads a `state_dict()` of its own.

        Under FSDP2 or `shard_state` that holds only the rank's shards. Without this call, saving it raises,
        since most programs save only on rank 0.

        Examples:
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> optimizer.allow_per_rank_checkpoints()
        """
        self._permissions.per_rank = True

    def _translation(self) -> Translation:
        return Translation(
            self._check_options,
            self.group_from_peer,
            self.to_peer,
            self.__peer_always_has,
            self.__peer_low_bits,
            _ALL_PEER_KEYS,
        )

    @_torch.outside_compiled_graphs
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint, converted to this optimizer's formats.

        Options that the checkpoint lacks stay as they are, and a refused checkpoint changes nothing. Its
        tensors keep their values, but may share memory with the state until one of the two is written. All
        ranks load a sharded checkpoint together.

        Args:
            state_dict: From `state_dict()` of this class, of the class that it replaces, or of bitsandbytes'
                or torchao's 8-bit one.

        Examples:
            >>> saved = torch.optim.AdamW(model.parameters(), lr=3e-4).state_dict()
            >>> optimizer = fusestep.AdamW(model.parameters(), state_format="int8")
            >>> optimizer.load_state_dict(saved)
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict() takes a dict, not a {type(state_dict).__name__}")
        self._engine.refuse_inside_ema_weights("load_state_dict()")
        state_dict = dict(state_dict)
        if (request := distributed.current_request()) is not None:
            state_dict = distributed.received(state_dict, request)
        for before in _torch.load_hooks(self, "pre"):
            replacement = before(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        with self._engine.lock:
            opt = self._view()
            # The load frees the checkpoint's memory, unless that is the live state of another optimizer.
            others = [each for each in list(_NAMES) if each.state is not opt.state]
            states = [state for each in others for state in each.state.values() if isinstance(state, dict)]
            in_use = {id(x) for state in states for x in state.values()}
            params = self._engine.params(opt)
            loading.load(opt, params, self._translation(), state_dict, request, in_use)
            if any(awaits_the_weight(x.tensor, opt.state.get(x.tensor, {})) for x in params):
                self._engine.forget_plans()
            self._engine.forget_step()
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
            model: The one whose weights this optimizer has. Their names find their state.
            folder: As `dcp.save` has written it, with the result of `get_state_dict`.
            key: The key under which that result was saved: `"app.optimizer"` for a nested one, or `""` for
                none.
            process_group: As for `dcp.load`. All of its ranks make this call.

        Examples:
            >>> import torch.distributed.checkpoint as dcp
            >>> from torch.distributed.checkpoint.state_dict import get_state_dict
            >>> optimizer = fusestep.AdamW(model.parameters())
            >>> _ = dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id="saved")
            >>> optimizer.load_distributed_checkpoint(model, "saved")
        """
        opt = self._view()
        params = self._engine.params(opt)
        saved = folders.read_folder(opt, params, model, folder, key, process_group)
        if _torch.load_hooks(self, "pre"):  # they may edit the checkpoint
            saved["state"] = {name: dict(state) for name, state in saved["state"].items()}
        self.load_state_dict(saved)

    def __getstate__(self) -> dict[str, Any]:
        self._engine.check_between_steps("a copy of the optimizer")
        self._engine.refuse_inside_ema_weights("a copy of the optimizer")
        state = super().__getstate__() | {"_settings": self._engine.settings}
        if _must_guard(self, self.state):
            state["_pieces"] = pieces.Unpicklable()
        elif self._permissions.per_rank:
            state["_per_rank"] = True
        return state | {"state": defaultdict(dict, self.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_settings" not in state:  # a trainer is replacing the state or the groups
            return super().__setstate__(state)
        versions.migrate_pickle(state)
        self._engine = Engine(state.pop("_settings"))
        per_rank = state.pop("_per_rank", False)
        state.pop("_pieces", None)
        super().__setstate__(state)
        self._set_up_checkpoints()
        self._permissions.per_rank = per_rank
        opt = self._view()
        make_codes_readable(opt, self._engine.params(opt))

    def _is_count(self, group: Mapping[str, Any]) -> bool:
        """Whether the group's `step` is a peer's count of steps, and not somebody's option."""
        return "step" in group and "step" not in self.defaults and FAMILY_KEY not in group

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        """For subclasses: a checkpoint's group in this class's layout, without what is kept for each weight.

        Args:
            group: From a checkpoint of this class, or of its *peer*: the class that it replaces.
        """
        return {key: x for key, x in group.items() if key != "step"} if self._is_count(group) else group

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """For subclasses: a weight's state in this class's layout.

        Args:
            state: In this class's layout, or in that of the class that it replaces.
            group: The weight's group, as the checkpoint has it.
        """
        return {"step": group["step"], **state} if self._is_count(group) else state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        """For subclasses: rearranges a checkpoint in place, as the class that this one replaces keeps it.

        Args:
            group: One of its parameter groups.
            states: The decoded states of that group's weights.
            settings: The options of the whole optimizer, such as `max_grad_norm`.
        """


def _complete_state_dict(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    # An optimizer that has gone back to another library's class still has this hook.
    if not isinstance(optimizer, Persistent) or not saved.keys() >= {"state", "param_groups"}:
        return saved
    opt, request = optimizer._view(), distributed.current_request()
    params = optimizer._engine.params(opt)
    if request is not None and request.loading and request.whole:
        return distributed.blank_template(params, saved, request)
    saving.complete(opt, params, request, saved)

    if request is None:
        names = {str(param.index): param.tensor for param in params}
    else:
        names = {name: param.tensor for param in params for name in request.names.get(param.tensor, ())}
    _NAMES[optimizer] = _NAMES.pop(optimizer, {}) | names
    if "torch.distributed.checkpoint" in sys.modules:  # this state dict may become a template
        templates.fit_templates(_owners)

    return pieces.unpicklable(saved) if request is None and _must_guard(optimizer, saved["state"]) else saved


def _owners() -> templates.Owners:
    owners = defaultdict(list)
    for optimizer, names in list(_NAMES.items()):
        opt = optimizer._view()
        params = {param.tensor: param for param in optimizer._engine.params(opt)}
        for name, tensor in names.items():
            if tensor in params:
                owners[name].append((opt, params[tensor]))
    return dict(owners)


def _must_guard(optimizer: Persistent, states: Any) -> bool:
    return not optimizer._permissions.per_rank and pieces.holds_pieces(states)


@contextlib.contextmanager
def _allowing_pieces(optimizer: Persistent) -> Iterator[None]:
    before, optimizer._permissions.per_rank = optimizer._permissions.per_rank, True
    try:
        yield
    finally:
        optimizer._permissions.per_rank = before


def peer_state_dict(optimizer: Persistent) -> dict[str, Any]:
    """`torch_state_dict()` without the hooks of `state_dict()`, so that it can be made in mid-load."""
    opt = optimizer._view()
    params = optimizer._engine.params(opt)
    indices = {param.tensor: param.index for param in params}
    groups = [
        group
        | {name: float(group[name]) for name in opt.definition.shared_slots}
        | {"params": [indices[tensor] for tensor in group["params"]]}
        for group in opt.groups
    ]
    return saving.for_peer(opt, params, optimizer._translation(), {"param_groups": groups})


def forget(optimizer: Persistent) -> None:
    """Before an optimizer goes back to another library's class."""
    _NAMES.pop(optimizer, None)


def shards_state(optimizer: Persistent) -> bool:
    return optimizer._engine.settings.shard_state is not None


@contextlib.contextmanager
def saving_whole(optimizer: Persistent, keep: bool) -> Iterator[None]:
    """Every rank enters. On those that `keep` it, `state_dict()` then has all that `shard_state` splits."""
    with contextlib.ExitStack() as stack:
        if shards_state(optimizer):
            stack.enter_context(_allowing_pieces(optimizer))
            whole = pieces.gathered(optimizer.state_dict(), keep)
            stack.enter_context(optimizer.register_state_dict_post_hook(lambda *_: whole))
        yield
