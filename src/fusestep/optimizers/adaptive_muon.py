"""Muon with a second moment of its orthogonalised update."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import Params, check_betas, count_in_group, is_stack, one_of
from ..rule import (
    MOMENTS,
    NewtonSchulz,
    Options,
    Slot,
    State,
    Value,
    Weight,
    adam_update,
    call,
    count,
    debias,
    decay,
    descend,
    ema_of_square,
    from_group,
    lerp,
    maximum,
    mean,
    moments,
    norm,
    sqrt,
)
from .muon import Coefficients, Method, MuonLike
from .signatures import Betas, OptionsAfterCapturable, OptionsAfterForeach

_ADAMW_OPTIONS = {"lr": "adamw_lr", "weight_decay": "adamw_wd", "eps": "adamw_eps"}


def _momentum(g: Value, state: State, h: Options) -> Value:
    b = state.momentum_buffer = lerp(state.momentum_buffer, g, 1 - h.momentum)
    return lerp(g, b, h.momentum) if h.nesterov else b


def _flattened(x: Tensor, iteration: NewtonSchulz) -> Tensor:
    return iteration(x.flatten(2)).reshape(x.shape)


class NorMuon(
    MuonLike,
    family="NorMuon",
    non_negative=("weight_decay", "eps", "adamw_lr", "adamw_wd", "adamw_eps"),
    finite=("adamw_lr", "adamw_wd"),
):
    """NorMuon: Muon with an adaptive step size for each row. The other weights get AdamW.

    It replaces `pytorch_optimizer.NorMuon`. From Li et al., 2025, "NorMuon: Making Muon more efficient and
    scalable" (arXiv:2510.05491).

        b ← μb + (1 − μ)g;  O = NS(b);  v ← β2·v + (1 − β2)·mean(O²) for each row
        U = O / (√v + ε);  w ← (1 − lr·λ)w − lr·s·U

    NS is the Newton-Schulz iteration, in bf16, which brings a matrix's singular values near 1. s gives U the
    size that `update_scale` asks for.

    Args:
        params: Parameter groups, such as those of [fusestep.muon_groups][], or matrices alone.
        lr: The learning rate of the matrices.
        momentum: μ, the momentum factor.
        beta2: β2, the decay rate of v.
        weight_decay: λ, the weight decay.
        weight_decouple: False adds λw to g instead of decaying w.
        nesterov: Orthogonalizes μb + (1 − μ)g in place of b.
        ns_steps: The number of Newton-Schulz iterations.
        ns_coeffs: The iteration's (a, b, c); a list of such triples, one for each iteration with the last
            repeated; or `"original"`, `"quintic"`, `"polar_express"` or `"polar_express_safer"`.
        update_scale: `"preserve_norm"` scales U to the norm of O, and then as Muon does. `"match_rms"` scales
            it to a root mean square of 0.2.
        use_adjusted_lr: With `"preserve_norm"`, scales an A×B matrix by 0.2·√max(A, B) and not by √max(1, A /
            B).
        adamw_lr: The learning rate of groups with `use_muon=False`.
        adamw_betas: Their betas.
        adamw_wd: Their weight decay.
        adamw_eps: Their epsilon.
        eps: ε, which keeps the denominator above zero.
        maximize: Maximizes the objective instead of minimizing it.
        foreach: Has no effect: the step is always fused.
        matrix_view: Whether a weight of more than two dimensions is the matrix `w.flatten(1)` (`"flatten"`),
            or a `"stack"` of matrices.
        ns_method: `"gram"` iterates on the smaller of XXᵀ and XᵀX, which takes fewer products unless X is
            square.
        use_muon: False runs AdamW. Set it for each group.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.NorMuon(fusestep.muon_groups(model), lr=2e-2, adamw_lr=3e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "momentum_buffer": Slot("signed", narrowest="int8", flush="eps"),
        "second_momentum_buffer": Slot("square", per="row", keepdim=True),
        **MOMENTS,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-2,
        momentum: float = 0.95,
        beta2: float = 0.95,
        weight_decay: float = 0.0,
        weight_decouple: bool = True,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coeffs: Coefficients = "original",
        update_scale: Literal["preserve_norm", "match_rms"] = "preserve_norm",
        use_adjusted_lr: bool = False,
        adamw_lr: float | Tensor = 3e-4,
        adamw_betas: Betas = (0.9, 0.95),
        adamw_wd: float = 0.0,
        adamw_eps: float = 1e-10,
        eps: float = 1e-10,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        matrix_view: Literal["flatten", "stack"] = "flatten",
        ns_method: Method = "plain",
        use_muon: bool = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            beta2=beta2,
            weight_decay=weight_decay,
            weight_decouple=weight_decouple,
            nesterov=nesterov,
            ns_steps=ns_steps,
            ns_coeffs=ns_coeffs,
            update_scale=update_scale,
            use_adjusted_lr=use_adjusted_lr,
            adamw_lr=adamw_lr,
            adamw_betas=adamw_betas,
            adamw_wd=adamw_wd,
            adamw_eps=adamw_eps,
            eps=eps,
            maximize=maximize,
            matrix_view=matrix_view,
            ns_method=ns_method,
            use_muon=use_muon,
        )
        super().__init__(params, defaults, foreach=foreach, **options)
        self.check_weights()

    @staticmethod
    def iteration(group: Mapping[str, Any]) -> NewtonSchulz:
        return NewtonSchulz(group["ns_coeffs"], group["ns_steps"], method=group["ns_method"])

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.weight_decouple)
        if not h.use_muon:
            m, v = moments(g, state, *h.betas)
            return descend(w, g, h, adam_update(m, v, state, h.lr, h.betas, h.eps), shrink=shrink)
        o = call(_flattened, _momentum(g, state, h), from_group(NorMuon.iteration), dtype=torch.bfloat16)
        # The norms of O and U both follow from the rows' means, which saves a pass over the matrix.
        rows, columns, squares = count(w, "column"), count(w, "row"), mean(o * o, "row")
        v = state.second_momentum_buffer = lerp(state.second_momentum_buffer, squares, 1 - h.beta2)
        rate = 1 / (sqrt(v) + h.eps)
        lengths = sqrt(squares * columns)
        if h.update_scale == "match_rms":
            wanted = 0.2 * sqrt(rows * columns)
        elif h.use_adjusted_lr:
            wanted = norm(lengths, "matrix") * 0.2 * sqrt(maximum(rows, columns))
        else:
            wanted = norm(lengths, "matrix") * sqrt(maximum(1, rows / columns))
        return descend(
            w, g, h, h.lr * wanted / (norm(lengths * rate, "matrix") + h.eps) * rate * o, shrink=shrink
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. One for AdamW takes the options that it lacks from the `adamw_` ones."""
        if isinstance(param_group, dict):
            if not param_group.get("use_muon", self.defaults["use_muon"]):
                for name, default in _ADAMW_OPTIONS.items():
                    param_group.setdefault(name, self.defaults[default])
            param_group.setdefault("betas", self.defaults["adamw_betas"])
        super().add_param_group(param_group)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, name="betas" if "betas" in group else "adamw_betas")
        one_of("update_scale", group["update_scale"], ("preserve_norm", "match_rms"))
        for name in ("momentum", "beta2"):
            if not 0 <= group[name] < 1:
                raise ValueError(f"Invalid {name}: {group[name]}. It must be at least 0 and below 1")

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        momentum, second = state.get("momentum_buffer"), state.get("second_momentum_buffer")
        if isinstance(momentum, Tensor) and isinstance(second, Tensor) and second.ndim < momentum.ndim:
            state = state | {"second_momentum_buffer": second.reshape(-1, *[1] * (momentum.ndim - 1))}
        return super().state_from_peer(state, group)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
        if isinstance(group["ns_coeffs"], list):  # the peer takes only tuples for triples
            group["ns_coeffs"] = [tuple(each) for each in self.iteration(group).coefficients]
        if not group["use_muon"]:
            return
        for state in states:
            if not is_stack(group["matrix_view"], state["momentum_buffer"].shape):
                state["second_momentum_buffer"] = state["second_momentum_buffer"].reshape(-1, 1)


def _as_timm(x: Tensor, iteration: NewtonSchulz, by_position: bool, safety: float, scale_eps: bool) -> Tensor:
    """With `by_position`, each position of a convolution's kernel is a matrix."""
    matrices = x.flatten(3).movedim(3, 1).flatten(0, 1) if by_position else x.flatten(2)
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) * safety
    _, rows, columns = matrices.shape
    norms = norms + iteration.eps * (columns / rows) ** 0.5 if scale_eps else norms.clamp(min=iteration.eps)
    result = iteration(matrices, norms)
    return (result.unflatten(0, (len(x), -1)).movedim(1, 3) if by_position else result).reshape(x.shape)


