"""Bounds, polynomials, roots and rounding: what the other formulas are made of."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ops.elementwise.maths.control import native
from numfuse.ops.elementwise.maths.number import Number, Operand, where
from numfuse.ops.elementwise.maths.signs import copysign


def at_least(x: Number, bound: Operand) -> Number:
    """The larger of the two in one instruction; `x` if either is NaN."""
    return where(x < bound, bound, x)


def at_most(x: Number, bound: Operand) -> Number:
    """The smaller of the two in one instruction; `x` if either is NaN."""
    return where(x > bound, bound, x)


def clamp(x: Number, low: float, high: float) -> Number:
    return at_most(at_least(x, low), high)


@native("fma")
def fma(a: Number, b: Operand, c: Operand) -> Number:
    """a * b + c, with one rounding where the target can and with two elsewhere."""
    return a * b + c


def polynomial(x: Number, coefficients: Sequence[Operand]) -> Number:
    """The sum of coefficients[i] * x**i, by Horner's rule."""
    if len(coefficients) > 6:
        # Odd and even terms form two independent chains, which halves the latency. The constant
        # term, the largest, is still added last.
        square = x * x
        odd, even = (_horner(square, coefficients[start::2]) for start in (1, 2))
        return fma(fma(even, x, odd), x, coefficients[0])
    return _horner(x, coefficients)


def _horner(x: Number, coefficients: Sequence[Operand]) -> Number:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def sqrt(x: Number) -> Number:
    return x.call("sqrt")


def floor(x: Number) -> Number:
    return x.call("floor")


def rint(x: Number) -> Number:
    return x.call("round_nearest_even")


@native("trunc")
def trunc(x: Number) -> Number:
    return copysign(floor(abs(x)), x)
