"""NumPy's functions of integers and truth values, with every case that StableHLO leaves open."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from numfuse.stablehlo.exporting.arrays import any_true, repeat_while
from numfuse.stablehlo.exporting.builder import Tensor, apply, floor_divide, full, where


def _unsigned(x: Tensor) -> Tensor:
    return x.bitcast(f"u{x.dtype.itemsize}")


def _magnitude(x: Tensor) -> Tensor:
    return abs(x) if x.kind == "i" else x


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.kind == "i":
        return floor_divide(a, b)
    return where(b.equals(0), 0, a / where(b.equals(0), 1, b))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    return a % where(b.equals(0) | b.equals(-1) if a.kind == "i" else b.equals(0), 1, b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    def square(total: Tensor, base: Tensor, bits: Tensor) -> list[Tensor]:
        return [where((bits & 1).equals(1), total * base, total), base * base, bits >> 1]

    state = full(base.type, 1), base, apply("maximum", exponent, 0)
    return repeat_while(lambda *now: any_true(now[2].differs(0)), square, *state)[0]


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    def step(a: Tensor, b: Tensor) -> list[Tensor]:
        return [where(b.equals(0), a, b), _fmod(a, b)]

    state = _unsigned(_magnitude(a)), _unsigned(_magnitude(b))
    return repeat_while(lambda _, b: any_true(b.differs(0)), step, *state)[0].bitcast(a.dtype)


def _shift(name: str, x: Tensor, count: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    is_short = _unsigned(count) < width
    if name == "shift_right_logical" and x.kind == "i":
        return apply("shift_right_arithmetic", x, where(is_short, count, width - 1))
    return where(is_short, apply(name, x, count), 0)


def _reciprocal(x: Tensor) -> Tensor:
    with np.errstate(all="ignore"):  # NumPy converts 1.0 / 0 to the dtype.
        at_zero = np.reciprocal(np.zeros(1, x.dtype)).item()
    return where(x.equals(0), at_zero, where(_magnitude(x).equals(1), x, 0))


def _multiply_overflows(a: Tensor, b: Tensor) -> Tensor:
    """A product that has wrapped round is wrong by 2**64 or more, far beyond any rounding."""
    error = a.convert(np.float64) * b.convert(np.float64) - (a * b).convert(np.float64)
    return abs(error) > 2.0**63


INTEGER: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "conjugate", "real"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: x.differs(x)),
    "isfinite": lambda x: x.equals(x),
    "imag": lambda x: full(x.type),
    "fmax": functools.partial(apply, "maximum"),
    "fmin": functools.partial(apply, "minimum"),
    "negative": lambda x: 0 - x,
    "absolute": _magnitude,
    "sign": lambda x: apply("sign", x) if x.kind == "i" else x.differs(0).convert(x.dtype),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    "gcd": _gcd,
    "reciprocal": _reciprocal,
    "bitwise_and": Tensor.__and__,
    "bitwise_or": Tensor.__or__,
    "bitwise_xor": Tensor.__xor__,
    "invert": Tensor.__invert__,
    "left_shift": functools.partial(_shift, "shift_left"),
    "right_shift": functools.partial(_shift, "shift_right_logical"),
    "bitwise_count": lambda x: apply("popcnt", _magnitude(x)).convert(np.uint8),
    "add_overflows": lambda a, b: (((a + b) ^ a) & ((a + b) ^ b)) < 0,
    "subtract_overflows": lambda a, b: ((a ^ b) & ((a - b) ^ a)) < 0,
    "multiply_overflows": _multiply_overflows,
}

BOOLEAN: dict[str, Callable[..., Tensor]] = {
    **INTEGER,
    **dict.fromkeys(("add", "maximum", "fmax"), Tensor.__or__),
    **dict.fromkeys(("multiply", "minimum", "fmin"), Tensor.__and__),
}
