"""Shorthand for linear algebra on stacks of matrices, whose stack axes are equal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Primitive, Region, Value, building, emit
from numfuse.ir.types import ArrayType
from numfuse.ops import build
from numfuse.ops.calls import custom_jvp
from numfuse.ops.factorisations import LU, SVD, TriangularSolve
from numfuse.ops.reductions import MatMul
from numfuse.ops.rules.tools import drop_axes, repeats
from numfuse.ops.views import Window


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


def _with_derivative(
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

    return _with_derivative(plainly, rule, a, b)[0]


def pseudo_inverse(a: Value, ratio: Value) -> Value:
    """Singular values up to `ratio` times the largest count as zero.

    The derivative holds the rank fixed. Unlike the SVD's own, it allows equal singular values.
    """

    def plainly(a: Value, ratio: Value) -> Sequence[Value]:
        values, left, right, _ = results_of(SVD("reduced"), a)
        stack = range(ratio.ndim)
        cutoff = build.multiply(build.reduce("maximum", values, [ratio.ndim]), ratio)
        counts = build.apply("greater", values, build.broadcast(cutoff, values.shape, stack))
        inverses = build.select(counts, build.divide(1, values), 0)
        return [product(adjoint(right), adjoint(build.multiply(left, by_column(inverses, left))))]

    def rule(a: Value, ratio: Value, tangent: Value, _: Value) -> Sequence[Value]:
        inverse = pseudo_inverse(a, ratio)
        first = product(product(inverse, adjoint(inverse)), adjoint(tangent))
        second = product(product(adjoint(tangent), adjoint(inverse)), inverse)
        # This grouping makes no square matrix with a side as long as a tall `a`.
        inner = build.add(product(inverse, tangent), product(first, a))
        moved = build.subtract(build.add(first, second), product(inner, inverse))
        return [inverse, build.subtract(moved, product(product(inverse, a), second))]

    return _with_derivative(plainly, rule, a, ratio)[0]
