"""`bench`: runs cases and reports them."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from ..runtime.streaming import streaming_limit
from . import machine, measure
from .contenders import Case, Contender


def _filled(shape: tuple[int, ...], pool: Tensor) -> Tensor:
    """Random values repeat within a large tensor, as drawing them all would take longer than the timing."""
    flat = pool.new_empty(math.prod(shape))
    for part in flat.split(len(pool)):
        part.copy_(pool[: len(part)])
    return flat.view(shape).detach()


def _start(contender: Contender, device: torch.device) -> tuple[Any, float]:
    """The optimizer, and how long its first step took."""
    generator = torch.Generator().manual_seed(0)
    values, grads = (
        (scale * torch.randn(100_003, generator=generator)).to(device, contender.dtype)
        for scale in (0.02, 1e-3)
    )
    params = [torch.nn.Parameter(_filled(shape, values)) for shape in contender.shapes]
    for param in params:
        if contender.sparse:
            contender.sparse(param)
        else:
            param.grad = _filled(param.shape, grads)
    optimizer = contender.make(list(params))
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer, measure.seconds(optimizer.step, device)


def run_case(case: Case, device: torch.device, rounds: int) -> dict[str, Any]:
    contenders = [case.ours, *case.peers]
    optimizers, firsts = zip(*(_start(each, device) for each in contenders), strict=True)
    limits = [] if case.ours.sparse else [streaming_limit(optimizers[0], every) for every in (False, True)]
    limits = limits[:1] if limits and limits[-1].passes == 1 else limits
    steps = [each.prepare(optimizer) for each, optimizer in zip(contenders, optimizers, strict=True)]
    times = measure.take_turns([*steps, *(each.step for each in limits)], device, case.rounds or rounds)
    ours, *others = (
        {
            "name": contender.name,
            "parameters": (parameters := sum(map(math.prod, contender.shapes))),
            "ms": 1e3 * statistics.median(its),
            "first_step_ms": 1e3 * first,
            "bytes_per_parameter": measure.bytes_held(optimizer) / parameters,
            "time_over_ours": case.ratio(its, times[0]),
        }
        for contender, optimizer, first, its in zip(
            contenders, optimizers, firsts, times[: len(steps)], strict=True
        )
    )
    return {
        "case": case.name,
        "ours": ours,
        "share_of_limit": measure.ratio(times[len(steps)], times[0]) if limits else None,
        "passes": limits[-1].passes if limits else None,
        "share_of_limit_for_passes": measure.ratio(times[-1], times[0]) if limits else None,
        "peers": others,
    }


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second by torch's own copy."""
    source = torch.ones(1 << (28 if device.type == "cuda" else 25), device=device)
    target = torch.empty_like(source)
    (times,) = measure.take_turns([lambda: target.copy_(source)], device, 5)
    return 2 * source.nbytes / statistics.median(times)


def table(results: Sequence[dict[str, Any]]) -> str:
    rows = []
    for each in results:
        ours = each["ours"]
        head = [
            each["case"],
            f"{ours['ms']:.2f}",
            "" if each["passes"] is None else f"{each['share_of_limit']:.0%}",
            "" if each["passes"] is None else f"{each['share_of_limit_for_passes']:.0%} of {each['passes']}",
            f"{ours['bytes_per_parameter']:.2f}",
        ]
        tails = [
            [
                peer["name"],
                f"{peer['ms']:.2f}",
                f"{peer['time_over_ours']:.2f}x",
                f"{peer['bytes_per_parameter']:.2f}",
            ]
            for peer in each["peers"]
        ]
        rows += [(head if i == 0 else [""] * len(head)) + tail for i, tail in enumerate(tails or [[]])]
    headers = ["case", "ms", "of 1 pass", "of its passes", "B/param"]
    if any(each["peers"] for each in results):
        headers += ["baseline", "ms", "speedup", "B/param"]
    alignment = ["left" if each in ("case", "baseline") else "right" for each in headers]
    return tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def run(
    cases: Sequence[Case], device: torch.device, rounds: int, json_path: Path | None, chart: Path | None
) -> None:
    facts = machine.describe()
    results = []
    with tqdm(cases, unit="case", leave=False) as progress:
        for case in progress:
            progress.set_postfix_str(case.name)
            results.append(run_case(case, device, rounds))
    where = facts["cuda:0"] if device.type == "cuda" else f"{facts['processor']}, {facts['threads']} threads"
    bandwidth = copy_bandwidth(device) / 1e9
    print(f"{where}; torch {facts['torch']}; torch copies {bandwidth:.0f} GB/s; medians of {rounds} rounds\n")
    print(table(results))
    if json_path:
        report = {
            "machine": facts,
            "device": device.type,
            "copy_gb_per_s": bandwidth,
            "rounds": rounds,
            "results": results,
        }
        json_path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    if chart:
        from .chart import draw

        draw(results, where, chart)
