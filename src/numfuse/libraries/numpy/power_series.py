"""Polynomials in two variables, where `c[i, j]` is the coefficient of `x**i * y**j`.

Capture follows the source of their relatives in `np.polynomial`. It cannot follow these two, which
NumPy wraps for `__array_function__`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from numfuse.frontend.values.convert import fit, result_like, scalar_or_array, traced
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import python_int
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.operands import inexact, operand, strong
from numfuse.ops.build import repeat

_MOST_UNROLLED_TERMS = 8  # In each variable.


def _horner(x: Any, c: Any, new_axes: int) -> Any:
    """Sums over the first axis of `c`. Its others come ahead of `new_axes` of those of `x`."""
    c = np.atleast_1d(inexact(c))[(..., *[None] * new_axes)]
    count, total = c.dims[0], c[-1] + x * 0
    if isinstance(count, int) and count <= _MOST_UNROLLED_TERMS:
        for power in reversed(range(count - 1)):
            total = c[power] + total * x
        return total

    def step(index: Value, so_far: Value) -> list[Value]:
        return [(c[python_int(count - 2 - index.dim)] + scalar_or_array(so_far) * x).value]

    return scalar_or_array(repeat(count - 1, [total.value], step)[0], [total])


@implements(polynomial.polyval2d)
def _polyval2d(x: Any, y: Any, c: Any) -> Any:
    x, y = strong(x), strong(y)
    y = result_like(fit(y.value, x.dims, "x, y are incompatible"), [y])
    return _horner(y, _horner(x, c, x.ndim), 0)


@implements(polynomial.polygrid2d)
def _polygrid2d(x: Any, y: Any, c: Any) -> Any:
    for points in (x, y):
        c = _horner(operand(points), c, traced(points).value.ndim)
    return c
