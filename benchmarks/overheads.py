"""What an optimizer costs beyond its steady step: planning weights, and starting up.

`python benchmarks/overheads.py` times ours and torch's default AdamW in turns, in one process.
"""

import random
import statistics
import time

import torch
from tabulate import tabulate

import fusestep
from fusestep.cli import machine, measure
from fusestep.cli.cases import SMALL_NETWORK

CLASSES = (fusestep.AdamW, torch.optim.AdamW)
CPU = torch.device("cpu")


def step_some(optimizer, chosen):
    params = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    for i in chosen:
        params[i].grad = torch.ones(16, 16)
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def experts(count=2000, each=16, steps=150):
    """Seconds for the first steps, with compilation, and for as many once every weight has been seen."""
    optimizers = [cls([torch.nn.Parameter(torch.ones(16, 16)) for _ in range(count)]) for cls in CLASSES]
    rng = random.Random(0)

    def run(choices):
        times = [[step_some(optimizer, chosen) for optimizer in optimizers] for chosen in choices]
        return [sum(column) for column in zip(*times, strict=True)]

    first = run(rng.sample(range(count), each) for _ in range(steps))
    run(range(start, start + each) for start in range(0, count, each))
    return first, run(rng.sample(range(count), each) for _ in range(steps))


def short_life(shapes, steps, rounds):
    """Seconds to build an optimizer and take some steps."""

    def life(cls):
        params = [torch.nn.Parameter(torch.ones(shape)) for shape in shapes]
        for p in params:
            p.grad = torch.ones_like(p)

        def run():
            optimizer = cls(params)
            for _ in range(steps):
                optimizer.step()

        return run

    return list(map(statistics.median, measure.take_turns(list(map(life, CLASSES)), CPU, rounds)))


if __name__ == "__main__":
    torch.optim.AdamW([torch.ones(1)])  # torch imports its compiler with the first optimizer of any kind
    first, later = experts()
    rows = {
        "16 random weights of 2,000, the first 150 steps, with compilation": first,
        "The same with a second optimizer, which compiles nothing": experts()[0],
        "150 more, once each weight has been seen": later,
        "Build an optimizer of six tensors, and take three steps": short_life(SMALL_NETWORK, 3, 31),
        "Build an optimizer of 10,000 tensors, and take one step": short_life([(16, 16)] * 10_000, 1, 7),
    }
    print(machine.describe()["processor"])
    table = [(name, 1e3 * ours, 1e3 * peer, peer / ours) for name, (ours, peer) in rows.items()]
    print(tabulate(table, ["", "ours, ms", "torch, ms", "torch / ours"], floatfmt=".2f"))