def _suits_muon(shape: tuple[int, ...]) -> bool:
    """timm's test: no side of the matrix is under 4, or over 128 times the other."""
    if len(shape) < 2 or shape[1] == 1:
        return False
    short, long = sorted((shape[0], math.prod(shape[1:])))
    return short >= 4 and long <= 128 * short


class AdaMuon(
    MuonLike,
    family="AdaMuon",
    non_negative=("weight_decay", "eps", "fallback_lr_scale"),
    finite=("fallback_lr_scale",),
):
    """AdaMuon: Muon with an adaptive step size for each element. The other weights get AdamW.

    It replaces `timm.optim.Muon(algo="adamuon")`. From Si et al., 2025, "AdaMuon: Adaptive Muon Optimizer"
    (arXiv:2507.11005).

        b ← μb + (1 − μ)g;  O = NS(b);  v ← β2·v + (1 − β2)O²;  w ← (1 − lr·λ)w − lr·s·O / (√v + ε)

    NS is the Newton-Schulz iteration, in bf16, which brings a matrix's singular values near 1. A group's
    `use_muon` or `use_fallback` says which weights go to AdamW instead. Without them, vectors and very thin
    matrices do.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        weight_decay: λ, the decoupled weight decay.
        momentum: μ, the momentum factor.
        nesterov: Uses Nesterov momentum, for the matrices and for AdamW.
        ns_steps: The number of Newton-Schulz iterations.
        ns_coefficients: The iteration's (a, b, c); a list of such triples, one for each iteration with the
            last repeated; or `"original"`, `"quintic"`, `"polar_express"` or `"polar_express_safer"`.
        eps: ε, also for AdamW and for the norm that a matrix is divided by before the iteration.
        safety_factor: Multiplies that norm.
        adjust_lr_fn: Picks s for an A×B matrix. `"match_rms_adamw"` gives the update a root mean square of
            0.2. `"rms_to_rms"` is √(A / B), `"rsqrt_in"` is 1 / √B, and None is 1; these three bias-correct
            v.
        conv_mode: A convolution's kernel is one matrix (`"flatten"`), or one for each position (`"batched"`).
        normalize_spatial: With `"batched"`, divides s by the root of the number of positions.
        adamw_lr: If set, `fallback_lr_scale` becomes this over lr.
        fallback_lr_scale: Multiplies lr for the weights that get AdamW.
        betas: AdamW's betas. The second is β2 too.
        algo: Must be `"adamuon"`.
        scale_eps: Adds ε·√(B / A) to the norm, instead of keeping the norm above ε.
        capturable: Has no effect: a CUDA graph can capture the step without it.
        verbose: Has no effect.
        matrix_view: Whether a weight of more than two dimensions is the matrix `w.flatten(1)` (`"flatten"`),
            or a `"stack"` of matrices.
        ns_method: `"gram"` iterates on the smaller of XXᵀ and XᵀX, which takes fewer products unless X is
            square.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.AdaMuon(fusestep.muon_groups(model), lr=1e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        # Orthogonalising amplifies rounding noise: int8 costs 0.4% of the loss in benchmarks/quality.py.
        "momentum_buffer": Slot("signed", narrowest="bf16", flush="eps"),
        **MOMENTS,
        "exp_avg_sq": replace(MOMENTS["exp_avg_sq"], narrowest="int8"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.02,
        weight_decay: float = 0,
        momentum: float = 0.95,
        nesterov: bool = False,
        ns_steps: int = 5,
        ns_coefficients: Coefficients = "quintic",
        eps: float = 1e-7,
        safety_factor: float = 1.0,
        adjust_lr_fn: Literal["match_rms_adamw", "rms_to_rms", "rsqrt_in"] | None = "match_rms_adamw",
        conv_mode: Literal["flatten", "batched"] = "flatten",
        normalize_spatial: bool = True,
        adamw_lr: float | None = None,
        fallback_lr_scale: float = 1.0,
        betas: Betas = (0.9, 0.95),
        algo: Literal["adamuon"] = "adamuon",
        scale_eps: bool = False,
        capturable: bool = False,
        verbose: bool = False,
        *,
        matrix_view: Literal["flatten", "stack"] = "flatten",
        ns_method: Method = "plain",
        **options: Unpack[OptionsAfterCapturable],
    ) -> None:
        if adamw_lr is not None and (isinstance(lr, Tensor) or lr == 0):
            raise ValueError("adamw_lr needs an lr that is a number above 0. Use fallback_lr_scale")
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            eps=eps,
            safety_factor=safety_factor,
            adjust_lr_fn=adjust_lr_fn,
            conv_mode=conv_mode,
            normalize_spatial=normalize_spatial,
            fallback_lr_scale=fallback_lr_scale if adamw_lr is None else adamw_lr / lr,
            betas=betas,
            algo=algo,
            scale_eps=scale_eps,
            verbose=verbose,
            matrix_view=matrix_view,
            ns_method=ns_method,
        )
        super().__init__(params, defaults, capturable=capturable, **options)
        self.check_weights()

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        if not h.is_matrix:
            lr = h.lr * h.fallback_lr_scale
            m, v = moments(g, state, *h.betas)
            m = lerp(m, g, 1 - h.betas[0]) if h.nesterov else m
            return descend(w, g, h, adam_update(m, v, state, lr, h.betas, h.eps), shrink=lr * h.weight_decay)
        options = from_group(AdaMuon.iteration), h.positions > 1, h.safety_factor, h.scale_eps
        o = call(_as_timm, _momentum(g, state, h), *options, dtype=torch.bfloat16)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, o, h.betas[1])
        rows, columns = count(w, "column"), count(w, "row") / h.positions
        if h.adjust_lr_fn == "match_rms_adamw":
            update = o / (sqrt(v) + h.eps)
            length = norm(update, "matrix" if h.is_stack else "tensor")
            scale = 0.2 * sqrt(count(w, "matrix")) / (length + h.eps)
        else:
            update = o / (sqrt(v / debias(h.betas[1], state)) + h.eps)
            scale = sqrt(
                (rows if h.adjust_lr_fn == "rms_to_rms" else 1 if h.adjust_lr_fn else columns) / columns
            )
        scale = scale * (h.positions**-0.5 if h.normalize_spatial else 1)
        return descend(w, g, h, h.lr * scale * update, shrink=h.lr * h.weight_decay)

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        stack = len(shape) > 2 and is_stack(group["matrix_view"], shape)
        suits = group.get("use_muon", _suits_muon(shape[-2:] if stack else shape))
        return {
            "is_matrix": bool(suits) and not group.get("use_fallback"),
            "is_stack": stack,
            "positions": max(1, math.prod(shape[2:])) if group["conv_mode"] == "batched" and not stack else 1,
        }

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)
        if group["algo"] != "adamuon":
            raise ValueError(
                f"AdaMuon has algo='adamuon', not {group['algo']!r}. For Muon, use fusestep.Muon"
            )
        if not 0 <= group["momentum"] < 1:
            raise ValueError(f"Invalid momentum: {group['momentum']}. It must be at least 0 and below 1")
        one_of("conv_mode", group["conv_mode"], ("flatten", "batched"))
        one_of("adjust_lr_fn", group["adjust_lr_fn"], ("match_rms_adamw", "rms_to_rms", "rsqrt_in", None))

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in state.items() if key != "use_muon"}

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state["use_muon"] = "momentum_buffer" in state
