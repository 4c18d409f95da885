"""Counting into bins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import (
    equal,
    fit,
    is_python_number,
    require,
    value_of,
)
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.storage import refuse_if, retype
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import (
    FLOAT16,
    FLOAT64,
    converted,
    flat,
    operand,
    require_all,
    static,
    strong,
)
from numfuse.ops import build
from numfuse.ops.indexing import Gather, Scatter


def _tally(size: Dim, bins: Value, weights: Value | None) -> Value:
    amounts = build.full(bins.shape, 1, INDEX)
    amounts = amounts if weights is None else build.reshape(weights, bins.shape)
    return Scatter("add")(build.full((size,), 0, amounts.dtype), amounts, bins)


def _unravelled(value: Value) -> Value:
    """The array that was ravelled, if that is computed, since ravelling it would store it."""
    source = build.unreshaped(value)
    return source if source.producer and source.producer.op.is_pointwise else value


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    source = strong(x)
    if source.ndim != 1:
        raise ValueError("bincount needs an array with one dimension")
    np.bincount(
        np.ones(1, source.dtype), None if weights is None else np.ones(1, strong(weights).dtype)
    )
    bins, least = build.cast(_unravelled(source.value), INDEX), as_size(minlength)
    require(build.at_most(0, least), ValueError, "'minlength' must not be negative")
    lowest, highest = (build.reduce(name, bins) for name in ("minimum", "maximum"))
    message = "'list' argument must have no negative elements"
    require(build.apply("greater_equal", lowest, 0), ValueError, message)
    highest = build.apply("maximum", highest, -1)
    require(build.apply("less", highest, 2**60), ValueError, "array is too big")
    if source.dims == (0,):  # NumPy then gives integers, whatever the weights.
        weights = None
    if weights is not None:
        message = "The weights and list don't have the same length."
        weights = fit(value_of(weights, FLOAT64), source.dims, message)
        refuse_if(
            equal(source.dims[0], 0),
            "`bincount` with weights is given no elements, for which NumPy changes its dtype",
            "test for an empty array first, or add into `np.zeros(size)` with `np.add.at`",
        )
    return fresh(_tally(dims.maximum(highest.dim + 1, least), bins, weights))


def _outer_edges(sample: Any, limits: Any) -> tuple[Any, Any]:
    if limits is None:
        dtype = sample.dtype if sample.dtype.kind == "f" else FLOAT64
        has_elements = build.at_most(1, sample.dims[0])

        def edge(name: str, if_empty: int) -> TracedScalar:
            extreme = build.cast(build.reduce(name, sample.value), dtype)
            return TracedScalar(build.select(has_elements, extreme, if_empty))

        first, last = edge("minimum", 0), edge("maximum", 1)
    else:
        first, last = map(operand, limits)
    is_finite = np.isfinite(strong(first)) & np.isfinite(strong(last))
    require_all(is_finite, ValueError, "the range of the histogram is not finite")
    require_all(first <= last, ValueError, "max must be larger than min in range parameter.")
    margin = (first == last) * 0.5
    if not is_python_number(margin):
        margin = converted(margin, common_dtype(first, last, 0.5))
    return first - margin, last + margin


def _even_edges(sample: Any, bins: Any, limits: Any, is_typed: bool) -> Any:
    count = as_size(bins)
    require(build.at_most(1, count), ValueError, "`bins` must be positive, when an integer")
    first, last = _outer_edges(sample, limits)
    dtype = common_dtype(first, last, sample) if is_typed else None
    return current().call(np.linspace, first, last, python_int(count + 1), dtype=dtype)


def _given_edges(bins: Any) -> Any:
    edges = strong(bins)
    if edges.ndim != 1:
        raise ValueError("`bins` must be 1d, when an array")
    require(build.at_most(1, edges.dims[0]), ValueError, "`bins` must have an edge")
    require_all(~(edges[:-1] > edges[1:]), ValueError, "`bins` must increase monotonically")
    return edges


def _sample(a: Any) -> Any:
    value = flat(strong(a).value)
    if value.dtype.kind == "c":
        raise Unlowered
    return fresh(build.cast(value, np.dtype(np.uint8)) if value.dtype == BOOL else value)


@implements(np.histogram_bin_edges)
def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str):
        raise Unlowered
    if weights is not None:
        fit(strong(weights).value, strong(a).dims, "weights should have the same shape as a.")
    if strong(bins).ndim:
        return _given_edges(bins)
    edges = _even_edges(_sample(a), bins, range, is_typed=True)
    require_all(edges[:-1] < edges[1:], ValueError, "Too many bins for data range.")
    return edges


def _locate(sample: Any, edges: Any, is_even: bool) -> tuple[Any, Any]:
    """Each element's bin, and whether it has one. The last bin includes its right edge."""
    last_bin = strong(python_int(edges.dims[0] - 2))
    is_inside = (sample >= edges[0]) & (sample <= edges[-1])
    if not is_even or edges.dtype == FLOAT16:
        return np.minimum(np.searchsorted(edges, sample, "right") - 1, last_bin), is_inside

    def edge(position: Any) -> Any:
        return fresh(Gather()(edges.value, position.value))

    # Scaling finds the bin but for rounding, and the edges themselves settle that.
    share = (sample - edges[0]) / (edges[-1] - edges[0])
    scaled = np.where(is_inside & (share > 0), share * python_int(edges.dims[0] - 1), 0)
    guess = np.minimum(converted(scaled, INDEX), last_bin)
    found = guess - (sample < edge(guess)) + (sample >= edge(guess + 1))
    return np.minimum(found, last_bin), is_inside


