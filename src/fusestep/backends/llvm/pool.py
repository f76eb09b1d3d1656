"""Runs a queue of work on torch's own threads, in one parallel region and without the GIL."""

import ctypes
import functools
import warnings
from array import array
from collections.abc import Callable
from typing import cast

from ... import _torch
from ..job import ABSENT
from . import jit
from .target import host

# Threads take items in order. An item runs a range of functions on one tile, once its tensor's counter
# shows that the earlier turns are done. Whatever it waits for was taken before it, by a thread that
# is running, so any number of threads finishes the queue. The progress is set here, and not in Python,
# so that no exception can come between the work and the record of it.
WORKER = """
%item = type { i64*, i64, i64*, i64, i64*, i64* }  ; row, tile, counter, needed, first and end function
%queue = type { i64, i64, %item*, i64*, i64*, i64 }  ; next, length, items, addresses, progress, jobs
declare void @yield_thread()
define void @work(i64 %begin, i64 %end, %queue* %queue) nounwind {
entry:
  %header = load %queue, %queue* %queue
  %length = extractvalue %queue %header, 1
  %items = extractvalue %queue %header, 2
  %addresses = extractvalue %queue %header, 3
  %next = getelementptr %queue, %queue* %queue, i64 0, i32 0
  br label %take
take:
  %index = atomicrmw add i64* %next, i64 1 monotonic
  %more = icmp slt i64 %index, %length
  br i1 %more, label %open, label %done
open:
  %place = getelementptr %item, %item* %items, i64 %index
  %item = load %item, %item* %place
  %row = extractvalue %item %item, 0
  %tile = extractvalue %item %item, 1
  %counter = extractvalue %item %item, 2
  %needed = extractvalue %item %item, 3
  %first = extractvalue %item %item, 4
  %last = extractvalue %item %item, 5
  %gate = load i64, i64* %row
  %gate_place = getelementptr i64, i64* %addresses, i64 %gate
  %gate_address = load i64, i64* %gate_place
  %absent = icmp eq i64 %gate_address, ABSENT
  br i1 %absent, label %take, label %check
check:
  %finished = load atomic i64, i64* %counter acquire, align 8
  %ready = icmp sge i64 %finished, %needed
  br i1 %ready, label %run, label %wait
wait:
  call void @yield_thread()
  br label %check
run:
  %slot = phi i64* [%first, %check], [%following, %run]
  %address = load i64, i64* %slot
  %function = inttoptr i64 %address to void (i64*, i64*, i64)*
  call void %function(i64* %row, i64* %addresses, i64 %tile)
  %following = getelementptr i64, i64* %slot, i64 1
  %again = icmp ult i64* %following, %last
  br i1 %again, label %run, label %close
close:
  %before = atomicrmw add i64* %counter, i64 1 release
  br label %take
done:
  %begun = extractvalue %queue %header, 4
  %jobs = extractvalue %queue %header, 5
  %ended = getelementptr i64, i64* %begun, i64 1
  store atomic i64 %jobs, i64* %begun monotonic, align 8
  store atomic i64 %jobs, i64* %ended monotonic, align 8
  ret void
}
""".replace("ABSENT", str(ABSENT))
_ITEM_WORDS = 6


@functools.cache
def _worker() -> Callable[[int, int, int], None]:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    return signature(jit.link(WORKER, ["work"], host())["work"])


@functools.cache
def _parallel_for() -> Callable[..., int] | None:
    function = _torch.c_function("torch_parallel_for")
    if function is None:
        warnings.warn(_torch.lack("torch_parallel_for", "A step on several threads"), stacklevel=1)
        return None
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return cast(Callable[..., int], function)


def address_of(words: "array[int]", index: int = 0) -> int:
    return words.buffer_info()[0] + index * words.itemsize


def run(
    items: "array[int]", addresses: "array[int]", threads: int, progress: "array[int]", jobs: int
) -> None:
    length = len(items) // _ITEM_WORDS
    queue = array("q", [0, length, address_of(items), address_of(addresses), address_of(progress), jobs])
    if threads == 1 or (parallel_for := _parallel_for()) is None:
        _worker()(0, 1, address_of(queue))
    elif parallel_for(0, threads, 1, _worker(), address_of(queue)):
        raise RuntimeError("torch's thread pool failed to run the optimizer's kernels")
