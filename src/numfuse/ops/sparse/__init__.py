"""The product of a compressed sparse matrix and a dense one."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from numfuse.ir.dims import Dim
from numfuse.ir.graph import primitive
from numfuse.ir.types import Array, ArrayType, require
from numfuse.ops.routines import Routine


@primitive
class SparseProduct(Routine):
    """`A @ x`, or `A.T @ x`, which has `size` rows. Each sum is in the order of the entries.

    Row `i` of A has `data[k]` in column `indices[k]`, for `k` in `range(indptr[i], indptr[i + 1])`.
    `indptr` rises from 0 to the number of entries. If it does not, or a column is out of range, the
    result is unspecified, but no other memory is touched.
    """

    sums_products = True

    item_axes: ClassVar[int] = 1

    size: Dim
    transposed: bool = False

    def infer(
        self, indptr: ArrayType, indices: ArrayType, data: ArrayType, x: ArrayType
    ) -> ArrayType:
        require(indptr.dtype.kind == indices.dtype.kind == "i", "a sparse matrix's indexes")
        require(indptr.ndim == data.ndim == 1 and indices.shape == data.shape, "a sparse matrix")
        require(x.ndim == 2 and x.dtype == data.dtype, "a sparse product's dense operand")
        return x.with_shape((self.size, x.shape[1]))

    def reference(self, indptr: Array, indices: Array, data: Array, x: Array) -> Array:
        rows = np.searchsorted(indptr[1:], np.arange(len(data)), "right")
        written, read = (indices, rows) if self.transposed else (rows, indices)
        result = np.zeros((self.size, x.shape[1]), x.dtype)  # type: ignore[type-var]
        if len(x) and len(result):
            terms = data[:, None] * x.take(read, 0, mode="clip")
            np.add.at(result, written.clip(0, len(result) - 1), terms)
        return result
