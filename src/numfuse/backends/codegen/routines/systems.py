"""LU, Cholesky and triangular systems, by LAPACK."""

from __future__ import annotations

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.routines.fortran import (
    Fortran,
    each_element,
    from_columns,
    to_columns,
)
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.ops.factorisations import LU, Cholesky, TriangularSolve


def lu(
    function: Function,
    op: LU,
    a: BufferView,
    factors: BufferView,
    pivots: BufferView,
    order: BufferView,
) -> None:
    builder, fortran, side = function.builder, Fortran(function, a), a.shape[0]
    columns, swaps = fortran.matrix(side, side), function.allocate(fortran.integer, side)
    with function.items() as index:
        to_columns(columns, a.item(index))
        fortran.lapack("getrf", side, side, columns, fortran.leading(side), swaps)
        from_columns(factors.item(index), columns)
        rows = order.item(index)
        with builder.loop(0, side) as loop:
            rows[loop.index] = loop.index
        with builder.loop(0, side) as loop:
            pivot = fortran.widened(swaps[loop.index]) - 1
            pivots.item(index)[loop.index] = pivot
            rows[loop.index], rows[pivot] = rows[pivot], rows[loop.index]


def cholesky(
    function: Function, op: Cholesky, a: BufferView, factor: BufferView, failed: BufferView
) -> None:
    builder, fortran, side = function.builder, Fortran(function, a), a.shape[0]
    zero = types.constant(0, a.dtype, 1)
    with function.items() as index:
        source, result = a.item(index), factor.item(index)
        each_element(result, lambda i, j: maths.select(builder, j <= i, source[i * side + j], zero))
        # LAPACK sees the transpose, whose upper factor is the transpose of our lower one.
        failed[index] = fortran.lapack("potrf", "U", side, result, fortran.leading(side))


def triangular_solve(
    function: Function, op: TriangularSolve, a: BufferView, b: BufferView, x: BufferView
) -> None:
    builder, fortran, (side, sides) = function.builder, Fortran(function, b), b.shape
    one = function.allocate(a.dtype)
    one[0] = types.constant(1, a.dtype, 1)
    # BLAS sees every matrix transposed, so it has the other triangle and divides from the right.
    triangle, diagonal = "U" if op.lower else "L", "U" if op.unit else "N"
    with function.items() as index, builder.if_then(builder.index(b.size) > 0):
        matrix, result = a.item(index), x.item(index)
        result.copy_from(b.item(index))
        with builder.if_else(builder.index(sides).equals(1)) as (single, several):
            with single:
                flags = (triangle, "N" if op.transposed else "T", diagonal)
                fortran.blas("trsv", *flags, side, matrix, side, result, 1)
            with several:
                flags = (triangle, "T" if op.transposed else "N", diagonal)
                fortran.blas("trsm", "R", *flags, sides, side, one, matrix, side, result, sides)
