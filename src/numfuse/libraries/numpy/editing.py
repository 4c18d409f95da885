"""Functions that assemble, turn, lengthen or shorten arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import asarray, fit, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced, TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import BOOL, INDEX, ArrayType, replaced
from numfuse.libraries.numpy.along import (
    contents_along,
    counting,
    gather_along,
    like_fortran,
    listed_axes,
)
from numfuse.libraries.numpy.indexing import position
from numfuse.libraries.numpy.operands import flat, one_axis, static, strong
from numfuse.libraries.numpy.selection import true_positions
from numfuse.libraries.numpy.taking import from_zero, inside
from numfuse.ops import build
from numfuse.ops.indexing import Nonzero, Scatter
from numfuse.ops.reductions import ArgSort
from numfuse.ops.sources import Undefined


def _at_least(m: Any, ndim: int) -> TracedArray:
    array = asarray(m)
    if array.ndim < ndim:
        raise ValueError(f"Input must be >= {ndim}-d.")
    return array


@implements(np.fliplr)
def _fliplr(m: Any) -> Any:
    return _at_least(m, 2)[:, ::-1]


@implements(np.flipud)
def _flipud(m: Any) -> Any:
    return _at_least(m, 1)[::-1]


@implements(np.rot90)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    array: Any = asarray(m)
    first, second = listed_axes(axes, array.ndim)
    if isinstance(k := static(k), float | np.floating):
        if not k.is_integer():
            raise Unlowered
        k = int(k)
    for _ in range(operator.index(k) % 4):
        array = np.swapaxes(np.flip(array, second), first, second)
    return array[...]


@implements(np.rollaxis)
def _rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = one_axis(axis, a.ndim), operator.index(start)
    if not -a.ndim <= start <= a.ndim:
        raise np.exceptions.AxisError(start, a.ndim, "start")
    start += a.ndim * (start < 0)
    return np.moveaxis(a, axis, start - (axis < start))


@implements(np.block)
def _block(arrays: Any) -> Any:
    def survey(item: Any) -> tuple[int, int]:
        """The depth of the lists, and the most axes that an array in them has."""
        if isinstance(item, tuple):
            raise TypeError("only lists can be used to arrange blocks")
        if not isinstance(item, list):
            return 0, strong(item).ndim
        found = list(map(survey, item))
        if len({depth for depth, _ in found}) != 1:
            raise ValueError("the lists of blocks must be equally deep, and not empty")
        return found[0][0] + 1, max(ndim for _, ndim in found)

    def joined(item: Any, axis: int) -> Any:
        if isinstance(item, list):
            return np.concatenate([joined(part, axis + 1) for part in item], axis)
        value = strong(item).value
        return fresh(build.reshape(value, (1,) * (ndim - value.ndim) + value.shape))

    depth, ndim = survey(arrays)
    ndim = max(depth, ndim)
    return fresh(joined(arrays, ndim - depth).value, layout_known=False)


def _places(obj: Any, size: Dim) -> Value:
    """The indexes or the mask that `insert` or `delete` is given."""
    if isinstance(obj, slice):
        return value_of(fresh(counting(size))[obj])
    found = strong(obj)
    if found.dtype == BOOL:
        return value_of(found)
    if found.dtype.kind not in "iu" and (isinstance(obj, Traced) or 0 not in found.dims):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return value_of(found, INDEX)


def _spliced(value: Value, axis: int, start: Dim, removed: int, *added: Value) -> Value:
    kept = dims.maximum(value.shape[axis] - removed, 0)
    start = dims.minimum(dims.maximum(start, 0), kept)  # So that range analysis knows it too.
    before = build.slice_axis(value, axis, 0, start)
    after = build.slice_axis(value, axis, start + removed, kept - start)
    return build.concatenate([before, *added, after], axis)


def _single(places: Value) -> Dim:
    place = build.reshape(places, ())
    return place.dim if (known := constant(place)) is None else int(known)


def _others(places: Value, size: Dim) -> Value:
    """A mask that is false at these positions."""
    return Scatter()(build.full((size,), True, BOOL), build.full(places.shape, False, BOOL), places)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    array = asarray(arr)
    value, axis = contents_along(array, axis if axis is None else one_axis(axis, array.ndim))
    size = value.shape[axis]
    places = _places(obj, size)
    if places.dtype == BOOL:
        message = "boolean array argument obj to delete must match the length of the axis"
        keep = build.apply("invert", fit(places, (size,), message))
    elif places.type.size == 1:
        return like_fortran(_spliced(value, axis, position(_single(places), size, axis), 1), array)
    else:
        keep = _others(flat(inside(places, size)), size)
    kept = true_positions(keep)
    return fresh(gather_along(value, kept, axis), layout_known=False)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    array = asarray(arr)
    value, axis = contents_along(array, axis if axis is None else one_axis(axis, array.ndim))
    size, new = value.shape[axis], value_of(values, array.dtype)
    places = _places(obj, size)
    if places.ndim > 1 or (places.dtype == BOOL and not places.ndim):
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    if places.dtype == BOOL:
        places = true_positions(places)
    # A negative place counts from the end, but the end itself is a place too.
    places = build.select(build.apply("less", places, 0), build.add(places, size), places)
    if NUMPY < (2, 6) and places.type.size != 1:  # NumPy would count such a place back twice.
        is_early = build.reduce("bitwise_or", build.apply("less", places, 0))
        none_late = build.reduce("bitwise_and", build.apply("less_equal", places, size))
        is_early = build.all_of(is_early, none_late, build.at_most(2, places.type.size))
        refuse_if(is_early, "`np.insert` at a place before the start", "check the places first")
    places = from_zero(places, size + 1, kind=IndexError)
    if places.type.size == 1:
        new = build.reshape(new, (1,) * (value.ndim - new.ndim) + new.shape)
        new = new if places.ndim else build.move_axis(new, 0, axis)
        new = broadcast_into(new, replaced(value.shape, axis, new.shape[axis]))
        return like_fortran(_spliced(value, axis, _single(places), 0, new), array)
    (count,) = places.shape
    own_axis = axis - value.ndim
    if not isinstance(count, int) and new.ndim >= -own_axis and new.shape[own_axis] != count:
        raise Unlowered  # With one place, NumPy inserts all of the values there.
    # Each new element moves along by the number that go in before it.
    order = ArgSort()(places)
    places = Scatter("add")(places, counting(count), order)
    result = Undefined(ArrayType(replaced(value.shape, axis, size + count), value.dtype))()
    new = broadcast_into(new, replaced(value.shape, axis, count))
    for part, targets in ((new, places), (value, Nonzero(size)(_others(places, size + count)))):
        shape = part.shape[: axis + 1]
        outer = [build.iota(shape, at) for at in range(axis)]
        result = Scatter()(result, part, *outer, build.broadcast(targets, shape))
    return like_fortran(result, array)


@implements(np.trim_zeros)
def _trim_zeros(filt: Any, trim: Any = "fb", axis: Any = None) -> Any:
    if not isinstance(filt, TracedArray):
        raise Unlowered  # A list is sliced as a list.
    np.trim_zeros(np.ones(1), trim)
    is_set, result = value_of(filt, BOOL), filt
    for at in range(filt.ndim) if axis is None else listed_axes(axis, filt.ndim):
        size = filt.dims[at]
        is_used = build.reduce("bitwise_or", is_set, [n for n in range(filt.ndim) if n != at])
        first = build.reduce("minimum", build.select(is_used, counting(size), size)).dim
        end = build.reduce("maximum", build.select(is_used, build.add(counting(size), 1), 0)).dim
        start = dims.minimum(dims.maximum(first, 0), size) if "f" in trim.lower() else 0
        stop = dims.minimum(end, size) if "b" in trim.lower() else size
        length = dims.maximum(stop - start, 0)
        result = result.windowed(build.slice_window(result.dims, at, start, length))
    return result
