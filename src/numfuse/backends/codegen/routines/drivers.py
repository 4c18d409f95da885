"""Banded systems, Schur forms and parts of spectra, by the LAPACK drivers that SciPy uses."""

from __future__ import annotations

import dataclasses

from numfuse.backends.codegen.llvm import maths
from numfuse.backends.codegen.routines.fortran import Fortran, WorkArray, from_columns, to_columns
from numfuse.backends.codegen.routines.function import BufferView, Function
from numfuse.ops.factorisations import REAL
from numfuse.ops.factorisations.drivers import BandedSolve, PartialEigh, Schur

_BLOCK = 64


def banded_solve(
    function: Function, op: BandedSolve, bands: BufferView, b: BufferView, *results: BufferView
) -> None:
    builder, fortran, (side, count) = function.builder, Fortran(function, b), b.shape
    (x, failed), is_vector = results, count == 1
    is_tridiagonal = op.upper == 1 and op.lower == (0 if op.is_definite else 1)
    # Pivoting fills in as many more bands as lie below the diagonal.
    height = 2 * op.lower + op.upper + 1
    room = function.allocate(b.dtype, *(bands.shape if is_tridiagonal else (side + 1, height)))
    sides = x if is_vector else fortran.matrix(side, count)
    extra = function.allocate(REAL if op.is_definite else fortran.integer, side)
    with function.items() as index:
        right = x.item(index) if is_vector else sides
        right.copy_from(b.item(index)) if is_vector else to_columns(right, b.item(index))
        solution = (right, fortran.leading(side))
        if not is_tridiagonal:
            to_columns(dataclasses.replace(room, data=room.pointer(op.lower)), bands.item(index))
            given = (count, room, height)
            if op.is_definite:
                failed[index] = fortran.lapack("pbsv", "U", side, op.upper, *given, *solution)
            else:
                widths = (op.lower, op.upper)
                failed[index] = fortran.lapack("gbsv", side, *widths, *given, extra, *solution)
        else:
            room.copy_from(bands.item(index))
            above, middle, below = (room.part(at, side) for at in (1, side, 2 * side))
            if not op.is_definite:
                failed[index] = fortran.lapack("gtsv", side, count, below, middle, above, *solution)
            else:
                with builder.loop(0, side) as loop:  # It takes a real diagonal, and the lower band.
                    at, target = loop.index, function.target
                    extra[at] = maths.cast(builder, target, middle[at], b.dtype, REAL)
                    if fortran.is_complex:
                        room[at] = maths.apply(builder, target, "conjugate", b.dtype, [room[at]])
                failed[index] = fortran.lapack("ptsv", side, count, extra, above, *solution)
        if not is_vector:
            from_columns(x.item(index), sides)


def partial_eigh(
    function: Function, op: PartialEigh, a: BufferView, values: BufferView, *others: BufferView
) -> None:
    *vectors, failed = others
    fortran, side, count = Fortran(function, a), a.shape[0], values.shape[0]
    matrix, basis = fortran.matrix(side, side), fortran.matrix(side, count if vectors else 1)
    found, zero = function.allocate(REAL, side), function.allocate(REAL)
    zero.clear()
    leading, enough = fortran.leading(side), side * _BLOCK + 1
    run = fortran.prepare(
        "heevr" if fortran.is_complex else "syevr",
        *("V" if vectors else "N", "I", "L" if op.lower else "U", side, matrix, leading),
        *(zero, zero, op.first + 1, op.first + count, zero, function.allocate(fortran.integer)),
        *(found, basis, leading, function.allocate(fortran.integer, 2 * side)),
        *(WorkArray(a.dtype, enough), *([WorkArray(REAL, enough)] if fortran.is_complex else [])),
        WorkArray(fortran.integer, 10 * side + 1),
    )
    with function.items() as index:
        to_columns(matrix, a.item(index))
        failed[index] = run()
        values.item(index).copy_from(found)
        for result in vectors:
            from_columns(result.item(index), basis)


def schur(function: Function, op: Schur, a: BufferView, *results: BufferView) -> None:
    fortran, side = Fortran(function, a), a.shape[0]
    matrix, basis = fortran.matrix(side, side), fortran.matrix(side, side)
    unused, leading = function.allocate(fortran.integer, side + 1), fortran.leading(side)
    values = [function.allocate(a.dtype, side) for _ in range(1 if fortran.is_complex else 2)]
    run = fortran.prepare(
        "gees",
        *("V", "N", unused, side, matrix, leading, unused, *values, basis, leading),
        WorkArray(a.dtype, _BLOCK * side + 1),
        *([function.allocate(REAL, side)] if fortran.is_complex else []),
        unused,
    )
    with function.items() as index:
        to_columns(matrix, a.item(index))
        results[2][index] = run()
        from_columns(results[0].item(index), matrix)
        from_columns(results[1].item(index), basis)
