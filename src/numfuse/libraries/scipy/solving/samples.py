"""The rules with fixed samples that do not compile from SciPy's own source."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from scipy import special

from numfuse.frontend.values.convert import traced
from numfuse.libraries.numpy.operands import FLOAT64, require_all, static
from numfuse.libraries.scipy.solving import calls
from numfuse.libraries.scipy.solving.calls import call


def fixed_quad(func: Any, a: Any, b: Any, args: Any, n: Any) -> Any:
    ends = [calls.numbers(one, "a limit", [0], "iuf") for one in (a, b)]
    is_wide = all(end.dtype.kind != "f" or end.dtype == FLOAT64 for end in ends)
    calls.require(is_wide, "a narrow float as a limit")  # SciPy's releases differ on these.
    nodes, weights = map(traced, special.roots_legendre(static(n)))
    message = "Gaussian quadrature is only available for finite limits."
    require_all(~np.isinf(ends[0]) & ~np.isinf(ends[1]), ValueError, message)
    values = call(func, (b - a) * (nodes + 1) / 2.0 + a, *args)
    return (b - a) / 2.0 * np.sum(call(operator.mul, weights, values), axis=-1), None


def romb(y: Any, dx: Any, axis: Any, show: Any) -> Any:
    """Trapezoid rules of ever finer steps, extrapolated to a step of zero."""
    calls.require(not calls.flag(show), "`show=True`")
    rows = np.moveaxis(calls.numbers(y, "y", kinds="iufc"), static(axis), 0)
    stride = static(call(len, rows)) - 1
    if stride < 1 or stride & (stride - 1):
        raise ValueError("Number of samples must be one plus a non-negative power of 2.")
    step = stride * calls.floats(dx, "dx")
    coarse = [(rows[0] + rows[-1]) / 2.0 * step]
    while stride > 1:
        fine = [0.5 * (coarse[0] + step * np.sum(rows[stride // 2 :: stride], axis=0))]
        for level, estimate in enumerate(coarse, 1):
            fine.append(fine[-1] + (fine[-1] - estimate) / (4**level - 1))
        coarse, stride, step = fine, stride // 2, step / 2.0
    return coarse[-1]
