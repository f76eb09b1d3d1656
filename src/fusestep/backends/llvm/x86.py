"""Instructions of AVX2 and AVX-512 that LLVM does not find for the formats' codes. They change no bit."""

import math
from collections.abc import Callable

from ...rule.ir import BLOCK_SIZE, Level, Node
from .target import Target
from .text import Function, literal, vector

_ZERO_OR_INFINITE = 0b11110  # classes of `vfpclassps`
_KEEP_UNLESS_NAN = 0x1111_1100  # a table of `vfixupimmps`


def block_operation(f: Function, node: Node, get: Callable[[Node], str], target: Target) -> str | None:
    """A node's value for a whole block, if there is a shorter way to it. `get` gives another node's."""
    wide = target.vectors == "avx512"
    lanes = 16 if wide else 8

    def each(name: str, result: str, scalar: str, values: list[str], *more: tuple[str, str]) -> str:
        kind, pieces = vector(scalar, lanes), [f.pieces(scalar, BLOCK_SIZE, x, lanes) for x in values]
        calls = [
            f.call(f"x86.{name}", vector(result, lanes), *((kind, x) for x in args), *more)
            for args in zip(*pieces, strict=True)
        ]
        return f.join(result, lanes, calls)

    match node.op, node.args:
        case "shl", (x, count) if count.level == Level.BLOCK and x.dtype == "i32":
            return each(
                "avx512.psllv.d.512" if wide else "avx2.psllv.d.256", "i32", "i32", [get(x), get(count)]
            )
        case "eq", (Node(op="add", dtype="f32", args=(a, b)), x) if wide and a is b is x:
            return each("avx512.fpclass.ps.512", "i1", "float", [get(x)], ("i32", str(_ZERO_OR_INFINITE)))
        case "select", (Node(op="eq", args=(a, b)), x, Node(op="const", dtype="f32", attr=other)) if (
            wide and a is b is x and math.isnan(other)
        ):
            table = vector("i32", lanes), literal(_KEEP_UNLESS_NAN, "i32", lanes)
            rest = (
                table,
                ("i32", "0"),
                ("i16", "-1"),
                ("i32", "4"),
            )  # no exceptions, all lanes, usual rounding
            return each("avx512.mask.fixupimm.ps.512", "float", "float", [get(node.args[2]), get(x)], *rest)
        case "select", (condition, a, Node(op="add", dtype="i32", args=(b, more))) if not wide and a is b:
            kind = vector("i32", BLOCK_SIZE)
            mask = f.let(f"sext {vector('i1', BLOCK_SIZE)} {get(condition)} to {kind}")
            kept = f.let(f"xor {kind} {mask}, {literal(-1, 'i32', BLOCK_SIZE)}")
            return f.let(f"add {kind} {get(a)}, {f.let(f'and {kind} {kept}, {get(more)}')}")
        case "select", (Node(op="eq", args=(Node(op="load") as code, zero)), a, b) if (
            not wide and a is zero and a.op == "const" and not a.attr and code.attr.storage in ("u8", "u4")
        ):
            return each("avx2.psign.d", "i32", "i32", [get(b), get(code)])
    return None
