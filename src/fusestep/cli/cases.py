"""The suites of `bench`."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import names
from . import peers
from .awkward import awkward
from .contenders import (
    FORMATS,
    LR,
    OTHER_FORMATS,
    Case,
    Contender,
    Setting,
    Shapes,
    compiled,
    ours,
    peer,
    peers_of,
    transformer,
)
from .measure import Prepared
from .models import sweep

SMALL_NETWORK = [(64, 16), (64,), (64, 64), (64,), (4, 64), (4,)]
_CLIP = 0.01  # well below the gradients' norm, so that clipping is active


def _third_party(
    label: str, path: str, shapes: Shapes, dtype: torch.dtype = torch.float32
) -> list[Contender]:
    def make(params: list[Tensor]) -> Any:
        return peers.load(path)(params, lr=LR, weight_decay=0.01)

    return [Contender(label, make, shapes, dtype)] if peers.installed(path.partition(".")[0]) else []


def _clip_then_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    params = optimizer.param_groups[0]["params"]
    return lambda: (torch.nn.utils.clip_grad_norm_(params, _CLIP), optimizer.step())


def _matrices(setting: Setting) -> Shapes:
    return [shape for shape in setting.model[1:] if len(shape) == 2]


def _with_new_gradients(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """As after `zero_grad()` and backward. Our step then checks each new address."""

    def reallocate() -> None:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = param.grad.clone()

    return Prepared(reallocate, optimizer.step)


def small_tensors(setting: Setting) -> Iterator[Case]:
    for label, shapes in (
        ("1,000 tensors of 256", [(256,)] * 1000),
        ("448 LoRA matrices", [(8, 768)] * 448),
        ("six small tensors", SMALL_NETWORK),
    ):
        pair = [ours("AdamW", shapes), peer("AdamW", shapes, fused=True)]
        pair = [replace(each, prepare=_with_new_gradients) for each in pair]
        yield Case(f"AdamW, {label}", pair[0], pair[1:])


def beside_peers(setting: Setting) -> Iterator[Case]:
    model, on_cpu = setting.model, setting.device.type == "cpu"
    fused = peer("AdamW", model, fused=True)
    offload = _third_party("DeepSpeed CPUAdam", "deepspeed.ops.adam.DeepSpeedCPUAdam", model)
    yield Case("AdamW", ours("AdamW", model), peers_of("AdamW", model, setting) + (offload if on_cpu else []))
    clipping = [replace(fused, name="torch clip, AdamW fused", prepare=_clip_then_step)]
    if setting.compile:
        clipping.append(
            compiled(replace(peer("AdamW", model), name="torch clip, AdamW", prepare=_clip_then_step))
        )
    yield Case("AdamW, clipping", ours("AdamW", model, max_grad_norm=_CLIP), clipping)
    eight_bit = _third_party("bitsandbytes AdamW8bit", "bitsandbytes.optim.AdamW8bit", model, torch.bfloat16)
    if setting.compile:  # torchao's step always compiles itself
        eight_bit += _third_party("torchao AdamW8bit", "torchao.optim.AdamW8bit", model, torch.bfloat16)
    for formats in FORMATS:
        others = [fused, *(eight_bit if formats[1] == "int8" else [])]
        yield Case(f"AdamW, bf16 {formats[0]} + {formats[1]}", ours("AdamW", model, formats), others)
    yield from small_tensors(setting)
    for name in ("RMSprop", "Adadelta", "Adamax", "NAdam"):
        yield Case(name, ours(name, model), peers_of(name, model, setting))
    for name in ("Lamb", "AdamP", "CAME", "Adafactor"):
        yield Case(name, ours(name, model), [*peers_of(name, model, setting), fused])
    yield Case("Muon", ours("Muon", _matrices(setting)), peers_of("Muon", _matrices(setting), setting))


def _ten_steps(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    return lambda: [optimizer.step() for _ in range(10)]


def _in_one_group(contender: Contender, **options: Any) -> Contender:
    def make(params: list[Any]) -> Any:
        groups: list[Any] = [{"params": params, **options}]
        return contender.make(groups)

    return replace(contender, make=make)


def with_products(setting: Setting) -> Iterator[Case]:
    model, small = _matrices(setting), [(64, 128)] * 256
    for label, name, shapes, options in (
        ("Muon, gram", "Muon", model, {"ns_method": "gram"}),
        ("Muon, 256 matrices of 64x128", "Muon", small, {}),
        ("NorMuon", "NorMuon", model, {}),
        ("AdaMuon", "AdaMuon", model, {}),
        ("MuSGD", "MuSGD", model, {}),
    ):
        yield Case(label, ours(name, shapes, None, **options), peers_of(name, shapes, setting))
    layer = [(rows // 2, columns // 2) for rows, columns in model[:4]]  # a refresh costs the cube of a side
    pair = [replace(x, prepare=_ten_steps) for x in (ours("SOAP", layer), *peers_of("SOAP", layer, setting))]
    yield Case("SOAP, one layer at half the width, ten steps with one refresh", pair[0], pair[1:])
    narrow = [replace(ours("SOAP", layer, ("master32", "bf16")), prepare=_ten_steps)]
    narrow += [replace(each, dtype=torch.bfloat16) for each in pair[1:]]
    yield Case("SOAP, the same on bf16 weights with bf16 state", narrow[0], narrow[1:])
    for label, probability in (("Kron, a step with a fit", 1.0), ("Kron, a step between fits", 1e-9)):
        pair = [ours("Kron", setting.model), *peers_of("Kron", setting.model, setting)]
        pair = [_in_one_group(each, preconditioner_update_probability=probability) for each in pair]
        yield Case(label, pair[0], pair[1:])


def _at_rank_128(contender: Contender, plain: int) -> Contender:
    """Projects the matrices after the first `plain` weights, and never again after the first step."""
    keys = dict(
        rank=128, update_proj_gap=10**9, scale=0.25, proj_type="std", proj="random", scale_type="channel"
    )

    def make(params: list[Any]) -> Any:
        others = [*params[:plain], *(param for param in params[plain:] if param.ndim < 2)]
        low = {"params": [param for param in params[plain:] if param.ndim == 2], **keys}
        groups: list[Any] = [low, {"params": others}] if others else [low]
        return contender.make(groups)

    return replace(contender, make=make)


def low_rank(setting: Setting) -> Iterator[Case]:
    """Between renewals of the projection. In the whole model, the embedding and the vectors get AdamW."""
    options = {"weight_decay": 0.01, "no_deprecation_warning": True}
    for name in ("GaLoreAdamW", "APOLLOAdamW"):
        for label, shapes, plain in (
            ("whole model", setting.model, 1),
            ("matrices only", _matrices(setting), 0),
        ):
            theirs = [
                replace(peer(name, shapes, **options), name=x.name)
                for x in peers_of(name, shapes, setting)[:1]
            ]
            pair = [_at_rank_128(each, plain) for each in (ours(name, shapes, None, **options), *theirs)]
            yield Case(f"{name}, rank 128, {label}", pair[0], pair[1:])


def offered_by_trainers(setting: Setting) -> Iterator[Case]:
    model = setting.model
    for name in (
        *("Prodigy", "DAdaptAdam", "TransformersAdafactor", "SGDScheduleFree", "RAdamScheduleFree"),
        *("Adopt", "Adan", "AdaBelief", "LaProp", "StableAdamW", "SignSGD", "ProdigyPlusScheduleFree"),
    ):
        yield Case(name, ours(name, model), peers_of(name, model, setting))
    plain = replace(ours("AdamW", model), name="fusestep without it")
    for option, value in (("ema_decay", 0.999), ("caution", True)):
        yield Case(f"AdamW, {option}", ours("AdamW", model, None, **{option: value}), [plain])


def every_format(setting: Setting) -> Iterator[Case]:
    for name in names():
        shapes = [_matrices(setting)[1]] * 8 if name in (*peers.MUONS, "SOAP", "Kron") else setting.model
        yield Case(f"{name}, fp32", ours(name, shapes))
        for formats in FORMATS + OTHER_FORMATS:
            yield Case(f"{name}, bf16 {formats[0]} + {formats[1]}", ours(name, shapes, formats))


def _after_idling(steps: int, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    for param in optimizer.param_groups[0]["params"]:
        param.grad.view(-1)[::2] = 0
    for _ in range(steps):
        optimizer.step()
    return optimizer.step


def growth(setting: Setting) -> Iterator[Case]:
    """How the time grows. Each peer is our own optimizer, with more work or later in the run."""
    total = sum(map(math.prod, setting.model))
    idle = ours("AdamW", transformer(total // 5))
    early, late = (
        replace(idle, name=f"after {steps:,} steps", prepare=functools.partial(_after_idling, steps))
        for steps in (10, 2000)
    )
    yield Case("AdamW, half the gradients zero, after 10 steps", early, [late])
    matrix = (max(1, total // 2 // 24 // 768), 768)
    for name in ("AdamW", "CAME"):
        for label, small, large in (
            ("parameters", [matrix] * 24, [(10 * matrix[0], 768)] * 24),
            ("tensors", [(16, 16)] * 1000, [(16, 16)] * 10000),
        ):
            more = replace(ours(name, large), name=f"ten times the {label}")
            yield Case(f"{name}, more {label}", ours(name, small), [more])


def without_kernels(setting: Setting) -> Iterator[Case]:
    """The backend of devices that have no kernels, beside what torch gives them by default."""
    for label, shapes in (("GPT-2's shapes", setting.model), ("300 small tensors", [(64, 64)] * 300)):
        for formats in (None, ("master32", "fp32"), ("master24", "int8")):
            kind = f"bf16 {formats[0]} + {formats[1]}" if formats else "fp32"
            batched = ours("AdamW", shapes, formats, backend="torch")
            yield Case(f"AdamW, {kind}, {label}", batched, [peer("AdamW", shapes)])


SUITES: dict[str, Callable[[Setting], Iterator[Case]]] = {
    "peers": beside_peers,
    "trainers": offered_by_trainers,
    "matrices": with_products,
    "low-rank": low_rank,
    "formats": every_format,
    "growth": growth,
    "awkward": awkward,
    "models": sweep,
    "torch": without_kernels,
}
