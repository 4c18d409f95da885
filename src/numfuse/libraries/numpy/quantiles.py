"""Medians and quantiles, which are read from sorted rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.silence import silenced
from numfuse.frontend.values.broadcasting import broadcast_shape, stretch
from numfuse.frontend.values.convert import (
    equal,
    is_python_number,
    require,
    scalar_or_array,
    truth,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import TracedScalar, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.averages import aligned_weights
from numfuse.libraries.numpy.operands import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    converted,
    deliver,
    example,
    merge_last,
    output_array,
    require_all,
    some_axes,
    static,
    strong,
)
from numfuse.libraries.numpy.sorting import partitioned
from numfuse.ops import build
from numfuse.ops.indexing import Gather
from numfuse.ops.reductions import ArgSort
from numfuse.ops.slopes import nan_where

_MOST_SLICES = 4
_SHORT_ROW = 64  # It is sorted whole anyway.


def _pick(rows: Value, position: Value) -> Value:
    """An element of each row. `position` may have further axes in front."""
    stack = rows.shape[:-1]
    shape = broadcast_shape([position.shape, stack])
    is_alike = all(size == 1 for size in position.shape[max(position.ndim - len(stack), 0) :])
    if is_alike and (ranks := constant(position)) is not None and 0 < ranks.size <= _MOST_SLICES:
        # Slices tell the passes how little of the partition is needed.
        parts = (build.slice_axis(rows, len(stack), int(rank), 1) for rank in ranks.flat)
        stacked = [build.reshape(part, (1, *stack)) for part in parts]
        return build.reshape(build.concatenate(stacked, 0), shape)
    outer = [build.iota(shape, axis) for axis in range(len(shape) - rows.ndim + 1, len(shape))]
    return Gather()(rows, *outer, stretch(position, shape))


def _needs_rows() -> bool:
    """Whether this NumPy fails to merge several axes where the others are empty."""
    try:
        np.median(np.empty((1, 1, 0)), (0, 1))
    except ValueError:
        return True
    return False


class _Ranked:
    """The elements along some axes, in order. `count` of each row take part."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        self.source = strong(a)
        self.axes = some_axes(tuple(axis) if isinstance(axis, list) else axis, self.source.ndim)
        self.unsorted = merge_last(self.source.value, self.axes)
        self.size = self.unsorted.shape[-1]
        self._last: Any = None  # Of each row in order, which is NaN if any element is.
        self.is_assigned = skips_nan  # How such functions write to `out`.
        if not skips_nan and axis is not None and len(self.axes) != 1 and _needs_rows():
            rows = dims.product(self.unsorted.shape[:-1])
            require(build.at_most(1, rows), ValueError, "cannot reshape array of size 0")
        self.skips_nan = skips_nan and self.source.dtype.kind in "fc"
        self.count: Any = TracedScalar(build.dim_value(self.size))
        if self.skips_nan:
            self.count = np.sum(~np.isnan(fresh(self.unsorted)), -1)

    def at(self, *positions: Any) -> list[Any]:
        """The elements of these ranks, which one partition finds."""
        is_short = isinstance(self.size, int) and 0 < self.size <= _SHORT_ROW
        if has_last := is_short and self.source.dtype.kind == "f" and not self.skips_nan:
            positions = (*positions, self.count - 1)
        inside = [np.maximum(np.minimum(converted(k, INDEX), self.count - 1), 0) for k in positions]
        stack = self.unsorted.shape[:-1]
        shape = broadcast_shape([stack, *(k.dims for k in inside)])
        wanted = build.concatenate([stretch(k.value, (1, *shape)) for k in inside], 0)
        rows = partitioned(self.unsorted, wanted)
        if not dims.nonnegative(self.size - 1):  # An empty row still needs something to read.
            spare = build.zeros(rows.type.with_shape((*stack, 1)))
            rows = build.concatenate([rows, spare], len(stack))
        found = [scalar_or_array(_pick(rows, k.value)) for k in inside]
        self._last = found.pop() if has_last else None
        return found

    def finish(self, result: Any, keepdims: Any, out: Any, is_ufunc: bool = False) -> Any:
        """With `is_ufunc`, NumPy's last step is one, so `out` may be larger than the result."""
        if result.dtype.kind in "fc":
            is_undefined = self.count == 0
            if self._last is not None:
                is_undefined = np.isnan(self._last)
            elif not self.skips_nan:
                is_undefined = is_undefined | np.any(np.isnan(self.source), tuple(self.axes))
            result = scalar_or_array(
                nan_where(stretch(is_undefined.value, result.dims), result.value)
            )
        value = result.value
        target: Any = output_array(out)
        if target is not None:
            if static(keepdims):
                axes = range(self.source.ndim)
                target = target[(..., *(0 if at in self.axes else slice(None) for at in axes))]
            if self.is_assigned:
                target[...] = scalar_or_array(value)
            elif is_ufunc:
                np.positive(scalar_or_array(value), out=target)
            else:
                deliver(scalar_or_array(value), target)
            return out
        if static(keepdims):
            leading = value.shape[: value.ndim - self.unsorted.ndim + 1]
            kept = (1 if axis in self.axes else n for axis, n in enumerate(self.source.dims))
            value = build.reshape(value, (*leading, *kept))
        return fresh(value, layout_known=False) if value.ndim else TracedScalar(value)


