"""NumPy's special functions, `np.i0` and `np.sinc`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import result_like, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import implements
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.libraries.numpy.operands import FLOAT64, inexact, strong
from numfuse.ops import build
from numfuse.ops.build import add, apply, divide, multiply, select
from numfuse.ops.elementwise.special import sinc_derivative
from numfuse.ops.slopes import differentiated_as, with_slopes

# I0 as a series in (x / 2)**2, and beyond _I0_SPLIT as exp(x) / sqrt(2 pi x) times one in 1 / x.
_I0_SPLIT = 20
_I0_NEAR = [1 / math.factorial(k) ** 2 for k in range(38)]
_I0_FAR = [math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(26)]


def series(coefficients: Sequence[float], x: Value) -> Value:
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
    near = series(_I0_NEAR, multiply(multiply(wide, wide), 0.25))
    factor = divide(series(_I0_FAR, divide(1, size)), apply("sqrt", multiply(size, 2 * math.pi)))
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
