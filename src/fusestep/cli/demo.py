"""`demo`: the same training with torch's AdamW and with ours."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from tqdm import trange

from .. import AdamW
from . import machine
from .gpt import GPT, Corpus
from .measure import bytes_held

_WIDTH, _DEPTH, _CONTEXT, _BATCH = 192, 4, 64, 8
_RUNS: dict[str, tuple[Callable[..., torch.optim.Optimizer], torch.dtype]] = {
    "torch.optim.AdamW": (torch.optim.AdamW, torch.float32),
    "torch.optim.AdamW, fused=True": (functools.partial(torch.optim.AdamW, fused=True), torch.float32),
    "fusestep.AdamW": (AdamW, torch.float32),
    "fusestep.AdamW, bf16 master24, int8": (
        functools.partial(AdamW, weight_format="master24", state_format="int8"),
        torch.bfloat16,
    ),
}


class _Run:
    def __init__(self, make: Callable[..., torch.optim.Optimizer], dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.model = GPT(_WIDTH, _DEPTH, _CONTEXT).to(dtype)
        self.optimizer = make(self.model.parameters(), lr=1e-3, betas=(0.9, 0.99))
        self.step_times: list[float] = []
        self.whole_times: list[float] = []

    def train_on(self, windows: torch.Tensor) -> float:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model.loss(windows)
        loss.backward()
        middle = time.perf_counter()
        self.optimizer.step()
        self.step_times.append(time.perf_counter() - middle)
        self.whole_times.append(time.perf_counter() - start)
        return loss.item()


def run(steps: int) -> None:
    corpus, generator = Corpus(), torch.Generator().manual_seed(0)
    runs = {name: _Run(*how) for name, how in _RUNS.items()}
    size = sum(p.numel() for p in next(iter(runs.values())).model.parameters())
    print(f"A GPT of {size:,} parameters learns Python's language reference, byte by byte.")
    print(f"{len(runs)} copies take turns on the same batches, on {machine.processor()}.\n", flush=True)
    progress = trange(steps, unit="step")
    for _ in progress:
        windows = corpus.batch(_BATCH, _CONTEXT, generator)
        progress.set_postfix_str(
            "loss " + " ".join(f"{each.train_on(windows):.3f}" for each in runs.values())
        )

    held_out = corpus.batch(64, _CONTEXT, generator, validation=True)
    with torch.no_grad():
        rows = [
            (
                name,
                each.model.loss(held_out).item(),
                1e3 * statistics.median(each.step_times),
                1e3 * statistics.median(each.whole_times),
                bytes_held(each.optimizer) / 1e6,
            )
            for name, each in runs.items()
        ]
    headers = [
        "",
        "validation\nloss",
        "optimizer\nstep, ms",
        "whole\nstep, ms",
        "weights, gradients\nand state, MB",
    ]
    print("\n" + tabulate(rows, headers, floatfmt=("", ".4f", ".2f", ".1f", ".1f")))
