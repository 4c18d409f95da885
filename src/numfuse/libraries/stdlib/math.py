"""The `math` and `cmath` modules, which raise where NumPy would give NaN or infinity."""

from __future__ import annotations

import cmath
import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import python_scalar, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import Traced
from numfuse.frontend.values.wide_ints import Unchecked, Wide
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType, kind_of
from numfuse.libraries.numpy import formulas, python_ints
from numfuse.libraries.numpy.conversions import only_element, whole_number
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, UINT64, example, folded
from numfuse.libraries.numpy.python_numbers import (
    forbid,
    power_faults,
    real_power,
    require_in_range,
)
from numfuse.libraries.numpy.reductions import product, reduced
from numfuse.libraries.numpy.special_functions import series
from numfuse.libraries.numpy.wide_arithmetic import deferring
from numfuse.ops import build
from numfuse.ops.build import add, apply, divide, multiply, repeat, select, subtract
from numfuse.ops.elementwise.special import digamma
from numfuse.ops.indexing import Gather
from numfuse.ops.slopes import differentiated_as, with_slopes

_Formula = Callable[..., Any]
_LARGEST_FACTORIAL, _LARGEST_FINITE_FACTORIAL = 20, 170
# Stirling's series for log gamma, in 1 / x**2: the Bernoulli number B(2k) over 2k (2k - 1).
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
_STIRLING_FROM = 12
_EXACT_FACTORIALS = 23


def _argument(item: Any, dtype: DType) -> Value:
    if isinstance(item, Wide | Unchecked) or not isinstance(item, Traced):
        return value_of(item, dtype)
    value = only_element(item)
    return whole_number(value) if dtype == INDEX else build.cast(value, dtype)


