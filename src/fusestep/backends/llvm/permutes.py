"""With AVX-512 VBMI, one permutation of bytes does both a shift and a change of width."""

from ...rule.ir import BLOCK_SIZE, Buffer, Node
from ..job import ITEM_BYTES
from .text import Function, elements, vector

_LANES = 16
_BYTES, _WORDS = vector("i8", 4 * _LANES), vector("i32", _LANES)


def _permuted(f: Function, x: str, places: list[int]) -> str:
    order = f.opaque_constant(_BYTES, elements("i8", places))
    return f.call("x86.avx512.permvar.qi.512", _BYTES, (_BYTES, x), (_BYTES, order))


def high_half_of(node: Node) -> Buffer | None:
    """The 16-bit buffer that a node loads and shifts into the high half of a word, if it does."""
    match node:
        case Node(op="shl", args=(Node(op="load", attr=Buffer(storage="u16") as buffer), Node(attr=16))):
            return buffer
    return None


def high_halves(f: Function, codes: str) -> str:
    """Moves each of a block's 16-bit codes into the high half of an i32."""
    x = f.let(f"bitcast {vector('i16', BLOCK_SIZE)} {codes} to {_BYTES}")
    kept = f.let(
        f"bitcast i64 {f.opaque_constant('i64', str(int('1100' * _LANES, 2)))} to {vector('i1', 4 * _LANES)}"
    )
    halves = []
    for first in (0, _LANES):
        moved = _permuted(
            f, x, [2 * lane + byte % 2 for lane in range(first, first + _LANES) for byte in range(4)]
        )
        word = f.let(f"select {vector('i1', 4 * _LANES)} {kept}, {_BYTES} {moved}, {_BYTES} zeroinitializer")
        halves.append(f.let(f"bitcast {_BYTES} {word} to {_WORDS}"))
    return f.shuffle("i32", _LANES, halves[0], halves[1], range(BLOCK_SIZE))


def store(f: Function, buffer: Buffer, pointer: str, x: str, width: int, byte: int) -> None:
    """Stores some bytes of each word, from `byte` up."""
    size = ITEM_BYTES[buffer.storage]
    target = f.let(f"bitcast i{8 * size}* {pointer} to i8*")
    places = [4 * (i // size % _LANES) + byte + i % size for i in range(4 * _LANES)]
    for first in range(0, width, _LANES):
        words = f.shuffle("i32", width, x, "undef", range(first, first + _LANES))
        picked = _permuted(f, f.let(f"bitcast {_WORDS} {words} to {_BYTES}"), places)
        part = f.shuffle("i8", 4 * _LANES, picked, "undef", range(size * _LANES))
        f.store("i8", f.at("i8", target, size * first), part, size * _LANES, alone=True)
