"""Prodigy's step size with schedule-free averaging, as the trainers of diffusion models offer it."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Params, check_betas
from ..rule import (
    Opaque,
    Options,
    Slot,
    State,
    Value,
    Weight,
    atan2,
    call,
    clamp,
    count,
    descend,
    ema,
    ema_of_square,
    every_nth,
    from_group,
    lerp,
    limit_rounding,
    masked,
    maximum,
    mean,
    minimum,
    norm,
    round_to_bf16,
    scaled,
    sign,
    sqrt,
    total,
    where,
)
from .adam import rectification
from .distance import on_its_mesh
from .schedule_free import ScheduleFreeOptimizer
from .signatures import Betas

_STRIDE = 11
_FACTORED_FROM = 32  # the size of a weight's largest dimension
_TINY = 1e-30
_ESTIMATE = ("d", "d_prev", "d_numerator", "d_denom", "prev_d_numerator", "max_d_numerator")
_ESTIMATE_OPTIONS = ("d0", "d_coef", "d_limiter", "prodigy_steps", "beta3")
_FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col")
_OPAQUE_FACTORS = ("row_factor", "col_factor")  # the same, where they are not a matrix's rows and columns


def _factored_dims(shape: Sequence[int], group: Mapping[str, Any]) -> tuple[int, int] | None:
    """The largest dimension and the next, which the two factors average over. Of equals, the later wins."""
    if not group["factored"] or len(shape) < 2 or max(shape) < _FACTORED_FROM:
        return None
    *_, second, first = sorted(range(len(shape)), key=shape.__getitem__)
    return first, second


def _is_matrix(shape: Sequence[int]) -> bool:
    return all(size == 1 for size in shape[2:])


def _zero_factor(which: int, shape: tuple[int, ...], group: Mapping[str, Any]) -> Tensor | None:
    if _is_matrix(shape) or (dims := _factored_dims(shape, group)) is None:
        return None
    return torch.zeros([1 if dim == dims[which] else size for dim, size in enumerate(shape)])


def _beta2(beta2: Any, k: Any, corrected: Any, adopt: Any) -> Any:
    """That of step k. It serves both a rule's values and Python's numbers."""
    beta2 = 1 - (1 - beta2) / (1 - beta2**k) if corrected else beta2
    return beta2 * (k > 1) if adopt else beta2


def _beta2_of(group: Mapping[str, Any]) -> Any:
    return _beta2(group["betas"][1], group["k"], group["use_bias_correction"], group["use_adopt"])


def _renew_factors(
    rows: Tensor, columns: Tensor, squares: Tensor, beta2: Any, dims: Sequence[int], stale: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The new factors of a batch of weights, and √V."""
    first, second = dims[0] + 1, dims[1] + 1
    new = beta2 * rows + squares.mean(first, True), beta2 * columns + squares.mean(second, True)
    rows, columns = (rows, columns) if stale else new
    share = rows / (rows.mean(second - (second > first), True) + _TINY)  # the peer's axis
    return *new, share.sqrt() * columns.sqrt()


def _root(g: Value, d: Value, state: State, h: Options) -> Value:
    """Updates the second moment V, and returns √V. With `use_adopt` that is the root from before."""
    beta2 = _beta2(h.betas[1], state.k, h.use_bias_correction, h.use_adopt)
    if h.factors is None:
        old, state.exp_avg_sq = state.exp_avg_sq, ema_of_square(state.exp_avg_sq, d * g, beta2)
        return sqrt(old if h.use_adopt else state.exp_avg_sq)
    if isinstance(h.factors, tuple):
        squares, arguments = (
            (1 - beta2) * d * d * g * g,
            (from_group(_beta2_of), h.factors, bool(h.use_adopt)),
        )
        state.row_factor, state.col_factor, root = call(
            _renew_factors, state.row_factor, state.col_factor, squares, *arguments, results=3
        )
        return root
    rows, columns = state.exp_avg_sq_row, state.exp_avg_sq_col
    state.exp_avg_sq_row = ema(rows, d * d * mean(g * g, "row"), beta2)
    state.exp_avg_sq_col = ema(columns, d * d * mean(g * g, "column"), beta2)
    if not h.use_adopt:
        rows, columns = state.exp_avg_sq_row, state.exp_avg_sq_col
    if h.factors == "tall":  # the peer divides the columns' averages by themselves, not by their mean
        return sqrt(rows) * sqrt(columns / (columns + _TINY))
    return sqrt(rows / (mean(rows, "matrix") + _TINY)) * sqrt(columns)


