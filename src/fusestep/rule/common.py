"""The maths that many optimizers have in common."""

from .maths import ema, ema_of_square, maximum, sqrt, where
from .reductions import mean
from .trace import Options, Slot, State, is_on, limit_rounding
from .value import Value, lift

MOMENTS = {"exp_avg": Slot("signed", flush="eps"), "exp_avg_sq": Slot("square", flush="eps")}
"""The slots of Adam's two moving averages, `exp_avg` and `exp_avg_sq`, which `moments` updates."""


def scaled(factor: Value, w: Value) -> Value:
    """factor·w. With a factor of 0 it is 0 even for an infinite weight, such as a mask's.

    Args:
        factor: A value.
        w: The weight.

    Examples:
        >>> g = g + scaled(h.weight_decay, w)
    """
    return factor * where(factor == 0, 0, w)


def decay(
    w: Value, g: Value, h: Options, decoupled: bool, rate: Value | float | None = None
) -> tuple[Value | None, Value]:
    """Weight decay: the share of w that it takes away, for `descend`, and the gradient.

    Args:
        w: The weight.
        g: The gradient.
        h: The rule's `h`, which has λ as `weight_decay`.
        decoupled: If True, the share is `rate` times λ, and g stays. If False, the share is None, and g gains
            λw.
        rate: `h.lr` by default.

    Examples:
        >>> shrink, g = decay(w, g, h, decoupled=True)
    """
    if decoupled:
        return (h.lr if rate is None else rate) * lift(h.weight_decay), g
    return None, g + scaled(h.weight_decay, w)


def moments(g: Value, state: State, beta1: Value, beta2: Value) -> tuple[Value, Value]:
    """Updates and returns Adam's two moving averages, in the slots that `MOMENTS` declares.

    Args:
        g: The gradient.
        state: The rule's `state`.
        beta1: The decay rate of the average of g.
        beta2: That of the average of g².

    Examples:
        >>> m, v = moments(g, state, *h.betas)
    """
    state.exp_avg = ema(state.exp_avg, g, beta1)
    state.exp_avg_sq = ema_of_square(state.exp_avg_sq, g, beta2)
    limit_rounding(state, "exp_avg", sqrt(state.exp_avg_sq) / sqrt(debias(beta2, state)), beta1)
    return state.exp_avg, state.exp_avg_sq


def debias(beta: Value, state: State) -> Value:
    """1 − β^t: the share of its true size that an average started at zero has reached.

    Args:
        beta: The average's decay rate.
        state: The rule's `state`.

    Examples:
        >>> corrected = state.exp_avg / debias(h.betas[0], state)
    """
    return 1 - beta**state.step


def adam_update(m: Value, v: Value, state: State, lr: Value, betas: tuple[Value, Value], eps: Value) -> Value:
    """Adam's update, lr·m̂ / (√v̂ + ε).

    Args:
        m: The first moment.
        v: The second moment.
        state: The rule's `state`.
        lr: The learning rate.
        betas: The moments' decay rates, for the bias correction.
        eps: ε.

    Examples:
        >>> update = adam_update(state.exp_avg, state.exp_avg_sq, state, h.lr, h.betas, h.eps)
    """
    return lr / debias(betas[0], state) * m / (sqrt(v) / sqrt(debias(betas[1], state)) + eps)


def cautious(update: Value, g: Value, along: Value | None = None) -> Value:
    """Drops the entries that disagree with the gradient, and scales up the rest (Liang et al., 2024).

    Args:
        update: What is to be subtracted from the weight.
        g: The gradient.
        along: A simpler value with the update's signs, such as the momentum. Counting then reads less memory.

    Examples:
        >>> update = cautious(h.lr * state.exp_avg, g)
    """
    agrees = (update if along is None else along) * g > 0
    return where(agrees, update / maximum(mean(agrees), 1e-3), 0)


def masked(w: Value, g: Value | None, h: Options, update: Value, shrink: Value) -> tuple[Value, Value]:
    """The update after the option `caution`, and the decay's share after `cautious_weight_decay`.

    It is for a rule that cannot end in `descend`.

    Args:
        w: The weight.
        g: The gradient. With None, the class refuses `caution`.
        h: The rule's `h`.
        update: What is to be subtracted from the weight.
        shrink: The share of w that weight decay takes.

    Examples:
        >>> update, shrink = masked(w, g, h, h.lr * g, h.lr * h.weight_decay)
        >>> new = (w - update) * (1 - shrink)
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

    Args:
        w: The weight.
        g: The gradient.
        h: The rule's `h`.
        update: What to subtract from the weight.
        *more: More parts of the update, which are subtracted one by one.
        shrink: The share of w that weight decay takes, or None.
        subtract: Takes shrink·w away instead of multiplying, which rounds as some libraries do.
        along: As in `cautious`.

    Examples:
        >>> new = descend(w, g, h, h.lr * g, shrink=h.lr * h.weight_decay)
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
