"""Functions that read or write by index or by mask, as indexing does."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import (
    broadcast_into,
    broadcast_shape,
    broadcast_together,
    stretch,
)
from numfuse.frontend.values.convert import equal, require, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements, method
from numfuse.frontend.values.tracers import TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.along import contents_along, gather_along, wrapped_size
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import (
    deliver,
    flat,
    one_axis,
    operand,
    require_all,
    require_safe_cast,
    strong,
)
from numfuse.libraries.numpy.repetition import cycled
from numfuse.libraries.numpy.selection import checked_indexes, true_positions
from numfuse.ops import build
from numfuse.ops.build import apply
from numfuse.ops.indexing import Gather, Scatter


def as_indexes(item: Any) -> Value:
    found = strong(item)
    if isinstance(item, TracedArray) and found.dtype.kind not in "biu":
        raise TypeError(f"Cannot cast array data from {found.dtype!r} to dtype('int64')")
    return value_of(found, INDEX)


def mode_name(mode: Any) -> str:
    """NumPy also takes None and numbers for a mode, so it is asked what this one does."""
    try:
        return {0: "wrap", 1: "clip"}[int(np.arange(2).take(2, mode=mode))]
    except IndexError:
        return "raise"


def inside(
    index: Value, size: Dim, mode: str = "raise", kind: type[Exception] = IndexError
) -> Value:
    """Indexes as positions along an axis, by one of NumPy's three modes."""
    if mode == "raise":
        return checked_indexes(index, size)
    has_target = build.any_of(build.at_most(1, size), equal(index.type.size, 0))
    require(has_target, kind, "cannot index an empty axis")
    if mode == "wrap":
        return apply("remainder", index, wrapped_size(size))
    return apply("maximum", apply("minimum", index, size - 1), 0)


def from_zero(
    index: Value, size: Dim, mode: str = "raise", kind: type[Exception] = ValueError
) -> Value:
    """As `inside`, for the functions to which a negative index is an error."""
    if mode != "raise":
        return inside(index, size, mode, kind)
    is_inside = build.all_of(apply("greater_equal", index, 0), apply("less", index, size))
    require_all(scalar_or_array(is_inside), kind, "an index is out of bounds")
    return index


def _deliver_same(result: Value, out: Any) -> Any:
    require_safe_cast(out, result.dtype)
    return deliver(scalar_or_array(result), out)


@implements(np.take)
@method("take")
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    value, axis = contents_along(a, axis)
    index, size = as_indexes(indices), value.shape[axis]
    if (mode := mode_name(mode)) == "raise":  # NumPy checks an index only when it gets to it.
        positions = checked_indexes(index, size, axis, equal(dims.product(value.shape[:axis]), 0))
    else:
        positions = inside(index, size, mode)
    return _deliver_same(gather_along(value, positions, axis), out)


def _along_axis(arr: Any, indices: Any, axis: Any) -> tuple[Value, list[Value]]:
    """The contents, and an index array for each of their axes."""
    value, index = strong(arr).value, strong(indices)
    value = flat(value) if axis is None else value
    axis = one_axis(0 if axis is None else axis, value.ndim)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != value.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    others = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
    shape = broadcast_shape([others, index.dims], IndexError, "indexing arrays")
    found = [build.iota(others, at) for at in range(value.ndim)]
    found[axis] = inside(value_of(index, INDEX), value.shape[axis])
    return value, [stretch(item, shape) for item in found]


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    value, indexes = _along_axis(arr, indices, axis)
    return fresh(Gather()(value, *indexes), layout_known=_is_c_ordered(strong(indices)))


def _is_c_ordered(array: TracedArray) -> bool:
    return array.cell.layout_known and array.order == tuple(range(array.ndim))


@implements(np.put_along_axis)
def _put_along_axis(arr: TracedArray, indices: Any, values: Any, axis: Any) -> None:
    value, indexes = _along_axis(arr, indices, axis)
    new = broadcast_into(value_of(values, arr.dtype), indexes[0].shape)
    if axis is not None or _puts_without_axis(arr):
        arr.write(build.reshape(Scatter()(value, new, *indexes), arr.dims))


