"""Sorting, and searching in what is sorted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import (
    as_dtype,
    asarray,
    fit,
    require,
    scalar_or_array,
    value_of,
)
from numfuse.frontend.values.lowerings import implements, method
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import INDEX, arithmetic_dtype, is_bfloat16
from numfuse.libraries.numpy.along import contents_along
from numfuse.libraries.numpy.creation import laid_out
from numfuse.libraries.numpy.operands import FLOAT64, one_axis, require_all, static, strong
from numfuse.ops import build
from numfuse.ops.build import all_of, apply, repeat
from numfuse.ops.indexing import Gather
from numfuse.ops.indexing.searching import insertion_points
from numfuse.ops.reductions import ArgSort, Partition, Sort


def _sortable(value: Value) -> Value:
    """The tuned sorts are for NumPy's own dtypes."""
    return build.cast(value, arithmetic_dtype(value.dtype)) if is_bfloat16(value.dtype) else value


def _along(operation: Callable[[Value], Value], value: Value, axis: int) -> Value:
    last = value.ndim - 1
    found = build.move_axis(operation(build.move_axis(_sortable(value), axis, last)), last, axis)
    return found if found.dtype == INDEX else build.cast(found, value.dtype)


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    np.sort(np.ones(1), kind=kind, order=order, stable=static(stable))
    return bool(static(stable)) if kind is None else kind[0].lower() in "sm"


@implements(np.sort)
def _sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    sort = Sort(_is_stable(kind, order, stable))
    if axis is None:
        return fresh(_along(sort, *contents_along(a, None)))
    array = asarray(a)
    return laid_out(_along(sort, array.value, one_axis(axis, array.ndim)), array)


