"""Replacements for classes whose options or state differ from ours in name or layout."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..extend import count_in_group
from ..optimizers.adaptive import Adagrad, start_sums
from ..optimizers.low_rank import LowRankAdamW
from ..optimizers.prodigy_plus import ProdigyPlusScheduleFree
from ..runtime.integration import FAMILY_KEY, bitsandbytes, outside_compiled_graphs
from .replacement import Replacement

# People pick low-bit classes to save memory, so 16-bit weights keep no extra bits either.
NARROW = {
    8: {"state_format": "int8", "weight_format": "stochastic"},
    4: {"state_format": "int4", "weight_format": "stochastic"},
}
LOW_RANK = {"weight_format": "stochastic"}  # likewise
_HALVES = (torch.float16, torch.bfloat16)


class TorchAdagrad(Replacement):
    """torch's Adagrad has its state from the start."""

    def _start(self) -> None:
        super()._start()
        assert isinstance(self, Adagrad)
        start_sums(self)

    def _original_state(
        self, state: dict[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        if state or "sum" not in self.state.get(param, ()):
            return state
        return {"step": torch.zeros((), device="cpu"), "sum": self.state[param]["sum"].clone()}


class WideState(Replacement):
    """The original keeps fp32 state for 16-bit weights."""

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        return values * max(4, param.dtype.itemsize)


class Estimating(Replacement):
    """Prodigy and D-Adaptation read some options from the first group only."""

    def _check_surroundings(self) -> None:
        super()._check_surroundings()
        for name in ("betas", "beta3", "decouple", "use_bias_correction", "d0", "d_coef", "growth_rate"):
            if any(group.get(name) != self.param_groups[0].get(name) for group in self.param_groups):
                raise ValueError(f"its groups differ in {name}, of which it reads only the first's")


class ProdigyPlus(Replacement):
    """prodigy-plus-schedule-free. Its `set_train_mode` would move the weights without their low bits."""

    def set_train_mode(self, train: bool) -> None:
        assert isinstance(self, ProdigyPlusScheduleFree)
        (self.train if train else self.eval)()

    def _check_surroundings(self) -> None:
        super()._check_surroundings()
        assert isinstance(self, ProdigyPlusScheduleFree)
        self.check_shared_estimate()

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        return (values - 2 * param.numel()) * param.dtype.itemsize + 2 * 2 * param.numel() / 11  # s and p0


class LowRank(Replacement):
    """galore-torch and apollo-torch keep a projector object in the state."""

    def _for_original(self, saved: dict[str, Any]) -> dict[str, Any]:
        assert isinstance(self, LowRankAdamW)
        return super()._for_original(self._with_projectors(saved))


class ScheduleFree(Replacement):
    """schedulefree keeps its counts in the groups, where programs read them. Our rules never do."""

    def _start(self) -> None:
        super()._start()
        self._show_counts()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.update(k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if isinstance(self, Replacement):
            self._show_counts()

    def _show_counts(self) -> None:
        for group in self.param_groups:
            self.to_peer(group, [dict(self.state[p]) for p in group["params"] if self.state.get(p)], {})
            group["scheduled_lr"] = _scheduled_lr(group) if group["k"] else 0.0

    @outside_compiled_graphs
    def _step(self) -> None:
        super()._step()
        for group in self.param_groups if isinstance(self, Replacement) else ():
            group["k"] += 1
            rate = group["scheduled_lr"] = _scheduled_lr(group)
            group["lr_max"] = max(rate, group["lr_max"])
            group["weight_sum"] += group["k"] ** group["r"] * group["lr_max"] ** group["weight_lr_power"]


def _scheduled_lr(group: Mapping[str, Any]) -> Any:
    step = group["k"]
    if "silent_sgd_phase" not in group:
        return group["lr"] * min(1, step / max(group["warmup_steps"], 1))
    beta2 = group["betas"][1]
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / (1 - beta2**step)
    if rho <= 4:
        return group["lr"] * (not group["silent_sgd_phase"])
    return group["lr"] * math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


class _Translated(Replacement):
    """Its groups keep the original's options, and `_derived` gives ours from them."""

    def _set_up(self, groups: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
        theirs = self._call.defaults
        groups = [theirs | group for group in groups]
        super()._set_up([group | self._derived(group) for group in groups], options)
        self.defaults = theirs | self.defaults

    def _our_arguments(self, groups: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        theirs, takes = self._call.defaults, inspect.signature(self._ours).parameters
        ours = {"lr": theirs["lr"], "weight_decay": theirs["weight_decay"], **self._derived(theirs)}
        return {name: x for name, x in ours.items() if name in takes}, {}


class Bitsandbytes(_Translated):
    """Its kernels ignore `amsgrad`, `dampening`, `nesterov` and RMSprop's `momentum`, and so does ours."""

    _understood = ("optim_bits", "min_8bit_size", "is_paged", "t_alpha", "t_beta3")
    args: Any  # where the original keeps `optim_bits` and `min_8bit_size`
    is_paged: bool

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"args": self.args}

    @property
    def _family(self) -> str:
        return str(self._ours.__name__.removesuffix("W"))

    def _derived(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return bitsandbytes.our_options(self._family, group)

    def _our_arguments(self, groups: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.args.optim_bits not in (8, 32):
            raise ValueError(f"ours does not take optim_bits={self.args.optim_bits}")
        defaults, given = super()._our_arguments(groups)
        paged = {"offload_state": True} if self.is_paged else {}
        return defaults | NARROW.get(self.args.optim_bits, {}) | paged, given

    def to_peer(self, *_: Any) -> None:
        """Our class's peer is another package's, so `_original_state` does it all."""

    def _overrides(self, param: Tensor) -> dict[str, Any]:
        """What the program has told `GlobalOptimManager` about a weight: by place, by id or by module."""
        manager = sys.modules["bitsandbytes.optim"].GlobalOptimManager.get_instance()
        found: dict[str, Any] = {}
        for (group, index), config in manager.index2config.items():
            held = self.param_groups[group]["params"] if group < len(self.param_groups) else ()
            if index < len(held) and held[index] is param:
                found |= config
        found |= manager.pid2config.get(id(param), {})
        for module, name, config in manager.module_weight_config_triple:
            if getattr(module, name) is param:
                found = dict(config)
        return found

    def _is_8bit(self, param: Tensor) -> bool:
        config = vars(self.args) | self._overrides(param)
        return bool(config["optim_bits"] == 8 and param.numel() >= config["min_8bit_size"])

    def _state_format_of(self, param: Tensor, group: Mapping[str, Any]) -> Any:
        if self._is_8bit(param):
            widest = group["state_format"] == "fp32" and "state_format" not in self._call.chosen
            return "int8" if widest and self.args.optim_bits == 32 else group["state_format"]
        exempt = self.args.optim_bits == 8 or "optim_bits" in self._overrides(param)
        return "fp32" if exempt else group["state_format"]

    def _check_surroundings(self) -> None:
        super()._check_surroundings()
        for param in (param for group in self.param_groups for param in group["params"]):
            if others := sorted(self._overrides(param).keys() - {"optim_bits", "min_8bit_size"}):
                raise ValueError(f"GlobalOptimManager sets {others} for single weights")

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        return values * (1 + 4 / 256 if self._is_8bit(param) else 4)

    def _original_state(
        self, state: dict[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not state.keys() - {"step"}:
            return state
        state = bitsandbytes.their_state(self._family, state)
        if self._is_8bit(param):
            functional = sys.modules["bitsandbytes.functional"]
            for number in [each for each in "12" if f"state{each}" in state]:
                values = state[f"state{number}"]
                table = functional.create_dynamic_map(signed=number == "1").to(values.device)
                parts = values.unbind() if values.ndim > param.ndim else [values]  # AdEMAMix has two in one
                coded = [functional.quantize_blockwise(x, code=table, blocksize=256) for x in parts]
                state[f"state{number}"] = torch.stack([codes for codes, _ in coded]).view(values.shape)
                state[f"absmax{number}"] = torch.stack([scales.absmax for _, scales in coded]).squeeze(0)
                state[f"qmap{number}"] = table
        return state


class Torchao(Replacement):
    """Its rate is a tensor, which programs fill in place."""

    _understood = ("block_size", "bf16_stochastic_round")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if not isinstance(param_group["lr"], Tensor):
            param_group["lr"] = torch.tensor(param_group["lr"], dtype=torch.float32)

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        block = int((self._call.signature_defaults | self._call.arguments)["block_size"])
        if param.numel() < 4096 or param.numel() % block:
            return values * param.dtype.itemsize
        return values * ((0.5 if self._implied["state_format"] == "int4" else 1) + 4 / block)

    def _original_state(
        self, state: dict[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        for name in state.keys() & self.slots.keys():
            state[name] = self._original._new_buffer(self, param, name == "exp_avg").copy_(state[name])
        return state | {"step": state["step"].float()} if state else state


def _has_kahan_sum(param: Tensor, group: Mapping[str, Any]) -> bool:
    return param.dtype in _HALVES and group["kahan_sum"] is not False


class KahanSums(Replacement):
    """optimi keeps a Kahan sum beside a 16-bit weight."""

    def _original_bytes(self, param: Tensor, group: Mapping[str, Any], values: int) -> float:
        return (values + _has_kahan_sum(param, group) * param.numel()) * param.dtype.itemsize

    def _original_state(
        self, state: dict[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        if state and not _has_kahan_sum(param, group):
            state["kahan_comp"] = param.new_zeros(1) if group["triton"] else None  # its kernels need a tensor
        elif state and state.get("kahan_comp") is None:
            state["kahan_comp"] = torch.zeros_like(param)
        return state


class Optimi(_Translated, KahanSums, peer_low_bits="kahan_comp"):
    """optimi's Adam, AdamW and Lion. Its Adam keeps the moments after bias correction."""

    _understood = ("decouple_wd", "max_lr", "kahan_sum", "triton")

    def _derived(self, group: Mapping[str, Any]) -> dict[str, Any]:
        if group["decouple_lr"]:
            raise ValueError("ours does not take decouple_lr=True")
        ours = {"betas": (group["beta1"], group["beta2"])}
        return (
            ours | {"eps": group["eps"], "decoupled_weight_decay": group["decouple_wd"]}
            if "eps" in group
            else ours
        )

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        if FAMILY_KEY in group or "beta1" not in group:
            return super().state_from_peer(state, group)
        state = super().state_from_peer({key: x for key, x in state.items() if key != "kahan_comp"}, group)
        return state | {name: state[name].float() * x for name, x in _corrections(state, group).items()}

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state.update({name: state[name] / x for name, x in _corrections(state, group).items()})
        if "eps" in group:
            count_in_group(group, states)
            group["step"] = torch.tensor(group["step"], dtype=torch.int32, device="cpu")
        group["setup"] = bool(states)
        if group["kahan_sum"] is None and any(
            p.dtype in _HALVES for g in self.param_groups for p in g["params"]
        ):
            group["kahan_sum"] = True  # as the original sets it when it meets a 16-bit weight


def _corrections(state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, float]:
    if "exp_avg_sq" not in state:
        return {}
    step = int(state["step"])
    return {"exp_avg": 1 - group["beta1"] ** step, "exp_avg_sq": 1 - group["beta2"] ** step}


class LionPytorch(Replacement):
    _understood = ("use_triton",)
