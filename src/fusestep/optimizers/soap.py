"""Adam in the eigenbases of a gradient's second moments."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_betas, count_in_group, one_of
from ..rule import (
    Opaque,
    Options,
    Slot,
    State,
    Value,
    Weight,
    call,
    clamp,
    count,
    from_group,
    lerp,
    masked,
    matmul_dtype,
    rms,
    sqrt,
    where,
)
from .signatures import Betas

_MOST_SIDES = 8
_NARROW_LIMIT = 2  # on |m̂| / √v̂ with narrow state; with exact moments the ratio hardly ever gets so large
_SYMMETRIC_BLOCK = 384  # rows of GGᵀ that a CPU forms at a time, up to the diagonal (Intel Xeon, Ice Lake)
_WIDE = 64  # entries after a side from which many small products beat moving it to the end (Intel Xeon)
_PEERS_KEYS = ("GG", "Q", "precondition_frequency", "shampoo_beta")

Factors = Sequence[Tensor | None]  # one for each side, or None where a side is left as it is


class _Sides(NamedTuple):
    """How a group cuts a weight into sides."""

    largest: int
    merge: bool
    vectors: bool
    channels_last: bool

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "_Sides":
        merge = bool(group["merge_dims"])
        permuted = merge and group["data_format"] == "channels_last"
        return cls(int(group["max_precondition_dim"]), merge, bool(group["precondition_1d"]), permuted)

    def sizes(self, shape: Sequence[int]) -> list[int]:
        if not self.merge or len(shape) < 2:
            return list(shape)
        sizes = [1]
        for size in [shape[i] for i in (0, 3, 1, 2)] if self.channels_last and len(shape) == 4 else shape:
            if sizes[-1] * size > self.largest:
                sizes.append(1)
            sizes[-1] *= size
        return sizes

    def factored(self, shape: Sequence[int]) -> list[int | None]:
        """The size of each side that has a basis."""
        wanted = len(shape) > 1 or self.vectors
        return [size if wanted and size <= self.largest else None for size in self.sizes(shape)]

    def cut(self, x: Tensor) -> Tensor:
        moved = x.movedim(4, 2) if self.channels_last and x.ndim == 5 else x
        return moved.reshape(len(x), *self.sizes(x.shape[1:]))

    def uncut(self, y: Tensor, like: Tensor) -> Tensor:
        if self.channels_last and like.ndim == 5:
            return y.reshape(like.movedim(4, 2).shape).movedim(2, 4)
        return y.reshape(like.shape)


def _start(side: int, basis: bool, shape: tuple[int, ...], group: Mapping[str, Any]) -> Tensor | None:
    size = dict(enumerate(_Sides.of(group).factored(shape))).get(side)
    return None if size is None else torch.eye(size) if basis else torch.zeros(size, size)


def _for_products(x: Tensor) -> Tensor:
    return x.to(matmul_dtype(x.device)) if x.dtype == torch.bfloat16 else x


def _each_rotated(tensors: list[Tensor], bases: Factors, sides: _Sides, back: bool) -> list[Tensor]:
    tensors = list(map(_for_products, tensors))
    bases = [None if q is None else q.to(tensors[0].dtype) for q in bases]
    return [_rotated(x, bases, sides, back) for x in tensors]


def _rotated(x: Tensor, bases: Factors, sides: _Sides, back: bool) -> Tensor:
    if x.ndim == 3 and len(bases) == 2 and not sides.merge:  # the usual case
        left, right = bases
        if left is not None:  # a transposed basis on the left is slower
            x = torch.bmm(left, x) if back else torch.bmm(x.mT, left).mT
        return x if right is None else torch.bmm(x, right.mT if back else right)
    y = sides.cut(x)
    for side, q in enumerate(bases, 1):
        if q is not None:
            q, shape = q.mT if back else q, y.shape
            if side == y.ndim - 1:
                y = y.reshape(len(y), -1, shape[side]) @ q
            elif side == 1:
                y = q.mT @ y.flatten(2)
            elif (inner := math.prod(shape[side + 1 :])) >= _WIDE:
                y = q.mT[:, None] @ y.reshape(len(y), -1, shape[side], inner)
            else:
                y = y.movedim(side, -1)
                y = (y.reshape(len(y), -1, shape[side]) @ q).view(y.shape).movedim(-1, side)
            y = y.reshape(shape)
    return sides.uncut(y, x)


def _averaged_in(average: Tensor, rows: Tensor, beta: Any) -> Tensor:
    """β·average + (1 − β)·rows·rowsᵀ."""
    size = rows.shape[1]
    if not rows.is_cpu or rows.dtype != average.dtype or size < 2 * _SYMMETRIC_BLOCK:
        product = torch.bmm(rows, rows.mT).to(average.dtype)
        return torch.lerp(average, product, 1 - beta, out=product)
    result = torch.empty_like(average)
    for new, old, x in zip(result, average, rows, strict=True):
        for start in range(0, size, _SYMMETRIC_BLOCK):
            block, stop = slice(start, start + _SYMMETRIC_BLOCK), start + _SYMMETRIC_BLOCK
            torch.addmm(
                old[block, :stop], x[block], x[:stop].T, beta=beta, alpha=1 - beta, out=new[block, :stop]
            )
            new[:start, block] = new[block, :start].T
    return result


def _statistics(averages: Factors, g: Tensor, beta: Any, sides: _Sides) -> Factors:
    g = sides.cut(_for_products(g))
    return [
        None if x is None else _averaged_in(x, g.movedim(side, 1).reshape(*x.shape[:2], -1), beta)
        for side, x in enumerate(averages, 1)
    ]


def _basis(old: Tensor, average: Tensor, step: int) -> Tensor:
    if step == 1:
        # The solver would raise on a NaN, halfway through the step. The NaN still reaches the weights later.
        finite = average.nan_to_num(0, 0, 0)
        # fp64, because in fp32 the solver often fails on matrices of low rank. Only CPUs and CUDA have it.
        vectors: Tensor = torch.linalg.eigh((finite if finite.is_cuda else finite.cpu()).double())[1]
        return vectors.flip(2).to(old.dtype).to(old.device)
    # One power iteration. QR needs the strongest directions first. Their old order is then restored,
    # so that the second moment need not be permuted.
    directions = old.mT.contiguous()  # a row for each, which is the layout that QR works in
    product = directions @ average
    order = (directions * product).sum(2).argsort(dim=1, descending=True, stable=True)
    order = (order + torch.arange(len(old), device=old.device)[:, None] * old.shape[1]).flatten()
    columns = product.flatten(0, 1).index_select(0, order).view(old.shape).mT
    # `qr` would also form R. Other devices may lack the two halves.
    has_halves = columns.is_cpu or columns.is_cuda
    q: Tensor = (
        torch.linalg.householder_product(*torch.geqrf(columns)) if has_halves else torch.linalg.qr(columns)[0]
    )
    return q.mT.flatten(0, 1).index_select(0, order.argsort()).view(old.shape).mT


def _renewed(bases: Factors, averages: Factors, step: int) -> Factors:
    return [
        None if q is None or x is None else _basis(q, x, step) for q, x in zip(bases, averages, strict=True)
    ]


def _saturated(g: Value, w: Weight) -> Value:
    """Caps a finite gradient where its sum of squares could overflow, which would turn the bases into NaN."""
    largest_sum = 1e36 if w.epsilon > 1e-10 else 1e300  # fp32 or fp64, with room for the products with Q
    limit = sqrt(largest_sum / count(w, "matrix"))
    too_large = (abs(g) > limit) & (abs(g) < math.inf)
    return where(too_large, where(g < 0, -limit, limit), g)


class SOAP(
    Optimizer,
    family="SOAP",
    peer_always_has=("precondition_frequency",),
    non_negative=("weight_decay", "eps"),
):
    """SOAP: AdamW in the eigenbases of Shampoo's preconditioner. It takes fewer, but costlier, steps.

    It replaces `pytorch_optimizer.SOAP`. From Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo
    using Adam" (arXiv:2409.11321).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)R(g)²;  w ← (1 − lr·λ)(w − lr·R⁻¹(R(m) / (√v + ε)))

    R turns each dimension into the eigenbasis of its moving average of GGᵀ. The first step only finds those
    bases. With `state_format="bf16"` the matrix products take bf16 too, and otherwise fp32.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        shampoo_beta: The decay rate of the averages of GGᵀ; β2 by default.
        weight_decay: λ, the decoupled weight decay.
        precondition_frequency: One power iteration renews the bases in every so many steps.
        max_precondition_dim: A longer dimension is not rotated. A rotated one of length n keeps two n×n
            matrices.
        merge_dims: Merges neighbouring dimensions, up to `max_precondition_dim`.
        precondition_1d: Rotates vectors too.
        correct_bias: Applies Adam's bias correction.
        normalize_gradient: Scales the update to a root mean square of 1.
        data_format: The order of a four-dimensional weight's dimensions, for `merge_dims`.
        eps: ε, which keeps the denominator above zero.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.SOAP(model.parameters(), lr=3e-3)
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    matrix_view = "flatten"
    slots = {
        "exp_avg": Slot("signed", narrowest="int8", flush="eps"),
        "exp_avg_sq": Slot("square", narrowest="int8", flush="eps"),
        **{f"GG_{side}": Opaque(functools.partial(_start, side, False)) for side in range(_MOST_SIDES)},
        **{f"Q_{side}": Opaque(functools.partial(_start, side, True)) for side in range(_MOST_SIDES)},
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: Betas = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: Literal["channels_first", "channels_last"] = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            shampoo_beta=shampoo_beta,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
            max_precondition_dim=max_precondition_dim,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
            correct_bias=correct_bias,
            normalize_gradient=normalize_gradient,
            data_format=data_format,
            eps=eps,
            maximize=maximize,
        )
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        (beta1, beta2), first, sides = h.betas, state.step == 1, from_group(_Sides.of)
        g = _saturated(g, w)
        bases = [getattr(state, f"Q_{side}") for side in range(h.sides)]

        dtype = torch.bfloat16 if h.bf16 else None

        def rotated(*values: Value, back: bool = False) -> tuple[Value, ...]:
            if not bases:
                return values
            return call(_each_rotated, values, bases, sides, back, results=len(values), dtype=dtype)

        m = state.exp_avg = where(first, 0, lerp(state.exp_avg, g, 1 - beta1))
        rotated_g, rotated_m = rotated(g, m)
        v = state.exp_avg_sq = where(first, 0, lerp(state.exp_avg_sq, rotated_g**2, 1 - beta2))
        correction = where(first, 0, sqrt(1 - beta2 ** (state.step - 1)) / (1 - beta1 ** (state.step - 1)))
        ratio = where(first, 0, rotated_m / (sqrt(v) + h.eps))
        if bases and h.narrow:
            # Rotating spreads m's rounding over all directions, also those in which v is next to nothing.
            limit = where(first, 0, _NARROW_LIMIT / correction)
            ratio = clamp(ratio, -limit, limit)
        (update,) = rotated(ratio, back=True)
        if h.normalize_gradient:
            update = update / (rms(update) + h.eps)
        if bases:
            _renew(g, state, h, bases, dtype)
        update = h.lr * (correction if h.correct_bias else 1) * where(first, 0, update)
        update, shrink = masked(w, g, h, update, where(first, 0, h.lr * h.weight_decay))
        return (w - update) * (1 - shrink)

    def flags_for(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> Mapping[str, Hashable]:
        factored = _Sides.of(group).factored(shape)
        narrow = group["state_format"] != "fp32" and math.prod(shape) >= 4096
        bf16 = narrow and group["state_format"] == "bf16"
        return {"sides": len(factored) if any(factored) else 0, "narrow": narrow, "bf16": bf16}

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group)
        one_of("data_format", group["data_format"], ("channels_first", "channels_last"))
        if group["shampoo_beta"] is not None and not 0 <= group["shampoo_beta"] <= 1:
            raise ValueError(f"Invalid shampoo_beta: {group['shampoo_beta']}. It must be from 0 to 1")
        for name in ("precondition_frequency", "max_precondition_dim"):
            if not group[name] >= 1 or group[name] % 1:
                raise ValueError(f"Invalid {name}: {group[name]}. It must be a positive whole number")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if param.is_complex():
            raise RuntimeError(f"SOAP does not support complex parameters, such as {label}")
        if len(_Sides.of(group).sizes(param.shape)) > _MOST_SIDES:
            raise ValueError(
                f"SOAP takes up to {_MOST_SIDES} dimensions, and {label} has more. Use merge_dims"
            )

    def state_from_peer(self, state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        ours = {key: x for key, x in state.items() if key not in _PEERS_KEYS}
        for name in ("GG", "Q"):
            ours |= {f"{name}_{side}": x for side, x in enumerate(state.get(name, ())) if len(x)}
        return super().state_from_peer(ours, group)

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        count_in_group(group, states)
        for state in states:
            sides = range(len(_Sides.of(group).sizes(state["exp_avg"].shape)))
            state.update({name: [state.pop(f"{name}_{side}", []) for side in sides] for name in ("GG", "Q")})
            state["precondition_frequency"] = group["precondition_frequency"]
            state["shampoo_beta"] = (
                group["betas"][1] if group["shampoo_beta"] is None else group["shampoo_beta"]
            )


def _renew(g: Value, state: State, h: Options, bases: list[Value], dtype: torch.dtype | None) -> None:
    sides = range(len(bases))
    beta = h.betas[1] if h.shampoo_beta is None else h.shampoo_beta
    old = [getattr(state, f"GG_{side}") for side in sides]
    updated = call(_statistics, old, g, beta, from_group(_Sides.of), results=len(bases), dtype=dtype)
    for side, new in enumerate(updated):
        setattr(state, f"GG_{side}", new)
    averages = [getattr(state, f"GG_{side}") for side in sides]
    renewed = call(_renewed, bases, averages, state.step, results=len(bases), every=h.precondition_frequency)
    for side, new in enumerate(renewed):
        setattr(state, f"Q_{side}", new)
