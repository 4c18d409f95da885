"""Grids of coordinates, and conversions between flat positions and coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_shape, broadcast_together, stretching
from numfuse.frontend.values.convert import as_dtype, as_shape, asarray, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import implements, unsupported
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import dtype_of, flat, operand, static, strong
from numfuse.libraries.numpy.ranges import linspace
from numfuse.libraries.numpy.selection import coordinates
from numfuse.libraries.numpy.taking import as_indexes, from_zero, mode_name
from numfuse.ops import build
from numfuse.ops.views import Window


def _laid_along(vector: TracedArray, axis: int, shape: Shape) -> TracedArray:
    return vector.windowed(Window.of(shape, (dims.axis(axis),)))


def _sparse(vector: TracedArray, axis: int, ndim: int) -> TracedArray:
    return _laid_along(vector, axis, (1,) * axis + vector.dims + (1,) * (ndim - axis - 1))


def _stacked(vectors: Sequence[Value], dtype: Any) -> TracedArray:
    """For each vector, a grid in which it runs along its own axis."""
    shape = (1, *(vector.shape[0] for vector in vectors))
    layers = [build.broadcast(vector, shape, [axis]) for axis, vector in enumerate(vectors, 1)]
    if not layers:
        return fresh(build.full((0,), 0, dtype))
    # Selecting, unlike joining, lets each layer be computed where it is read.
    shape = (len(layers), *shape[1:])
    grid, *others = (build.broadcast(layer, shape) for layer in layers)
    for number, layer in enumerate(others, 1):
        grid = build.select(build.apply("equal", build.iota(shape, 0), number), layer, grid)
    return fresh(grid)


def unwritable(view: TracedArray) -> TracedArray:
    """For a view that repeats elements, which NumPy would write in an order of its own."""
    return view.through(_Unwritable(), view.dims, view.byte_strides)


class _Unwritable:
    def read(self, base: Value) -> Value:
        return base

    def write(self, base: Value, new: Value) -> Value:
        raise unsupported("writing to an array whose elements share memory", "copy it first")


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: Any = False) -> tuple[TracedArray, ...]:
    arrays = list(map(asarray, args))
    shape = broadcast_shape([array.dims for array in arrays])
    return tuple(
        array if array.dims == shape else unwritable(array.windowed(stretching(array.dims, shape)))
        for array in arrays
    )


@implements(np.broadcast_shapes)
def _broadcast_shapes(*args: Any) -> tuple[Any, ...]:
    return tuple(map(python_int, broadcast_shape(list(map(as_shape, args)))))


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy") -> Any:
    copy, sparse = static(copy), static(sparse)
    container: Any = type(np.meshgrid([0], copy=copy, sparse=sparse, indexing=indexing))
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    vectors = [fresh(flat(strong(x).value)) if copy else asarray(x).reshape(-1) for x in xi]
    grids: Any = [_sparse(x, axis, len(xi)) for x, axis in zip(vectors, axes, strict=True)]
    grids = grids if sparse else _broadcast_arrays(*grids)
    return container(fresh(grid.value) if copy else grid for grid in grids)


@implements(np.ix_)
def _ix(*args: Any) -> tuple[TracedArray, ...]:
    found = []
    for axis, item in enumerate(args):
        vector: Any = asarray(item)
        if vector.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        if vector.dtype == BOOL:
            (vector,) = np.nonzero(vector)
        elif vector.dims == (0,) and not isinstance(item, TracedArray):
            vector = fresh(counting(0))
        found.append(_sparse(vector, axis, len(args)))
    return tuple(found)


@implements(np.indices, creates=True)
def _indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    dtype = as_dtype(dtype)
    vectors = [build.cast(counting(size), dtype) for size in as_shape(tuple(dimensions))]
    if static(sparse):
        return tuple(_sparse(fresh(x), axis, len(vectors)) for axis, x in enumerate(vectors))
    return _stacked(vectors, dtype)


@implements(np.fromfunction, creates=True)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float, **keywords: Any) -> Any:
    if keywords.pop("like", None) is not None:
        raise unsupported("`fromfunction` with `like=`")
    sizes = as_shape(tuple(shape))
    grids = (build.cast(build.iota(sizes, axis), as_dtype(dtype)) for axis in range(len(sizes)))
    return current().call(function, *map(fresh, grids), **keywords)


def _bounds(key: slice) -> tuple[Any, Any, Any]:
    return 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step


def _is_count(step: Any) -> bool:
    """An imaginary step gives the number of points, and includes the end."""
    return dtype_of(operand(step)).kind == "c"


def _grid_axes(keys: Sequence[slice], is_sparse: bool = False) -> list[Value]:
    call, bounds = current().call, list(map(_bounds, keys))
    dtype = common_dtype(0, *(operand(x) for *ends, step in bounds for x in (*ends, abs(step))))
    vectors = []
    for start, stop, step in bounds:
        if _is_count(step):
            count = call(int, abs(step))
            step = (stop - start) / call(max, count - 1, 1)
        else:
            count = call(math.ceil, (stop - start) / step)
        count = call(max, count, 0) if is_sparse else count
        places = fresh(build.cast(counting(as_shape(count)[0]), dtype))
        vectors.append(value_of(places * step + start, dtype))
    return vectors


@implements(type(np.mgrid).__getitem__, creates=True)
def _grid(maker: Any, key: Any, /) -> Any:
    if isinstance(key, slice):
        if _is_count(_bounds(key)[2]):
            return fresh(_grid_axes([key])[0])
        return current().call(np.arange, *_bounds(key))
    vectors = _grid_axes(key, maker.sparse)
    if maker.sparse:
        return tuple(_sparse(fresh(x), axis, len(vectors)) for axis, x in enumerate(vectors))
    return _stacked(vectors, INDEX)


def _span(key: slice) -> Any:
    start, stop, step = _bounds(key)
    if _is_count(step):
        return linspace(start, stop, current().call(int, abs(step)))
    return current().call(np.arange, start, stop, step)


@implements(type(np.r_).__getitem__, creates=True)
def _joined(maker: Any, key: Any, /) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    settings = [maker.axis, maker.ndmin, maker.trans1d]
    if items and isinstance(items[0], str):
        if (directive := items.pop(0)) in ("r", "c") or not items:
            raise unsupported("making an `np.matrix`", "use arrays")
        given = list(map(int, directive.split(",")))[:3]
        settings[: len(given)] = given
    if any(isinstance(item, str) for item in items):
        raise ValueError("special directives must be the first entry.")
    axis, ndmin, place = settings
    parts = [operand(_span(item) if isinstance(item, slice) else item) for item in items]
    dtype = common_dtype(*parts)

    def raised(part: Any) -> TracedArray:
        """With at least `ndmin` axes, among which its own start at `place`."""
        value = value_of(part, dtype)
        missing = max(ndmin - value.ndim, 0)
        before = min(place if place >= 0 else place + missing + 1, missing)
        return fresh(build.reshape(value, (1,) * before + value.shape + (1,) * (missing - before)))

    return fresh(value_of(np.concatenate(list(map(raised, parts)), axis)), layout_known=False)


def _is_fortran(order: Any) -> bool:
    return bool(np.ravel_multi_index((1, 0), (2, 2), order=order) == 1)


def _whole(item: Any) -> Value:
    if strong(item).dtype.kind not in "biu":
        raise TypeError("only int indices permitted")
    return as_indexes(item)


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    sizes, direction = as_shape(shape), -1 if _is_fortran(order) else 1
    positions = from_zero(_whole(indices), dims.product(sizes))
    if positions.ndim and not sizes:
        raise ValueError("multiple indices are not supported for 0d arrays")
    found = coordinates(positions, sizes[::direction])[: len(sizes)][::direction]
    return tuple(map(scalar_or_array, found))


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    sizes, indexes = as_shape(dims), broadcast_together(list(map(_whole, multi_index)))
    modes = mode if isinstance(mode, list | tuple) else [mode] * len(sizes)
    if not len(indexes) == len(modes) == len(sizes):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(sizes)}")
    total, entries = build.constant(0, INDEX), list(zip(indexes, sizes, modes, strict=True))
    for index, size, name in entries[:: -1 if _is_fortran(order) else 1]:
        position = from_zero(index, size, mode_name(name))
        total = build.add(build.multiply(total, size), position)
    return scalar_or_array(total)
