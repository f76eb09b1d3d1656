"""AdamW with its moments kept for a low-rank projection of the gradient: GaLore and APOLLO."""

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_betas, is_stack, labelled, one_of
from ..rule import (
    MOMENTS,
    Opaque,
    Options,
    Slot,
    State,
    Value,
    Weight,
    call,
    debias,
    masked,
    maximum,
    moments,
    norm,
    optional,
    scaled,
    sqrt,
    total,
)
from . import projection
from .projection import Projection, side_of
from .signatures import Betas

Group = Mapping[str, Any]
_SIDES = ("projector_left", "projector_right")
_GROWTH = 1.01  # the most that APOLLO's update may grow in a step
_TINY = 1e-8  # keeps APOLLO's quotients of norms finite


def _zeros(name: str, read: Callable[[Group], Projection], shape: tuple[int, ...], group: Group) -> Any:
    shapes = read(group).shapes(shape)
    return torch.zeros(shapes[name]) if name in shapes else None


def _low_rank_slots(read: Callable[[Group], Projection]) -> dict[str, Slot]:
    return {name: Opaque(functools.partial(_zeros, name, read)) for name in (*MOMENTS, *_SIDES)}


def _matrix_shape(shape: Sequence[int], group: Group) -> Sequence[int]:
    return shape[-2:] if is_stack(group.get("matrix_view", "flatten"), shape) else shape


def _check_whole(group: Group, name: str, least: int = 1) -> None:
    value = group[name]
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= float(value) < 2**63
        or value % 1
    ):
        raise ValueError(f"Invalid {name}: {value!r}. It must be a whole number, at least {least}")


def _full_rank(g: Value, state: State, h: Options) -> Value:
    m, v = moments(g, state, *h.betas)
    return m / (sqrt(v) + (h.eps * sqrt(debias(h.betas[1], state)) if optional(h, "correct_eps") else h.eps))


def _eps(state: State, h: Options) -> list[Any]:
    """The same ε for a call: the arguments of `projection.normalized` after the moments."""
    return [h.eps, h.betas[1] if optional(h, "correct_eps") else 0, state.step]


def _moved(
    w: Weight, g: Value, state: State, h: Options, direction: Value, scale: Value | float = 1
) -> Value:
    """The step, and then the decay."""
    correction = sqrt(debias(h.betas[1], state)) / debias(h.betas[0], state) if h.correct_bias else 1
    update, shrink = masked(w, g, h, h.lr * correction * scale * direction, h.lr * h.weight_decay)
    return (w - update) - scaled(shrink, w - update)


def _renew(state: State, h: Options, choose: Callable[..., Any], *args: Any) -> None:
    state.projector_left, state.projector_right = call(
        choose, state.projector_left, state.projector_right, *args, results=2, every=h.update_proj_gap
    )


def _matrices_of(projector: Any, low: Sequence[int]) -> dict[str, Tensor]:
    """Those in a peer's projector object. Only the shapes tell on which side one is."""
    matrix = projector.ortho_matrix
    if not isinstance(matrix, Tensor):
        return dict(zip(_SIDES, matrix, strict=True))
    fits_left, fits_right = matrix.shape[1] == low[0], matrix.shape[0] == low[1]
    if fits_left and fits_right:  # only with a square weight
        fits_left = side_of(projector.proj_type, (1, 1)) == "left"
    return {"projector_left" if fits_left else "projector_right": matrix}


