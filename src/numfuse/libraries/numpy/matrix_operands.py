"""What the lowerings of linear algebra share: operands in double precision, results, errors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from numfuse.frontend.values.convert import asarray, equal, fit, require
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir.graph import Value
from numfuse.ir.types import DType
from numfuse.libraries.numpy.operands import FLOAT16, FLOAT64
from numfuse.ops import build

# NumPy exports the named tuples of its results from nowhere else.
NUMPY_LINALG: Any = vars(np.linalg)["_linalg"]


def stack_of_matrices(item: Any) -> TracedArray:
    array = asarray(item)
    if array.ndim < 2:
        raise LinAlgError(
            f"{array.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    return array


def one_matrix(item: Any) -> TracedArray:
    array = asarray(item)
    if array.ndim != 2:
        raise LinAlgError(f"{array.ndim}-dimensional array given. Array must be two-dimensional")
    return array


def stack_of_squares(item: Any) -> TracedArray:
    array = stack_of_matrices(item)
    rows, columns = array.dims[-2:]
    require(equal(rows, columns), LinAlgError, "Last 2 dimensions of the array must be square")
    return array


def square(value: Value) -> Value:
    """Matrices that are known to be square, with one spelling for both sizes."""
    rows, columns = value.shape[-2:]
    side = columns if isinstance(columns, int) else rows
    return fit(value, (*value.shape[:-2], side, side), "expected a square matrix")


def common_dtype(*arrays: TracedArray) -> DType:
    if any(array.dtype == FLOAT16 for array in arrays):
        raise TypeError("array type float16 is unsupported in linalg")
    return np.result_type(*(item.dtype if item.dtype.kind in "fc" else FLOAT64 for item in arrays))


def real_dtype(dtype: DType) -> DType:
    return np.dtype(np.finfo(dtype).dtype)


def in_double(array: TracedArray, dtype: DType) -> Value:
    """NumPy's linear algebra works in double precision whatever the dtype of its result."""
    return build.cast(array.value, np.promote_types(dtype, FLOAT64))


def result(value: Value, dtype: DType, source: TracedArray) -> Any:
    """NumPy puts each matrix in C order, but may order a stack's axes as the source's are."""
    value = build.cast(value, dtype)
    if not value.ndim:
        return TracedScalar(value)
    is_plain = source.cell.layout_known and source.order == tuple(range(source.ndim))
    return fresh(value, layout_known=is_plain or source.ndim == 2)


def forbid(wrong: Value, message: str, kind: type[Exception] = LinAlgError) -> None:
    """Raise if any element is true."""
    require(build.apply("invert", build.reduce("bitwise_or", wrong)), kind, message)


def require_finite(value: Value, message: str, kind: type[Exception] = LinAlgError) -> None:
    require(build.reduce("bitwise_and", build.apply("isfinite", value)), kind, message)
