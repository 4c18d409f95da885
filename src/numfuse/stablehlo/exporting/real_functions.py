"""NumPy's functions of float32 and float64, from the few that StableHLO has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from numfuse.ir.numpy_release import NUMPY
from numfuse.stablehlo.exporting.builder import Tensor, apply, clip, full, where

exp, expm1, log, log1p, sqrt, sin, cos, atan2, floor, maximum, minimum = (
    functools.partial(apply, name)
    for name in (
        *("exponential", "exponential_minus_one", "log", "log_plus_one", "sqrt"),
        *("sine", "cosine", "atan2", "floor", "maximum", "minimum"),
    )
)
LN2 = math.log(2)
_STANDARD = ("divide", "power", "cbrt", "ceil", "tan", "tanh")


def _bits(x: Tensor) -> Tensor:
    return x.bitcast(f"i{x.dtype.itemsize}")


def isnan(x: Tensor) -> Tensor:
    return x.differs(x)


def isinf(x: Tensor) -> Tensor:
    return abs(x).equals(math.inf)


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


def signbit(x: Tensor) -> Tensor:
    return _bits(x) < 0


def copysign(x: Tensor, sign: Tensor) -> Tensor:
    return where(signbit(sign), -abs(x), abs(x))


def _divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """As Python's, from the exact remainder."""
    rest = a % b
    is_opposed = rest.differs(0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b
    quotient = apply("round_nearest_even", where(is_opposed, quotient - 1, quotient))
    quotient = where(quotient.equals(0), copysign(quotient, a / b), quotient)
    rest = where(rest.equals(0), copysign(rest, b), where(is_opposed, rest + b, rest))
    return where(b.equals(0), a / b, quotient), rest


def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    bits, is_zero = _bits(x), (_bits(x) << 1).equals(0)
    moved = where(is_zero, 1, where((x < towards) ^ (bits < 0), bits + 1, bits - 1))
    stepped = moved.bitcast(x.dtype)
    stepped = where(is_zero, copysign(stepped, towards), stepped)
    unmoved = x if x.dtype == np.float16 and NUMPY < (2, 5) else towards
    stepped = where(x.equals(towards), unmoved, stepped)
    return where(isnan(x) | isnan(towards), math.nan, stepped)


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    info = np.finfo(x.dtype)
    is_small = abs(x) < float(info.smallest_normal)
    bits = _bits(where(is_small, x * 2.0**64, x))
    field, half = 2 * info.maxexp - 1, info.maxexp - 2
    exponent = (((bits >> info.nmant) & field) - half).convert(np.int32)
    mantissa = ((bits & ~(field << info.nmant)) | half << info.nmant).bitcast(x.dtype)
    is_plain = isfinite(x) & x.differs(0)
    return where(is_plain, mantissa, x), where(
        is_plain, where(is_small, exponent - 64, exponent), 0
    )


def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """The mantissa is scaled in two steps, of which only the second can round."""
    info, (mantissa, own) = np.finfo(x.dtype), frexp(x)
    limit = 2 * info.maxexp - 8
    total = clip(clip(exponent, -2 * limit, 2 * limit).convert(np.int32) + own, -limit, limit)
    for part in (total / 2, total - total / 2):
        field = (part + (info.maxexp - 1)).convert(f"i{x.dtype.itemsize}")
        mantissa = mantissa * (field << info.nmant).bitcast(x.dtype)
    return mantissa


def _log2(x: Tensor) -> Tensor:
    """Exact at the powers of two."""
    mantissa, exponent = frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    whole = where(is_low, exponent - 1, exponent).convert(x.dtype)
    return whole + log(where(is_low, mantissa + mantissa, mantissa)) * (1 / LN2)


def _log10(x: Tensor) -> Tensor:
    """Exact at the powers of ten, since programs count digits with it."""
    estimate = log(x) * math.log10(math.e)
    whole = apply("round_nearest_even", estimate)
    return where(apply("power", 10, whole).equals(x), whole, estimate)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaling by a power of two is exact, so whole numbers with a whole result give it."""
    largest, reach = maximum(abs(a), abs(b)), 2.0 ** (np.finfo(a.dtype).maxexp // 2 - 8)
    step = reach * 2.0 ** (np.finfo(a.dtype).maxexp // 8)
    scale = where(largest > reach, 1 / step, where(largest < 1 / reach, step, full(a.type, 1)))
    x, y = a * scale, b * scale
    return where(isinf(a) | isinf(b), math.inf, sqrt(x * x + y * y) / scale)


def _half_exp(x: Tensor) -> Tensor:
    """`exp(x) / 2`, which is finite for a little longer than `exp(x)`."""
    root = exp(0.5 * x)
    return (0.5 * root) * root


def sinh(x: Tensor) -> Tensor:
    grown = expm1(abs(x))
    return copysign(where(abs(x) < 40, 0.5 * (grown + grown / (grown + 1)), _half_exp(abs(x))), x)


def cosh(x: Tensor) -> Tensor:
    grown = exp(abs(x))
    return where(abs(x) < 40, 0.5 * grown + 0.5 / grown, _half_exp(abs(x)))


def arcsinh(x: Tensor) -> Tensor:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size < 2.0**28, near, log(size) + LN2), x)


def _arccosh(x: Tensor) -> Tensor:
    above = x - 1
    near = log1p(above + sqrt(above * above + 2 * above))
    return where(x < 1, math.nan, where(x < 2.0**28, near, log(x) + LN2))


def _cosine_of_arcsine(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


def _log_add_exp(scale: float, a: Tensor, b: Tensor) -> Tensor:
    gap = where(a.equals(b), 0, -abs(a - b))  # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(gap * scale)) * (1 / scale)


REAL: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(apply, name) for name in _STANDARD},
    **dict.fromkeys(("conjugate", "real"), lambda x: x),
    "imag": lambda x: full(x.type),
    "negative": Tensor.__neg__,
    "absolute": Tensor.__abs__,
    "sign": lambda x: where(x.equals(0), 0, apply("sign", x)),
    "reciprocal": lambda x: 1 / x,
    "fmod": Tensor.__mod__,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmax": lambda a, b: where((a >= b) | isnan(b), a, b),
    "fmin": lambda a, b: where((a <= b) | isnan(b), a, b),
    "floor": floor,
    "trunc": lambda x: copysign(floor(abs(x)), x),
    "rint": functools.partial(apply, "round_nearest_even"),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": isfinite,
    "signbit": signbit,
    "copysign": copysign,
    "nextafter": nextafter,
    "frexp_mantissa": lambda x: frexp(x)[0],
    "frexp_exponent": lambda x: frexp(x)[1],
    "ldexp": ldexp,
    "sqrt": sqrt,
    "hypot": hypot,
    "exp": exp,
    "exp2": lambda x: apply("power", 2, x),
    "expm1": expm1,
    "log": log,
    "log2": _log2,
    "log10": _log10,
    "log1p": log1p,
    "logaddexp": functools.partial(_log_add_exp, 1.0),
    "logaddexp2": functools.partial(_log_add_exp, LN2),
    "sin": sin,
    "cos": cos,
    "arcsin": lambda x: atan2(x, _cosine_of_arcsine(x)),
    "arccos": lambda x: atan2(_cosine_of_arcsine(x), x),
    "arctan": lambda x: atan2(x, 1),
    "arctan2": atan2,
    "sinh": sinh,
    "cosh": cosh,
    "arcsinh": arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x),
}
