"""Moves narrow codes between a chunk of (blocks, lanes) and 32-bit words, each half of the blocks apart.

Two threads then share a block, and each holds lanes j and j + 16 together. So a block's own maths is paid
once in 16 elements, and 4-bit codes are packed with no traffic between threads. Joins, splits, permutes and
reshapes only rename registers.
"""

import ctypes
from typing import NamedTuple

from ...rule.ir import BLOCK_SIZE, Node, Storage
from ..job import ITEM_BYTES, stored_bytes
from .text import Function

_NIBBLES = "0x0F0F0F0F"


def in_half(storage: Storage) -> int:
    """How many words hold half a block. Both halves of 4-bit codes are in the same ones."""
    return BLOCK_SIZE // 2 * ITEM_BYTES[storage] // 4


def in_block(storage: Storage) -> int:
    return in_half(storage) * (1 if storage == "u4" else 2)


def load(f: Function, place: str, storage: Storage, blocks: int, picked: bool) -> str:
    """Loads a chunk of codes as i32.

    With `picked`, a signed byte takes one `pick_bytes`. Without, it takes shifts, which cost nothing if a
    conversion to float follows.
    """
    low = f.let(f"tl.load({place})")
    if storage == "u4":
        low, high = f"{low} & {_NIBBLES}", f"({low} >> 4) & {_NIBBLES}"
    else:
        high = f"tl.load({place} + {in_half(storage)})"
    words = f.let(f"tl.permute(tl.join({low}, {high}), [0, 2, 1])")
    if storage == "u16":
        codes = [f"{words} & 65535", f"({words} >> 16) & 65535"]
    elif storage == "i16":
        codes = [f"({words} << 16) >> 16", f"{words} >> 16"]
    elif storage == "i8" and not picked:
        # The top byte is spelt as the others are, or its conversion would need a shift first.
        codes = [f"({words} << {24 - 8 * i}) >> 24" for i in range(3)]
        codes.append(f"(hide(({words} >> 24) & 255) << 24) >> 24")
    else:
        fillings = [0x8880 + 0x1110 * i if storage == "i8" else 0x4440 for i in range(4)]
        codes = [f"pick_bytes({words}, {words} & 0, {each + i:#x})" for i, each in enumerate(fillings)]
    if len(codes) == 4:
        codes = [f"tl.join({codes[0]}, {codes[2]})", f"tl.join({codes[1]}, {codes[3]})"]
    return f"tl.reshape(tl.join({codes[0]}, {codes[1]}), {[blocks, BLOCK_SIZE]})"


class Field(NamedTuple):
    """A code as some bytes of `source`, from `byte` up, with the bits of `flips` inverted."""

    source: Node
    byte: int = 0
    flips: int = 0


def field_of(code: Node, storage: Storage) -> Field:
    """An xor with a constant is moved after the packing, where it takes one instruction for each word."""
    x, byte = stored_bytes(code, storage)
    if byte and x.op == "xor" and x.args[1].op == "const":
        return Field(x.args[0], byte, (x.args[1].attr >> 8 * byte) % 256 ** ITEM_BYTES[storage])
    return Field(x, byte)


def store(f: Function, place: str, x: str, field: Field, storage: Storage, blocks: int) -> None:
    """Packs and stores a chunk. `x` holds the values of `field.source`."""
    low, high = (_packed(f, each, field, storage, blocks) for each in halves(f, x, blocks))
    if storage == "u4":
        f.do(f"tl.store({place}, ({low} & {_NIBBLES}) | (({high} & {_NIBBLES}) << 4))")
    else:
        f.do(f"tl.store({place}, {low})")
        f.do(f"tl.store({place} + {in_half(storage)}, {high})")


def halves(f: Function, x: str, blocks: int) -> tuple[str, str]:
    return _split(f, f"tl.permute(tl.reshape({x}, {[blocks, 2, BLOCK_SIZE // 2]}), [0, 2, 1])")


def _packed(f: Function, x: str, field: Field, storage: Storage, blocks: int) -> str:
    count, byte, flips = in_half(storage), field.byte, field.flips
    if ITEM_BYTES[storage] == 1:
        even, odd = _split(f, f"tl.reshape({x}, {[blocks, 2 * count, 2]})")
        x, byte, flips = f"pick_bytes({even}, {odd}, {0x40 + 0x11 * byte:#x})", 0, flips * 0x101
    even, odd = _split(f, f"tl.reshape({x}, {[blocks, count, 2]})")
    x = f"pick_bytes({even}, {odd}, {0x5410 + 0x1111 * byte:#x})"
    return f.let(f"{x} ^ {ctypes.c_int32(flips * 0x10001).value}" if flips else x)


def _split(f: Function, x: str) -> tuple[str, str]:
    return f.unpack(f"tl.split({x})")
