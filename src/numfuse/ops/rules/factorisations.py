"""Rules for factorisations and linear systems.

Each is the derivative of the very function that LAPACK computes, so a triangle that is not read
has none. Eigenvectors and singular vectors have one only where their values are distinct.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.factorisations import (
    LU,
    QR,
    SVD,
    Cholesky,
    Eig,
    Eigh,
    LeastSquares,
    MatrixRoutine,
    TriangularSolve,
)
from numfuse.ops.reductions import ArgReduce
from numfuse.ops.rules.cotangents import Cotangent
from numfuse.ops.rules.matrices import (
    adjoint,
    by_column,
    by_row,
    conjugate,
    diagonal,
    divide_by_upper,
    hermitian,
    keeping,
    product,
    pseudo_inverse,
    real,
    results_of,
    rows_in_order,
    sharing,
    solve,
    swapped,
    triangle,
    where_row_is,
)
from numfuse.ops.rules.routines import over_stack
from numfuse.ops.rules.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.rules.tools import or_zeros, scale, total

_FACTORISATIONS = (LU, Cholesky, QR, Eigh, Eig, SVD, LeastSquares)

for _table in (JVP, TRANSPOSE, BATCH):
    _table.waive("it is only a base class", MatrixRoutine)
TRANSPOSE.waive("it is not linear", *_FACTORISATIONS)
BATCH.register(*_FACTORISATIONS)(over_stack)

_Values = Sequence[Value]


def _negative(value: Value) -> Value:
    return build.apply("negative", value)


def _column_sums(a: Value) -> Value:
    return build.reduce("add", a, [a.ndim - 2])


def _over_gaps(a: Value, values: Value) -> Value:
    """`a[i, j] / (values[j] - values[i])`, and 0 on the diagonal."""
    gaps = build.subtract(by_column(values, a), by_row(values, a))
    on_diagonal = where_row_is("equal", a)
    return scale(build.select(on_diagonal, 0, a), build.select(on_diagonal, 1, gaps), "divide")


def _not_unique(what: str, hint: str) -> CaptureError:
    return CaptureError(f"cannot differentiate {what}, which are not unique", None, hint=hint)


@BATCH.register(TriangularSolve)
def _triangular_batch(op: TriangularSolve, a: Value, b: Value) -> Value:
    return sharing(op, a, b)


@JVP.register(TriangularSolve)
def _triangular_jvp(op: TriangularSolve, operands: _Values, tangents: Tangents, x: Value) -> Value:
    moved = tangents[0] and triangle(tangents[0], op.lower, op.unit)
    loss = moved and _negative(product(swapped(moved) if op.transposed else moved, x))
    return op(operands[0], or_zeros(total(tangents[1], loss), x))


@TRANSPOSE.register(TriangularSolve)
def _triangular_transpose(
    op: TriangularSolve, operands: Sequence[Value | Cotangent], cotangent: Value
) -> None:
    match operands:
        case (Value() as a, Cotangent() as b):
            b.add(dataclasses.replace(op, transposed=not op.transposed)(a, cotangent))
        case _:
            raise NotLinearError


@JVP.register(LU)
def _lu_jvp(op: LU, _: _Values, tangents: _Values, *results: Value) -> Tangents:
    factors, _pivots, order = results
    moved = TriangularSolve(lower=True, unit=True)(factors, rows_in_order(tangents[0], order))
    # Nothing below depends on the last pivot. So it may be zero, as in most singular matrices,
    # and the determinant still has its derivative.
    corner = build.apply(
        "equal", build.iota(factors.shape, factors.ndim - 2), factors.shape[-1] - 1
    )
    below = triangle(divide_by_upper(moved, build.select(corner, 1, factors)), True, strict=True)
    of_lower = build.add(below, product(triangle(factors, True, strict=True), below))
    of_upper = build.subtract(moved, product(below, triangle(factors, False)))
    return [build.select(where_row_is("greater", factors), of_lower, of_upper), None, None]


@JVP.register(Cholesky)
def _cholesky_jvp(op: Cholesky, _: _Values, tangents: _Values, *results: Value) -> Tangents:
    factor, divide = results[0], TriangularSolve(lower=True)
    inner = divide(factor, adjoint(divide(factor, hermitian(tangents[0], lower=True))))
    halved = build.select(where_row_is("equal", inner), build.multiply(inner, 0.5), inner)
    return [product(factor, triangle(halved, lower=True)), None]


@JVP.register(QR)
def _qr_jvp(op: QR, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    (a,), (tangent,) = operands, tangents
    if op.mode == "complete" and not dims.nonnegative(a.shape[-1] - a.shape[-2]):
        raise _not_unique("the extra columns of a complete QR", 'use `mode="reduced"`')
    r, q = results_of(QR("reduced"), a) if op.mode == "r" else results
    square, front = (build.slice_axis(x, a.ndim - 1, 0, r.shape[-2]) for x in (r, tangent))
    divided = divide_by_upper(front, square)
    inner = product(adjoint(q), divided)
    # Q stays unitary, and R stays triangular with a real diagonal.
    below = triangle(inner, lower=True, strict=True)
    if a.dtype.kind == "c":
        below = build.add(below, build.multiply(keeping("equal", inner), 0.5))
    rotation = build.subtract(below, adjoint(below))
    of_r = triangle(build.subtract(product(adjoint(q), tangent), product(rotation, r)), False)
    of_q = build.add(divided, product(q, build.subtract(rotation, inner)))
    return [of_r, of_q][: len(results)]


def _keeping_real(vectors: Value, moved: Value, is_real: Value) -> Value:
    """How fast each column's phase has to turn, for the element at `is_real` to stay real."""
    element, motion = (_column_sums(build.select(is_real, x, 0)) for x in (vectors, moved))
    size = build.apply("real", element)
    rate = scale(build.apply("imag", motion), build.select(build.apply("equal", size, 0), 1, size), "divide")
    return build.multiply(build.cast(rate, vectors.dtype), -1j)


