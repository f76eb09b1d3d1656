"""The set-up that needs least memory: bf16 weights, int8 state, and no gradients kept.

Activation checkpointing does the same for the activations. The default sizes are small because a
processor without bf16 instructions multiplies bf16 matrices slowly.
"""

import argparse

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    width, where = args.width, {"device": args.device, "dtype": torch.bfloat16}
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(2)
    ).to(**where)
    optimizer = fusestep.AdamW(blocks.parameters(), lr=3e-3, weight_format="stochastic", state_format="int8")
    optimizer.step_in_backward()

    inputs = torch.randn(16, width, **where)
    for step in range(1, args.steps + 1):
        x = inputs
        for block in blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        loss = nn.functional.mse_loss(x.float(), inputs.flip(1).float())
        loss.backward()  # each weight moves here, and its gradient is freed
        optimizer.step()
        if step in (1, args.steps) or step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    params = list(blocks.parameters())
    held = [*params, *(p.grad for p in params if p.grad is not None)]
    held += [tensor for state in optimizer.state.values() for tensor in state.values()]
    each = sum(tensor.nbytes for tensor in held) / sum(p.numel() for p in params)
    print(f"{each:.2f} bytes a parameter; fp32 weights, gradients and AdamW state take 16")


if __name__ == "__main__":
    main()
