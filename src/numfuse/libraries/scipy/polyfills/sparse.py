"""Loops over the entries of compressed rows: `indptr`, `indices` and `data`, as in CSR.

Most give those three for a new matrix, with indexes of `dtype`. The last two may have room to
spare. With `drops`, its zeros are left out. Rows are *canonical* if the columns in each rise
strictly.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.libraries.scipy.indexes import natural

Rows = tuple[Any, Any, Any]
_LONG_ROW = 32  # Too long to sort by insertion.
_MOST_ROOM = 2**24  # Terms of a product. With more, those that share a place are counted once.


def _span(indptr: Any, row: Any, indices: Any) -> range:
    """It ends within `indices`, so reading those needs no check."""
    row = natural(row)
    return range(natural(indptr[row]), min(natural(indptr[row + 1]), len(indices)))


def _room(rows: int, entries: int, dtype: Any, of_data: Any) -> Rows:
    return np.zeros(rows + 1, dtype), np.empty(entries, dtype), np.empty(entries, of_data)


def _put(indices: Any, data: Any, count: int, column: Any, value: Any, drops: bool) -> Any:
    """The count after one more entry. A zero is left for the next to overwrite, with no branch."""
    indices[count := natural(count)], data[count] = np.int64(column).astype(indices.dtype), value
    return count + (int(value != 0) if drops else 1)


def _starts(keys: Any, count: int, dtype: Any) -> Any:
    """Where each key's entries start, once they are in order."""
    sizes = np.zeros(count + 1, dtype)
    np.add.at(sizes[1:], keys, 1)
    return np.cumsum(sizes, dtype=dtype)


def is_canonical(indptr: Any, indices: Any) -> Any:
    """Only at the start of a row may a column fail to rise."""
    falls = np.count_nonzero(indices[1:] <= indices[:-1])
    for row in range(1, len(indptr) - 1):
        if 0 < indptr[row] < indptr[row + 1]:
            before = natural(indptr[row] - 1)
            falls -= indices[before + 1] <= indices[before]
    return falls == 0


def grouped(rows: Any, columns: Any, data: Any, count: int, dtype: Any) -> Rows:
    """Triplets, by row, in their own order."""
    indptr = _starts(rows, count, dtype)
    free, indices, values = indptr.copy(), np.empty(len(data), dtype), np.empty_like(data)
    for at in range(len(data)):
        place = natural(free[row := natural(rows[at])])
        free[row] += 1
        indices[place], values[place] = columns[at], data[at]
    return indptr, indices, values


def row_numbers(indptr: Any, count: int, dtype: Any) -> Any:
    rows = np.empty(count, dtype)
    for row in range(len(indptr) - 1):
        for at in _span(indptr, row, rows):
            rows[at] = row
    return rows


def transposed(indptr: Any, indices: Any, data: Any, width: int, dtype: Any) -> Rows:
    starts = _starts(indices, width, dtype)
    free, rows, values = starts.copy(), np.empty(len(data), dtype), np.empty_like(data)
    for row in range(len(indptr) - 1):
        for at in _span(indptr, row, indices):
            place = natural(free[column := natural(indices[at])])
            free[column] += 1
            rows[place], values[place] = row, data[at]
    return starts, rows, values


def canonical(indptr: Any, indices: Any, data: Any) -> Rows:
    """Sorts each row, and adds up the entries that share a column. It overwrites its arguments."""
    if is_canonical(indptr, indices):
        return indptr, indices, data
    start = count = 0
    for row in range(len(indptr) - 1):
        first, stop = count, int(indptr[row + 1])
        if stop - start > _LONG_ROW and np.any(
            indices[start + 1 : stop] < indices[start : stop - 1]
        ):
            order = start + np.argsort(indices[start:stop], kind="stable")
            indices[start:stop], data[start:stop] = indices[order], data[order]
        for at in range(natural(start), natural(stop)):
            column, value, place = indices[at], data[at], count
            while place > first and indices[natural(place - 1)] > column:
                place -= 1
            if place > first and indices[natural(place - 1)] == column:
                data[natural(place - 1)] += value
            else:
                for later in range(natural(count), natural(place), -1):
                    indices[later], data[later] = indices[later - 1], data[later - 1]
                indices[natural(place)], data[natural(place)] = column, value
                count += 1
        start, indptr[row + 1] = stop, count
    return indptr, indices, data


def merged(combine: Any, a: Rows, b: Rows, width: int, drops: bool, dtype: Any) -> Rows:
    """`combine(a, b)` wherever either has an entry, for canonical rows."""
    indptr, indices, data = _room(len(a[0]) - 1, len(a[2]) + len(b[2]), dtype, a[2].dtype)
    zero, count = data.dtype.type(0), 0
    for row in range(len(indptr) - 1):
        i, i_stop, j, j_stop = (
            int(a[0][row]),
            int(a[0][row + 1]),
            int(b[0][row]),
            int(b[0][row + 1]),
        )
        while i < i_stop or j < j_stop:
            left = int(a[1][natural(i)]) if i < i_stop else width
            right = int(b[1][natural(j)]) if j < j_stop else width
            x = y = zero
            if left <= right:
                x, i = a[2][natural(i)], natural(i) + 1
            if right <= left:
                y, j = b[2][natural(j)], natural(j) + 1
            value = combine(x, y)
            count = _put(indices, data, count, min(left, right), value, drops)
        indptr[row + 1] = count
    return indptr, indices, data


