"""Shorthand for linear algebra on stacks of matrices, whose stack axes are equal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Primitive, Region, Value, building, emit
from numfuse.ir.types import ArrayType
from numfuse.ops import build
from numfuse.ops.control.calls import custom_jvp
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import LU, SVD, TriangularSolve
from numfuse.ops.reductions import MatMul
from numfuse.ops.tools import drop_axes, repeats
from numfuse.ops.views import Window

_NEGLIGIBLE = 2.0**-44


def results_of(op: Primitive, *operands: Value) -> Sequence[Value]:
    return emit(op, operands).results


def conjugate(value: Value) -> Value:
    return build.apply("conjugate", value) if value.dtype.kind == "c" else value


def real(value: Value) -> Value:
    return build.apply("real", value) if value.dtype.kind == "c" else value


def swapped(a: Value) -> Value:
    return build.move_axis(a, a.ndim - 1, a.ndim - 2)


def adjoint(a: Value) -> Value:
    return conjugate(swapped(a))


def product(first: Value, *others: Value) -> Value:
    """Multiplies from the right, where a narrow factor usually stands."""
    return MatMul()(first, product(*others)) if others else first


def where_row_is(comparison: str, a: Value) -> Value:
    """Compares each element's row number with its column number."""
    return build.apply(comparison, *(build.iota(a.shape, a.ndim - back) for back in (2, 1)))


def keeping(comparison: str, a: Value) -> Value:
    """A triangle or the diagonal, with zeros around it."""
    return build.select(where_row_is(comparison, a), a, 0)


def triangle(a: Value, lower: bool, strict: bool = False) -> Value:
    return keeping(("greater" if lower else "less") + ("" if strict else "_equal"), a)


def identity_like(a: Value) -> Value:
    return build.cast(where_row_is("equal", a), a.dtype)


def diagonal(a: Value) -> Value:
    index = [dims.axis(axis) for axis in (*range(a.ndim - 1), a.ndim - 2)]
    return build.view(a, Window.of((*a.shape[:-2], dims.minimum(*a.shape[-2:])), index))


def by_column(vectors: Value, like: Value) -> Value:
    """Matrices of the type of `like`, with an element of `vectors` all down each column."""
    axes = [*range(like.ndim - 2), like.ndim - 1]
    return build.broadcast(build.cast(vectors, like.dtype), like.shape, axes)


def by_row(vectors: Value, like: Value) -> Value:
    return build.broadcast(build.cast(vectors, like.dtype), like.shape, range(like.ndim - 1))


def hermitian(a: Value, lower: bool) -> Value:
    """The Hermitian matrix that LAPACK sees in one triangle of `a`."""
    own = where_row_is("greater" if lower else "less", a)
    middle = build.cast(real(a), a.dtype)
    return build.select(where_row_is("equal", a), middle, build.select(own, a, adjoint(a)))


