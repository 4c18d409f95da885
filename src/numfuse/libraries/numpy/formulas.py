"""Each ufunc on values that already have its loop's dtypes and one shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, arithmetic_dtype, is_bfloat16
from numfuse.libraries.numpy.operands import FLOAT16, UINT64
from numfuse.ops import build
from numfuse.ops.build import apply, divide, multiply, select
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.slopes import differentiated_as, with_slopes

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}


def _logical(name: str, *operands: Value) -> Value:
    return apply(name, *(build.cast(operand, BOOL) for operand in operands))


def _compare(name: str, left: Value, right: Value) -> Value:
    if left.dtype == right.dtype:
        return apply(name, left, right)
    # int64 against uint64: a negative number is less than every unsigned one.
    signed, sample = (left, (-1, 0)) if left.dtype == INDEX else (right, (0, -1))
    unsigned = apply(name, build.cast(left, UINT64), build.cast(right, UINT64))
    return select(apply("less", signed, 0), bool(getattr(np, name)(*sample)), unsigned)


def _scaled(numerator: float, denominator: float, x: Value) -> Value:
    wide = build.cast(x, arithmetic_dtype(x.dtype))
    factor = wide.dtype.type(numerator) / wide.dtype.type(denominator)
    return build.cast(multiply(wide, factor), x.dtype)


def _heaviside(x: Value, at_zero: Value) -> Value:
    step = select(apply("isnan", x), x, build.cast(apply("greater", x, 0), x.dtype))
    return select(apply("equal", x, 0), at_zero, step)


def _modf(x: Value) -> tuple[Value, Value]:
    whole = apply("trunc", x)
    rest = select(apply("isinf", x), 0, build.subtract(x, whole))
    return differentiated_as(apply("copysign", rest, x), lambda: rest), whole


def _lcm(a: Value, b: Value) -> Value:
    # In unsigned arithmetic, as NumPy does it, so that the most negative number has a magnitude.
    unsigned = np.dtype(f"u{a.dtype.itemsize}")
    left, right = (build.cast(apply("absolute", x), unsigned) for x in (a, b))
    reduced = apply("floor_divide", left, apply("gcd", left, right))
    return build.cast(multiply(reduced, right), a.dtype)


def _nextafter(x: Value, toward: Value) -> Value:
    if not is_bfloat16(x.dtype):
        return apply("nextafter", x, toward)
    # A step in float32 would be rounded away, so it is taken on the bits.
    bits, target = (Bitcast(np.dtype(np.uint16))(item) for item in (x, toward))
    is_outward = apply("equal", apply("less", x, toward), apply("greater", x, 0))
    stepped = select(is_outward, build.add(bits, 1), build.subtract(bits, 1))
    smallest = apply("bitwise_or", apply("bitwise_and", target, 0x8000), 1)
    moved = Bitcast(x.dtype)(select(apply("equal", x, 0), smallest, stepped))
    is_nan = build.any_of(apply("isnan", x), apply("isnan", toward))
    moved = select(is_nan, math.nan, select(apply("equal", x, toward), toward, moved))
    return differentiated_as(moved, lambda: x)


def _spacing(x: Value) -> Value:
    upward = build.full(x.shape, math.inf, x.dtype)
    # Only for float16 is the step always upward. Otherwise it leads away from zero.
    toward = upward if x.dtype == FLOAT16 else select(apply("less", x, 0), -math.inf, upward)
    return build.subtract(_nextafter(x, toward), x)


def _root(x: Value) -> Value:
    """`pow(x, 0.5)`, which differs from `sqrt` at -0.0 and minus infinity."""
    return select(apply("equal", x, -math.inf), math.inf, build.add(apply("sqrt", x), 0.0))


def _root_cubed(x: Value) -> Value:
    value = multiply(apply("absolute", x), _root(x))
    return with_slopes(value, [x], lambda x, _: multiply(_root(x), 1.5))


def _square(x: Value) -> Value:
    return multiply(x, x)


# Each with the kinds of dtype for which it is within rounding of `power`, at every input.
_CONSTANT_POWERS: dict[complex, tuple[str, Callable[[Value], Value]]] = {
    0: ("iuf", lambda x: build.full(x.shape, 1, x.dtype)),
    1: ("iuf", lambda x: x),
    2: ("iufc", _square),
    3: ("iuf", lambda x: multiply(_square(x), x)),
    4: ("iuf", lambda x: _square(_square(x))),
    -1: ("f", lambda x: divide(1, x)),
    -2: ("f", lambda x: _square(divide(1, x))),
    0.5: ("f", _root),
    1.5: ("f", _root_cubed),
    -0.5: ("f", lambda x: divide(1, _root(x))),
    -1.5: ("f", lambda x: divide(divide(1, _root(x)), apply("absolute", x))),
}


def power(base: Value, exponent: Value) -> Value:
    """C's `pow`, with cheaper arithmetic for the usual constant exponents."""
    known = build.known(exponent)
    if known is not None and not known.ndim and known.item() in _CONSTANT_POWERS:
        kinds, formula = _CONSTANT_POWERS[known.item()]
        if base.dtype.kind in kinds:  # Not bfloat16, which would be rounded at each step.
            return formula(base)
    return apply("power", base, exponent)


_COMPOSITES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_compare, name) for name in COMPARISONS},
    **{name: functools.partial(_logical, bitwise) for name, bitwise in LOGICAL.items()},
    **dict.fromkeys(("deg2rad", "radians"), functools.partial(_scaled, math.pi, 180)),
    **dict.fromkeys(("rad2deg", "degrees"), functools.partial(_scaled, 180, math.pi)),
    "logical_not": functools.partial(_logical, "invert"),
    "positive": lambda x: x,
    "square": _square,
    "fabs": functools.partial(apply, "absolute"),
    "power": power,
    "float_power": power,
    "heaviside": _heaviside,
    "divmod": lambda a, b: (apply("floor_divide", a, b), apply("remainder", a, b)),
    "modf": _modf,
    "frexp": lambda x: (apply("frexp_mantissa", x), apply("frexp_exponent", x)),
    "ldexp": lambda x, exponent: apply("ldexp", x, build.cast(exponent, INDEX)),
    "lcm": _lcm,
    "nextafter": _nextafter,
    "spacing": _spacing,
}


def formula_of(ufunc: np.ufunc) -> Callable[..., Any]:
    """A function from values to a value, or to a tuple if the ufunc has several results."""
    return _COMPOSITES.get(ufunc.__name__) or functools.partial(apply, ufunc.__name__)
