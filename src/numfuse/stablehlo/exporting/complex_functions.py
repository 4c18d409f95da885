"""NumPy's functions of complex numbers, on their real and imaginary parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from numfuse.ir.numpy_release import NUMPY
from numfuse.stablehlo.exporting import real_functions as real
from numfuse.stablehlo.exporting.arrays import any_true, repeat_while
from numfuse.stablehlo.exporting.builder import Tensor, apply, full, simple, where
from numfuse.stablehlo.exporting.real_functions import (
    LN2,
    atan2,
    copysign,
    cos,
    hypot,
    isfinite,
    isinf,
    isnan,
    sin,
)

Pair: TypeAlias = tuple[Tensor, Tensor]


def parts(z: Tensor) -> Pair:
    type = z.type.with_dtype(np.dtype(z.dtype.char.lower()))
    return simple("real", [z], type), simple("imag", [z], type)


def joined(x: Tensor, y: Tensor) -> Tensor:
    return simple("complex", [x, y], x.type.with_dtype(np.dtype(x.dtype.char.upper())))


def _choose(condition: Tensor, if_true: Pair, if_false: Pair) -> Pair:
    return where(condition, if_true[0], if_false[0]), where(condition, if_true[1], if_false[1])


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """A product that is zero if `x` is, even for a factor that is not finite."""
    return where(x.equals(0), where(factor < 0, -x, x), factor * x)


def _multiply(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    return a * c - b * d, a * d + b * c


def _multiply_as_c(*factors: Tensor) -> Pair:
    """C's product is infinite if a factor is, though both its parts come out as NaN."""
    x, y = _multiply(*factors)
    directions = []
    for pair in (factors[:2], factors[2:]):
        is_infinite = isinf(pair[0]) | isinf(pair[1])
        for part in pair:
            unit = copysign(isinf(part).convert(part.dtype), part)
            directions.append(where(is_infinite | isnan(part), unit, part))
    is_lost = isnan(x) & isnan(y) & functools.reduce(Tensor.__or__, map(isinf, factors))
    u, v = _multiply(*directions)
    return _choose(is_lost, (math.inf * u, math.inf * v), (x, y))