def _median(
    skips_nan: bool,
    /,
    a: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,  # This permits changing `a`, and does not promise to.
    keepdims: Any = False,
) -> Any:
    ranked = _Ranked(a, axis, skips_nan)
    dtype = ranked.source.dtype if ranked.source.dtype.kind in "fc" else FLOAT64
    middle = ranked.at((ranked.count - 1) // 2, ranked.count // 2)
    low, high = (converted(k, FLOAT32 if dtype == FLOAT16 else dtype) for k in middle)
    result = np.where(ranked.count % 2 == 1, low, (low + high) / 2)
    return ranked.finish(converted(result, dtype), keepdims, out)


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))


def _plotting_position(alpha: float, beta: float, n: Any, q: Any) -> Any:
    return n * q + (alpha + q * (1 - alpha - beta)) - 1


def _closest_observation(n: Any, q: Any) -> Any:
    position = n * q - 1.5
    below = np.floor(position)
    return np.where((position == below) & (below % 2 == 1), below, below + 1)


# Hyndman and Fan's estimators and NumPy's additions: where in a row of `n` the quantile `q` lies.
_DISCRETE: dict[str, Callable[[Any, Any], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": _closest_observation,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_INTERPOLATED: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: n * q - 1,
    "interpolated_inverted_cdf": functools.partial(_plotting_position, 0, 1),
    "hazen": functools.partial(_plotting_position, 0.5, 0.5),
    "weibull": functools.partial(_plotting_position, 0, 0),
    "median_unbiased": functools.partial(_plotting_position, 1 / 3, 1 / 3),
    "normal_unbiased": functools.partial(_plotting_position, 3 / 8, 3 / 8),
}


def _interpolated(ranked: _Ranked, position: Any, method: str, dtype: Any) -> Any:
    below = np.floor(position)
    share = position - below
    if method == "averaged_inverted_cdf":
        share = np.where(share == 0, 0.5, 1.0)
    low, high = ranked.at(below, below + 1)
    gap = high - low
    # Measuring from the nearer end keeps the result monotonic in `q`.
    from_low, from_high = gap * converted(share, dtype), gap * converted(1 - share, dtype)
    return np.where(share < 0.5, low + from_low, high - from_high)


def _weighted_position(ranked: _Ranked, weights: Any, q: Any) -> Any:
    require_all(~(weights < 0), ValueError, "Weights must be non-negative.")
    rows = merge_last(stretch(value_of(weights, FLOAT64), ranked.source.dims), ranked.axes)
    if ranked.skips_nan:
        rows = build.select(build.apply("isnan", ranked.unsorted), 0, rows)
    order = build.move_axis(ArgSort()(ranked.unsorted), rows.ndim - 1, 0)
    totals = np.cumsum(fresh(build.move_axis(_pick(rows, order), 0, rows.ndim - 1)), -1)
    shares = converted(totals / totals[..., -1:], q.dtype)
    is_usable = ~np.isnan(shares[..., -1]) | (ranked.count == 0)
    require_all(is_usable, ValueError, "Weights included NaN, inf or were all zero.")
    return np.sum((shares < q[..., None]) | (shares == 0), -1)


def _quantile(
    function: Callable[..., Any],
    /,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,  # This permits changing `a`, and does not promise to.
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Any:
    skips_nan, is_percent = function.__name__.startswith("nan"), "percent" in function.__name__
    ranked, fraction = _Ranked(a, axis, skips_nan), strong(q)
    if NUMPY >= (2, 6) and fraction.dtype == FLOAT16:
        raise Unlowered  # NumPy finds positions in float64, and rounds the shares to float16.
    sample = np.ones(2, ranked.source.dtype)
    sample_q = type(example(q))(1) if is_python_number(q) else example(fraction)
    sample_weights = None if weights is None else np.ones(2)
    rehearse = functools.partial(function, q=sample_q, method=method, weights=sample_weights)
    model = rehearse(sample)
    dtype = model.dtype
    if (target := output_array(out)) is not None:
        rehearse(sample, out=np.empty(model.shape, target.dtype))  # It may refuse the cast.
    elif ranked.skips_nan and dtype != sample.dtype:
        with silenced():
            has_other_dtype = rehearse(sample * np.nan).dtype != dtype
        if has_other_dtype:
            is_blank = np.any(np.ravel(ranked.count == 0)[:1]) & (python_int(ranked.size) > 0)
            message = "NumPy changes the dtype of quantiles whose first row is all NaN"
            refuse_if(truth(is_blank), message, f"convert the array to {dtype} first")
    fraction = fraction / 100 if is_percent else fraction
    limits = (
        "Percentiles must be in the range [0, 100]"
        if is_percent
        else "Quantiles must be in the range [0, 1]"
    )
    require_all((fraction >= 0) & (fraction <= 1), ValueError, limits)
    if skips_nan and 0 in ranked.source.dims:  # NumPy then leaves out the axes of `q`.
        return np.nanmean(ranked.source, axis, out=out, keepdims=keepdims)
    if skips_nan and fraction.ndim:
        is_empty = equal(ranked.unsorted.type.size, 0)
        refuse_if(is_empty, "several quantiles of an empty array", "test for an empty input first")
    if not skips_nan or dtype.kind != "f":
        require(build.at_most(1, ranked.size), IndexError, "an empty array has no quantiles")
    is_whole = fraction.dtype.kind != "f"
    fraction = converted(fraction, FLOAT64) if is_whole else fraction
    fraction = fresh(
        build.reshape(fraction.value, fraction.dims + (1,) * (ranked.unsorted.ndim - 1))
    )
    count = converted(ranked.count, fraction.dtype)
    if weights is not None:
        weights = aligned_weights(weights, ranked.source, axis)
        (result,) = ranked.at(_weighted_position(ranked, weights, fraction))
    elif method in _DISCRETE:
        (result,) = ranked.at(_DISCRETE[method](count, fraction))
    elif is_whole and method == "linear":
        (result,) = ranked.at(_INTERPOLATED[method](count, fraction))
    else:
        result = _interpolated(ranked, _INTERPOLATED[method](count, fraction), method, dtype)
        return ranked.finish(converted(result, dtype), keepdims, out, is_ufunc=True)
    found = ranked.finish(converted(result, dtype), keepdims, out)
    if isinstance(found, TracedScalar) and isinstance(model, np.ndarray):
        # With weights NumPy gives an array with no axes, unless the result is NaN.
        is_nan = truth(np.isnan(found)) if dtype.kind == "f" else build.constant(False)
        return regions.branch(is_nan, lambda: found, lambda: fresh(found.value))
    return found


for _function in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    implements(_function)(functools.partial(_quantile, _function))