class LowRankAdamW(
    Optimizer, peer_keys=("update_proj_gap", "projector"), non_negative=("weight_decay", "eps")
):
    """What the two classes share: groups with a `rank`, and the peers' projector objects."""

    matrix_view = "flatten"
    slots = MOMENTS
    _rank_slots: ClassVar[Mapping[str, Slot]]
    _rank_defaults: ClassVar[Mapping[str, Any]]  # those of Hugging Face's Trainer

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "rank" in param_group:
            param_group.update({**self._rank_defaults, **param_group})
        super().add_param_group(param_group)

    def slots_for(self, group: Group) -> Mapping[str, Slot]:
        return self._rank_slots if "rank" in group else self.slots

    def flags_for(self, shape: tuple[int, ...], group: Group) -> Mapping[str, Hashable]:
        return {"projection": Projection.of(group) if "rank" in group else None}

    def rule_name(self, group: Group) -> str:
        return f"{type(self).__name__}, rank {group['rank']}" if "rank" in group else "AdamW"

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_betas(group)
        one_of("correct_eps", group.get("correct_eps", False), (False, True))
        if "rank" not in group:
            if unused := sorted(self._rank_defaults.keys() & group.keys() - {"scale"}):
                raise ValueError(f"a parameter group has {unused}, but no 'rank'")
            return
        _check_whole(group, "rank")
        _check_whole(group, "update_proj_gap")
        one_of("proj_type", group["proj_type"], projection.PROJ_TYPES)
        if not isinstance(group["scale"], Real | Tensor) or not 0 <= float(group["scale"]) < math.inf:
            raise ValueError(f"Invalid scale: {group['scale']!r}. It must be a number, at least 0")

    def check_weight(self, param: Tensor, group: Group, label: str) -> None:
        if "rank" in group and param.ndim < 2:
            raise ValueError(
                f"{label} is no matrix, so it has no low-rank projection. Put it in a group without 'rank', "
                "as fusestep.low_rank_groups does"
            )

    def state_from_peer(self, state: dict[str, Any], group: Group) -> dict[str, Any]:
        ours = {key: x for key, x in state.items() if key != "projector"}
        if "projector" in state:
            ours |= _matrices_of(state["projector"], state["exp_avg"].shape)
        return super().state_from_peer(ours, group)

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint for the peer's class. It holds that package's projector objects, and so imports it."""
        return self._with_projectors(super().torch_state_dict())

    def _with_projectors(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Completes a checkpoint for the peer, in place. It needs the weights, which `to_peer` lacks."""
        for index, (param, number, _) in enumerate(labelled(self.param_groups)):
            group, state = saved["param_groups"][number], saved["state"].get(index, {})
            if "step" in state:
                state["step"] = int(state["step"])
            if matrices := [
                state.pop(name).to(param.device, param.dtype) for name in _SIDES if name in state
            ]:
                options = {name: group[name] for name in ("rank", "update_proj_gap", "scale", "proj_type")}
                state["projector"] = self._peers_projector(group)(**options)
                state["projector"].ortho_matrix = matrices if len(matrices) > 1 else matrices[0]
        return saved

    def _peers_projector(self, group: Group) -> Any:
        raise NotImplementedError


def _galore_moments(m: Tensor, v: Tensor, g: Tensor, sides: list[Tensor | None], betas: Betas) -> Any:
    return projection.averaged(m, v, projection.projected(g, *sides), betas)


def _galore_direction(
    m: Tensor, v: Tensor, sides: list[Tensor | None], eps: list[Any], out: Tensor
) -> Tensor:
    left, right = sides
    return projection.projected_back(projection.normalized(m, v, *eps), left, right, out)


