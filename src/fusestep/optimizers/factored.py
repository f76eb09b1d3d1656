"""Optimizers that keep a matrix's second moment as row and column averages."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_betas, check_pair
from ..rule import Options, Slot, State, Value, Weight, descend, ema, maximum, mean, minimum, rms, sqrt

_TRANSFORMERS_OPTIONS = {
    "clip_threshold",
    "decay_rate",
    "beta1",
    "scale_parameter",
    "relative_step",
    "warmup_init",
}


def _refuse_complex(name: str, param: Tensor, label: str) -> None:
    if param.is_complex():
        raise RuntimeError(f"{name} does not support complex parameters, such as {label}")


class Adafactor(Optimizer, family="Adafactor"):
    """Adafactor, which needs almost no state: one number for each row and column of a matrix.

    It replaces `torch.optim.Adafactor`. From Shazeer and Stern, 2018, "Adafactor: Adaptive Learning Rates
    with Sublinear Memory Cost" (arXiv:1804.04235).

        R, C ← moving averages of g² over rows and columns, with β2 = 1 − t^τ
        u = g / √max(RC / mean(R), ε1²)
        w ← (1 − lr·λ)w − max(ε2, RMS(w))·min(lr, 1 / √t) · u / max(1, RMS(u) / d)

    Matrices are the last two dimensions, and a vector keeps a full average. The class of Hugging Face
    transformers takes other steps: it is [fusestep.TransformersAdafactor][].

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The largest step, relative to the weight's root mean square.
        beta2_decay: τ.
        eps: ε1 and ε2. None for ε1 means fp32's machine epsilon, also for 16-bit weights, and fp64's for fp64
            weights.
        d: The threshold above which the update's root mean square is clipped.
        weight_decay: λ, the decoupled weight decay.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Adafactor(model.parameters(), lr=1e-2)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "row_var": Slot("square", per="row", keepdim=True),
        "col_var": Slot("square", per="column", keepdim=True),
        "variance": Slot("square"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        foreign = sorted(options.keys() & _TRANSFORMERS_OPTIONS)
        if not foreign and lr is None:
            foreign = ["lr=None"]
        if foreign:
            raise TypeError(
                f"fusestep.Adafactor is torch's, which does not take {', '.join(foreign)}. "
                "For transformers' class, whose steps differ, use fusestep.TransformersAdafactor"
            )
        defaults = dict(
            lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, maximize=maximize
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        eps1, eps2 = w.epsilon if h.eps[0] is None else h.eps[0], h.eps[1]
        beta2 = 1 - state.step**h.beta2_decay
        if w.ndim > 1:
            rows = state.row_var = ema(state.row_var, mean(g * g, "row"), beta2)
            columns = state.col_var = ema(state.col_var, mean(g * g, "column"), beta2)
            # The root and the division are taken for each row and column, not for each element.
            rate = 1 / sqrt(rows / maximum(mean(rows, "matrix"), eps1)) * (1 / sqrt(columns))
        else:
            state.variance = ema(state.variance, g * g, beta2)
            rate = 1 / sqrt(state.variance)
        update = g * minimum(rate, 1 / eps1)
        size = maximum(eps2, rms(w)) * minimum(h.lr, 1 / sqrt(state.step))
        update = size / maximum(1, rms(update) / h.d) * update
        return descend(w, g, h, update, shrink=h.lr * h.weight_decay)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_pair(group, "eps")
        eps1, eps2 = group["eps"]
        for holds, demand, value in (
            (group["beta2_decay"] <= 0, "beta2_decay should be <= 0", group["beta2_decay"]),
            (eps1 is None or eps1 >= 0, "epsilon1 should be >= 0", eps1),
            (eps2 >= 0, "epsilon2 should be >= 0", eps2),
            (group["d"] >= 1, "Clipping threshold d should be >= 1", group["d"]),
            (group["weight_decay"] >= 0, "weight_decay should be >= 0", group["weight_decay"]),
        ):
            if not holds:
                raise ValueError(f"{demand} but is: {value}")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        _refuse_complex("Adafactor", param, label)


def _factored_rate(x: Value, state: State, name: str, beta: Value) -> Value:
    """Updates the row and column averages of x, and returns one over the root of their estimate of it."""
    rows = ema(getattr(state, f"{name}_row"), mean(x, "row"), beta)
    columns = ema(getattr(state, f"{name}_col"), mean(x, "column"), beta)
    setattr(state, f"{name}_row", rows)
    setattr(state, f"{name}_col", columns)
    return sqrt(mean(rows, "matrix") / rows) * (1 / sqrt(columns))


def _clipped_update(w: Weight, g: Value, state: State, h: Options, beta2: Value) -> Value:
    """g over the root of its second moment, which a matrix keeps factored, with a bounded RMS."""
    if w.ndim > 1:
        update = g * _factored_rate(g * g + h.eps[0], state, "exp_avg_sq", beta2)
    else:
        state.exp_avg_sq = ema(state.exp_avg_sq, g * g + h.eps[0], beta2)
        update = g / sqrt(state.exp_avg_sq)
    return update / maximum(1, rms(update) / h.clip_threshold)


def _check_clipping(group: Mapping[str, Any]) -> None:
    check_pair(group, "eps")
    if min(group["eps"]) < 0:
        raise ValueError(f"Invalid eps: {group['eps']}. It holds two numbers, at least 0")
    if not group["clip_threshold"] > 0:
        raise ValueError(f"Invalid clip_threshold: {group['clip_threshold']}")


_FACTORED = {
    "exp_avg": Slot("signed", narrowest="int8", flush=True),
    "exp_avg_sq": Slot("square"),
    "exp_avg_sq_row": Slot("square", per="row"),
    "exp_avg_sq_col": Slot("square", per="column"),
}


class TransformersAdafactor(Optimizer, family="TransformersAdafactor", non_negative=("weight_decay",)):
    """Adafactor as Hugging Face transformers has it, with which T5 is fine-tuned.

    It replaces `transformers.optimization.Adafactor`. From Shazeer and Stern, 2018, "Adafactor: Adaptive
    Learning Rates with Sublinear Memory Cost" (arXiv:1804.04235).

        u = g / √V(g² + ε1);  u ← u / max(1, RMS(u) / d);  w ← (1 − αλ)w − αu

    V is a moving average that is factored into rows and columns, with β2 = 1 − t^τ. α is the step size.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: α. It must be None with `relative_step`.
        eps: ε1 and ε2.
        clip_threshold: d.
        decay_rate: τ.
        beta1: If set, the step is a moving average of αu with this decay rate.
        weight_decay: λ, the decoupled weight decay.
        scale_parameter: Multiplies α by max(ε2, RMS(w)).
        relative_step: Takes min(0.01, 1 / √t) for α.
        warmup_init: With `relative_step`, puts t / 10⁶ in place of 0.01.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.TransformersAdafactor(model.parameters(), lr=1e-3, relative_step=False)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {**_FACTORED, "RMS": Slot("square", per="tensor")}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        # Not in `check_group`, because transformers' `AdafactorSchedule` writes an lr into the groups.
        if lr is not None and relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        if warmup_init and not relative_step:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        defaults = dict(
            lr=lr,
            eps=eps,
            clip_threshold=clip_threshold,
            decay_rate=decay_rate,
            beta1=beta1,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            relative_step=relative_step,
            warmup_init=warmup_init,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        t, state.RMS = state.step, rms(w)
        lr = (
            h.lr_multiplier * minimum(1 / sqrt(t), 1e-6 * t if h.warmup_init else 1e-2)
            if h.relative_step
            else h.lr
        )
        if h.scale_parameter:
            lr = lr * maximum(h.eps[1], state.RMS)
        update = lr * _clipped_update(w, g, state, h, 1 - t**h.decay_rate)
        if h.beta1 is not None:
            update = state.exp_avg = ema(state.exp_avg, update, h.beta1)
        return descend(w, g, h, update, shrink=lr * h.weight_decay, subtract=True)

    @staticmethod
    def _get_lr(param_group: Mapping[str, Any], param_state: Mapping[str, Any]) -> float:
        """A weight's last α, before `lr_multiplier`. transformers' `AdafactorSchedule` calls this."""
        if not (t := float(param_state.get("step", 0))):  # a loss scaler has skipped every step so far
            return 0.0
        relative = min(1 / math.sqrt(t), 1e-6 * t if param_group["warmup_init"] else 1e-2)
        scale = max(param_group["eps"][1], float(param_state["RMS"])) if param_group["scale_parameter"] else 1
        return float(scale * (relative if param_group["relative_step"] else param_group["lr"]))

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        _check_clipping(group)
        if not group["decay_rate"] <= 0:
            raise ValueError(f"decay_rate should be <= 0 but is: {group['decay_rate']}")
        if group["beta1"] is not None and not 0 <= group["beta1"] < 1:
            raise ValueError(f"Invalid beta1: {group['beta1']}")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        _refuse_complex("TransformersAdafactor", param, label)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        if group["relative_step"] and any(each["lr_multiplier"] != 1 for each in self.param_groups):
            raise ValueError("transformers' class has no lr_multiplier, nor with relative_step an lr for it")
        for state in states:
            state["step"] = int(state["step"])


class CAME(Optimizer, family="CAME", non_negative=("weight_decay",)):
    """CAME: Adafactor with momentum, and smaller steps where the update is unsteady.

    It replaces `came_pytorch.CAME` and MindSpore's CAME. From Luo et al., 2023, "CAME: Confidence-guided
    Adaptive Memory Efficient Optimization" (arXiv:2307.02047).

        u = g / √V(g² + ε1);  u ← u / max(1, RMS(u) / d);  m ← β1·m + (1 − β1)u
        w ← (1 − lr·λ)w − lr·m / √S((u − m)² + ε2)

    V and S are moving averages that are factored over the last two dimensions. A vector keeps V in full, and
    has no S.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate. It has no default: give it here or in every group.
        eps: ε1 and ε2.
        clip_threshold: d.
        betas: The decay rates of m, V and S.
        weight_decay: λ, the decoupled weight decay.
        beta2_decay: If set, V's decay rate is 1 − t to this power, as in MindSpore.
        scale_parameter: Multiplies lr by max(0.001, RMS(w)), as in MindSpore.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.CAME(model.parameters(), lr=2e-4)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        **_FACTORED,
        "exp_avg_res_row": Slot("square", per="row"),
        "exp_avg_res_col": Slot("square", per="column"),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        beta2_decay: float | None = None,
        scale_parameter: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            eps=eps,
            clip_threshold=clip_threshold,
            betas=betas,
            weight_decay=weight_decay,
            beta2_decay=beta2_decay,
            scale_parameter=scale_parameter,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2, beta3 = h.betas
        if h.beta2_decay is not None:
            beta2 = 1 - state.step**h.beta2_decay
        update = _clipped_update(w, g, state, h, beta2)
        m = state.exp_avg = ema(state.exp_avg, update, beta1)
        if w.ndim > 1:
            m = m * _factored_rate((update - m) ** 2 + h.eps[1], state, "exp_avg_res", beta3)
        lr = h.lr * maximum(1e-3, rms(w)) if h.scale_parameter else h.lr
        return descend(w, g, h, lr * m, shrink=lr * h.weight_decay, subtract=True)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, 3, closed=True)
        _check_clipping(group)
        if group["beta2_decay"] is not None and not group["beta2_decay"] <= 0:
            raise ValueError(f"beta2_decay should be <= 0 but is: {group['beta2_decay']}")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        _refuse_complex("CAME", param, label)

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        state.pop("RMS", None)  # the peer writes it at every step and never reads it
        return state
