"""Which of a model's weights are matrices for Muon and its relatives."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
_PEFT_LAYER_NAMES = ("base_layer", "original_module")  # where PEFT's adapters keep the layer that they wrap


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Named groups for `Muon` and its relatives: the hidden matrices, then what is better left to AdamW.

    AdamW gets embeddings, output heads, the adapters of both, norms and biases. A head is what
    `get_output_embeddings()` returns, of the model or of one inside it, and otherwise the last linear
    layer. Frozen weights are left out, and so is a group that would be empty. A weight of three dimensions
    that is no convolution's is taken for a stack of experts, each a matrix of its own.
    """
    spared = {id(param) for module in _modules_for_adamw(model) for param in module.parameters()}
    matrices: list[tuple[str, Tensor]] = []
    others: list[tuple[str, Tensor]] = []
    for name, param in model.named_parameters():
        if param.requires_grad:
            # Position tables and class tokens are often bare parameters.
            by_name = any(word in name.rpartition(".")[2] for word in ("embed", "token", "bias"))
            is_matrix = sum(size > 1 for size in param.shape) >= 2
            (matrices if is_matrix and id(param) not in spared and not by_name else others).append(
                (name, param)
            )
    first, *rest = _matrix_groups(model, matrices)
    return [group for group in (first, {"params": others, "use_muon": False}, *rest) if group["params"]]


def _matrix_groups(model: nn.Module, matrices: list[tuple[str, Tensor]]) -> list[dict[str, Any]]:
    """One group, whose `matrix_view` lists the experts' shapes, and one for experts with a kernel's shape.

    A group for all experts would be simpler, but saved checkpoints have them among the other matrices.
    """
    kernels = {
        id(p) for each in model.modules() if isinstance(each, _CONVOLUTIONS) for p in each.parameters()
    }
    kernel_shapes = {p.shape for _, p in matrices if id(p) in kernels}
    main: dict[str, Any] = {"params": [], "use_muon": True}
    apart: dict[str, Any] = {"params": [], "use_muon": True, "matrix_view": "stack"}
    shapes = []
    for name, param in matrices:
        is_experts = param.ndim == 3 and id(param) not in kernels
        group = apart if is_experts and param.shape in kernel_shapes else main
        group["params"].append((name, param))
        if is_experts and group is main:
            shapes.append("x".join(map(str, param.shape)))
    if shapes:
        main["matrix_view"] = "stack:" + ",".join(dict.fromkeys(shapes))
    return [main, apart]


def _modules_for_adamw(model: nn.Module) -> set[nn.Module]:
    """Norms, embeddings and heads, and every adapter that wraps or contains an embedding or a head."""
    ends = {*_heads(model), *(each for each in model.modules() if isinstance(each, _EMBEDDINGS))}
    adapters = {each for each in model.modules() if _is_adapter(each) and not ends.isdisjoint(each.modules())}
    return ends | adapters | {each for each in model.modules() if isinstance(each, _NORMS)}


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """The output layers, also of the models inside a wrapper."""
    settled: set[nn.Module] = set()  # the parts of models that have named their head
    for module in model.modules():
        if module not in settled and hasattr(module, "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, nn.Module):
                settled.update(module.modules())
                yield head
    for module in model.modules():
        linears = [each for each in module.modules() if isinstance(each, nn.Linear)]
        if linears and linears[-1] not in settled and (module is model or _predicts_tokens(module)):
            yield linears[-1]


def _predicts_tokens(module: nn.Module) -> bool:
    """Whether the module's last linear layer has one output for each row of its first embedding."""
    tables = [each for each in module.modules() if isinstance(each, _EMBEDDINGS)]
    last = [each for each in module.modules() if isinstance(each, nn.Linear)][-1]
    # A layer as wide as the hidden state is a hidden one, whatever the number of positions.
    return bool(tables) and last.out_features == tables[0].num_embeddings != tables[0].embedding_dim


def _is_adapter(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper of one layer, or one frozen matrix beside two low-rank factors."""
    for name, layer in module.named_children():
        if name in _PEFT_LAYER_NAMES:
            return not list(layer.children()) or _is_adapter(layer)
    shapes = [(p.requires_grad, sorted(p.shape)) for p in module.parameters() if p.ndim == 2]
    match sorted(shapes):
        case [(False, sides), (True, [rank, rows]), (True, [same_rank, columns])]:
            return rank == same_rank and [rows, columns] == sides
    return False
