"""The error functions and the logarithm of the gamma function, as in scipy.special."""

from __future__ import annotations

import math

import numpy as np

from numfuse.ops.elementwise.maths import coefficients
from numfuse.ops.elementwise.maths.basic import at_most, clamp, fma, polynomial, rint, sqrt, trunc
from numfuse.ops.elementwise.maths.control import inlined, outlined, patch, repeat
from numfuse.ops.elementwise.maths.exponential import exp, exp_of_sum
from numfuse.ops.elementwise.maths.extended import exact_product
from numfuse.ops.elementwise.maths.logarithm import log
from numfuse.ops.elementwise.maths.number import Number, where
from numfuse.ops.elementwise.maths.signs import copysign, isfinite
from numfuse.ops.elementwise.maths.trigonometric import sin

# sqrt(pi) x erfcx(x) tends to this series in 1 / (2 x**2), whose terms are double factorials.
_ERFCX_FAR = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(8)]


@inlined
def erf(x: Number) -> Number:
    if x.width == 32 and not x.has("rsqrt"):
        # One formula covers the line. It never exceeds one, and reaches it as the ratio grows,
        # unless a compiler turns the quotient into a product with a reciprocal root.
        x = clamp(x, -5, 5)
        ratio = fma(x, polynomial(x * x, coefficients.ERF_RATIO[32]), x)
        return ratio / sqrt(fma(ratio, ratio, 1))
    a = at_most(abs(x), 6)
    near = fma(x, polynomial(a * a, coefficients.ERF_NEAR[64]), x)
    far = 1 - exp(fma(-a, a, polynomial(a - 1, coefficients.ERF_FAR[64])))
    return where(a < 1, near, copysign(far, x))


def _exp_of_product(a: Number, b: Number) -> Number:
    """exp(a b) for a = ±b, without the error of rounding the product, which exp would magnify."""
    if not a.has("exponential"):
        return exp_of_sum(*exact_product(a, b))
    a_head, b_head = (trunc(factor * 64) * (1 / 64) for factor in (a, b))  # Their product is exact.
    return exp(a_head * b_head) * exp((a - a_head) * (b + b_head))


@inlined
def erfc(x: Number) -> Number:
    a = at_most(abs(x), 28)
    gaussian = _exp_of_product(-a, a)
    u = a / (a + 3)
    tail = fma(gaussian, u * polynomial(fma(u, 2, -1), coefficients.ERFC[x.width]), gaussian) / fma(
        a, 2, 1
    )
    return where(x < 0, 2 - tail, tail)


@inlined
def erfcx(x: Number) -> Number:
    """exp(x**2) erfc(x). The fit for erfc serves until that underflows, and a series after."""
    a = abs(x)
    u = a / (a + 3)
    near = fma(u, polynomial(fma(u, 2, -1), coefficients.ERFC[x.width]), 1) / fma(a, 2, 1)
    far = polynomial(0.5 / (a * a), _ERFCX_FAR) * (1 / math.sqrt(math.pi)) / a
    positive = where(a < (9 if x.width == 32 else 26), near, far)
    bounded = at_most(a, 28)
    return patch(positive, x < 0, lambda: 2 * _exp_of_product(bounded, bounded) - positive)


def _gammaln_of_positive(x: Number) -> Number:
    # Below 8, gamma(x + 1) = x gamma(x) moves the argument into [1, 3].
    is_large = x >= 8
    moved, product = repeat(
        [where(is_large, 2, x), x.lift(1)],
        lambda moved, product: moved > 3,
        lambda moved, product: [moved - 1, product * (moved - 1)],
        most=5,
    )
    is_small = x < 1
    logarithm = log(where(is_small | is_large, x, product))
    t = where(is_small, x - 1, moved - 2)
    central = t * where(is_small, x, moved - 1) * polynomial(t, coefficients.GAMMALN[64])
    inverse = 1 / x
    series = fma(
        inverse,
        polynomial(inverse * inverse, coefficients.STIRLING[64]),
        math.log(math.tau) / 2 - 0.5,
    )
    stirling = fma(x - 0.5, logarithm - 1, series)
    return where(is_large, stirling, central + where(is_small, -logarithm, logarithm))


@outlined
def gammaln(x: Number) -> Number:
    """Below -2, where there are zeros, the error is small beside the terms that cancel there."""
    if x.width == 32:
        return gammaln(x.astype(np.float64)).astype(np.float32)
    a = abs(x)
    positive = _gammaln_of_positive(a)

    def reflected() -> Number:
        sine = sin(math.pi * abs(a - rint(a)))
        return where(sine.equals(0), np.inf, -log(a * sine * (1 / math.pi)) - positive)

    # Close to zero the reflection would underflow, and the function is even to within rounding.
    return where(isfinite(x), patch(positive, x < -(2.0**-60), reflected), x)