def _check_types(function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
    """Raise the TypeError that the real function would."""
    with contextlib.suppress(ValueError, ArithmeticError):
        function(*example(args), **{name: example(item) for name, item in keywords.items()})


def _lowers(function: Callable[..., Any], dtype: DType = FLOAT64) -> Callable[[_Formula], _Formula]:
    """Register a formula that takes each argument as a value of `dtype`."""

    def register(formula: _Formula) -> _Formula:
        @implements(function)
        def lowering(*args: Any, **keywords: Any) -> Any:
            _check_types(function, *args, **keywords)
            named = {name: _argument(item, dtype) for name, item in keywords.items()}
            result = formula(*(_argument(item, dtype) for item in args), **named)
            if isinstance(result, tuple):
                return tuple(map(python_scalar, result))
            return python_scalar(result)

        return formula

    return register


def _outside_domain(fault: Value) -> None:
    forbid(fault, ValueError, "math domain error")


def _magnitude(x: Value) -> Value:
    return apply("absolute", x)


def _is_pole(x: Value) -> Value:
    return build.all_of(apply("less_equal", x, 0), apply("equal", apply("floor", x), x))


# Where each function raises ValueError.
_FAULTS: dict[str, Callable[[Value], Value]] = {
    **dict.fromkeys(("log", "log2", "log10"), lambda x: folded("less_equal", x, 0)),
    **dict.fromkeys(("sin", "cos", "tan"), lambda x: apply("isinf", x)),
    **dict.fromkeys(("arcsin", "arccos"), lambda x: apply("greater", _magnitude(x), 1)),
    "sqrt": lambda x: apply("less", x, 0),
    "log1p": lambda x: apply("less_equal", x, -1),
    "arccosh": lambda x: apply("less", x, 1),
    "arctanh": lambda x: apply("greater_equal", _magnitude(x), 1),
    "gammaln": lambda x: build.all_of(_is_pole(x), apply("isfinite", x)),
}
_OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh", "gammaln")
_INVERSES = {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_SHARED = ("sqrt", "exp", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_PREDICATES = ("isnan", "isinf", "isfinite")
_REAL_ONLY = ("exp2", "expm1", "log2", "log1p", "cbrt", "erf", "erfc", "copysign")
_RENAMED = {"fabs": "absolute", "atan2": "arctan2", "lgamma": "gammaln"}


def _real(name: str, *operands: Value) -> Value:
    if name in _FAULTS:
        _outside_domain(_FAULTS[name](*operands))
    result = apply(name, *operands)
    if name == "gammaln":
        result = select(apply("isinf", *operands), math.inf, result)
    return require_in_range(result, *operands) if name in _OVERFLOWING else result


def _complex(name: str, z: Value) -> Value:
    result = apply(name, z)
    if name in _PREDICATES or name == "sqrt":
        return result
    _outside_domain(build.all_of(apply("isnan", result), apply("isinf", z), apply("equal", z, z)))
    if name in _OVERFLOWING or name in ("sin", "cos"):
        return require_in_range(result, z)
    _outside_domain(build.all_of(apply("isinf", result), folded("isfinite", z)))
    return result


for _name in (*_SHARED, *_PREDICATES, *_INVERSES):
    _lowers(getattr(math, _name))(functools.partial(_real, _INVERSES.get(_name, _name)))
    _formula = functools.partial(_complex, _INVERSES.get(_name, _name))
    _lowers(getattr(cmath, _name), COMPLEX128)(_formula)
for _name in (*_REAL_ONLY, *_RENAMED):
    _lowers(getattr(math, _name))(functools.partial(_real, _RENAMED.get(_name, _name)))
_lowers(math.degrees)(formulas.formula_of(np.degrees))
_lowers(math.radians)(formulas.formula_of(np.radians))
_lowers(math.modf)(formulas.formula_of(np.modf))


def _logarithm(
    function: Callable[[str, Value], Value], x: Value, base: Value | None = None
) -> Value:
    result = function("log", x)
    if base is None:
        return result
    divisor = function("log", base)
    forbid(folded("equal", base, 1), ZeroDivisionError, "float division by zero")
    return divide(result, divisor)


_lowers(math.log)(functools.partial(_logarithm, _real))
_lowers(cmath.log, COMPLEX128)(functools.partial(_logarithm, _complex))


def _rounding(function: Callable[[Any], int], item: Any, /) -> Any:
    _check_types(function, item)
    value = only_element(item)
    if kind_of(value.dtype) == "f":
        value = apply(function.__name__, value)
    return python_scalar(whole_number(value))


for _function in (math.floor, math.ceil, math.trunc):
    implements(_function)(functools.partial(_rounding, _function))


@_lowers(math.pow)
def _pow(base: Value, exponent: Value) -> Value:
    _outside_domain(build.any_of(*power_faults(base, exponent)))
    return real_power(base, exponent)


@_lowers(math.fmod)
def _fmod(x: Value, y: Value) -> Value:
    is_undefined = build.any_of(folded("isinf", x), folded("equal", y, 0))
    _outside_domain(build.all_of(is_undefined, apply("equal", x, x), apply("equal", y, y)))
    return apply("fmod", x, y)


@_lowers(math.remainder)
def _remainder(x: Value, y: Value) -> Value:
    size = _magnitude(y)
    rest = _magnitude(_fmod(x, y))
    beyond = subtract(size, rest)
    is_odd = apply("greater_equal", apply("fmod", _magnitude(x), add(size, size)), size)
    goes_up = select(apply("equal", rest, beyond), is_odd, apply("greater", rest, beyond))
    result = multiply(apply("copysign", 1.0, x), select(goes_up, apply("negative", beyond), rest))
    return with_slopes(
        result,
        [x, y],
        lambda *_: build.constant(1.0),
        lambda x, y, result: apply("rint", divide(subtract(result, x), y)),
    )


@_lowers(math.hypot)
def _hypot(*coordinates: Value) -> Value:
    if len(coordinates) == 1:
        return _magnitude(*coordinates)
    return functools.reduce(functools.partial(apply, "hypot"), coordinates)


@implements(math.dist)
def _dist(p: Any, q: Any, /) -> Any:
    first, second = ([_argument(item, FLOAT64) for item in point] for point in (p, q))
    if len(first) != len(second):
        raise ValueError("both points must have the same number of dimensions")
    return python_scalar(_hypot(*map(subtract, first, second))) if first else 0.0


@_lowers(math.frexp)
def _frexp(x: Value) -> tuple[Value, Value]:
    return apply("frexp_mantissa", x), whole_number(apply("frexp_exponent", x))


@implements(math.ldexp)
def _ldexp(x: Any, exponent: Any, /) -> Any:
    _check_types(math.ldexp, x, exponent)
    value = _argument(x, FLOAT64)
    return python_scalar(require_in_range(apply("ldexp", value, _argument(exponent, INDEX)), value))


@_lowers(math.nextafter)
def _nextafter(x: Value, toward: Value, steps: Value | None = None) -> Value:
    if steps is not None:
        raise Unlowered
    return apply("nextafter", x, toward)


@_lowers(math.ulp)
def _ulp(x: Value) -> Value:
    size = _magnitude(x)
    above = subtract(apply("nextafter", size, math.inf), size)
    below = subtract(size, apply("nextafter", size, 0.0))
    return select(apply("isfinite", above), above, below)


def _isclose(
    a: Value, b: Value, rel_tol: Value | None = None, abs_tol: Value | None = None
) -> Value:
    relative = build.constant(1e-9) if rel_tol is None else folded("real", rel_tol)
    absolute = build.constant(0.0) if abs_tol is None else folded("real", abs_tol)
    is_negative = build.any_of(folded("less", relative, 0), folded("less", absolute, 0))
    forbid(is_negative, ValueError, "tolerances must be non-negative")
    larger = apply("maximum", _magnitude(a), _magnitude(b))
    allowed = apply("fmax", multiply(relative, larger), absolute)
    is_near = apply("less_equal", _magnitude(subtract(a, b)), allowed)
    return build.any_of(apply("equal", a, b), build.all_of(is_near, apply("isfinite", larger)))


_lowers(math.isclose)(_isclose)
_lowers(cmath.isclose, COMPLEX128)(_isclose)


@_lowers(cmath.phase, COMPLEX128)
def _phase(z: Value) -> Value:
    return apply("arctan2", apply("imag", z), apply("real", z))


@_lowers(cmath.polar, COMPLEX128)
def _polar(z: Value) -> tuple[Value, Value]:
    return require_in_range(_magnitude(z), z), _phase(z)


@_lowers(cmath.rect)
def _rect(radius: Value, angle: Value) -> Value:
    _outside_domain(build.all_of(apply("isinf", angle), apply("greater", _magnitude(radius), 0)))
    x, y = (multiply(radius, apply(name, angle)) for name in ("cos", "sin"))
    on_axis = multiply(apply("copysign", 1.0, radius), angle)
    point = apply("complex", x, select(apply("equal", angle, 0), on_axis, y))
    is_origin = build.all_of(apply("equal", radius, 0), apply("isnan", x))
    return differentiated_as(select(is_origin, 0, point), lambda: apply("complex", x, y))


@_lowers(math.gcd, INDEX)
def _gcd(*numbers: Value) -> Value:
    return python_ints.absolute(functools.reduce(functools.partial(apply, "gcd"), numbers))


@_lowers(math.lcm, INDEX)
def _lcm(*numbers: Value) -> Value:
    def pair(a: Value, b: Value) -> Value:
        return python_ints.checked("multiply", apply("floor_divide", a, apply("gcd", a, b)), b)

    return python_ints.absolute(functools.reduce(pair, numbers))


@_lowers(math.isqrt, INDEX)
def _isqrt(n: Value) -> Value:
    python_ints.require_nonnegative(n, "isqrt() argument must be nonnegative")
    # Rounding can carry the float root up to the next whole number, but never below the answer.
    root = build.cast(apply("sqrt", build.cast(n, FLOAT64)), UINT64)
    is_over = apply("greater", multiply(root, root), build.cast(n, UINT64))
    return subtract(build.cast(root, INDEX), build.cast(is_over, INDEX))


@implements(math.factorial)
def _factorial(item: Any, /) -> Any:
    """One that is only converted to a float, as in a series, need not fit in 64 bits."""
    _check_types(math.factorial, item)
    n = _argument(item, INDEX)
    python_ints.require_nonnegative(n, "factorial() not defined for negative values")

    def listed(largest: int, dtype: DType) -> Value:
        python_ints.require_fits(build.at_most(n.dim, largest))
        table = [dtype.type(math.factorial(k)) for k in range(largest + 1)]
        return Gather()(build.constant(table, dtype), apply("minimum", n, largest))

    whole, checks = deferring(lambda: listed(_LARGEST_FACTORIAL, INDEX))
    return Unchecked(whole, checks, rounded=lambda: listed(_LARGEST_FINITE_FACTORIAL, FLOAT64))


def _selections(n: Value, k: Value, is_ordered: bool) -> Value:
    python_ints.require_nonnegative(n, "n must be a non-negative integer")
    python_ints.require_nonnegative(k, "k must be a non-negative integer")
    steps = k if is_ordered else apply("minimum", k, subtract(n, k))

    def step(index: Value, count: Value, overflows: Value) -> list[Value]:
        factor = subtract(n, index)
        if not is_ordered:  # Divide first, so that only a result too large can overflow.
            common = apply("gcd", count, add(index, 1))
            count = apply("floor_divide", count, common)
            factor = apply("floor_divide", factor, apply("floor_divide", add(index, 1), common))
        overflows = build.any_of(overflows, apply("multiply_overflows", count, factor))
        return [multiply(count, factor), overflows]

    # Each step at least doubles the count, so 64 are enough to see it overflow.
    start = [build.dim_value(1), build.constant(False)]
    count, overflows = repeat(apply("minimum", steps, 64).dim, start, step)
    is_possible = apply("less_equal", k, n)
    python_ints.require_fits(apply("invert", build.all_of(is_possible, overflows)))
    return select(is_possible, count, 0)


_lowers(math.comb, INDEX)(functools.partial(_selections, is_ordered=False))
_lowers(math.perm, INDEX)(lambda n, k=None: _selections(n, k or n, is_ordered=True))


@implements(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    if not isinstance(items, Traced) or not items.ndim or items.dims[0] == 0:
        return functools.reduce(operator.mul, items, start)
    dtype = np.result_type(example(start), items.dtype)
    if kind_of(dtype) not in "fc":
        return start * np.prod(items, axis=0, dtype=dtype)
    if np.ndim(start):
        return functools.reduce(operator.mul, items, start)
    first = None if type(start) in (int, float) and start == 1 else value_of(start, dtype)
    total = product(build.cast(items.value, dtype), [0], first, rounds_each_step=True)
    return reduced(total, items, [0], keepdims=False)


def _gamma_of_positive(x: Value) -> Value:
    is_small = apply("less", x, _STIRLING_FROM)
    shift = select(is_small, _STIRLING_FROM, build.constant(0.0))
    z = apply("minimum", add(x, shift), 200.0)  # Anything beyond overflows anyway.
    # Shifting rounds `x`. The slope of log gamma is nearly log(z), which makes up for that.
    lost = select(is_small, multiply(subtract(x, subtract(z, shift)), apply("log", z)), 0.0)
    correction = add(divide(series(_STIRLING, divide(1, multiply(z, z))), z), lost)
    half_power = apply("power", z, subtract(multiply(z, 0.5), 0.25))
    factor = multiply(apply("exp", correction), math.sqrt(2 * math.pi))
    result = multiply(multiply(divide(half_power, apply("exp", z)), factor), half_power)
    rising = functools.reduce(multiply, (add(x, k) for k in range(_STIRLING_FROM)))
    return select(is_small, divide(result, rising), result)


@_lowers(math.gamma)
def _gamma(x: Value) -> Value:
    _outside_domain(_is_pole(x))
    positive = _gamma_of_positive(apply("absolute", x))
    nearest = apply("rint", x)
    sine = apply("sin", multiply(subtract(x, nearest), math.pi))
    sine = select(apply("equal", apply("fmod", nearest, 2), 0), sine, apply("negative", sine))
    reflected = divide(divide(-math.pi, sine), multiply(x, positive))
    table = build.constant([float(math.factorial(k)) for k in range(_EXACT_FACTORIALS)])
    listed = apply("fmin", apply("fmax", nearest, 1), _EXACT_FACTORIALS)
    factorial = Gather()(table, subtract(build.cast(listed, INDEX), 1))
    result = select(apply("less", x, 0), reflected, positive)
    result = require_in_range(select(apply("equal", x, listed), factorial, result), x)
    return with_slopes(result, [x], lambda x, y: multiply(y, digamma(x)))
