"""Small models and data for the tests of training loops."""

import importlib.util
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[2]


class Branching(nn.Module):
    """Has a tied weight, a frozen one, an unused one, and a branch that depends on the data."""

    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied, self.branch, self.frozen, self.unused = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        h = self.frozen(self.first(x).tanh())
        if x[0, 0] > 0:
            h = h + self.branch(h).sin()
        return self.tied(h).float().square().mean()


def batch(index, dtype=torch.float32, width=64):
    """Takes `Branching`'s branch in 2 batches of 5: alone in a step, first, last or not at all."""
    x = torch.randn(4, width, generator=torch.Generator().manual_seed(index))
    x[0, 0] = 1 if index % 5 in (0, 3) else -1
    return x.to(dtype)


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)).to(dtype)


def regression(rows=40, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 64, generator=generator)
    return torch.utils.data.TensorDataset(x.to(dtype), (3 * x[:, :4]).to(dtype))


def holds_no_gradient(weight):
    """Whether `.grad` is None, or a placeholder without memory."""
    grad = getattr(weight.grad, "_local_tensor", weight.grad)
    return grad is None or (type(grad) is not torch.Tensor and grad.value is None)


def script(path):
    """A script of the repository, as a module."""
    spec = importlib.util.spec_from_file_location(f"script_{Path(path).stem}", ROOT / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
