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
    """Adam for embedding tables with `sparse=True`: it updates only the rows that were looked up.

    It replaces `torch.optim.SparseAdam`. From Kingma and Ba, 2015, "Adam: A Method for Stochastic
    Optimization" (arXiv:1412.6980).

        m ← β1·m + (1 − β1)g;  v ← β2·v + (1 − β2)g²;  w ← w − lr·√(1 − β2^t) / (1 − β1^t) · m / (√v + ε)

    Duplicate indices are summed first. The other entries keep their weights and moments, and t counts every
    step. A dense gradient, which torch refuses, updates all entries.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        betas: β1 and β2, the decay rates of the moving averages of g and g².
        eps: ε, which keeps the denominator above zero.
        maximize: Maximizes the objective instead of minimizing it.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> table = torch.nn.Embedding(1000, 64, sparse=True)
        >>> optimizer = fusestep.SparseAdam(table.parameters(), lr=1e-3)
        >>> table(torch.tensor([7, 3])).sum().backward()
        >>> optimizer.step()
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
    """Adagrad with one number of state for each row, for very large embedding tables.

    It replaces torchrec's `RowWiseAdagrad`. From Duchi et al., 2011, "Adaptive Subgradient Methods for Online
    Learning and Stochastic Optimization".

        s ← s + mean(g²) over the row;  w ← w − lr / (1 + (t − 1)η) · g / (√s + ε)

    A row is all that shares the first index, and a vector is one row. With a sparse gradient, a step touches
    only the rows that were looked up.

    Args:
        params: The parameters to optimize, named or not, or dicts that define parameter groups.
        lr: The learning rate.
        lr_decay: η, by which the learning rate falls with each step.
        weight_decay: λ, the L2 penalty: λw is added to g.
        initial_accumulator_value: The starting value of s.
        eps: ε, which keeps the denominator above zero.
        foreach: Has no effect: the step is always fused.
        maximize: Maximizes the objective instead of minimizing it.
        decoupled_weight_decay: Decays as AdamW does, w ← (1 − lr·λ)w, instead of adding λw to g.
        **options: The options of every optimizer, such as `state_format`, `max_grad_norm` and `ema_decay`.
            [fusestep.Optimizer][] lists them.

    Examples:
        >>> table = torch.nn.Embedding(1000, 64, sparse=True)
        >>> optimizer = fusestep.RowWiseAdagrad(table.parameters(), lr=1e-2)
        >>> table(torch.tensor([7, 3])).sum().backward()
        >>> optimizer.step()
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
