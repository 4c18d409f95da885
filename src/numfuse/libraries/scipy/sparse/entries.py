"""The entries of a sparse matrix, and the algebra on them. Nothing here knows SciPy's classes.

CSC is the transpose of CSR with the same arrays, so each algorithm is written for rows alone.

SciPy leaves out the zeros that a sum, a product or a conversion makes. But an entry that is zero
may have a slope. So what may be differentiated keeps them, and is then not *exact*: it is the
right matrix, though its fields are not SciPy's.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.control.regions import branch
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import as_index, equal, fit, require, truth
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import reachable
from numfuse.libraries.scipy.indexes import clamped, natural
from numfuse.libraries.scipy.polyfills import sparse as loops
from numfuse.ops import build
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.slopes import order
from numfuse.ops.sparse import SparseProduct
from numfuse.ops.tools import is_inexact

FIELDS = {
    **dict.fromkeys(("csr", "csc"), ("indptr", "indices")),
    **{"coo": ("row", "col"), "dia": ("offsets",)},
}
_SWAPPED = {"csr": "csc", "csc": "csr"}


def may_vary(*arrays: Any) -> bool:
    """Whether a derivative that is being taken may reach these."""
    if order.get() is None:
        return False
    values = [array.value for array in arrays if is_inexact(array.value)]
    sources = reachable(values, lambda value: value.producer.uses if value.producer else ())
    root = current().root
    return any(not one.producer and one.region is not root and is_inexact(one) for one in sources)


def require_equal(sizes: Any, others: Any, message: str) -> None:
    same = (equal(as_index(a), as_index(b)) for a, b in zip(sizes, others, strict=True))
    require(build.all_of(*same), ValueError, message)


def length(array: Any, axis: int = 0) -> Any:
    return python_int(array.dims[axis])


class Entries(NamedTuple):
    format: str
    shape: tuple[Any, Any]
    structure: tuple[Any, ...]  # The arrays that `FIELDS` names.
    data: Any
    is_canonical: bool = False  # Whether they are known to be in order, each in its own place.
    is_exact: bool = True

    @property
    def index_dtype(self) -> Any:
        return np.result_type(np.int32, *(array.dtype for array in self.structure))

    @property
    def arrays(self) -> tuple[Any, ...]:
        return *self.structure, self.data

    def _with_rows(self, loop: Any, *args: Any, is_full: bool = False, **facts: Any) -> Entries:
        """The room to spare is cut off only here, since a branch copies a slice that it gives."""
        indptr, indices, data = current().call(loop, *args)
        if not is_full:
            count = natural(indptr[-1])
            indices, data = indices[:count], data[:count]
        return self._replace(format="csr", structure=(indptr, indices), data=data, **facts)

    def transposed(self) -> Entries:
        swapped = self._replace(shape=self.shape[::-1])
        if self.format == "coo":
            return swapped._replace(structure=self.structure[::-1], is_canonical=False)
        if self.format == "dia":
            data = current().call(loops.diagonals_transposed, *self.arrays, self.shape)
            return swapped._replace(structure=(-self.structure[0],), data=data, is_exact=False)
        return swapped._replace(format=_SWAPPED[self.format])

    def to(self, format: str) -> Entries:
        if format == self.format:
            return self
        if format == "csc":
            return self.transposed().to("csr").transposed()
        if format == "coo":
            return self._triplets() if self.format != "dia" else self.to("csr")._triplets()
        dtype, rows = self.index_dtype, self.shape[0]
        if self.format == "csc":
            return self._with_rows(loops.transposed, *self.arrays, rows, dtype, is_full=True)
        if self.format == "coo":
            by_row = current().call(loops.grouped, *self.arrays, rows, dtype)
            return self._with_rows(loops.canonical, *by_row, is_canonical=True)
        drops = not may_vary(self.data)
        given = (*self.arrays, self.shape, drops, dtype)
        return self._with_rows(loops.diagonals_as_rows, *given, is_canonical=True, is_exact=drops)

    def _triplets(self) -> Entries:
        if self.format == "csc":
            return self.transposed()._triplets().transposed()
        indptr, indices = self.structure
        rows = current().call(loops.row_numbers, indptr, length(indices), indices.dtype)
        return self._replace(format="coo", structure=(rows, indices))

    def canonical(self) -> Entries:
        if self.is_canonical or self.format == "dia":
            return self
        if self.format == "csr":
            copies = (array.copy() for array in self.arrays)
            return self._with_rows(loops.canonical, *copies, is_canonical=True)
        if self.format == "csc":
            return self.transposed().canonical().transposed()
        return self.to("csr").to("coo")

    def times(self, x: Any) -> Any:
        """The product with a dense vector or matrix."""
        rows, columns = map(as_index, self.shape)
        dtype = np.result_type(self.data.dtype, x.dtype)
        data, value = build.cast(self.data.value, dtype), build.cast(x.value, dtype)
        value = fit(value, (columns, *value.shape[1:]), "matmul: dimension mismatch")
        wide = value if x.ndim == 2 else build.reshape(value, (columns, 1))
        if self.format == "dia":
            given = (*self.structure, fresh(data), self.shape, fresh(wide))
            y = current().call(loops.diagonals_product, *given).value
        else:
            first, second = (array.value for array in self.structure)
            second = fit(second, data.shape, "indices and data should have the same size")
            if self.format == "coo":
                first = fit(first, data.shape, "all index and data arrays must have one length")
                read = Gather()(value, clamped(second, columns))
                terms = build.multiply(build.broadcast(data, read.shape, [0]), read)
                zeros = build.full((rows, *value.shape[1:]), 0, dtype)
                return fresh(Scatter("add")(zeros, terms, clamped(first, rows)))
            else:
                major = rows if self.format == "csr" else columns
                first = fit(first, (major + 1,), "index pointer has invalid length")
                y = SparseProduct(rows, self.format == "csc")(first, second, data, wide)
        return fresh(y if x.ndim == 2 else build.reshape(y, y.shape[:1]))

    def _pair(self, other: Entries) -> tuple[Entries, Entries, tuple[Any, ...], dict[str, Any]]:
        """Both by rows in one dtype, the last arguments of a loop, and what its result is."""
        a, b = self.to("csr"), other.to("csr")
        dtype, drops = np.result_type(a.data.dtype, b.data.dtype), not may_vary(a.data, b.data)
        a, b = (one._replace(data=one.data.astype(dtype, copy=False)) for one in (a, b))
        rest = (b.shape[1], drops, np.result_type(a.index_dtype, b.index_dtype))
        return a, b, rest, {"is_exact": drops and a.is_exact and b.is_exact}

    def product(self, other: Entries) -> Entries:
        require_equal(self.shape[1:], other.shape[:1], "matmul: dimension mismatch")
        if self.format == "csc":
            return other.to("csc").transposed().product(self.transposed()).transposed()
        a, b, rest, facts = self._pair(other)
        facts.update(shape=(a.shape[0], b.shape[1]), is_canonical=False)
        return a._with_rows(loops.product, a.arrays, b.arrays, *rest, **facts)

    def combine(self, function: Any, other: Entries) -> Entries:
        """An elementwise function that is zero where both are."""
        require_equal(self.shape, other.shape, "inconsistent shapes")
        if self.format == "csc":
            return self.transposed().combine(function, other.transposed()).transposed()
        a, b, rest, facts = self._pair(other)
        call, given = current().call, (function, a.arrays, b.arrays, *rest)
        doubts = [
            call(loops.is_canonical, *one.structure) for one in (a, b) if not one.is_canonical
        ]

        def either() -> Any:
            may_merge = build.all_of(*map(truth, doubts))
            return branch(
                may_merge, lambda: call(loops.merged, *given), lambda: call(loops.combined, *given)
            )

        return a._with_rows(either, is_canonical=not doubts, **facts)

    def add_diagonals(self, function: Any, other: Entries) -> Entries:
        require_equal(self.shape, other.shape, "inconsistent shapes")
        offsets, width = np.union1d(self.structure[0], other.structure[0]), self.shape[1]
        dtype = np.result_type(self.data.dtype, other.data.dtype)
        data = current().call(np.zeros, (length(offsets), width), dtype)
        for part, ufunc in (
            (self, np.add),
            (other, np.add if function is operator.add else np.subtract),
        ):
            used = part.data[:, :width]
            ufunc.at(data[:, : length(used, 1)], np.searchsorted(offsets, part.structure[0]), used)
        return self._replace(structure=(offsets,), data=data, is_exact=False)

    def add_to(self, dense: Any) -> Any:
        if self.format == "coo":
            np.add.at(dense, self.structure, self.data)
        elif self.format == "csc":
            self.transposed().add_to(dense.T)
        else:
            current().call(loops.add_to, dense, *self.to("csr").arrays)
        return dense

    def diagonal(self, row: Dim, column: Dim, most: Dim | None = None) -> Any:
        """The elements from `[row, column]` on."""
        if self.format == "csc":
            return self.transposed().diagonal(column, row, most)
        rows, columns = map(as_index, self.shape)
        count = (
            dims.maximum(dims.minimum(rows - row, columns - column), 0) if most is None else most
        )
        first, left, size = map(python_int, (row, column, count))
        if self.format in ("csr", "dia"):
            return current().call(loops.diagonal, *self.to("csr").arrays, first, left, size)
        (i, j), found = self.structure, current().call(np.zeros, size, self.data.dtype)
        is_on = i - first == j - left
        np.add.at(found, i[is_on] - first, self.data[is_on])
        return found

    def part(self, rows: Any, columns: Any) -> Entries:
        """Each key is a slice with no step, or a vector of indexes that are in range."""
        if self.format == "csc":
            return self.transposed().part(columns, rows).transposed()
        every_row, every_column = (current().call(np.arange, size) for size in self.shape)
        is_span = isinstance(columns, slice)
        chosen, span = every_row[rows], columns if is_span else slice(None)
        left, width = length(every_column[: span.start or 0]), length(every_column[span])
        found = self
        if is_span or not (isinstance(rows, slice) and rows.start is rows.stop is None):
            shape = (length(chosen), width)
            found = self._with_rows(loops.block, *self.arrays, chosen, left, width, shape=shape)
        if is_span:
            return found
        facts = {"shape": (found.shape[0], length(columns)), "is_canonical": False}
        return found._with_rows(
            loops.picked, *found.arrays, columns, self.shape[1], is_full=True, **facts
        )
