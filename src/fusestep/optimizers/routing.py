"""Which of a model's weights are matrices for Muon and its relatives."""

import warnings
from typing import Any

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Two named groups for `Muon` and its relatives: the hidden matrices, then what is better left to AdamW.

    AdamW gets embeddings, norms, biases and the output head. The head is what `get_output_embeddings()`
    returns if the model has one, and otherwise its last linear layer. Frozen weights are left out, and so
    is a group that would be empty. A weight of three dimensions that is no convolution's is taken for a
    stack of experts, each a matrix of its own.
    """
    linears = [each for each in model.modules() if isinstance(each, nn.Linear)]
    head = getattr(model, "get_output_embeddings", lambda: None)() or (linears[-1] if linears else None)
    spared = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
    others = {
        id(p)
        for each in model.modules()
        if each is head or isinstance(each, spared)
        for p in each.parameters()
    }
    groups: dict[bool, list[tuple[str, Tensor]]] = {True: [], False: []}
    for name, param in model.named_parameters():
        if param.requires_grad:
            # Position tables and class tokens are often bare parameters.
            by_name = any(word in name.rpartition(".")[2] for word in ("embed", "token", "bias"))
            matrix = sum(size > 1 for size in param.shape) >= 2
            groups[matrix and id(param) not in others and not by_name].append((name, param))
    views = {True: _view_of_experts(model, [param for _, param in groups[True]]), False: {}}
    return [{"params": params, "use_muon": use, **views[use]} for use, params in groups.items() if params]


def _view_of_experts(model: nn.Module, params: list[Tensor]) -> dict[str, str]:
    """Shapes name the stacks, because a group of their own would not load older checkpoints."""
    kernels = {
        id(p) for each in model.modules() if isinstance(each, _CONVOLUTIONS) for p in each.parameters()
    }
    stacks = dict.fromkeys(tuple(p.shape) for p in params if p.ndim == 3 and id(p) not in kernels)
    for shape in stacks.keys() & {tuple(p.shape) for p in params if id(p) in kernels}:
        del stacks[shape]
        warnings.warn(
            f"A convolution and a stack of experts both have the shape {shape}, so both are flattened. "
            'Give the experts a group of their own, with matrix_view="stack".',
            stacklevel=3,
        )
    return {"matrix_view": "stack:" + ",".join("x".join(map(str, each)) for each in stacks)} if stacks else {}
