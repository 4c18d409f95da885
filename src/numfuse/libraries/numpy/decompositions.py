"""QR, eigenvalues and singular values, and what is computed from them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from numfuse.frontend.control.regions import branch
from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import asarray, fit, python_scalar, require, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.linear_systems import as_columns, zero_pivots
from numfuse.libraries.numpy.matrix_operands import (
    NUMPY_LINALG,
    common_dtype,
    forbid,
    in_double,
    one_matrix,
    real_dtype,
    require_finite,
    result,
    square,
    stack_of_matrices,
    stack_of_squares,
)
from numfuse.libraries.numpy.moments import squared_magnitude
from numfuse.libraries.numpy.operands import ABSENT, FLOAT64, converted, example, static, strong
from numfuse.ops import build
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.factorisations import QR, SVD, Eig, Eigh, LeastSquares, matrices
from numfuse.ops.factorisations.matrices import results_of

EIGENVALUES_MAY_BE_REAL = np.linalg.eigvals(np.empty((0, 0))).dtype.kind == "f"


@implements(np.linalg.qr)
def _qr(a: Any, mode: Any = "reduced") -> Any:
    if mode not in ("r", "reduced", "complete"):
        if mode in ("raw", "f", "full", "e", "economic"):
            raise Unlowered
        raise ValueError(f"Unrecognized mode '{mode}'")
    a = stack_of_matrices(a)
    dtype = common_dtype(a)
    r, *q = (result(value, dtype, a) for value in results_of(QR(mode), in_double(a, dtype)))
    return NUMPY_LINALG.QRResult(*q, r) if q else r


def _hermitian(a: Any, triangle: str, vectors: bool) -> list[Any]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = stack_of_squares(a)
    dtype, op = common_dtype(a), Eigh(triangle.upper() == "L", vectors)
    values, *others, failed = results_of(op, square(in_double(a, dtype)))
    forbid(failed, "Eigenvalues did not converge")
    return [result(values, real_dtype(dtype), a), *(result(item, dtype, a) for item in others)]


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: Any = "L") -> Any:
    return NUMPY_LINALG.EighResult(*_hermitian(a, UPLO, vectors=True))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return _hermitian(a, UPLO, vectors=False)[0]


def _general(a: Any, vectors: bool) -> Any:
    """The results for a real matrix are real if every eigenvalue turns out to be."""
    a = stack_of_squares(a)
    dtype = common_dtype(a)
    value = square(in_double(a, dtype))
    require_finite(value, "Array must not contain infs or NaNs")
    *found, failed = results_of(Eig(vectors), value)
    forbid(failed, "Eigenvalues did not converge")

    def as_complex() -> tuple[Any, ...]:
        return tuple(result(item, np.promote_types(dtype, np.complex64), a) for item in found)

    if dtype.kind == "c" or not EIGENVALUES_MAY_BE_REAL:
        return as_complex()
    is_real = build.reduce("bitwise_and", build.apply("equal", build.apply("imag", found[0]), 0))
    return branch(is_real, lambda: tuple(result(item, dtype, a) for item in found), as_complex)


@implements(np.linalg.eig)
def _eig(a: Any) -> Any:
    return NUMPY_LINALG.EigResult(*_general(a, vectors=True))


@implements(np.linalg.eigvals)
def _eigvals(a: Any) -> Any:
    (values,) = _general(a, vectors=False)
    return values


def _hermitian_svd(a: Any, compute_uv: bool) -> Any:
    if not compute_uv:
        return np.sort(abs(_eigvalsh(a)))[..., ::-1]
    values, vectors = _eigh(a)
    order = np.argsort(abs(values))[..., ::-1]
    values = np.take_along_axis(values, order, -1)
    left = np.take_along_axis(vectors, order[..., None, :], -1)
    right = np.conjugate(left * np.copysign(1.0, values)[..., None, :]).mT
    return NUMPY_LINALG.SVDResult(left, abs(values), right)


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    if static(hermitian):
        return _hermitian_svd(a, static(compute_uv))
    a = stack_of_matrices(a)
    dtype = common_dtype(a)
    op = SVD(("full" if static(full_matrices) else "reduced") if static(compute_uv) else "values")
    found, *bases, failed = results_of(op, in_double(a, dtype))
    forbid(failed, "SVD did not converge")
    values = result(found, real_dtype(dtype), a)
    if not bases:
        return values
    return NUMPY_LINALG.SVDResult(result(bases[0], dtype, a), values, result(bases[1], dtype, a))


@implements(np.linalg.svdvals)
def _svdvals(x: Any, /) -> Any:
    return _svd(x, compute_uv=False)


def _longer_side(a: TracedArray) -> Any:
    return python_int(dims.maximum(*a.dims[-2:]))


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = ABSENT) -> Any:
    if rcond is not None and rtol is not ABSENT:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    a = stack_of_squares(a) if static(hermitian) else stack_of_matrices(a)
    if NUMPY >= (2, 6) and a.dtype.kind in "biu":
        a = converted(a, FLOAT64)
    if rtol is None:
        rcond = _longer_side(a) * np.finfo(a.dtype).eps
    elif rcond is None:
        rcond = 1e-15 if rtol is ABSENT else rtol
    if 0 in a.dims[-2:]:
        return fresh(matrices.swapped(a.value))
    dtype = common_dtype(a)
    value = in_double(a, dtype)
    value = matrices.hermitian(square(value), lower=True) if static(hermitian) else value
    forbid(results_of(SVD("reduced"), StopGradient()(value))[-1], "SVD did not converge")
    ratio = broadcast_into(value_of(rcond, FLOAT64), value.shape[:-2])
    return result(matrices.pseudo_inverse(value, ratio), dtype, a)


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = one_matrix(a), asarray(b)
    sides = one_matrix(fresh(as_columns(b.value)))
    dtype, (rows, columns) = common_dtype(a, b), a.dims
    left, count = in_double(a, dtype), sides.dims[1]
    right = fit(in_double(sides, dtype), (rows, count), "Incompatible dimensions", kind=LinAlgError)
    message = "SVD did not converge in Linear Least Squares"
    require_finite(left, message)  # LAPACK would print a complaint, or never end.
    ratio = value_of(np.finfo(FLOAT64).eps * _longer_side(a) if rcond is None else rcond, FLOAT64)
    if ratio.ndim:
        raise Unlowered
    x, rank, values, failed = results_of(LeastSquares(), left, right, ratio)
    forbid(failed, message)
    misfit = fresh(build.subtract(right, matrices.product(left, x)))
    residuals = np.sum(squared_magnitude(misfit), 0).value
    # There are residuals only for a tall matrix of full rank.
    length: dims.Dim = 0
    if not dims.nonnegative(columns - rows):
        is_tall = build.at_most(columns + 1, rows)
        flag = build.cast(build.all_of(is_tall, build.apply("equal", rank, columns)), INDEX)
        length = count * dims.minimum(dims.maximum(flag.dim, 0), 1)
    return (
        result(build.reshape(x, (columns,)) if b.ndim == 1 else x, dtype, a),
        result(build.slice_axis(residuals, 0, 0, length), real_dtype(dtype), a),
        result(rank, np.dtype(np.int32), a),
        result(values, real_dtype(dtype), a),
    )


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    a = asarray(A)
    if a.ndim < 2:
        return python_scalar(value_of(np.any(a != 0), INDEX))
    values = _svd(a, compute_uv=False, hermitian=hermitian)
    if tol is None:
        np.linalg.matrix_rank(np.ones(example(a).shape))  # NumPy 2.4.1 rejects an empty matrix.
        rtol = _longer_side(a) * np.finfo(values.dtype).eps if rtol is None else rtol
        tol = np.max(values, -1, initial=0) * strong(rtol)
    return np.count_nonzero(values > asarray(tol)[..., None], -1)


def _inverse_or_nan(a: Value) -> Value:
    is_singular = build.reduce("bitwise_or", zero_pivots(a), [a.ndim - 2])
    everywhere = build.broadcast(is_singular, a.shape, range(a.ndim - 2))
    return build.select(everywhere, math.nan, matrices.solve(a, matrices.identity_like(a)))


def _values_or_nan(x: Any) -> Any:
    """The singular values that `cond` uses. Before NumPy 2.5, it raises as `svd` does."""
    if NUMPY < (2, 5):
        return _svdvals(x)
    is_finite = np.all(np.isfinite(x), (-2, -1), keepdims=True)
    return np.where(is_finite[..., 0], _svdvals(np.where(is_finite, x, 0)), math.nan)


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    x, p = stack_of_matrices(x), static(p)
    has_elements = build.at_most(1, dims.minimum(*x.dims[-2:]))
    require(has_elements, LinAlgError, "cond is not defined on empty arrays")
    if p in (None, 2, -2):
        values = _values_or_nan(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        dtype = common_dtype(stack_of_squares(x))
        inverse = fresh(_inverse_or_nan(square(in_double(x, dtype))))
        own, other = (
            np.sum(_values_or_nan(item), -1) if p == "nuc" else np.linalg.norm(item, p, (-2, -1))
            for item in (x, inverse)
        )
        ratio = converted(own * other, real_dtype(dtype))
    is_singular = np.isnan(ratio) & ~np.any(np.isnan(x), (-2, -1))
    return result(build.select(is_singular.value, math.inf, ratio.value), ratio.dtype, x)
