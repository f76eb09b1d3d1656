"""Keeps the compound operations that torch has a call for, and lowers the others.

In torch, a comparison and a `where` cost several times as much as any of these calls.
"""

from ...rule import ir
from ...rule.halves import bits_of, from_bits, integer
from ...rule.ir import Node
from ...rule.lowering import lower
from ...rule.maths import where
from ...rule.value import Value, convert


def _flush(x: Node, limit: Node, tiny: float) -> Node:
    flushed = ir.node("hardshrink", x, attr=tiny)
    if limit.op == "const":
        return flushed if limit.attr else x
    # An option decides at run time. A flushed value has all of its old bits or none, so `or` restores it.
    restored = bits_of(Value(x)) & where(Value(limit) == 0, integer(-1), 0)
    return from_bits(bits_of(Value(flushed)) | restored)._node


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
        case "flush", (real, limit) if limit.op == "const" or x.dtype == "f32":
            return _flush(real, limit, x.attr)
    return lower(x)
