"""Elementary functions of complex numbers, with C99's branch cuts and special values.

The inverse functions and tanh use the formulas of Kahan's "Branch Cuts for Complex Elementary
Functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from numfuse.ops.elementwise.maths import basic, exponential, logarithm, trigonometric
from numfuse.ops.elementwise.maths.basic import at_least, at_most, floor, fma, trunc
from numfuse.ops.elementwise.maths.complex_arithmetic import (
    constant,
    divide,
    has_inf,
    is_zero,
    multiply,
)
from numfuse.ops.elementwise.maths.control import inlined, outlined, repeat
from numfuse.ops.elementwise.maths.exponential import LOG_OF_TWO
from numfuse.ops.elementwise.maths.floating import hypot
from numfuse.ops.elementwise.maths.number import Complex, Number, where, where_complex
from numfuse.ops.elementwise.maths.signs import copysign, flip_sign, isfinite, isinf, isnan
from numfuse.ops.elementwise.maths.trigonometric import sin_and_cos

_HUGE = 2.0**30  # Beside the square of this, one is lost in rounding.


@outlined
def _arctan2(y: Number, x: Number) -> Number:
    return trigonometric.arctan2(y, x)


def _is_huge(z: Complex) -> Number:
    return (abs(z.real) > _HUGE) | (abs(z.imag) > _HUGE)


@outlined
def sqrt(z: Complex) -> Complex:
    x, y = z
    # Scaling by a square keeps the sum below from overflowing or losing bits.
    root_scale = where(_is_huge(z), 2, x.lift(2.0**-x.fraction_bits))
    inverse = where(_is_huge(z), 0.25, x.lift(4.0**x.fraction_bits))
    a, b = abs(x) * inverse, y * inverse
    large = basic.sqrt(0.5 * (a + hypot(a, b))) * root_scale
    small = where(is_zero(z), 0, abs(y) / (2 * large))
    real, imag = where(x < 0, small, large), where(x < 0, large, small)
    return Complex(where(isinf(y), np.inf, real), copysign(where(isinf(y), np.inf, imag), y))


def _is_near_overflow(x: Number) -> Number:
    return x > x.bias * LOG_OF_TWO


@inlined
def exp(z: Complex) -> Complex:
    x, y = z
    sine, cosine = sin_and_cos(y)
    is_large = _is_near_overflow(x)
    first = exponential.exp(where(is_large, 0.5 * x, x))
    second = where(is_large, first, 1)
    result = Complex(first * cosine * second, where(y.equals(0), y, first * sine * second))
    limit = Complex(first, where(x > 0, np.nan, copysign(0, y)))
    return where_complex(isinf(x) & ~isfinite(y), limit, result)


def exp2(z: Complex) -> Complex:
    return exp(Complex(z.real * LOG_OF_TWO, z.imag * LOG_OF_TWO))


@outlined
def expm1(z: Complex) -> Complex:
    # NumPy's formula, and so its special values.
    x, y = z
    sine, cosine = sin_and_cos(y)
    half_sine = trigonometric.sin(0.5 * y)
    real = exponential.expm1(x) * cosine - 2 * half_sine * half_sine
    return Complex(real, exponential.exp(x) * sine)


@outlined
def _log_of_modulus(z: Complex) -> Number:
    x, y = abs(z.real), abs(z.imag)
    large, small = at_least(x, y), at_most(y, x)
    # Scaling keeps the modulus from overflowing, or losing bits as a subnormal.
    shift = where(large > _HUGE, 2, where(large < x.tiny, -x.fraction_bits, x.lift(0)))
    inverse = where(large > _HUGE, 0.25, where(large < x.tiny, 2.0**x.fraction_bits, x.lift(1)))
    far = fma(shift, LOG_OF_TWO, logarithm.log(hypot(x * inverse, y * inverse)))
    near = 0.5 * logarithm.log1p(fma(small, small, (large - 1) * (large + 1)))
    return where((large > 0.5) & (large < 2), near, far)


def log(z: Complex) -> Complex:
    return Complex(_log_of_modulus(z), _arctan2(z.imag, z.real))


def _log_in_base(base: float) -> Callable[[Complex], Complex]:
    return lambda z: Complex(*(part * (1 / math.log(base)) for part in log(z)))


log2, log10 = _log_in_base(2), _log_in_base(10)


def log1p(z: Complex) -> Complex:
    return log(Complex(z.real + 1, z.imag))  # As NumPy computes it.


def _hyperbolic_products(x: Number, sinh_factor: Number, cosh_factor: Number) -> list[Number]:
    """sinh(x) and cosh(x), each times a factor. A zero prevails over an infinity or NaN."""
    is_large = _is_near_overflow(abs(x))
    argument = where(is_large, 0.5 * x, x)
    sinh, cosh = exponential.sinh(argument), exponential.cosh(argument)
    rest = where(is_large, 2 * cosh, 1)
    products = []
    for function, factor in ((sinh, sinh_factor), (cosh, cosh_factor)):
        is_zero_product = function.equals(0) | factor.equals(0)
        zero = flip_sign(copysign(0, factor), function)
        products.append(where(is_zero_product, zero, function * factor * rest))
    return products


@outlined
def sinh(z: Complex) -> Complex:
    sine, cosine = sin_and_cos(z.imag)
    real, imag = _hyperbolic_products(z.real, cosine, sine)
    return Complex(where(isinf(z.real) & isnan(sine), z.real, real), imag)


@outlined
def cosh(z: Complex) -> Complex:
    sine, cosine = sin_and_cos(z.imag)
    imag, real = _hyperbolic_products(z.real, sine, cosine)
    return Complex(where(isinf(z.real) & isnan(sine), np.inf, real), imag)


@outlined
def tanh(z: Complex) -> Complex:
    x, y = z
    t, s = trigonometric.tan(y), exponential.sinh(x)
    secant_squared = fma(t, t, 1)
    divisor = fma(secant_squared * s, s, 1)
    real = secant_squared * basic.sqrt(fma(s, s, 1)) * s / divisor
    near = Complex(where(x.equals(0), x, real), where(y.equals(0), y, t / divisor))
    far = Complex(copysign(1, x), 4 * t / secant_squared * exponential.exp(-2 * abs(x)))
    result = where_complex((abs(x) > 20) & isfinite(y), far, near)
    return where_complex(isinf(x) & ~isfinite(y), Complex(far.real, copysign(0, y)), result)


def _roots_either_side(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))


@outlined
def _arcsin_height(z: Complex) -> Number:
    """The imaginary part of arcsin(z)."""
    minus, plus = _roots_either_side(z)
    near = logarithm.arcsinh(minus.real * plus.imag - minus.imag * plus.real)
    return copysign(where(_is_huge(z), _log_of_modulus(z) + LOG_OF_TWO, near), z.imag)


@outlined
def arcsin(z: Complex) -> Complex:
    minus, plus = _roots_either_side(z)
    run = where(_is_huge(z), abs(z.imag), minus.real * plus.real - minus.imag * plus.imag)
    return Complex(where(z.real.equals(0), z.real, _arctan2(z.real, run)), _arcsin_height(z))


@outlined
def arccos(z: Complex) -> Complex:
    minus, plus = _roots_either_side(z)
    angle = where(_is_huge(z), _arctan2(abs(z.imag), z.real), 2 * _arctan2(minus.real, plus.real))
    return Complex(where(z.real.equals(0), math.pi / 2, angle), -_arcsin_height(z))


def arccosh(z: Complex) -> Complex:
    angle, height = arccos(z)
    return Complex(abs(height), copysign(angle, z.imag))


@outlined
def arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    real = 0.25 * logarithm.log1p(4 * x / fma(y, y, (1 - x) * (1 - x)))
    at_pole = x.equals(1) & (abs(y) < 1 / _HUGE)  # There the square of y may underflow.
    real = where(at_pole, 0.5 * (LOG_OF_TWO - logarithm.log(abs(y))), real)
    imag = 0.5 * _arctan2(2 * y, fma(-y, y, (1 - x) * (1 + x)))
    half_size = hypot(0.5 * x, 0.5 * y)
    real = where(_is_huge(z), 0.25 * x / half_size / half_size, real)
    shortfall = where(isinf(half_size), 0, 0.25 * y / half_size / half_size)
    imag = where(_is_huge(z) & ~isnan(y), copysign(math.pi / 2, y) - shortfall, imag)
    return Complex(copysign(where(isinf(half_size) | x.equals(0), 0, real), z.real), imag)


def _rotated(odd_function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """f(i z) / i, which for an odd function is f with the parts exchanged before and after."""

    def rotated(z: Complex) -> Complex:
        imag, real = odd_function(Complex(z.imag, z.real))
        return Complex(real, imag)

    return rotated


sin, tan, arctan, arcsinh = map(_rotated, (sinh, tanh, arctanh, arcsin))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def _whole_power(base: Complex, n: Number) -> Complex:
    def step(*state: Number) -> list[Number]:
        product, square, rest = Complex(*state[:2]), Complex(*state[2:4]), state[4]
        half = floor(0.5 * rest)
        product = where_complex(rest > 2 * half, multiply(product, square), product)
        return [*product, *multiply(square, square), half]

    one = constant(n, 1)
    product = Complex(*repeat([*one, *base, abs(n)], lambda *state: state[4] > 0, step)[:2])
    product = where_complex(n < 0, divide(one, product), product)
    # NumPy does not start these from one, which would turn an infinite part into NaN.
    square = multiply(base, base)
    for exponent, result in enumerate([base, square, multiply(base, square)], start=1):
        product = where_complex(n.equals(exponent), result, product)
    return product


def _direction(z: Complex) -> Complex:
    """An infinite number brought in to the unit square, with zero for a part that is NaN."""
    units = (copysign(isinf(part).astype(part.dtype), part) for part in z)
    return Complex(*map(where, (has_inf(z) | isnan(part) for part in z), units, z))


def _multiply_as_c(a: Complex, b: Complex) -> Complex:
    """C's product is infinite if a factor is, though both its parts come out as NaN."""

    def infinite() -> list[Number]:
        return [np.inf * part for part in multiply(_direction(a), _direction(b))]

    product = multiply(a, b)
    is_lost = isnan(product.real) & isnan(product.imag) & (has_inf(a) | has_inf(b))
    return Complex(*is_lost.patch(product, infinite))


@outlined
def power(base: Complex, exponent: Complex) -> Complex:
    """Like NumPy, multiplies out whole exponents below 100."""
    n = exponent.real
    is_whole = exponent.imag.equals(0) & trunc(n).equals(n) & (abs(n) < 100)
    whole = _whole_power(base, where(is_whole, n, 0))
    result = Complex(*(~is_whole).patch(whole, lambda: exp(_multiply_as_c(exponent, log(base)))))
    of_zero = where(n > 0, 0, n.lift(np.nan))
    return where_complex(is_zero(base) & ~is_zero(exponent), Complex(of_zero, of_zero), result)
