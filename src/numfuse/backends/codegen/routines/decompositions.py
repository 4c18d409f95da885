"""Orthogonal and spectral decompositions, by the LAPACK drivers that NumPy uses.

LAPACK is given each matrix itself and never its transpose, so the signs are NumPy's too.
"""

from __future__ import annotations

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import F64, Index, Value
from numfuse.backends.codegen.routines.fortran import (
    Fortran,
    WorkArray,
    each_element,
    from_columns,
    to_columns,
)
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.backends.codegen.storage import largest, smallest
from numfuse.ops.factorisations import QR, REAL, SVD, Eig, Eigh, LeastSquares

_BLOCK = 64  # With this many columns of workspace, LAPACK can use its blocked methods.


def qr(
    function: Function, op: QR, a: BufferView, r: BufferView, q: BufferView | None = None
) -> None:
    builder, fortran = function.builder, Fortran(function, a)
    (rows, columns), inner = a.shape, r.shape[0]
    count, leading = smallest(builder, rows, columns), fortran.leading(rows)
    width = largest(builder, columns, inner)
    least = width * largest(builder, smallest(builder, count, _BLOCK), 1)
    matrix, work = fortran.matrix(rows, width), WorkArray(a.dtype, _BLOCK * width, least=least)
    scales = function.allocate(a.dtype, count)
    factorise = fortran.prepare("geqrf", rows, columns, matrix, leading, scales, work)
    if q:
        name = "ungqr" if fortran.is_complex else "orgqr"
        expand = fortran.prepare(name, rows, inner, count, matrix, leading, scales, work)
    zero = types.constant(0, a.dtype, 1)
    with function.items() as index:
        to_columns(matrix, a.item(index))
        factorise()
        each_element(
            r.item(index), lambda i, j: maths.select(builder, i <= j, matrix[j * leading + i], zero)
        )
        if q:
            expand()
            from_columns(q.item(index), matrix)


def eigh(
    function: Function, op: Eigh, a: BufferView, values: BufferView, *others: BufferView
) -> None:
    *vectors, failed = others
    fortran, side = Fortran(function, a), a.shape[0]
    matrix, found = fortran.matrix(side, side), function.allocate(REAL, side)
    enough = side * (_BLOCK + (2 * side if op.vectors else 0))
    run = fortran.prepare(
        "heevd" if fortran.is_complex else "syevd",
        *("V" if op.vectors else "N", "L" if op.lower else "U"),
        *(side, matrix, fortran.leading(side), found),
        *(WorkArray(a.dtype, enough), *([WorkArray(REAL, enough)] if fortran.is_complex else [])),
        WorkArray(fortran.integer, 5 * side + 3),
    )
    with function.items() as index:
        to_columns(matrix, a.item(index))
        failed[index] = run()
        values.item(index).copy_from(found)
        for result in vectors:
            from_columns(result.item(index), matrix)


def eig(
    function: Function, op: Eig, a: BufferView, values: BufferView, *others: BufferView
) -> None:
    *vectors, failed = others
    builder, fortran, side = function.builder, Fortran(function, a), a.shape[0]
    matrix, right = fortran.matrix(side, side), fortran.matrix(side, side if op.vectors else 1)
    leading = fortran.leading(side)
    parts = [function.allocate(a.dtype, side) for _ in range(1 if fortran.is_complex else 2)]
    run = fortran.prepare(
        "geev",
        *("N", "V" if op.vectors else "N", side, matrix, leading, *parts),
        *(right, leading, right, leading),  # The left vectors are not touched.
        WorkArray(a.dtype, 3 * _BLOCK * side),
        *([function.allocate(REAL, 2 * side)] if fortran.is_complex else []),
    )

    def unpacked(i: Index, j: Index) -> Value:
        """A conjugate pair has two columns: the real part, then the first one's imaginary part."""
        is_first, is_second = (builder.fcmp_ordered(test, parts[1][j], F64(0)) for test in "><")
        # The limits matter only after a failure, which leaves the values unset.
        start = builder.maximum(builder.choose(is_second, j - 1, j), 0)
        following = right[builder.minimum(start + 1, side - 1) * leading + i]
        otherwise = builder.select(is_second, builder.fneg(following), F64(0))
        imaginary = builder.select(is_first, following, otherwise)
        return types.pair(builder, right[start * leading + i], imaginary)

    with function.items() as index:
        to_columns(matrix, a.item(index))
        failed[index] = run()
        with builder.loop(0, side) as loop:
            found = [part[loop.index] for part in parts]
            value = found[0] if fortran.is_complex else types.pair(builder, *found)
            values.item(index)[loop.index] = value
        for result in vectors:
            if fortran.is_complex:
                from_columns(result.item(index), right)
            else:
                each_element(result.item(index), unpacked)


