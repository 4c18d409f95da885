"""Special functions from NumPy, `math` and `scipy.special`."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import INDEX
from numfuse.numpy_api.choices import common_dtype
from numfuse.numpy_api.operands import (
    FLOAT64,
    converted,
    inexact,
    operand,
    some_axes,
    static,
    strong,
)
from numfuse.numpy_api.python_math import is_pole, lowers, outside_domain
from numfuse.numpy_api.python_numbers import require_in_range
from numfuse.numpy_api.ufuncs import call_ufunc
from numfuse.ops import build
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.indexing import Gather
from numfuse.ops.markers import StopGradient
from numfuse.ops.rules.special import decay, digamma, logistic, sinc_derivative
from numfuse.ops.rules.tools import scale
from numfuse.ops.slopes import differentiated_as, with_slopes
from numfuse.tracing.broadcasting import broadcast_together
from numfuse.tracing.convert import result_like, scalar_or_array, value_of
from numfuse.tracing.dispatch import Unlowered, implements, implements_once_imported

_SCIPY = "scipy.special"

# I0 as a series in (x / 2)**2, and beyond _I0_SPLIT as exp(x) / sqrt(2 pi x) times one in 1 / x.
_I0_SPLIT = 20
_I0_NEAR = [1 / math.factorial(k) ** 2 for k in range(38)]
_I0_FAR = [math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(26)]
# Stirling's series for log gamma, in 1 / x**2: the Bernoulli number B(2k) over 2k (2k - 1).
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
_STIRLING_FROM = 12
_EXACT_FACTORIALS = 23


def _series(coefficients: Sequence[float], x: Value) -> Value:
    total = build.full(x.shape, coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = add(multiply(total, x), coefficient)
    return total


@implements(np.i0)
def _i0(x: Any) -> Any:
    source = inexact(x)
    if source.dtype.kind == "c":
        raise TypeError("i0 not supported for complex values")
    wide = value_of(source, FLOAT64)
    size = apply("absolute", wide)
    near = _series(_I0_NEAR, multiply(multiply(wide, wide), 0.25))
    factor = divide(_series(_I0_FAR, divide(1, size)), apply("sqrt", multiply(size, 2 * math.pi)))
    root = apply("exp", multiply(size, 0.5))
    far = multiply(multiply(root, factor), root)
    chosen = smooth = select(apply("less", size, _I0_SPLIT), near, far)
    if NUMPY < (2, 6):  # NumPy overflows as soon as `exp` does.
        overflows = apply("greater", size, math.log(np.finfo(source.dtype).max))
        chosen = select(overflows, math.inf, chosen)
    chosen = select(apply("isinf", size), math.inf if NUMPY >= (2, 6) else math.nan, chosen)
    chosen = differentiated_as(chosen, lambda: smooth)
    return result_like(build.cast(chosen, source.dtype), [source])


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = math.pi * strong(x)
    plain: Any = np.where(angle == 0, 1, np.sin(angle) / angle)
    operands = [value_of(angle, plain.dtype)]
    value = with_slopes(plain.value, operands, lambda x, _: sinc_derivative(1, x))
    return scalar_or_array(value, [plain])


def _gamma_of_positive(x: Value) -> Value:
    is_small = apply("less", x, _STIRLING_FROM)
    shift = select(is_small, _STIRLING_FROM, build.constant(0.0))
    z = apply("minimum", add(x, shift), 200.0)  # Anything beyond overflows anyway.
    # Shifting rounds `x`. The slope of log gamma is nearly log(z), which makes up for that.
    lost = select(is_small, multiply(subtract(x, subtract(z, shift)), apply("log", z)), 0.0)
    correction = add(divide(_series(_STIRLING, divide(1, multiply(z, z))), z), lost)
    half_power = apply("power", z, subtract(multiply(z, 0.5), 0.25))
    factor = multiply(apply("exp", correction), math.sqrt(2 * math.pi))
    result = multiply(multiply(divide(half_power, apply("exp", z)), factor), half_power)
    rising = functools.reduce(multiply, (add(x, k) for k in range(_STIRLING_FROM)))
    return select(is_small, divide(result, rising), result)


@lowers(math.gamma)
def _gamma(x: Value) -> Value:
    outside_domain(is_pole(x))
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


def _ndtr(x: Value) -> Value:
    # The tail magnifies the rounding of its argument, so float32 is too narrow.
    tail = apply("erfc", multiply(build.cast(x, FLOAT64), -math.sqrt(0.5)))
    return multiply(tail, 0.5)


def _log_expit(x: Value) -> Value:
    return subtract(select(apply("less", x, 0), x, -0.0), apply("log1p", decay(x)))


def _logit(p: Value) -> Value:
    rest = subtract(1, p)
    central = apply("log1p", divide(subtract(add(p, p), 1), rest))
    return select(apply("less", p, 0.25), apply("log", divide(p, rest)), central)


def _times_logarithm(name: str, x: Value, y: Value) -> Value:
    vanishes = build.all_of(apply("equal", x, 0), apply("equal", y, y))
    logarithm = apply(name, y)
    product = multiply(x, logarithm)

    def model() -> Value:
        # Where a probability has underflowed, an infinite slope would make its logit's NaN.
        is_flat = build.all_of(vanishes, apply("invert", apply("isfinite", logarithm)))
        return select(is_flat, 0, product)

    return differentiated_as(select(vanishes, 0, product), model)


def _entr(x: Value) -> Value:
    return select(apply("less", x, 0), -math.inf, _times_logarithm("log", apply("negative", x), x))


_UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(apply, name) for name in ("erf", "erfc")},
    "gammaln": lambda x: select(apply("isinf", x), x, apply("gammaln", x)),
    "ndtr": _ndtr,
    "expit": logistic,
    "log_expit": _log_expit,
    "logit": _logit,
    "xlogy": functools.partial(_times_logarithm, "log"),
    "xlog1py": functools.partial(_times_logarithm, "log1p"),
    "entr": _entr,
}


def _scipy_ufunc(name: str, /, *args: Any, **keywords: Any) -> Any:
    def formula(*values: Value) -> Value:
        if values[0].dtype.kind == "c":
            raise Unlowered
        return _UFUNCS[name](*values)

    return call_ufunc(getattr(sys.modules[_SCIPY], name), formula, *args, **keywords)


for _name in _UFUNCS:
    implements_once_imported(_SCIPY, _name)(functools.partial(_scipy_ufunc, _name))


def _shift(peak: Any) -> Any:
    """What to subtract to keep `exp` in range. It cancels, so it needs no derivative."""
    finite: Any = np.where(np.isfinite(peak), peak, 0)
    return result_like(StopGradient()(finite.value), [finite])


@implements_once_imported(_SCIPY, "logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    dtype = common_dtype(*(operand(item) for item in (a, b, 1.0) if item is not None))
    if dtype.kind == "c":
        raise Unlowered
    exponents = np.atleast_1d(converted(a, dtype))
    b = None if b is None else converted(b, dtype)
    counted = exponents if b is None else np.where(b == 0, -math.inf, exponents)
    peak = _shift(np.max(counted, axis, keepdims=True, initial=-math.inf))
    terms = np.exp(exponents - peak)
    if b is not None:  # A zero weight silences an infinite term, and still has a slope.
        weights, powers = broadcast_together([b.value, terms.value])
        terms = result_like(scale(weights, powers), [terms, b])
    total = np.sum(terms, axis, keepdims=True)
    results = (
        [np.log(abs(total)) + peak, np.sign(total)]
        if static(return_sign)
        else [np.log(total) + peak]
    )
    if not static(keepdims):
        axes = some_axes(axis, total.ndim)
        results = [np.squeeze(result, axes)[()] for result in results]
    return tuple(results) if results[1:] else results[0]


@implements_once_imported(_SCIPY, "softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    source = strong(x)
    terms = np.exp(source - np.max(source, axis, keepdims=True))
    return terms / np.sum(terms, axis, keepdims=True)


@implements_once_imported(_SCIPY, "log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    source = strong(x)
    shifted = source - _shift(np.max(source, axis, keepdims=True))
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
