"""Optimizers for embedding tables, of which a step changes a few rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ..extend import CommonOptions, Params
from ..rule import Options, Slot, State, Value, Weight, debias, decay, descend, mean, moments, sqrt, where
from .adam import AdamLike
from .adaptive import AdagradLike
from .signatures import Betas


class SparseAdam(AdamLike, family="SparseAdam", non_negative=("eps",)):
    """Adam on the entries that a gradient names, as `torch.optim.SparseAdam`.

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  w ← w − lr·√(1 − β2^t) / (1 − β1^t) · m / (√v + ε)

    Duplicates are summed first. The other entries keep their weights and moments, and t counts every step.
    A dense gradient, which torch refuses, names all entries.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, maximize=maximize), **options)
        if any(p.is_sparse for group in self.param_groups for p in group["params"]):
            raise ValueError("SparseAdam requires dense parameter tensors. Only gradients may be sparse")

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        beta1, beta2 = h.betas
        m, v = moments(g, state, beta1, beta2)
        size = h.lr * sqrt(debias(beta2, state)) / debias(beta1, state)
        return descend(w, g, h, size * (m / (sqrt(v) + h.eps)))

    def check_sparse(self, group: Mapping[str, Any], label: str) -> None:
        """Takes sparse gradients."""

    def updates_named_entries(self, group: Mapping[str, Any]) -> bool:
        return True

    def to_peer(
        self, group: dict[str, Any], states: list[dict[str, Any]], settings: Mapping[str, Any]
    ) -> None:
        for state in states:
            state["step"] = int(state["step"])


class RowWiseAdagrad(AdagradLike, family="RowWiseAdagrad"):
    """Adagrad with one sum for each row, by the formula of torchrec's `RowWiseAdagrad`.

        s ← s + mean(g²) over the row;  w ← w − lr / (1 + (t − 1)η) · g / (√s + ε)

    A row is all that shares the first index, and a vector is one row. The options are `Adagrad`'s.
    """

    matrix_view = "flatten"
    slots = {"sum": Slot("square", per="row", init="initial_accumulator_value", keepdim=True)}

    @staticmethod
    def rule(w: Weight, g: Value, state: State, h: Options) -> Value:
        shrink, g = decay(w, g, h, h.decoupled_weight_decay)
        state.sum = state.sum + mean(g * g, "row")
        rate = h.lr / (1 + (state.step - 1) * h.lr_decay) / (sqrt(state.sum) + h.eps)
        # With ε = 0, a row that has had no gradient yet would be 0 / 0.
        return descend(w, g, h, where(g == 0, 0, rate * g), shrink=shrink)

    def updates_named_entries(self, group: Mapping[str, Any]) -> bool:
        return self.rule is RowWiseAdagrad.rule
