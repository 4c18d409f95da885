"""Factorisations of stacks of float64 or complex128 matrices, as LAPACK defines them.

One that can fail has a last result that says so for each matrix. Its other results are then
unspecified.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import primitive
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType, DType, require
from numfuse.ops.routines import Routine

REAL: DType = np.dtype(np.float64)
COMPLEX: DType = np.dtype(np.complex128)


def _fortran(library: str, name: str, model: Array) -> Callable[..., Any]:
    module = importlib.import_module(f"scipy.linalg.{library}")
    found: Callable[..., Any] = getattr(module, ("z" if model.dtype == COMPLEX else "d") + name)
    return found


def _part(matrices: ArrayType, *shape: Dim, dtype: DType | None = None) -> ArrayType:
    """An array with an item of this shape for each matrix."""
    require(matrices.ndim >= 2 and matrices.dtype in (REAL, COMPLEX), "a stack of matrices")
    return ArrayType((*matrices.shape[:-2], *shape), matrices.dtype if dtype is None else dtype)


def _side(matrices: ArrayType) -> Dim:
    require(matrices.shape[-2] == matrices.shape[-1], "a matrix is not square")
    return matrices.shape[-1]


class MatrixRoutine(Routine):
    sums_products = True

    item_axes: ClassVar[int] = 2

    def on_one(self, *operands: Any) -> Sequence[Any]:
        """The results for one matrix, without the failure, for which it raises LinAlgError."""
        raise NotImplementedError

    def reference(self, *operands: Array) -> list[Array]:
        types = self.infer(*(ArrayType(operand.shape, operand.dtype) for operand in operands))
        declared: Any = [types] if isinstance(types, ArrayType) else types
        results = [np.zeros(type.shape, type.dtype) for type in declared]
        for index in np.ndindex(operands[0].shape[:-2]):
            try:
                found = self.on_one(*(operand[index] for operand in operands))
            except np.linalg.LinAlgError:
                results[-1][index] = True
                continue
            for result, item in zip(results, found, strict=False):
                result[index] = item
        return results


@primitive
class LU(MatrixRoutine):
    """`a[order] = L @ U`, with partial pivoting. Gives L and U in one matrix, `pivots`, `order`.

    L's unit diagonal is left out. Step `k` swapped rows `k` and `pivots[k]`. A singular matrix has
    a zero on U's diagonal.
    """

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        rows = _part(a, _side(a), dtype=INDEX)
        return a, rows, rows

    def on_one(self, a: Array) -> Sequence[Any]:
        factors, pivots, _ = _fortran("lapack", "getrf", a)(a) if a.size else (a, [], 0)
        order = np.arange(len(a))
        for row, pivot in enumerate(pivots):
            order[[row, pivot]] = order[[pivot, row]]
        return factors, pivots, order


@primitive
class TriangularSolve(MatrixRoutine):
    """The `x` with `T @ x = b`, or `T.T @ x = b`, where T is a triangle of `a`."""

    lower: bool
    unit: bool = False  # T's diagonal is taken to be 1.
    transposed: bool = False

    def infer(self, a: ArrayType, b: ArrayType) -> ArrayType:
        require(b == _part(a, _side(a), b.shape[-1]), "a system's shapes or dtypes")
        return b

    def on_one(self, a: Array, b: Array) -> Sequence[Any]:
        flags = {"lower": self.lower, "trans_a": self.transposed, "diag": self.unit}
        return [_fortran("blas", "trsm", a)(1, a, b, **flags) if b.size else b]


@primitive
class Cholesky(MatrixRoutine):
    """The lower factor of the Hermitian matrix that has `a`'s lower triangle."""

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return _part(a, _side(a), _side(a)), _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        return [np.linalg.cholesky(a)]


@primitive
class QR(MatrixRoutine):
    """R, and then Q unless the mode is "r". The modes are those of `np.linalg.qr`."""

    mode: Literal["r", "reduced", "complete"]

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        rows, columns = a.shape[-2:]
        inner = rows if self.mode == "complete" else dims.minimum(rows, columns)
        return (_part(a, inner, columns), _part(a, rows, inner))[: 1 if self.mode == "r" else 2]

    def on_one(self, a: Array) -> Sequence[Any]:
        found: Any = np.linalg.qr(a, self.mode)
        return [found] if self.mode == "r" else found[::-1]


@primitive
class Eigh(MatrixRoutine):
    """The eigenvalues, and perhaps vectors, of the Hermitian matrix with one triangle of `a`."""

    iterates: ClassVar[bool] = True

    lower: bool
    vectors: bool

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return _part(a, _side(a), dtype=REAL), *[a] * self.vectors, _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        triangle: Any = "L" if self.lower else "U"
        return np.linalg.eigh(a, triangle) if self.vectors else [np.linalg.eigvalsh(a, triangle)]


@primitive
class Eig(MatrixRoutine):
    """The eigenvalues, and perhaps the right eigenvectors, always as complex numbers."""

    iterates: ClassVar[bool] = True

    vectors: bool

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        vectors = [a.with_dtype(COMPLEX)] * self.vectors
        return _part(a, _side(a), dtype=COMPLEX), *vectors, _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        return np.linalg.eig(a) if self.vectors else [np.linalg.eigvals(a)]


@primitive
class SVD(MatrixRoutine):
    """The singular values, and then U and Vh unless the mode is "values"."""

    iterates: ClassVar[bool] = True

    mode: Literal["values", "reduced", "full"]

    def infer(self, a: ArrayType) -> tuple[ArrayType, ...]:
        rows, columns = a.shape[-2:]
        count = dims.minimum(rows, columns)
        left, right = (rows, columns) if self.mode == "full" else (count, count)
        vectors = [_part(a, rows, left), _part(a, right, columns)] * (self.mode != "values")
        return _part(a, count, dtype=REAL), *vectors, _part(a, dtype=BOOL)

    def on_one(self, a: Array) -> Sequence[Any]:
        if self.mode == "values":
            return [np.linalg.svdvals(a)]
        left, values, right = np.linalg.svd(a, self.mode == "full")
        return values, left, right


@primitive
class LeastSquares(MatrixRoutine):
    """The solution, rank and singular values of `np.linalg.lstsq(a, b, rcond)`."""

    iterates: ClassVar[bool] = True

    def infer(self, a: ArrayType, b: ArrayType, rcond: ArrayType) -> tuple[ArrayType, ...]:
        (rows, columns), sides = a.shape[-2:], b.shape[-1]
        require(b == _part(a, rows, sides) and rcond == _part(a, dtype=REAL), "a system's types")
        values = _part(a, dims.minimum(rows, columns), dtype=REAL)
        return _part(a, columns, sides), _part(a, dtype=INDEX), values, _part(a, dtype=BOOL)

    def on_one(self, a: Array, b: Array, rcond: float) -> Sequence[Any]:
        solution, _, rank, values = np.linalg.lstsq(a, b, rcond)
        return solution, rank, values
