"""Keeps the compound operations that torch has a call for, and lowers the others.

It also avoids comparisons and `where` in the formats' codes: on a CPU each costs as much as five other calls.
"""

from ...rule import ir
from ...rule.halves import BF16, MAGNITUDE, bits_of
from ...rule.ir import Buffer, Level, Node
from ...rule.lowering import DEFINITIONS, lower
from ...rule.maths import canonical_nan
from ...rule.value import Value, arithmetic, convert


def _is_zero(x: Node) -> bool:
    return x.op == "const" and x.attr == 0


def _times_whether_positive(x: Node, size: Value) -> Value:
    """An integer where `size`, which is not negative, is above 0. Elsewhere 0."""
    return Value(x) * arithmetic("min", size, 1)


def _without_where(x: Node) -> Node:
    """The same i32, or for a NaN's bits those of another NaN."""
    match x.op, x.args:
        case "shl", (a, count) if _is_zero(count):
            return a
        case "shl", (Node(op="load", attr=Buffer(storage="u16", level=Level.ELEMENT)) as code, Node(attr=16)):
            return bits_of(BF16.decode(Value(code)))._node
        case "add", (
            Node(op="bitcast", args=(real,)),
            Node(op="select", args=(Node(op="eq", args=(a, b)), amount, zero)),
        ) if a is b is real and _is_zero(zero):
            return (bits_of(canonical_nan(Value(real))) + Value(amount))._node
        case "select", (Node(op="eq", args=(Node(op="load") as code, zero)), a, b) if (
            a is zero and _is_zero(zero) and code.attr.storage in ("u8", "u4")
        ):
            return _times_whether_positive(b, Value(code))._node
        case "select", (
            Node(op="eq", args=(Node(op="add", dtype="f32", args=(a, b)), real)),
            word,
            Node(op="add", args=(base, rest)),
        ) if a is b is real and base is word and real.args == (word,):  # zero or infinite
            size = bits_of(Value(ir.node("finite", real))) & MAGNITUDE
            return (Value(word) + _times_whether_positive(rest, size))._node
    return x


def lower_for_torch(x: Node) -> Node:
    match x.op, x.args:
        case "to_bf16", (Node(op="canonical_nan", args=(real,)),):  # a device's cast keeps every NaN a NaN
            return ir.with_args(x, [real])
        case "to_bf16" | "to_fp16" | "maximum" | "minimum" | "canonical_nan", _:
            return x
        case "from_bf16" | "from_fp16", (Node(op="load"),):  # a computed code is an i32, and not 16 bits wide
            return x
        case "sign", (real,):  # `torch.sign` of a NaN differs between devices
            value = Value(real, x.dtype)
            return ir.node("sub", convert(value > 0, x.dtype)._node, convert(value < 0, x.dtype)._node)
        case "flush", (real, _):  # it only spares a CPU's kernels slow maths, and here would cost three calls
            return real
        case "sub", (a, Node(op="div", args=(b, c), level=Level.ELEMENT)) if x.dtype[0] == "f":
            return ir.node("subtract_quotient", a, b, c)
    return _without_where(x) if x.dtype == "i32" and x.op not in DEFINITIONS else lower(x)