@method("sort")
def _sort_in_place(
    a: Any, /, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> None:
    a.write(_sort(a, one_axis(axis, a.ndim), kind, order, stable=stable).value)


@implements(np.argsort)
@method("argsort")
def _argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    return fresh(_along(ArgSort(_is_stable(kind, order, stable)), *contents_along(a, axis)))


@implements(np.sort_complex)
def _sort_complex(a: Any) -> Any:
    ordered = _sort(a)
    dtype = np.sort_complex(np.ones(1, ordered.dtype)).dtype
    return laid_out(build.cast(ordered.value, dtype), ordered)


def partitioned(rows: Value, positions: Value, gives_order: bool = False) -> Value:
    """Rows in which these positions are as if sorted. They may have further axes in front."""
    leading = range(positions.ndim - rows.ndim + 1)
    first, last = (build.reduce(end, positions, leading) for end in ("minimum", "maximum"))
    last = apply("maximum", last, 0)  # With no positions at all, the first will do.
    return Partition(gives_order)(rows, apply("minimum", first, last), last)


def _partitioned(a: Any, kth: Any, axis: Any, kind: Any, order: Any, gives_order: bool) -> Value:
    (value, axis), places = contents_along(a, axis), strong(kth)
    np.partition(np.ones(1), np.zeros((1,) * places.ndim, places.dtype), kind=kind, order=order)
    size = python_int(value.shape[axis])
    is_inside = ((places >= -size) & (places < size)) | (python_int(value.type.size) == 0)
    require_all(is_inside, ValueError, "kth is out of bounds")
    given = value_of(places, INDEX)
    wrapped = build.select(apply("less", given, 0), build.add(given, value.shape[axis]), given)

    def arrange(rows: Value) -> Value:
        shape = (*wrapped.shape, *rows.shape[:-1])
        return partitioned(rows, build.broadcast(wrapped, shape, range(wrapped.ndim)), gives_order)

    return _along(arrange, value, axis)


@implements(np.partition)
def _partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    value = _partitioned(a, kth, axis, kind, order, gives_order=False)
    return fresh(value) if axis is None else laid_out(value, asarray(a))


@method("partition")
def _partition_in_place(
    a: Any, kth: Any, /, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> None:
    a.write(_partition(a, kth, one_axis(axis, a.ndim), kind, order).value)


@implements(np.argpartition)
@method("argpartition")
def _argpartition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    return fresh(_partitioned(a, kth, axis, kind, order, gives_order=True))


@implements(np.lexsort)
def _lexsort(keys: Any, axis: Any = -1) -> Any:
    is_table = isinstance(keys, TracedArray) and keys.ndim > 0
    count = keys.dims[0] if is_table else len(keys)
    require(build.at_most(1, count), TypeError, "need sequence of keys with len > 0 in lexsort")
    values = [_sortable(strong(key).value) for key in ([keys] if is_table else keys)]
    shape = values[0].shape[is_table:]
    if not is_table:
        values = [fit(value, shape, "all keys need to be the same shape") for value in values]
    if not shape:
        return np.int64(0)
    axis, last = one_axis(axis, len(shape)), len(shape) - 1

    def key(at: Any) -> Value:
        found = values[0 if is_table else at]
        if is_table:
            found = build.reshape(build.slice_axis(found, 0, at, 1), shape)
        return build.move_axis(found, axis, last)

    def refined(order: Value, at: Any) -> Value:
        """A stable sort keeps the order of the earlier keys among ties."""
        return build.reordered(order, ArgSort()(build.reordered(key(at), order)))

    order = ArgSort()(key(0))
    if is_table:  # It may have any number of rows.
        (order,) = repeat(count - 1, [order], lambda at, order: [refined(order, at.dim + 1)])
    else:
        order = functools.reduce(refined, range(1, count), order)
    return fresh(build.move_axis(order, last, axis))


@implements(np.searchsorted)
@method("searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    table, wanted = strong(a), strong(v)
    np.searchsorted(np.ones((1,) * table.ndim), 1, side)
    if sorter is not None:
        order = strong(sorter)
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise TypeError("sorter must be a sequence of integers")
        order = fresh(fit(value_of(order, INDEX), table.dims, "sorter.size must equal a.size"))
        is_inside = (order >= 0) & (order < python_int(table.dims[0]))
        require_all(is_inside, ValueError, "Sorter index out of range.")
        table = fresh(Gather()(table.value, order.value))
    dtype = as_dtype(np.result_type(table.dtype, wanted.dtype))
    return scalar_or_array(insertion_points(value_of(table, dtype), value_of(wanted, dtype), side))


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    wanted, edges = strong(x), strong(bins)
    np.digitize(np.ones(1, wanted.dtype), np.ones((1,) * edges.ndim, edges.dtype))
    levels, (size,) = edges.value if NUMPY >= (2, 6) else value_of(edges, FLOAT64), edges.dims
    pairs = [build.slice_axis(levels, 0, at, dims.maximum(size - 1, 0)) for at in (0, 1)]
    ways = [apply(name, *pairs) for name in ("less", "greater")]
    if NUMPY >= (2, 6):  # A NaN is out of order either way.
        ways = [apply("invert", apply(name, *pairs)) for name in ("greater_equal", "less_equal")]
    rises, falls = (build.reduce("bitwise_or", way) for way in ways)
    if NUMPY < (2, 6) and edges.dtype.kind == "f":  # Only the last of rising bins may be NaN.
        before, after = (apply("isnan", side) for side in pairs)
        is_odd = build.any_of(
            before, all_of(after, build.broadcast(apply("invert", rises), after.shape))
        )
        refuse_if(build.reduce("bitwise_or", is_odd), "a bin of `np.digitize` is NaN", "remove it")
    message = "bins must be monotonically increasing or decreasing"
    require(apply("invert", all_of(rises, falls)), ValueError, message)
    dtype = as_dtype(np.result_type(edges.dtype, wanted.dtype))
    table = value_of(edges, dtype)
    table = build.select(falls, build.flip(table, 0), table)
    found = insertion_points(table, value_of(wanted, dtype), "left" if static(right) else "right")
    return scalar_or_array(build.select(falls, build.subtract(size, found), found))
