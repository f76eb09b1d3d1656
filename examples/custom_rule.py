"""An optimizer of your own: Yogi (Zaheer et al., 2018), fused. See docs/reference/rules.md."""

import torch

import fusestep
from fusestep.rule import Slot, adam_update, descend, ema, sign


class Yogi(fusestep.Optimizer):
    slots = {"exp_avg": Slot("signed", init=1e-6), "exp_avg_sq": Slot("square", init=1e-6)}

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.999), eps=1e-3, weight_decay=0.0, **options):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay), **options)

    @staticmethod
    def rule(w, g, state, h):
        beta1, beta2 = h.betas
        m = state.exp_avg = ema(state.exp_avg, g, beta1)
        v = state.exp_avg_sq = state.exp_avg_sq - (1 - beta2) * sign(state.exp_avg_sq - g * g) * g * g
        update = adam_update(m, v, state, h.lr, h.betas, h.eps)
        return descend(w, g, h, update, shrink=h.lr * h.weight_decay)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, x = torch.nn.Linear(128, 64).bfloat16(), torch.randn(256, 128).bfloat16()
    optimizer = Yogi(model.parameters(), lr=1e-2, state_format="int8", max_grad_norm=1.0)
    print(optimizer.explain())
    for step in range(61):
        loss = (model(x) - x[:, :64]).float().square().mean()
        optimizer.minimize(loss)
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
