"""Runs queues of work on torch's own threads, in one parallel region and without the GIL."""

import ctypes
import functools
import sys
import warnings
from array import array
from collections.abc import Callable

import torch

from ... import _torch
from ..job import ABSENT
from . import jit
from .layouts import CACHE_LINE
from .target import host

# An item runs a range of functions on one tile. It is ready once its job's counter shows that the job's
# earlier items are done. A thread takes the first item of its own queue if that is ready, and otherwise
# steals one. No thread waits while it holds an item, and all queues follow one order, so any number of
# threads finishes them. The worker records the progress itself, so that no Python exception can come between
# the work and its record.
WORKER = """
%item = type { i64*, i64, i64*, i64, i64*, i64* }  ; row, tile, counter, needed, first and end function
%queue = type { i64, i64, %item*, [HEAD_PADDING x i64] }  ; next, length, items
; queues, their number, addresses, staging memory, its bytes for each thread, progress, jobs
%run = type { %queue*, i64, i64*, i8*, i64, i64*, i64 }
declare void @yield_thread()
define void @work(i64 %thread, i64 %end, %run* %run) nounwind {
entry:
  %header = load %run, %run* %run
  %queues = extractvalue %run %header, 0
  %threads = extractvalue %run %header, 1
  %addresses = extractvalue %run %header, 2
  %all_staging = extractvalue %run %header, 3
  %bytes = extractvalue %run %header, 4
  %offset = mul i64 %bytes, %thread
  %staging = getelementptr i8, i8* %all_staging, i64 %offset
  br label %look
look:
  %tried = phi i64 [0, %entry], [0, %close], [0, %wait], [%tried, %take], [%tried, %won], [%tries, %pass]
  %waiting = phi i1 [0, %entry], [0, %close], [0, %wait], [%waiting, %take], [%waiting, %won], [%left, %pass]
  %beyond = add i64 %thread, %tried
  %round = sub i64 %beyond, %threads
  %wraps = icmp sge i64 %round, 0
  %owner = select i1 %wraps, i64 %round, i64 %beyond
  %next = getelementptr %queue, %queue* %queues, i64 %owner, i32 0
  %length_place = getelementptr %queue, %queue* %queues, i64 %owner, i32 1
  %index = load atomic i64, i64* %next monotonic, align 8
  %length = load i64, i64* %length_place
  %more = icmp slt i64 %index, %length
  br i1 %more, label %open, label %pass
open:
  %items_place = getelementptr %queue, %queue* %queues, i64 %owner, i32 2
  %items = load %item*, %item** %items_place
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
  %finished = load atomic i64, i64* %counter acquire, align 8
  %ready = icmp sge i64 %finished, %needed
  %free = or i1 %ready, %absent
  br i1 %free, label %take, label %pass
take:
  %after = add i64 %index, 1
  %swap = cmpxchg i64* %next, i64 %index, i64 %after monotonic monotonic
  %mine = extractvalue { i64, i1 } %swap, 1
  br i1 %mine, label %won, label %look
won:
  br i1 %absent, label %look, label %call
call:
  %slot = phi i64* [%first, %won], [%following, %call]
  %address = load i64, i64* %slot
  %function = inttoptr i64 %address to void (i64*, i64*, i64, i8*)*
  call void %function(i64* %row, i64* %addresses, i64 %tile, i8* %staging)
  %following = getelementptr i64, i64* %slot, i64 1
  %again = icmp ult i64* %following, %last
  br i1 %again, label %call, label %close
close:
  %before = atomicrmw add i64* %counter, i64 1 release
  br label %look
pass:
  %left = or i1 %waiting, %more
  %tries = add i64 %tried, 1
  %others = icmp slt i64 %tries, %threads
  br i1 %others, label %look, label %idle
idle:
  br i1 %left, label %wait, label %done
wait:
  call void @yield_thread()
  br label %look
done:
  %begun = extractvalue %run %header, 5
  %jobs = extractvalue %run %header, 6
  %ended = getelementptr i64, i64* %begun, i64 1
  store atomic i64 %jobs, i64* %begun monotonic, align 8
  store atomic i64 %jobs, i64* %ended monotonic, align 8
  ret void
}
"""
_ITEM_WORDS = 6
_HEAD_PADDING = 13  # words that keep the queues' heads out of each other's cache lines
WORKER = WORKER.replace("ABSENT", str(ABSENT)).replace("HEAD_PADDING", str(_HEAD_PADDING))
# What each thread of an OpenMP team runs. The team may have more threads than there are queues.
_TEAM_MEMBER = """
declare i32 @omp_get_thread_num()
define void @team_member(%run* %run) nounwind {
entry:
  %number = call i32 @omp_get_thread_num()
  %thread = zext i32 %number to i64
  %header = load %run, %run* %run
  %threads = extractvalue %run %header, 1
  %has_queue = icmp slt i64 %thread, %threads
  br i1 %has_queue, label %join, label %done
join:
  call void @work(i64 %thread, i64 0, %run* %run)
  br label %done
done:
  ret void
}
"""


