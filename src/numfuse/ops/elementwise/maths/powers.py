"""Real powers and cube roots."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from numfuse.ops.elementwise.maths.basic import fma, polynomial, trunc
from numfuse.ops.elementwise.maths.coefficients import LOG_TAIL, SHORT_LOG2
from numfuse.ops.elementwise.maths.control import inlined, native, patch
from numfuse.ops.elementwise.maths.exponential import exp2, exp_of_sum, short_exp2
from numfuse.ops.elementwise.maths.extended import LN2, exact_product, ordered_sum, split
from numfuse.ops.elementwise.maths.logarithm import decompose, is_abnormal, log2
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign, flip_sign, isfinite, isinf


def _extended_log(f: Number, n: Number) -> tuple[Number, Number]:
    """log((1 + f) 2**n) to about 64 bits, as a sum of two float64 values."""
    inverse = 1 / (f + 2)
    s = f * inverse
    product, product_error = exact_product(s, f)
    s_error = ((f - 2 * s) - product - product_error) * inverse

    # The series is 2 s + s**3 (2/3 + ...), and only its third term can do without an error term.
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    cube_error = fma(square_error, s, cube_error)
    two_thirds, two_thirds_error = split(Fraction(2, 3), 53)
    rest = fma(square, polynomial(square, LOG_TAIL[64]), two_thirds_error)
    factor, factor_error = ordered_sum(s.lift(two_thirds), rest)
    term, error = exact_product(cube, factor)
    error = fma(cube, factor_error, fma(cube_error, factor, error))
    error = fma(s_error, polynomial(square, [2, 2, 2]), error)

    high, low = split(LN2, 42)
    total, first_error = ordered_sum(n * high, 2 * s)
    total, second_error = ordered_sum(total, term)
    return total, fma(n, low, first_error + second_error + error)


def _power_of_magnitude(a: Number, y: Number) -> Number:
    """The exponent y log(a) needs more bits than the result has."""
    f, n = decompose(a)
    if a.width == 32:
        f, n, y = (value.astype(np.float64) for value in (f, n, y))
        s = f / (f + 2)
        return short_exp2(y * fma(s, polynomial(s * s, SHORT_LOG2[64]), n)).astype(np.float32)
    logarithm, logarithm_error = _extended_log(f, n)
    exponent, error = exact_product(logarithm, y)
    return exp_of_sum(exponent, fma(logarithm_error, y, error))


@native("power")
@inlined
def power(x: Number, y: Number) -> Number:
    magnitude = _power_of_magnitude(abs(x), y)

    def special() -> Number:
        is_whole = trunc(y).equals(y)
        is_odd = is_whole & trunc(y * 0.5).differs(y * 0.5)
        result = where(is_odd, flip_sign(magnitude, x), magnitude)
        result = where((x < 0) & isfinite(x) & ~is_whole, np.nan, result)
        return where(y.equals(0) | x.equals(1) | (x.equals(-1) & isinf(y)), 1, result)

    return patch(magnitude, is_abnormal(x) | ~isfinite(y), special)


@native("cbrt")
@inlined
def cbrt(x: Number) -> Number:
    guess = copysign(exp2(log2(abs(x)) * (1 / 3)), x)
    refined = fma(x / (guess * guess) - guess, 1 / 3, guess)  # One step of Newton's method.
    return where(isfinite(refined), refined, x)
