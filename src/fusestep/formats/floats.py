"""Loads and stores ordinary tensors of any floating dtype."""

import torch

from ..rule import ir
from ..rule.halves import BF16, FP16
from ..rule.ir import Buffer, Level, Node, Role
from ..rule.value import Value

HALVES = {torch.bfloat16: BF16, torch.float16: FP16}
REALS: dict[torch.dtype, ir.DType] = {
    torch.bfloat16: "f32",
    torch.float16: "f32",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "f32",
    torch.complex128: "f64",
}


def read(buffer: Buffer) -> Value:
    return Value(ir.load(buffer), "f64" if buffer.storage == "f64" else "f32")


def write(buffer: Buffer, x: Value) -> tuple[Buffer, Node]:
    return buffer, ir.cast(x._node, buffer.dtype)


def float_buffer(role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT) -> Buffer:
    return Buffer(role, name, "u16" if dtype in HALVES else REALS[dtype], level)


def read_float(role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT) -> Value:
    raw = read(float_buffer(role, dtype, name, level))
    return HALVES[dtype].decode(raw) if dtype in HALVES else raw


def write_float(
    x: Value, role: Role, dtype: torch.dtype, name: str = "", level: Level = Level.ELEMENT
) -> tuple[Buffer, Node]:
    code = HALVES[dtype].nearest(x) if dtype in HALVES else x
    return write(float_buffer(role, dtype, name, level), code)
