"""One optimizer with a group for every format.

`python every_format.py resume IN OUT` goes on from a checkpoint. `record OUT` made checkpoint_v1.pt, which
stands for users' files and so is never made again: a new format version gets a file of its own.
"""

import sys

import torch

import fusestep

PAIRS = [
    (torch.bfloat16, "master32", "fp32"),
    (torch.float16, "master32", "bf16"),
    (torch.bfloat16, "master24", "int8"),
    (torch.float16, "master24", "int4"),
    (torch.bfloat16, "stochastic", "int4"),
    (torch.float16, "nearest", "scaled_fp16"),
]


def pattern(step):
    """Exact in every dtype, and owing nothing to torch's generator."""
    return ((torch.arange(59 * 70) * (2 * step + 37) + step) % 251 - 125).reshape(59, 70) / 128


def start():
    params = [torch.nn.Parameter(pattern(100).to(dtype)) for dtype, _, _ in PAIRS]
    groups = [
        {"params": [p], "weight_format": weight, "state_format": state}
        for p, (_, weight, state) in zip(params, PAIRS, strict=True)
    ]
    return params, fusestep.AdamW(groups, lr=1e-2, seed=7)


def advance(params, optimizer, steps):
    for step in steps:
        for p in params:
            p.grad = pattern(step).to(p.dtype)
        optimizer.step()
    return {"weights": [p.detach() for p in params], "optimizer": optimizer.state_dict()}


def restore(saved, weights_first=True):
    params, optimizer = start()
    if not weights_first:
        optimizer.load_state_dict(saved["optimizer"])
    for p, value in zip(params, saved["weights"], strict=True):
        p.data.copy_(value)
    if weights_first:
        optimizer.load_state_dict(saved["optimizer"])
    return params, optimizer


def samples(params, optimizer):
    return torch.stack([optimizer.master_weight(p).flatten()[::13] for p in params])


if __name__ == "__main__":
    if sys.argv[1] == "resume":
        torch.save(advance(*restore(torch.load(sys.argv[2], weights_only=True)), range(3, 6)), sys.argv[3])
    else:
        saved = advance(*start(), range(3))
        run = restore(saved)
        advance(*run, range(3, 6))
        torch.save(saved | {"after_three_more_steps": samples(*run)}, sys.argv[2])
