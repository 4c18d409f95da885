"""Elementwise functions and conversions, by the kind of their operands."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable

import numpy as np

from numfuse.ir.graph import Node
from numfuse.ir.types import DType, arithmetic_dtype, kind_of
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.stablehlo.exporting.builder import Tensor, apply, full, where
from numfuse.stablehlo.exporting.complex_functions import COMPLEX, joined, parts
from numfuse.stablehlo.exporting.integer_functions import BOOLEAN, INTEGER
from numfuse.stablehlo.exporting.lowering import Lowering, Target, lowers
from numfuse.stablehlo.exporting.real_functions import REAL, isnan
from numfuse.stablehlo.exporting.special_functions import SPECIAL

_COMMON: dict[str, Callable[..., Tensor]] = {
    **{
        name: functools.partial(apply, name)
        for name in ("add", "subtract", "multiply", "maximum", "minimum")
    },
    "equal": Tensor.equals,
    "not_equal": Tensor.differs,
    "less": Tensor.__lt__,
    "less_equal": Tensor.__le__,
    "greater": Tensor.__gt__,
    "greater_equal": Tensor.__ge__,
    "complex": joined,
}
_BY_KIND = {"b": BOOLEAN, "i": INTEGER, "u": INTEGER, "f": REAL | SPECIAL, "c": {}}


def function(target: Target, name: str, *operands: Tensor) -> Tensor:
    """The `Elementwise` function of this name."""
    dtype, kind = operands[0].dtype, operands[0].kind
    if arithmetic_dtype(dtype) != dtype and name != "nextafter":
        wide = (operand.convert(arithmetic_dtype(operand.dtype)) for operand in operands)
        result = function(target, name, *wide)
        return result.convert(dtype) if result.kind == "f" else result
    if kind == "c" and name in COMPLEX:
        found = COMPLEX[name](*(part for operand in operands for part in parts(operand)))
        return found if isinstance(found, Tensor) else joined(*found)
    own = target.functions.get(name) if kind == "f" else None
    return (own or _BY_KIND[kind].get(name) or _COMMON[name])(*operands)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """As `ndarray.astype`."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x.differs(0)
    if dtype.kind == "c":
        pair = parts(x) if x.kind == "c" else (x, full(x.type))
        return joined(*(cast(part, np.dtype(dtype.char.lower())) for part in pair))
    x = parts(x)[0] if x.kind == "c" else x
    if x.kind == "f" and kind_of(dtype) != "f":
        return _truncated(x.convert(arithmetic_dtype(x.dtype)), dtype)
    if x.dtype == np.float64 and dtype == np.float16:
        # Rounding to an odd float32 first makes the second rounding right.
        bits, lost = x.bitcast(np.int64), 2**29 - 1
        x = ((bits | ((bits & lost) + lost)) & ~lost).bitcast(np.float64).convert(np.float32)
    return x.convert(dtype)


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """C leaves values out of range undefined, so NumPy gives what this processor does."""
    size = max(dtype.itemsize, 4)
    if platform.machine().lower() in ("arm64", "aarch64"):
        limits = np.iinfo(wide := np.dtype(f"{dtype.kind}{size}"))
        inside = where(x <= float(limits.min), int(limits.min), x.convert(wide))
        inside = where(x >= float(limits.max + 1), int(limits.max), inside)
        return where(isnan(x), 0, inside).convert(dtype)
    limit = 1 << 8 * size - 1

    def signed(x: Tensor) -> Tensor:
        return where(abs(x) < float(limit), x.convert(f"i{size}"), -limit)

    if dtype.kind == "i" or dtype.itemsize < size:
        return signed(x).convert(dtype)
    return where(x >= float(limit), signed(x - float(limit)) ^ -limit, signed(x)).bitcast(dtype)


@lowers(Elementwise)
def _elementwise(lowering: Lowering, node: Node) -> Tensor:
    assert isinstance(node.op, Elementwise)
    operands, dtype = lowering.operands(), node.result.dtype
    if (operands[0].kind in "biu" and dtype.kind == "f") or operands[0].kind == "b" != dtype.kind:
        operands = [cast(operand, dtype) for operand in operands]  # As NumPy picks its loop.
    return function(lowering.target, node.op.name, *operands)


@lowers(Select)
def _select(lowering: Lowering, node: Node) -> Tensor:
    return where(*lowering.operands())


@lowers(Cast)
def _cast(lowering: Lowering, node: Node) -> Tensor:
    return cast(lowering.operand(node.operands[0]), node.result.dtype)


@lowers(Bitcast)
def _bitcast(lowering: Lowering, node: Node) -> Tensor:
    (x,), dtype = lowering.operands(), node.result.dtype
    return cast(x, dtype) if "b" in (x.kind, dtype.kind) else x.bitcast(dtype)
