"""What `np.linalg` has too, under SciPy's names and keywords."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numfuse.frontend.control.regions import branch
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, fit, require, truth
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.libraries.numpy.linear_systems import cholesky_factor
from numfuse.libraries.numpy.matrix_operands import forbid, require_finite
from numfuse.libraries.numpy.operands import static
from numfuse.libraries.scipy.linalg import solve_assuming
from numfuse.libraries.scipy.linalg.operands import asked, held, like, operands, squares
from numfuse.ops import build
from numfuse.ops.factorisations import Eig, Eigh, TriangularSolve, matrices
from numfuse.ops.factorisations.drivers import PartialEigh
from numfuse.ops.factorisations.matrices import adjoint, results_of
from numfuse.ops.slopes import order


def _given(**options: Any) -> dict[str, Any]:
    return {name: static(value) for name, value in options.items() if value is not None}


def inv(
    a: Any, overwrite_a: Any = False, check_finite: Any = True, *, assume_a: Any = None,
    lower: Any = None,
) -> Any:  # fmt: skip
    model = asked("inv", asarray(a), **_given(assume_a=assume_a, lower=lower))
    value = squares(operands(check_finite, a)[1][0]).value
    one = matrices.identity_like(value)
    return like(
        fresh(solve_assuming(assume_a, value, one, bool(static(lower)), model.dtype)), model
    )


def det(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return like(np.linalg.det(squares(operands(check_finite, a)[1][0])), asked("det", asarray(a)))


def _length(x: Any) -> Any:
    """As BLAS's, whose squares neither overflow nor vanish."""

    def rescaled() -> Any:
        largest = abs(held(x)).max(initial=0.0)
        scale = np.where((largest > 0) & (largest < np.inf), largest, 1.0)
        return np.linalg.norm(x / scale) * scale

    plain = np.linalg.norm(x)
    return branch(truth((plain > 1e-140) & (plain < 1e140)), lambda: plain, rescaled)


def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True
) -> Any:
    a, ord, keepdims = asarray(a), static(ord), static(keepdims)
    model = asked("norm", a, **_given(ord=ord, axis=axis, keepdims=keepdims))
    (x,) = operands(check_finite, a)[1]
    if 0 in a.dims:
        raise Unlowered
    if type(model) is float and a.ndim == 1:
        return like(_length(x), model)
    return like(np.linalg.norm(a, ord, axis, keepdims), model)


def _spectrum(a: Any, lower: bool, vectors: bool, subset: Any, is_robust: bool) -> list[Any]:
    first, count = 0, a.shape[0]
    if subset:
        first, last = map(operator.index, subset)
        is_valid = build.all_of(build.constant(0 <= first <= last), build.at_most(last + 1, count))
        require(is_valid, ValueError, "Requested eigenvalue indices are not valid")
        count = last + 1 - first
    if is_part := bool(subset) and order.get() is None:
        op: Any = PartialEigh(lower, vectors, first, count)
    else:  # A derivative needs every vector.
        op = (
            PartialEigh(lower, True, 0, a.shape[0])
            if is_robust and vectors
            else Eigh(lower, vectors)
        )
    *found, failed = results_of(op, a)
    forbid(failed, "The eigenvalues did not converge")
    return [build.slice_axis(one, one.ndim - 1, 0 if is_part else first, count) for one in found]


def eigh(
    a: Any, b: Any = None, *, lower: Any = True, eigvals_only: Any = False,
    overwrite_a: Any = False, overwrite_b: Any = False, type: Any = 1, check_finite: Any = True,
    subset_by_index: Any = None, subset_by_value: Any = None, driver: Any = None,
) -> Any:  # fmt: skip
    given = [asarray(item) for item in (a, b) if item is not None]
    lower, vectors, type = bool(static(lower)), not static(eigvals_only), static(type)
    subsets = {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value}
    are_pairs = all(one is None or isinstance(one, tuple | list) for one in subsets.values())
    if any(one.ndim != 2 for one in given) or not are_pairs:
        raise Unlowered
    tiny = {
        name: (0, 1 + 8 * ("value" in name)) for name, one in subsets.items() if one is not None
    }
    model = asked("eigh", *given, eigvals_only=not vectors, type=type, driver=driver, **tiny)
    matrix, *other = (squares(one).value for one in operands(check_finite, *given)[1])
    if other:  # With `b = L @ L.H`, it is an ordinary problem in another basis.
        metric = fit(other[0], matrix.shape, "wrong b dimensions")
        factor = cholesky_factor(metric if lower else adjoint(metric), upper=False)
        matrix, divide = matrices.hermitian(matrix, lower), TriangularSolve(lower=True)
        if type == 1:
            matrix = divide(factor, adjoint(divide(factor, matrix)))
        else:
            matrix = matrices.product(adjoint(factor), matrix, factor)
    is_robust = driver == "evr" or not (driver or other)
    values, *basis = _spectrum(matrix, lower, vectors, subset_by_index, is_robust)
    if other and basis and type == 3:
        basis = [matrices.product(factor, *basis)]
    elif other and basis:
        basis = [TriangularSolve(True, transposed=True)(matrices.conjugate(factor), *basis)]
    found = list(map(fresh, (values, *basis)))
    if subset_by_value is not None:
        low, high = subset_by_value
        require(truth(low < high), ValueError, "Requested eigenvalue bounds are not valid")
        found = [one[..., (found[0] > low) & (found[0] <= high)] for one in found]
    return like(tuple(found) if vectors else found[0], model)


def eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    if "eigvals_only" in options:
        raise Unlowered
    return eigh(a, b, eigvals_only=True, **options)


