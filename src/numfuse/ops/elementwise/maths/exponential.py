"""Exponentials and hyperbolic functions. None of them branches: underflow is common in use."""

from __future__ import annotations

import math

from numfuse.ops.elementwise.maths.basic import at_most, clamp, fma, polynomial
from numfuse.ops.elementwise.maths.coefficients import COTH, EXP, EXP2, SINH
from numfuse.ops.elementwise.maths.control import inlined, native
from numfuse.ops.elementwise.maths.extended import LN2, ordered_sum, rounder, split
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign

LOG_OF_TWO = math.log(2)


def _round(x: Number, factor: float, offset: int) -> tuple[Number, Number]:
    """The integer n nearest x * factor, and bits that end in n + offset."""
    shifted = fma(x, factor, rounder(x) + offset)
    return shifted - (rounder(x) + offset), shifted.bits


def _subtract_multiple_of_ln2(x: Number, n: Number) -> tuple[Number, float]:
    """Subtracts n times the leading part of log(2), exactly. Also gives the trailing part."""
    high, low = split(LN2, x.fraction_bits - 11)
    return fma(n, -high, x), low


def _reduce(x: Number, offset: int) -> tuple[Number, Number, Number]:
    """r, n and bits ending in n + offset, where x = n log(2) + r."""
    n, bits = _round(x, 1 / LOG_OF_TWO, offset)
    rest, low = _subtract_multiple_of_ln2(x, n)
    return fma(n, -low, rest), n, bits


def _scale(x: Number, bits: Number) -> Number:
    """x * 2**n, for bits ending in n + 2 * bias. Two factors reach subnormals and infinity."""
    first = (bits << x.fraction_bits - 1) & -(1 << x.fraction_bits)
    second = (bits << x.fraction_bits) - first
    return x * first.as_float * second.as_float


def _reach(x: Number) -> float:
    """Beyond this exponent, in either direction, a power of two is zero or infinite."""
    return x.bias + x.fraction_bits + 2


def _exp_times_power_of_two(x: Number, exponent: int) -> Number:
    limit = _reach(x) * LOG_OF_TWO
    r, n, bits = _reduce(clamp(x, -limit, limit), 2 * x.bias + exponent)
    near = polynomial(r, [1, 1, *EXP[x.width]])
    if x.has("scale"):
        return near.call("scale", n + exponent if exponent else n)
    return _scale(near, bits)


@native("exponential")
@inlined
def exp(x: Number) -> Number:
    return _exp_times_power_of_two(x, 0)


@inlined
def exp_of_sum(x: Number, tail: Number) -> Number:
    """exp(x + tail) for a tiny tail, rounded so closely that exact results come out exact."""
    limit = _reach(x) * LOG_OF_TWO
    tail = where(abs(x) < limit, tail, 0)
    x = clamp(x, -limit, limit)
    n, bits = _round(x, 1 / LOG_OF_TWO, 2 * x.bias)
    rest, low = _subtract_multiple_of_ln2(x, n)
    tail = fma(n, -low, tail)
    r = rest + tail
    head, error = ordered_sum(x.lift(1), rest)
    return _scale(head + fma(r * r, polynomial(r, EXP[x.width]), error + tail), bits)


@inlined
def exp2(x: Number) -> Number:
    if x.has("power"):
        return x.lift(2).call("power", x)
    x = clamp(x, -_reach(x), _reach(x))
    n, bits = _round(x, 1, 2 * x.bias)
    return _scale(polynomial(x - n, [1, *EXP2[x.width]]), bits)


def short_exp2(x: Number) -> Number:
    """2**x in float64, with the range and accuracy that a float32 result needs."""
    x = clamp(x, -200, 200)
    n, bits = _round(x, 1, x.bias)
    return polynomial(x - n, [1, *EXP2[32]]) * (bits << x.fraction_bits).as_float


@native("exponential_minus_one")
@inlined
def expm1(x: Number) -> Number:
    r, _, bits = _reduce(clamp(x, -50, (x.bias + 1.25) * LOG_OF_TWO), x.bias - 1)
    half_scale = (bits << x.fraction_bits).as_float  # The whole scale could overflow too early.
    near = fma(r * r, polynomial(r, EXP[x.width]), r)
    return where(abs(x) < 2.0**-60, x, 2 * fma(half_scale, near, half_scale - 0.5))


def _half_exp(x: Number) -> Number:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    if not x.has("exponential"):
        return _exp_times_power_of_two(x, -1)
    root = exp(0.5 * x)
    return where(x < 40, 0.5 * exp(x), 0.5 * root * root)


@inlined
def sinh(x: Number) -> Number:
    half = _half_exp(abs(x))
    square = x * x
    near = fma(x * square, polynomial(square, SINH[x.width]), x)
    return copysign(where(square < 1, near, half - 0.25 / half), x)


@inlined
def cosh(x: Number) -> Number:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@native("tanh")
@inlined
def tanh(x: Number) -> Number:
    """With |x| = n log(2) / 2 + r and c = r coth(r), exp(2 |x|) is 2**n (c + r) / (c - r)."""
    a = at_most(abs(x), 30)
    n, bits = _round(a, 2 / LOG_OF_TWO, x.bias - 1)
    r = fma(n, -LOG_OF_TWO / 2, a)  # Its error grows with n, but tanh flattens much faster.
    c = polynomial(r * r, [1, *COTH[x.width]])
    growth = (bits << x.fraction_bits).as_float - 0.5
    return copysign(fma(growth, c + r, r) / fma(growth, c + r, c), x)
