"""Momentum orthogonalised by Newton-Schulz."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Optimizer, Params, check_betas, is_stack, labelled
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
    decay,
    descend,
    from_group,
    lerp,
    maximum,
    moments,
    optional,
    orthogonalize,
)

Coefficients = tuple[float, float, float] | Sequence[tuple[float, float, float]] | str
Method = Literal["plain", "gram"]
# What other Muons call the options of an AdamW group, and what `Muon` does.
_ADAMW_KEYS = {"adamw_lr": "lr", "adamw_wd": "weight_decay", "betas": "adamw_betas", "eps": "adamw_eps"}


def check_ns_steps(group: Mapping[str, Any]) -> None:
    if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
        raise ValueError(f"Invalid ns_steps: {group['ns_steps']}. It must be a whole number below 100")


class MuonLike(Optimizer):
    """An optimizer that orthogonalises the updates of matrices, and leaves other weights to AdamW."""

    matrix_view = "flatten"

    @staticmethod
    def iteration(group: Mapping[str, Any]) -> NewtonSchulz:
        """The iteration that a group's options describe."""
        return NewtonSchulz(
            group["ns_coefficients"], group["ns_steps"], group["eps"], group.get("ns_method", "plain")
        )

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_ns_steps(group)
        self.iteration(group)
        is_stack(group["matrix_view"], ())
        if group.get("split_rows") is not None and not isinstance(self, Muon):
            raise ValueError(f"{type(self).__name__} does not take split_rows. Muon does")

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if group.get("use_muon") and param.ndim < 2:
            raise ValueError(
                f"Muon only supports 2D parameters and larger, but {label} has shape {tuple(param.shape)}. "
                "Put it in a group with use_muon=False; fusestep.muon_groups(model) does that"
            )

    def check_weights(self) -> None:
        for param, group, label in labelled(self.param_groups):
            self.check_weight(param, self.param_groups[group], label)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. The constructor's `matrix_view="stack"` overrides the one from `muon_groups`."""
        view = param_group.get("matrix_view") if isinstance(param_group, dict) else None
        if self.defaults["matrix_view"] == "stack" and str(view).startswith("stack:"):
            param_group["matrix_view"] = "stack"
        super().add_param_group(param_group)

    def rule_name(self, group: Mapping[str, Any]) -> str:
        return type(self).__name__ if group.get("use_muon", True) else "AdamW"


