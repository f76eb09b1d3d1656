"""The sweep: every optimizer on the shapes of real models, beside its peer's default."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import names
from . import peers
from .contenders import Case, Setting, Shapes, ours, peer, with_fast_products

_DEFAULT_FORMATS = ("master32", "fp32")


def _resnet() -> Shapes:
    """ResNet-26: ResNet-50's bottlenecks, two to a stage."""
    shapes: list[tuple[int, ...]] = [(64, 3, 7, 7)]
    inputs = 64
    for width in (64, 128, 256, 512):
        shapes.append((4 * width, inputs, 1, 1))
        for _ in range(2):
            shapes += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    norms = [(shape[0],) for shape in shapes for _ in range(2)]
    return [*shapes, *norms, (1000, inputs), (1000,)]


def _vit() -> Shapes:
    """ViT-Ti/16."""
    matrices = [(576, 192), (192, 192), (768, 192), (192, 768)]
    layer = [*matrices, *(shape[:1] for shape in matrices), *[(192,)] * 4]
    return [(1, 1, 192), (1, 197, 192), (192, 3, 16, 16), *[(192,)] * 3, *layer * 12, (1000, 192), (1000,)]


def _llama() -> Shapes:
    """Two layers of SmolLM-135M, with a quarter of its vocabulary."""
    layer = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
    return [(12288, 576), *layer * 2, *[(576,)] * 5]


def _experts() -> Shapes:
    """Two layers with 16 experts, stacked as transformers stacks them."""
    attention = [(256, 256), (64, 256), (64, 256), (256, 256)]
    return [(4096, 256), *[*attention, (16, 256), (16, 1024, 256), (16, 256, 512), (256,), (256,)] * 2]


def _lora() -> Shapes:
    """Rank 8 on the queries and values of Llama-2-7B."""
    return [(8, 4096), (4096, 8)] * 64


MODELS = {"ResNet": _resnet(), "ViT": _vit(), "Llama": _llama(), "experts": _experts(), "LoRA": _lora()}


def _taken_by(name: str, shapes: Shapes) -> Shapes:
    """torch's Muon takes only matrices, and the other Muons leave vectors to AdamW."""
    if name == "Muon":
        return [(shape[0], math.prod(shape[1:])) for shape in shapes if len(shape) > 1]
    return [shape for shape in shapes if len(shape) > 1] if name in peers.MUONS else shapes


def sweep(setting: Setting) -> Iterator[Case]:
    for name in names():
        # torch's SparseAdam takes no dense gradient.
        if not peers.available(name) or name == "SparseAdam":
            continue
        for model, all_shapes in MODELS.items():
            shapes = _taken_by(name, all_shapes)
            # SOAP's bases of LoRA's long sides would take 16 GB.
            options = {"max_precondition_dim": 1024} if (name, model) == ("SOAP", "LoRA") else {}
            theirs = peer(name, shapes, **options)
            theirs = with_fast_products(theirs, setting) if name in peers.MUONS else theirs
            yield Case(f"{name}, {model}, fp32", ours(name, shapes, None, **options), [theirs])
            narrow = replace(theirs, dtype=torch.bfloat16)
            yield Case(f"{name}, {model}, bf16", ours(name, shapes, _DEFAULT_FORMATS, **options), [narrow])