def _divide(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    """Smith's method."""
    is_flat = abs(c) >= abs(d)
    large, small = _choose(is_flat, (c, d), (d, c))
    ratio = small / large
    scale = 1 / (large + small * ratio)
    x, y = _choose(is_flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    return _choose(c.equals(0) & d.equals(0), (a / abs(c), b / abs(c)), (x * scale, y * scale))


def _sqrt(x: Tensor, y: Tensor) -> Pair:
    is_huge = real.maximum(abs(x), abs(y)) > float(np.finfo(x.dtype).max) / 4
    small_x, small_y = _choose(is_huge, (0.25 * x, 0.25 * y), (x, y))
    root = real.sqrt(0.5 * (abs(small_x) + hypot(small_x, small_y)))
    root = where(isinf(y), math.inf, where(is_huge, root + root, root))
    other = where(isinf(y), math.inf, where(root.equals(0), 0, abs(y) / (root + root)))
    u, v = _choose(x < 0, (other, root), (root, other))
    return u, copysign(v, y)


def _exp(x: Tensor, y: Tensor) -> Pair:
    is_large = x > 80  # The product may be finite where `exp(x)` is not.
    first = real.exp(where(is_large, 0.5 * x, x))
    second = where(is_large, first, 1)
    u, v = first * cos(y) * second, _times(second, _times(first, sin(y)))
    return _choose(isinf(x) & ~isfinite(y), (first, where(x < 0, 0, v)), (u, v))


def _log(x: Tensor, y: Tensor) -> Pair:
    large, small = real.maximum(abs(x), abs(y)), real.minimum(abs(x), abs(y))
    near_one = 0.5 * real.log1p((large - 1) * (large + 1) + small * small)
    is_huge = large > 2.0**100
    size = hypot(*_choose(is_huge, (0.5 * x, 0.5 * y), (x, y)))
    far = where(is_huge, real.log(size) + LN2, real.log(size))
    return where((large > 0.5) & (large < 2), near_one, far), atan2(y, x)


def _scaled_log(factor: float) -> Callable[..., Pair]:
    return lambda x, y: (_log(x, y)[0] * factor, _log(x, y)[1] * factor)


def _expm1(x: Tensor, y: Tensor) -> Pair:
    half = sin(0.5 * y)
    return real.expm1(x) * cos(y) - 2 * half * half, real.exp(x) * sin(y)


def _reciprocal(x: Tensor, y: Tensor) -> Pair:
    at_zero = (1 / abs(x) if NUMPY >= (2, 6) else x / y, x / y)
    return _choose(x.equals(0) & y.equals(0), at_zero, _divide(full(x.type, 1), full(x.type), x, y))


def _power(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    """NumPy multiplies out whole exponents below 100."""

    def square(bits: Tensor, is_first: Tensor, *numbers: Tensor) -> list[Tensor]:
        total, base, is_odd = (numbers[0], numbers[1]), (numbers[2], numbers[3]), (bits & 1) > 0
        total = _choose(is_odd, _choose(is_first, base, _multiply(*total, *base)), total)
        return [bits >> 1, is_first & ~is_odd, *total, *_multiply(*base, *base)]

    one = full(a.type, 1), full(a.type, 0)
    is_whole = d.equals(0) & c.equals(real.floor(c)) & (abs(c) < 100)
    skips_one = is_whole & (c > 0) & (c < 4)  # A product with 1 turns an infinite part into NaN.
    state = where(is_whole, abs(c), 0).convert(np.int32), skips_one, *one, a, b
    x, y = repeat_while(lambda bits, *_: any_true(bits > 0), square, *state)[2:4]
    result = _choose(c < 0, _divide(*one, x, y), (x, y))
    result = _choose(is_whole, result, _exp(*_multiply_as_c(*_log(a, b), c, d)))
    at_zero = where(c > 0, one[1], math.nan)
    result = _choose(a.equals(0) & b.equals(0), (at_zero, at_zero), result)
    return _choose(c.equals(0) & d.equals(0), one, result)


def _sinh(x: Tensor, y: Tensor) -> Pair:
    u = where(isinf(x) & ~isfinite(y), math.inf, _times(cos(y), real.sinh(x)))
    return u, _times(real.cosh(x), sin(y))


def _cosh(x: Tensor, y: Tensor) -> Pair:
    u = where(isinf(x) & ~isfinite(y), math.inf, real.cosh(x) * cos(y))
    return u, where(x.equals(0), _times(sin(y), x), _times(real.sinh(x), sin(y)))


def _tanh(x: Tensor, y: Tensor) -> Pair:
    """Kahan's formula, as are those of the inverse functions."""
    tangent, sinh = apply("tan", y), real.sinh(x)
    secant = 1 + tangent * tangent
    divisor = 1 + secant * sinh * sinh
    near = _times(secant * real.cosh(x) / divisor, sinh), _times(1 / divisor, tangent)
    fading = where(isinf(x) & ~isfinite(y), 0, 4 * sin(y) * cos(y) * real.exp(-2 * abs(x)))
    is_far = (abs(x) > 20) & (isinf(x) | isfinite(y))
    return _choose(is_far, (copysign(full(x.type, 1), x), fading), near)


def _far_from_zero(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Whether 1 is nothing beside the square, and the logarithm of twice the magnitude."""
    return (abs(x) > 2.0**30) | (abs(y) > 2.0**30), _log(x, y)[0] + LN2


def _arcsin(x: Tensor, y: Tensor) -> Pair:
    (a, b), (c, d), (is_far, size) = _sqrt(1 - x, -y), _sqrt(1 + x, y), _far_from_zero(x, y)
    u = where(x.equals(0), x, atan2(x, where(is_far, abs(y), a * c - b * d)))
    return u, copysign(where(is_far, size, real.arcsinh(a * d - b * c)), y)


def _arccos(x: Tensor, y: Tensor) -> Pair:
    angle = 2 * atan2(_sqrt(1 - x, -y)[0], _sqrt(1 + x, y)[0])
    angle = where(_far_from_zero(x, y)[0], atan2(abs(y), x), angle)
    return where(x.equals(0), math.pi / 2, angle), -_arcsin(x, y)[1]


def _arccosh(x: Tensor, y: Tensor) -> Pair:
    angle, size = _arccos(x, y)
    return abs(size), copysign(angle, y)


def _arctanh(x: Tensor, y: Tensor) -> Pair:
    size, is_far = abs(x), _far_from_zero(x, y)[0]
    u = 0.25 * real.log1p(4 * size / ((1 - size) * (1 - size) + y * y))
    u = where(size.equals(1) & (abs(y) < 2.0**-30), 0.5 * (LN2 - real.log(abs(y))), u)
    v = 0.5 * atan2(2 * y, (1 - size) * (1 + size) - y * y)
    distance = hypot(0.5 * x, 0.5 * y)
    u = where(is_far, (0.25 * size / distance) / distance, u)
    v = where(is_far & ~isnan(y), copysign(full(y.type, math.pi / 2), y), v)
    return copysign(where(isinf(distance) | x.equals(0), 0, u), x), v


def _turned(function: Callable[..., Pair]) -> Callable[..., Pair]:
    """`f(iz) / i`, for an odd function that commutes with conjugation."""
    return lambda x, y: function(y, x)[::-1]


def _sign(x: Tensor, y: Tensor) -> Pair:
    size, one = hypot(x, y), full(x.type, 1)
    unit = where(isinf(x), copysign(one, x), 0), where(isinf(y), copysign(one, y), 0)
    u, v = _choose(isinf(x) ^ isinf(y), unit, (x / size, y / size))
    return where(size.equals(0), 0, u), where(size.equals(0), 0, v)


def _ordered(compare: Callable[[Tensor, Tensor], Tensor], is_less: bool) -> Callable[..., Tensor]:
    def ordered(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
        by_real = (a < c if is_less else a > c) & ~isnan(b) & ~isnan(d)
        return by_real | (a.equals(c) & compare(b, d))

    return ordered


def _extreme(is_least: bool, keeps_nan: bool) -> Callable[..., Pair]:
    wins = _ordered(Tensor.__le__ if is_least else Tensor.__ge__, is_least)

    def extreme(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
        has_nan = isnan(a) | isnan(b) if keeps_nan else isnan(c) | isnan(d)
        return _choose(has_nan | wins(a, b, c, d), (a, b), (c, d))

    return extreme


# Each takes the parts of its operands in turn.
COMPLEX: dict[str, Callable[..., Tensor | Pair]] = {
    "real": lambda x, y: x,
    "imag": lambda x, y: y,
    "conjugate": lambda x, y: (x, -y),
    "negative": lambda x, y: (-x, -y),
    "absolute": hypot,
    "sign": _sign,
    "rint": lambda x, y: (real.REAL["rint"](x), real.REAL["rint"](y)),
    "isnan": lambda x, y: isnan(x) | isnan(y),
    "isinf": lambda x, y: isinf(x) | isinf(y),
    "isfinite": lambda x, y: isfinite(x) & isfinite(y),
    "less": _ordered(Tensor.__lt__, True),
    "less_equal": _ordered(Tensor.__le__, True),
    "greater": _ordered(Tensor.__gt__, False),
    "greater_equal": _ordered(Tensor.__ge__, False),
    "maximum": _extreme(False, True),
    "minimum": _extreme(True, True),
    "fmax": _extreme(False, False),
    "fmin": _extreme(True, False),
    "multiply": _multiply,
    "divide": _divide,
    "reciprocal": _reciprocal,
    "power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda x, y: _exp(x * LN2, y * LN2),
    "expm1": _expm1,
    "log": _log,
    "log2": _scaled_log(1 / LN2),
    "log10": _scaled_log(math.log10(math.e)),
    "log1p": lambda x, y: (real.log(hypot(x + 1, y)), atan2(y, x + 1)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _turned(_tanh),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": _turned(_arctanh),
    "arcsinh": _turned(_arcsin),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
