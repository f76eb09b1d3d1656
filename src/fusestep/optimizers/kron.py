"""Preconditioned SGD with a Kronecker product of triangular factors."""

import functools
import math
import threading
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, labelled, one_of
from ..rule import (
    Opaque,
    Options,
    Slot,
    State,
    Value,
    Weight,
    call,
    debias,
    descend,
    ema,
    from_group,
    minimum,
    rms,
    scaled,
    uniform,
)
from .corrected_decay import decay_rate, peak_lr
from .kron_factors import fitted, preconditioned

Schedule = Callable[[int], float | Tensor]
_MOST_SIDES = 13
_PROBABILITY = "preconditioner_update_probability"
_SAVING_MODES = (None, "one_diag", "smart_one_diag", "all_diag")
_EXTENDING = threading.Lock()


def _annealed(steps_done: int) -> float:
    """1 for 500 steps, and then falling, to 0.03 after about 4,000."""
    return min(1, max(0.03, math.exp((500 - steps_done) / 1000)))


@functools.lru_cache(maxsize=16)
def _counters(schedule: Schedule) -> "array[int]":
    """For each step count that has been asked for so far, the steps since the last fit."""
    return array("I", [0])


def _steps_since_fit(probability: float | Schedule | None, step: int) -> int:
    """A fit is due after 1 / probability steps. It follows from the count, so no step waits for a GPU."""
    if not (probability is None or callable(probability)):
        return step % math.ceil(1 / float(probability)) if probability else step
    schedule = probability or _annealed
    with _EXTENDING:
        counters = _counters(schedule)
        while len(counters) <= step:
            counter, chance = counters[-1] + 1, schedule(len(counters) - 1)
            counters.append(0 if chance > 0 and counter >= 1 / chance else counter)
    return counters[step]


def _fits_in(group: Mapping[str, Any]) -> Callable[[int], bool]:
    _check_probability(probability := group[_PROBABILITY])
    return lambda step: _steps_since_fit(probability, step) == 0


def _check_probability(value: Any) -> None:
    if isinstance(value, str) or not (
        isinstance(value, Hashable) if callable(value) else value is None or 0 <= value <= 1
    ):
        raise ValueError(
            f"Invalid {_PROBABILITY}: {value!r}. It must be from 0 to 1, a hashable function of the step, "
            "or None"
        )


def _sides(shape: Sequence[int], group: Mapping[str, Any]) -> list[int]:
    """A weight's sizes, after `flatten`."""
    if not group["flatten"]:
        return list(shape)
    start, end = (int(group[f"flatten_{name}_dim"]) for name in ("start", "end"))
    start, end = max(0, start + len(shape)) if start < 0 else start, end + len(shape) if end < 0 else end
    if start >= min(end, len(shape)):
        return list(shape)
    return [*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]]


def _is_diagonal(side: int, sizes: list[int], group: Mapping[str, Any]) -> bool:
    size, mode = sizes[side], group["memory_save_mode"]
    if size == 1 or size > group["max_size_triangular"] or len(sizes) < group["min_ndim_triangular"]:
        return True
    if mode == "one_diag":  # the last of the longest sides
        return size == max(sizes) and size not in sizes[side + 1 :]
    if mode == "smart_one_diag":
        return len(sizes) > 1 and size == max(sizes) and sizes.count(size) == 1
    return bool(mode == "all_diag")


def _start(side: int, shape: tuple[int, ...], group: Mapping[str, Any]) -> Tensor | None:
    sizes = _sides(shape, group)
    if side >= max(1, len(sizes)):
        return None
    scale: float = float(group["precond_init_scale"]) ** (1 / max(1, len(sizes)))
    if not sizes or _is_diagonal(side, sizes, group):
        return torch.full(sizes[side : side + 1], scale)
    return torch.eye(sizes[side]) * scale


def _decay_factor(like: Tensor, seeds: Sequence[int]) -> Tensor:
    # The bits are inverted so that this is not the probe's first draw again.
    return 2 * uniform(like.new_empty(len(like), 1, 1), [~seed for seed in seeds])


