"""Functions that a kernel's text may call: in plain Triton, and in forms that suit some targets better."""

from collections.abc import Callable

import triton.language as tl

_FAST_FP64 = (60, 70, 80, 90, 100)  # NVIDIA's other generations have a thirty-second of fp32's rate, or less


def hide(x: tl.tensor) -> tl.tensor:
    """The i32 `x`, which the optimiser may not look into."""
    return x


def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two i32, one for each hexadecimal digit. Adding 8 takes the byte's sign."""
    word = low & 0
    for i in tl.static_range(4):
        source = high if (selector >> 4 * i) & 4 else low
        byte = source << (24 - 8 * ((selector >> 4 * i) & 3))
        word |= ((byte >> (31 if (selector >> 4 * i) & 8 else 24)) & 255) << 8 * i
    return word


def shift_pair(low: tl.tensor, high: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The low half of two i32 that are shifted right as one, by 1 to 31 bits."""
    return ((low >> count) & ((1 << 32 - count) - 1)) | (high << 32 - count)


def add_max(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.maximum(x + y, z)


def add_unsigned_min(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.minimum((x + y).to(tl.uint32), z.to(tl.uint32)).to(tl.int32)


def store_scale(place: tl.tensor, x: tl.tensor) -> None:
    """Stores the low 16 bits of an i32. `tl.store` first passes them between threads, with barriers."""
    tl.store(place, x.to(tl.uint16))


def wide_size(x: tl.tensor) -> tl.tensor:
    """|x| of an f32, as an f64. A conversion would take as long as an fp64 multiply-add."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFF_FFFF
    subnormal = bits < 0x0080_0000
    normal = tl.where(subnormal, (tl.abs(x) * 16777216.0).to(tl.int32, bitcast=True), bits)
    # The exponents' biases differ by 896, and their largest values by twice that.
    shift = tl.where(subnormal, tl.where(bits == 0, 0, 896 - 24), tl.where(bits < 0x7F80_0000, 896, 1792))
    return ((normal.to(tl.int64) << 29) + (shift.to(tl.int64) << 52)).to(tl.float64, bitcast=True)


def multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The product of two f32, rounded before anything is added to it."""
    return x * y


def _hide(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1)


def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    digits = tl.full([], selector, tl.int32)
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, digits], tl.int32, is_pure=True, pack=1)


def _shift_pair(low: tl.tensor, high: tl.tensor, count: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "shf.r.wrap.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, count], tl.int32, is_pure=True, pack=1)


def _add_max(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "add.s32 $0, $1, $2;\n\tmax.s32 $0, $0, $3;"
    return tl.inline_asm_elementwise(code, "=&r,r,r,r", [x, y, z], tl.int32, is_pure=True, pack=1)


def _add_unsigned_min(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "add.s32 $0, $1, $2;\n\tmin.u32 $0, $0, $3;"
    return tl.inline_asm_elementwise(code, "=&r,r,r,r", [x, y, z], tl.int32, is_pure=True, pack=1)


def _store_scale(place: tl.tensor, x: tl.tensor) -> None:
    """Every thread that holds a scale stores it, so no barrier is needed."""
    code: tl.constexpr = "st.global.u16 [$1], $2;\n\tmov.b32 $0, 0;"
    address, bits = place.to(tl.int64), x.to(tl.uint16)
    tl.inline_asm_elementwise(code, "=r,l,h,~{memory}", [address, bits], tl.int32, is_pure=False, pack=1)


def _wide_size(x: tl.tensor) -> tl.tensor:
    return tl.abs(x).to(tl.float64)


def _multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1
    )


_ON_NVIDIA = (_hide, _pick_bytes, _shift_pair, _add_max, _add_unsigned_min, _store_scale)
PLAIN: dict[str, Callable[..., object]] = {
    each.__name__: each
    for each in (hide, pick_bytes, shift_pair, add_max, add_unsigned_min, store_scale, wide_size, multiply)
}


def for_target(backend: str, arch: int | str) -> dict[str, Callable[..., object]]:
    chosen = dict(PLAIN)
    if arch in _FAST_FP64 or str(arch).startswith("gfx9"):
        chosen["wide_size"] = _wide_size
    if backend == "cuda":
        chosen |= {each.__name__.lstrip("_"): each for each in _ON_NVIDIA}
        # From sm_100 on, LLVM pairs products. Triton 3.6's assembler fuses a pair with the sum after it,
        # whatever its flags say.
        if int(arch) >= 100:
            chosen["multiply"] = _multiply
    return chosen
