"""Circular functions and their inverses."""

from __future__ import annotations

import math

from numfuse.ops.elementwise.maths.basic import at_most, fma, polynomial, sqrt
from numfuse.ops.elementwise.maths.coefficients import ARCSIN, ARCTAN, COS, COT, SIN
from numfuse.ops.elementwise.maths.control import inlined, native
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign, flip_sign, signbit


def _is_odd(quadrant: Number) -> Number:
    return signbit(quadrant << quadrant.width - 1)


def sine_in_quadrant(r: Number, quadrant: Number) -> Number:
    """sin(r + quadrant pi / 2). Using both polynomials makes the peaks exactly one."""
    square = r * r
    sine = r * polynomial(square, [1, *SIN[r.width]])
    cosine = polynomial(square, [1, *COS[r.width]])
    return flip_sign(where(_is_odd(quadrant), cosine, sine), quadrant << r.width - 2)


@native("sine")
@inlined
def sin(x: Number) -> Number:
    return sine_in_quadrant(*x.reduce_angle())


@native("cosine")
@inlined
def cos(x: Number) -> Number:
    r, quadrant = x.reduce_angle()
    return sine_in_quadrant(r, quadrant + 1)


@inlined
def sin_and_cos(x: Number) -> tuple[Number, Number]:
    if x.has("sine"):
        return sin(x), cos(x)
    r, quadrant = x.reduce_angle()
    return sine_in_quadrant(r, quadrant), sine_in_quadrant(r, quadrant + 1)


@native("tan")
@inlined
def tan(x: Number) -> Number:
    r, quadrant = x.reduce_angle()
    r_cot_r = polynomial(r * r, [1, *COT[x.width]])
    is_odd = _is_odd(quadrant)
    return where(is_odd, -r_cot_r, r) / where(is_odd, r, r_cot_r)


def _folded_arcsin(x: Number) -> tuple[Number, Number]:
    """Whether |x| is small; then arcsin(|x|) if it is, and arccos(|x|) / 2 if it is not."""
    a = abs(x)
    is_small = a < 0.5
    square = at_most(a * a, fma(a, -0.5, 0.5))
    root = where(is_small, a, sqrt(square))
    return is_small, fma(root * square, polynomial(square, ARCSIN[x.width]), root)


@inlined
def arcsin(x: Number) -> Number:
    if x.has("atan2"):
        return arctan2(x, sqrt((1 - x) * (1 + x)))
    is_small, angle = _folded_arcsin(x)
    return copysign(where(is_small, angle, fma(angle, -2, math.pi / 2)), x)


@inlined
def arccos(x: Number) -> Number:
    if x.has("atan2"):
        return arctan2(sqrt((1 - x) * (1 + x)), x)
    is_small, angle = _folded_arcsin(x)
    far = where(signbit(x), fma(angle, -2, math.pi), 2 * angle)
    return where(is_small, math.pi / 2 - flip_sign(angle, x), far)


def _arctan_of_ratio(t: Number, is_inverted: Number) -> Number:
    square = t * t
    angle = fma(t * square, polynomial(square, ARCTAN[t.width]), t)
    return where(is_inverted, math.pi / 2 - angle, angle)


@inlined
def arctan(x: Number) -> Number:
    if x.has("atan2"):
        return arctan2(x, x.lift(1))
    a = abs(x)
    return copysign(_arctan_of_ratio(at_most(a, 1 / a), a > 1), x)


@native("atan2")
@inlined
def arctan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = where(is_steep, run, rise) / where(is_steep, rise, run)
    ratio = where(rise.equals(run), where(rise > 0, 1, rise), ratio)  # Two zeros or infinities.
    angle = _arctan_of_ratio(ratio, is_steep)
    return copysign(where(signbit(x), math.pi - angle, angle), y)
