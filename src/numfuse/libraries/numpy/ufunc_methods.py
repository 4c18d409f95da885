"""`ufunc.outer`, `ufunc.reduceat` and `ufunc.at`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import result_like, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.libraries.numpy.formulas import formula_of
from numfuse.libraries.numpy.indexing import parse
from numfuse.libraries.numpy.operands import (
    deliver,
    flat,
    one_axis,
    require_all,
    require_safe_cast,
    strong,
)
from numfuse.libraries.numpy.reductions import BINARY_UFUNCS, combined, combiner, total_dtype
from numfuse.libraries.numpy.selection import Selection
from numfuse.libraries.numpy.ufuncs import UFUNCS, apply_ufunc, loop_dtypes, require_whole_power
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.elementwise import FUNCTIONS
from numfuse.ops.tools import row, row_window


def crossed(a: Any, b: Any) -> tuple[Any, Any]:
    """Two arrays that broadcast to every pair of elements."""
    left, right = strong(a), strong(b)
    return left[(..., *[None] * right.ndim)] if left.ndim else left, right


def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **keywords: Any) -> Any:
    return apply_ufunc(ufunc, *crossed(a, b), **keywords)


def _reduceat(
    ufunc: np.ufunc, /, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    source, starts, out = strong(array), strong(indices), None if out is ... else out
    if not source.ndim:
        raise TypeError("cannot reduceat on a scalar")
    if starts.ndim != 1:
        raise ValueError("the indices of reduceat must have one dimension")
    require_safe_cast(indices, INDEX)
    value = build.cast(source.value, total_dtype(ufunc, source.dtype, dtype, out))
    if ufunc is np.power and value.dtype.kind == "i":
        raise Unlowered  # Only some of the elements are exponents, which must not be negative.
    axis, firsts = one_axis(axis, source.ndim), value_of(starts, INDEX)
    (count,), size = firsts.shape, value.shape[axis]
    is_inside = (fresh(firsts) >= 0) & (fresh(firsts) < python_int(size))
    require_all(is_inside, IndexError, f"index out-of-bounds in {ufunc.__name__}.reduceat")
    shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])

    def step(index: Value, totals: Value) -> list[Value]:
        first = row(firsts, index.dim).dim
        following = row(firsts, dims.minimum(index.dim + 1, count - 1))
        end = build.select(build.at_most(index.dim + 2, count), following, size).dim
        segment = build.slice_axis(value, axis, first, dims.maximum(end - first, 1))
        window = build.slice_window(shape, axis, index.dim, 1)
        return [
            build.update(
                totals, window, build.reshape(combined(ufunc, segment, [axis]), window.shape)
            )
        ]

    (totals,) = repeat(count, [build.full(shape, 0, value.dtype)], step)
    return deliver(result_like(totals, [source]), out)


def _selection(array: TracedArray, key: Any) -> Selection:
    """What `array[key]` selects. A key with no array selects the one row of a new axis."""
    found = parse(array, key)
    if found.selection:
        return found.selection
    return Selection(found.view[None], [build.full((1,), 0, INDEX)], [0], 0)


def _one_by_one(
    ufunc: np.ufunc, base: Value, indexes: Sequence[Value], others: Sequence[Value], dtype: DType
) -> Value:
    """For steps that must each be cast back to the array's dtype, or that have no primitive."""
    rest, count = base.shape[len(indexes) :], indexes[0].type.size
    rows = [build.reshape(other, (count, *rest)) for other in others]

    def step(index: Value, array: Value) -> list[Value]:
        window = row_window(base.shape, [row(flat(item), index.dim).dim for item in indexes])
        operands = [row(other, index.dim) for other in rows]
        new = formula_of(ufunc)(build.cast(build.view(array, window), dtype), *operands)
        return [build.update(array, window, build.cast(new, base.dtype))]

    return repeat(count, [base], step)[0]


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if not isinstance(a, TracedArray):
        raise TypeError("first operand must be array")
    if (b is None) != (ufunc.nin == 1):
        raise ValueError(f"{ufunc.__name__}.at needs {ufunc.nin} operands")
    others = [] if b is None else [strong(b)]
    given = (a.dtype, *(other.dtype for other in others), None)
    dtypes, selection = loop_dtypes(ufunc, given), _selection(a, indices)
    values = [selection.spread(value_of(other, dtypes[1])) for other in others]
    if ufunc is np.power:
        require_whole_power(values[0])
    name = combiner(ufunc, a.dtype)
    # Narrowing first changes a sum or product only by rounding, and wraps integers alike.
    is_ring = name in ("add", "subtract", "multiply") and a.dtype.kind != "b"
    same_kind = {dtype.kind.replace("u", "i") for dtype in (a.dtype, *dtypes)}
    is_exact = set(dtypes) == {a.dtype} or (is_ring and len(same_kind) == 1)
    if values and name in FUNCTIONS and is_exact:
        selection.scatter(build.cast(values[0], a.dtype), name)
    else:
        view = selection.view
        changed = _one_by_one(ufunc, selection.rows(), selection.indexes, values, dtypes[0])
        view.write(build.reshape(changed, view.dims))


for _ufunc in BINARY_UFUNCS:
    implements(_ufunc.reduceat)(functools.partial(_reduceat, _ufunc))
for _ufunc in UFUNCS:
    if _ufunc.nin == 2:
        implements(_ufunc.outer)(functools.partial(_outer, _ufunc))
    if _ufunc.nout == 1:
        implements(_ufunc.at)(functools.partial(_at, _ufunc))
