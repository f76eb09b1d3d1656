"""Times contenders in turns, so that a noisy machine slows them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_WARM_UP = 2
_SHORTEST_TURN = 0.02  # seconds; a quicker step is repeated within its turn


def bytes_held(optimizer: torch.optim.Optimizer) -> int:
    """Of weights, gradients and state, as allocated."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    state = [x for each in optimizer.state.values() for x in each.values()]
    state += [x for each in state if isinstance(each, list) for x in each]  # such as a peer's factors
    for each in [x for x in state if hasattr(x, "__tensor_flatten__")]:  # such as torchao's codes and scales
        state = [x for x in state if x is not each] + [getattr(each, x) for x in each.__tensor_flatten__()[0]]
    tensors = [x for x in (*params, *(p.grad for p in params), *state) if isinstance(x, torch.Tensor)]
    tensors = [x._values() if x.is_sparse else x for x in tensors]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


@dataclass(frozen=True)
class Prepared:
    """A step, with work before it that is not timed."""

    before: Callable[[], object]
    step: Callable[[], object]

    def __call__(self) -> object:
        return self.step()


def seconds(step: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    if isinstance(step, Prepared):
        times = []
        for _ in range(repeats):
            step.before()
            times.append(seconds(step.step, device))
        return statistics.mean(times)
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def take_turns(steps: Sequence[Callable[[], object]], device: torch.device, rounds: int) -> list[list[float]]:
    """Each step's time in each round. The order rotates, so that none always inherits the same cache."""
    repeats = [
        max(1, int(_SHORTEST_TURN / min(seconds(step, device) for _ in range(_WARM_UP)))) for step in steps
    ]
    gc.collect()
    times: list[list[float]] = [[] for _ in steps]
    for turn in range(rounds):
        for offset in range(len(steps)):
            i = (turn + offset) % len(steps)
            times[i].append(seconds(steps[i], device, repeats[i]))
    return times


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """The median, over the rounds, of their time over ours."""
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def ratio_at_worst(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """Their median time over our mean time in the slowest quarter of the rounds."""
    return statistics.median(theirs) / statistics.mean(sorted(ours)[-max(1, len(ours) // 4) :])
