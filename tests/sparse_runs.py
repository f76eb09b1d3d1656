"""Steps on sparse gradients."""

import torch

OPTIONS = {
    "SGD": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "SparseAdam": {"lr": 0.01},
    "RowWiseAdagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
}
FORMATS = [
    (torch.bfloat16, "master32", "fp32"),
    (torch.bfloat16, "master24", "int8"),
    (torch.bfloat16, "stochastic", "int4"),
    (torch.bfloat16, "stochastic", "bf16"),
    (torch.float16, "nearest", "scaled_fp16"),
]
_COUNTS = [20, 3, 0, 70, 1]


def sparse_gradient(p, step, count=None, sparse_dim=1):
    """Unsorted, with duplicates, and of another size at each step. One in five is empty."""
    generator = torch.Generator().manual_seed(step)
    count = _COUNTS[step % len(_COUNTS)] if count is None else count
    indices = torch.stack([torch.randint(n, (count,), generator=generator) for n in p.shape[:sparse_dim]])
    wide = p.dtype if p.is_complex() else torch.float32
    values = torch.randn((count, *p.shape[sparse_dim:]), generator=generator, dtype=wide).to(p.dtype)
    return torch.sparse_coo_tensor(indices, values, p.shape, check_invariants=True).to(p.device)


def sparse_run(optimizer, steps=6, first=0, dense=False, **gradient):
    for step in range(first, first + steps):
        for p in optimizer.param_groups[0]["params"]:
            grad = sparse_gradient(p, step, **gradient)
            p.grad = grad.to_dense() if dense else grad
        optimizer.step()
    return optimizer


class SparseAdam(torch.optim.SparseAdam):
    """torch's, which gets a dense gradient as a sparse one that names every entry."""

    def step(self, closure=None):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        dense = {p: p.grad for p in params if not p.grad.is_sparse}
        for p, grad in dense.items():
            everything = torch.ones_like(p).nonzero().t()
            p.grad = torch.sparse_coo_tensor(everything, grad.flatten(), p.shape, check_invariants=True)
        super().step(closure)
        for p, grad in dense.items():
            p.grad = grad


class RowWiseAdagrad(torch.optim.Optimizer):
    """torchrec's formula in torch's operations, on gradients made dense."""

    def __init__(
        self,
        params,
        lr=1e-2,
        lr_decay=0,
        weight_decay=0,
        initial_accumulator_value=0,
        eps=1e-10,
        foreach=None,
        *,
        maximize=False,
    ):
        options = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, maximize=maximize)
        super().__init__(params, options | {"initial_accumulator_value": initial_accumulator_value})

    @torch.no_grad()
    def step(self):
        for group, p in ((x, p) for x in self.param_groups for p in x["params"] if p.grad is not None):
            state, g = self.state[p], p.grad.to_dense() * (-1 if group["maximize"] else 1)
            g = g + group["weight_decay"] * p if group["weight_decay"] else g
            means = g.square().mean(list(range(p.ndim > 1, p.ndim)), keepdim=True)
            state["sum"] = state.get("sum", group["initial_accumulator_value"]) + means
            state["step"] = state.get("step", torch.tensor(0.0)) + 1
            rate = group["lr"] / (1 + (float(state["step"]) - 1) * group["lr_decay"])
            p -= rate * g / (state["sum"].sqrt() + group["eps"])
