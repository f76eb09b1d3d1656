"""Notes on exceptions, which Python has only from 3.11."""

import sys


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note(note)`. The tracebacks of Python 3.10 show no notes, so there it also prints."""
    vars(error).setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11):
        print(note, file=sys.stderr)
