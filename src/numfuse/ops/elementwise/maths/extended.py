"""Constants and arithmetic with more precision than one float holds."""

from __future__ import annotations

import math
from fractions import Fraction

from numfuse.ops.elementwise.maths.basic import fma
from numfuse.ops.elementwise.maths.floating import upper_half
from numfuse.ops.elementwise.maths.number import Number, Operand

TWO_OVER_PI_BITS = 1161
TWO_OVER_PI = int(  # 2 / pi * 2**TWO_OVER_PI_BITS, rounded down.
    "145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FCA2C757BD778AC36E48DC74849BA5C"
    "00C925DD413A32439FC3BD63962534E7DD1046BEA5D768909D338E04D68BEFC827323AC7306A673E"
    "93908BF177BF250763FF12FFFBC0B301FDE5E2316B414DA3EDA6CFD9E4F96136E9E8C7ECD3CBFD45"
    "AEA4F758FD7CBE2F67A0E73EF14A525D4D7F6BF623F1ABA10AC",
    16,
)
HALF_PI = Fraction(1 << TWO_OVER_PI_BITS, TWO_OVER_PI)
LN2 = Fraction("0.693147180559945309417232121458176568075500134")
LN10 = Fraction("2.30258509299404568401799145468436420760110149")


def split(value: Fraction, *widths: int) -> list[float]:
    """Positive terms that add up to `value`: one of each width in bits, and then the rest."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        terms.append(float(value // unit * unit))
        value %= unit
    return [*terms, float(value)]


def rounder(x: Number) -> float:
    """Adding this rounds a small float to an integer, and leaves that integer in the low bits."""
    return 1.5 * 2.0**x.fraction_bits


def ordered_sum(large: Number, small: Number) -> tuple[Number, Number]:
    """The rounded sum and its error, given that `large` is zero or the greater in magnitude."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Number, factor: Operand) -> tuple[Number, Number]:
    """The rounded product and its error."""
    b = a.lift(factor)
    product = a * b
    if a.has("fma"):
        return product, fma(a, b, -product)
    a_high, b_high = upper_half(a), upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
