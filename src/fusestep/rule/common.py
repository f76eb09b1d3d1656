"""The maths that many optimizers have in common."""

from .maths import ema, ema_of_square, maximum, sqrt, where
from .reductions import mean
from .trace import Options, Slot, State, is_on, limit_rounding
from .value import Value, lift

MOMENTS = {"exp_avg": Slot("signed", flush="eps"), "exp_avg_sq": Slot("square", flush="eps")}


def scaled(factor: Value, w: Value) -> Value:
    """factor·w. With a factor of 0 it is 0 even for an infinite weight, such as a mask's."""
    return factor * where(factor == 0, 0, w)


def decay(
    w: Value, g: Value, h: Options, decoupled: bool, rate: Value | float | None = None
) -> tuple[Value | None, Value]:
    """The share of w that λ = `h.weight_decay` takes away, for `descend`, and the gradient.

    Decoupled, the share is `rate` (lr by default) times λ. Otherwise it is None, and g gains λw.
    """
    if decoupled:
        return (h.lr if rate is None else rate) * lift(h.weight_decay), g
    return None, g + scaled(h.weight_decay, w)


def moments(g: Value, state: State, beta1: Value, beta2: Value) -> tuple[Value, Value]:
    """Updates and returns Adam's two moving averages, in the slots that `MOMENTS` declares."""
    state.exp_avg = ema(state.exp_avg, g, beta1)
    state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
    limit_rounding(state, "exp_avg", sqrt(state.exp_avg_sq) / sqrt(debias(beta2, state)), beta1)
    return state.exp_avg, state.exp_avg_sq


def debias(beta: Value, state: State) -> Value:
    """The share of its true size that an average started at zero has reached."""
    return 1 - beta**state.step


def adam_update(m: Value, v: Value, state: State, lr: Value, betas: tuple[Value, Value], eps: Value) -> Value:
    """lr·m̂ / (√v̂ + ε)."""
    return lr / debias(betas[0], state) * m / (sqrt(v) / sqrt(debias(betas[1], state)) + eps)


def cautious(update: Value, g: Value, along: Value | None = None) -> Value:
    """Drops the entries that disagree with the gradient, and scales up the rest (Liang et al., 2024).

    `along` is a simpler value with the update's signs, such as the momentum. Counting then reads less memory.
    """
    agrees = (update if along is None else along) * g > 0
    return where(agrees, update / maximum(mean(agrees), 1e-3), 0)


def masked(w: Value, g: Value | None, h: Options, update: Value, shrink: Value) -> tuple[Value, Value]:
    """The update after the option `caution`, and the decay's share after `cautious_weight_decay`.

    For a rule that cannot end in `descend`. With no `g`, the class refuses `caution`.
    """
    if g is not None and is_on(h, "caution"):
        update = cautious(update, g)
    return update, where(update * w >= 0, shrink, 0) if is_on(h, "cautious_weight_decay") else shrink


def descend(
    w: Value,
    g: Value,
    h: Options,
    update: Value,
    *more: Value,
    shrink: Value | None = None,
    subtract: bool = False,
    along: Value | None = None,
) -> Value:
    """The new weight, (1 − shrink)·w − update, after the options `caution` and `cautious_weight_decay`.

    An update may come in several parts, which are subtracted one by one. `subtract` takes shrink·w away
    instead of multiplying, which rounds otherwise, as some libraries do. `along` is as in `cautious`.
    """
    whole, parts = sum(more, update), [update, *more]
    if is_on(h, "caution"):
        whole = cautious(whole, g, along)
        parts = [whole]
    if shrink is not None:
        _, shrink = masked(w, None, h, whole, shrink)
        w = w - scaled(shrink, w) if subtract else w * (1 - shrink)
    for part in parts:
        w = w - part
    return w
