"""MuSGD from its equations, in plain torch.

It stands for ultralytics' class, whose licence keeps it out of the tests. test_musgd.py holds it to
values that the real one has computed.
"""

import torch


def orthogonalized(matrix):
    x = matrix.bfloat16()
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        wide = x.float() if len(x) <= x.shape[1] else x.float().T
        gram = (wide @ wide.T).bfloat16().float()
        polynomial = (-4.775 * gram + 2.0315 * gram @ gram).bfloat16().float()
        wide = (3.4445 * wide + polynomial @ wide).bfloat16()
        x = wide if len(x) <= x.shape[1] else wide.T
    return x.to(matrix.dtype)


class MuSGD(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        momentum=0.0,
        weight_decay=0.0,
        nesterov=False,
        use_muon=False,
        muon=0.5,
        sgd=0.5,
    ):
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, defaults | {"use_muon": use_muon})
        self.muon, self.sgd = muon, sgd

    def _buffer(self, p, key):
        return self.state[p].setdefault(key, torch.zeros_like(p))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            mu, nesterov = group["momentum"], group["nesterov"]
            for p in (p for p in group["params"] if p.grad is not None):
                g, lr, key = p.grad, group["lr"], "momentum_buffer"
                if group["use_muon"]:
                    b = self._buffer(p, key).mul_(mu).add_((1 - mu) * g)
                    direction = orthogonalized((mu * b + (1 - mu) * g if nesterov else b).flatten(1))
                    p -= self.muon * lr * max(1, p.shape[-2] / p.shape[-1]) ** 0.5 * direction.view(p.shape)
                    lr, key = self.sgd * lr, "momentum_buffer_SGD"
                d = g + group["weight_decay"] * p if group["weight_decay"] else g
                v = self._buffer(p, key).mul_(mu).add_(d)
                p -= lr * (d + mu * v if nesterov else v)
