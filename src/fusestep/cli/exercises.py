"""What `check` compares a device's kernels with: torch, the reference backend, and ordinary steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from .. import Optimizer, backends, create, names
from .contenders import Shapes
from .peers import MUONS
from .workers import Check, Verdict

# Weight and state formats of 16-bit weights. Together they cover every format.
FORMATS = [
    (torch.bfloat16, "master24", "int8"),
    (torch.bfloat16, "stochastic", "int4"),
    (torch.bfloat16, "master32", "fp32"),
    (torch.bfloat16, "stochastic", "bf16"),
    (torch.float16, "nearest", "scaled_fp16"),
]
# Options under which an optimizer uses all of its state, and moves a weight by more than a rounding.
_OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "SGDP": {"momentum": 0.9, "weight_decay": 0.01},
    "Lars": {"lr": 1.0, "momentum": 0.9, "weight_decay": 0.01},
    "MuSGD": {"momentum": 0.9, "use_muon": True},
    "Adadelta": {"lr": 1.0},
    "Prodigy": {"lr": 1.0, "d0": 1e-2},
    "ProdigyPlusScheduleFree": {"lr": 1.0, "d0": 1e-2},
    "DAdaptAdam": {"lr": 1.0, "d0": 1e-2},
    "RAdamScheduleFree": {"silent_sgd_phase": False},
    "TransformersAdafactor": {"relative_step": False, "scale_parameter": False, "beta1": 0.9},
    # The statistics of a matrix's longer side are singular, and each device would pick other eigenvectors.
    "SOAP": {"max_precondition_dim": 260, "precondition_frequency": 2},
}
_LOW_RANK = ("GaLoreAdamW", "APOLLOAdamW")
# Each shape compiles its own kernels, which is most of a check's time. So most checks take the first few.
_SHAPES = [(260, 544), (1031,), (70, 130), (40, 8, 3, 3)]
# An optimizer, the weights' dtype, our formats, and the largest error beside torch's fp32 that is allowed.
_AGAINST_TORCH: list[tuple[str, torch.dtype, dict[str, str], float]] = [
    *((name, torch.float32, {}, 1e-5) for name in ("SGD", "AdamW", "RMSprop", "Adafactor")),
    ("AdamW", torch.bfloat16, {"weight_format": "master32"}, 1e-5),
    ("AdamW", torch.bfloat16, {"weight_format": "master24", "state_format": "int8"}, 0.05),
]
_CPU = torch.device("cpu")
_ON_STREAMS: list[tuple[str, dict[str, Any]]] = [
    ("AdamW", {}),
    ("AdamW", {"state_format": "int8", "max_grad_norm": 1.0, "skip_nonfinite": True}),
    ("Lamb", {}),
    ("CAME", {}),
    ("Muon", {}),
]


class _Run:
    """An optimizer with its weights and the gradients of every step, the same for the same arguments."""

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        shapes: Shapes = _SHAPES[:2],
        steps: int = 4,
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        shapes = [shape for shape in shapes if name not in MUONS or len(shape) > 1]
        shapes = shapes[:2] if name == "SOAP" else shapes
        self.start, *self.grads = (
            [(scale * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]
            for scale in (0.1, *[1.0] * steps)
        )
        self.params = [x.clone() for x in self.start]
        # The backend is named, so that a kernel's failure raises and no fallback hides it.
        usual = {"lr": 1e-2, "backend": backends.choose("auto", device)[0], **_OPTIONS.get(name, {})}
        groups: Any = self.params
        if name in _LOW_RANK:
            matrices, vectors = ([x for x in self.params if (x.ndim > 1) == its] for its in (True, False))
            groups = [{"params": matrices, "rank": 8}, {"params": vectors}]
        self.optimizer: Optimizer = create(name, groups, **usual | options)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()

    def step(self, grads: Sequence[Tensor]) -> None:
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self.optimizer.step()

    def weights(self) -> list[Tensor]:
        return [self.optimizer.master_weight(x).cpu().double() for x in self.params]

    def trained(self) -> list[Tensor]:
        for grads in self.grads:
            self.step(grads)
        return self.weights()


def _within(limit: float, ours: list[Tensor], theirs: list[Tensor], starts: list[Tensor]) -> Verdict:
    """Goes by the tensor with the largest error, as a share of how far that tensor should have moved."""
    errors = [
        (x - y.cpu()).abs().sum() / (y.cpu() - start.cpu()).abs().sum()
        for x, y, start in zip(ours, theirs, starts, strict=True)
    ]
    error = torch.stack(errors).max().item()
    return Verdict(
        "ok" if error <= limit else "WRONG", f"off by {error:.1e} of the movement, limit {limit:.0e}"
    )


def _beside_torch(
    name: str, options: dict[str, Any], device: torch.device, dtype: torch.dtype, limit: float
) -> Verdict:
    run = _Run(name, options, device, dtype, [(301, 257), (1031,), (8, 3, 5, 5), ()], steps=20)
    theirs = [x.to(torch.float32, copy=True) for x in run.start]
    peer = getattr(torch.optim, name)(theirs, lr=1e-2, **_OPTIONS.get(name, {}))
    for grads in run.grads:
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad.to(torch.float32, copy=True)
        peer.step()
    # All tensors count as one, because a single number may end close to where it began.
    return _within(limit, *([parameters_to_vector(x)] for x in (run.trained(), theirs, run.start)))


def _beside_reference(
    name: str, options: dict[str, Any], device: torch.device, dtype: torch.dtype, shapes: Shapes
) -> Verdict:
    run = _Run(name, options, device, dtype, shapes)
    reference = _Run(name, options | {"backend": "reference"}, _CPU, dtype, shapes)
    # Sums differ in their last place, which may flip a narrow format's rounding. A GPU's matrix products
    # round otherwise than a CPU's.
    multiplies = name in (*MUONS, "SOAP", "Kron", *_LOW_RANK)
    limit = 3e-2 if multiplies and device != _CPU else 1e-5 if dtype == torch.float32 else 1e-3
    return _within(limit, run.trained(), reference.trained(), run.start)


def _same(ours: list[Tensor], theirs: list[Tensor]) -> Verdict:
    if all(map(torch.equal, ours, theirs)):
        return Verdict("ok", "the bits of ordinary steps")
    return Verdict("WRONG", "other bits than ordinary steps give")


def _on_a_lagging_stream(name: str, options: dict[str, Any], device: torch.device) -> Verdict:
    """A busy side stream delays the gradients, so a kernel on another stream would read NaN.

    Any wait for the device raises.
    """
    run, plain = (_Run(name, options, device) for _ in range(2))
    run.step(run.grads[0])
    late = [[torch.full_like(x, torch.nan) for x in grads] for grads in run.grads[1:]]
    ballast = torch.zeros((4096, 4096) if device.type == "cuda" else (1, 1), device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            ballast @ ballast
        torch.cuda.set_sync_debug_mode("error")
        for targets, grads in zip(late, run.grads[1:], strict=True):
            run.step([target.copy_(grad) for target, grad in zip(targets, grads, strict=True)])
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    return _same(run.weights(), plain.trained())


def _in_a_graph(name: str, options: dict[str, Any], device: torch.device) -> Verdict:
    rates = [torch.tensor(1e-2, device=device) for _ in range(2)]
    run, plain = (_Run(name, options | {"lr": lr}, device) for lr in rates)
    for each in (run, plain):
        each.step(each.grads[0])
    static, graph = [torch.zeros_like(x) for x in run.params], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run.step(static)
    for grads in run.grads[1:]:
        for lr in rates:
            lr.mul_(0.5)
        for target, grad in zip(static, grads, strict=True):
            target.copy_(grad)
        graph.replay()
        plain.step(grads)
    return _same(run.weights(), plain.weights())


def _offloaded(name: str, options: dict[str, Any], device: torch.device) -> Verdict:
    run, plain = (_Run(name, options | {"offload_state": x}, device, torch.bfloat16) for x in (True, False))
    for grads in run.grads:
        run.step(grads)
    # Read first, so that nothing but the step itself has waited for the device.
    state = [x.clone() for each in run.optimizer.state.values() for x in each.values() if x.ndim]
    if not all(x.is_cpu for x in state):
        return Verdict("WRONG", "some state is on the device")
    weights = plain.trained()
    wanted = [x.cpu() for each in plain.optimizer.state.values() for x in each.values() if x.ndim]
    return _same([*run.weights(), *state], [*weights, *wanted])


def _title(name: str, dtype: torch.dtype, formats: dict[str, str]) -> str:
    return f"{name}, {str(dtype).removeprefix('torch.')} {' + '.join(formats.values())}".rstrip()


def against_torch(device: torch.device, **options: Any) -> Iterator[Check]:
    for name, dtype, formats, limit in _AGAINST_TORCH:
        run = partial(_beside_torch, name, formats | options, device, dtype, limit)
        yield Check(f"against torch: {_title(name, dtype, formats)}", run)


def of_streams(device: torch.device) -> Iterator[Check]:
    for label, check in (("side stream, no waits", _on_a_lagging_stream), ("CUDA graph", _in_a_graph)):
        for name, options in _ON_STREAMS:
            run = partial(check, name, options, device)
            title = f"{label}: {name}" + (", int8, clipping" if options else "")
            yield Check(title, run if device.type == "cuda" else partial(Verdict, "skipped", "needs a GPU"))


def of_offloading(device: torch.device) -> Iterator[Check]:
    for name, options in [*_ON_STREAMS, ("SOAP", {})]:
        run = partial(_offloaded, name, options, device)
        title = f"offloaded state: {name}" + (", int8, clipping" if options else "")
        yield Check(title, partial(Verdict, "skipped", "needs a device") if device == _CPU else run)


def of_optimizers(device: torch.device) -> Iterator[Check]:
    """What most people use comes first, in case time runs out."""

    def in_formats(name: str, shapes: Shapes) -> Iterator[Check]:
        for dtype, weights, state in FORMATS:
            formats = {"weight_format": weights, "state_format": state}
            yield Check(
                _title(name, dtype, formats), partial(_beside_reference, name, formats, device, dtype, shapes)
            )

    yield from in_formats("AdamW", _SHAPES)
    for name in names():
        yield Check(f"{name}, fp32", partial(_beside_reference, name, {}, device, torch.float32, _SHAPES))
    for name in sorted(set(names()) - {"AdamW"}):
        yield from in_formats(name, _SHAPES[:1])
