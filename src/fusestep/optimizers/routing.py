"""Which of a model's weights are matrices for Muon, GaLore and their relatives."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

Named = list[tuple[str, Tensor]]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
_PEFT_LAYER_NAMES = ("base_layer", "original_module")  # where PEFT's adapters keep the layer that they wrap


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Parameter groups for Muon and its relatives: the hidden matrices, then what is better left to AdamW.

    AdamW gets embeddings, output heads, the adapters of both, norms and biases. A head is what
    `get_output_embeddings()` returns, of the model or of one inside it, and otherwise the linear layer
    that was declared last. A bare parameter is an embedding if its name has `embed` or `token`. A weight of
    three dimensions that is no convolution's is taken for a stack of experts, each a matrix of its own.

    Each group's `params` is a list of `(name, parameter)` pairs. Print the names, and move any that your
    model needs elsewhere.

    Args:
        model: The model. Frozen weights are left out, and so is a group that would be empty.

    Examples:
        >>> [group["use_muon"] for group in fusestep.muon_groups(model)]
        [True, False]
        >>> optimizer = fusestep.Muon(fusestep.muon_groups(model))
    """
    matrices, others = _hidden_matrices_and_others(model)
    first, *rest = _matrix_groups(model, matrices)
    return [group for group in (first, {"params": others, "use_muon": False}, *rest) if group["params"]]


def low_rank_groups(
    model: nn.Module,
    rank: int,
    target_modules: str | Sequence[str] | None = None,
    *,
    update_proj_gap: int | None = None,
    scale: float | None = None,
    proj_type: str | None = None,
    proj: str | None = None,
    scale_type: str | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups for GaLore and APOLLO: the weights for plain AdamW, then those with a `rank`.

    The arguments from `rank` on, except `target_modules`, become keys of a group, and None leaves the class's
    default. A group may also have `correct_eps=True`, which adds ε to the bias-corrected √v as torch's Adam
    does. Under APOLLO it may have `proj_seed`, the seed of each weight's first projection, which by default
    is the weight's number from 1.

    Args:
        model: Its hidden matrices get the rank, as [fusestep.muon_groups][] finds them. A matrix with a side
            of at most `rank`, such as a LoRA factor or a router, has nothing to gain and goes to AdamW.
            Frozen weights are left out.
        rank: The rank of the projections. To change it during a run, clear those weights' state.
        target_modules: Keeps only the matrices whose names contain one of these regular expressions, such as
            `["attn", "mlp"]`.
        update_proj_gap: The projection is renewed in every so many steps, 200 by default. The moments stay as
            they are.
        scale: α in the classes' equations: 0.25 for GaLore and 1 for APOLLO by default.
        proj_type: The side that is projected: `"std"` (the shorter, by default), `"reverse_std"`, `"left"`,
            `"right"`, or for GaLore `"full"`, which is both.
        proj: APOLLO only: `"random"` (default), or `"svd"` for GaLore's projection.
        scale_type: APOLLO only: one factor for each `"channel"` (default), or for the whole `"tensor"`.

    Examples:
        >>> optimizer = fusestep.GaLoreAdamW(fusestep.low_rank_groups(model, rank=8))
    """
    given = dict(
        update_proj_gap=update_proj_gap, scale=scale, proj_type=proj_type, proj=proj, scale_type=scale_type
    )
    options = {"rank": rank} | {name: value for name, value in given.items() if value is not None}
    patterns = [target_modules] if isinstance(target_modules, str) else target_modules
    kernels = _kernels(model)

    def is_target(name: str, param: Tensor) -> bool:
        rows, *columns = param.shape[1:] if _is_experts(param, kernels) else param.shape
        named = patterns is None or any(re.search(pattern, name) for pattern in patterns)
        return named and min(rows, math.prod(columns)) > rank

    targets = {name: param for name, param in _hidden_matrices_and_others(model)[0] if is_target(name, param)}
    if not targets:
        among = "" if patterns is None else f" among {list(patterns)}"
        raise ValueError(f"the model has no trainable hidden matrix{among} with both sides above rank={rank}")
    others = [(name, p) for name, p in model.named_parameters() if p.requires_grad and name not in targets]
    groups: list[dict[str, Any]] = [{"params": others}]
    for group in _matrix_groups(model, list(targets.items())):
        groups.append({key: value for key, value in group.items() if key != "use_muon"} | options)
    return [group for group in groups if group["params"]]


def _hidden_matrices_and_others(model: nn.Module) -> tuple[Named, Named]:
    spared = {id(param) for module in _modules_for_adamw(model) for param in module.parameters()}
    matrices: Named = []
    others: Named = []
    for name, param in model.named_parameters():
        if param.requires_grad:
            # Position tables and class tokens are often bare parameters.
            by_name = any(word in name.rpartition(".")[2] for word in ("embed", "token", "bias"))
            is_matrix = sum(size > 1 for size in param.shape) >= 2
            (matrices if is_matrix and id(param) not in spared and not by_name else others).append(
                (name, param)
            )
    return matrices, others


def _kernels(model: nn.Module) -> set[int]:
    """The ids of the convolutions' weights."""
    return {id(p) for each in model.modules() if isinstance(each, _CONVOLUTIONS) for p in each.parameters()}


def _is_experts(param: Tensor, kernels: set[int]) -> bool:
    return param.ndim == 3 and id(param) not in kernels


def _matrix_groups(model: nn.Module, matrices: Named) -> list[dict[str, Any]]:
    """One group, whose `matrix_view` lists the experts' shapes, and one for experts with a kernel's shape.

    A group for all experts would be simpler, but saved checkpoints have them among the other matrices.
    """
    kernels = _kernels(model)
    kernel_shapes = {p.shape for _, p in matrices if id(p) in kernels}
    main: dict[str, Any] = {"params": [], "use_muon": True}
    apart: dict[str, Any] = {"params": [], "use_muon": True, "matrix_view": "stack"}
    shapes = []
    for name, param in matrices:
        is_experts = _is_experts(param, kernels)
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
