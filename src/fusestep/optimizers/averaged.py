"""Optimizers that average their iterates."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from ..extend import (
    Optimizer,
    Params,
    count_in_group,
)
from ..rule import (
    Options,
    Slot,
    State,
    Value,
    Weight,
    debias,
    decay,
    descend,
    ema_of_square,
    lerp,
    masked,
    maximum,
    minimum,
    scaled,
    sqrt,
    where,
)
from .adam import AdamLike
from .signatures import (
    Betas,
    OptionsAfterAllModes,
    OptionsAfterForeach,
)


class ASGD(Optimizer, family="ASGD", non_negative=("weight_decay",)):
    """Averaged SGD, as `torch.optim.ASGD` (Polyak and Juditsky, 1992).

        w ← (1 − λη)w − η·g;  a ← a + μ(w − a);  η ← lr / (1 + λ·lr·t)^α;  μ ← 1 / max(1, t − t0)

    λ is `lambd`; `weight_decay` adds to g. The average a is the state's `ax`, and stays fp32.
    """

    slots = {
        "ax": Slot(narrowest="fp32"),
        "eta": Slot(per="tensor", init="lr"),
        "mu": Slot(per="tensor", init=1.0),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[OptionsAfterAllModes],
    ) -> None:
        defaults = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, maximize=maximize)
        super().__init__(
            params, defaults, foreach=foreach, differentiable=differentiable, capturable=capturable, **options
        )

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        _, g = decay(w, g, h, decoupled=False)
        eta = where(state.step == 1, h.lr, state.eta)
        new = descend(w * (1 - h.lambd * eta), g, h, eta * g)
        state.ax = where(state.mu == 1, new, lerp(state.ax, new, state.mu))
        state.eta = h.lr / (1 + h.lambd * h.lr * state.step) ** h.alpha
        state.mu = 1 / maximum(1, state.step - h.t0)
        return new


def _to_average(w: Weight, g: Value, state: State, h: Options) -> Value:
    return where(state.step == 0, w, lerp(w, state.z, 1 - 1 / h.betas[0]))


def _to_training_point(w: Weight, g: Value, state: State, h: Options) -> Value:
    return where(state.step == 0, w, lerp(w, state.z, 1 - h.betas[0]))


class ScheduleFreeAdamW(
    AdamLike, family="ScheduleFreeAdamW", non_negative=("eps", "weight_decay", "warmup_steps")
):
    """AdamW without a schedule, as `schedulefree.AdamWScheduleFree` (Defazio et al., 2024).

        u = g / (√v̂ + ε) + λy;  z ← z − γu;  x ← (1 − c)x + cz;  y = β1·x + (1 − β1)z

    γ is lr after `warmup_steps` of linear warm-up. c is this step's share of the weights t^r·γ_max^p, with
    p the `weight_lr_power`. The model holds y while it trains and x otherwise: call `train()` before
    stepping, and `eval()` before evaluating or saving. z stays fp32.
    """

    slots = {
        "z": Slot(narrowest="fp32"),
        "exp_avg_sq": Slot("square", flush="eps"),
        "weight_sum": Slot(per="tensor"),
        "lr_max": Slot(per="tensor", init=-1.0),
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            r=r,
            warmup_steps=warmup_steps,
            train_mode=False,
            weight_lr_power=weight_lr_power,
            weight_decay=weight_decay,
        )
        super().__init__(params, defaults, foreach=None if options.get("fused") else foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        lr = h.lr * minimum(state.step / h.warmup_steps, 1)
        state.lr_max = maximum(lr, state.lr_max)
        weight = state.step**h.r * state.lr_max**h.weight_lr_power
        state.weight_sum = state.weight_sum + weight
        c = where(state.weight_sum == 0, 0, weight / state.weight_sum)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
        update, rate = masked(w, None, h, g / (sqrt(v / debias(beta2, state)) + h.eps), h.weight_decay)
        update = update + scaled(rate, w)
        z = where(state.step == 1, w, state.z)
        state.z = z - lr * update
        return where(c == 1, z, lerp(w, z, c)) + lr * (beta1 * (1 - c) - 1) * update

    def train(self) -> None:
        """Moves the weights to the point y, at which gradients are taken."""
        self._switch(True)

    def eval(self) -> None:
        """Moves the weights to the average x, which is the model to evaluate and save."""
        self._switch(False)

    def _switch(self, training: bool) -> None:
        if groups := [group for group in self.param_groups if group["train_mode"] != training]:
            rule, name = (_to_training_point, "train") if training else (_to_average, "eval")
            self.apply_rule(rule, name, groups, then={"train_mode": training})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, in the mode that the others are in."""
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if not group["betas"][0] > 0:
            raise ValueError(
                "Invalid beta parameter at index 0: 0. The average cannot be recovered without momentum"
            )

    def check_step(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                "ScheduleFreeAdamW is in eval mode. Call optimizer.train() before the forward pass"
            )

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        return {
            key: x for key, x in group.items() if key not in ("k", "weight_sum", "lr_max", "scheduled_lr")
        }

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        if "k" not in group:
            return state
        return {"step": group["k"], "weight_sum": group["weight_sum"], "lr_max": group["lr_max"], **state}

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states, "k")
        for key, start in (("weight_sum", 0.0), ("lr_max", -1.0)):
            group[key] = max((float(state.pop(key)) for state in states), default=start)
        group["scheduled_lr"] = group["lr"] * min(1, group["k"] / max(group["warmup_steps"], 1))