@functools.cache
def _worker() -> Callable[[int, int, int], None]:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    return signature(jit.link(WORKER, ["work"], host())["work"])


@functools.cache
def _on_threads() -> Callable[[int, int], None]:
    """A function of the number of queues and the run's address, which works them off on torch's threads."""
    parallel_for = _torch.c_function("torch_parallel_for")  # from torch 2.10
    if parallel_for is None:
        return _on_openmp_team()
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    def start(threads: int, run: int) -> None:
        if parallel_for(0, threads, 1, _worker(), run):
            raise RuntimeError("torch's thread pool failed to run the optimizer's kernels")

    return start


def _on_openmp_team() -> Callable[[int, int], None]:
    """Makes the call that torch's compiler makes for `#pragma omp parallel`, and so gets torch's threads."""
    windows = sys.platform == "win32"
    fork = _torch.openmp_function("_vcomp_fork" if windows else "GOMP_parallel")
    if fork is None:
        warnings.warn(_torch.lack("torch_parallel_for or OpenMP", "A step on several threads"), stacklevel=1)
        return lambda _, run: _worker()(0, 1, run)
    imports = {"omp_get_thread_num": _torch.openmp_function("omp_get_thread_num")}
    member = ctypes.c_void_p(jit.link(WORKER + _TEAM_MEMBER, ["team_member"], host(), imports)["team_member"])
    if windows:  # in parallel, with one argument
        return lambda _, run: fork(1, 1, member, ctypes.c_void_p(run))
    return lambda _, run: fork(member, ctypes.c_void_p(run), 0, 0)  # the usual number of threads, no flags


def address_of(words: "array[int]", index: int = 0) -> int:
    return words.buffer_info()[0] + index * words.itemsize


class Queues:
    def __init__(self, items: "list[array[int]]") -> None:
        """`items` has one queue for each thread."""
        self._items, self._heads = items, array("q")
        for each in items:
            self._heads.extend((0, len(each) // _ITEM_WORDS, address_of(each), *[0] * _HEAD_PADDING))

    def run(self, addresses: "array[int]", staging: int, progress: "array[int]", jobs: int) -> None:
        """Each thread gets `staging` bytes of its own."""
        threads, heads = len(self._items), self._heads[:]
        staging += -staging % CACHE_LINE  # up to whole lines of the cache
        memory = torch.empty(threads * staging, dtype=torch.uint8, device="cpu") if staging else None
        start = 0 if memory is None else memory.data_ptr()
        run = array(
            "q",
            [address_of(heads), threads, address_of(addresses), start, staging, address_of(progress), jobs],
        )
        if threads == 1:
            _worker()(0, 1, address_of(run))
        else:
            _on_threads()(threads, address_of(run))