def _puts_without_axis(array: TracedArray) -> bool:
    """With `axis=None`, some versions of NumPy write to a copy, at least for some layouts."""
    sample = np.zeros(4, bool)[:: 1 if array.is_dense(range(array.ndim)) else 2]
    np.put_along_axis(sample, np.zeros(1, int), True, None)
    return bool(sample[0])


def _require_array(item: Any) -> None:
    if not isinstance(item, TracedArray):
        raise TypeError("the first argument must be an array")


def put_flat(array: TracedArray, positions: Value, values: Any) -> None:
    """Write `values`, repeated as needed, at these positions of the array in C order."""
    old, positions = flat(array.value), flat(positions)
    new = cycled(flat(value_of(values, array.dtype)), Gather()(old, positions))
    array.write(build.reshape(Scatter()(old, new, positions), array.dims))


@method("put")
def _put_method(a: Any, /, indices: Any, values: Any, mode: Any = "raise") -> None:
    _require_array(a)
    put_flat(a, inside(as_indexes(indices), dims.product(a.dims), mode_name(mode)), values)


@implements(np.put)
def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    _put_method(a, ind, v, mode)


def _mask_and_values(array: Any, mask: Any, values: Any) -> tuple[Value, Value]:
    _require_array(array)
    require_safe_cast(values, array.dtype)
    chosen = value_of(strong(mask), BOOL)
    is_same = equal(chosen.type.size, dims.product(array.dims))
    require(is_same, ValueError, "mask and data must be the same size")
    return build.reshape(chosen, array.dims), flat(value_of(values, array.dtype))


@implements(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    chosen, new = _mask_and_values(a, mask, values)
    a.write(build.select(chosen, cycled(new, a.value), a.value))


@implements(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    chosen, new = _mask_and_values(arr, mask, vals)
    if new.shape == (1,):
        return _putmask(arr, mask, vals)
    if isinstance(vals, TracedArray) and vals.cell is arr.cell:
        raise Unlowered  # NumPy reads values that it has already replaced.
    positions = true_positions(chosen)
    has_values = build.any_of(build.at_most(1, new.shape[0]), equal(positions.shape[0], 0))
    require(has_values, ValueError, "Cannot insert from an empty array!")
    return put_flat(arr, positions, fresh(new))


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    mask = strong(condition)
    if mask.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    value, axis = contents_along(a, axis)
    positions, size = true_positions(mask.value), value.shape[axis]
    if not dims.nonnegative(size - mask.dims[0]):
        positions = checked_indexes(positions, size, axis)
    return _deliver_same(gather_along(value, positions, axis), out)


@method("compress")
def _compress_method(a: Any, /, condition: Any, axis: Any = None, out: Any = None) -> Any:
    return _compress(condition, a, axis, out)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(fresh(flat(strong(condition).value)), arr)


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    array = strong(a)
    if not array.ndim:
        return fresh(build.full((true_positions(array.value).shape[0], 0), 0, INDEX))
    columns = [value_of(item[:, None]) for item in np.nonzero(array)]
    return fresh(build.concatenate(columns, 1), layout_known=False)


_MOST_SELECTS = 8  # Beyond this many choices, reading only the chosen one is cheaper.


@implements(np.choose)
def _choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    if not np.can_cast(strong(a).dtype, INDEX):
        raise TypeError("the choices must be made with an integer array")
    count = choices.dims[0] if isinstance(choices, TracedArray) else len(choices)
    require(build.at_most(1, count), ValueError, "0-length sequence.")
    index = from_zero(as_indexes(a), count, mode_name(mode))
    if isinstance(choices, TracedArray) and not dims.nonnegative(_MOST_SELECTS - count):
        shape = broadcast_shape([index.shape, choices.dims[1:]])
        rest = [stretch(build.iota(choices.dims[1:], at), shape) for at in range(choices.ndim - 1)]
        result = Gather()(choices.value, stretch(index, shape), *rest)
    else:
        options = list(map(operand, choices))
        dtype = common_dtype(*options)
        values = [build.cast(strong(option).value, dtype) for option in options]
        index, result, *others = broadcast_together([index, *values])
        for number, other in enumerate(others, 1):
            result = build.select(apply("equal", index, number), other, result)
    return deliver(
        fresh(result, layout_known=False) if result.ndim else scalar_or_array(result), out
    )


@method("choose")
def _choose_method(a: Any, /, *choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    return _choose(a, choices[0] if len(choices) == 1 else choices, out, mode)