def combined(combine: Any, a: Rows, b: Rows, width: int, drops: bool, dtype: Any) -> Rows:
    """As `merged`, for any rows. As in SciPy, the column that is met last comes first."""
    indptr, indices, data = _room(len(a[0]) - 1, len(a[2]) + len(b[2]), dtype, a[2].dtype)
    last_row, met = np.full(width, -1, dtype), np.empty(width, dtype)
    sums, count = np.zeros((width, 2), data.dtype), 0
    for row in range(len(indptr) - 1):
        found = 0
        for side, (starts, columns, values) in enumerate((a, b)):
            for at in _span(starts, row, columns):
                sums[column := natural(columns[at]), side] += values[at]
                if last_row[column] != row:
                    last_row[column], met[found] = row, column
                    found += 1
        for at in range(found - 1, -1, -1):
            value = combine(sums[column := natural(met[at]), 0], sums[column, 1])
            count, sums[column] = _put(indices, data, count, met[at], value, drops), 0
        indptr[row + 1] = count
    return indptr, indices, data


def product(a: Rows, b: Rows, width: int, drops: bool, dtype: Any) -> Rows:
    """Gustavson's algorithm: a row of the result is a sum of rows of `b`."""
    rows, count = len(a[0]) - 1, int(np.diff(b[0])[a[1]].sum())
    if count > _MOST_ROOM:
        last_row, count = np.full(width, -1, dtype), 0
        for row in range(rows):
            for outer in _span(a[0], row, a[1]):
                for inner in _span(b[0], a[1][outer], b[1]):
                    column = natural(b[1][inner])
                    count, last_row[column] = natural(count) + int(last_row[column] != row), row
    indptr, indices, data = _room(rows, count, dtype, a[2].dtype)
    last_row, met = np.full(width, -1, dtype), np.empty(width + 1, dtype)
    sums, count = np.zeros(width, data.dtype), 0
    for row in range(rows):
        found = 0
        for outer in _span(a[0], row, a[1]):
            factor = a[2][outer]
            for inner in _span(b[0], a[1][outer], b[1]):
                sums[column := natural(b[1][inner])] += factor * b[2][inner]
                met[found := natural(found)] = b[1][inner]
                found += int(last_row[column] != row)
                last_row[column] = row
        for at in range(found - 1, -1, -1):
            value = sums[column := natural(met[at])]
            count, sums[column] = _put(indices, data, count, met[at], value, drops), 0
        indptr[row + 1] = count
    return indptr, indices, data


def block(indptr: Any, indices: Any, data: Any, rows: Any, left: int, width: int) -> Rows:
    """These rows, with the `width` columns from `left` on."""
    room = (indptr[rows + 1] - indptr[rows]).sum()
    (starts, columns, values), count = _room(len(rows), room, indices.dtype, data.dtype), 0
    for row in range(len(rows)):
        for at in _span(indptr, rows[row], indices):
            column = int(indices[at]) - left
            count = natural(count)
            columns[count], values[count] = np.int64(column), data[at]
            count += int((column >= 0) & (column < width))
        starts[row + 1] = count
    return starts, columns, values


def picked(indptr: Any, indices: Any, data: Any, wanted: Any, width: int) -> Rows:
    """The `wanted` columns, which may repeat."""
    dtype, count = indices.dtype, 0
    firsts, order, _ = grouped(wanted, np.arange(len(wanted)), wanted, width, dtype)
    room = np.diff(firsts)[indices].sum()
    starts, columns, values = _room(len(indptr) - 1, room, dtype, data.dtype)
    for row in range(len(indptr) - 1):
        for at in _span(indptr, row, indices):
            for copy in _span(firsts, indices[at], order):
                count = natural(count)
                columns[count], values[count] = order[copy], data[at]
                count += 1
        starts[row + 1] = count
    return starts, columns, values


def add_to(dense: Any, indptr: Any, indices: Any, data: Any) -> None:
    for row in range(len(dense)):
        for at in _span(indptr, row, indices):
            dense[row, natural(indices[at])] += data[at]


def diagonal(indptr: Any, indices: Any, data: Any, row: int, column: int, length: int) -> Any:
    """The elements from `[row, column]` on."""
    found = np.empty(length, data.dtype)
    for step in range(length):
        total = data.dtype.type(0)
        for at in _span(indptr, row + step, indices):
            if indices[at] == column + step:
                total += data[at]
        found[step] = total
    return found


def _stored(offset: int, data: Any, shape: Any) -> tuple[int, int]:
    """The first column of a diagonal in DIA format, and its length."""
    first = max(offset, 0)
    return first, min(shape[0] + offset, shape[1], data.shape[1]) - first


def diagonals_as_rows(offsets: Any, data: Any, shape: Any, drops: bool, dtype: Any) -> Rows:
    order, width, count = np.argsort(offsets), min(shape[1], data.shape[1]), 0
    indptr, indices, values = _room(shape[0], len(offsets) * min(shape), dtype, data.dtype)
    for row in range(shape[0]):
        for at in range(len(order)):
            column = row + int(offsets[order[at]])
            if 0 <= column < width:
                value = data[order[at], column]
                count = _put(indices, values, count, column, value, drops)
        indptr[row + 1] = count
    return indptr, indices, values


def diagonals_transposed(offsets: Any, data: Any, shape: Any) -> Any:
    moved = np.zeros((len(offsets), shape[0]), data.dtype)
    for at in range(len(offsets)):
        first, length = _stored(offset := int(offsets[at]), data, shape)
        if length > 0:
            moved[at, first - offset :][:length] = data[at, first:][:length]
    return moved


def diagonals_product(offsets: Any, data: Any, shape: Any, x: Any) -> Any:
    y = np.zeros((shape[0], x.shape[1]), x.dtype)
    for at in range(len(offsets)):
        first, length = _stored(offset := int(offsets[at]), data, shape)
        if length > 0:
            y[first - offset :][:length] += data[at, first:, None][:length] * x[first:][:length]
    return y
