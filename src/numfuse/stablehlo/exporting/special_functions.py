"""The error function and the logarithm of the gamma function, which StableHLO lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numfuse.ops.elementwise.coefficients import ERF_NEAR, ERFC, GAMMALN, STIRLING
from numfuse.stablehlo.exporting.builder import Tensor, apply, full, where
from numfuse.stablehlo.exporting.real_functions import copysign, exp, isfinite, log, minimum, sin


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    highest = full(x.type, coefficients[-1])
    return functools.reduce(lambda total, lower: total * x + lower, coefficients[-2::-1], highest)


def _erfc(x: Tensor) -> Tensor:
    size = minimum(abs(x), 28)
    head = apply("floor", size * 64) * (1 / 64)  # Its square is exact.
    gaussian = exp(-head * head) * exp((head - size) * (head + size))
    ratio = size / (size + 3)
    series = 1 + ratio * _polynomial(2 * ratio - 1, ERFC[8 * x.dtype.itemsize])
    tail = gaussian * series / (2 * size + 1)
    return where(x < 0, 2 - tail, tail)


def _erf(x: Tensor) -> Tensor:
    near = x + x * _polynomial(x * x, ERF_NEAR[64])
    return where(abs(x) < 1, near, copysign(1 - _erfc(abs(x)), x))


def _gammaln_of_positive(x: Tensor) -> Tensor:
    """Stirling's series from 8 on. Below that, gamma(x + 1) = x gamma(x) leads into [1, 3]."""
    moved, product = x, full(x.type, 1)
    for _ in range(5):
        product = where(moved > 3, product * (moved - 1), product)
        moved = where(moved > 3, moved - 1, moved)
    offset = where(x < 1, x - 1, moved - 2)
    central = offset * where(x < 1, x, moved - 1) * _polynomial(offset, GAMMALN[64])
    series = _polynomial(1 / (x * x), STIRLING[64]) / x + (math.log(math.tau) / 2 - 0.5)
    stirling = (x - 0.5) * (log(x) - 1) + series
    return where(x >= 8, stirling, central + where(x < 1, -log(x), log(product)))


def _gammaln(narrow: Tensor) -> Tensor:
    x = narrow.convert(np.float64)
    size = abs(x)
    positive = _gammaln_of_positive(size)
    sine = sin(math.pi * abs(size - apply("round_nearest_even", size)))
    reflected = where(sine.equals(0), math.inf, -log(size * sine * (1 / math.pi)) - positive)
    found = where(x < -(2.0**-60), reflected, positive)
    return where(isfinite(x), found, x).convert(narrow.dtype)


SPECIAL: dict[str, Callable[..., Tensor]] = {"erf": _erf, "erfc": _erfc, "gammaln": _gammaln}
