"""Functions that repeat or rotate elements: `tile`, `repeat`, `resize`, `roll` and windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import as_index, as_shape, asarray, require, value_of
from numfuse.frontend.values.lowerings import implements, method, unsupported
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.tracers import fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, replaced
from numfuse.libraries.numpy.along import contents_along, gather_along, listed_axes, wrapped_size
from numfuse.libraries.numpy.creation import laid_out
from numfuse.libraries.numpy.operands import (
    FLOAT64,
    flat,
    require_all,
    require_safe_cast,
    static,
    strong,
)
from numfuse.ops import build
from numfuse.ops.indexing import Scatter
from numfuse.ops.reductions import Accumulate
from numfuse.ops.sources import Undefined
from numfuse.ops.views import Window


def _tiled(value: Value, counts: Shape) -> Value:
    pairs = list(zip(counts, value.shape, strict=True))
    spread = tuple(size for pair in pairs for size in pair)
    copies = build.broadcast(value, spread, range(1, len(spread), 2))
    return build.reshape(copies, tuple(count * size for count, size in pairs))


def cycled(values: Value, fallback: Value) -> Value:
    """The vector `values` over and over, in the shape of `fallback`. That itself if it is empty."""
    (size,), shape, count = values.shape, fallback.shape, fallback.type.size

    def repeated() -> list[Value]:
        if size == 1:
            return [build.view(values, Window.of(shape, (0,)))]
        if dims.nonnegative(size - count):
            return [build.reshape(build.slice_axis(values, 0, 0, count), shape)]
        laps = count // wrapped_size(size)
        rest = dims.minimum(dims.maximum(count - laps * size, 0), size)
        whole = Window.of((laps, size), (size * dims.axis(0) + dims.axis(1),))
        result = Undefined(values.type.with_shape((count,)))()
        result = build.update(result, whole, build.broadcast(values, whole.shape))
        tail = build.slice_window((count,), 0, count - rest, rest)
        return [
            build.reshape(build.update(result, tail, build.slice_axis(values, 0, 0, rest)), shape)
        ]

    return build.branch(build.at_most(1, size), repeated, lambda: [fallback])[0]


@implements(np.resize)
def _resize(a: Any, new_shape: Any) -> Any:
    values = flat(strong(a).value)
    return fresh(cycled(values, build.full(as_shape(new_shape), 0, values.dtype)))


@method("resize")
def _resize_in_place(*args: Any, **keywords: Any) -> None:
    raise unsupported("resizing an array in place", "make a new array with `np.resize`")


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    array, counts = asarray(A), as_shape(reps)
    ndim = max(array.ndim, len(counts))
    value = build.reshape(array.value, (1,) * (ndim - array.ndim) + array.dims)
    repeats = any(count != 1 for count in counts)
    tiled = fresh(_tiled(value, (1,) * (ndim - len(counts)) + counts), layout_known=repeats)
    if repeats and 0 in array.dims:  # NumPy does not copy an empty array.
        tiled.writeable = array.writeable
    return tiled


@implements(np.repeat)
@method("repeat")
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (value, axis), given = contents_along(a, axis), strong(repeats)
    if given.ndim > 1:
        raise ValueError("object too deep for desired array")
    require_safe_cast(repeats, INDEX)
    counts, size = value_of(given, INDEX), value.shape[axis]
    if counts.type.size == 1:
        (count,) = as_shape(fresh(build.reshape(counts, ())))
        kept = [at + (at > axis) for at in range(value.ndim)]
        copies = build.broadcast(value, replaced(value.shape, axis, size, count), kept)
        return fresh(build.reshape(copies, replaced(value.shape, axis, size * count)))
    counts = broadcast_into(counts, (size,))
    # One pass finds all three. The sum in floats tells whether the exact one has overflowed.
    least, exact = (build.reduce(name, counts) for name in ("minimum", "add"))
    rough = build.reduce("add", build.cast(counts, FLOAT64))
    require_all(fresh(least) >= 0, ValueError, "repeats may not contain negative values.")
    require_all(fresh(rough) < 2.0**62, ValueError, "array is too big")
    ends, total = Accumulate("add", 0)(counts), dims.maximum(prefer_static(exact.dim), 0)
    # Each element comes from as far along as there are runs that have ended by its position.
    marks = Scatter("add")(build.full((total + 1,), 0, INDEX), build.full((size,), 1, INDEX), ends)
    sources = Accumulate("add", 0)(build.slice_axis(marks, 0, 0, total))
    return fresh(gather_along(value, sources, axis))


def _within(shift: int, size: Dim) -> Dim:
    """A shift that is not negative, less whole turns. It may be a whole turn itself."""
    if shift <= 1 or dims.nonnegative(size - shift):
        return shift
    return shift - size * dims.floordiv(shift - 1, wrapped_size(size))


def _rotated(value: Value, axis: int, shift: Dim) -> Value:
    size = value.shape[axis]
    if isinstance(shift, int) and isinstance(size, int):
        moved: Dim = shift % (size or 1)
    elif isinstance(shift, int) and abs(shift) < 2**62:
        # In this form it is plainly `shift` or `size + shift`, wherever the axis is long enough.
        rest = dims.minimum(dims.maximum(_within(abs(shift), size), 0), size)
        moved = size - rest if shift < 0 else rest
    else:
        rest = build.apply("remainder", build.dim_value(shift), wrapped_size(size)).dim
        moved = dims.minimum(dims.maximum(rest, 0), size)
    if moved == 0:
        return value
    parts = [(size - moved, moved), (0, size - moved)]
    return build.concatenate([build.slice_axis(value, axis, *part) for part in parts], axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    array = asarray(a)
    if axis is None:
        return fresh(build.reshape(_roll(fresh(flat(array.value)), shift, 0).value, array.dims))
    axes, given = listed_axes(axis, array.ndim, may_repeat=True), strong(shift)
    if given.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    steps = [as_index(current().call(int, item)) for item in (shift if given.ndim else [shift])]
    totals: dict[int, Dim] = {}
    for at, position in np.broadcast(np.array(axes, int), np.arange(len(steps))):
        totals[int(at)] = totals.get(int(at), 0) + steps[position]
    value = array.value
    for at in sorted(totals):
        value = _rotated(value, at, totals[at])
    return laid_out(value, array)


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: Any = False, writeable: Any = False
) -> Any:
    if static(writeable):
        raise unsupported(
            "`sliding_window_view` with `writeable=True`", "write to the array itself"
        )
    array, widths = asarray(x), as_shape(window_shape)
    axes = range(array.ndim) if axis is None else listed_axes(axis, array.ndim, may_repeat=True)
    if len(axes) != len(widths):
        raise ValueError("`window_shape` must have an entry for each axis")
    shape = list(array.dims)
    index: list[Dim] = [dims.axis(at) for at in range(array.ndim)]
    for inner, (at, width) in enumerate(zip(axes, widths, strict=True), array.ndim):
        message = "window shape cannot be larger than input array shape"
        require(build.at_most(width, shape[at]), ValueError, message)
        shape[at] = dims.maximum(shape[at] - width + 1, 0)
        index[at] += dims.axis(inner)
    return array.windowed(Window.of((*shape, *widths), index), writeable=False)
