"""Runs checks in other processes, because a GPU fault leaves its process unusable and a kernel may hang."""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

_LONGEST = 150  # seconds for one check


class Verdict(NamedTuple):
    word: str  # in lower case unless it is a failure
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.word.isupper()

    def line(self, check: "Check") -> str:
        return f"{self.word:<8} {check.name}: {self.detail}"


class Check(NamedTuple):
    name: str
    run: Callable[[], Verdict]  # it must pickle


def attempt(run: Callable[[], Verdict]) -> Verdict:
    try:
        return run()
    except Exception:  # the report is most needed when something breaks
        return Verdict("FAILED", "\n" + traceback.format_exc().rstrip())


def _serve(pipe: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    while True:  # until the parent kills this process
        pipe.send(attempt(pipe.recv()))


class _Worker:
    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, threads), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, check: Check, deadline: float) -> None:
        self.check, self.deadline = check, min(deadline, time.monotonic() + _LONGEST)
        self.pipe.send(check.run)

    def verdict(self) -> Verdict | None:
        """None while the check runs and has time left."""
        try:
            if self.pipe.poll():
                verdict: Verdict = self.pipe.recv()
                return verdict
        except (EOFError, OSError):
            self._process.join(5)
            return Verdict("CRASHED", f"its process ended with status {self._process.exitcode}")
        return Verdict("TIMEOUT", "it was stopped") if time.monotonic() >= self.deadline else None

    def end(self) -> None:
        self._process.kill()
        self._process.join(5)
        self.pipe.close()


def run_all(checks: Sequence[Check], processes: int, deadline: float) -> Iterator[tuple[Check, Verdict]]:
    """Every check with its verdict, as they come. `deadline` is on the clock of `time.monotonic`."""
    waiting, threads = deque(checks), max(1, torch.get_num_threads() // processes)
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while busy or (waiting and time.monotonic() < deadline):
            while waiting and len(busy) < processes and time.monotonic() < deadline:
                busy.append(idle.pop() if idle else _Worker(threads))
                busy[-1].begin(waiting.popleft(), deadline)
            soonest = min((each.deadline for each in busy), default=0)
            wait([each.pipe for each in busy], max(0, soonest - time.monotonic()))
            for worker in list(busy):
                if (verdict := worker.verdict()) is not None:
                    busy.remove(worker)
                    if verdict.word in ("FAILED", "CRASHED", "TIMEOUT"):
                        worker.end()
                    else:
                        idle.append(worker)
                    yield worker.check, verdict
    finally:
        for worker in (*idle, *busy):
            worker.end()
    for check in waiting:
        yield check, Verdict("NOT RUN", "there was no time left; select it with --only")
