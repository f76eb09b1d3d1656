"""Proves, before every run, that the live tensors are safe to hand to kernels as raw pointers."""

import operator
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.job import ABSENT
from ...backends.transfer import needs_pinning
from . import overlap
from .native import native
from .task import GRAD, INDEX, WEIGHT, Name, Task, label_of, outer_specs_of, pieces_of
from .tensors import check_storage, fits_its_storage

_NO_TENSOR = torch.empty(0, device="cpu")
_BEYOND_MEMORY = 2**63 - 1


class Inputs(NamedTuple):
    """The live tensors of some weights, unchecked. Any entry may be None, or anything else."""

    weights: list[Any]
    grads: list[Any]
    states: list[Any]
    indices: list[Any]  # of the rows that sparse gradients name

    def tensor(self, i: int, name: Name) -> Any:
        if name[0] != "state":
            return {WEIGHT: self.weights, GRAD: self.grads, INDEX: self.indices}[name][i]
        return self.states[i].get(name[1]) if isinstance(self.states[i], Mapping) else None

    def has_any(self, i: int, keys: Sequence[str]) -> bool:
        return isinstance(self.states[i], Mapping) and not self.states[i].keys().isdisjoint(keys)

    def put(self, i: int, tensors: Mapping[Name, Tensor]) -> None:
        self.weights[i], self.grads[i], self.indices[i] = map(tensors.get, (WEIGHT, GRAD, INDEX))
        self.states[i] = {key: x for (role, key), x in tensors.items() if role == "state"}

    @classmethod
    def of(cls, tensors: Sequence[Mapping[Name, Tensor]]) -> "Inputs":
        inputs = cls(*([None] * len(tensors) for _ in cls._fields))
        for i, each in enumerate(tensors):
            inputs.put(i, each)
        return inputs


class Arguments(NamedTuple):
    """Every task's tensors, one after another. A task that sits the run out has `ABSENT` addresses."""

    tensors: list[Tensor]  # they keep the memory alive while the kernels run
    addresses: "array[int]"


class _Cleared(NamedTuple):
    """Addresses that have no harmful overlap, and their written stretches, padded for a binary search."""

    addresses: "array[int]"
    starts: "array[int]"
    ends: "array[int]"
    record: "array[int]"  # what native code needs to compare new addresses with these


def _at(words: "array[int]") -> int:
    return words.buffer_info()[0]


