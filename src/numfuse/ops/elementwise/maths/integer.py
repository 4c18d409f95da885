"""Functions of integers and booleans."""

from __future__ import annotations

import numpy as np

from numfuse.ops.elementwise.maths.basic import at_least, at_most
from numfuse.ops.elementwise.maths.control import inlined, native, outlined, repeat
from numfuse.ops.elementwise.maths.number import Number, where

maximum, minimum = native("maximum")(at_least), native("minimum")(at_most)


def _truncating_divide(a: Number, b: Number) -> tuple[Number, Number]:
    """C's quotient and remainder, without traps: both are 0 for a zero divisor."""
    if not a.is_signed:
        divisor = at_least(b, 1)
        return where(b.equals(0), 0, a / divisor), a % divisor
    would_trap = b.equals(0) | b.equals(-1)
    divisor = where(would_trap, 1, b)
    return where(would_trap, a * b, a / divisor), a % divisor


def _floor_divmod(a: Number, b: Number) -> tuple[Number, Number]:
    quotient, rest = _truncating_divide(a, b)
    if not a.is_signed:
        return quotient, rest
    rounded_up = where(b < 0, rest > 0, rest < 0)
    return where(rounded_up, quotient - 1, quotient), where(rounded_up, rest + b, rest)


@inlined
def floor_divide(a: Number, b: Number) -> Number:
    return _floor_divmod(a, b)[0]


@inlined
def remainder(a: Number, b: Number) -> Number:
    return _floor_divmod(a, b)[1]


def fmod(a: Number, b: Number) -> Number:
    return _truncating_divide(a, b)[1]


@inlined
def power(base: Number, exponent: Number) -> Number:
    def step(product: Number, square: Number, bits: Number) -> list[Number]:
        return [where((bits & 1).equals(1), product * square, product), square * square, bits >> 1]

    # Capture checks the exponents, but a masked lane may still hold a negative one.
    start = [base.lift(1), base, maximum(exponent, 0).bits]
    return repeat(start, lambda product, square, bits: bits.differs(0), step)[0]


@inlined
def gcd(a: Number, b: Number) -> Number:
    def step(x: Number, y: Number) -> list[Number]:
        return [y, fmod(x, y)]

    return repeat([abs(a).bits, abs(b).bits], lambda x, y: y.differs(0), step)[0].view(a.dtype)


def reciprocal(x: Number) -> Number:
    # NumPy computes 1.0 / x and casts, so zero gives whatever infinity converts to.
    return (1.0 / x.astype(np.float64)).astype(x.dtype)


def left_shift(x: Number, count: Number) -> Number:
    return where(count.bits < x.width, x << count, 0)


def right_shift(x: Number, count: Number) -> Number:
    if x.is_signed:
        return x >> at_most(count.bits, x.width - 1).signed
    return where(count < x.width, x >> count, 0)


def sign(x: Number) -> Number:
    if x.is_signed and x.has("sign"):
        return x.call("sign")
    return at_most(at_least(x, -1) if x.is_signed else x, 1)


@native("add_overflows")
def add_overflows(a: Number, b: Number) -> Number:
    return (((a + b) ^ a) & ((a + b) ^ b)) < 0


@native("subtract_overflows")
def subtract_overflows(a: Number, b: Number) -> Number:
    return ((a ^ b) & ((a - b) ^ a)) < 0


@native("multiply_overflows")
def multiply_overflows(a: Number, b: Number) -> Number:
    """A product that has wrapped round is wrong by 2**64 or more, far beyond any rounding."""
    error = a.astype(np.float64) * b.astype(np.float64) - (a * b).astype(np.float64)
    return abs(error) > 2.0**63


_HALF = 2**32 - 1


@native("multiply_high")
def multiply_high(a: Number, b: Number) -> Number:
    """The upper 64 bits of a product, from the products of its operands' halves."""
    middle = (a >> 32) * (b & _HALF) + ((a & _HALF) * (b & _HALF) >> 32)
    other = (a & _HALF) * (b >> 32) + (middle & _HALF)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32)


def _next_digit(rest: Number, digit: Number, divisor: Number) -> tuple[Number, Number]:
    """A step of long division in base 2**32. The divisor's top bit is set, and `rest` is less.

    Dividing by its upper half alone gives at most 2 too much: see Knuth's algorithm D.
    """
    guess = rest / (divisor >> 32)
    have, owed = (rest - guess * (divisor >> 32)) << 32 | digit, guess * (divisor & _HALF)
    excess = where(owed - have > divisor, guess.lift(2), 1)
    guess = where(have < owed, guess - excess, guess)
    return guess, (rest << 32 | digit) - guess * divisor


@outlined
def divide_wide(high: Number, low: Number, divisor: Number) -> Number:
    """`(high * 2**64 + low) // divisor`, or 0 unless that fits in 64 bits."""
    smeared = size = at_least(divisor, 1)
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> distance
    spare = 64 - smeared.call("popcnt")
    rest, digits = high << spare | (low >> 1) >> (63 - spare), low << spare
    upper, rest = _next_digit(rest, digits >> 32, size << spare)
    lower, _ = _next_digit(rest, digits & _HALF, size << spare)
    return where(high < divisor, upper << 32 | lower, 0)
