"""Optimizers that average their iterates in place of a schedule (Defazio et al., 2024)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import Optimizer, Params, check_betas, count_in_group
from ..rule import (
    Options,
    Slot,
    State,
    Value,
    Weight,
    debias,
    decay,
    ema_of_square,
    lerp,
    masked,
    maximum,
    minimum,
    scaled,
    sqrt,
    where,
)
from .adam import rectification
from .signatures import Betas, OptionsAfterForeach

_SLOTS = {
    "z": Slot(narrowest="fp32"),
    "weight_sum": Slot(per="tensor"),
    "lr_max": Slot(per="tensor", init=-1.0),
}


def _advance(w: Value, update: Value, lr: Value, momentum: Value, state: State, h: Options) -> Value:
    """Moves z against the update, takes it into the average x, and returns the new y."""
    state.lr_max = maximum(lr, state.lr_max)
    weight = state.step**h.r * state.lr_max**h.weight_lr_power
    state.weight_sum = state.weight_sum + weight
    c = where(state.weight_sum == 0, 0, weight / state.weight_sum)
    z = where(state.step == 1, w, state.z)
    state.z = z - lr * update
    return where(c == 1, z, lerp(w, z, c)) + lr * (momentum * (1 - c) - 1) * update


def _with_decay(w: Value, update: Value, h: Options) -> Value:
    update, rate = masked(w, None, h, update, h.weight_decay)
    return update + scaled(rate, w)


def _towards_z(w: Value, state: State, share: Value | float) -> Value:
    """x, y and z lie on one line, so this turns y into x or x into y. Before the first step there is no z."""
    return where(state.step == 0, w, lerp(w, state.z, share))


class ScheduleFreeOptimizer(Optimizer, finite=("r",)):
    """The model holds the training point y, or in eval mode the average x."""

    @staticmethod
    def _to_average(w: Weight, g: Value, state: State, h: Options) -> Value:
        return _towards_z(w, state, 1 - 1 / h.betas[0])

    @staticmethod
    def _to_training_point(w: Weight, g: Value, state: State, h: Options) -> Value:
        return _towards_z(w, state, 1 - h.betas[0])

    def train(self) -> None:
        """Moves the weights to the point y, at which gradients are taken."""
        self._switch(True)

    def eval(self) -> None:
        """Moves the weights to the average x, which is the model to evaluate and save."""
        self._switch(False)

    def _averaged_groups(self) -> list[dict[str, Any]]:
        return self.param_groups

    def _switch(self, training: bool) -> None:
        if groups := [group for group in self._averaged_groups() if group["train_mode"] != training]:
            rule, name = (self._to_training_point, "train") if training else (self._to_average, "eval")
            self.apply_rule(rule, name, groups, then={"train_mode": training}, round_to_nearest=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, in the mode that the others are in."""
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)

    def check_step(self) -> None:
        if not all(group["train_mode"] for group in self._averaged_groups()):
            raise RuntimeError(
                f"{type(self).__name__} is in eval mode. Call optimizer.train() before the forward pass. "
                "With Lightning, add the callback fusestep.compat.lightning.ScheduleFree"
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
        group["scheduled_lr"] = group["lr"] * min(1, group["k"] / max(group.get("warmup_steps", 0), 1))


class _Adaptive(ScheduleFreeOptimizer, non_negative=("eps", "weight_decay", "warmup_steps")):
    slots = {**_SLOTS, "exp_avg_sq": Slot("square", flush="eps")}

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)
        if not group["betas"][0] > 0:
            raise ValueError(
                "Invalid beta parameter at index 0: 0. The average cannot be recovered without momentum"
            )