class Pointers:
    """Checks tensors against tasks. It keeps none of them, so those that the user replaces are freed."""

    def __init__(self, tasks: Sequence[Task], spare: int) -> None:
        """The arguments get `spare` more places, after the tasks' own."""
        self._tasks = tasks
        self._indirect = any(task.outer_specs is not None for task in tasks)
        self._records, self._spans, self._written = array("q"), array("q"), array("q")
        self.firsts: list[int] = []
        for task in tasks:
            signature, first = task.signature, len(self._spans)
            self.firsts.append(first)
            self._records.fromlist([_at(signature.record), first])
            self._spans += signature.spans
            self._written += signature.written
        # For each task whose kernels address offloaded state, the places of that state.
        self._pinned = {
            i: [first + place for place in task.signature.offloaded if task.signature.spans[place]]
            for i, (task, first) in enumerate(zip(tasks, self.firsts, strict=True))
            if task.signature.offloaded and needs_pinning(task.signature.device)
        }
        self.count = len(self._spans)
        self._absent = array("q", [ABSENT]) * (self.count + spare)
        self._cleared: _Cleared | None = None

    def collect(self, chosen: "array[int]", inputs: Inputs) -> tuple[Arguments, list[int]]:
        """The arguments of the chosen tasks, and the places among those of any that no longer fit.

        A tensor fits if its type, dtype, device, shape and strides are as planned, and its storage holds it.
        Offloaded state must be pinned too.
        """
        arguments, misfits = self._collect(chosen, inputs)
        if self._pinned:
            tensors = [[arguments.tensors[place] for place in self._pinned.get(task, ())] for task in chosen]
            misfits = sorted(
                {*misfits, *(i for i, its in enumerate(tensors) if not all(x.is_pinned() for x in its))}
            )
        return arguments, misfits

    def _collect(self, chosen: "array[int]", inputs: Inputs) -> tuple[Arguments, list[int]]:
        inputs = self._pieces(chosen, inputs) if self._indirect else inputs
        arguments = Arguments([_NO_TENSOR] * len(self._absent), self._absent[:])
        checks = native()
        if checks is None:
            fit = [self._collect_one(task, inputs, i, arguments) for i, task in enumerate(chosen)]
            return arguments, [i for i, fits in enumerate(fit) if not fits]
        weights, grads, states, indices = inputs
        assert len(weights) == len(grads) == len(states) == len(indices) == len(chosen)
        misfits = array("b", bytes(len(chosen)))
        places = _at(chosen), _at(self._records), _at(arguments.addresses), _at(misfits)
        checks.collect(len(chosen), *places, list(inputs), arguments.tensors)
        return arguments, [i for i, misfit in enumerate(misfits) if misfit] if 1 in bytes(misfits) else []

    def _collect_one(self, task: int, inputs: Inputs, i: int, arguments: Arguments) -> bool:
        if inputs.has_any(i, self._tasks[task].signature.absent):
            return False
        for place, operand in enumerate(self._tasks[task].signature.operands, self.firsts[task]):
            tensor = inputs.tensor(i, operand.name)
            if not (operand.spec.describes(tensor) and fits_its_storage(tensor, operand.span)):
                return False
            arguments.tensors[place] = tensor
            arguments.addresses[place] = tensor.data_ptr() if operand.span else 0
        return True

    def _pieces(self, chosen: "array[int]", inputs: Inputs) -> Inputs:
        """This rank's pieces. A task whose tensors are spread in another way now gets none."""
        pieces = Inputs(*map(list, inputs))
        for i, task in enumerate(map(self._tasks.__getitem__, chosen)):
            if task.outer_specs is not None:
                tensors = {name: inputs.tensor(i, name) for name in task.outer_specs}
                same = outer_specs_of(tensors) == task.outer_specs and not inputs.has_any(
                    i, task.signature.absent
                )
                pieces.put(i, pieces_of(task.param, task.geometry.shard, tensors) if same else {})
        return pieces

    def explain_misfit(self, chosen: "array[int]", inputs: Inputs, i: int) -> None:
        """Raises for a task that was made for these very tensors, and yet does not fit them."""
        task, pieces = self._tasks[chosen[i]], self._pieces(chosen, inputs)
        for operand in task.signature.operands:
            check_storage(pieces.tensor(i, operand.name), label_of(operand.name, task.param))
        raise RuntimeError(f"the tensors of {task.param.label} changed while they were being checked")

    def check_overlap(self, chosen: "array[int]", addresses: "array[int]") -> None:
        """Raises if the result would depend on the order of writes."""
        cleared, checks = self._cleared, native()
        if cleared is None or checks is None:
            suspect = cleared is None or addresses != cleared.addresses
        else:
            verdict = array("q", [0])
            checks.suspect(_at(cleared.record), _at(addresses), _at(verdict))
            suspect = bool(verdict[0])
        if suspect:
            self._cleared = self._verify_no_overlap(chosen, addresses)

    def _verify_no_overlap(self, chosen: "array[int]", addresses: "array[int]") -> _Cleared:
        live, spans, writes = (self._of(chosen, each) for each in (addresses, self._spans, self._written))
        order = sorted(compress(range(len(live)), spans), key=live.__getitem__)
        starts = list(map(live.__getitem__, order))
        ends = list(map(operator.add, starts, map(spans.__getitem__, order)))
        if all(map(operator.le, ends, starts[1:])):  # no two meet, as is usual
            kept = list(map(writes.__getitem__, order))
            return self._remember(addresses, list(compress(starts, kept)), list(compress(ends, kept)))
        regions = [
            overlap.Region(addresses[place], addresses[place] + span, spec, written, place)
            for i in chosen
            for place, (_, spec, span, written) in enumerate(
                self._tasks[i].signature.operands, self.firsts[i]
            )
            if span
        ]
        regions.sort(key=operator.attrgetter("start"))
        for pair in overlap.collisions(regions):
            self._refuse(*pair)
        return self._remember(addresses, *overlap.written_stretches(regions))

    def _of(self, chosen: "array[int]", words: "array[int]") -> "array[int]":
        """The chosen tasks' entries."""
        if len(chosen) == len(self._tasks):
            return words[: self.count]
        found = array("q")
        for i in chosen:
            found += words[self.firsts[i] : self.firsts[i] + len(self._tasks[i].signature.spans)]
        return found

    def _remember(self, addresses: "array[int]", starts: list[int], ends: list[int]) -> _Cleared:
        depth = len(ends).bit_length()
        padding = [_BEYOND_MEMORY] * (2**depth - len(ends))
        kept = addresses[:], array("q", starts + padding), array("q", ends + padding)
        return _Cleared(
            *kept, array("q", [self.count, depth, *map(_at, (*kept, self._spans, self._written))])
        )

    def _owner(self, place: int) -> tuple[Task, Name]:
        index = bisect_right(self.firsts, place) - 1
        return self._tasks[index], self._tasks[index].signature.operands[place - self.firsts[index]].name

    def _refuse(self, a: overlap.Region, b: overlap.Region) -> None:
        (task, name), (other, other_name) = self._owner(a.place), self._owner(b.place)
        same_view = (a.start, a.spec.strides, a.spec.dtype) == (b.start, b.spec.strides, b.spec.dtype)
        if task is other and (name, other_name) == (GRAD, WEIGHT) and same_view:
            return  # a kernel loads each element before it stores it
        raise ValueError(
            f"{label_of(name, task.param)} and {label_of(other_name, other.param)} share memory, so the "
            "update would depend on the order of writes. Use one Parameter for tied weights, or clone() "
            "one of the two"
        )
