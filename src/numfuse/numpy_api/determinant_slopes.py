"""Formulas for the determinant whose derivatives hold for singular matrices too.

The derivative of an LU factorisation divides by the pivots, so it fails where one of them is small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.build import apply, multiply, select
from numfuse.ops.factorisations import LU, SVD
from numfuse.ops.markers import StopGradient
from numfuse.ops.rules import matrices
from numfuse.ops.rules.matrices import adjoint, by_column, by_row, product, results_of
from numfuse.ops.slopes import differentiated_as, order
from numfuse.ops.views import Window

_EXPANDED = 3  # The longest side for which the determinant is written out.
_SMALL_PIVOT = 2.0**-17  # As a share of its column. A second derivative loses that many bits.
_TINY_PIVOT = 2.0**-60
_SMALLEST_VALUE = 2.0**-100  # Far below rounding, and still safe to divide by.


def _block(a: Value, row: dims.Dim, rows: dims.Dim, column: dims.Dim, columns: dims.Dim) -> Value:
    return build.slice_axis(build.slice_axis(a, a.ndim - 2, row, rows), a.ndim - 1, column, columns)


def _expanded(a: Value, rows: Sequence[int]) -> Value:
    """Laplace's expansion of the minor that has these rows, and as many of the first columns."""
    stack, found = a.shape[:-2], None
    for place, row in enumerate(reversed(rows)):
        index: list[dims.Dim] = [*map(dims.axis, range(len(stack))), row, len(rows) - 1]
        term = build.view(a, Window.of(stack, index))
        if others := [other for other in rows if other != row]:
            term = multiply(term, _expanded(a, others))
        found = apply("subtract" if place % 2 else "add", found, term) if found else term
    return found or build.full(stack, 1, a.dtype)


def _padded(a: Value) -> Value:
    """`a` with as much of an identity matrix as it takes to have a block to expand."""
    side = dims.maximum(a.shape[-1], _EXPANDED)
    identity = matrices.identity_like(build.full((*a.shape[:-2], side, side), 0, a.dtype))
    return build.update(identity, Window.whole(a.shape), a)


def _balanced(a: Value) -> tuple[Value, Value]:
    """`a` with rows and columns scaled to about 1, and the factor that its determinant lacks."""
    exponents = []
    for axis, spread in ((a.ndim - 1, by_row), (a.ndim - 2, by_column)):
        largest = build.reduce("maximum", apply("absolute", StopGradient()(a)), [axis])
        # A row of zeros takes the least scale, which its rounding errors then have too.
        is_sized = apply("greater", largest, 0)
        least = build.reduce("minimum", select(is_sized, largest, 1), [a.ndim - 2])
        least = build.broadcast(least, largest.shape, range(a.ndim - 2))
        exponent = apply("rint", apply("log2", select(is_sized, largest, least)))
        a = build.divide(a, spread(apply("exp2", exponent), a))
        exponents.append(build.reduce("add", exponent, [a.ndim - 2]))
    return a, build.cast(apply("exp2", build.add(*exponents)), a.dtype)


def _by_singular_values(a: Value, by_pivots: Callable[[Value], Value]) -> Value:
    """Fixed rotations take the smallest singular values to one corner, which is written out."""
    a, factor = _balanced(_padded(a))
    fixed = StopGradient()(a)
    values, left, right, _ = results_of(SVD("reduced"), select(apply("isfinite", fixed), fixed, 0))
    is_divisor = apply("less", build.iota(values.shape, a.ndim - 2), a.shape[-1] - _EXPANDED)
    values = select(is_divisor, apply("maximum", values, _SMALLEST_VALUE), values)
    diagonal = matrices.keeping("equal", by_row(values, a))
    b = differentiated_as(diagonal, lambda: product(adjoint(left), a, adjoint(right)))
    large, corner = (0, a.shape[-1] - _EXPANDED), (a.shape[-1] - _EXPANDED, _EXPANDED)
    head = _block(b, *large, *large)
    coupling = product(_block(b, *corner, *large), matrices.solve(head, _block(b, *large, *corner)))
    schur = _expanded(build.subtract(_block(b, *corner, *corner), coupling), range(_EXPANDED))
    return functools.reduce(
        multiply, [by_pivots(head), schur, by_pivots(product(left, right)), factor]
    )


def determinant_model(a: Value, by_pivots: Callable[[Value], Value]) -> Value:
    """The determinants of a stack of matrices, where `by_pivots` is the usual formula."""
    side = a.shape[-1]
    if isinstance(side, int) and side <= _EXPANDED:
        return _expanded(a, range(side))
    factors, _, _ = results_of(LU(), StopGradient()(a))
    sizes = apply("absolute", matrices.triangle(factors, lower=False))
    share = _TINY_PIVOT if order.get() == 1 else _SMALL_PIVOT
    limits = multiply(build.reduce("maximum", sizes, [a.ndim - 2]), share)
    is_singular = build.reduce("bitwise_or", apply("less_equal", matrices.diagonal(sizes), limits))
    sides = (lambda: [_by_singular_values(a, by_pivots)], lambda: [by_pivots(a)])
    return build.branch(is_singular, *sides)[0]