class ScheduleFreeAdamW(_Adaptive, family="ScheduleFreeAdamW"):
    """AdamW that needs no learning rate schedule. It is also named `AdamWScheduleFree`.

    It replaces `schedulefree.AdamWScheduleFree`. From Defazio et al., 2024, "The Road Less Scheduled"
    (arXiv:2405.15682).

        v ← β2·v + (1 − β2)g²;  u = g / (√(v / (1 − β2^t)) + ε) + λy
        z ← z − γu;  x ← (1 − c)x + cz;  y = β1·x + (1 − β1)z

    γ is lr after the warm-up. c is this step's share of the weights t^r·γ_max^p. The model holds y while it
    trains, and the average x otherwise: call `optimizer.train()` before training, and `optimizer.eval()`
    before evaluating or saving. z stays fp32.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1, which places y between z and x, and β2, the decay rate of v.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        warmup_steps: The number of steps over which the learning rate rises linearly.
        r: The power of t in the weights of the average.
        weight_lr_power: p, the power of the learning rate in the weights of the average.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.ScheduleFreeAdamW(model.parameters(), lr=2.5e-3, warmup_steps=100)
        >>> optimizer.train()
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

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
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
        update = _with_decay(w, g / (sqrt(v / debias(beta2, state)) + h.eps), h)
        return _advance(w, update, h.lr * minimum(state.step / h.warmup_steps, 1), beta1, state, h)


class RAdamScheduleFree(_Adaptive, family="RAdamScheduleFree", peer_always_has=("silent_sgd_phase",)):
    """RAdam that needs neither a learning rate schedule nor a warm-up.

    It replaces `schedulefree.RAdamScheduleFree`. From Defazio et al., 2024, "The Road Less Scheduled"
    (arXiv:2405.15682).

        v ← β2·v + (1 − β2)g²;  u = g / (√(v / (1 − β2^t)) + ε) + λy, or g + λy until ρ > 4
        z ← z − γu;  x ← (1 − c)x + cz;  y = β1·x + (1 − β1)z

    γ is lr times the rectification of [fusestep.RAdam][], which also defines ρ. c is this step's share of the
    weights t^r·γ_max^p. The model holds y while it trains, and the average x otherwise: call
    `optimizer.train()` before training, and `optimizer.eval()` before evaluating or saving. z stays fp32.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1, which places y between z and x, and β2, the decay rate of v.
        eps: ε, which keeps the denominator above zero.
        weight_decay: λ, the weight decay.
        r: The power of t in the weights of the average.
        weight_lr_power: p, the power of the learning rate in the weights of the average.
        foreach: Has no effect: the step is always fused.
        silent_sgd_phase: Until ρ > 4, γ is 0. If False, it is lr.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.RAdamScheduleFree(model.parameters(), lr=2.5e-3)
        >>> optimizer.train()
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        silent_sgd_phase: bool = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            r=r,
            train_mode=False,
            weight_lr_power=weight_lr_power,
            weight_decay=weight_decay,
            silent_sgd_phase=silent_sgd_phase,
        )
        super().__init__(params, defaults, foreach=None if options.get("fused") else foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        rho, rectifier = rectification(beta2, state.step)
        v = state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
        update = _with_decay(w, where(rho > 4, g / (sqrt(v / debias(beta2, state)) + h.eps), g), h)
        lr = h.lr * where(rho > 4, rectifier, 0 if h.silent_sgd_phase else 1)
        return _advance(w, update, lr, beta1, state, h)


class SGDScheduleFree(
    ScheduleFreeOptimizer, family="SGDScheduleFree", non_negative=("weight_decay", "warmup_steps")
):
    """SGD that needs no learning rate schedule.

    It replaces `schedulefree.SGDScheduleFree`. From Defazio et al., 2024, "The Road Less Scheduled"
    (arXiv:2405.15682).

        u = g + λy
        z ← z − γu;  x ← (1 − c)x + cz;  y = β1·x + (1 − β1)z

    γ is lr after the warm-up. c is this step's share of the weights t^r·γ_max^p. The model holds y while it
    trains, and the average x otherwise: call `optimizer.train()` before training, and `optimizer.eval()`
    before evaluating or saving. z stays fp32.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: β1, which places y between z and x.
        weight_decay: λ, the weight decay.
        warmup_steps: The number of steps over which the learning rate rises linearly.
        r: The power of t in the weights of the average.
        weight_lr_power: p, the power of the learning rate in the weights of the average.
        foreach: Has no effect: the step is always fused.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.SGDScheduleFree(model.parameters(), lr=1.0, warmup_steps=100)
        >>> optimizer.train()
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    slots = _SLOTS

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            r=r,
            warmup_steps=warmup_steps,
            train_mode=False,
            weight_lr_power=weight_lr_power,
            weight_decay=weight_decay,
        )
        super().__init__(params, defaults, foreach=None if options.get("fused") else foreach, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        _, g = decay(w, g, h, decoupled=False)
        return _advance(w, g, h.lr * minimum(state.step / h.warmup_steps, 1), h.momentum, state, h)

    @staticmethod
    def _to_average(w: Weight, g: Value, state: State, h: Options) -> Value:
        return _towards_z(w, state, 1 - 1 / h.momentum)

    @staticmethod
    def _to_training_point(w: Weight, g: Value, state: State, h: Options) -> Value:
        return _towards_z(w, state, 1 - h.momentum)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        if not 0 < group["momentum"] < 1:
            raise ValueError(f"Invalid momentum: {group['momentum']}. It must be above 0 and below 1")
