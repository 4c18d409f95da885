"""Repeated eigenvalues and singular values.

Where two eigenvalues meet they are `m ± hypot(p, q)`, for smooth `m`, `p` and `q`. That is the kink
of a norm, and `transforms.kinks` deals with it in the same way. Their vectors have no derivative.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.build import add, apply, multiply, select, subtract
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import SVD, Eigh
from numfuse.ops.factorisations.matrices import (
    adjoint,
    by_column,
    by_row,
    hermitian,
    product,
    results_of,
    where_row_is,
)
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.tools import half_square_tangent, scale

_LAPACK_ERROR = 2.0**-44  # As a share of the largest value.
_ROUNDINGS = 16


def resolution_of(a: Value) -> float:
    """The relative gap that the user's dtype resolves. A float32 matrix has been widened."""
    while a.producer and a.producer.op.copies_operand:
        if a.producer.operands[0].dtype.kind not in "fc":
            break
        a = a.producer.operands[0]
    return _ROUNDINGS * float(np.finfo(a.dtype).eps)


def are_null(values: Value, a: Value) -> Value:
    """Which singular values of `a` are zero but for rounding, and have a kink there.

    A single one in a real square matrix has none: it passes through 0 smoothly, but for its sign.
    """
    is_small = apply("less_equal", values, _noise(values))
    if a.dtype.kind == "c":
        return is_small
    count = _row_sums("add", build.cast(is_small, INDEX))
    excess = dims.maximum(*a.shape[-2:]) - dims.minimum(*a.shape[-2:])
    has_kink = apply("greater", add(count, excess), 1)
    return build.all_of(is_small, build.broadcast(has_kink, values.shape, range(count.ndim)))


def _noise(sizes: Value) -> Value:
    stack = range(sizes.ndim - 1)
    largest = build.reduce("maximum", sizes, [len(stack)])
    return build.broadcast(multiply(largest, _LAPACK_ERROR), sizes.shape, stack)


def _pairs(values: Value) -> tuple[Value, Value]:
    """Two matrices that hold `values[i]` and `values[j]` at `[i, j]`."""
    like = build.full((*values.shape, values.shape[-1]), 0, values.dtype)
    return by_row(values, like), by_column(values, like)


def ties(values: Value, resolution: float) -> Value:
    """Which pairs of values are equal but for rounding. The diagonal is false."""
    sizes = apply("absolute", values)
    gaps = apply("absolute", subtract(*_pairs(values)))
    limits = apply("maximum", *_pairs(add(multiply(sizes, resolution), _noise(sizes))))
    return build.all_of(apply("less_equal", gaps, limits), where_row_is("not_equal", gaps))


def over_gaps(a: Value, values: Value, resolution: float, at_ties: float = math.nan) -> Value:
    """`a[i, j] / (values[j] - values[i])`, and 0 on the diagonal. A tie's gap is `at_ties`."""
    gaps = subtract(by_column(values, a), by_row(values, a))
    gaps = select(ties(values, resolution), at_ties, gaps)
    on_diagonal = where_row_is("equal", a)
    return scale(select(on_diagonal, 0, a), select(on_diagonal, 1, gaps), "divide")


def _row_sums(combine: str, a: Value) -> Value:
    return build.reduce(combine, a, [a.ndim - 1])


def _spreading(block: Value, moved: Value) -> Value:
    """The tangent of `abs(block)**2 / 2`, for a block that is zero but for rounding."""
    return half_square_tangent(differentiated_as(build.zeros(block.type), lambda: block), moved)


def _splitting(tied: Value, inner: Value, moved: Value) -> tuple[Value, Value]:
    """The probe and the spread of tied values, given the matrix and its tangent in their basis.

    A symmetric function `f` lacks `(f_ii - f_ij) * m[i, j]` for each tied pair, where `m` is the
    tangent of `abs(inner)**2 / 2`. For the probe `u[i] = i` and the Hessian `H` of `f`, that factor
    is `((H @ u)[i] - (H @ u)[j]) / (i - j)`. So the spread is the row sums of `2 m / (i - j)`.
    """
    spread = _spreading(select(tied, inner, 0), select(tied, moved, 0))
    rows, columns = (build.iota(tied.shape, tied.ndim - back) for back in (2, 1))
    distances = build.cast(select(tied, subtract(rows, columns), 1), spread.dtype)
    positions = build.cast(build.iota(tied.shape[:-1], tied.ndim - 2), spread.dtype)
    probe = select(_row_sums("bitwise_or", tied), positions, 0)
    return probe, _row_sums("add", multiply(spread, build.divide(2, distances)))


def _constant_results(op: Eigh | SVD, a: Value) -> Sequence[Value]:
    return results_of(op, StopGradient()(a))


def eigenvalue_kinks(op: Eigh, a: Value, tangent: Value) -> tuple[Value, Value]:
    values, vectors, _ = _constant_results(Eigh(op.lower, True), a)
    blocks = (product(adjoint(vectors), hermitian(x, op.lower), vectors) for x in (a, tangent))
    return _splitting(ties(values, resolution_of(a)), *blocks)


def singular_value_kinks(a: Value, tangent: Value) -> tuple[Value, Value]:
    """The null values together are as one more norm: that of the block which they span."""
    values, left, right, _ = _constant_results(SVD("reduced"), a)
    is_null = are_null(values, a)

    def symmetric_part(x: Value) -> Value:
        inner = product(adjoint(left), x, adjoint(right))
        return multiply(add(inner, adjoint(inner)), 0.5)

    def null_block(x: Value) -> Value:
        for vectors in (left, adjoint(right)):
            kept = select(build.broadcast(is_null, vectors.shape, columns), 0, vectors)
            x = adjoint(subtract(x, product(kept, adjoint(kept), x)))
        return x

    stack = range(a.ndim - 2)
    columns = [*stack, a.ndim - 1]
    counted = build.all_of(*_pairs(apply("invert", is_null)))
    tied = build.all_of(ties(values, resolution_of(a)), counted)
    probe, spread = _splitting(tied, symmetric_part(a), symmetric_part(tangent))
    summed = _row_sums("add", _row_sums("add", _spreading(null_block(a), null_block(tangent))))
    share = scale(summed, _row_sums("add", build.cast(is_null, values.dtype)), "divide")
    share = build.broadcast(share, values.shape, stack)
    return select(is_null, 1, probe), select(is_null, share, spread)
