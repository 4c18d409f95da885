"""Logarithms, and the functions that are built on them."""

from __future__ import annotations

import math

import numpy as np

from numfuse.ops.elementwise.maths.basic import fma, polynomial, rint, sqrt
from numfuse.ops.elementwise.maths.coefficients import LOG
from numfuse.ops.elementwise.maths.control import inlined, native
from numfuse.ops.elementwise.maths.exponential import LOG_OF_TWO, exp, exp2
from numfuse.ops.elementwise.maths.extended import LN2, LN10, rounder, split
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign, isfinite


def is_abnormal(x: Number) -> Number:
    """Anything but a positive normal number."""
    return (x.bits + x.lift(x.tiny).bits).signed < x.lift(2 * x.tiny).signed


def _decompose_normal(x: Number) -> tuple[Number, Number]:
    lowest = x.lift(math.sqrt(0.5)).bits
    offset = x.bits - lowest
    fraction = ((offset & (1 << x.fraction_bits) - 1) + lowest).as_float - 1
    if x.width == 32:
        return fraction, (offset.signed >> x.fraction_bits).astype(x.dtype)
    # AVX2 can neither shift nor convert a signed 64-bit integer.
    biased = (offset + x.lift(1).bits) >> x.fraction_bits
    return fraction, (biased | x.lift(rounder(x)).bits).as_float - (rounder(x) + x.bias)


@inlined
def decompose(x: Number) -> tuple[Number, Number]:
    """f and n, where x = (1 + f) 2**n and 1 + f is within a factor of sqrt(2) of one.

    Where the logarithm is infinite or NaN, n is that value, and f is still finite.
    """

    def abnormal() -> tuple[Number, Number]:
        fraction, n = _decompose_normal(x * 2.0**x.fraction_bits)
        special = where(x.equals(0), -np.inf, where(x < 0, np.nan, x))
        return fraction, where((x > 0) & (x < 1), n - x.fraction_bits, special)

    usual = _decompose_normal(x)
    fraction, n = is_abnormal(x).patch(usual, abnormal)
    return fraction, n


def _log1p_near_zero(f: Number) -> Number:
    """log(1 + f) is 2 arctanh(s), whose first term 2 s equals f - s f."""
    if f.has("log"):
        return log(f + 1)  # The sum is exact.
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square, polynomial(square, LOG[f.width]), -f), f)


@native("log")
@inlined
def log(x: Number) -> Number:
    f, n = decompose(x)
    return fma(n, LOG_OF_TWO, _log1p_near_zero(f))


@inlined
def log2(x: Number) -> Number:
    f, n = decompose(x)
    return fma(_log1p_near_zero(f), 1 / LOG_OF_TWO, n)


@inlined
def log10(x: Number) -> Number:
    """Exact at the powers of ten, since programs count digits with it."""
    if x.has("power"):
        estimate = log(x) * math.log10(math.e)
        whole = rint(estimate)
        return where(x.lift(10).call("power", whole).equals(x), whole, estimate)
    f, n = decompose(x)
    high, low = split(LN2 / LN10, x.fraction_bits - 11)
    return fma(n, high, fma(n, low, _log1p_near_zero(f) * float(1 / LN10)))


@native("log_plus_one")
@inlined
def log1p(x: Number) -> Number:
    rounded = x + 1
    f, n = decompose(rounded)
    correction = where(isfinite(n), (x - (rounded - 1)) / rounded, 0)
    return copysign(fma(n, LOG_OF_TWO, _log1p_near_zero(f) + correction), x)


def _log_of_sum_with_root(a: Number, excess: Number) -> Number:
    """log(1 + excess), where 1 + excess tends to 2 a but may have overflowed on the way."""
    is_large = a > 2.0**30
    return log1p(where(is_large, a - 1, excess)) + where(is_large, a.lift(LOG_OF_TWO), 0)


@inlined
def arcsinh(x: Number) -> Number:
    a = abs(x)
    return copysign(_log_of_sum_with_root(a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), x)


@inlined
def arccosh(x: Number) -> Number:
    t = where(x < 1, np.nan, x - 1)
    return _log_of_sum_with_root(x, t + sqrt(fma(t, t, t + t)))


@inlined
def arctanh(x: Number) -> Number:
    a = abs(x)
    return copysign(0.5 * log1p(2 * a / (1 - a)), x)


@inlined
def logaddexp(a: Number, b: Number) -> Number:
    gap = where(a.equals(b), 0, abs(a - b))  # Equal infinities have no difference.
    return where(a > b, a, b) + log1p(exp(-gap))


@inlined
def logaddexp2(a: Number, b: Number) -> Number:
    excess = log1p(exp2(-abs(a - b))) * (1 / LOG_OF_TWO)
    return where(a > b, a, b) + where(a.equals(b), 1, excess)
