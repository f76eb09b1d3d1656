"""Momentum orthogonalised by Newton-Schulz."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack

from torch import Tensor, nn

from ..extend import (
    CommonOptions,
    Optimizer,
    Params,
    check_betas,
    labelled,
    one_of,
)
from ..rule import (
    MOMENTS,
    Options,
    Slot,
    State,
    Value,
    Weight,
    adam_update,
    count,
    decay,
    descend,
    lerp,
    maximum,
    moments,
    orthogonalize,
    sqrt,
)


class Muon(Optimizer, family="Muon", counts_steps=False):
    """Muon, as `torch.optim.Muon` (Jordan et al., 2024), for a whole model.

        b ← μb + (1 − μ)g;  w ← (1 − lr·λ)w − lr·s·NS(b), or with `nesterov` NS(μb + (1 − μ)g)

    NS is `ns_steps` of the Newton-Schulz iteration, in bf16. For an A×B matrix, s is √max(1, A / B), or
    0.2·√max(A, B) with `adjust_lr_fn="match_rms_adamw"`, or √(A / B) with `"spectral_unclamped"`. A weight
    of more than two dimensions is one matrix (`matrix_view="flatten"`) or a stack of them (`"stack"`).
    Groups with `use_muon=False` run AdamW, with `adamw_betas` and `adamw_eps`; `muon_groups` builds them.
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
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        *,
        matrix_view: Literal["flatten", "stack"] = "flatten",
        use_muon: bool = True,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        **options: Unpack[CommonOptions],
    ) -> None:
        defaults = dict(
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
        super().__init__(params, defaults, **options)
        for param, group, label in labelled(self.param_groups):
            self.check_weight(param, self.param_groups[group], label)

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, _ = decay(w, g, h, decoupled=True)
        if not h.use_muon:
            m, v = moments(g, state, *h.adamw_betas)
            return descend(w, g, h, adam_update(m, v, state, h.lr, h.adamw_betas, h.adamw_eps), shrink=shrink)
        b = state.momentum_buffer = lerp(state.momentum_buffer, g, 1 - h.momentum)
        update = lerp(b, g, 1 - h.momentum) if h.nesterov else b
        rows, columns = count(w, "column"), count(w, "row")
        if h.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * sqrt(maximum(rows, columns))
        elif h.adjust_lr_fn == "spectral_unclamped":
            scale = sqrt(rows / columns)
        else:
            scale = sqrt(maximum(1, rows / columns))
        return descend(w, g, h, h.lr * scale * orthogonalize(update), shrink=shrink)

    def check_group(self, group: Mapping[str, Any]) -> None:
        super().check_group(group)
        check_betas(group, name="adamw_betas")
        for name in ("momentum", "weight_decay", "eps", "adamw_eps"):
            if not group[name] >= 0:
                raise ValueError(f"{name} should be >= 0 but is: {group[name]}")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(f"Adjust learning rate function {group['adjust_lr_fn']} is not supported")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Invalid ns_coefficients: {group['ns_coefficients']}. It holds three numbers")
        if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"Invalid ns_steps: {group['ns_steps']}. It is a whole number below 100")
        one_of("matrix_view", group["matrix_view"], ("flatten", "stack"))

    def check_weight(self, param: Tensor, group: Mapping[str, Any], label: str) -> None:
        if group["use_muon"] and param.ndim < 2:
            raise ValueError(
                f"Muon only supports 2D parameters and larger, but {label} has shape {tuple(param.shape)}. "
                "Put it in a group with use_muon=False; fusestep.muon_groups(model) does that"
            )

    def rule_name(self, group: Mapping[str, Any]) -> str:
        return "Muon" if group["use_muon"] else "AdamW"

    def group_from_peer(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"use_muon": True, **super().group_from_peer(group)}


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Two named groups for `Muon`: the hidden matrices, then what is better left to AdamW.

    AdamW gets embeddings, norms, biases and the output head. The head is what `get_output_embeddings()`
    returns if the model has one, and otherwise its last linear layer. Frozen weights are left out, and so
    is a group that would be empty.
    """
    linears = [each for each in model.modules() if isinstance(each, nn.Linear)]
    head = getattr(model, "get_output_embeddings", lambda: None)() or (linears[-1] if linears else None)
    spared = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
    others = {
        id(p)
        for each in model.modules()
        if each is head or isinstance(each, spared)
        for p in each.parameters()
    }
    groups: dict[bool, list[tuple[str, Tensor]]] = {True: [], False: []}
    for name, param in model.named_parameters():
        if param.requires_grad:
            # Position tables and class tokens are often bare parameters.
            by_name = any(word in name.rpartition(".")[2] for word in ("embed", "token", "bias"))
            matrix = sum(size > 1 for size in param.shape) >= 2
            groups[matrix and id(param) not in others and not by_name].append((name, param))
    return [{"params": params, "use_muon": use_muon} for use_muon, params in groups.items() if params]