def _scale(rows: Any, columns: Any, adjust_lr_fn: Any, larger: Callable[[Any, Any], Any]) -> Any:
    """The update's scale s. With `larger` as `maximum` it takes a rule's values; with `max`, numbers."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * larger(rows, columns) ** 0.5
    return (rows / columns if adjust_lr_fn == "spectral_unclamped" else larger(1, rows / columns)) ** 0.5


def _in_pieces(x: Tensor, iteration: NewtonSchulz, split: int | list[int], adjust_lr_fn: Any) -> Tensor:
    """Orthogonalises each piece of `split_rows`, and applies its scale, which differs between pieces."""
    matrices = x.flatten(2).bfloat16()
    _, rows, columns = matrices.shape
    pieces = (
        matrices.split(split, 1) if isinstance(split, list) else [matrices.view(-1, rows // split, columns)]
    )
    scaled = [
        iteration(each).to(x.dtype) * _scale(each.shape[1], columns, adjust_lr_fn, max) for each in pieces
    ]
    return torch.cat(scaled, 1).reshape(x.shape)


def _is_split(split: Any) -> bool:
    sizes = split if isinstance(split, tuple | list) else [split]
    return bool(sizes) and all(type(size) is int and size > 0 for size in sizes)


class Muon(MuonLike, family="Muon", peer_keys=("ns_steps",), counts_steps=False):
    """Muon, which orthogonalizes each hidden matrix's momentum. The other weights get AdamW.

    It replaces `torch.optim.Muon`. From Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural
    networks".

        b ← μb + (1 − μ)g;  w ← (1 − lr·λ)w − lr·s·NS(b)

    NS is the Newton-Schulz iteration, in bf16, which brings a matrix's singular values near 1. Groups with
    `use_muon=False` run AdamW, so one optimizer takes a whole model.

    Args:
        params: Parameter groups, such as those of [fusestep.muon_groups][], or matrices alone.
        lr: The learning rate.
        weight_decay: λ, the decoupled weight decay.
        momentum: μ, the momentum factor.
        nesterov: Orthogonalizes μb + (1 − μ)g in place of b.
        ns_coefficients: The iteration's (a, b, c); a list of such triples, one for each iteration with the
            last repeated; or `"original"`, `"quintic"`, `"polar_express"` or `"polar_express_safer"`.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Picks s for an A×B matrix. By default it is √max(1, A / B). `"match_rms_adamw"` is
            0.2·√max(A, B), with which AdamW's learning rate carries over. `"spectral_unclamped"` is √(A / B).
        matrix_view: Whether a weight of more than two dimensions is the matrix `w.flatten(1)` (`"flatten"`),
            or a `"stack"` of matrices.
        use_muon: False runs AdamW, with the group's own `lr` and `weight_decay`. Set it for each group.
        adamw_betas: The betas of the groups that run AdamW.
        adamw_eps: The epsilon of those groups.
        ns_method: `"gram"` iterates on the smaller of XXᵀ and XᵀX, which takes fewer products unless X is
            square.
        split_rows: Cuts each matrix into this many equal pieces, or into pieces of the listed numbers of
            rows. Each piece, such as a head or the Q of a fused QKV, is a matrix of its own.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> optimizer = fusestep.Muon(fusestep.muon_groups(model), lr=1e-3, adjust_lr_fn="match_rms_adamw")
        >>> loss_fn(model(x), y).backward()
        >>> optimizer.step()
    """

    slots = {
        "momentum_buffer": Slot("signed", narrowest="int8", flush="eps"),
        **{name: replace(slot, flush="adamw_eps") for name, slot in MOMENTS.items()},
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        *,
        matrix_view: Literal["flatten", "stack"] = "flatten",
        use_muon: bool = True,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        ns_method: Method = "plain",
        split_rows: int | Sequence[int] | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults: dict[str, Any] = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            matrix_view=matrix_view,
            use_muon=use_muon,
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
        )
        # Only if set: Distributed Checkpoint raises for a key of the group that the saved files lack.
        if ns_method != "plain":
            defaults["ns_method"] = ns_method
        if split_rows is not None:
            defaults["split_rows"] = split_rows
        super().__init__(params, defaults, **options)
        self.check_weights()

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, _ = decay(w, g, h, decoupled=True)
        if not h.use_muon:
            m, v = moments(g, state, *h.adamw_betas)
            return descend(w, g, h, adam_update(m, v, state, h.lr, h.adamw_betas, h.adamw_eps), shrink=shrink)
        b = state.momentum_buffer = lerp(state.momentum_buffer, g, 1 - h.momentum)
        update = lerp(b, g, 1 - h.momentum) if h.nesterov else b
        if (split := optional(h, "split_rows")) is not None:
            update = h.lr * call(_in_pieces, update, from_group(Muon.iteration), split, h.adjust_lr_fn)
        else:
            scale = _scale(count(w, "column"), count(w, "row"), h.adjust_lr_fn, maximum)
            update = h.lr * scale * orthogonalize(update)
        return descend(w, g, h, update, shrink=shrink)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. One for AdamW may not have a key that looks like AdamW's option and is not read."""
        if isinstance(param_group, dict) and not param_group.get("use_muon", self.defaults["use_muon"]):
            for key, meant in _ADAMW_KEYS.items():
                # The group of another Muon has every default, so both kinds of eps.
                if key in param_group and not (key in self.defaults and meant in param_group):
                    raise ValueError(f"a group with use_muon=False does not read {key!r}. Name it {meant!r}")
        super().add_param_group(param_group)

    def check_group(self, group: Mapping[str, Any]) -> None:
        check_betas(group, name="adamw_betas")
        for name in ("momentum", "weight_decay", "eps", "adamw_eps"):
            if not group[name] >= 0:
                raise ValueError(f"{name} should be >= 0 but is: {group[name]}")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(f"Adjust learning rate function {group['adjust_lr_fn']} is not supported")
        super().check_group(group)
        if (split := group.get("split_rows")) is not None and not _is_split(split):
            raise ValueError(
                f"Invalid split_rows: {split!r}. It must be a count of pieces, or a list of their rows"
            )

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        super().check_weight(param, group, label)
        if group["use_muon"] and (split := group.get("split_rows")) is not None:
            rows = param.shape[-2 if is_stack(group["matrix_view"], param.shape) else 0]
            if rows % split if isinstance(split, int) else rows != sum(split):
                raise ValueError(f"split_rows={split} does not fit the {rows} rows of {label}")

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"use_muon": True, **super().group_from_peer(group)}
