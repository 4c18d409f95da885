"""Arithmetic and ordering of complex numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from numfuse.ir.numpy_release import NUMPY
from numfuse.ops.elementwise.maths.basic import fma
from numfuse.ops.elementwise.maths.control import inlined
from numfuse.ops.elementwise.maths.floating import hypot
from numfuse.ops.elementwise.maths.number import Complex, Formula, Number, where, where_complex
from numfuse.ops.elementwise.maths.signs import copysign, isfinite, isinf, isnan


def constant(model: Number, value: complex) -> Complex:
    return Complex(model.lift(value.real), model.lift(value.imag))


def by_parts(formula: Formula) -> Formula:
    """The formula of the real parts, and of the imaginary parts."""
    return lambda *operands: Complex(*map(formula, *operands))


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def multiply(a: Complex, b: Complex) -> Complex:
    # NumPy's vector loop fuses the same two products.
    real = fma(a.real, b.real, -(a.imag * b.imag))
    return Complex(real, fma(a.real, b.imag, a.imag * b.real))


def multiply_add(a: Complex, b: Complex, c: Complex) -> Complex:
    real = fma(a.real, b.real, fma(-a.imag, b.imag, c.real))
    return Complex(real, fma(a.real, b.imag, fma(a.imag, b.real, c.imag)))


def _larger_part_first(z: Complex) -> tuple[Number, Number, Number]:
    is_wide = abs(z.real) >= abs(z.imag)
    return is_wide, where(is_wide, z.real, z.imag), where(is_wide, z.imag, z.real)


@inlined
def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method, which NumPy uses too."""
    is_wide, large, small = _larger_part_first(b)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = where(is_wide, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = where(is_wide, a.imag - a.real * ratio, a.imag * ratio - a.real)
    by_zero = Complex(a.real * np.inf, a.imag * np.inf)
    return where_complex(is_zero(b), by_zero, Complex(real * scale, imag * scale))


@inlined
def reciprocal(z: Complex) -> Complex:
    is_wide, large, small = _larger_part_first(z)
    ratio = small / large
    divisor = large + small * ratio
    real = where(is_wide, 1, ratio) / divisor
    real = where(is_zero(z), np.inf, real) if NUMPY >= (2, 6) else real
    return Complex(real, -where(is_wide, ratio, 1) / divisor)


def absolute(z: Complex) -> Number:
    return hypot(z.real, z.imag)


@inlined
def sign(z: Complex) -> Complex:
    size = absolute(z)
    wide, tall = isinf(z.real), isinf(z.imag)
    real = where(wide, copysign(1, z.real), 0)
    imag = where(wide, 0, copysign(1, z.imag))
    result = where_complex(isinf(size), Complex(real, imag), Complex(z.real / size, z.imag / size))
    result = where_complex(wide & tall, constant(size, complex(np.nan, np.nan)), result)
    return where_complex(size.equals(0), constant(size, 0), result)


def is_zero(z: Complex) -> Number:
    return z.real.equals(0) & z.imag.equals(0)


def has_nan(z: Complex) -> Number:
    return isnan(z.real) | isnan(z.imag)


def has_inf(z: Complex) -> Number:
    return isinf(z.real) | isinf(z.imag)


def is_finite(z: Complex) -> Number:
    return isfinite(z.real) & isfinite(z.imag)


def equal(a: Complex, b: Complex) -> Number:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


def _precedes(a: Complex, b: Complex, relation: Callable[[Number, Number], Number]) -> Number:
    """Lexicographic order, in which a NaN anywhere makes the answer false."""
    by_real = (a.real < b.real) & ~(isnan(a.imag) | isnan(b.imag))
    return by_real | (a.real.equals(b.real) & relation(a.imag, b.imag))


def less(a: Complex, b: Complex) -> Number:
    return _precedes(a, b, operator.lt)


def less_equal(a: Complex, b: Complex) -> Number:
    return _precedes(a, b, operator.le)


def maximum(a: Complex, b: Complex) -> Complex:
    return where_complex(has_nan(a) | less_equal(b, a), a, b)


def minimum(a: Complex, b: Complex) -> Complex:
    return where_complex(has_nan(a) | less_equal(a, b), a, b)


def fmax(a: Complex, b: Complex) -> Complex:
    return where_complex(has_nan(b) | less_equal(b, a), a, b)


def fmin(a: Complex, b: Complex) -> Complex:
    return where_complex(has_nan(b) | less_equal(a, b), a, b)
