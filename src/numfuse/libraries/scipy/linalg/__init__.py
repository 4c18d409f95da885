"""SciPy's solvers and factorisations of square matrices. The modules here have the rest.

The `overwrite_` arguments permit changing an operand, and do not promise to.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_shape, stretch
from numfuse.frontend.values.convert import adopt, asarray, fit, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.libraries.numpy.linear_systems import as_columns, cholesky_factor, zero_pivots
from numfuse.libraries.numpy.matrix_operands import forbid, require_finite, square
from numfuse.libraries.numpy.operands import require_all, static
from numfuse.libraries.scipy.lazy import implements_lazily
from numfuse.libraries.scipy.linalg import conditioning
from numfuse.libraries.scipy.linalg.conditioning import Factors
from numfuse.libraries.scipy.linalg.operands import asked
from numfuse.libraries.scipy.linalg.operands import operands as in_double
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import LU, TriangularSolve, matrices
from numfuse.ops.factorisations.matrices import conjugate, results_of
from numfuse.ops.indexing import Gather, Scatter

IS_LAZY = True
for _home, _names in {
    "decompositions": "det eig eigh eigvals eigvalsh inv lstsq norm pinv qr svd svdvals",
    "functions": "expm sqrtm",
    "structured": "block_diag solve_banded solve_toeplitz solveh_banded toeplitz",
}.items():
    implements_lazily("scipy.linalg", _names, f"{__name__}.{_home}")


class _System:
    """A matrix, and perhaps a right-hand side, in double precision.

    Stacks of them are covered for the function of this `name`, where SciPy's release takes them.
    """

    def __init__(self, a: Any, b: Any, check_finite: Any, name: str = "") -> None:
        arrays = [asarray(item) for item in (a, b) if item is not None]
        is_stack = any(array.ndim > 2 for array in arrays)
        if arrays[0].ndim < 2 or not arrays[-1].ndim or (is_stack and not name):
            raise Unlowered
        if is_stack and any(0 in array.dims for array in arrays):
            raise Unlowered
        if is_stack:
            asked(name, *arrays)
        self.dtype, arrays = in_double(check_finite, *arrays)
        self.is_vector = arrays[-1].ndim == 1
        left, right = square(arrays[0].value), as_columns(arrays[-1].value)
        item = (left.shape[-1], right.shape[-1])
        right = fit(right, (*right.shape[:-2], *item), "incompatible dimensions")
        stack = broadcast_shape([left.shape[:-2], right.shape[:-2]])
        self.a, self.b = (stretch(one, (*stack, *one.shape[-2:])) for one in (left, right))

    def result(self, value: Value) -> TracedArray:
        value = build.reshape(value, value.shape[:-1]) if self.is_vector else value
        return fresh(build.cast(value, self.dtype), layout_known=False)


def _oriented(a: Value, trans: Any) -> tuple[Value, bool]:
    """The matrix that `trans=` asks for, and whether it is still to be transposed."""
    form = {"N": 0, "T": 1, "C": 2}.get(static(trans), static(trans))
    if form not in (0, 1, 2):
        raise ValueError("trans must be 0, 1 or 2")
    return conjugate(a) if form == 2 else a, form != 0


@implements_once_imported("scipy.linalg", "solve_triangular")
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Any:
    system = _System(a, b, check_finite, "solve_triangular")
    matrix, transposed = _oriented(system.a, trans)
    op = TriangularSolve(bool(static(lower)), bool(static(unit_diagonal)), transposed)
    if not op.unit:
        forbid(build.apply("equal", matrices.diagonal(matrix), 0), "singular matrix")
    return system.result(op(matrix, system.b))


@implements_once_imported("scipy.linalg", "cholesky")
def _cholesky(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Any:
    system = _System(a, None, check_finite, "cholesky")
    return system.result(cholesky_factor(system.a, not static(lower)))


@implements_once_imported("scipy.linalg", "cho_factor")
def _cho_factor(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Any:
    system, lower = _System(a, None, check_finite), static(lower)
    factor = cholesky_factor(system.a, not lower)
    # From 1.18 on, SciPy clears the other triangle and gives `lower` back as an array.
    sample, side = sys.modules["scipy.linalg"].cho_factor(np.eye(2) + 1, lower)
    if sample.all():
        untouched = matrices.where_row_is("less" if lower else "greater", system.a)
        factor = build.select(untouched, system.a, factor)
    return system.result(factor), adopt(side)


def _halves(factor: Value, lower: bool) -> Factors:
    first, second = (factor, conjugate(factor)) if lower else (conjugate(factor), factor)
    ops = (TriangularSolve(lower, transposed=flag) for flag in (not lower, lower))
    return list(zip(ops, (first, second), strict=True))


def _divided(b: Value, factors: Factors) -> Value:
    for op, factor in factors:
        b = op(factor, b)
    return b


@implements_once_imported("scipy.linalg", "cho_solve")
def _cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Any:
    factor, lower = c_and_lower
    system = _System(factor, b, check_finite)
    return system.result(_divided(system.b, _halves(system.a, bool(static(lower)))))


def solve_assuming(structure: Any, a: Value, b: Value, lower: bool, dtype: DType) -> Value:
    """It reads only the part of `a` that `assume_a=structure` names. SciPy works in `dtype`."""
    match structure:
        case "pos" | "positive definite":
            halves = _halves(cholesky_factor(a, not lower), lower)
            conditioning.check(matrices.hermitian(a, lower), halves, dtype)
            return _divided(b, halves)
        case "upper triangular" | "lower triangular" | "diagonal":
            diagonal, op = matrices.diagonal(a), TriangularSolve(structure == "lower triangular")
            forbid(build.apply("equal", diagonal, 0), "Matrix is singular.")
            is_diagonal = structure == "diagonal"
            read = matrices.keeping("equal", a) if is_diagonal else matrices.triangle(a, op.lower)
            conditioning.check(read, [(op, read)], dtype)
            return build.divide(b, matrices.by_row(diagonal, b)) if is_diagonal else op(a, b)
        case "sym" | "symmetric":
            own = matrices.where_row_is("greater" if lower else "less", a)
            a = build.select(own, a, matrices.swapped(a))
        case "her" | "hermitian":
            a = matrices.hermitian(a, lower)
        case None | "gen" | "general":
            pass
        case _:
            raise Unlowered
    forbid(zero_pivots(a), "Matrix is singular.")
    both = results_of(LU(), StopGradient()(a))[0]
    ops = TriangularSolve(lower=True, unit=True), TriangularSolve(lower=False)
    conditioning.check(a, [(op, both) for op in ops], dtype)
    return matrices.sharing(matrices.solve, a, b)


@implements_once_imported("scipy.linalg", "solve")
def _solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Any:
    system, lower = _System(a, b, check_finite, "solve"), bool(static(lower))
    if static(transposed):
        if system.dtype.kind == "c" or assume_a not in (None, "gen", "general"):
            raise Unlowered
        system.a = matrices.swapped(system.a)
    return system.result(solve_assuming(assume_a, system.a, system.b, lower, system.dtype))


@implements_once_imported("scipy.linalg", "lu_factor")
def _lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    if len(set(asarray(a).dims)) != 1:
        raise Unlowered
    system = _System(a, None, check_finite)
    factors, pivots, _ = results_of(LU(), system.a)
    conditioning.leave_if(np.any(fresh(matrices.diagonal(factors)) == 0))
    return system.result(factors), fresh(build.cast(pivots, np.dtype(np.int32)))


def _row_order(pivots: Value) -> Value:
    """The result of swapping each row in turn with its pivot."""

    def swap(row: Value, order: Value) -> Sequence[Value]:
        pivot = Gather()(pivots, row)
        halfway = Scatter()(order, Gather()(order, pivot), row)
        return [Scatter()(halfway, Gather()(order, row), pivot)]

    return repeat(pivots.shape[0], [build.iota(pivots.shape, 0)], swap)[0]


@implements_once_imported("scipy.linalg", "lu_solve")
def _lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True
) -> Any:
    system = _System(lu_and_piv[0], b, check_finite=False)
    if static(check_finite):
        require_finite(system.b, "array must not contain infs or NaNs", ValueError)
    pivots = fit(
        value_of(lu_and_piv[1], INDEX), system.a.shape[:1], "expected a pivot for each row"
    )
    inside = (fresh(pivots) >= 0) & (fresh(pivots) < fresh(pivots).size)
    require_all(inside, ValueError, "a pivot is out of range")
    order, (factors, transposed) = _row_order(pivots), _oriented(system.a, trans)
    if not transposed:
        return system.result(matrices.substitute(factors, Gather()(system.b, order)))
    halfway = TriangularSolve(lower=False, transposed=True)(factors, system.b)
    shuffled = TriangularSolve(lower=True, unit=True, transposed=True)(factors, halfway)
    return system.result(Scatter()(build.zeros(shuffled.type), shuffled, order))
