"""Banded, Toeplitz and block-diagonal matrices. A solve is differentiated at its solution."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numfuse.frontend.control.solves import Map, solved
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, fit, require
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.linear_systems import as_columns
from numfuse.libraries.numpy.matrix_operands import forbid
from numfuse.libraries.scipy.linalg.operands import operands
from numfuse.libraries.scipy.polyfills import matrices, sparse
from numfuse.ops import build
from numfuse.ops.factorisations.drivers import BandedSolve
from numfuse.ops.factorisations.matrices import conjugate, results_of


def _sides(b: TracedArray, size: dims.Dim) -> Value:
    if b.ndim not in (1, 2):
        raise Unlowered
    columns = as_columns(b.value)
    return fit(columns, (size, columns.shape[1]), "the matrix and b have incompatible shapes")


def _solution(x: Value, b: TracedArray, dtype: Any) -> TracedArray:
    return fresh(build.cast(build.reshape(x, x.shape[: b.ndim]), dtype), layout_known=False)


def _transposed(bands: Any, upper: int) -> Any:
    """Bands are diagonals in DIA format, from the highest down."""
    offsets, shape = asarray(upper - np.arange(bands.shape[0])), bands.shape[1:] * 2
    return current().call(sparse.diagonals_transposed, offsets, bands, shape)[::-1]


def _times(bands: Any, upper: int, x: Value) -> Any:
    offsets, shape = asarray(upper - np.arange(bands.shape[0])), bands.shape[1:] * 2
    return current().call(sparse.diagonals_product, offsets, bands, shape, fresh(x))


def _by_lapack(op: BandedSolve, bands: Any, b: Value) -> list[Value]:
    x, failed = results_of(op, bands.value, b)
    forbid(failed, "the matrix is not positive definite" if op.is_definite else "singular matrix")
    return [x]


def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: Any = False, overwrite_b: Any = False,
    check_finite: Any = True,
) -> Any:  # fmt: skip
    lower, upper = map(operator.index, l_and_u)
    dtype, (bands, b) = operands(check_finite, ab, b)
    if bands.ndim != 2 or min(lower, upper) < 0 or bands.dims[1] in (0, 1):
        raise Unlowered
    message = "invalid values for the number of lower and upper diagonals"
    bands = fresh(fit(bands.value, (lower + upper + 1, bands.dims[1]), message))

    def solve(_: Map, side: Value) -> list[Value]:
        return _by_lapack(BandedSolve(lower, upper), bands, side)

    def transposed(_: Map, side: Value) -> list[Value]:
        return _by_lapack(BandedSolve(upper, lower), _transposed(bands, upper), side)

    sides = [_sides(b, bands.dims[1])]
    (x,) = solved(lambda x: [_times(bands, upper, x).value], sides, solve, solve, transposed)
    return _solution(x, b, dtype)


def solveh_banded(
    ab: Any, b: Any, overwrite_ab: Any = False, overwrite_b: Any = False, lower: Any = False,
    check_finite: Any = True,
) -> Any:  # fmt: skip
    dtype, (bands, b) = operands(check_finite, ab, b)
    if bands.ndim != 2 or 0 in bands.dims:
        raise Unlowered
    upper = operator.index(bands.shape[0]) - 1
    bands = fresh(fit(bands.value, (upper + 1, bands.dims[1]), "the number of bands"))
    bands = np.conjugate(_transposed(bands, 0)) if lower else bands

    def product(x: Value) -> list[Value]:
        below = np.conjugate(_transposed(bands, upper)[1:])
        whole = np.concatenate([bands[:-1], bands[-1:].real, below])
        return [_times(whole, upper, x).value]

    def solve(_: Map, side: Value) -> list[Value]:
        return _by_lapack(BandedSolve(0, upper, is_definite=True), bands, side)

    def transposed(_: Map, side: Value) -> list[Value]:
        return list(map(conjugate, solve(product, conjugate(side))))

    (x,) = solved(product, [_sides(b, bands.dims[1])], solve, solve, transposed)
    return _solution(x, b, dtype)


def toeplitz(c: Any, r: Any = None) -> Any:
    c = asarray(c)
    r = np.conjugate(c) if r is None else asarray(r)
    if c.ndim != 1 or r.ndim != 1 or 0 in (*c.dims, *r.dims):
        raise Unlowered
    rows, columns = (current().call(np.arange, one.shape[0]) for one in (c, r))
    return np.concatenate([c[::-1], r[1:]])[rows[::-1, None] + columns]


def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: Any = True) -> Any:
    pair = c_or_cr if isinstance(c_or_cr, tuple) else (c_or_cr, np.conjugate(asarray(c_or_cr)))
    _, (column, row, b) = operands(check_finite, *pair, b)
    if column.ndim != 1 or row.ndim != 1 or 0 in column.dims:
        raise Unlowered
    row = fresh(fit(row.value, column.dims, "Incompatible dimensions."))
    require(build.at_most(1, column.dims[0]), ValueError, "Incompatible dimensions.")

    def product(x: Value) -> list[Value]:
        return [build.reshape((toeplitz(column, row) @ fresh(x)).value, x.shape)]

    def solver(first: Any, second: Any) -> Any:
        def solve(_: Map, side: Value) -> list[Value]:
            own = np.concatenate([column[:1], first[1:]])
            x = current().call(matrices.levinson, own, second, fresh(side))
            return [build.reshape(x.value, side.shape)]

        return solve

    forward = solver(column, row)
    (x,) = solved(product, [_sides(b, column.dims[0])], forward, forward, solver(row, column))
    return _solution(x, b, b.dtype)


def block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(asarray(one)) for one in arrs]
    if any(one.ndim != 2 for one in blocks):
        raise Unlowered
    shape = [sum(one.shape[axis] for one in blocks) for axis in (0, 1)]
    whole = current().call(np.zeros, shape, np.result_type(*(one.dtype for one in blocks)))
    row = column = 0
    for one in blocks:
        whole[row:, column:][: one.shape[0], : one.shape[1]] = one
        row, column = row + one.shape[0], column + one.shape[1]
    return whole
