"""The code of a pass: torch calls, each writing straight to a buffer or to one of a few reused registers."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...rule import ir
from ...rule.ir import Buffer
from .emitter import Call, Emitter, Operand, Place, Register, copy
from .passes import TiledPass, Variant

USERS_ROLES = ("weight", "grad", "state")


@dataclass(frozen=True, eq=False)
class Code:
    operands: list[Operand]
    # Each call's function, and the indices of its arguments and of its result among the operands.
    calls: list[tuple[Callable[..., object], tuple[int, ...], int]]
    loads: frozenset[Buffer]
    stores: frozenset[Buffer]


def _used(calls: list[Call], results: list[Operand]) -> list[Call]:
    wanted = {each.place for each in results}
    kept = []
    for call in reversed(calls):
        if call.out.place in wanted:
            wanted.update(arg.place for arg in call.args)
            kept.append(call)
    return kept[::-1]


def _last_reads(calls: list[Call]) -> dict[Place, int]:
    return {arg.place: i for i, call in enumerate(calls) for arg in call.args}


def _moved(call: Call, places: dict[Place, Place]) -> Call:
    *args, out = (x._replace(place=places.get(x.place, x.place)) for x in (*call.args, call.out))
    return Call(call.function, tuple(args), out)


def _may_share(stored: Buffer, loaded: Place) -> bool:
    """Whether a store may overwrite what is loaded. A user may pass a weight as its own gradient."""
    return stored == loaded or (
        stored.role == "weight" and isinstance(loaded, Buffer) and loaded.role == "grad"
    )


def _with_stores(calls: list[Call], stores: dict[Buffer, Operand]) -> list[Call]:
    """Writes each result straight to its buffer, or copies it at the end if a later call reads that."""
    last_reads = _last_reads(calls)
    made_at = {call.out.place: i for i, call in enumerate(calls)}
    places: dict[Place, Place] = {}
    copies = []
    for buffer, value in stores.items():
        needed = max((i for place, i in last_reads.items() if _may_share(buffer, place)), default=0)
        if value.place not in places and needed <= made_at[value.place]:
            places[value.place] = buffer
        else:
            copies.append(Call(copy, (value,), value._replace(place=buffer)))
    return [_moved(call, places) for call in calls + copies]


def _with_few_registers(calls: list[Call]) -> list[Call]:
    last_reads = _last_reads(calls)
    free: dict[tuple[int, int], list[Place]] = defaultdict(list)  # by axes and bytes for each entry
    places: dict[Place, Place] = {}
    numbers = itertools.count()
    for i, call in enumerate(calls):
        out = call.out
        dying = {x.place: x for x in call.args if isinstance(x.place, Register) and last_reads[x.place] == i}
        # A conversion never runs in place, because a device may process the elements in any order.
        alike = [place for place, x in dying.items() if (x.dtype, x.axes) == (out.dtype, out.axes)]
        if isinstance(out.place, Register) and alike:
            places[out.place] = places[alike[0]]
            del dying[alike[0]]
        elif isinstance(out.place, Register):
            spare = free[out.axes, out.dtype.itemsize]
            places[out.place] = spare.pop() if spare else Register(next(numbers))
        for place, x in dying.items():
            free[x.axes, x.dtype.itemsize].append(places[place])
    return [_moved(call, places) for call in calls]


@functools.cache
def code_of(tiled: TiledPass, variant: Variant, skippable: bool, widest: torch.dtype) -> Code:
    """If `skippable`, it takes a flag that keeps the user's tensors as they are."""
    emitter = Emitter(tiled.pass_.level, widest)
    results: dict[Buffer, Operand] = {}
    done: set[ir.Node] = set()
    for buffer, value in tiled.stores(variant):
        for node in ir.walk([value], done.__contains__):
            if node not in done:
                emitter.add(node)
                done.add(node)
        results[buffer] = emitter.stored(buffer, value, skippable and buffer.role in USERS_ROLES)
    calls = _used(emitter.calls, list(results.values()))
    loads = frozenset(arg.place for call in calls for arg in call.args if isinstance(arg.place, Buffer))
    calls = _with_few_registers(_with_stores(calls, results))
    operands = list(dict.fromkeys(x for call in calls for x in (*call.args, call.out)))
    index = {operand: i for i, operand in enumerate(operands)}
    numbered = [(call.function, tuple(index[x] for x in call.args), index[call.out]) for call in calls]
    return Code(operands, numbered, loads, frozenset(results))
