"""Elementwise functions as LLVM IR, on scalars or vectors, with no library calls.

The formulas are those of `ops.elementwise.maths`, run on `Lanes`.

Nothing here moves the caller's builder to another basic block: whatever branches or loops is
an internal function of the module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.maths import angles, casts, control
from numfuse.backends.codegen.llvm.maths.control import pack, unpack
from numfuse.backends.codegen.llvm.maths.register import Register
from numfuse.backends.codegen.llvm.target import Target
from numfuse.ops.elementwise import FUNCTIONS
from numfuse.ops.elementwise.functions import MULTIPLY_ADD
from numfuse.ops.elementwise.maths.number import Complex


class Lanes(Register):
    """A register, with the methods that take more than one instruction."""

    astype: Any = casts.astype
    reduce_angle = angles.reduce_angle
    patch, repeat, subroutine = control.patch, control.repeat, control.subroutine


def apply(
    builder: ir.IRBuilder,
    target: Target,
    name: str,
    dtype: np.dtype[Any],
    operands: Sequence[ir.Value],
) -> ir.Value:
    """Emit the ufunc `name` on operands of `dtype`. The exponent of `ldexp` is int64."""
    numbers = [Lanes(builder, target, types.component_dtype(dtype), value) for value in operands]
    if name == "ldexp":
        numbers[1] = numbers[1].like(operands[1], np.int64)
    function = MULTIPLY_ADD if name == MULTIPLY_ADD.name else FUNCTIONS[name]
    return pack(function.decompose(dtype, list(map(unpack, numbers))))


def cast(
    builder: ir.IRBuilder,
    target: Target,
    value: ir.Value,
    source: np.dtype[Any],
    destination: np.dtype[Any],
) -> ir.Value:
    """Convert as `ndarray.astype` does."""
    x = unpack(Lanes(builder, target, types.component_dtype(source), value))
    part = types.component_dtype(destination)
    real = (x.real if isinstance(x, Complex) else x).astype(part)
    if destination.kind == "c":
        imag = x.imag.astype(part) if isinstance(x, Complex) else real.lift(0)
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