class GaLoreAdamW(LowRankAdamW, family="GaLoreAdamW"):
    """GaLore: full fine-tuning with Adam's moments kept for a low-rank projection of the gradient.

    It replaces `galore_torch.GaLoreAdamW`. From Zhao et al., 2024, "GaLore: Memory-Efficient LLM Training by
    Gradient Low-Rank Projection" (arXiv:2403.03507).

        R = PᵀG;  m ← β1·m + (1 − β1)R;  v ← β2·v + (1 − β2)R²
        w ← (1 − lr·λ)(w − lr·c·α·P(m / (√v + ε))),  with c = √(1 − β2^t) / (1 − β1^t)

    P holds the gradient's first `rank` singular vectors on its shorter side, and α is the group's `scale`. A
    group without `rank` takes the same step with no P and no α. [fusestep.low_rank_groups][] describes a
    group's keys.

    Args:
        params: Parameter groups, such as those of [fusestep.low_rank_groups][]. Only a group with a `rank` is
            projected.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of R and R².
        eps: ε, which is added to the uncorrected √v.
        weight_decay: λ, the decoupled weight decay.
        correct_bias: False makes c 1.
        no_deprecation_warning: Has no effect.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.GaLoreAdamW(fusestep.low_rank_groups(model, rank=8), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    _rank_slots = _low_rank_slots(Projection.of)
    _rank_defaults = {"update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias)
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        if h.projection is None:
            return _moved(w, g, state, h, _full_rank(g, state, h))
        _renew(state, h, projection.singular_vectors, g)
        sides = [state.projector_left, state.projector_right]
        state.exp_avg, state.exp_avg_sq = call(
            _galore_moments, state.exp_avg, state.exp_avg_sq, g, sides, h.betas, results=2
        )
        direction = call(_galore_direction, state.exp_avg, state.exp_avg_sq, sides, _eps(state, h), out=True)
        return _moved(w, g, state, h, direction, h.scale)

    def _peers_projector(self, group: Group) -> Any:
        return importlib.import_module("galore_torch.galore_projector").GaLoreProjector


def _first_seed(index: int, proj_seed: int | None) -> int:
    return index + 1 if proj_seed is None else int(proj_seed)


def _random_vectors(
    left: Tensor | None, right: Tensor | None, step: int, gap: int, indices: list[int], proj_seed: int | None
) -> list[Tensor | None]:
    seeds = [
        projection.seed_after(_first_seed(index, proj_seed), (step - 1) // int(gap)) for index in indices
    ]
    return [
        None if left is None else projection.gaussians(left, seeds, rank=left.shape[2]),
        None if right is None else projection.gaussians(right, seeds, rank=right.shape[1]),
    ]


def _apollo_factors(
    m: Tensor, v: Tensor, g: Tensor, sides: list[Tensor | None], betas: Betas, eps: list[Any], per: str
) -> tuple[Tensor, ...]:
    """The new moments, and by how much Adam scales each channel of the projected gradient."""
    low = projection.projected(g, *sides)
    m, v = projection.averaged(m, v, low, betas)
    dims = {"row": (2,), "column": (1,), "matrix": (1, 2)}[per]
    # These sums of squares are several times faster than torch's norms down the columns.
    after, before = (
        x.mul_(x).sum(dims, keepdim=True).sqrt() for x in (projection.normalized(m, v, *eps), low)
    )
    return m, v, after / (before + _TINY)


class APOLLOAdamW(LowRankAdamW, family="APOLLOAdamW", peer_keys=("scale_type",)):
    """APOLLO: full fine-tuning with little state, which scales each channel as Adam would.

    It replaces `apollo_torch.APOLLOAdamW`. From Zhu et al., 2024, "APOLLO: SGD-like Memory, AdamW-level
    Performance" (arXiv:2412.05270).

        R = PᵀG;  m ← β1·m + (1 − β1)R;  v ← β2·v + (1 − β2)R²;  U = G·‖m / (√v + ε)‖ / ‖R‖
        w ← (1 − lr·λ)(w − lr·c·√α·U),  with c = √(1 − β2^t) / (1 − β1^t)

    P is Gaussian ÷ √rank, and α is the group's `scale`. The norms are those of each channel, and ‖U‖ may grow
    by 1% a step at most. A group without `rank` takes AdamW's step. [fusestep.low_rank_groups][] describes a
    group's keys.

    Args:
        params: Parameter groups, such as those of [fusestep.low_rank_groups][]. Only a group with a `rank` is
            projected.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of R and R².
        eps: ε, which is added to the uncorrected √v.
        weight_decay: λ, the decoupled weight decay.
        correct_bias: False makes c 1.
        scale_front: Applies √α before the limit on growth, and not after it.
        disable_nl: Lifts that limit.
        no_deprecation_warning: Has no effect.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.APOLLOAdamW(fusestep.low_rank_groups(model, rank=8), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    _rank_slots = _low_rank_slots(Projection.of_apollo) | {
        "scaled_grad": Slot(per="tensor", init=math.inf)  # the last ‖U‖
    }
    _rank_defaults = GaLoreAdamW._rank_defaults | {"scale": 1.0, "proj": "random", "scale_type": "channel"}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            correct_bias=correct_bias,
            scale_front=scale_front,
            disable_nl=disable_nl,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        if h.projection is None:
            return _moved(w, g, state, h, _full_rank(g, state, h))
        if h.proj == "svd":
            _renew(state, h, projection.singular_vectors, g)
        else:
            _renew(
                state, h, _random_vectors, state.step, h.update_proj_gap, w.index, optional(h, "proj_seed")
            )
        sides, per = [state.projector_left, state.projector_right], h.channel
        state.exp_avg, state.exp_avg_sq, factor = call(
            _apollo_factors,
            state.exp_avg,
            state.exp_avg_sq,
            g,
            sides,
            h.betas,
            _eps(state, h),
            per,
            results=3,
            per=per,
        )
        if not h.disable_nl:
            size = sqrt(total((factor * norm(g, per)) ** 2)) * (sqrt(h.scale) if h.scale_front else 1)
            excess = maximum(size / (state.scaled_grad + _TINY) / _GROWTH, 1)
            state.scaled_grad, factor = size / excess, factor / excess
        return _moved(w, g, state, h, g, sqrt(h.scale) * factor)

    def flags_for(self, shape: tuple[int, ...], group: Group) -> Mapping[str, Hashable]:
        channel = "matrix"
        if "rank" in group and group["scale_type"] == "channel":
            channel = "column" if side_of("std", _matrix_shape(shape, group)) == "left" else "row"
        return {**super().flags_for(shape, group), "channel": channel}

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if "rank" in group:
            one_of("proj", group["proj"], ("random", "svd"))
            one_of("scale_type", group["scale_type"], ("channel", "tensor"))
            one_of("proj_type", group["proj_type"], ("std", "reverse_std", "left", "right"))
            if group.get("proj_seed") is not None:
                _check_whole(group, "proj_seed", least=0)

    def check_weight(self, param: Tensor, group: Group, label: str) -> None:
        super().check_weight(param, group, label)
        if "rank" in group and group["scale_type"] == "channel":
            shape = _matrix_shape(param.shape, group)
            if side_of(group["proj_type"], shape) != side_of("std", shape):
                raise ValueError(
                    f"proj_type={group['proj_type']!r} projects the channels of {label} away. "
                    "Use proj_type='std', or scale_type='tensor'"
                )

    def state_from_peer(self, state: dict[str, Any], group: Group) -> dict[str, Any]:
        return super().state_from_peer({key: x for key, x in state.items() if key != "seed"}, group)

    def _with_projectors(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = super()._with_projectors(saved)
        for group in saved["param_groups"]:
            for index in group["params"]:  # the peer needs a seed also for a weight that has yet to step
                state = saved["state"].setdefault(index, {})
                state["seed"] = _first_seed(index, group.get("proj_seed"))
                if "projector" in state and group["proj"] == "random":
                    renewals = math.ceil(state["step"] / group["update_proj_gap"])
                    state["projector"].seed = projection.seed_after(state["seed"], renewals)
        return saved

    def _peers_projector(self, group: Group) -> Any:
        if group["proj"] == "svd":
            return importlib.import_module("apollo_torch.svd_projector").GaLoreProjector
        return importlib.import_module("apollo_torch.random_projector").GradientProjector
