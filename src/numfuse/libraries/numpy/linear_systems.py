"""Solutions, inverses, determinants and Cholesky factors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from numfuse.frontend.values.broadcasting import broadcast_shape, stretch
from numfuse.frontend.values.convert import asarray, equal, fit, require
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.shapes import at_most
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.determinant_slopes import determinant_model
from numfuse.libraries.numpy.matrix_operands import (
    NUMPY_LINALG,
    common_dtype,
    forbid,
    in_double,
    real_dtype,
    result,
    square,
    stack_of_squares,
)
from numfuse.libraries.numpy.operands import one_axis, static
from numfuse.ops import build
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import LU, Cholesky, matrices
from numfuse.ops.factorisations.matrices import diagonal, results_of
from numfuse.ops.slopes import differentiated_as, nan_where

_MOST_SCALED = 16  # So many subnormal pivots, once scaled, still have a normal product.


def zero_pivots(a: Value) -> Value:
    """The passes share this factorisation with the one that solves the system."""
    factors, _, _ = results_of(LU(), StopGradient()(a))
    return build.apply("equal", diagonal(factors), 0)


def as_columns(b: Value) -> Value:
    """A vector as a matrix with one column."""
    return build.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = stack_of_squares(a), asarray(b)
    dtype = common_dtype(a, b)
    if not b.ndim:
        raise ValueError("solve: Input operand 1 does not have enough dimensions")
    left, right = square(in_double(a, dtype)), as_columns(in_double(b, dtype))
    item = (left.shape[-1], right.shape[-1])
    message = "solve: Input operand 1 has a mismatch in its core dimension 0 (size {}, not {})"
    right = fit(right, (*right.shape[:-2], *item), message, right.shape[-2], item[0])
    stack = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    forbid(stretch(zero_pivots(left), (*stack, item[0])), "Singular matrix")
    left, right = (stretch(value, (*stack, *value.shape[-2:])) for value in (left, right))
    x = matrices.sharing(matrices.solve, left, right)
    x = build.reshape(x, x.shape[:-1]) if b.ndim == 1 else x
    return result(x, dtype, a if a.ndim >= b.ndim else b)


@implements(np.linalg.inv)
def inverse(a: Any) -> Any:
    a = stack_of_squares(a)
    dtype = common_dtype(a)
    value = square(in_double(a, dtype))
    forbid(zero_pivots(value), "Singular matrix")
    return result(matrices.solve(value, matrices.identity_like(value)), dtype, a)


def _along_rows(combine: str, rows: Value) -> Value:
    return build.reduce(combine, rows, [rows.ndim - 1])


def _signed_pivots(a: Value) -> Value:
    """Numbers whose product is the determinant."""
    factors, pivots, _ = results_of(LU(), square(a))
    stayed = build.apply("equal", pivots, build.iota(pivots.shape, pivots.ndim - 1))
    return build.select(stayed, diagonal(factors), build.apply("negative", diagonal(factors)))


def _sign_and_logarithm(pivots: Value) -> tuple[Value, Value]:
    sizes = build.apply("absolute", pivots)
    if pivots.dtype.kind == "c":
        signs = build.divide(pivots, build.cast(sizes, pivots.dtype))
    else:
        signs = build.select(build.apply("less", pivots, 0), build.constant(-1.0), 1)
    is_singular = _along_rows("bitwise_or", build.apply("equal", sizes, 0))
    sign, logarithm = _along_rows("multiply", signs), _along_rows("add", build.apply("log", sizes))
    chosen = build.select(is_singular, -math.inf, logarithm)
    chosen = differentiated_as(chosen, lambda: nan_where(is_singular, logarithm))
    return build.select(is_singular, 0, sign), chosen


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    a = stack_of_squares(a)
    dtype = common_dtype(a)
    sign, logarithm = _sign_and_logarithm(_signed_pivots(in_double(a, dtype)))
    return NUMPY_LINALG.SlogdetResult(
        result(sign, dtype, a), result(logarithm, real_dtype(dtype), a)
    )


def _scaled_product(pivots: Value) -> Value:
    """Of a few real numbers, with their exponents added apart, so that none gets out of range."""
    bits = Bitcast(INDEX)(build.apply("absolute", StopGradient()(pivots)))
    biased = build.apply("minimum", build.apply("right_shift", bits, 52), 2045)
    scales = Bitcast(pivots.dtype)(build.apply("left_shift", build.subtract(2046, biased), 52))
    exponent = build.subtract(_along_rows("add", biased), 1023 * pivots.shape[-1])
    found = build.apply("ldexp", _along_rows("multiply", build.multiply(pivots, scales)), exponent)
    return build.select(_along_rows("bitwise_or", build.apply("equal", pivots, 0)), 0, found)


def _determinant(a: Value) -> Value:
    """NumPy goes through logarithms. That matters only where a partial product is out of range."""
    pivots = _signed_pivots(a)
    if a.dtype.kind == "f" and at_most(a.shape[-1], _MOST_SCALED):
        return _scaled_product(pivots)
    sizes = build.apply("absolute", pivots)
    sizes = build.select(build.apply("equal", sizes, 0), 1, sizes)
    spread = _along_rows("multiply", build.apply("maximum", sizes, build.divide(1, sizes)))

    def directly() -> Sequence[Value]:
        return [build.add(_along_rows("multiply", pivots), 0)]  # A zero is positive.

    def by_logarithms() -> Sequence[Value]:
        sign, logarithm = _sign_and_logarithm(pivots)
        return [build.multiply(sign, build.cast(build.apply("exp", logarithm), sign.dtype))]

    in_range = build.reduce("bitwise_and", build.apply("less", spread, 2.0**1000))
    return build.branch(in_range, directly, by_logarithms)[0]


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    a = stack_of_squares(a)
    dtype = common_dtype(a)
    value = square(in_double(a, dtype))
    found = differentiated_as(_determinant(value), lambda: determinant_model(value, _determinant))
    return result(found, dtype, a)


def cholesky_factor(a: Value, upper: bool) -> Value:
    factor, failed = results_of(Cholesky(), matrices.adjoint(a) if upper else a)
    forbid(failed, "Matrix is not positive definite")
    return matrices.adjoint(factor) if upper else factor


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = stack_of_squares(a)
    dtype = common_dtype(a)
    return result(cholesky_factor(square(in_double(a, dtype)), bool(static(upper))), dtype, a)


@implements(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    order = list(range(a.ndim))
    for axis in map(operator.index, () if axes is None else axes):
        place = one_axis(axis, a.ndim) if NUMPY >= (2, 6) else axis
        order.append(order.pop(order.index(place)))
    a = a.transpose(order)
    shape = a.dims[b.ndim - a.ndim :]
    side = dims.product(shape)
    message = "Input arrays must satisfy prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim])"
    require(equal(dims.product(a.dims), side * side), LinAlgError, message)
    flat = _solve(a.reshape(python_int(side), python_int(side)), b.ravel())
    return flat.reshape(tuple(map(python_int, shape)))


@implements(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: Any = 2) -> Any:
    a, ind = asarray(a), operator.index(ind)
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    flat = inverse(a.reshape(python_int(dims.product(a.dims[ind:])), -1))
    return flat.reshape(a.shape[ind:] + a.shape[:ind])
