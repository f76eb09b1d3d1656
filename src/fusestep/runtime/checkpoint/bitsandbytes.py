"""Translates the options and state of bitsandbytes' 8-bit and 32-bit optimizers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..options import FAMILY_KEY
from ..params import Param
from ..weights.chunks import Lazy
from ..weights.definition import Group, StateDict

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK = 256
_KEYS = ("state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2", "unorm_vec", "gnorm_vec")
_OPTIONS = ("betas", "eps", "alpha", "t_alpha", "t_beta3")


def _adam(group: Group) -> dict[str, Any]:
    return {"betas": tuple(group["betas"]), "eps": group["eps"]}


def _ademamix(group: Group) -> dict[str, Any]:
    if group.get("t_alpha") != group.get("t_beta3"):
        raise ValueError(
            "bitsandbytes' t_alpha and t_beta3 differ, and AdEMAMix has one t_alpha_beta3 for both"
        )
    schedule = group.get("t_alpha") or None
    return _adam(group) | dict(alpha=group["alpha"], t_alpha_beta3=schedule, weight_decouple=True)


def _momentum(group: Group) -> dict[str, Any]:
    return {"momentum": group["betas"][0], "dampening": 0, "nesterov": False}


class _Layout(NamedTuple):
    first: tuple[str, ...]  # our slots for its `state1`
    second: str | None
    options: Callable[[Group], dict[str, Any]]
    counts: bool = True


# What its kernels do: Adam's decay is always decoupled, and they ignore dampening and RMSprop's momentum.
_LAYOUTS = {
    "Adam": _Layout(
        ("exp_avg",), "exp_avg_sq", lambda g: _adam(g) | dict(decoupled_weight_decay=True, amsgrad=False)
    ),
    "Lamb": _Layout(("exp_avg",), "exp_avg_sq", _adam),
    "AdEMAMix": _Layout(("exp_avg", "exp_avg_slow"), "exp_avg_sq", _ademamix),
    "SGD": _Layout(("momentum_buffer",), None, _momentum, counts=False),
    "Lars": _Layout(("momentum_buffer",), None, _momentum, counts=False),
    "Lion": _Layout(("exp_avg",), None, lambda g: {"betas": tuple(g["betas"])}, counts=False),
    "RMSprop": _Layout(
        ("square_avg",), None, lambda g: dict(alpha=g["betas"][0], eps=g["eps"], momentum=0, centered=False)
    ),
    "Adagrad": _Layout(("sum",), None, lambda g: dict(eps=g["eps"], lr_decay=0)),
}


def _flat(state: Mapping[str, Any]) -> StateDict:
    return {**{key: x for key, x in state.items() if key != _NESTED}, **state.get(_NESTED, {})}


def _writer(group: Group, state: StateDict, defaults: Group) -> str:
    """Its checkpoints name no class, and all have the same options."""
    betas, by_norm = group["betas"], "unorm_vec" in state
    if "state2" in state:
        return "AdEMAMix" if len(betas) == 3 else "Lamb" if by_norm else "Adam"
    if group["eps"]:
        return "RMSprop" if betas[0] else "Adagrad"
    # SGD keeps its dampening where Lion has its second beta. Only an SGD that was given one has `betas`.
    dampened = defaults[FAMILY_KEY] == "SGD" and tuple(defaults.get("betas", ()))[1:] == (betas[1],)
    return "Lion" if betas[1] and not dampened else "Lars" if by_norm else "SGD"


def _decoded(codes: Tensor, table: Tensor | None, scales: Tensor | None, label: str) -> Tensor | Lazy:
    """A code picks a value from the table, times the scale of its block."""
    if codes.dtype != torch.uint8:
        return codes
    if table is None or scales is None or scales.numel() != -(-codes.numel() // _BLOCK):
        raise ValueError(f"bitsandbytes' state for {label} has no scale for each block of {_BLOCK} codes")
    if (
        table.shape != (256,)
        or not table.is_floating_point()
        or any(x.is_meta for x in (codes, table, scales))
    ):
        raise ValueError(f"bitsandbytes' state for {label} has no value for each of its 256 codes")
    values, factors = table.to(codes.device), scales.to(codes.device, table.dtype).flatten()
    width = math.prod(codes.shape[1:])

    def read_rows(start: int, stop: int) -> Tensor:
        rows = torch.atleast_1d(codes)[start:stop]
        block, offset = divmod(start * width, _BLOCK)
        own = factors[block : -(-stop * width // _BLOCK)].repeat_interleave(_BLOCK)[offset:][: rows.numel()]
        return values.index_select(0, rows.flatten().int()).mul_(own).view(rows.shape)

    return Lazy(tuple(codes.shape), table.dtype, read_rows) if codes.ndim else read_rows(0, 1)[0]


class Reader(NamedTuple):
    layout: _Layout

    def group(self, saved: Group, own: Group) -> dict[str, Any]:
        """An optimizer that stands in for one of bitsandbytes' has its options too, and keeps them."""
        kept = {key: x for key, x in saved.items() if key not in _OPTIONS or key in own}
        return kept | self.layout.options(saved)

    def state(self, saved: Mapping[str, Any], param: Param) -> StateDict:
        state, layout = _flat(saved), self.layout
        result = {key: x for key, x in state.items() if key not in _KEYS and (layout.counts or key != "step")}
        codes, scales = state["state1"], state.get("absmax1")
        for i, name in enumerate(layout.first):
            own = (
                (codes, scales)
                if len(layout.first) == 1
                else (codes[i], None if scales is None else scales[i])
            )
            result[name] = _decoded(own[0], state.get("qmap1"), own[1], param.label)
        if layout.second:
            result[layout.second] = _decoded(
                state["state2"], state.get("qmap2"), state.get("absmax2"), param.label
            )
        return result


def our_options(family: str, group: Group) -> dict[str, Any]:
    """What the options in one of bitsandbytes' groups are called here, apart from the rate and the decay."""
    return _LAYOUTS[family].options(group)


def their_state(family: str, state: StateDict) -> StateDict:
    """Our decoded state in the layout of bitsandbytes' 32-bit classes."""
    layout, rest = _LAYOUTS[family], dict(state)
    first = [rest.pop(name) for name in layout.first]
    result = {"state1": (torch.stack(first) if len(first) > 1 else first[0]).float().contiguous()}
    if layout.second:
        result["state2"] = rest.pop(layout.second).float().contiguous()
    # Where we keep no count, it only asks whether a step is the first.
    return rest | result | {"step": int(rest["step"]) if layout.counts else 1}


def reader(saved: Mapping[str, Any], defaults: Group) -> Reader | None:
    """None if bitsandbytes has not written the checkpoint."""
    family = defaults[FAMILY_KEY]
    for group in saved["param_groups"]:
        states = (saved["state"].get(key) for key in group["params"])
        state = _flat(next((each for each in states if each and isinstance(each, Mapping)), {}))
        if "state1" in state and group.keys() >= {"betas", "eps"} and "fusestep_version" not in group:
            if (writer := _writer(group, state, defaults)) != family:
                raise ValueError(
                    f"the checkpoint is another optimizer's: bitsandbytes' {writer}, not {family}"
                )
            return Reader(_LAYOUTS[family])
    return None
