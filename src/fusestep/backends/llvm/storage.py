"""Loads and stores that widen and narrow a buffer's values."""

from ...rule.ir import BLOCK_SIZE, Buffer
from . import permutes
from .target import Target
from .text import STORED, TYPES, Function, elements, literal, vector

HALF_BLOCK = BLOCK_SIZE // 2


def _with_constant(f: Function, op: str, x: str, constant: int, width: int) -> str:
    return f.let(f"{op} {vector('i32', width)} {x}, {literal(constant, 'i32', width)}")


def _split(f: Function, x: str, width: int, pieces: int) -> list[str]:
    return f.pieces("i32", width, x, width // pieces)


def _widened(f: Function, buffer: Buffer, x: str, width: int) -> str:
    scalar, wanted = STORED[buffer.storage], TYPES[buffer.dtype]
    if scalar == wanted:
        return x
    op = {"b": "trunc", "i": "sext", "u": "zext"}[buffer.storage[0]]
    return f.let(f"{op} {vector(scalar, width)} {x} to {vector(wanted, width)}")


def _narrowed(f: Function, buffer: Buffer, x: str, width: int) -> str:
    scalar, given = STORED[buffer.storage], TYPES[buffer.dtype]
    op = "zext" if buffer.storage == "bool" else "trunc"
    return x if scalar == given else f.let(f"{op} {vector(given, width)} {x} to {vector(scalar, width)}")


def gather(f: Function, buffer: Buffer, places: list[str], width: int) -> str:
    """Loads a vector from one address for each lane, or from a single address if they are contiguous."""
    if len(places) == 1:
        return load(f, buffer, places[0], width)
    scalar = STORED[buffer.storage]
    return _widened(f, buffer, f.assemble(scalar, [f.load(scalar, each) for each in places]), width)


def scatter(f: Function, buffer: Buffer, places: list[str], x: str, width: int) -> None:
    scalar, x = STORED[buffer.storage], _narrowed(f, buffer, x, width)
    if len(places) == 1:
        f.store(scalar, places[0], x, width)
        return
    for i, place in enumerate(places):
        f.store(scalar, place, f.let(f"extractelement {vector(scalar, width)} {x}, i32 {i}"))


def load(f: Function, buffer: Buffer, pointer: str, width: int) -> str:
    width = HALF_BLOCK if buffer.storage == "u4" else width
    x = _widened(f, buffer, f.load(STORED[buffer.storage], pointer, width), width)
    if buffer.storage == "u4":
        low, high = _with_constant(f, "and", x, 15, width), _with_constant(f, "lshr", x, 4, width)
        x = f.shuffle("i32", width, low, high, range(BLOCK_SIZE))
    return x


def _packed_bytes(f: Function, x: str) -> str:
    """A block's low bytes in four AVX2 shuffles, where LLVM's own truncation takes a dozen."""
    words, shorts, result = vector("i32", 8), vector("i16", 16), vector("i8", BLOCK_SIZE)
    a, b, c, d = (
        (words, each) for each in _split(f, _with_constant(f, "and", x, 255, BLOCK_SIZE), BLOCK_SIZE, 4)
    )
    pairs = [(shorts, f.call("x86.avx2.packusdw", shorts, *pair)) for pair in ((a, b), (c, d))]
    mixed = f.let(f"bitcast {result} {f.call('x86.avx2.packuswb', result, *pairs)} to {words}")
    ordered = f.call(
        "x86.avx2.permd", words, (words, mixed), (words, elements("i32", (0, 4, 1, 5, 2, 6, 3, 7)))
    )
    return f.let(f"bitcast {words} {ordered} to {result}")


def store(f: Function, buffer: Buffer, pointer: str, x: str, width: int, target: Target) -> None:
    scalar, given = STORED[buffer.storage], TYPES[buffer.dtype]
    if buffer.storage == "u4":
        low, high = _split(f, x, width, 2)
        width = HALF_BLOCK
        low = _with_constant(f, "and", low, 15, width)
        x = f.let(f"or {vector('i32', width)} {low}, {_with_constant(f, 'shl', high, 4, width)}")
        if target.permutes_bytes:
            permutes.store(f, buffer, pointer, x, width, 0)
            return
    if (scalar, given, width) == ("i8", "i32", BLOCK_SIZE) and target.vectors == "avx2":
        x = _packed_bytes(f, x)
    else:
        x = _narrowed(f, buffer, x, width)
    if scalar == "i16" and width == BLOCK_SIZE and target.vectors == "avx512":
        for start in (0, HALF_BLOCK):
            half = f.shuffle(scalar, width, x, "undef", range(start, start + HALF_BLOCK))
            f.store(scalar, f.at(scalar, pointer, start), half, HALF_BLOCK, alone=True)
    else:
        f.store(scalar, pointer, x, width)


def paired_order(width: int) -> list[int]:
    """The element in each lane, where a pass has only 16-bit buffers.

    Even elements then come first: they are the low halves of 32-bit words, and need no shuffle.
    """
    return [*range(0, width, 2), *range(1, width, 2)]


def load_paired(f: Function, buffer: Buffer, pointer: str, width: int) -> str:
    half, shift = width // 2, "ashr" if buffer.storage == "i16" else "lshr"
    words = f.load("i32", f.let(f"bitcast i16* {pointer} to i32*"), half)
    even, odd = (
        _with_constant(f, shift, x, 16, half) for x in (_with_constant(f, "shl", words, 16, half), words)
    )
    return f.shuffle("i32", half, even, odd, range(width))


def store_paired(f: Function, pointer: str, x: str, width: int) -> None:
    half = width // 2
    even, odd = _split(f, x, width, 2)
    low, high = _with_constant(f, "and", even, 0xFFFF, half), _with_constant(f, "shl", odd, 16, half)
    words = f.let(f"or {vector('i32', half)} {low}, {high}")
    f.store("i32", f.let(f"bitcast i16* {pointer} to i32*"), words, half)
