"""What `track_norms` costs, and what the same figures cost with torch.

`python benchmarks/norms.py` times AdamW on GPT-2's shapes, all in turns, in one process.
"""

import statistics

import torch
from tabulate import tabulate

import fusestep
from fusestep.cli import machine, measure
from fusestep.cli.contenders import transformer


def weights():
    params = [torch.nn.Parameter(torch.randn(shape) * 0.02) for shape in transformer(50_000_000)]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def with_torch():
    """It keeps the copy of the weights between steps, which spares it the allocation."""
    params = weights()
    optimizer, old = torch.optim.AdamW(params, fused=True), [torch.empty_like(p) for p in params]

    @torch.no_grad()
    def step():
        grad = torch._foreach_norm([p.grad for p in params])
        torch._foreach_copy_(old, params)
        optimizer.step()
        torch._foreach_sub_(old, params)
        return [torch.stack(each) for each in (grad, torch._foreach_norm(params), torch._foreach_norm(old))]

    return step


if __name__ == "__main__":
    options = ({}, dict(track_norms=True), dict(max_grad_norm_per_weight=1.0), dict(skip_spikes=6.0))
    steps = {", ".join(each) or "no option": fusestep.AdamW(weights(), **each).step for each in options}
    steps["torch's fused AdamW, with _foreach_norm"] = with_torch()
    times = map(statistics.median, measure.take_turns(list(steps.values()), torch.device("cpu"), 15))
    times = dict(zip(steps, times, strict=True))
    print(machine.describe()["processor"])
    rows = [(name, 1e3 * x, x / times["no option"], x / times["track_norms"]) for name, x in times.items()]
    print(tabulate(rows, ["", "ms", "÷ no option", "÷ track_norms"], floatfmt=".2f"))
