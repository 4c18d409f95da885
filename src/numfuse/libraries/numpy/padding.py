"""`np.pad`. Borders are joined on axis by axis, so that each includes the earlier ones' corners."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import asarray, equal, is_number, require, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import TracedScalar, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import DType, is_bfloat16, replaced
from numfuse.libraries.numpy.along import (
    as_size,
    counting,
    gather_along,
    like_fortran,
    wrapped_size,
)
from numfuse.libraries.numpy.indexing import assign
from numfuse.libraries.numpy.operands import strong
from numfuse.libraries.numpy.ranges import linspace
from numfuse.ops import build
from numfuse.ops.build import apply
from numfuse.ops.views import Window


def _pairs(item: Any, ndim: int) -> list[Sequence[Any]]:
    """An option's setting before and after each axis."""
    if item is None or isinstance(item, str) or is_number(item):
        return [(item, item)] * ndim
    table = asarray(item)
    shape = tuple(int(python_int(size)) for size in table.dims)
    slots = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if slots.ndim < 3 and slots.size <= 2 and shape != (2, 1):
        slots = slots.ravel()

    def entry(slot: int) -> Any:
        position = tuple(map(int, np.unravel_index(slot, shape)))
        return TracedScalar(build.view(table.value, Window((), position)))

    return [list(map(entry, pair)) for pair in np.broadcast_to(slots, (ndim, 2))]


def _length(item: Any) -> Dim:
    size = as_size(item)
    require(build.at_most(0, size), ValueError, "index can't contain negative values")
    return dims.maximum(size, 0)


def _nearest(core: Value, axis: int, count: Dim, is_after: bool, skipped: Dim = 0) -> Value:
    start = core.shape[axis] - count - skipped if is_after else skipped
    return build.slice_axis(core, axis, start, count)


def _spread(layer: Value, axis: int, width: Dim) -> Value:
    return build.broadcast(layer, replaced(layer.shape, axis, width))


def _beyond(core: Value, axis: int, width: Dim, is_after: bool) -> Value:
    """The positions of a border, counted from the start of the array itself."""
    return build.add(counting(width), core.shape[axis] if is_after else -width)


def _filling(element: Any, dtype: DType) -> Value:
    """NumPy assigns it as one of its own scalars, so a signed integer must be able to hold it."""
    holder = fresh(build.full((), 0, dtype))
    assign(holder, strong(element))
    return holder.value


def _constant(core: Value, axis: int, width: Dim, is_after: bool, element: Any) -> Value:
    return build.broadcast(_filling(element, core.dtype), replaced(core.shape, axis, width))


def _edge(core: Value, axis: int, width: Dim, is_after: bool, _: None) -> Value:
    return _spread(_nearest(core, axis, 1, is_after), axis, width)


def _wrap(core: Value, axis: int, width: Dim, is_after: bool, _: None) -> Value:
    size = core.shape[axis]
    if dims.nonnegative(wrapped_size(size) - width):  # An empty axis has been refused.
        return _nearest(core, axis, width, not is_after)
    positions = apply("remainder", _beyond(core, axis, width, is_after), wrapped_size(size))
    return gather_along(core, positions, axis)


def _mirror(skipped: int, core: Value, axis: int, width: Dim, is_after: bool, kind: Any) -> Value:
    """`skipped` is 1 if the edge itself is not repeated."""
    size = core.shape[axis]
    if kind == "odd" and core.dtype.kind == "b":
        raise Unlowered
    if dims.nonnegative(wrapped_size(size) - skipped - width):
        image = build.flip(_nearest(core, axis, width, is_after, skipped), axis)
        edge = _edge(core, axis, width, is_after, None)
        return build.subtract(build.add(edge, edge), image) if kind == "odd" else image
    period, beyond = wrapped_size(2 * (size - skipped)), _beyond(core, axis, width, is_after)
    phase = apply("remainder", beyond, period)
    is_mirrored = apply("greater_equal", phase, size)
    positions = build.select(is_mirrored, build.subtract(2 * size - 1 - skipped, phase), phase)
    image = gather_along(core, positions, axis)
    if kind != "odd":
        return image

    def spread(vector: Value) -> Value:
        return build.broadcast(vector, image.shape, [axis])

    # Each period adds twice the difference of the two edges.
    laps = build.select(build.at_most(2, size), apply("floor_divide", beyond, period), 0)
    total = build.select(spread(is_mirrored), apply("negative", image), image)
    turns = (apply("negative", laps), build.add(laps, build.cast(is_mirrored, laps.dtype)))
    for count, is_last in zip(turns, (False, True), strict=True):
        weight = spread(build.cast(build.multiply(count, 2), core.dtype))
        term = build.multiply(weight, _edge(core, axis, width, is_last, None))
        total = build.select(apply("equal", weight, 0), total, build.add(total, term))
    return total


