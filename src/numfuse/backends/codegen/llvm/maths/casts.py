"""Conversions between real dtypes, as `ndarray.astype` does them."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.maths.register import Register
from numfuse.ir.types import is_bfloat16
from numfuse.ops.elementwise.maths.number import where
from numfuse.ops.elementwise.maths.signs import isnan


def astype(x: Register, dtype: Any) -> Register:
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.dtype == np.float16:
        return astype(_widen_half(x), dtype)
    if is_bfloat16(x.dtype):
        return astype((x.like(x.value, np.uint16).convert("zext", np.uint32) << 16).as_float, dtype)
    if is_bfloat16(dtype):
        is_exact = np.can_cast(x.dtype, np.float32)
        narrow = astype(x, np.float32) if is_exact else _round_to_odd(astype(x, np.float64), 10)
        return _round_to_bfloat16(narrow, dtype)
    if dtype.kind == "b":
        return x.differs(0)
    if dtype == np.float16:
        # An integer that float32 cannot hold exactly overflows float16 anyway.
        return _round_to_half(_round_to_odd(x) if x.dtype == np.float64 else astype(x, np.float32))
    if x.is_float and dtype.kind == "f":
        return x.convert("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    if x.is_float:
        return _float_to_integer(x, dtype)
    if dtype.kind == "f":
        return _integer_to_float(x, dtype)
    if dtype.itemsize < x.dtype.itemsize:
        return x.convert("trunc", dtype)
    return x.convert("sext" if x.is_signed else "zext", dtype)


def _integer_to_float(x: Register, dtype: np.dtype[Any]) -> Register:
    is_native = x.lanes == 1 or x.target.is_arm or x.target.has("avx512dq")
    if is_native or x.dtype != np.int64 or dtype != np.float64:
        return x.convert("sitofp" if x.is_signed else "uitofp", dtype)
    # Each 32-bit half becomes the fraction of a float, and only their sum is rounded.
    high = ((x.bits >> 32) ^ 0x4530_0000_8000_0000).as_float - (2.0**84 + 2.0**63 + 2.0**52)
    return high + ((x.bits & 0xFFFF_FFFF) | 0x4330_0000_0000_0000).as_float


def _float_to_integer(x: Register, dtype: np.dtype[Any]) -> Register:
    """C leaves values out of range undefined, so NumPy gives what the processor does."""
    size = max(dtype.itemsize, 4)
    if x.target.is_arm:
        wide = np.dtype(f"{dtype.kind}{size}")
        name = "fptosi.sat" if dtype.kind == "i" else "fptoui.sat"
        result_type = types.register_type(wide, x.lanes)
        return astype(x.like(types.intrinsic(x.builder, name, result_type, [x.value]), wide), dtype)

    limit = 1 << 8 * size - 1

    def truncate(value: Register) -> Register:
        return where(abs(value) < limit, value.convert("fptosi", f"i{size}"), -limit)

    if dtype.kind == "i" or dtype.itemsize < size:
        return astype(truncate(x), dtype)
    is_high = x >= limit
    low_bits = truncate(where(is_high, x - limit, x))
    return where(is_high, low_bits ^ limit, low_bits).view(dtype)


def _has_half_instructions(x: Register) -> bool:
    return x.target.is_arm or x.target.is_gpu or x.target.has("f16c")


def _widen_half(x: Register) -> Register:
    if _has_half_instructions(x):
        half = x.builder.bitcast(x.value, types.with_lanes(ir.HalfType(), x.lanes))
        return x.like(half).convert("fpext", np.float32)
    bits = x.bits.convert("zext", np.uint32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.as_float * 2.0**112).bits  # Corrects the bias, of subnormals too.
    magnitude = where(shifted >= 0x7C00 << 13, shifted | 0x7F80_0000, finite)
    return (magnitude | (bits & 0x8000) << 16).as_float


def _round_to_odd(x: Register, fraction_bits: int = 23) -> Register:
    """Truncate to float32, setting the last bit if any were lost: a second rounding is safe."""
    lost = (1 << 52 - fraction_bits) - 1
    return ((x.bits | ((x.bits & lost) + lost)) & ~lost).as_float.convert("fptrunc", np.float32)


def _round_to_bfloat16(x: Register, dtype: np.dtype[Any]) -> Register:
    """The high half of a float32. LLVM's own bfloat would need a run-time library."""
    nearest = (x.bits + 0x7FFF + ((x.bits >> 16) & 1)) >> 16  # Ties go to even.
    result = where(isnan(x), ((x.bits >> 16) & 0x8000) | 0x7FC0, nearest)
    return x.like(result.convert("trunc", np.uint16).value, dtype)


def _round_to_half(x: Register) -> Register:
    if _has_half_instructions(x):
        half = x.builder.fptrunc(x.value, types.with_lanes(ir.HalfType(), x.lanes))
        return x.like(half).view(np.float16)
    magnitude = abs(x)
    bits = magnitude.bits
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # Ties go to even.
    subnormal = (magnitude + 0.5).bits & 0x7FF  # The spacing at 0.5 is that of the subnormals.
    finite = where(magnitude < 2.0**-14, subnormal, normal)
    result = where(isnan(x), 0x7E00, where(magnitude >= 2.0**16, 0x7C00, finite))
    return (result | ((x.bits >> 16) & 0x8000)).convert("trunc", np.float16)
