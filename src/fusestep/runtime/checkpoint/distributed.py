"""Works with `get_state_dict` and `set_state_dict` of torch.distributed.checkpoint.

They assume that an optimizer has the same keys in every run, and only dtypes that collectives carry. This
file makes up for that, so that the rest of loading sees an ordinary checkpoint.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..params import Param
from ..ranks.shards import local
from ..weights.definition import StateDict

_PLACEHOLDER = "fusestep_placeholder"
_LOW_BITS = "weight_master32"


class Request(NamedTuple):
    """What one of those functions is doing."""

    loading: bool
    whole: bool  # gathering whole tensors, or loading them
    broadcast: bool
    flat: bool
    strict: bool
    with_model: bool  # whether this rank's call handles the model's weights too
    names: Mapping[Tensor, set[str]]  # of the model's weights; a tied one has several
    given: Mapping[str, Any]  # the state dict to load

    @property
    def by_template(self) -> bool:
        """Whether the state has come through `dcp.load`, which fills in a template and ignores other keys."""
        return self.strict and not self.whole


def current_request() -> Request | None:
    if (call := _torch.distributed_checkpoint_call()) is None:
        return None
    options = call.options
    return Request(
        loading=call.given is not None,
        whole=options.full_state_dict or call.asks_for_template,
        broadcast=options.broadcast_from_rank0,
        flat=options.flatten_optimizer_state_dict,
        strict=options.strict,
        with_model=call.with_model,
        names=call.names,
        given=call.given or {},
    )


# Saving.


def carriable(state: StateDict) -> StateDict:
    """Widens the int16 low bits, which neither gloo nor NCCL carries."""
    return state | {_LOW_BITS: state[_LOW_BITS].to(torch.int32)} if _LOW_BITS in state else state


# Loading whole tensors, with `full_state_dict=True`.


def blank_template(params: Sequence[Param], saved: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """What `state_dict()` answers while torch loads whole tensors.

    torch merges that answer into the checkpoint, so it holds none of our values. torch does need one tensor
    in it, to learn the device, and without a broadcast also the key of each of the checkpoint's scalars.
    """
    if request.flat:
        raise ValueError(
            "torch cannot load an optimizer with both full_state_dict and flatten_optimizer_state_dict. Give "
            "every rank the whole flattened state, and load it with flatten_optimizer_state_dict alone"
        )
    given = {} if request.broadcast else request.given
    states: dict[int, StateDict] = {}
    names: list[set[str]] = [set() for _ in saved["param_groups"]]
    for param in params:
        names[param.group] |= request.names[param.tensor]
        for name in request.names[param.tensor] & given.get("state", {}).keys():
            if param.tensor.requires_grad:
                states[param.index] = _scalars(given["state"][name])
    for param in params[:1]:
        states.setdefault(param.index, {})[_PLACEHOLDER] = torch.zeros(1, device=local(param.tensor).device)
    groups = []
    for own, own_names in zip(saved["param_groups"], names, strict=True):
        options: dict[str, Any] = {}
        for group in given.get("param_groups", ()):
            if own_names.intersection(group["params"]) or not (own_names or group["params"]):
                options |= _scalars(group)
        groups.append(options | {"params": own["params"]})
    return {"state": states, "param_groups": groups}


def _scalars(tree: Any) -> Any:
    """The same dicts and lists, without the tensors that have dimensions."""
    if isinstance(tree, Mapping):
        return {key: _scalars(x) for key, x in tree.items() if not getattr(x, "ndim", 0)}
    if isinstance(tree, list | tuple):
        return [_scalars(x) for x in tree if not getattr(x, "ndim", 0)]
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


def _mapped(value: Any, change: Callable[[Any], Any], kind: type) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(x, change, kind) for key, x in value.items()}
    return change(value) if isinstance(value, kind) else value


def _from_rank_0(saved: Mapping[str, Any], device: torch.device, request: Request) -> dict[str, Any]:
    with_model = [False] * dist.get_world_size()
    dist.all_gather_object(with_model, request.with_model)
    if any(with_model) != all(with_model):
        raise ValueError(
            "set_state_dict skips the model on ranks that give it no weights, so rank 0 would wait for them "
            "for good. Call set_model_state_dict and set_optimizer_state_dict instead"
        )
    states = _mapped(saved["state"], lambda x: _Pending(x, device) if x.ndim else x.cpu(), Tensor)
    own = {"state": states, "param_groups": saved["param_groups"]}
    sent = [own]
    dist.broadcast_object_list(sent, src=0)
    return own if dist.get_rank() == 0 else sent[0]


# Loading in any way.


def received(saved: dict[str, Any], request: Request) -> dict[str, Any]:
    """The checkpoint, from what `set_state_dict` passes to `load_state_dict`."""
    states = [each for each in saved.get("state", {}).values() if isinstance(each, dict)]
    placeholders = [each.pop(_PLACEHOLDER) for each in states if _PLACEHOLDER in each]
    saved = _with_what_torch_drops(saved, request.given)
    if request.broadcast and placeholders:
        return _from_rank_0(saved, placeholders[0].device, request)
    return saved


def unflattened(flat: Mapping[Any, Any]) -> dict[str, dict[str, dict[str, Any]]]:
    """The keys "state.NAME.KEY" and "param_groups.NAME.KEY", as two dicts by the weights' names."""
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for path, value in flat.items():
        section, _, rest = str(path).partition(".")
        name, _, key = rest.rpartition(".")
        if section in sections and name:
            sections[section].setdefault(name, {})[key] = value
    return sections


def _with_what_torch_drops(saved: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """torch drops the state of frozen weights, and of a flattened checkpoint each key that we lack now."""
    if not given or not saved.keys() >= {"state", "param_groups"}:
        return saved
    flat = "state" not in given
    given = unflattened(given) if flat else given
    states, groups = dict(saved["state"]), []
    for group in saved["param_groups"]:
        names = [name for name in group["params"] if isinstance(name, str)]
        for name in given["state"].keys() & names:
            if flat or not states.get(name):
                states[name] = {**given["state"][name], **states.get(name, {})}
        groups.append(given["param_groups"].get(names[0], {}) | group if flat and names else group)
    return saved | {"state": states, "param_groups": groups}


def without_blanks(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Unflattening goes by the new optimizer's keys, and has an empty dict for each that the files lack."""
    return {key: x for key, x in entries.items() if not isinstance(x, dict) or x}


def fetched(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """With the tensors that rank 0 has yet to broadcast, if any. Every rank makes this call."""
    result: dict[Any, Any] = _mapped(state, _Pending.fetch, _Pending)
    return result


def as_saved(state: Any, param: Param) -> StateDict:
    """One weight's state as `state_dict()` had it, whatever Distributed Checkpoint has done to it since."""
    if not isinstance(state, Mapping):
        raise ValueError(f"the checkpoint's state for {param.label} is a {type(state).__name__}")
    state = fetched(state)
    result = without_blanks(state) or state  # nothing but blanks is a damaged state, not an absent one
    low_bits = result.get(_LOW_BITS)
    if isinstance(low_bits, Tensor) and low_bits.dtype == torch.int32:
        result[_LOW_BITS] = low_bits.to(torch.int16)
        if not torch.equal(local(result[_LOW_BITS]).to(torch.int32), local(low_bits)):
            raise ValueError(f"the checkpoint's {_LOW_BITS!r} for {param.label} does not fit 16 bits")
    return result
