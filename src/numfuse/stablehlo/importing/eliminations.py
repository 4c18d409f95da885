"""Rules for the LAPACK routines that the graph has no primitive for, as loops over columns."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.build import add, apply, cast, divide, multiply, select, subtract
from numfuse.ops.factorisations.matrices import adjoint, conjugate, identity_like, product, real
from numfuse.ops.tools import counted_loop, row, row_window
from numfuse.stablehlo.importing.linear_algebra import lapack
from numfuse.stablehlo.importing.translation import OpContext


def _part(a: Value, back: int, at: Dim) -> Value:
    """A row (2) or a column (1) of each matrix, which is still a matrix."""
    return build.slice_axis(a, a.ndim - back, at, 1)


def _with_column(a: Value, at: Dim, column: Value) -> Value:
    return build.update(a, build.slice_window(a.shape, a.ndim - 1, at, 1), column)


def _compared(comparison: str, a: Value, back: int, at: Dim) -> Value:
    return apply(comparison, build.iota(a.shape, a.ndim - back), at)


def _reflected(a: Value, column: Value, at: Dim, factor: Value) -> Value:
    """`(I - factor v v*) a`, where `v` is the part of `column` below row `at`, under a 1."""
    unit = cast(_compared("equal", column, 2, at), a.dtype)
    vector = select(_compared("greater", column, 2, at), column, unit)
    return subtract(a, product(vector, factor, adjoint(vector), a))


@lapack("geqrf")
def _geqrf(site: OpContext, a: Value) -> list[Value]:
    """Householder's QR, with LAPACK's signs. The reflectors lie below the diagonal."""
    count = dims.minimum(*a.shape[-2:])

    def step(at: Dim, a: Value, factors: Value) -> list[Value]:
        column = _part(a, 1, at)
        first, is_below = _part(column, 2, at), _compared("greater", column, 2, at)
        sizes = apply("absolute", select(_compared("less", column, 2, at), 0, column))
        # Scaling keeps the squares in range.
        scale = apply("maximum", build.reduce("maximum", sizes, [a.ndim - 2]), 1e-300)
        sizes = divide(sizes, build.broadcast(scale, sizes.shape, [*range(a.ndim - 2), a.ndim - 1]))
        length = apply("sqrt", build.reduce("add", multiply(sizes, sizes), [a.ndim - 2]))
        length = build.reshape(multiply(length, scale), first.shape)
        is_mixed = build.all_of(is_below, apply("not_equal", column, 0))
        needed = build.any_of(
            build.reshape(build.reduce("bitwise_or", is_mixed, [a.ndim - 2]), first.shape),
            apply("not_equal", first, cast(real(first), a.dtype)),
        )
        mirrored = cast(apply("negative", apply("copysign", length, real(first))), a.dtype)
        pivot = select(needed, mirrored, first)
        factor = select(needed, divide(subtract(pivot, first), pivot), 0)
        divisor = build.broadcast(select(needed, subtract(first, pivot), 1), column.shape)
        column = select(
            _compared("equal", column, 2, at), build.broadcast(pivot, column.shape), column
        )
        column = select(is_below, divide(column, divisor), column)
        a = select(_compared("greater", a, 1, at), _reflected(a, column, at, conjugate(factor)), a)
        return [_with_column(a, at, column), _with_column(factors, at, factor)]

    a, factors = counted_loop(count, [a, build.full((*a.shape[:-2], 1, count), 0, a.dtype)], step)
    return [a, build.reshape(factors, (*a.shape[:-2], count))]


@lapack("orgqr", "ungqr")
def _orgqr(site: OpContext, a: Value, factors: Value) -> list[Value]:
    count = factors.shape[-1]
    factors = build.reshape(factors, (*a.shape[:-2], 1, count))

    def step(done: Dim, basis: Value) -> list[Value]:
        at = count - 1 - done
        return [_reflected(basis, _part(a, 1, at), at, _part(factors, 1, at))]

    return list(counted_loop(count, [identity_like(a)], step))


@lapack("gtsv")
def _gtsv(
    site: OpContext, below: Value, middle: Value, above: Value, b: Value
) -> list[Value | None]:
    """Gaussian elimination with partial pivoting, whose exchanges fill a second diagonal.

    A row is its three entries from the diagonal on, and then its right-hand sides.
    """
    count, last = b.shape[-2], b.ndim - 1
    is_last = apply("equal", build.iota(above.shape, last - 1), count - 1)
    entries = [below, middle, select(is_last, 0, above)]
    columns = [build.reshape(entry, (*entry.shape, 1)) for entry in entries]
    rows = build.move_axis(build.concatenate([*columns, b], last), last - 1, 0)
    shape, width = rows.shape[1:], b.shape[-1]

    def entry(line: Value, at: int, shape: Shape) -> Value:
        return build.broadcast(_part(line, 1, at), shape)

    def shifted(line: Value) -> Value:
        band, sides = (build.slice_axis(line, last - 1, *span) for span in ((1, 2), (3, width)))
        return build.concatenate([band, build.full((*shape[:-1], 1), 0, b.dtype), sides], last - 1)

    def eliminate(at: Dim, rows: Value) -> list[Value]:
        upper, lower = shifted(row(rows, at)), row(rows, at + 1)
        swaps = apply(
            "less", *(apply("absolute", entry(each, 0, shape)) for each in (upper, lower))
        )
        upper, lower = select(swaps, lower, upper), select(swaps, upper, lower)
        ratio = divide(entry(lower, 0, shape), entry(upper, 0, shape))
        rows = build.update(rows, row_window(rows.shape, [at]), upper)
        rest = subtract(lower, multiply(ratio, upper))
        return [build.update(rows, row_window(rows.shape, [at + 1]), rest)]

    (rows,) = counted_loop(dims.maximum(count - 1, 0), [rows], eliminate)
    end = row_window(rows.shape, [count - 1])
    rows = build.update(rows, end, shifted(build.view(rows, end))) if count != 0 else rows

    def substitute(done: Dim, x: Value) -> list[Value]:
        at, sides = count - 1 - done, x.shape[1:]
        line = row(rows, at)
        known = add(*(multiply(entry(line, k, sides), row(x, at + k)) for k in (1, 2)))
        rest = subtract(build.slice_axis(line, last - 1, 3, width), known)
        return [build.update(x, row_window(x.shape, [at]), divide(rest, entry(line, 0, sides)))]

    (x,) = counted_loop(
        count, [build.full((count + 2, *shape[:-1], width), 0, b.dtype)], substitute
    )
    is_singular = build.reduce("bitwise_or", apply("equal", _part(rows, 1, 0), 0), [0, last])
    return [
        None,
        None,
        None,
        build.move_axis(build.slice_axis(x, 0, 0, count), 0, last - 1),
        is_singular,
    ]
