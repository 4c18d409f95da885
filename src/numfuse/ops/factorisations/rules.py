"""Rules for factorisations and linear systems.

Each is the derivative of the very function that LAPACK computes, so a triangle that is not read
has none. Eigenvectors and singular vectors have one only where their values are distinct. The
extra columns of a full basis, and the phases of complex singular vectors, move as little as they
can, which is right for any function that does not depend on how they were chosen.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.factorisations import (
    LU,
    QR,
    SVD,
    Cholesky,
    Eig,
    Eigh,
    LeastSquares,
    TriangularSolve,
)
from numfuse.ops.factorisations.drivers import PartialEigh
from numfuse.ops.factorisations.matrices import (
    adjoint,
    by_column,
    by_row,
    conjugate,
    diagonal,
    divide_by_upper,
    hermitian,
    identity_like,
    keeping,
    product,
    pseudo_inverse,
    real,
    results_of,
    sharing,
    solve,
    swapped,
    triangle,
    truncated_tangent,
    where_row_is,
    with_derivative,
)
from numfuse.ops.factorisations.spectra import are_null, over_gaps, resolution_of
from numfuse.ops.reductions import ArgReduce
from numfuse.ops.slopes import order
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import or_zeros, scale, total
from numfuse.ops.views import Window

_Values = Sequence[Value]
_WORST_CONDITION = 1e12


def _negative(value: Value) -> Value:
    return build.apply("negative", value)


def _column_sums(a: Value) -> Value:
    return build.reduce("add", a, [a.ndim - 2])


def _along(vectors: Value, moved: Value) -> Value:
    """How far each column of `moved` goes along that of `vectors`."""
    return real(_column_sums(build.multiply(moved, conjugate(vectors))))


def _columns(a: Value, count: dims.Dim) -> Value:
    return build.slice_axis(a, a.ndim - 1, 0, count)


def _completed(basis: Value, moved: Value) -> Value:
    """The motion of all of a basis, whose later columns only keep out of the first ones' way."""
    last, count = basis.ndim - 1, moved.shape[-1]
    if count == basis.shape[-1]:
        return moved
    rest = build.slice_axis(basis, last, count, basis.shape[-1] - count)
    pushed = product(_columns(basis, count), adjoint(moved), rest)
    return build.concatenate([moved, _negative(pushed)], last)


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
    factors, _pivots, rows = results
    moved = TriangularSolve(lower=True, unit=True)(factors, build.reordered(tangents[0], rows))
    # Nothing below depends on the last pivot, so it may be zero, as in most singular matrices.
    corner = build.apply(
        "equal", build.iota(factors.shape, factors.ndim - 2), factors.shape[-1] - 1
    )
    below = triangle(divide_by_upper(moved, build.select(corner, 1, factors)), True, strict=True)
    of_lower = build.add(below, product(triangle(factors, True, strict=True), below))
    of_upper = build.subtract(moved, product(below, triangle(factors, False)))
    return [build.select(where_row_is("greater", factors), of_lower, of_upper), None, None]


@JVP.register(Cholesky)
def _cholesky_jvp(op: Cholesky, _: _Values, tangents: _Values, *results: Value) -> Tangents:
    (factor, failed), divide = results, TriangularSolve(lower=True)
    # A handler may go on after a failure, and the zero cotangent that comes back must stay zero.
    failed = build.broadcast(failed, factor.shape, range(failed.ndim))
    factor = build.select(failed, identity_like(factor), factor)
    inner = divide(factor, adjoint(divide(factor, hermitian(tangents[0], lower=True))))
    halved = build.select(where_row_is("equal", inner), build.multiply(inner, 0.5), inner)
    return [product(factor, triangle(halved, lower=True)), None]