def _counts(located: Sequence[tuple[Any, Any]], edges: Sequence[Any], weights: Value | None) -> Any:
    shape = tuple(item.dims[0] - 1 for item in edges)
    (position, is_inside), size = located[0], dims.product(shape)
    for (inner, is_within), count in zip(located[1:], shape[1:], strict=True):
        position, is_inside = position * python_int(count) + inner, is_inside & is_within
    # One extra bin takes whatever lies outside.
    bins = build.select((is_inside & (position >= 0)).value, position.value, size)
    return fresh(
        build.reshape(build.slice_axis(_tally(size + 1, bins, weights), 0, 0, size), shape)
    )


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    edges, sample = _bin_edges(a, bins, range, weights), _sample(a)
    amounts, dtype = None, INDEX
    if weights is not None:
        amounts = flat(retype(strong(weights).value, strong(a).dims))
        dtype = amounts.dtype
        amounts = build.cast(
            amounts, np.result_type(dtype, FLOAT64) if dtype.kind in "fc" else dtype
        )
    located = _locate(fresh(_unravelled(sample.value)), edges, is_even=not strong(bins).ndim)
    counts = converted(_counts([located], [edges], amounts), dtype)
    if static(density):
        return counts / converted(np.diff(edges), FLOAT64) / np.sum(counts), edges
    return counts, edges


@implements(np.histogramdd)
def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    table = strong(sample)
    is_table = isinstance(sample, TracedArray) and table.ndim == 2
    columns = list(map(_sample, table.T if is_table else np.atleast_2d(table)))
    if isinstance(sample, list | tuple) and table.ndim == 2:  # Stacking them would copy them.
        kinds = [(at.dims, at.dtype) if isinstance(at, TracedArray) else None for at in sample]
        if set(kinds) == {(table.dims[1:], table.dtype)}:
            columns = list(map(_sample, sample))
    if not columns:
        raise Unlowered
    bins = (
        list(bins) if isinstance(bins, list | tuple) or strong(bins).ndim else [bins] * len(columns)
    )
    ranges = [None] * len(columns) if range is None else list(range)
    if not len(bins) == len(ranges) == len(columns):
        raise ValueError("`bins` and `range` need an entry for each dimension of the sample")
    edges, located = [], []
    for column, choice, limits in zip(columns, bins, ranges, strict=True):
        is_even = not strong(choice).ndim
        edges.append(
            _even_edges(column, choice, limits, False) if is_even else _given_edges(choice)
        )
        located.append(_locate(column, edges[-1], is_even and column.dtype == edges[-1].dtype))
    if weights is not None:
        message = "The weights and list don't have the same length."
        weights = fit(value_of(weights, FLOAT64), columns[0].dims, message)
    counts = converted(_counts(located, edges, weights), FLOAT64)
    if static(density):
        total = np.sum(counts)
        for axis, item in enumerate(edges):
            counts = counts / fresh(build.broadcast(np.diff(item).value, counts.dims, [axis]))
        counts = counts / total
    return counts, edges


@implements(np.histogram2d)
def _histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    is_sequence = isinstance(bins, list | tuple) or strong(bins).ndim
    if is_sequence and len(bins) not in (1, 2):
        bins = [bins, bins]
    counts, edges = _histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