def _linear_ramp(core: Value, axis: int, width: Dim, is_after: bool, end: Any) -> Value:
    edge = build.reshape(_nearest(core, axis, 1, is_after), replaced(core.shape, axis))
    ramp = linspace(end, fresh(edge), python_int(width), False, dtype=core.dtype, axis=axis).value
    return build.flip(ramp, axis) if is_after else ramp


def _statistic(
    function: Callable[..., Any], core: Value, axis: int, width: Dim, is_after: bool, length: Any
) -> Value:
    size = core.shape[axis]
    if length is not None:
        size = dims.minimum(size, _length(np.int64(np.round(length))))
    found = function(fresh(_nearest(core, axis, size, is_after)), axis=axis, keepdims=True)
    found = np.round(found) if core.dtype.kind in "iu" else found
    return _spread(value_of(found, core.dtype), axis, width)


# For each mode: what makes a border, and the name and default of its option.
_MODES: dict[str, tuple[Callable[..., Value], str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, None, 0),
    "edge": (_edge, None, None),
    "wrap": (_wrap, None, None),
    "reflect": (functools.partial(_mirror, 1), "reflect_type", "even"),
    "symmetric": (functools.partial(_mirror, 0), "reflect_type", "even"),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "maximum": (functools.partial(_statistic, np.max), "stat_length", None),
    "minimum": (functools.partial(_statistic, np.min), "stat_length", None),
    "mean": (functools.partial(_statistic, np.mean), "stat_length", None),
    "median": (functools.partial(_statistic, np.median), "stat_length", None),
}


def _widths(pad_width: Any, ndim: int) -> list[list[Dim]]:
    if isinstance(pad_width, dict):
        listed: list[Any] = [(0, 0)] * ndim
        for axis, width in pad_width.items():
            listed[axis] = width if isinstance(width, tuple) else (width, width)
        pad_width = listed
    if asarray(pad_width).dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    return [list(map(_length, pair)) for pair in _pairs(pad_width, ndim)]


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if callable(mode):
        raise Unlowered
    if mode not in _MODES:
        raise ValueError(f"mode '{mode}' is not supported")
    (border, name, setting), source = _MODES[mode], asarray(array)
    if unknown := set(options) - {name}:
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {unknown}")
    setting = options.get(name or "", setting)
    computes = mode in ("median", "linear_ramp") or (isinstance(setting, str) and setting == "odd")
    if computes and is_bfloat16(source.dtype):
        raise Unlowered
    widths = _widths(pad_width, source.ndim)
    padded = source.value
    if border is _constant and is_number(setting):
        # One update of a filled array fuses with its readers, and its gradient is one view.
        shape = tuple(size + sum(pair) for size, pair in zip(source.dims, widths, strict=True))
        window = Window.box(source.dims, [before for before, _ in widths])
        filled = build.broadcast(_filling(setting, source.dtype), shape)
        return like_fortran(build.update(filled, window, padded), source)
    for axis, (pair, choices) in enumerate(zip(widths, _pairs(setting, source.ndim), strict=True)):
        is_possible = build.any_of(build.at_most(1, source.dims[axis]), equal(sum(pair), 0))
        if border is not _constant:
            require(is_possible, ValueError, f"can't extend empty axis {axis} in mode {mode!r}")
        before, after = (
            [border(padded, axis, width, is_after, choice)] if width != 0 else []
            for width, is_after, choice in zip(pair, (False, True), choices, strict=True)
        )
        padded = build.concatenate([*before, padded, *after], axis)
    return like_fortran(padded, source)
