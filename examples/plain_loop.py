"""A plain training loop: a small classifier, with a schedule and with clipping inside the step."""

import argparse

import torch
from torch import nn

import fusestep


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    teacher = nn.Linear(32, 10).requires_grad_(False)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = fusestep.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    for step in range(1, args.steps + 1):
        x = torch.randn(128, 32)
        loss = nn.functional.cross_entropy(model(x), teacher(x).argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}")


if __name__ == "__main__":
    main()
