"""Puts Ctrl-C off while an update is half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def interrupts_put_off() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends. A second one does so at once, in case it hangs."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no Python handler, or none that could interrupt this thread
        return
    waiting: list[FrameType | None] = []
    putting_off = True

    def note(number: int, frame: FrameType | None) -> None:
        if putting_off and not waiting:
            waiting.append(frame)
        else:
            waiting.clear()
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        putting_off = False
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(signal.SIGINT, waiting.pop())
