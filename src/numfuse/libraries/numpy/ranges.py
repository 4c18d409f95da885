"""Evenly spaced numbers, on a linear or a logarithmic scale."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_together
from numfuse.frontend.values.convert import as_dtype, require, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.tracers import Choice, TracedArray, fresh
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import INDEX, DType
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import (
    converted,
    one_axis,
    operand,
    require_all,
    static,
    strong,
)
from numfuse.ops import build
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.views import Window


def _with_row(rows: Value, position: Dim, row: Value) -> Value:
    """`rows`, with `row` at this position if there is one."""
    is_there = build.apply("equal", build.iota(rows.shape, 0), position)
    return build.select(is_there, build.broadcast(row, rows.shape), rows)


def _final(count: Dim) -> Dim:
    """Where the end point goes. A single sample is the start."""
    return dims.maximum(count - 1, 1)


def _placed(rows: Value, axis: Any, dtype: DType) -> TracedArray:
    order = list(range(1, rows.ndim))
    order.insert(one_axis(axis, rows.ndim), 0)
    return fresh(build.cast(rows, dtype)).windowed(Window.transposing(rows.shape, order))


@implements(np.linspace, creates=True)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    np.empty(0, device=device)
    count, endpoint = as_size(num), bool(static(endpoint))
    message = "Number of samples, {}, must be non-negative."
    require(build.at_most(0, count), ValueError, message, count)
    count, ends = dims.maximum(count, 0), [operand(start), operand(stop)]
    working = common_dtype(*ends, 1.0)
    first, last = broadcast_together([value_of(end, working) for end in ends])
    shape, gaps = (count, *first.shape), count - endpoint
    span, divisor = build.subtract(last, first), dims.maximum(gaps, 1)
    if NUMPY >= (2, 6):  # Equal infinities are no distance apart.
        span = build.select(build.apply("equal", first, last), 0, span)
        span = differentiated_as(span, lambda: build.subtract(last, first))
    step, counts = build.divide(span, divisor), build.cast(build.iota(shape, 0), working)
    # If a step is too small to represent, NumPy divides the counts instead.
    vanishes = build.reduce("bitwise_or", build.apply("equal", step, 0))
    counts = build.select(vanishes, build.divide(counts, divisor), counts)
    offsets = build.multiply(counts, build.broadcast(build.select(vanishes, span, step), shape))
    rows = build.add(offsets, build.broadcast(first, shape))
    rows = _with_row(rows, _final(count), last) if endpoint else rows
    dtype = working if dtype is None else as_dtype(dtype)
    samples = _placed(build.apply("floor", rows) if dtype.kind in "iu" else rows, axis, dtype)
    if not static(retstep):
        return samples
    # Without a gap the step is Python's NaN, which a branch would promote to the step's type.
    has_gaps, steps = build.at_most(1, gaps), (math.nan, scalar_or_array(step))
    if (known := constant(has_gaps)) is not None:
        return samples, steps[int(known)]
    return samples, Choice(build.cast(has_gaps, INDEX), steps)


@implements(np.logspace, creates=True)
def _logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: Any = 0,
) -> Any:
    if strong(base).ndim:
        parts = [strong(item).value for item in (start, stop, base)]
        ndim = max(part.ndim for part in parts)
        start, stop, base = (
            fresh(build.reshape(part, (1,) * (ndim - part.ndim) + part.shape)) for part in parts
        )
        base = np.expand_dims(base, axis)
    powers = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else converted(powers, as_dtype(dtype))


@implements(np.geomspace, creates=True)
def _geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0
) -> Any:
    ends = [strong(start), strong(stop)]
    for end in ends:
        require_all(end != 0, ValueError, "Geometric sequence cannot include zero")
    working = common_dtype(*ends, 1.0, np.zeros((), dtype))
    first, last = map(scalar_or_array, broadcast_together([value_of(x, working) for x in ends]))
    sign = np.sign(first)
    first, last = first / sign, last / sign
    rows = _logspace(np.log10(first), np.log10(last), num, endpoint).value
    rows = _with_row(rows, 0, first.value)  # The ends are exact.
    rows = _with_row(rows, _final(rows.shape[0]), last.value) if static(endpoint) else rows
    return _placed((fresh(rows) * sign).value, axis, working if dtype is None else as_dtype(dtype))
