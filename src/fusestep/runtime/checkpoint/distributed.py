"""Works with `get_state_dict` and `set_state_dict` of torch.distributed.checkpoint.

They assume that every optimizer has the same keys in every run, and dtypes that collectives carry. They
tell an optimizer nothing, so it looks up the stack for their public functions and their `options`.
"""

import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..params import Param
from ..ranks.shards import local
from ..weights.definition import StateDict
from ..weights.plan import Plan
from ..weights.state import stored_codecs

_MODULE = "torch.distributed.checkpoint.state_dict"
_GETTERS = ("get_state_dict", "get_optimizer_state_dict")
_SETTERS = ("set_state_dict", "set_optimizer_state_dict")
_PLACEHOLDER = "fusestep_placeholder"
_UNSET = object()
_LOW_BITS = "weight_master32"


class Request(NamedTuple):
    """What one of those functions is doing."""

    loading: bool
    whole: bool  # gathering whole tensors, or loading them
    broadcast: bool
    flat: bool
    strict: bool
    given: Mapping[str, Any]  # the state dict to load

    @property
    def by_template(self) -> bool:
        """Whether the state has come through `dcp.load`, which fills in a template and ignores other keys."""
        return self.strict and not self.whole


def current_request() -> Request | None:
    if _MODULE not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == _MODULE and name in (*_GETTERS, *_SETTERS):
            options = frame.f_locals.get("options") or sys.modules[_MODULE].StateDictOptions()
            whole, broadcast = options.full_state_dict, options.broadcast_from_rank0
            return Request(
                name in _SETTERS,
                whole,
                broadcast,
                options.flatten_optimizer_state_dict,
                options.strict,
                frame.f_locals.get("optim_state_dict") or {},
            )
    return None


def carriable(state: StateDict) -> StateDict:
    """Neither gloo nor NCCL carries int16."""
    return state | {_LOW_BITS: state[_LOW_BITS].to(torch.int32)} if _LOW_BITS in state else state


def _blank(trees: Sequence[Any]) -> Any:
    """One tree with every branch that any of these has, and nothing in its leaves."""
    if mappings := [each for each in trees if isinstance(each, Mapping)]:
        keys = {key: None for each in mappings for key, x in each.items() if not getattr(x, "ndim", 0)}
        return {key: _blank([each[key] for each in mappings if key in each]) for key in keys}
    if lists := [each for each in trees if isinstance(each, list | tuple)]:
        return [_blank([each[i] for each in lists if i < len(each)]) for i in range(max(map(len, lists)))]
    return _UNSET


def blank_template(params: Sequence[Param], saved: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """torch merges our state dict into a whole one that it loads, so we give it no values to merge.

    It needs one tensor, to learn the device. Without a broadcast it also needs every scalar's key.
    """
    if request.flat:
        raise ValueError(
            "torch cannot load an optimizer with both full_state_dict and flatten_optimizer_state_dict. Give "
            "every rank the whole flattened state, and load it with flatten_optimizer_state_dict alone"
        )
    source = {} if request.broadcast else request.given
    state, given = _blank([{}, *source.get("state", {}).values()]), source.get("param_groups", [])
    groups = [
        _blank([{}, *(given[i : i + 1] if len(given) == len(saved["param_groups"]) else given)])
        | {"params": own["params"]}
        for i, own in enumerate(saved["param_groups"])
    ]
    trainable = [param for param in params if param.tensor.requires_grad]
    states = {param.index: dict(state) for param in trainable}
    for param in trainable[:1]:
        states[param.index][_PLACEHOLDER] = torch.zeros(1, device=local(param.tensor).device)
    return {"state": states, "param_groups": groups}


def _filled(tree: Any) -> Any:
    """Without what the template has left blank."""
    if isinstance(tree, dict) and tree:
        return {key: kept for key, x in tree.items() if (kept := _filled(x)) is not _UNSET} or _UNSET
    if isinstance(tree, list) and tree:
        return [kept for x in tree if (kept := _filled(x)) is not _UNSET] or _UNSET
    return tree


class _Pending:
    """A tensor that rank 0 has yet to broadcast. Whole tensors come one weight at a time, to save memory."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._tensor: Tensor | None = tensor
        self._shape, self._dtype, self._device_type = tensor.shape, tensor.dtype, device.type

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensor": None}

    def fetch(self) -> Tensor:
        carried = f"{self._device_type}:" in dist.get_backend_config()
        device = self._device_type if carried else dist.get_backend_config().partition(":")[0]
        whole = torch.empty(self._shape, dtype=self._dtype, device=device)
        if self._tensor is not None:
            whole.copy_(self._tensor)
        dist.broadcast(whole.view(-1).view(torch.uint8), src=0)
        return whole


def _mapped(value: Any, change: Any, kind: type) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(x, change, kind) for key, x in value.items()}
    return change(value) if isinstance(value, kind) else value


def received(saved: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """The whole checkpoint without our template. With a broadcast, only rank 0 has been given it."""
    filled = _filled(dict(saved))
    states, groups = filled.get("state", {}), filled["param_groups"]
    marks = [x.pop(_PLACEHOLDER) for x in states.values() if isinstance(x, dict) and _PLACEHOLDER in x]
    if not (request.broadcast and marks):
        return {"state": states, "param_groups": groups}
    states = _mapped(states, lambda x: _Pending(x, marks[0].device) if x.ndim else x.cpu(), Tensor)
    own = {"state": states, "param_groups": groups}
    sent = [own]
    dist.broadcast_object_list(sent, src=0)
    return own if dist.get_rank() == 0 else sent[0]


def fetched(state: Mapping[str, Any]) -> StateDict:
    result: StateDict = _mapped(state, _Pending.fetch, _Pending)
    return result


def as_stored(plan: Plan, state: StateDict, param: Param) -> StateDict:
    """Undoes `carriable`, and drops what unflattening has made up for a slot that a user has read."""
    invented = {key for key, x in state.items() if isinstance(x, dict) and not x and key in plan.own_keys}
    rest = {key: x for key, x in state.items() if key not in invented}
    stored = {name for name, codec in plan.codecs.items() if stored_codecs(plan, codec, rest)}
    if lacking := sorted(invented - stored):
        raise ValueError(
            f"the flattened state for {param.label} lacks {lacking}: its format is another. "
            "optimizer.load_distributed_checkpoint() loads any"
        )
    low_bits = rest.get(_LOW_BITS)
    if isinstance(low_bits, Tensor) and low_bits.dtype == torch.int32:
        rest[_LOW_BITS] = low_bits.to(torch.int16)
        if not torch.equal(local(rest[_LOW_BITS]).to(torch.int32), local(low_bits)):
            raise ValueError(f"the checkpoint's {_LOW_BITS!r} for {param.label} does not fit 16 bits")
    return rest
