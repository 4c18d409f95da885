"""Functions of float64 that IREE lacks, or expands into formulas that lose digits."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from numfuse.stablehlo.exporting.builder import Tensor, apply, clip, full, where
from numfuse.stablehlo.exporting.real_functions import (
    copysign,
    exp,
    floor,
    frexp,
    isfinite,
    isinf,
    ldexp,
    log,
    signbit,
)

_Pair = tuple[Tensor, Tensor]  # An unevaluated sum, whose second term is tiny.
# The first has few enough bits for its products with exponents to be exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")


def _expm1(x: Tensor) -> Tensor:
    """Kahan's way: the logarithm undoes the rounding of `exp`."""
    grown = exp(x)
    near = where(grown.equals(1), x, (grown - 1) * (x / log(grown)))
    return where(abs(x) < 0.7, near, grown - 1)


def _log1p(x: Tensor) -> Tensor:
    total = 1 + x
    return where(total.equals(1) | x.equals(math.inf), x, log(total) * (x / (total - 1)))


def _cbrt(x: Tensor) -> Tensor:
    root = copysign(exp(log(abs(x)) / 3), x)
    return where(isfinite(x) & x.differs(0), root - (root - x / (root * root)) / 3, x)


def _sum(a: Tensor, b: Tensor) -> _Pair:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _halves(x: Tensor) -> _Pair:
    high = (x.bitcast(np.int64) & -(2**27)).bitcast(np.float64)
    return high, x - high


def _product(a: Tensor, b: Tensor) -> _Pair:
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    high, low = _sum(a_high * b_high, a_high * b_low + a_low * b_high)
    return high, low + a_low * b_low


def _logarithm(x: Tensor) -> _Pair:
    """To about 60 bits, from `log(m) = 2 atanh(s)` with `s = (m - 1) / (m + 1)`."""
    mantissa, exponent = frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    mantissa = where(is_low, mantissa + mantissa, mantissa)
    whole = where(is_low, exponent - 1, exponent).convert(np.float64)
    above = mantissa - 1
    ratio = above / (above + 2)
    high, low = _product(ratio, above)
    error = (((above - 2 * ratio) - high) - low) / (above + 2)
    square = ratio * ratio
    series = square * (2 / 25)
    for power in range(23, 1, -2):
        series = square * (series + 2 / power)
    high, low = _sum(whole * _LN2_HIGH, 2 * ratio)
    return _sum(high, low + (ratio * series + 2 * error * (1 + square) + whole * _LN2_LOW))


def _power(x: Tensor, y: Tensor) -> Tensor:
    """As C's `pow`. Extra digits make a result such as `10.0 ** 3` exact."""
    size, bounded = abs(x), clip(y, -(2.0**70), 2.0**70)
    log_high, log_low = _logarithm(size)
    high, low = _product(bounded, log_high)
    twos = apply("round_nearest_even", clip(high, -1500, 1500) / math.log(2))
    rest, error = _sum(high - twos * _LN2_HIGH, (low + bounded * log_low) - twos * _LN2_LOW)
    grown = exp(rest)
    result = ldexp(grown + grown * error, twos.convert(np.int32))
    is_extreme = (abs(high) > 1400) | size.equals(0) | isinf(size)
    result = where(is_extreme, where((size > 1) ^ (y < 0), math.inf, full(x.type)), result)
    is_whole = floor(y).equals(y)
    is_odd = is_whole & (2 * floor(0.5 * y)).differs(y)
    result = where(signbit(x) & is_odd, -result, result)
    is_undefined = ((x < 0) & isfinite(x) & ~is_whole) | x.differs(x) | y.differs(y)
    return where(x.equals(1) | y.equals(0), 1, where(is_undefined, math.nan, result))


# By the name of StableHLO's operation.
IN_DOUBLE: dict[str, Callable[..., Tensor]] = {
    "exponential_minus_one": _expm1,
    "log_plus_one": _log1p,
    "cbrt": _cbrt,
    "power": _power,
}
