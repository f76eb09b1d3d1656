"""The IR's dtypes and elementwise operations in torch, for the two backends that run on torch's calls."""

from collections.abc import Callable

import torch
from torch import Tensor

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
    "i16": torch.int16,
    "u16": torch.int16,  # torch's own uint16 has hardly any operations
    "i8": torch.int8,
    "u8": torch.uint8,
    "u4": torch.uint8,
}

_SAME_NAME = "neg abs sqrt exp log cos tanh atan2 floor add sub mul div pow lt le eq ne"
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in _SAME_NAME.split()},
    "rem": torch.remainder,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "sar": torch.bitwise_right_shift,
    "select": torch.where,
}


def dtype_of(storage: str, widest: torch.dtype) -> torch.dtype:
    """`widest` is the float that stands for f64 on the device."""
    return widest if storage == "f64" else DTYPES[storage]
