"""LU, Cholesky and triangular systems. Each sum is in the order of OpenBLAS's unblocked code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from numfuse.backends.codegen.llvm.vectors import Lanes
from numfuse.backends.codegen.routines.function import Size
from numfuse.backends.codegen.routines.small.items import Array, Element, Items, Variable, where
from numfuse.ir.types import BOOL, INDEX
from numfuse.ops.factorisations import LU, REAL, Cholesky, TriangularSolve

_CANCELLED = 2.0**-40  # What is so small a share of its terms may be zero in other arithmetic.
_MOST_HELD = 8  # Columns of a solution that are worked on together.


def _magnitude(element: Element) -> Element:
    """The measure by which LAPACK chooses pivots."""
    size = abs(element.real())
    return size + abs(element.imag()) if element.dtype.kind == "c" else size


def _is_clear(size: Element, terms: Element) -> Element:
    """Whether a pivot is an ordinary number, and more than what rounding leaves of these terms."""
    return (size > terms * _CANCELLED + 2.0**-1000) & (size < 2.0**1000)


def _exchange(items: Items, arrays: Sequence[Array], row: Size, pivot: Element) -> None:
    """Swap a row with the one at `pivot`, which is another for each lane."""
    columns = [(x, column) for x in arrays for column in range(x.buffer.size // x.side)]

    def at(array: Array, i: Size, column: int) -> Size:
        return i * (array.buffer.size // array.side) + column

    top = [array[at(array, row, column)] for array, column in columns]
    if items.lanes.width == 1 and not items.is_unrolled:
        other = items.builder.index(pivot.value)
        for (array, column), old in zip(columns, top, strict=True):
            array[at(array, row, column)] = array[at(array, other, column)]
            array[at(array, other, column)] = old
        return
    chosen = list(map(Variable, top))
    for i in items.range(row + 1, arrays[0].side):
        swaps = pivot.equals(items.number(i, INDEX))
        for (array, column), old, new in zip(columns, top, chosen, strict=True):
            own = array[at(array, i, column)]
            new.value = where(swaps, own, new.value)
            array[at(array, i, column)] = where(swaps, old, own)
    for (array, column), new in zip(columns, chosen, strict=True):
        array[at(array, row, column)] = new.value


def lu(items: Items, op: LU, a: Array, factors: Array, pivots: Array, order: Array) -> Element:
    """Column by column."""
    side, dtype, is_sure = a.side, a.buffer.dtype, Variable(items.number(True, BOOL))
    for at in items.range(0, side * side):
        factors[at] = a[at]
    for i in items.range(0, side):
        order[i] = items.number(i, INDEX)

    def eliminate(i: Size, j: Size, count: Size) -> Element:
        rest = factors[i, j] - items.dot(0, count, lambda k: (factors[i, k], factors[k, j]), dtype)
        factors[i, j] = rest
        return _magnitude(rest)

    for j in items.range(0, side):
        above, largest = Variable(items.number(0)), Variable(items.number(-1))
        pivot = Variable(items.number(j, INDEX))
        for i in items.range(0, j):
            above.value = above.value.at_least(eliminate(i, j, i))
        largest.value = eliminate(j, j, j)
        for i in items.range(j + 1, side):
            size = eliminate(i, j, j)
            pivot.value = where(size > largest.value, items.number(i, INDEX), pivot.value)
            largest.value = largest.value.at_least(size)
        pivots[j] = pivot.value
        _exchange(items, [factors, order], j, pivot.value)
        is_sure.value &= _is_clear(largest.value, above.value)
        # A column of zeros stays as it is, and a subnormal pivot has no finite reciprocal.
        is_small = largest.value < float(np.finfo(REAL).tiny)
        boost = where(is_small, items.number(2.0**64), 1).astype(dtype)
        inverse = where(largest.value.equals(0), 0, (factors[j, j] * boost).reciprocal())
        for i in items.range(j + 1, side):
            factors[i, j] = factors[i, j] * boost * inverse
    return is_sure.value


def cholesky(items: Items, op: Cholesky, a: Array, factor: Array, failed: Array) -> Element:
    """Column by column. As in OpenBLAS, NaN is no failure."""
    side, dtype = a.side, a.buffer.dtype
    is_sure, has_failed = (Variable(items.number(truth, BOOL)) for truth in (True, False))

    def rest(i: Size, j: Size) -> Element:
        return a[i, j] - items.dot(0, j, lambda k: (factor[i, k], factor[j, k].conjugate()), dtype)

    for j in items.range(0, side):
        square = rest(j, j).real()
        has_failed.value |= square <= 0
        is_sure.value &= _is_clear(square, a[j, j].real())
        root = square.sqrt()
        factor[j, j], inverse = root.astype(dtype), root.reciprocal().astype(dtype)
        for i in items.range(j + 1, side):
            factor[i, j], factor[j, i] = rest(i, j) * inverse, items.number(0, dtype)
    failed[0] = has_failed.value
    return is_sure.value


def triangular_solve(items: Items, op: TriangularSolve, a: Array, b: Array, x: Array) -> None:
    """Several columns at a time: in registers of their own, or for one item, in a vector."""
    builder, sides = items.builder, b.buffer.shape[1]

    def entry(i: Size, k: Size) -> Element:
        return a[k, i] if op.transposed else a[i, k]

    width = items.target.lanes(REAL.itemsize)
    if (
        items.lanes.width > 1
        or sides == 1
        or (isinstance(sides, int) and items.is_unrolled and sides <= 4)
    ):
        held = max(n for n in range(1, _MOST_HELD + 1) if sides % n == 0)
        for part in replace(items, is_unrolled=held == sides).range(0, sides // held):
            _substitute(op, entry, b, x, [part * held + column for column in range(held)])
        return
    with builder.loop(0, sides, width) as loop:
        active = (
            width
            if isinstance(sides, int) and sides % width == 0
            else builder.minimum(sides - loop.index, width)
        )
        if isinstance(sides, int) and sides < width:
            active = sides
        wide = replace(items, lanes=Lanes(width, active))
        right, solution = (replace(array, items=wide) for array in (b, x))
        _substitute(op, lambda i, k: wide.spread(entry(i, k)), right, solution, [loop.index])


def _substitute(
    op: TriangularSolve,
    entry: Callable[[Size, Size], Element],
    b: Array,
    x: Array,
    columns: Sequence[Size],
) -> None:
    items, side, is_forward = b.items, b.side, op.lower != op.transposed
    for i in items.range(0, side, backwards=not is_forward):
        totals = [Variable(items.number(0, b.buffer.dtype)) for _ in columns]
        for k in items.range(0, i) if is_forward else items.range(i + 1, side, backwards=True):
            factor = entry(i, k)
            for total, column in zip(totals, columns, strict=True):
                total.value = factor.multiply_add(x[k, column], total.value)
        for total, column in zip(totals, columns, strict=True):
            rest = b[i, column] - total.value
            x[i, column] = rest if op.unit else rest / entry(i, i)
