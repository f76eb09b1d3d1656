"""`run`: becomes a new Python process that runs a program as it is, with its optimizers replaced."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..compat.notices import NOTHING_REPLACED

_STARTUP = Path(__file__).with_name("startup")


def _interpreter_flags() -> list[str]:
    """Such as the `-u` that torchrun gives."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    return before[:-1] if before[-1:] == ["-m"] else []


def run(program: Sequence[str], options: Mapping[str, Any], only: list[str] | None) -> int:
    """`program` is what would follow `python`."""
    mark = Path(tempfile.gettempdir(), f"fusestep-run-{uuid.uuid4().hex}")
    environment = {name: value for name, value in os.environ.items() if name != "FUSESTEP_RUN_PID"}
    request = dict(options=options, only=only, mark=str(mark), warning=NOTHING_REPLACED)
    environment["FUSESTEP_RUN"] = json.dumps(request)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *_interpreter_flags(), *program]
    if os.name == "nt":  # there `exec` would return to the shell at once
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
