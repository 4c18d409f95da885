"""Differences, running totals and integrals along an axis."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import fit, require, result_like, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import Traced, fresh
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import BOOL
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import (
    ABSENT,
    FLOAT64,
    UINT64,
    converted,
    deliver,
    example,
    flat,
    one_axis,
    operand,
    static,
    strong,
)
from numfuse.libraries.numpy.reductions import accumulate_with
from numfuse.ops import build


def _part(array: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def _slab(item: Any, like: Any, axis: int) -> Any:
    """An array as it is, and a number repeated to one layer of `like` along `axis`."""
    found = strong(item)
    shape = (*like.dims[:axis], 1, *like.dims[axis + 1 :])
    return found if found.ndim else fresh(build.broadcast(found.value, shape))


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = ABSENT, append: Any = ABSENT) -> Any:
    if (n := operator.index(n)) == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    array = strong(a)
    if not array.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = one_axis(axis, array.ndim)
    parts = [_slab(item, array, axis) for item in (prepend, array, append) if item is not ABSENT]
    array = np.concatenate(parts, axis) if parts[1:] else array
    difference = np.not_equal if array.dtype == BOOL else np.subtract
    for _ in range(n):
        array = difference(_part(array, axis, 1, None), _part(array, axis, None, -1))
    return array


@implements(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    array = fresh(flat(strong(ary).value))
    parts = [
        strong(item) for item in (to_begin, array[1:] - array[:-1], to_end) if item is not None
    ]
    if not all(np.can_cast(part.dtype, array.dtype, "same_kind") for part in parts):
        raise TypeError("`to_begin` and `to_end` must be compatible with the dtype of `ary`")
    return fresh(build.concatenate([flat(value_of(part, array.dtype)) for part in parts], 0))


def _cumulative(
    ufunc: np.ufunc,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: Any = False,
) -> Any:
    array = np.atleast_1d(strong(x))
    if axis is None and array.ndim > 1:
        raise ValueError("For arrays which have more than one dimension `axis` is required.")
    axis = one_axis(0 if axis is None else axis, array.ndim)
    if not static(include_initial):
        return accumulate_with(ufunc, array, axis, dtype, out)
    totals = accumulate_with(
        ufunc, array, axis, out.dtype if dtype is None and out is not None else dtype
    )
    start = _slab(totals.dtype.type(ufunc.identity), totals, axis)
    return deliver(np.concatenate([start, totals], axis), out)


implements(np.cumulative_sum)(functools.partial(_cumulative, np.add))
implements(np.cumulative_prod)(functools.partial(_cumulative, np.multiply))


def _along(vector: Any, axis: int, ndim: int) -> Any:
    shape = tuple(vector.dims[0] if item == axis else 1 for item in range(ndim))
    return fresh(build.reshape(vector.value, shape))


def _parabola_slope(values: list[Any], gaps: list[Any], at: int) -> Any:
    """The slope of the parabola through three points, at the point numbered `at`."""
    first_gap, second_gap = gaps
    span = first_gap + second_gap
    offsets = [(0, -first_gap, -span), (first_gap, 0, -second_gap), (span, second_gap, 0)][at]
    scales = (first_gap * span, -first_gap * second_gap, second_gap * span)
    terms = (
        (offsets[k - 1] + offsets[k - 2]) / scales[k] * value for k, value in enumerate(values)
    )
    return functools.reduce(operator.add, terms)


def _distances(points: Any) -> Any:
    if NUMPY >= (2, 6) and points.dtype.kind in "iu":  # They are exact before they are rounded.
        steps = _diff(converted(points, UINT64))
        back, forth = (converted(item, FLOAT64) for item in (-steps, steps))
        return np.where(points[1:] < points[:-1], -back, forth)
    return _diff(points if points.dtype.kind in "fc" else converted(points, FLOAT64))


def _slopes(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    message = "Shape of array too small to calculate a numerical gradient"
    require(build.at_most(edge_order + 1, f.dims[axis]), ValueError, message)
    is_even = not strong(spacing).ndim
    if not is_even:
        message = "when 1d, distances must match the length of the corresponding dimension"
        points = fresh(fit(strong(spacing).value, (f.dims[axis],), message))
        spacing = _along(_distances(points), axis, f.ndim)

    def layers(*bounds: tuple[int | None, int | None]) -> list[Any]:
        return [_part(f, axis, *pair) for pair in bounds]

    def gaps(*bounds: tuple[int | None, int | None]) -> list[Any]:
        return [strong(spacing) if is_even else _part(spacing, axis, *pair) for pair in bounds]

    inner = layers((None, -2), (1, -1), (2, None))
    if is_even:
        middle = (inner[2] - inner[0]) / (2.0 * spacing)
    else:
        middle = _parabola_slope(inner, gaps((None, -1), (1, None)), 1)
    head, tail = ((0, 1), (1, 2), (2, 3)), ((-3, -2), (-2, -1), (-1, None))
    if edge_order == 1:
        first, last = (
            np.subtract(*layers(*pair)[::-1]) / gaps(gap)[0]
            for pair, gap in ((head[:2], head[0]), (tail[1:], tail[2]))
        )
    else:
        first = _parabola_slope(layers(*head), gaps(*head[:2]), 0)
        last = _parabola_slope(layers(*tail), gaps(*tail[1:]), 2)
    joined = build.concatenate([value_of(part, f.dtype) for part in (first, middle, last)], axis)
    return result_like(retype(joined, f.dims), [f])


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f, edge_order = strong(f), operator.index(edge_order)
    if f.dtype == BOOL:
        raise TypeError("numpy boolean subtract, the `-` operator, is not supported")
    f = f if f.dtype.kind in "fc" else converted(f, FLOAT64)
    named = range(f.ndim) if axis is None else axis if np.iterable(axis) else [axis]
    axes = [one_axis(item, f.ndim) for item in named]
    spacings = list(map(operand, varargs or [1.0]))
    if len(spacings) == 1 and not strong(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2 or len(set(axes)) < len(axes):
        raise ValueError("`edge_order` must be 1 or 2, and no axis may repeat")
    found = [_slopes(f, item, step, edge_order) for item, step in zip(axes, spacings, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = strong(y)
    along, width = one_axis(axis, y.ndim), operand(dx)
    if x is not None:
        x = strong(x)
        width = _along(_diff(x), along, y.ndim) if x.ndim == 1 else _diff(x, axis=axis)
    return np.sum(width * (_part(y, along, 1, None) + _part(y, along, None, -1)) / 2.0, axis)


@implements(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Any:
    p, period = strong(p), operand(period)
    if strong(period).ndim or (discont is not None and strong(discont).ndim):
        raise Unlowered  # NumPy's releases broadcast these differently.
    sample = 2 * example(period) if isinstance(period, Traced) else period
    np.unwrap(np.ones(2, p.dtype), period=sample)
    if NUMPY >= (2, 6):  # Before that, steps between small integers wrap around.
        p = converted(p, common_dtype(p, period))
    axis, steps = one_axis(axis, p.ndim), _diff(p, axis=axis)
    dtype = common_dtype(steps, period)
    is_whole = dtype.kind in "iu"
    half = period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period keeps its sign.
    is_ambiguous = (wrapped == -half) & (steps > 0) & (period % 2 == 0 if is_whole else True)
    jumps = np.where(is_ambiguous, half, wrapped) - steps
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, jumps)
    result = converted(p, dtype)
    _part(result, axis, 1, None)[...] = _part(p, axis, 1, None) + np.cumsum(jumps, axis)
    return fresh(result.value, layout_known=False) if NUMPY >= (2, 6) else result