class Kron(
    Optimizer,
    family="Kron",
    peer_always_has=("precond_lr",),
    non_negative=("weight_decay", "precond_lr", "max_size_triangular", "min_ndim_triangular"),
    finite=("precond_lr", "precond_init_scale"),
):
    """PSGD Kron, which learns a Kronecker-factored preconditioner that whitens the momentum.

    It replaces `timm.optim.Kron`. From Li, 2018, "Preconditioned Stochastic Gradient Descent"
    (arXiv:1512.04202).

    For a matrix, with one Q for each side:

        m ← μm + (1 − μ)g;  u = Q₀ᵀQ₀·m̂·Q₁ᵀQ₁;  w ← w − lr·(u·min(1, 1.1 / RMS(u)) + λw)

    In some steps the factors are first fitted, against a Gaussian probe V that comes from `seed`:

        A = Q₀·m̂·Q₁ᵀ;  B = Q₀⁻ᵀ·V·Q₁⁻¹;  Q₀ ← Q₀ − η·triu(AAᵀ − BBᵀ)·Q₀ / ‖AAᵀ + BBᵀ‖, and Q₁ likewise

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: μ, the momentum factor.
        weight_decay: λ, the weight decay.
        preconditioner_update_probability: The share of the steps that fit, or a function that gives it from
            the number of steps done, and nothing else. By default it falls from 1 to 0.03 after step 500.
        max_size_triangular: A longer side has a diagonal Q.
        min_ndim_triangular: A weight of fewer dimensions has diagonal Qs.
        memory_save_mode: More diagonal Qs. `"one_diag"` is for the longest side, `"smart_one_diag"` for a
            side that is longer than all others, and `"all_diag"` for all.
        momentum_into_precond_update: If False, the fit takes g for m̂.
        precond_lr: η, the learning rate of the factors.
        precond_init_scale: The product of the Qs starts as this multiple of the identity.
        mu_dtype: A 16-bit type selects the `state_format` of that type, unless one is given.
        precond_dtype: Has no effect. The Qs are fp32, or fp64 for such weights.
        decoupled_decay: Multiplies w by 1 − lr·λ, which only rounds otherwise.
        corrected_weight_decay: With `decoupled_decay`, scales λ by lr over the constructor's lr.
        flatten: Takes the dimensions from `flatten_start_dim` to `flatten_end_dim` as one side.
        flatten_start_dim: The first of those.
        flatten_end_dim: The last of those.
        stochastic_weight_decay: Multiplies λ by a number from 0 to 2, drawn for each weight and step.
        deterministic: Has no effect. Every run resumes exactly.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Kron(model.parameters(), lr=3e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    matrix_view = "flatten"
    slots = {
        "momentum_buffer": Slot("signed", narrowest="int8", flush=True),
        **{f"Q_{side}": Opaque(functools.partial(_start, side)) for side in range(_MOST_SIDES)},
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        preconditioner_update_probability: Schedule | float | None = None,
        max_size_triangular: int = 2048,
        min_ndim_triangular: int = 2,
        memory_save_mode: Literal["one_diag", "smart_one_diag", "all_diag"] | None = None,
        momentum_into_precond_update: bool = True,
        precond_lr: float = 0.1,
        precond_init_scale: float = 1.0,
        mu_dtype: torch.dtype | None = None,
        precond_dtype: torch.dtype | None = None,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        flatten: bool = False,
        flatten_start_dim: int = 2,
        flatten_end_dim: int = -1,
        stochastic_weight_decay: bool = False,
        deterministic: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        one_of("deterministic", deterministic, (False, True))
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            preconditioner_update_probability=preconditioner_update_probability,
            max_size_triangular=max_size_triangular,
            min_ndim_triangular=min_ndim_triangular,
            memory_save_mode=memory_save_mode,
            momentum_into_precond_update=momentum_into_precond_update,
            precond_lr=precond_lr,
            precond_init_scale=precond_init_scale,
            mu_dtype=mu_dtype,
            precond_dtype=precond_dtype,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            flatten=flatten,
            flatten_start_dim=flatten_start_dim,
            flatten_end_dim=flatten_end_dim,
            stochastic_weight_decay=stochastic_weight_decay,
        )
        if mu_dtype in (torch.bfloat16, torch.float16):
            options.setdefault("state_format", "bf16" if mu_dtype == torch.bfloat16 else "scaled_fp16")
        super().__init__(params, defaults, **options)
        for param, group, label in labelled(self.param_groups):
            if not torch.nn.parameter.is_lazy(param):
                self.check_weight(param, self.param_groups[group], label)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        state.momentum_buffer = ema(state.momentum_buffer, g, h.momentum)
        m = state.momentum_buffer / debias(h.momentum, state)
        names = [f"Q_{side}" for side in range(h.sides)]
        old, sample = [getattr(state, name) for name in names], m if h.momentum_into_precond_update else g
        new = call(fitted, old, sample, w.seed, h.precond_lr, results=len(old), every=from_group(_fits_in))
        for name, q in zip(names, new, strict=True):
            setattr(state, name, q)
        update = call(preconditioned, m, [getattr(state, name) for name in names])
        update = update * minimum(1, 1.1 / (rms(update) + 1e-8))
        weight_decay: Value = h.weight_decay
        if h.stochastic_weight_decay:
            weight_decay = weight_decay * call(_decay_factor, m, w.seed, per="matrix")
        if h.decoupled_decay:
            return descend(w, g, h, h.lr * update, shrink=decay_rate(h) * weight_decay)
        return descend(w, g, h, h.lr * (update + scaled(weight_decay, w)))

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        return {"sides": min(max(1, len(_sides(shape, group))), _MOST_SIDES)}

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        _check_probability(group[_PROBABILITY])
        one_of("memory_save_mode", group["memory_save_mode"], _SAVING_MODES)
        one_of("matrix_view", group.get("matrix_view", "flatten"), ("flatten",))
        for name in ("mu_dtype", "precond_dtype"):
            one_of(name, group[name], (None, torch.float16, torch.bfloat16, torch.float32, torch.float64))
        for name in ("flatten_start_dim", "flatten_end_dim"):
            if isinstance(group[name], str) or group[name] % 1 != 0:
                raise ValueError(f"Invalid {name}: {group[name]!r}. It must be a whole number")
        if isinstance(group["momentum"], str) or not 0 <= group["momentum"] < 1:
            raise ValueError(f"Invalid momentum: {group['momentum']!r}. It must be from 0 to below 1")
        if isinstance(scale := group["precond_init_scale"], str) or not scale > 0:
            raise ValueError(f"Invalid precond_init_scale: {scale!r}. It must be positive")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if param.is_complex():
            raise RuntimeError(f"Kron does not support complex parameters, such as {label}")
        if len(_sides(param.shape, group)) > _MOST_SIDES:
            raise ValueError(f"Kron takes up to {_MOST_SIDES} dimensions, and {label} has more. Use flatten")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our checkpoint or timm's. With `flatten`, timm's momentum lacks its weight's shape."""
        if isinstance(state_dict, Mapping) and isinstance(states := state_dict.get("state"), Mapping):
            states = dict(states)
            for index, param in enumerate(p for group in self.param_groups for p in group["params"]):
                if isinstance(state := states.get(index), dict) and "Q" in state:
                    m = state.get("momentum_buffer")
                    if isinstance(m, Tensor) and m.ndim < param.ndim and m.numel() == param.numel():
                        states[index] = state | {"momentum_buffer": m.reshape(param.shape)}
            state_dict = {**state_dict, "state": states}
        super().load_state_dict(state_dict)

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        ours = {key: x for key, x in state.items() if key not in ("Q", "update_counter")}
        return ours | {f"Q_{side}": q for side, q in enumerate(state.get("Q", ()))}

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            step, momentum = int(state["step"]), state["momentum_buffer"]
            sizes = _sides(momentum.shape, group)
            state.update(
                step=step,
                update_counter=_steps_since_fit(group[_PROBABILITY], step),
                momentum_buffer=momentum if len(sizes) == momentum.ndim else momentum.reshape(sizes),
                Q=[state.pop(f"Q_{side}", momentum.new_empty(0)) for side in range(max(1, len(sizes)))],
            )
