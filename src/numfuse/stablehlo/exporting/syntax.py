"""How MLIR spells types, constants, strings and locations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from numfuse.ir.dims import Dim
from numfuse.ir.location import Location
from numfuse.ir.types import Array, DType, is_bfloat16, kind_of

_LONGEST_LIST = 16  # Longer constants are written in hexadecimal.


def element_type(dtype: DType) -> str:
    bits = 8 * dtype.itemsize
    if is_bfloat16(dtype):
        return "bf16"
    names = {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}", "f": f"f{bits}"}
    return f"complex<f{bits // 2}>" if dtype.kind == "c" else names[dtype.kind]


def tensor_type(shape: Iterable[Dim], dtype: DType) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"tensor<{sizes}{element_type(dtype)}>"


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def integers(items: Iterable[object]) -> str:
    text = ", ".join(map(str, items))
    return f"array<i64: {text}>" if text else "array<i64>"


def quoted(text: str) -> str:
    """A string literal, in which nothing that a user wrote can end the string or the line."""
    data = text.encode(errors="backslashreplace")
    kept = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(kept)}"'


def location(where: Location) -> str:
    return f"loc({quoted(where.function)}({quoted(where.file)}:{where.line}:0))"


def dense(array: Array) -> str:
    if not array.size:
        return "dense<>"
    # MLIR has changed how it packs truth values, so those are always spelled out.
    if array.size <= _LONGEST_LIST or array.dtype.kind == "b":
        return f"dense<{_nested(array)}>"
    return f'dense<"0x{array.tobytes().hex().upper()}">'


def _nested(array: Any) -> str:
    if array.ndim:
        return listed(map(_nested, array))
    match kind_of(array.dtype):
        case "c":
            return f"({_nested(array.real)}, {_nested(array.imag)})"
        case "f" if np.isfinite(array):
            return np.format_float_scientific(float(array), trim="0")
        case "f":
            return f"0x{int(array.view(f'u{array.dtype.itemsize}')):X}"
    return str(array.item()).lower()