def eig(
    a: Any, b: Any = None, left: Any = False, right: Any = True, overwrite_a: Any = False,
    overwrite_b: Any = False, check_finite: Any = True, homogeneous_eigvals: Any = False,
) -> Any:  # fmt: skip
    dtype, (matrix,) = operands(check_finite, a)
    if b is not None or static(left) or static(homogeneous_eigvals) or matrix.ndim != 2:
        raise Unlowered
    model, value = asked("eig", asarray(a), right=static(right)), squares(matrix).value
    require_finite(value, "eig algorithm (geev) did not converge")
    *found, failed = results_of(Eig(bool(static(right))), value)
    forbid(failed, "eig algorithm (geev) did not converge")
    wide = np.promote_types(dtype, np.complex64)
    values, *vectors = (fresh(build.cast(one, wide), layout_known=False) for one in found)
    if not vectors:
        return like(values, model)
    if model[1].dtype.kind == "c":
        return like((values, *vectors), model)
    is_real = truth(np.all(values.imag == 0))
    return like(values, model[0]), branch(is_real, vectors[0].real.copy, vectors[0].copy)


def eigvals(
    a: Any, b: Any = None, overwrite_a: Any = False, check_finite: Any = True,
    homogeneous_eigvals: Any = False,
) -> Any:  # fmt: skip
    asked("eigvals", asarray(a), None, overwrite_a, check_finite, homogeneous_eigvals)
    return eig(a, b, False, False, False, False, check_finite, homogeneous_eigvals)


def svd(
    a: Any, full_matrices: Any = True, compute_uv: Any = True, overwrite_a: Any = False,
    check_finite: Any = True, lapack_driver: Any = "gesdd",
) -> Any:  # fmt: skip
    options = _given(full_matrices=full_matrices, compute_uv=compute_uv)
    model = asked("svd", asarray(a), lapack_driver=lapack_driver, **options)
    (matrix,) = operands(check_finite, a)[1]
    forbid(truth(np.isnan(matrix).any()), "A has a NaN entry", ValueError)
    return like(np.linalg.svd(matrix, **options), model)


def svdvals(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return svd(a, compute_uv=False, check_finite=check_finite)


def qr(
    a: Any, overwrite_a: Any = False, lwork: Any = None, mode: Any = "full", pivoting: Any = False,
    check_finite: Any = True,
) -> Any:  # fmt: skip
    if lwork is not None or static(pivoting) or mode not in ("full", "r", "economic"):
        raise Unlowered
    model, (matrix,) = asked("qr", asarray(a), mode=mode), operands(check_finite, a)[1]
    if mode != "r":
        return like(np.linalg.qr(matrix, "complete" if mode == "full" else "reduced"), model)
    top, r = asarray(np.linalg.qr(matrix, "r")), np.zeros_like(matrix)
    r[..., : top.shape[-2], :] = top
    return like((r,), model)


def lstsq(
    a: Any, b: Any, cond: Any = None, overwrite_a: Any = False, overwrite_b: Any = False,
    check_finite: Any = True, lapack_driver: Any = None,
) -> Any:  # fmt: skip
    dtype, (matrix, sides) = operands(check_finite, a, b)
    tall = np.eye(3, 2, dtype=dtype), np.ones((3, 2)[: sides.ndim], dtype)
    model, deficient = (asked("lstsq", one, tall[1]) for one in (tall[0], 0 * tall[0]))
    is_plain = matrix.ndim == 2 and sides.ndim in (1, 2) and 0 not in matrix.dims
    if not is_plain or lapack_driver not in (None, "gelsd", "gelss"):
        raise Unlowered
    sides = fresh(fit(sides.value, (matrix.dims[0], *sides.dims[1:]), "Shape mismatch"))
    ratio = np.finfo(dtype).eps if cond is None else cond
    x, misfits, rank, values = np.linalg.lstsq(matrix, sides, ratio)
    has_residues = build.at_most(1, asarray(misfits).dims[0])
    if deficient[1].shape != (0,):  # From SciPy 1.18 on, a tall matrix of lower rank gives NaNs.
        has_residues = build.at_most(matrix.dims[1] + 1, matrix.dims[0])
        filler = current().call(np.full, sides.shape[1:] or 1, np.nan)
        misfits = np.concatenate([misfits, filler])[: filler.shape[0]]
    residues = branch(
        has_residues,
        lambda: like(misfits if sides.ndim == 2 else misfits.sum(), model[1]),
        lambda: misfits[:0].astype(dtype),
    )
    return like(x, model[0]), residues, like(rank, model[2]), like(values, model[3])


def pinv(
    a: Any, *, atol: Any = None, rtol: Any = None, return_rank: Any = False,
    check_finite: Any = True,
) -> Any:  # fmt: skip
    dtype, (matrix,) = operands(check_finite, a)
    if matrix.ndim != 2:
        raise Unlowered
    model = asked("pinv", asarray(a), return_rank=static(return_rank))
    for tolerance in (one for one in (atol, rtol) if one is not None):
        require(truth(tolerance >= 0), ValueError, "atol and rtol values must be positive.")
    ratio = python_int(dims.maximum(*matrix.dims)) * np.finfo(dtype).eps if rtol is None else rtol
    values = np.linalg.svd(held(matrix), full_matrices=False).S
    largest = values.max(initial=0.0)
    ratio = ratio if atol is None else ratio + atol / np.where(largest > 0, largest, 1.0)
    inverse = np.linalg.pinv(matrix, ratio)
    return like((inverse, np.sum(values > ratio * largest)) if return_rank else inverse, model)