def _turned(vectors: Value, moved: Value, rates: Value) -> Value:
    return build.add(moved, build.multiply(by_column(rates, vectors), vectors))


def _is_row(a: Value, row: dims.Dim) -> Value:
    return build.apply("equal", build.iota(a.shape, a.ndim - 2), row)


@JVP.register(Eigh)
def _eigh_jvp(op: Eigh, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    values, vectors, _ = results if op.vectors else results_of(Eigh(op.lower, True), *operands)
    pushed = product(hermitian(tangents[0], op.lower), vectors)
    of_values = real(_column_sums(build.multiply(pushed, conjugate(vectors))))
    if not op.vectors:
        return [of_values, None]
    moved = product(vectors, _over_gaps(product(adjoint(vectors), pushed), values))
    if vectors.dtype.kind == "c":  # LAPACK's reflections leave one row of the vectors real.
        is_real = _is_row(vectors, 0 if op.lower else vectors.shape[-1] - 1)
        moved = _turned(vectors, moved, _keeping_real(vectors, moved, is_real))
    return [of_values, moved, None]


@JVP.register(Eig)
def _eig_jvp(op: Eig, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    values, vectors, _ = results if op.vectors else results_of(Eig(True), *operands)
    inner = solve(vectors, product(build.cast(tangents[0], vectors.dtype), vectors))
    if not op.vectors:
        return [diagonal(inner), None]
    moved = product(vectors, _over_gaps(inner, values))
    # Each vector keeps length 1, and its largest element stays real.
    growth = real(_column_sums(build.multiply(moved, conjugate(vectors))))
    rows = vectors.ndim - 2
    largest = ArgReduce("maximum", rows)(build.apply("absolute", vectors))
    positions = build.iota(vectors.shape, rows)
    is_real = build.apply("equal", positions, by_column(largest, positions))
    rates = build.subtract(_keeping_real(vectors, moved, is_real), build.cast(growth, moved.dtype))
    return [diagonal(inner), _turned(vectors, moved, rates), None]


def _of_singular_values(left: Value, pushed: Value) -> Value:
    return real(_column_sums(build.multiply(pushed, conjugate(left))))


@JVP.register(SVD)
def _svd_jvp(op: SVD, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    (a,), (tangent,) = operands, tangents
    rows, columns = a.shape[-2:]
    own = op.mode == "reduced" or (op.mode == "full" and rows == columns)
    values, left, right, _ = results if own else results_of(SVD("reduced"), a)
    right = adjoint(right)
    pushed = product(tangent, right)
    if op.mode == "values":
        return [_of_singular_values(left, pushed), None]
    if not own:
        hint = "pass `full_matrices=False` or `compute_uv=False`"
        raise _not_unique("the full singular vectors of a matrix that is not square", hint)
    inner = product(adjoint(left), pushed)
    stretch = _over_gaps(build.add(inner, adjoint(inner)), values)
    sums = build.add(by_column(values, inner), by_row(values, inner))
    twist = scale(build.subtract(inner, adjoint(inner)), sums, "divide")
    of_left = product(left, build.multiply(build.add(stretch, twist), 0.5))
    of_right = product(right, build.multiply(build.subtract(stretch, twist), 0.5))

    def outside(vectors: Value, motion: Value, within: Value) -> Value:
        rest = build.subtract(motion, product(vectors, within))
        return scale(rest, by_column(values, rest), "divide")

    if not dims.nonnegative(columns - rows):
        of_left = build.add(of_left, outside(left, pushed, inner))
    if not dims.nonnegative(rows - columns):
        pulled = product(adjoint(tangent), left)
        of_right = build.add(of_right, outside(right, pulled, adjoint(inner)))
    return [real(diagonal(inner)), of_left, adjoint(of_right), None]


@JVP.register(LeastSquares)
def _least_squares_jvp(
    op: LeastSquares, operands: _Values, tangents: Tangents, *results: Value
) -> Tangents:
    (a, b, rcond), x = operands, results[0]
    a_tangent, b_tangent, _ = tangents
    # Outside these limits LAPACK uses its unit roundoff.
    is_valid = build.apply("bitwise_and", *(build.apply("less", *pair) for pair in ((0, rcond), (rcond, 1))))
    inverse = pseudo_inverse(a, build.select(is_valid, rcond, float(np.finfo(float).eps) / 2))
    if not a_tangent:
        return [b_tangent and product(inverse, b_tangent), None, None, None]
    backwards = adjoint(a_tangent)
    free = product(backwards, adjoint(inverse), x)
    misfit = product(adjoint(inverse), backwards, build.subtract(b, product(a, x)))
    loss = build.add(product(a_tangent, x), product(a, free))
    change = build.subtract(or_zeros(total(b_tangent, misfit), b), loss)
    _, left, right, _ = results_of(SVD("reduced"), a)
    of_values = _of_singular_values(left, product(a_tangent, adjoint(right)))
    return [build.add(product(inverse, change), free), None, of_values, None]