@JVP.register(QR)
def _qr_jvp(op: QR, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    (a,), (tangent,) = operands, tangents
    whole_r, whole_q = results_of(QR("reduced"), a) if op.mode == "r" else results
    count, rows = dims.minimum(*a.shape[-2:]), a.ndim - 2
    r, q = build.slice_axis(whole_r, rows, 0, count), _columns(whole_q, count)
    square, front = _columns(r, count), _columns(tangent, count)
    divided = divide_by_upper(front, square)
    inner = product(adjoint(q), divided)
    # Q stays unitary, and R stays triangular with a real diagonal.
    below = triangle(inner, lower=True, strict=True)
    if a.dtype.kind == "c":
        below = build.add(below, build.multiply(keeping("equal", inner), 0.5))
    rotation = build.subtract(below, adjoint(below))
    of_r = triangle(build.subtract(product(adjoint(q), tangent), product(rotation, r)), False)
    of_q = build.add(divided, product(q, build.subtract(rotation, inner)))
    of_r = build.update(build.zeros(whole_r.type), Window.whole(r.shape), of_r)
    return [of_r, _completed(whole_q, of_q)][: len(results)]


def _keeping_real(vectors: Value, moved: Value, is_real: Value) -> Value:
    """How fast each column's phase has to turn, for the element at `is_real` to stay real."""
    element, motion = (_column_sums(build.select(is_real, x, 0)) for x in (vectors, moved))
    size = build.apply("real", element)
    rate = scale(
        build.apply("imag", motion), build.select(build.apply("equal", size, 0), 1, size), "divide"
    )
    return build.multiply(build.cast(rate, vectors.dtype), -1j)


def _turned(vectors: Value, moved: Value, rates: Value) -> Value:
    return build.add(moved, build.multiply(by_column(rates, vectors), vectors))


def _is_row(a: Value, row: dims.Dim) -> Value:
    return build.apply("equal", build.iota(a.shape, a.ndim - 2), row)


def _eigenframe(op: Eigh, a: Value) -> Value:
    """Eigenvectors, of which those that share a value do not turn into one another."""
    op, resolution = Eigh(op.lower, True), resolution_of(a)

    def rule(a: Value, tangent: Value) -> _Values:
        values, vectors, _ = results_of(op, a)
        inner = product(adjoint(vectors), hermitian(tangent, op.lower), vectors)
        return [vectors, product(vectors, over_gaps(inner, values, resolution, math.inf))]

    return with_derivative(lambda a: results_of(op, a)[1:2], rule, a)[0]


@JVP.register(Eigh, PartialEigh)
def _eigh_jvp(op: Eigh, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    (a,), tangent = operands, hermitian(tangents[0], op.lower)
    values, vectors, _ = results if op.vectors else results_of(Eigh(op.lower, True), a)
    frame = _eigenframe(op, a) if order.get() else vectors
    pushed = product(tangent, frame)
    of_values = _along(frame, pushed)
    if not op.vectors:
        return [of_values, None]
    inner = product(adjoint(vectors), pushed if frame is vectors else product(tangent, vectors))
    moved = product(vectors, over_gaps(inner, values, resolution_of(a)))
    if vectors.dtype.kind == "c":  # LAPACK's reflections leave one row of the vectors real.
        is_real = _is_row(vectors, 0 if op.lower else vectors.shape[-1] - 1)
        moved = _turned(vectors, moved, _keeping_real(vectors, moved, is_real))
    return [of_values, moved, None]


@JVP.register(Eig)
def _eig_jvp(op: Eig, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    values, vectors, _ = results if op.vectors else results_of(Eig(True), *operands)
    inverse = solve(vectors, identity_like(vectors))
    inner = product(inverse, build.cast(tangents[0], vectors.dtype), vectors)
    # A defective matrix has vectors that differ only by rounding, and no derivative to give.
    conditions = build.reduce("maximum", build.apply("absolute", inverse), [inverse.ndim - 1])
    is_sound = build.apply("less", conditions, _WORST_CONDITION)
    inner = scale(inner, by_row(build.select(is_sound, build.constant(1.0), math.nan), inner))
    if not op.vectors:
        return [diagonal(inner), None]
    moved = product(vectors, over_gaps(inner, values, resolution_of(operands[0])))
    # Each vector keeps length 1, and its largest element stays real.
    growth = _along(vectors, moved)
    rows = vectors.ndim - 2
    largest = ArgReduce("maximum", rows)(build.apply("absolute", vectors))
    positions = build.iota(vectors.shape, rows)
    is_real = build.apply("equal", positions, by_column(largest, positions))
    rates = build.subtract(_keeping_real(vectors, moved, is_real), build.cast(growth, moved.dtype))
    return [diagonal(inner), _turned(vectors, moved, rates), None]


def _singular_motion(
    tangent: Value, values: Value, left: Value, right: Value, resolution: float, at_ties: float
) -> tuple[Value, Value, Value]:
    """The tangents of the singular values, and of the columns of both reduced bases.

    `at_ties` stands for the gap between tied values. NaN says that their vectors have no
    derivative, and infinity that they do not turn into one another.
    """
    rows, columns = tangent.shape[-2:]
    pushed = product(tangent, right)
    inner = product(adjoint(left), pushed)
    stretch = over_gaps(build.add(inner, adjoint(inner)), values, resolution, at_ties)
    sums = build.add(by_column(values, inner), by_row(values, inner))
    lengths = values
    if at_ties == math.inf or order.get():  # To a later derivative, null values are as ties.
        lengths = build.select(are_null(values, tangent), at_ties, values)
        counts = build.cast(build.apply("isfinite", lengths), values.dtype)
        counted = build.add(by_column(counts, inner), by_row(counts, inner))
        sums = build.select(build.apply("equal", counted, 0), at_ties, sums)
    if inner.dtype.kind != "c":  # A real vector has no phase to turn, even at a value of 0.
        sums = build.select(where_row_is("equal", sums), 1, sums)
    twist = scale(build.subtract(inner, adjoint(inner)), sums, "divide")
    of_left = product(left, build.multiply(build.add(stretch, twist), 0.5))
    of_right = product(right, build.multiply(build.subtract(stretch, twist), 0.5))

    def outside(vectors: Value, motion: Value, within: Value) -> Value:
        rest = build.subtract(motion, product(vectors, within))
        return scale(rest, by_column(lengths, rest), "divide")

    if not dims.nonnegative(columns - rows):
        of_left = build.add(of_left, outside(left, pushed, inner))
    if not dims.nonnegative(rows - columns):
        pulled = product(adjoint(tangent), left)
        of_right = build.add(of_right, outside(right, pulled, adjoint(inner)))
    return real(diagonal(inner)), of_left, of_right


def _of_singular_values(a: Value, tangent: Value) -> Value:
    """A later derivative of this finds that vectors which share a value do not turn."""
    op, resolution = SVD("reduced"), resolution_of(a)

    def frames(a: Value) -> _Values:
        _, left, right, _ = results_of(op, a)
        return [left, adjoint(right)]

    def rule(a: Value, tangent: Value) -> _Values:
        values, left, right, _ = results_of(op, a)
        right = adjoint(right)
        _, *moved = _singular_motion(tangent, values, left, right, resolution, math.inf)
        return [left, right, *moved]

    left, right = with_derivative(frames, rule, a) if order.get() else frames(a)
    found = _along(left, product(tangent, right))
    return build.select(are_null(results_of(op, a)[0], a), 0, found) if order.get() else found


@JVP.register(SVD)
def _svd_jvp(op: SVD, operands: _Values, tangents: _Values, *results: Value) -> Tangents:
    (a,), (tangent,) = operands, tangents
    if op.mode == "values":
        return [_of_singular_values(a, tangent), None]
    values, *bases, _ = results
    bases[1] = adjoint(bases[1])
    left, right = (_columns(basis, values.shape[-1]) for basis in bases)
    of_values, *moved = _singular_motion(tangent, values, left, right, resolution_of(a), math.nan)
    of_left, of_right = map(_completed, bases, moved)
    of_values = _of_singular_values(a, tangent) if order.get() else of_values
    return [of_values, of_left, adjoint(of_right), None]


@JVP.register(LeastSquares)
def _least_squares_jvp(
    op: LeastSquares, operands: _Values, tangents: Tangents, *results: Value
) -> Tangents:
    (a, b, rcond), x = operands, results[0]
    a_tangent, b_tangent, _ = tangents
    # Outside these limits LAPACK uses its unit roundoff.
    is_valid = build.apply(
        "bitwise_and", *(build.apply("less", *pair) for pair in ((0, rcond), (rcond, 1)))
    )
    ratio = build.select(is_valid, rcond, float(np.finfo(float).eps) / 2)
    inverse = pseudo_inverse(a, ratio)
    if not a_tangent:
        return [b_tangent and product(inverse, b_tangent), None, None, None]
    of_values = _of_singular_values(a, a_tangent)
    a_tangent = truncated_tangent(a, ratio, a_tangent)
    backwards = adjoint(a_tangent)
    free = product(backwards, adjoint(inverse), x)
    misfit = product(adjoint(inverse), backwards, build.subtract(b, product(a, x)))
    loss = build.add(product(a_tangent, x), product(a, free))
    change = build.subtract(or_zeros(total(b_tangent, misfit), b), loss)
    return [build.add(product(inverse, change), free), None, of_values, None]
