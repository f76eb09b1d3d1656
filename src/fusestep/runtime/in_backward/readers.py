"""Tells what the code that reads a freed gradient would have done with it."""

import dis
import enum
import functools
import itertools
import math
import re
from collections.abc import Iterator
from types import CodeType, FrameType

# These handle whatever is in `.grad`, and are right with None: copies, casts, tracing and FSDP2's sums.
_MACHINERY = ("torch._", "torch.nn.modules.", "torch.distributed.fsdp.")
_RESCALER = re.compile(r"(?:^|_)(clip|unscale)_grad(?:s|ients?)?(?:_|$)")
_SAME_VALUES = ("data", "detach")
_IN_PLACE = re.compile(r"(?!detach_|requires_grad_|share_memory_)[a-z]\w*_")


class Intent(enum.Enum):
    CARRY = enum.auto()
    READ = enum.auto()  # or something that cannot be told
    WRITE = enum.auto()
    CLIP = enum.auto()
    UNSCALE = enum.auto()


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith("fusestep.runtime.")


def is_machinery(frame: FrameType) -> bool:
    return module_of(frame).startswith(_MACHINERY)


def intent(reader: FrameType) -> Intent:
    """Of a frame that is reading `.grad` now."""
    if reader.f_code.co_name == "zero_grad":
        return Intent.WRITE
    if is_machinery(reader):
        return Intent.CARRY
    named = [(frame, found) for frame in callers(reader) if (found := _RESCALER.search(frame.f_code.co_name))]
    # Trainer clips at infinity to take the norm, which changes no update.
    if named and not any(frame.f_locals.get("max_norm") == math.inf for frame, _ in named):
        return Intent.CLIP if named[0][1][1] == "clip" else Intent.UNSCALE
    return Intent.WRITE if _writes_unless_none(reader.f_code, reader.f_lasti) else Intent.READ


@functools.lru_cache(maxsize=256)
def _writes_unless_none(code: CodeType, offset: int) -> bool:
    """Whether the read at `offset` is the test of `if p.grad is not None: p.grad.mul_(...)`, or the like."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read = sum(each.offset <= offset for each in steps) - 1
    present, absent = _branches(steps, read + 1)
    if any(each.opname == "STORE_ATTR" and each.argval == "grad" for each in absent):
        return False  # it adds a gradient of its own, and can begin from None
    # Only the same expression counts: `other.grad` may belong to another optimizer.
    owner = steps[read - 1].argval
    return any(each.argval == owner and _writes_gradient(present[i + 1 :]) for i, each in enumerate(present))


def _leaves(step: dis.Instruction) -> bool:
    return "JUMP" in step.opname or step.opname.startswith(("RETURN", "RAISE", "FOR_ITER"))


def _branches(steps: list[dis.Instruction], test: int) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """What is certain to run only if the value that `steps[test]` examines is not None, and only if it is."""

    def straight(start: int, end: float) -> list[dis.Instruction]:
        return list(itertools.takewhile(lambda each: each.offset < end and not _leaves(each), steps[start:]))

    jump = steps[test]
    if not jump.opname.endswith("_NONE"):
        return [], []
    forward = jump.argval > jump.offset
    near, far = straight(test + 1, jump.argval if forward else math.inf), []
    target = sum(each.offset < jump.argval for each in steps)
    if forward and _leaves(last := steps[target - 1]):  # or both ways lead there
        far = straight(target, last.argval if last.opname == "JUMP_FORWARD" else math.inf)
    return (far, near) if jump.opname.endswith("IF_NOT_NONE") else (near, far)


def _writes_gradient(steps: list[dis.Instruction]) -> bool:
    """Whether they assign to the `.grad` of the value just loaded, or call an in-place method of it."""
    path = []
    for each in steps:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(each.argval)
        elif each.opname in ("STORE_ATTR", "COPY"):  # `x.y *= z` begins with a copy of x
            store = next((later for later in steps if later.opname == "STORE_ATTR"), each)
            return [*path, store.argval] in (["grad"], ["grad", "data"])
        elif each.opname not in ("PRECALL", "CALL") or path[-1:] != ["detach"]:
            break
    names = [name for name in path if name not in _SAME_VALUES]
    return len(names) == 2 and names[0] == "grad" and _IN_PLACE.fullmatch(names[1]) is not None
