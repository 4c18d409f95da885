"""NumPy's elementwise functions as LLVM IR, on scalars or vectors, with no library calls.

Nothing here moves the caller's builder to another basic block: whatever branches or loops is
an internal function of the module.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.maths import (
    complex_arithmetic,
    complex_elementary,
    exponential,
    floating,
    integer,
    logarithm,
    powers,
    special,
    trigonometric,
)
from numfuse.backends.codegen.llvm.maths.casts import astype
from numfuse.backends.codegen.llvm.maths.control import pack, unpack
from numfuse.backends.codegen.llvm.maths.number import Complex, Number
from numfuse.backends.codegen.llvm.target import Target
from numfuse.ir.types import arithmetic_dtype, kind_of

__all__ = ["apply", "bitcast", "cast", "select"]

_Table = Mapping[str, Callable[..., Number | Complex]]

_REAL: _Table = {
    "equal": Number.equals,
    "not_equal": Number.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "real": lambda x: x,
    "imag": lambda x: x.lift(0),
    "conjugate": lambda x: x,
}

_BY_KIND: Mapping[str, _Table] = {
    "b": {**_REAL, **integer.BOOLEAN_FUNCTIONS},
    "i": {**_REAL, **integer.FUNCTIONS},
    "u": {**_REAL, **integer.FUNCTIONS},
    "f": {
        **_REAL,
        **floating.FUNCTIONS,
        **exponential.FUNCTIONS,
        **logarithm.FUNCTIONS,
        **powers.FUNCTIONS,
        **trigonometric.FUNCTIONS,
        **special.FUNCTIONS,
        "complex": Complex,
    },
    "c": {**complex_arithmetic.FUNCTIONS, **complex_elementary.FUNCTIONS},
}


def apply(
    builder: ir.IRBuilder,
    target: Target,
    name: str,
    dtype: np.dtype[Any],
    operands: Sequence[ir.Value],
) -> ir.Value:
    """Emit the ufunc `name` on operands of `dtype`. The exponent of `ldexp` is int64."""
    function = _BY_KIND[kind_of(dtype)].get(name)
    if function is None:
        raise NotImplementedError(f"{name} is not defined for {dtype}")
    numbers = [Number(builder, target, types.component_dtype(dtype), value) for value in operands]
    if name == "ldexp":
        numbers[1] = numbers[1].like(operands[1], np.int64)
    if arithmetic_dtype(dtype) == dtype or name == "nextafter":
        return pack(function(*map(unpack, numbers)))
    if name in ("maximum", "minimum") and dtype == np.float16:
        numbers.reverse()  # Only for float16 does NumPy break a tie towards the first operand.
    result = function(*(astype(x, np.float32) if x.dtype == dtype else x for x in numbers))
    if isinstance(result, Number) and result.is_float:
        result = astype(result, dtype)
    return pack(result)


def cast(
    builder: ir.IRBuilder,
    target: Target,
    value: ir.Value,
    source: np.dtype[Any],
    destination: np.dtype[Any],
) -> ir.Value:
    """Convert as `ndarray.astype` does."""
    x = unpack(Number(builder, target, types.component_dtype(source), value))
    part = types.component_dtype(destination)
    real = astype(x.real if isinstance(x, Complex) else x, part)
    if destination.kind == "c":
        imag = astype(x.imag, part) if isinstance(x, Complex) else real.lift(0)
        return pack(Complex(real, imag))
    if destination.kind == "b" and isinstance(x, Complex):
        return (real | x.imag.differs(0)).value
    return real.value


def bitcast(
    builder: ir.IRBuilder, value: ir.Value, source: np.dtype[Any], destination: np.dtype[Any]
) -> ir.Value:
    """Reinterpret as `ndarray.view` does, between real dtypes of one size."""
    result_type = types.register_type(destination, types.lane_count(value.type))
    if source.kind == "b":
        return builder.zext(value, result_type)
    if destination.kind == "b":
        return builder.icmp_unsigned("!=", value, ir.Constant(value.type, None))
    return builder.bitcast(value, result_type)


def select(builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """`a` in the lanes where `condition` holds and `b` in the others."""
    if not isinstance(a.type, ir.LiteralStructType):
        return builder.select(condition, a, b)
    real, imag = (
        builder.select(condition, builder.extract_value(a, i), builder.extract_value(b, i))
        for i in (0, 1)
    )
    return types.pair(builder, real, imag)