def _divided(x: Value, root: Value, d: Value, h: Options) -> Value:
    return 1.2732395 * atan2(x, root) if h.eps is None else x / (root + d * h.eps)


def _tamed(update: Value, w: Value, h: Options) -> Value:
    if h.use_orthograd:
        across = update - total(w * update) / (total(w * w) + _TINY) * w
        update = where(norm(w) > _TINY, across * (norm(update) / (norm(across) + _TINY)), update)
    return update * maximum(mean(update * update), 1) ** -0.25 if h.use_stableadamw else update


def _averaged_step(
    y: Value, z: Value, u: Value, rate: Value, moves: Value | int, state: State, h: Options
) -> Value:
    """Moves z against the update u, takes it into the average, and returns the new y."""
    beta1, weight_sum = h.betas[0], state.weight_sum + rate * rate
    c = where(weight_sum == 0, 0, rate * rate / weight_sum)
    c = where(h.schedulefree_c > 0, minimum(c * (1 - beta1) * h.schedulefree_c, 1), c)
    reach = 1 - beta1 * (1 - c)
    stepped = moves * count(y, "group") > 0
    state.weight_sum = where(stepped, weight_sum, state.weight_sum)
    state.effective_lr = where(stepped, h.lr * reach, state.effective_lr)

    u, shrink = masked(y, None, h, u, h.weight_decay * moves)
    decay = scaled(shrink, y)
    u = u + decay if h.weight_decay_by_lr else u
    if h.use_cautious or h.use_grams:
        move = (y - z) * c + rate * reach * u
        agrees = u * move > 0
        y = y - (
            where(agrees, move / maximum(mean(agrees), 1e-3), 0) if h.use_cautious else abs(move) * sign(u)
        )
    else:
        y = lerp(y, z, c) - rate * reach * u
    state.z = z - rate * u if h.weight_decay_by_lr else z - rate * u - decay
    return y if h.weight_decay_by_lr else y - reach * decay


def _estimate_distance(point: Value, g: Value, moves: Value | int, state: State, h: Options) -> None:
    """Renews d from a sample of the weights. The roundings are the peer's, whose d they move by 0.1%."""
    per: Literal["group", "optimizer"] = "group" if h.split_groups else "optimizer"
    d, beta3 = state.d, sqrt(h.betas[1]) if h.beta3 is None else h.beta3
    adapts, scale = (h.prodigy_steps <= 0) | (state.k < h.prodigy_steps), moves * d * d / sqrt(h.d0)
    state.s = round_to_bf16(beta3 * state.s) + scale * g
    denominator = total(round_to_bf16(total(abs(state.s))), per)
    travelled = total(where(every_nth(_STRIDE), scale * g * (state.p0 - point), 0), per)

    # Not d > d0, since a device without float64 rounds d.
    numerator = beta3 * state.d_numerator + where((d > h.d0 * (1 + 1e-6)) | (travelled > 0), travelled, 0)
    estimate = minimum(numerator / denominator, 2**0.25 * d) if h.d_limiter else numerator / denominator
    new_d = where(denominator > 0, maximum(d, h.d_coef * estimate), d)
    new = new_d, d, numerator, denominator, state.d_numerator, maximum(numerator, state.max_d_numerator)
    for name, value in zip(_ESTIMATE, new, strict=True):
        setattr(state, name, where(adapts, value, getattr(state, name)))
    state.shared_d = state.d


def _whole(x: Any) -> Any:
    return on_its_mesh(x).full_tensor() if hasattr(x, "full_tensor") else x


