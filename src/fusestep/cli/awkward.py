"""The suite of work that is easy to do badly: sparse gradients, other layouts, tiny matrices, many passes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import measure
from .contenders import FORMATS, OTHER_FORMATS, Case, Contender, Setting, ours, peer, peers_of

_BATCH, _WIDTH = 16_384, 64  # rows of an embedding that one step looks up, and their length


def _look_up(table: Tensor) -> None:
    """Other rows at each step, as in training, so that none is in a cache."""
    rows = torch.randint(len(table), (1, _BATCH), device=table.device)
    values = 1e-3 * torch.randn(_BATCH, _WIDTH, device=table.device, dtype=table.dtype)
    table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)


def _sparse(contender: Contender) -> Contender:
    def prepare(optimizer: torch.optim.Optimizer) -> measure.Prepared:
        return measure.Prepared(
            functools.partial(_look_up, *optimizer.param_groups[0]["params"]), optimizer.step
        )

    return replace(contender, prepare=prepare, sparse=_look_up)


def _embeddings(rows: int) -> Iterator[Case]:
    table, larger = [(rows, _WIDTH)], [(10 * rows, _WIDTH)]
    for name, options in (("Adagrad", {}), ("SparseAdam", {}), ("SGD", {"momentum": 0})):
        pair = [ours(name, table, None, **options), peer(name, table, **options)]
        yield Case(f"{name}, sparse rows", _sparse(pair[0]), [_sparse(pair[1])])
        smaller = _sparse(replace(pair[0], name="fusestep on the smaller"))
        yield Case(
            f"{name}, sparse rows of a larger table", _sparse(ours(name, larger, None, **options)), [smaller]
        )
    yield Case(
        "RowWiseAdagrad, sparse rows",
        _sparse(ours("RowWiseAdagrad", table)),
        [_sparse(peer("Adagrad", table))],
    )


def _channels_last(make: Callable[[list[Tensor]], Any], params: list[Any]) -> Any:
    for param in params:
        param.data, param.grad = (
            x.contiguous(memory_format=torch.channels_last) for x in (param.data, param.grad)
        )
    return make(params)


def awkward(setting: Setting) -> Iterator[Case]:
    parameters = setting.parameters or 50 * 10**6
    yield from _embeddings(parameters // 50)
    channels = min(512, math.isqrt(parameters // 18))
    for formats in FORMATS + OTHER_FORMATS:
        plain = ours("AdamW", [(channels, channels, 3, 3)] * 8, formats)
        yield Case(
            f"AdamW, bf16 {formats[0]} + {formats[1]}, channels last",
            replace(plain, make=functools.partial(_channels_last, plain.make)),
            [replace(plain, name="fusestep, contiguous")],
        )
    for size in (3, 1):
        kernels = [(channels, channels, size, size)] * (18 // size**2)
        for name in ("Adafactor", "CAME"):
            title = f"{name}, {size}x{size} convolutions"
            yield Case(title, ours(name, kernels), peers_of(name, kernels, setting)[:1])
    for name in ("Lamb", "AdamP"):
        fused = peer("AdamW", setting.model, fused=True)
        title = f"{name}, the slowest quarter of 40 rounds"
        yield Case(title, ours(name, setting.model), [fused], 40, measure.ratio_at_worst)
