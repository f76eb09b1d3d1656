"""A matrix optimizer of your own: Shampoo (Gupta et al., 2018). See docs/reference/rules.md."""

import torch

import fusestep
from fusestep.rule import Opaque, Slot, call, descend, ema, norm


def square(side, fill):
    return Opaque(lambda shape, group: fill * torch.eye(shape[side]) if len(shape) == 2 else None)


def accumulate(left, right, g, beta):
    return left.lerp(g @ g.mT, 1 - beta), right.lerp(g.mT @ g, 1 - beta)


def inverse_root(_, average, eps):
    values, vectors = torch.linalg.eigh(average.double())
    return vectors * (values + eps * values[:, -1:] + 1e-30).unsqueeze(1) ** -0.25 @ vectors.mT


class Shampoo(fusestep.Optimizer):
    slots = {"momentum": Slot(), "L": square(0, 0), "R": square(1, 0), "P": square(0, 1), "Q": square(1, 1)}

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99), eps=1e-4, every=10, **options):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, every=every), **options)

    @staticmethod
    def rule(w, g, state, h):
        m = state.momentum = ema(state.momentum, g, h.betas[0])
        if w.ndim < 2:
            return descend(w, g, h, h.lr * m)
        state.L, state.R = call(accumulate, state.L, state.R, g, h.betas[1], results=2)
        state.P = call(inverse_root, state.P, state.L, h.eps, every=h.every)
        state.Q = call(inverse_root, state.Q, state.R, h.eps, every=h.every)
        update = call(lambda p, x, q: p @ x @ q, state.P, m, state.Q)
        return descend(w, g, h, h.lr * norm(m) / (norm(update) + 1e-30) * update)  # as long as SGD's step


if __name__ == "__main__":
    torch.manual_seed(0)
    model, x = torch.nn.Linear(128, 64).bfloat16(), torch.randn(256, 128).bfloat16()
    optimizer = Shampoo(model.parameters(), lr=2.0, state_format="int8")
    for step in range(61):
        loss = (model(x) - x[:, :64]).float().square().mean()
        optimizer.minimize(loss)
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
