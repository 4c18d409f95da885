"""Arithmetic on floats, and functions of their exponent and fraction fields."""

from __future__ import annotations

import numpy as np

from numfuse.ir.numpy_release import NUMPY
from numfuse.ops.elementwise.maths.basic import at_least, at_most, clamp, floor, fma, sqrt, trunc
from numfuse.ops.elementwise.maths.control import cold, inlined, native, patch, repeat
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign, isfinite, isinf, isnan, signbit


# Zeros of both signs tie as in the instruction that NumPy uses on each processor.
@native("maximum")
def maximum(a: Number, b: Number) -> Number:
    return where(isnan(a), a, where(a > b, a, b))


@native("minimum")
def minimum(a: Number, b: Number) -> Number:
    return where(isnan(a), a, where(a < b, a, b))


def fmax(a: Number, b: Number) -> Number:
    return where(isnan(a), b, at_least(a, b))


def fmin(a: Number, b: Number) -> Number:
    return where(isnan(a), b, at_most(a, b))


def sign(x: Number) -> Number:
    if x.has("sign"):
        return where(x.equals(0), 0, x.call("sign"))
    return where(x > 0, 1, where(x < 0, -1, x + 0.0))


def nextafter(x: Number, toward: Number) -> Number:
    """Works on bits alone, so that it serves float16 too, and where subnormals count as zero."""
    wide = np.promote_types(x.dtype, np.float32)
    a, b = x.astype(wide), toward.astype(wide)
    stepped = where((a < b) ^ signbit(x), x.bits + 1, x.bits - 1)
    smallest = (toward.bits & (1 << x.width - 1)) | 1
    moved = where((x.bits << 1).equals(0), smallest, stepped).view(x.dtype)
    unmoved = x if x.dtype == np.float16 and NUMPY < (2, 5) else toward
    return where(isnan(a) | isnan(b), np.nan, where(a.equals(b), unmoved, moved))


def _power_of_two(exponent: Number) -> Number:
    """2**exponent as a float of the same width, for an exponent in the normal range."""
    model = exponent.as_float
    return ((exponent + model.bias) << model.fraction_bits).as_float


def frexp(x: Number) -> tuple[Number, Number]:
    """The mantissa, and the exponent as an integer of the same width."""
    is_subnormal = abs(x) < x.tiny
    bits = where(is_subnormal, x * 2.0**x.fraction_bits, x).bits
    field = (2 * x.bias + 1) << x.fraction_bits
    mantissa = ((bits & ~field) | (x.bias - 1) << x.fraction_bits).as_float
    exponent = ((bits & field) >> x.fraction_bits).signed - (x.bias - 1)
    exponent = where(is_subnormal, exponent - x.fraction_bits, exponent)
    is_ordinary = isfinite(x) & x.differs(0)
    return where(is_ordinary, mantissa, x), where(is_ordinary, exponent, 0)


@inlined
def ldexp(x: Number, exponent: Number) -> Number:
    """x * 2**exponent for an int64 exponent, rounded once."""
    mantissa, own = frexp(x)
    total = own + clamp(exponent, -4 * x.bias, 4 * x.bias).astype(own.dtype)
    total = clamp(total, 4 - 2 * x.bias, 2 * x.bias)
    half = total >> 1
    return mantissa * _power_of_two(half) * _power_of_two(total - half)


def upper_half(x: Number) -> Number:
    """The leading half of the significant bits. The product of two such numbers is exact."""
    return (x.bits & -(1 << x.fraction_bits // 2 + 1)).as_float


@cold
def _long_division_remainder(a: Number, b: Number) -> Number:
    """The remainder of non-negative numbers, one bit of the quotient at a time."""
    (start, start_exponent), (divisor, exponent) = frexp(a), frexp(b)

    def reduce(rest: Number) -> Number:
        return where(rest >= divisor, rest - divisor, rest)

    rest, _ = repeat(
        [start, start_exponent - exponent],
        lambda rest, steps: steps > 0,
        lambda rest, steps: [reduce(rest) * 2, steps - 1],
    )
    result = where(a < b, a, ldexp(reduce(rest), exponent.astype(np.int64)))
    return where(isfinite(a) & (b > 0), result, np.nan)


@native("remainder")
@inlined
def fmod(x: Number, y: Number) -> Number:
    a, b = abs(x), abs(y)
    # A small quotient is right or one too large, and either way the rest is exact.
    quotient = trunc(a / b)
    if x.has("fma"):
        limit, rest = 2.0**x.fraction_bits, fma(-quotient, b, a)
    else:
        high = upper_half(b)
        limit = 2.0 ** (x.fraction_bits // 2 - 1)
        rest = (a - quotient * high) - quotient * (b - high)
    is_exact = (quotient < limit) & (abs(rest) <= b)
    rest = where(rest < 0, rest + b, rest)
    return copysign(patch(rest, ~is_exact, lambda: _long_division_remainder(a, b)), x)


def _crosses_zero(rest: Number, b: Number) -> Number:
    return rest.differs(0) & (b < 0).differs(rest < 0)


@inlined
def remainder(a: Number, b: Number) -> Number:
    rest = fmod(a, b)
    return copysign(where(_crosses_zero(rest, b), rest + b, rest), b)


@inlined
def floor_divide(a: Number, b: Number) -> Number:
    """Python's definition: the quotient that goes with the exact remainder."""
    rest = fmod(a, b)
    quotient = (a - rest) / b
    quotient = where(_crosses_zero(rest, b), quotient - 1, quotient)
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    ratio = a / b
    return where(b.equals(0), ratio, copysign(whole, ratio))


def _binade(x: Number) -> tuple[Number, Number]:
    """A power of two near a non-negative `x`, and its reciprocal. Both are normal."""
    field = (2 * x.bias + 1) << x.fraction_bits
    scale = clamp((x.bits & field).as_float, x.tiny, 1 / x.tiny)
    return scale, ((2 * x.bias << x.fraction_bits) - scale.bits).as_float


@inlined
def hypot(x: Number, y: Number) -> Number:
    scale, inverse = _binade(at_least(abs(x), abs(y)))
    a, b = x * inverse, y * inverse
    return where(isinf(x) | isinf(y), np.inf, sqrt(fma(a, a, b * b)) * scale)
