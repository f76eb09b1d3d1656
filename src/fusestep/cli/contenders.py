"""The parts of a case of `bench`: our optimizers and their peers, each on weights of its own."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch, create
from . import measure, peers

Shapes = Sequence[tuple[int, ...]]
# Weight and state formats of bf16 weights. Together they cover every format.
FORMATS = [("master32", "fp32"), ("stochastic", "bf16"), ("master24", "int8"), ("stochastic", "int4")]
OTHER_FORMATS = [("nearest", "scaled_fp16")]
_OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "SGDP": {"momentum": 0.9},
    "Lars": {"momentum": 0.9, "weight_decay": 0.01},
    "Prodigy": {"lr": 1.0},
    "ProdigyPlusScheduleFree": {"lr": 1.0},
    "DAdaptAdam": {"lr": 1.0},
    "TransformersAdafactor": {"relative_step": False},
    "StableAdamW": {"triton": False},
    "MuSGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4, "use_muon": True},
}
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm")
LR = 1e-5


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
    # Gives a weight its gradient, in place of a dense one.
    sparse: Callable[[Tensor], None] | None = None


@dataclass(frozen=True)
class Case:
    name: str
    ours: Contender
    peers: list[Contender] = field(default_factory=list)
    rounds: int | None = None  # overrides `--rounds`
    ratio: Callable[[Sequence[float], Sequence[float]], float] = measure.ratio


def ours(name: str, shapes: Shapes, formats: tuple[str, str] | None = None, **options: Any) -> Contender:
    options = {"lr": LR, **_OPTIONS.get(name, {}), **options}
    if formats:
        options.update(weight_format=formats[0], state_format=formats[1])
    dtype = torch.bfloat16 if formats else torch.float32
    return Contender("fusestep", lambda params: create(name, params, **options), shapes, dtype)


def _uncompiled(contender: Contender) -> Contender:
    """For a peer that calls `torch.compile` itself, which takes minutes for a model's shapes."""

    def make(params: list[Tensor]) -> Any:
        optimizer = contender.make(params)
        optimizer.step = functools.partial(_eagerly, optimizer.step)
        return optimizer

    return replace(contender, make=make)


def _eagerly(step: Callable[[], object]) -> object:
    with torch.compiler.set_stance("force_eager"):
        return step()


def _as_it_comes(name: str, shapes: Shapes, **options: Any) -> Contender:
    label = " ".join(
        [f"{peers.package_of(name)} {name}", *(key for key, on in options.items() if on is True)]
    )
    options = {"lr": LR, **_OPTIONS.get(name, {}), **options}
    return Contender(label, lambda params: peers.peer(name)(params, **options), shapes)


def peer(name: str, shapes: Shapes, **options: Any) -> Contender:
    found = _as_it_comes(name, shapes, **options)
    return _uncompiled(found) if name == "Kron" else found


def peers_of(name: str, shapes: Shapes, setting: Setting) -> list[Contender]:
    if not peers.available(name):
        return []
    package, found = peers.package_of(name), [peer(name, shapes)]
    if name in ("AdamW", "Adam", "SGD") or (name == "Adagrad" and setting.device.type == "cpu"):
        found.append(peer(name, shapes, fused=True))
    elif package == "torch" and name != "Muon":
        found.append(peer(name, shapes, foreach=True))
    elif "foreach" in inspect.signature(peers.peer(name)).parameters:
        found = [peer(name, shapes, foreach=each) for each in (False, True)]
    if setting.compile:
        own = replace(_as_it_comes(name, shapes), name=f"{found[0].name} compiled")
        found.append(own if name == "Kron" else compiled(found[0]))
    return [with_fast_products(each, setting) for each in found] if name in peers.MUONS else found


def compiled(plain: Contender) -> Contender:
    return replace(plain, name=f"{plain.name} compiled", prepare=lambda o: torch.compile(plain.prepare(o)))


class _ProductsInFp32(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function.__name__ not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        product = function(*(x.float() for x in args), **kwargs)
        return product.bfloat16() if out is None else out.copy_(product)


def with_fast_products(contender: Contender, setting: Setting) -> Contender:
    """On a CPU without bf16 instructions, has a peer take its bf16 products in fp32, as ours does.

    Otherwise one step of its Muon would take most of an hour.
    """
    if setting.device.type != "cpu" or _torch.has_bf16_instructions():
        return contender

    def make(params: list[Tensor]) -> Any:
        optimizer = contender.make(params)
        optimizer.step = functools.partial(_in_fp32, optimizer.step)
        return optimizer

    return replace(contender, name=f"{contender.name}, fp32 products", make=make)


def _in_fp32(step: Callable[[], object]) -> object:
    with _ProductsInFp32():
        return step()
