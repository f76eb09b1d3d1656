"""Stops backward from computing gradients out of a weight that has already moved.

Autograd's version counter covers only what a graph has saved, and only without saved-tensor hooks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..params import Param
from ..ranks.shards import local
from ..ranks.wrappers import inside
from .placeholders import second_gradient

_VALUE_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_SHAPE_METHODS = ("size", "dim", "numel", "stride", "element_size", "__len__", "__set__", "__delete__")


def has_alias(weight: Tensor) -> bool:
    """Whether another tensor, such as `weight.detach()`, has its memory. Backward may yet read that one."""
    return _torch.shares_storage(inside(local(weight)))


def refuse_graph(roots: Iterable[Any], has_inputs: bool, moved: Mapping[int, Param]) -> None:
    """Raises if the graph of a backward pass that is about to begin holds one of the `moved` weights."""
    nodes = _nodes(roots)
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    # A weight that is frozen or detached for the moment is no leaf, but the graph has saved its memory.
    storages = _storages(x for node in nodes for x in _torch.saved_tensors(node))
    for tensor, param in _as_graphs_hold(moved):
        if id(tensor) in leaves and not has_inputs:
            raise second_gradient(param.label)
        if id(tensor) in leaves or _torch.storage_id(inside(local(tensor))) in storages:
            raise _stale(param)


def refusing_reads(moved: Mapping[int, Param]) -> contextlib.AbstractContextManager[object]:
    """A context for the pass. Where torch hides what a graph has saved, it checks each operation instead."""
    if not moved or _torch.shows_saved_tensors():
        return contextlib.nullcontext()
    held = _as_graphs_hold(moved)
    # Compiled code runs no operations that we could see. A new version makes autograd refuse it.
    torch.autograd.graph.increment_version([tensor for tensor, _ in held])
    params = {_torch.storage_id(inside(local(tensor))): param for tensor, param in held}

    def check(arguments: list[Any]) -> None:
        for storage in _storages(x for x in arguments if isinstance(x, Tensor)) & params.keys():
            raise _stale(params[storage])

    return _torch.before_each_operation(check)


def _as_graphs_hold(moved: Mapping[int, Param]) -> list[tuple[Tensor, Param]]:
    """The weights, and the copies of them that FSDP2 has gathered."""
    held = [(param.tensor, param) for param in moved.values()]
    for _, shard, gathered in _torch.fsdp_weights():
        if id(shard) in moved and gathered is not None:
            held.append((gathered, moved[id(shard)]))
    return held


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    pieces = map(local, tensors)
    return {_torch.storage_id(x) for x in pieces if _is_plain(x) and not x.is_sparse}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) or id(tensor) in _guarded


def _stale(param: Param) -> RuntimeError:
    return RuntimeError(
        f"backward reads {param.label}, which step_in_backward() has already updated, so the gradients would "
        "be wrong. Run this pass before the one that updates the weight, or run that one inside "
        "`with optimizer.accumulate():`, which leaves the update to step()"
    )


def _nodes(roots: Iterable[Any]) -> set[Any]:
    edges = [torch.autograd.graph.get_gradient_edge(x) if _is_tracked(x) else x for x in roots]
    found, waiting = set(), [getattr(edge, "node", None) for edge in edges]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [source for source, _ in node.next_functions]
    return found


def _is_tracked(root: object) -> bool:
    return isinstance(root, Tensor) and root.requires_grad


# Activation checkpointing runs Python code again during backward, and that code can read any weight. So until
# the pass ends, a weight that has moved is of a subclass that refuses such reads.

_guarded: dict[int, tuple[str, type[Tensor]]] = {}  # each weight's label and its own class, by its id


def guard(param: Param) -> None:
    """The caller keeps the weight alive until it calls `release`."""
    _, own_class = _guarded.setdefault(id(param.tensor), (param.label, type(param.tensor)))
    param.tensor.__class__ = _guarding(own_class)


def release(param: Param) -> None:
    if id(param.tensor) in _guarded:
        with _torch.without_subclass_overrides():
            param.tensor.__class__ = _guarded[id(param.tensor)][1]
        del _guarded[id(param.tensor)]


@functools.cache
def _guarding(own_class: type[Tensor]) -> type[Tensor]:
    attributes = {"__slots__": (), "__torch_function__": classmethod(_check_use)}
    return type(own_class.__name__, (own_class,), attributes)


@_torch.outside_compiled_graphs
def _check_use(
    cls: type, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    node = _torch.autograd_node()
    # A node with a `variable` is running the hooks of a finished gradient, which compute no other gradient.
    if node is not None and not hasattr(node, "variable") and _reads_values(func, args):
        for label, _ in filter(None, map(_guarded.get, map(id, _torch.leaves((args, kwargs))))):
            raise RuntimeError(
                f"backward is recomputing activations from {label}, which step_in_backward() has already "
                "updated, so the gradients would be wrong. If checkpointed blocks share this weight, pass "
                "use_reentrant=False. If one uses it detached, keep that use out of the checkpoint. Or run "
                "backward inside `with optimizer.accumulate():`, which leaves the update to step()"
            )
    with _torch.without_subclass_overrides():
        return func(*args, **kwargs or {})


def _reads_values(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    """False for torch's functions that take only a tensor's shape, dtype or device."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(getattr(func, "__self__", None), "__name__", "") in _VALUE_ATTRIBUTES
    if name in ("to", "type_as"):
        return id(args[0]) in _guarded
    return not (name in _SHAPE_METHODS or name.startswith(("is_", "new_")) or name.endswith("_like"))
