"""Stops a backward pass that would read a moved weight where autograd's version check is blind.

That is through saved-tensor hooks, through `w.data`, through FSDP2's gathered copy, or in a graph that was
built after the move. Nodes are examined only in a pass that begins after a move, or once a weight moves whose
memory another tensor shares. So the usual step looks at no graph.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ..launch.tensors import reach
from ..params import Param
from ..ranks.shards import is_dtensor, local

_MARK = "fusestep: made from a moved weight"


class _Moved(NamedTuple):
    label: str
    tensor: Tensor  # as graphs know it
    gathered: bool  # FSDP2 refills it from the moved shards, and keeps its version


class MovedWeights:
    """Those of one optimizer, in one step."""

    def __init__(self) -> None:
        self._by_storage: dict[int, list[_Moved]] = {}
        self._by_id: dict[int, _Moved] = {}
        self._handles: list[RemovableHandle] = []
        self._watched_passes: set[int] = set()
        self.labels: set[str] = set()

    def add(self, param: Param) -> None:
        """From the weight's hook, once it has moved."""
        tensor = param.tensor
        gathered = _torch.gathered_weight(tensor) if is_dtensor(tensor) else None
        moved = _Moved(param.label, tensor if gathered is None else gathered, gathered is not None)
        with _torch.without_subclass_overrides():
            self._by_storage.setdefault(_torch.storage_id(local(moved.tensor)), []).append(moved)
            shared = not is_dtensor(tensor) and _torch.shares_storage(tensor)
        self._by_id[id(moved.tensor)] = moved
        self.labels.add(param.label)
        _open[id(self)] = self
        _passes.hold(id(self))
        if shared and not _torch.in_compiled_autograd():
            number = _torch.backward_pass()
            if number not in self._watched_passes:
                self._watched_passes.add(number)
                self.watch(_nodes(_torch.roots_of_running_passes()))

    def clear(self) -> None:
        _passes.let_go(id(self))
        _open.pop(id(self), None)
        while self._handles:
            self._handles.pop().remove()
        for each in (self._by_storage, self._by_id, self._watched_passes, self.labels):
            each.clear()

    def watch(self, nodes: Iterable[Any]) -> None:
        saving = filter(_torch.saves_tensors, nodes)
        self._handles += [node.register_prehook(self._examine) for node in saving]

    @_torch.outside_compiled_graphs
    def _examine(self, _: object) -> None:
        node = _torch.autograd_node()
        with _torch.without_subclass_overrides():
            if node is not None:
                for label in self._read_unchecked(node):
                    raise _stale(label)

    def _read_unchecked(self, node: Any) -> Iterator[str]:
        hidden = False
        for saved, hooked in _torch.saved_values(node):
            tensors = [x for x in _torch.leaves(saved) if isinstance(x, Tensor)]
            hidden |= hooked and not tensors
            for x in tensors:
                for moved in self._sharing_memory(local(x)):
                    # With one counter, autograd checks for itself, and knows whether the value is needed.
                    if hooked or moved.gathered or _torch.version(x) != _torch.version(moved.tensor):
                        yield moved.label
        # A hook has packed something that we cannot look into, so any operand may be in it.
        if hidden:
            for leaf in _leaf_operands(node):
                if id(leaf) in self._by_id:
                    yield self._by_id[id(leaf)].label

    def _sharing_memory(self, x: Tensor) -> Iterator[_Moved]:
        if x.layout != torch.strided:
            return
        for moved in self._by_storage.get(_torch.storage_id(x), ()):
            (start, end), (its_start, its_end) = _bytes(x), _bytes(local(moved.tensor))
            if start < its_end and its_start < end:
                yield moved


def _bytes(x: Tensor) -> tuple[int, int]:
    start = int(x.storage_offset()) * x.itemsize
    return start, start + reach(tuple(x.shape), x.stride())[0] * x.itemsize


def _leaf_operands(node: Any) -> Iterator[object]:
    """Also those behind views, such as a transposition, which have one operand and save nothing."""
    for source, _ in node.next_functions:
        while source is not None and len(source.next_functions) == 1 and not _torch.saves_tensors(source):
            source = source.next_functions[0][0]
        yield getattr(source, "variable", None)


def _stale(label: str) -> RuntimeError:
    return RuntimeError(
        f"backward reads {label}, which step_in_backward() has already updated, so the gradients would be "
        "wrong. Run this pass before the one that updates the weight, or run that one inside "
        "`with optimizer.accumulate():`, which leaves the update to step()"
    )


def mark_as_made_from(label: str, result: object) -> None:
    """`result` was computed from a moved weight, where the ordinary step would have had the old one."""
    if not torch.is_grad_enabled():
        return
    for x in _torch.leaves(result):
        if isinstance(x, Tensor) and x.grad_fn is not None:
            node: Any = x.grad_fn
            node.metadata[_MARK] = label


def _nodes(roots: Iterable[Any]) -> set[Any]:
    found, waiting = set(), [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [source for source, _ in node.next_functions]
    return found


def _before_a_pass(roots: Iterable[Any], partial: bool) -> None:
    if _torch.backward_pass() >= 0:  # a reentrant checkpoint, whose reads the guard has seen
        return
    nodes = _nodes(roots)
    # A full pass goes on to give the weight a second gradient, and that error says more.
    marks = {node.metadata.get(_MARK) for node in nodes} if partial else set()
    for weights in list(_open.values()):
        for label in marks & weights.labels:
            raise _stale(label)
        weights.watch(nodes)


_open: dict[int, MovedWeights] = {}
_passes = _torch.before_backward(_before_a_pass)
