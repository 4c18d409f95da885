"""Reduces an angle of any size to within an eighth of a turn of zero."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.maths.register import Register
from numfuse.ops.elementwise.maths.basic import clamp, fma
from numfuse.ops.elementwise.maths.control import cold, inlined
from numfuse.ops.elementwise.maths.extended import (
    HALF_PI,
    TWO_OVER_PI,
    TWO_OVER_PI_BITS,
    exact_product,
    ordered_sum,
    rounder,
    split,
)
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import flip_sign, isfinite, signbit

_WINDOW = ir.IntType(192)
_WORD = ir.IntType(64)


def _load_window(builder: ir.IRBuilder, offset: Number) -> ir.Value:
    """The bits of 2 / pi from this byte upwards."""
    byte = ir.IntType(8)
    digits = TWO_OVER_PI.to_bytes((TWO_OVER_PI_BITS + 7 + _WINDOW.width) // 8, "little")
    table = ir.GlobalVariable(builder.module, ir.ArrayType(byte, len(digits)), "angles.two_over_pi")
    table.linkage, table.global_constant = "private", True
    table.initializer = ir.Constant(table.value_type, bytearray(digits))
    address = builder.gep(table, [offset.value], source_etype=byte)
    address.type = ir.PointerType()  # llvmlite would insist on loading the table's own type.
    return builder.load(address, typ=_WINDOW, align=1)


@cold
def _reduce_huge_scalar(x: Register) -> tuple[Number, Number]:
    """Payne and Hanek's method: only a window of the bits of 2 / pi affects the answer."""
    builder = x.builder
    mantissa = (x.bits & (1 << 52) - 1) | 1 << 52
    exponent = (abs(x).bits >> 52).signed - (x.bias + 52)
    shift = clamp(TWO_OVER_PI_BITS - (_WINDOW.width - 2) - exponent, 0, TWO_OVER_PI_BITS)
    offset = (shift + 7) >> 3
    mantissa = mantissa << 8 * offset - shift  # The window can only move by whole bytes.
    # Quarter turns modulo four, in fixed point with two bits before the point.
    turns = builder.mul(_load_window(builder, offset), builder.zext(mantissa.value, _WINDOW))

    def word(lowest_bit: int) -> Number:
        return mantissa.like(builder.trunc(builder.lshr(turns, _WINDOW(lowest_bit)), _WORD))

    quadrant = (word(128) + (1 << 61)) >> 62
    first = (word(126).signed >> 16).astype(x.dtype) * 2.0**-48
    second = (word(78) >> 16).astype(x.dtype) * 2.0**-96
    third = (word(30) >> 16).astype(x.dtype) * 2.0**-144
    fraction, fraction_error = ordered_sum(first, second)
    high, low = split(HALF_PI, 53)
    r, error = exact_product(fraction, high)
    r = r + fma(fraction_error + third, high, fma(fraction, low, error))
    quadrant = where(signbit(x), -quadrant, quadrant)
    return where(isfinite(x), flip_sign(r, x), np.nan), (quadrant & 3).as_float


@cold
def _reduce_huge(x: Register) -> tuple[Number, Number]:
    if x.lanes == 1:
        return _reduce_huge_scalar(x)
    builder = x.builder
    r = quadrant = x.value
    for lane in map(_WORD, range(x.lanes)):
        lane_r, lane_quadrant = _reduce_huge_scalar(x.like(builder.extract_element(x.value, lane)))
        r = builder.insert_element(r, lane_r.value, lane)
        quadrant = builder.insert_element(quadrant, lane_quadrant.value, lane)
    return x.like(r), x.like(quadrant)


def _reduce_in_float64(x: Register) -> tuple[Number, Number]:
    r, quadrant = _reduce(x.astype(np.float64))
    return r.astype(np.float32), quadrant.bits.astype(np.uint32).as_float


@inlined
def _reduce(x: Register) -> tuple[Number, Number]:
    """Cody and Waite's method: subtract a multiple of pi / 2 in parts, the first ones exactly."""
    if x.width == 32 and not x.target.has_fma:
        return _reduce_in_float64(x)
    if x.width == 32:
        limit, parts, slow = 2.0**16, split(HALF_PI, 24, 24), cold(_reduce_in_float64)
    elif x.target.has_fma:
        limit, parts, slow = 2.0**38, split(HALF_PI, 53, 53), _reduce_huge
    else:
        limit, parts, slow = 2.0**20, split(HALF_PI, 33, 33, 33), _reduce_huge
    shifted = fma(x, float(1 / HALF_PI), rounder(x))
    n = shifted - rounder(x)
    r: Number = x
    for part in parts:
        r = fma(n, -part, r)  # The parts are positive, so a negative zero survives.
    r, shifted = (abs(x) > limit).patch([r, shifted], lambda: slow(x))
    return r, shifted


def reduce_angle(x: Register) -> tuple[Number, Number]:
    r, quadrant = _reduce(x)
    return r, quadrant.bits