def svd(
    function: Function, op: SVD, a: BufferView, values: BufferView, *others: BufferView
) -> None:
    *bases, failed = others
    builder, fortran = function.builder, Fortran(function, a)
    (rows, columns), (count,) = a.shape, values.shape
    # A matrix that is 11/6 times as long as it is wide is first reduced to a triangle.
    longest = largest(builder, rows, columns)
    is_long = smallest(builder, largest(builder, longest - count * 11 // 6 + 1, 0), 1)
    least = 2 * _BLOCK * count + ((3 + is_long) * count * count if bases else 0)
    least += _BLOCK * longest if op.mode == "full" else 0
    fortran.require_countable(least)
    matrix, found = fortran.matrix(rows, columns), function.allocate(REAL, count)
    left, right = [fortran.matrix(*basis.shape) for basis in bases] or [fortran.matrix(1, 1)] * 2
    extra = []
    if fortran.is_complex:  # The sizes that zgesdd's manual asks for.
        width = largest(builder, 5 * count + 7, 2 * (rows + columns) + 1) if bases else 7
        fortran.require_countable(5 * count * (count + 1) if bases else 0)
        extra = [function.allocate(REAL, count, width)]
    enough = _BLOCK * (rows + columns) + (4 * count * count if bases else 0)
    run = fortran.prepare(
        "gesdd",
        *({"values": "N", "reduced": "S", "full": "A"}[op.mode], rows, columns),
        *(matrix, matrix.shape[1], found, left, left.shape[1], right, right.shape[1]),
        WorkArray(a.dtype, enough, least=least),
        *extra,
        function.allocate(fortran.integer, 8 * count),
    )
    one, zero = (types.constant(number, a.dtype, 1) for number in (1, 0))
    with builder.if_then(builder.index(count).equals(0)):  # Then LAPACK writes nothing.
        for basis in (left, right):
            each_element(basis, lambda i, j: maths.select(builder, i.equals(j), one, zero))
    with function.items() as index:
        to_columns(matrix, a.item(index))
        failed[index] = run()
        values.item(index).copy_from(found)
        for result, basis in zip(bases, (left, right), strict=False):
            from_columns(result.item(index), basis)


def least_squares(
    function: Function,
    op: LeastSquares,
    a: BufferView,
    b: BufferView,
    rcond: BufferView,
    *results: BufferView,
) -> None:
    solution, rank, values, failed = results
    builder, fortran, (rows, columns) = function.builder, Fortran(function, a), a.shape
    sides = fortran.leading(b.shape[1])  # LAPACK needs one at least.
    fortran.require_countable(sides)
    longest = largest(builder, rows, columns)
    matrix, both = fortran.matrix(rows, columns), fortran.matrix(longest, sides)
    # The manual's sizes, for leaves of 25 and at most 32 levels.
    enough = values.size * (320 + 2 * sides) + longest + 80 * sides + 1000
    # LAPACK decides whether it has room for a wide matrix's triangle by counting its elements.
    is_wide = smallest(builder, largest(builder, columns - rows, 0), 1)
    fortran.require_countable(enough + is_wide * rows * rows)
    found, ratio = function.allocate(REAL, values.size), function.allocate(REAL)
    counted = function.allocate(fortran.integer)
    run = fortran.prepare(
        "gelsd",
        *(rows, columns, sides, matrix, matrix.shape[1], both, both.shape[1]),
        *(found, ratio, counted),
        *(
            WorkArray(a.dtype, enough),
            *([WorkArray(REAL, enough, False)] if fortran.is_complex else []),
        ),
        WorkArray(fortran.integer, 107 * values.size, False),
    )
    with function.items() as index:
        both.clear()
        to_columns(matrix, a.item(index))
        to_columns(both, b.item(index))
        ratio[0] = rcond[index]
        failed[index] = run()
        from_columns(solution.item(index), both)
        rank[index] = fortran.widened(counted[0])
        values.item(index).copy_from(found)
