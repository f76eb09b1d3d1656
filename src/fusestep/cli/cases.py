"""What `bench` times: shapes of real models, our optimizers, and their peers."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch, create, names
from . import peers
from .measure import Prepared

Shapes = Sequence[tuple[int, ...]]
# Weight and state formats of bf16 weights. Together they cover every format.
FORMATS = [("master32", "fp32"), ("stochastic", "bf16"), ("master24", "int8"), ("stochastic", "int4")]
_OTHER_FORMATS = [("nearest", "scaled_fp16")]
_OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "SGDP": {"momentum": 0.9},
    "Lars": {"momentum": 0.9, "weight_decay": 0.01},
    "Prodigy": {"lr": 1.0},
    "DAdaptAdam": {"lr": 1.0},
    "TransformersAdafactor": {"relative_step": False},
    "StableAdamW": {"triton": False},
}
SMALL_NETWORK = [(64, 16), (64,), (64, 64), (64,), (4, 64), (4,)]
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm")
_LR = 1e-5
_CLIP = 0.01  # well below the gradients' norm, so that clipping is active


def transformer(parameters: int, width: int | None = None) -> Shapes:
    """GPT-2's shapes, with as many layers as it takes, and a quarter of the weights in the embedding."""
    width = width or (2048 if parameters > 500e6 else 768 if parameters >= 10e6 else 64)
    layer: list[tuple[int, ...]] = [
        (3 * width, width),
        (width, width),
        (4 * width, width),
        (width, 4 * width),
    ]
    layer += [(3 * width,), (4 * width,), *[(width,)] * 6]
    vocabulary = min(50257, max(1, parameters // (4 * width)))
    return [(vocabulary, width), *layer * math.ceil((parameters - vocabulary * width) / (12 * width**2))]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    parameters: int | None = None
    compile: bool = False

    @property
    def model(self) -> Shapes:
        return transformer(self.parameters or (10**9 if self.device.type == "cuda" else 50 * 10**6))


@dataclass(frozen=True)
class Contender:
    """An optimizer on weights of its own."""

    name: str
    make: Callable[[list[Tensor]], Any]
    shapes: Shapes
    dtype: torch.dtype = torch.float32
    # Given the optimizer after its first step, returns what to time instead of its `step`.
    prepare: Callable[[Any], Callable[[], object]] = field(default=lambda optimizer: optimizer.step)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Contender
    peers: list[Contender] = field(default_factory=list)


def _ours(name: str, shapes: Shapes, formats: tuple[str, str] | None = None, **options: Any) -> Contender:
    options = {"lr": _LR, **_OPTIONS.get(name, {}), **options}
    if formats:
        options.update(weight_format=formats[0], state_format=formats[1])
    dtype = torch.bfloat16 if formats else torch.float32
    return Contender("fusestep", lambda params: create(name, params, **options), shapes, dtype)


def _peer(name: str, shapes: Shapes, **options: Any) -> Contender:
    label = " ".join([f"{peers.package_of(name)} {name}", *(key for key, on in options.items() if on)])
    options = {"lr": _LR, **_OPTIONS.get(name, {}), **options}
    return Contender(label, lambda params: peers.peer(name)(params, **options), shapes)


def _peers(name: str, shapes: Shapes, setting: Setting) -> list[Contender]:
    package = peers.package_of(name)
    if package is None or not peers.installed(package):
        return []
    found = [_peer(name, shapes)]
    if name in ("AdamW", "Adam", "SGD") or (name == "Adagrad" and setting.device.type == "cpu"):
        found.append(_peer(name, shapes, fused=True))
    elif package == "torch" and name != "Muon":
        found.append(_peer(name, shapes, foreach=True))
    elif "foreach" in inspect.signature(peers.peer(name)).parameters:
        found = [_peer(name, shapes, foreach=each) for each in (False, True)]
    if setting.compile:
        plain = found[0]
        found.append(
            Contender(f"{plain.name} compiled", plain.make, shapes, prepare=lambda o: torch.compile(o.step))
        )
    return found


def _third_party(label: str, module: str, name: str, shapes: Shapes, dtype: torch.dtype) -> list[Contender]:
    def make(params: list[Tensor]) -> Any:
        return getattr(importlib.import_module(module), name)(params, lr=_LR, weight_decay=0.01)

    return [Contender(label, make, shapes, dtype)] if peers.installed(module.partition(".")[0]) else []


def _clip_then_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    params = optimizer.param_groups[0]["params"]
    return lambda: (torch.nn.utils.clip_grad_norm_(params, _CLIP), optimizer.step())


def _matrices(setting: Setting) -> Shapes:
    return [shape for shape in setting.model[1:] if len(shape) == 2]


class _ProductsInFp32(torch.overrides.TorchFunctionMode):
    """What we do on a processor without bf16 instructions. A peer would need most of an hour for a step."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function.__name__ not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        product = function(*(x.float() for x in args), **kwargs)
        return product.bfloat16() if out is None else out.copy_(product)


def _fairly(contenders: list[Contender], setting: Setting) -> list[Contender]:
    def make(contender: Contender, params: list[Tensor]) -> Any:
        optimizer = contender.make(params)
        optimizer.step = functools.partial(_in_fp32, optimizer.step)
        return optimizer

    if setting.device.type != "cpu" or _torch.has_bf16_instructions():
        return contenders
    return [replace(x, name=f"{x.name}, fp32 products", make=functools.partial(make, x)) for x in contenders]


def _in_fp32(step: Callable[[], object]) -> object:
    with _ProductsInFp32():
        return step()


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
        pair = [_ours("AdamW", shapes), _peer("AdamW", shapes, fused=True)]
        pair = [replace(each, prepare=_with_new_gradients) for each in pair]
        yield Case(f"AdamW, {label}", pair[0], pair[1:])


def beside_peers(setting: Setting) -> Iterator[Case]:
    model, on_cpu = setting.model, setting.device.type == "cpu"
    fused = _peer("AdamW", model, fused=True)
    offload = _third_party(
        "DeepSpeed CPUAdam", "deepspeed.ops.adam", "DeepSpeedCPUAdam", model, torch.float32
    )
    yield Case("AdamW", _ours("AdamW", model), _peers("AdamW", model, setting) + (offload if on_cpu else []))
    clipping = Contender("torch clip, AdamW fused", fused.make, model, prepare=_clip_then_step)
    compiled = Contender(
        "torch clip, AdamW compiled",
        _peer("AdamW", model).make,
        model,
        prepare=lambda o: torch.compile(_clip_then_step(o)),
    )
    yield Case(
        "AdamW, clipping",
        _ours("AdamW", model, max_grad_norm=_CLIP),
        [clipping, compiled][: 1 + setting.compile],
    )
    eight_bit = _third_party(
        "bitsandbytes AdamW8bit", "bitsandbytes.optim", "AdamW8bit", model, torch.bfloat16
    )
    for formats in FORMATS:
        others = [fused, *(eight_bit if formats[1] == "int8" else [])]
        yield Case(f"AdamW, bf16 {formats[0]} + {formats[1]}", _ours("AdamW", model, formats), others)
    yield from small_tensors(setting)
    for name in ("RMSprop", "Adadelta", "Adamax", "NAdam"):
        yield Case(name, _ours(name, model), _peers(name, model, setting))
    for name in ("Lamb", "AdamP", "CAME", "Adafactor"):
        yield Case(name, _ours(name, model), [*_peers(name, model, setting), fused])
    yield Case(
        "Muon",
        _ours("Muon", _matrices(setting)),
        _fairly(_peers("Muon", _matrices(setting), setting), setting),
    )


def _ten_steps(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    return lambda: [optimizer.step() for _ in range(10)]


def with_products(setting: Setting) -> Iterator[Case]:
    model, small = _matrices(setting), [(64, 128)] * 256
    for label, name, shapes, options in (
        ("Muon, gram", "Muon", model, {"ns_method": "gram"}),
        ("Muon, 256 matrices of 64x128", "Muon", small, {}),
        ("NorMuon", "NorMuon", model, {}),
        ("AdaMuon", "AdaMuon", model, {}),
    ):
        yield Case(
            label, _ours(name, shapes, None, **options), _fairly(_peers(name, shapes, setting), setting)
        )
    layer = [(rows // 2, columns // 2) for rows, columns in model[:4]]  # its cost grows with their cube
    pair = [replace(x, prepare=_ten_steps) for x in (_ours("SOAP", layer), *_peers("SOAP", layer, setting))]
    yield Case("SOAP, one layer at half the width, ten steps with one refresh", pair[0], pair[1:])


def offered_by_trainers(setting: Setting) -> Iterator[Case]:
    model = setting.model
    for name in (
        *("Prodigy", "DAdaptAdam", "TransformersAdafactor", "SGDScheduleFree", "RAdamScheduleFree"),
        *("Adopt", "Adan", "AdaBelief", "LaProp", "StableAdamW"),
    ):
        yield Case(name, _ours(name, model), _peers(name, model, setting))
    plain = replace(_ours("AdamW", model), name="fusestep without it")
    for option, value in (("ema_decay", 0.999), ("caution", True)):
        yield Case(f"AdamW, {option}", _ours("AdamW", model, None, **{option: value}), [plain])


def every_format(setting: Setting) -> Iterator[Case]:
    for name in names():
        shapes = [_matrices(setting)[1]] * 8 if name.endswith(("Muon", "SOAP")) else setting.model
        yield Case(f"{name}, fp32", _ours(name, shapes))
        for formats in FORMATS + _OTHER_FORMATS:
            yield Case(f"{name}, bf16 {formats[0]} + {formats[1]}", _ours(name, shapes, formats))


def _after_idling(steps: int, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    for param in optimizer.param_groups[0]["params"]:
        param.grad.view(-1)[::2] = 0
    for _ in range(steps):
        optimizer.step()
    return optimizer.step


def growth(setting: Setting) -> Iterator[Case]:
    """Here a peer is our own optimizer on other work, and the ratio is the growth."""
    total = sum(map(math.prod, setting.model))
    idle = _ours("AdamW", transformer(total // 5))
    early, late = (
        Contender(
            f"after {steps:,} steps", idle.make, idle.shapes, prepare=functools.partial(_after_idling, steps)
        )
        for steps in (10, 2000)
    )
    yield Case("AdamW, half the gradients zero, after 10 steps", early, [late])
    matrix = (max(1, total // 2 // 24 // 768), 768)
    for name in ("AdamW", "CAME"):
        for label, small, large in (
            ("parameters", [matrix] * 24, [(10 * matrix[0], 768)] * 24),
            ("tensors", [(16, 16)] * 1000, [(16, 16)] * 10000),
        ):
            more = Contender(f"ten times the {label}", _ours(name, large).make, large)
            yield Case(f"{name}, more {label}", _ours(name, small), [more])


def _channels_last(make: Callable[[list[Tensor]], Any]) -> Callable[[list[Tensor]], Any]:
    def remade(params: list[Any]) -> Any:
        for param in params:
            param.data, param.grad = (
                x.contiguous(memory_format=torch.channels_last) for x in (param.data, param.grad)
            )
        return make(params)

    return remade


def _with_sparse_gradients(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    for param in optimizer.param_groups[0]["params"]:
        param.grad[len(param) // 200 :] = 0
        param.grad = param.grad.to_sparse(1)
    return optimizer.step


def awkward(setting: Setting) -> Iterator[Case]:
    """The work that we do badly."""
    channels = min(512, math.isqrt(sum(map(math.prod, setting.model)) // 18))
    for size in (3, 1):
        kernels = [(channels, channels, size, size)] * (18 // size**2)
        for name in ("Adafactor", "CAME"):
            yield Case(
                f"{name}, {size}x{size} convolutions",
                _ours(name, kernels),
                _peers(name, kernels, setting)[:1],
            )
    kernels = [(channels, channels, 3, 3)] * 2
    pair = [_ours("AdamW", kernels, FORMATS[2]), _peer("AdamW", kernels, fused=True)]
    pair = [replace(each, make=_channels_last(each.make)) for each in pair]
    yield Case("AdamW, bf16 master24 + int8, channels last", pair[0], pair[1:])
    table = [(400 * channels, 64)]
    pair = [replace(each("Adagrad", table), prepare=_with_sparse_gradients) for each in (_ours, _peer)]
    yield Case("Adagrad, sparse gradient of 1 row in 200", pair[0], pair[1:])


def without_kernels(setting: Setting) -> Iterator[Case]:
    """The backend of devices that have no kernels, beside what torch gives them by default."""
    for label, shapes in (("GPT-2's shapes", setting.model), ("300 small tensors", [(64, 64)] * 300)):
        for formats in (None, ("master32", "fp32"), ("master24", "int8")):
            kind = f"bf16 {formats[0]} + {formats[1]}" if formats else "fp32"
            ours = _ours("AdamW", shapes, formats, backend="torch")
            yield Case(f"AdamW, {kind}, {label}", ours, [_peer("AdamW", shapes)])


SUITES: dict[str, Callable[[Setting], Iterator[Case]]] = {
    "peers": beside_peers,
    "trainers": offered_by_trainers,
    "matrices": with_products,
    "formats": every_format,
    "growth": growth,
    "awkward": awkward,
    "torch": without_kernels,
}