class ProdigyPlusScheduleFree(
    ScheduleFreeOptimizer,
    family="ProdigyPlusScheduleFree",
    non_negative=("weight_decay", "d_coef", "schedulefree_c", "prodigy_steps"),
    finite=("d0", "d_coef"),
    peer_always_has=("d_limiter",),
):
    """Prodigy with schedule-free averaging: no learning rate and no schedule to tune.

    It replaces `prodigyplus.ProdigyPlusScheduleFree` 2.0. From Mishchenko and Defazio, 2024, "Prodigy: An
    Expeditiously Adaptive Parameter-Free Learner" (arXiv:2306.06101).

    It adds the averaging of [fusestep.ScheduleFreeAdamW][]. With y the model's weight and γ = d·lr:

        V ← β2·V + (1 − β2)d²g²;  u = dg / (√V + dε);  u ← u / √max(1, RMS(u)) + λy
        c = γ² / Σγ²;  y ← (1 − c)y + cz − γ(1 − β1(1 − c))u;  z ← z − γu

    Every 11th element, with κ = d² / √d0 and the z from before the step, gives the next step's d:

        s ← β3·s + κg;  N ← β3·N + κΣ⟨g, w0 − z⟩;  d ← max(d, d_coef·min(N / Σ‖s‖₁, 2^¼·d))

    The sums span a group's weights on all ranks, and the group shows the result as `group["d"]`. It starts in
    train mode: call `optimizer.eval()` before evaluating or saving, and `optimizer.train()` after. It can
    step in backward.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: Multiplies the estimate d. Leave it at 1; a scheduler may still change it.
        betas: β1, which places y between z and the average, and β2.
        beta3: β3; √β2 by default.
        weight_decay: λ, the weight decay.
        weight_decay_by_lr: False takes λy from z and y without the factor γ.
        d0: The first d.
        d_coef: Multiplies the estimate of d.
        d_limiter: False lifts the limit 2^¼·d.
        prodigy_steps: If positive, the step from which d stays as it is.
        schedulefree_c: If positive, c becomes min(1, c·(1 − β1)·`schedulefree_c`).
        eps: ε. With None, u = (4 / π)·atan2(dg, √V), and is not clipped.
        split_groups: False gives all groups one d.
        split_groups_mean: γ takes the harmonic mean of the groups' d, which they show as `"shared_d"`.
        factored: Keeps V as averages over the two largest dimensions, if one of them has 32 entries or more.
            As in the original, a matrix with more rows than columns then divides by its rows' averages alone.
        factored_fp32: Has no effect: those averages are always fp32.
        use_bias_correction: Debiases V, and multiplies γ by `RAdam`'s rectification, which starts at 0.
        use_stableadamw: False leaves out the division by √max(1, RMS(u)).
        use_schedulefree: False keeps a momentum of dg in place of z, for use with a schedule.
        use_speed: Must be False.
        stochastic_rounding: Has no effect: `weight_format` keeps small updates.
        fused_back_pass: `step()` leaves alone the weights that `step_param` has moved, even with a `.grad`.
        use_cautious: Drops the entries of y's move that disagree with u, and scales up the rest.
        use_grams: Gives y's move the signs of u.
        use_adopt: Divides by the V from before the step, so the first step moves nothing.
        use_orthograd: Takes out of u its part along z, and keeps its norm.
        use_focus: Must be False.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.ProdigyPlusScheduleFree(model.parameters(), lr=1.0)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    matrix_view = "flatten"
    slots = {
        "z": Slot(narrowest="fp32"),
        "exp_avg": Slot("signed", flush="eps"),
        "exp_avg_sq": Slot("square", flush="eps"),
        "exp_avg_sq_row": Slot("square", per="row", keepdim=True),
        "exp_avg_sq_col": Slot("square", per="column", keepdim=True),
        **{name: Opaque(functools.partial(_zero_factor, i)) for i, name in enumerate(_OPAQUE_FACTORS)},
        "s": Slot(every=_STRIDE, flush=True),
        "p0": Slot(every=_STRIDE),
        **dict.fromkeys((*_ESTIMATE[2:], "weight_sum"), Slot(per="group")),
        **dict.fromkeys(("d", "d_prev", "shared_d"), Slot(per="group", init="d0")),
        "effective_lr": Slot(per="group", init="lr"),
        "k": Slot(per="group", init=1.0),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.99),
        beta3: float | None = None,
        weight_decay: float = 0.0,
        weight_decay_by_lr: bool = True,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        d_limiter: bool = True,
        prodigy_steps: int = 0,
        schedulefree_c: float = 0,
        eps: float | None = 1e-8,
        split_groups: bool = True,
        split_groups_mean: bool = False,
        factored: bool = True,
        factored_fp32: bool = True,
        use_bias_correction: bool = False,
        use_stableadamw: bool = True,
        use_schedulefree: bool = True,
        use_speed: bool = False,
        stochastic_rounding: bool = True,
        fused_back_pass: bool = False,
        use_cautious: bool = False,
        use_grams: bool = False,
        use_adopt: bool = False,
        use_orthograd: bool = False,
        use_focus: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            beta3=beta3,
            weight_decay=weight_decay,
            weight_decay_by_lr=weight_decay_by_lr,
            d0=d0,
            d_coef=d_coef,
            d_limiter=d_limiter,
            prodigy_steps=prodigy_steps,
            schedulefree_c=schedulefree_c,
            eps=eps,
            split_groups=split_groups,
            split_groups_mean=split_groups_mean,
            factored=factored,
            factored_fp32=factored_fp32,
            use_bias_correction=use_bias_correction,
            use_stableadamw=False if eps is None else use_stableadamw,
            use_schedulefree=use_schedulefree,
            use_speed=use_speed,
            stochastic_rounding=stochastic_rounding,
            fused_back_pass=fused_back_pass,
            use_cautious=use_cautious,
            use_grams=False if use_cautious and use_grams else use_grams,
            use_adopt=use_adopt,
            use_orthograd=use_orthograd,
            use_focus=use_focus,
            train_mode=True,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        d, k = state.d, state.k
        moves = 1 * (k > 1) if h.use_adopt else 1
        rate = moves * h.lr * (state.shared_d if h.split_groups and h.split_groups_mean else d)
        if h.use_bias_correction:
            rho, rectifier = rectification(h.betas[1], k)
            rate = rate * where(rho > 4, rectifier, 0)
        root = _root(g, d, state, h)
        if h.use_schedulefree:
            point, u = where(state.step == 1, w, state.z), _divided(d * g, root, d, h)
            u = _tamed(where(rho > 4, u, g) if h.use_bias_correction else u, point, h)
            moved = _averaged_step(w, point, u, rate, moves, state, h)
        else:
            x = clamp(_divided(g, root, d, h), -(k**0.25), k**0.25) if h.use_adopt else g
            u = state.exp_avg = ema(state.exp_avg, moves * d * x, h.betas[0])
            u = abs(u) * sign(x) if h.use_grams else u
            if not h.use_adopt:
                limit_rounding(state, "exp_avg", root, h.betas[0])
                u = _divided(u, root, d, h)
            shrink = h.weight_decay * (rate if h.weight_decay_by_lr else moves)
            point, moved = w, descend(w, g, h, rate * _tamed(u, w, h), shrink=shrink)
            state.effective_lr = h.lr
        state.p0 = where(state.step == 1, w, state.p0)
        _estimate_distance(point, g, moves, state, h)
        state.k = k + 1
        return moved

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        dims = _factored_dims(shape, group)
        if dims is None or not _is_matrix(shape):
            return {"factors": dims}
        return {"factors": "tall" if shape[0] > shape[1] else "wide"}

    def _averaged_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["use_schedulefree"]]

    def supports_fused_back_pass(self) -> bool:
        """OneTrainer asks this before it calls `step_parameter`."""
        return True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. It starts from the constructor's d0, or shares the first group's d."""
        super().add_param_group(param_group)
        if param_group["split_groups"] or len(self.param_groups) == 1:
            param_group.update(dict.fromkeys(("d", "d_prev", "shared_d"), float(self.defaults["d0"])))
        else:
            param_group.update({name: float(self.param_groups[0][name]) for name in (*_ESTIMATE, "k")})

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)
        if group["use_schedulefree"] and not group["betas"][0] > 0:
            raise ValueError(
                "Invalid beta parameter at index 0: 0. The average cannot be recovered without momentum"
            )
        if group["beta3"] is not None and not 0 <= group["beta3"] < 1:
            raise ValueError(f"Invalid beta3: {group['beta3']}")
        for name in ("d0",) if group["eps"] is None else ("d0", "eps"):
            if isinstance(group[name], str) or not group[name] > 0:
                raise ValueError(f"Invalid {name}: {group[name]!r}. It must be positive")
        for name in filter(group.get, ("use_speed", "use_focus")):
            raise ValueError(f"ProdigyPlusScheduleFree does not offer the experimental {name}")
        if group["use_cautious"] and not group["use_schedulefree"]:
            raise ValueError(
                "use_cautious needs use_schedulefree, or prodigyplus multiplies the momentum by the "
                "gradient instead of masking it. Pass caution=True"
            )

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if param.is_complex() and _factored_dims(param.shape, group):
            raise RuntimeError(f"a complex weight, such as {label}, cannot be factored. Pass factored=False")

    def check_step(self) -> None:
        super().check_step()
        self.check_shared_estimate()

    def check_shared_estimate(self) -> None:
        """Refuses groups that share one d, and differ in an option that it depends on."""
        first, *others = self.param_groups
        for group in () if first["split_groups"] else others:
            differing = [name for name in _ESTIMATE_OPTIONS if group[name] != first[name]]
            if first["beta3"] is None and group["betas"][1] != first["betas"][1]:
                differing.append("betas")
            if differing:
                raise ValueError(
                    f"with split_groups=False all groups share d, but they differ in {differing[0]}"
                )

    def after_step(self) -> None:
        groups = self.param_groups
        if groups[0]["split_groups"] and groups[0]["split_groups_mean"]:
            harmonic_mean: Any = len(groups) / sum(1 / group["d"] for group in groups)
            for group in groups:
                held = group["shared_d"]  # a CUDA graph may hold this tensor
                group["shared_d"] = held.copy_(harmonic_mean) if isinstance(held, Tensor) else harmonic_mean

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        if "shared_d" in group and group["shared_d"] is None:
            group = {"weight_sum": 0.0, **group, "shared_d": group["d"]}
        return {k: x for k, x in group.items() if not k.startswith("running_") and k != "optimiser_version"}

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        like = state.get("z", state.get("exp_avg"))
        if "step" in state or "weight_format" in group or not isinstance(like, Tensor):
            return state
        state["step"] = max(group["k"] - 1, 1)
        for name in ("s", "p0"):  # the peer keeps a p0 of zeros as one zero, and drops both once d is frozen
            dtype = torch.float64 if like.dtype == torch.float64 else torch.bfloat16
            spread = torch.zeros(like.numel(), dtype=dtype, device=like.device)
            spread[::_STRIDE] = state.get(name, 0)
            state[name] = spread.view(like.shape)
        if state.pop("exp_avg_sq_metadata", None):
            factors = [state.pop(name) for name in _FACTORS]
            state.update(zip(_keys_of_factors(like.shape), factors, strict=True))
        return state

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        group.update(k=int(group["k"]), optimiser_version=(2, 0, 0), running_weight_sum=group["weight_sum"])
        group.update(running_d_numerator=torch.zeros(()), running_d_denom=torch.zeros(()))
        if not (group["split_groups"] and group["split_groups_mean"]):
            group["shared_d"] = None
        for state in states:
            shape = state["s"].shape
            del state["step"]
            for name in ("s", "p0"):
                state[name] = _whole(state[name]).flatten()[::_STRIDE].clone()
            if dims := _factored_dims(shape, group):
                factors = [state.pop(name) for name in _keys_of_factors(shape)]
                state.update(zip(_FACTORS, factors, strict=True), exp_avg_sq_metadata=dims)


def _keys_of_factors(shape: Sequence[int]) -> Sequence[str]:
    """Ours for the peer's `_FACTORS`, whose first is the average over the larger dimension."""
    if not _is_matrix(shape):
        return _OPAQUE_FACTORS
    return _FACTORS[::-1] if shape[0] > shape[1] else _FACTORS
