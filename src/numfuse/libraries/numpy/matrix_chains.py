"""Products of many matrices, and the array API's names in `np.linalg` for other products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.values.convert import asarray, equal, require, result_like
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.linear_systems import inverse
from numfuse.libraries.numpy.matrix_operands import one_matrix, square, stack_of_squares
from numfuse.libraries.numpy.operands import one_axis
from numfuse.libraries.numpy.products import product
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.factorisations.matrices import identity_like

_TYPICAL_SIZE = 1000  # Stands for a run-time size when the order of a chain is chosen.


def _by_squaring(a: TracedArray, n: Dim) -> TracedArray:
    """For a run-time `n` that is not negative. No factor is the identity: `0 * inf` is NaN."""
    base = square(a.value)

    def step(position: Value, found: Value) -> list[Value]:
        squared = product(found, found, a.dtype)
        is_set = build.apply("right_shift", n, build.subtract(steps - 1, position))
        is_set = build.cast(build.apply("bitwise_and", is_set, 1), BOOL)
        return [*build.branch(is_set, lambda: [product(squared, base, a.dtype)], lambda: [squared])]

    steps = dims.maximum(build.bit_length(build.dim_value(n)).dim - 1, 0)
    (power,) = repeat(steps, [base], step)
    return fresh(build.select(equal(n, 0), identity_like(base), power), layout_known=False)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    a, n = stack_of_squares(a), as_size(n)
    if not isinstance(n, int):
        return regions.branch(
            build.at_most(0, n),
            lambda: regions.branch(equal(n, 1), lambda: a, lambda: _by_squaring(a, n)),
            lambda: _by_squaring(inverse(a), -n),
        )
    if n == 0:
        return result_like(identity_like(square(a.value)), [a])
    power, found = inverse(a) if n < 0 else a, None
    for position in range(abs(n).bit_length()):
        power = power @ power if position else power
        if abs(n) >> position & 1:
            found = power if found is None else found @ power
    return found


def _chain(factors: Sequence[Any], out: Any) -> Any:
    """Multiplies in the order that takes the fewest operations."""
    edges = [*(factor.dims[0] for factor in factors), factors[-1].dims[1]]
    sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in edges]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The cost of `factors[start:stop]`, and where to cut it."""
        ends = sizes[start] * sizes[stop]
        cuts = range(start + 1, stop)
        costs = ((best(start, at)[0] + best(at, stop)[0] + ends * sizes[at], at) for at in cuts)
        return min(costs, default=(0, start))

    def multiply(start: int, stop: int, out: Any = None) -> Any:
        if stop == start + 1:
            return factors[start]
        _, cut = best(start, stop)
        return np.dot(multiply(start, cut), multiply(cut, stop), out=out)

    return multiply(0, len(factors), out)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any, *, out: Any = None) -> Any:
    factors = list(map(asarray, arrays))
    if len(factors) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(factors) == 2:
        return np.dot(factors[0], factors[1], out=out)
    first, *middle, last = factors
    ends = first[None] if first.ndim == 1 else first, last[:, None] if last.ndim == 1 else last
    found = _chain(list(map(one_matrix, (ends[0], *middle, ends[1]))), out)
    if first.ndim == last.ndim == 1:
        return found[0, 0]
    return found.ravel() if 1 in (first.ndim, last.ndim) else found


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Any:
    x1, x2 = asarray(x1), asarray(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError("Input arrays must be one-dimensional")
    return np.outer(x1, x2)


@implements(np.linalg.cross)
def _cross(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    x1, x2 = asarray(x1), asarray(x2)
    in_space = build.all_of(*(equal(x.dims[one_axis(axis, x.ndim)], 3) for x in (x1, x2)))
    require(in_space, ValueError, "Both input arrays must be (arrays of) 3-dimensional vectors")
    return np.cross(x1, x2, axis=axis)


@implements(np.linalg.diagonal)
def _diagonal(x: Any, /, *, offset: Any = 0) -> Any:
    return np.diagonal(asarray(x), offset, -2, -1)


@implements(np.linalg.trace)
def _trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return np.trace(asarray(x), offset, -2, -1, dtype)


@implements(np.linalg.matmul)
def _matmul(x1: Any, x2: Any, /) -> Any:
    return np.matmul(asarray(x1), x2)


@implements(np.linalg.tensordot)
def _tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return np.tensordot(asarray(x1), x2, axes)


@implements(np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    vecdot: Any = np.vecdot  # NumPy's annotations lack `axis`.
    return vecdot(asarray(x1), x2, axis=axis)


@implements(np.linalg.matrix_transpose)
def _matrix_transpose(x: Any, /) -> Any:
    return np.matrix_transpose(asarray(x))