def sharing(solver: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """`solver(a, b)`, where the systems that visibly have the same matrix become one."""
    stack = range(a.ndim - 2)
    shared = [axis for axis in repeats(a) if axis in stack]
    if not shared:
        return solver(a, b)
    kept = [*(axis for axis in stack if axis not in shared), a.ndim - 2]
    order = [*kept, *shared, a.ndim - 1]
    moved = build.transpose(b, order)
    wide = (*moved.shape[: len(kept)], dims.product(moved.shape[len(kept) :]))
    solution = solver(drop_axes(a, shared), build.reshape(moved, wide))
    restored = [order.index(axis) for axis in range(a.ndim)]
    return build.transpose(build.reshape(solution, moved.shape), restored)


def divide_by_upper(b: Value, a: Value) -> Value:
    """`b @ inv(U)`, where U is the upper triangle of `a`."""
    return swapped(TriangularSolve(lower=False, transposed=True)(a, swapped(b)))


def substitute(factors: Value, b: Value) -> Value:
    """Solves `L @ U @ x = b`."""
    halfway = TriangularSolve(lower=True, unit=True)(factors, b)
    return TriangularSolve(lower=False)(factors, halfway)


def _region(function: Callable[..., Sequence[Value]], types: Sequence[ArrayType]) -> Region:
    with building(Region()) as region:
        region.results = list(function(*map(region.parameter, types)))
    return region


def with_derivative(
    function: Callable[..., Sequence[Value]], rule: Callable[..., Sequence[Value]], *operands: Value
) -> Sequence[Value]:
    types = [operand.type for operand in operands]
    return custom_jvp(_region(function, types), operands, lambda: _region(rule, types * 2))


def solve(a: Value, b: Value) -> Value:
    """`inv(a) @ b`. Its derivative reuses the factors, without the cost of differentiating them."""

    def plainly(a: Value, b: Value) -> Sequence[Value]:
        factors, _, order = results_of(LU(), a)
        return [substitute(factors, build.reordered(b, order))]

    def rule(a: Value, b: Value, a_tangent: Value, b_tangent: Value) -> Sequence[Value]:
        x = solve(a, b)
        return [x, *plainly(a, build.subtract(b_tangent, product(a_tangent, x)))]

    return with_derivative(plainly, rule, a, b)[0]


def _counts(values: Value, ratio: Value) -> Value:
    """Which singular values are more than `ratio` times the largest."""
    cutoff = build.multiply(build.reduce("maximum", values, [ratio.ndim]), ratio)
    return build.apply("greater", values, build.broadcast(cutoff, values.shape, range(ratio.ndim)))


def truncated_tangent(a: Value, ratio: Value, tangent: Value) -> Value:
    """The tangent of `a` without the singular values that do not count, where `pinv` sees it.

    It differs from that of `a` only if one of those values is more than rounding.
    """
    sizes = results_of(SVD("reduced"), StopGradient()(a))[0]
    is_real = _counts(sizes, build.full(ratio.shape, _NEGLIGIBLE, ratio.dtype))
    is_lost = build.all_of(is_real, build.apply("invert", _counts(sizes, ratio)))

    def corrected() -> Sequence[Value]:
        values, left, right, _ = results_of(SVD("reduced"), a)
        inner = product(adjoint(left), tangent, adjoint(right))
        counts = build.cast(_counts(values, ratio), values.dtype)
        pair = by_row(values, inner), by_column(values, inner)
        is_mixed = build.apply("not_equal", by_row(counts, inner), by_column(counts, inner))
        row_counts = build.apply("not_equal", by_row(counts, inner), 0)
        kept, lost = build.select(row_counts, *pair), build.select(row_counts, *pair[::-1])
        gaps = build.select(is_mixed, build.subtract(kept, lost), 1)
        share = build.divide(lost, build.select(is_mixed, build.add(kept, lost), 1))
        pull = build.add(build.multiply(inner, lost), build.multiply(adjoint(inner), kept))
        extra = build.select(is_mixed, build.multiply(pull, build.divide(share, gaps)), 0)
        return [build.add(tangent, product(left, extra, right))]

    return build.branch(build.reduce("bitwise_or", is_lost), corrected, lambda: [tangent])[0]


def pseudo_inverse(a: Value, ratio: Value) -> Value:
    """Singular values up to `ratio` times the largest count as zero.

    The derivative holds the rank fixed. Unlike the SVD's own, it allows equal singular values.
    """

    def plainly(a: Value, ratio: Value) -> Sequence[Value]:
        values, left, right, _ = results_of(SVD("reduced"), a)
        inverses = build.select(_counts(values, ratio), build.divide(1, values), 0)
        return [product(adjoint(right), adjoint(build.multiply(left, by_column(inverses, left))))]

    def rule(a: Value, ratio: Value, tangent: Value, _: Value) -> Sequence[Value]:
        inverse, tangent = pseudo_inverse(a, ratio), truncated_tangent(a, ratio, tangent)
        first = product(product(inverse, adjoint(inverse)), adjoint(tangent))
        second = product(product(adjoint(tangent), adjoint(inverse)), inverse)
        # This grouping makes no square matrix with a side as long as a tall `a`.
        inner = build.add(product(inverse, tangent), product(first, a))
        moved = build.subtract(build.add(first, second), product(inner, inverse))
        return [inverse, build.subtract(moved, product(product(inverse, a), second))]

    return with_derivative(plainly, rule, a, ratio)[0]
