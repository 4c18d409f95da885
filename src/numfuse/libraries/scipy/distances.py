"""`cdist`, `pdist` and `squareform`.

A metric is a function of two arrays of rows. `cdist` gives it rows that broadcast against each
other, and `pdist` each row with those after it. Neither is stored, since they fuse with the sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.values.convert import as_index, asarray, equal, fit, require, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported
from numfuse.frontend.values.specialisation import prefer_static
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.operands import FLOAT64, converted, require_all, static
from numfuse.libraries.scipy.splines import take
from numfuse.ops import build
from numfuse.ops.slopes import differentiated_as, order
from numfuse.ops.tools import counted_loop, row
from numfuse.ops.views import Window

_PACKAGE = "scipy.spatial.distance"
_FEWEST_BY_ROWS = 100
_Metric = Callable[[Any, Any], Any]
_POWERS = {"cityblock": 1, "euclidean": 2, "chebyshev": math.inf, "minkowski": 2}
# Those that take `w`, as sums of the terms that `total` weights.
_WEIGHTED: dict[str, Callable[[Any, Any, Any], Any]] = {
    "sqeuclidean": lambda u, v, total: total((u - v) ** 2),
    "hamming": lambda u, v, total: total(1.0 * (u != v)) / total(np.ones_like(u)),
    "braycurtis": lambda u, v, total: total(abs(u - v)) / total(abs(u + v)),
    "canberra": lambda u, v, total: total(abs(u - v) / (abs(u) + abs(v) + ((u == 0) & (v == 0)))),
}


def _real(item: Any, *shape: Dim | None) -> Any:
    """In double precision. What has another shape or is complex is left for SciPy to reject."""
    array = asarray(item)
    if array.ndim != len(shape) or array.dtype.kind == "c":
        raise Unlowered
    sizes = tuple(own if n is None else n for n, own in zip(shape, array.dims, strict=True))
    return fresh(fit(value_of(array, FLOAT64), sizes, "the numbers of columns differ"))


def _root(total: Any, p: Any = 2) -> Any:
    """The distance from a point to itself has no slope, as for `np.linalg.norm`."""

    def plain(total: Any) -> Any:
        return np.sqrt(total) if p == 2 else total ** (1 / p)

    def model() -> Value:
        return value_of(np.where(total == 0, 0, plain(np.where(total == 0, 1, total))))

    return fresh(differentiated_as(plain(total).value, model))


def _norm(gaps: Any, p: Any, total: Callable[[Any], Any]) -> Any:
    if p == math.inf:
        return np.max(np.where(np.isnan(gaps), 0, abs(gaps)), -1, initial=0)
    if p == 1:
        return total(abs(gaps))
    return _root(total(gaps * gaps if p == 2 else abs(gaps) ** p), p)


def _weighted(metric: str, width: Dim, w: Any = None, **options: Any) -> _Metric:
    p = static(options.pop("p", 2)) if metric == "minkowski" else _POWERS.get(metric, 1)
    if options or not p > 0 or (w is not None and p == math.inf):
        raise Unlowered
    if w is not None:
        w = _real(w, width)
        require_all(~(w < 0), ValueError, "Input weights should be all non-negative")

    def total(terms: Any) -> Any:
        return (terms if w is None else w * terms).sum(-1)

    if metric in _POWERS:
        return lambda u, v: _norm(u - v, p, total)
    return lambda u, v: _WEIGHTED[metric](u, v, total)


def _prepared(points: list[Any], metric: Any, options: dict[str, Any]) -> tuple[_Metric, Any]:
    """The metric as a function, and the arrays of points as it takes them."""
    if not isinstance(metric, str) or options.pop("out", None) is not None:
        raise Unlowered
    metric, width = metric.lower(), points[0].dims[1]
    if metric in _POWERS or metric in _WEIGHTED:
        return _weighted(metric, width, **options), points
    if metric in ("cosine", "correlation") and not options:
        points = [x - x.mean(1, keepdims=True) if metric == "correlation" else x for x in points]
        units = [x / np.sqrt((x * x).sum(1, keepdims=True)) for x in points]
        return lambda u, v: 1 - np.clip((u * v).sum(-1), -1, 1), units
    if metric == "seuclidean" and options.keys() <= {"V"}:
        given = options.get("V")
        scale = 1 / (np.vstack(points).var(0, ddof=1) if given is None else _real(given, width))
        return lambda u, v: _root(((u - v) ** 2 * scale).sum(-1)), points
    if metric == "mahalanobis" and options.keys() <= {"VI"}:
        if (inverse := options.get("VI")) is None:
            every = asarray(np.vstack(points))
            require(build.at_most(width + 1, every.dims[0]), ValueError, "too few observations")
            inverse = np.linalg.inv(np.atleast_2d(np.cov(every.T)))
        inverse = _real(inverse, width, width)
        return lambda u, v: _root(((u - v) @ inverse * (u - v)).sum(-1)), points
    raise Unlowered


@implements_once_imported(_PACKAGE, "cdist")
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    first = _real(XA, None, None)
    measure, (u, v) = _prepared([first, _real(XB, None, first.dims[1])], metric, options)
    return fresh(measure(u[:, None], v[None]).value)


def _row_by_row(count: Dim, initial: Value, step: Callable[[Value, Dim, Dim, Dim], Value]) -> Any:
    """`step` takes the result so far, a row, and its start and length among the places above a
    diagonal. That reads memory in order, but its derivative is slower than that of `_pairs`."""

    def advance(at: Dim, found: Value) -> list[Value]:
        length = dims.maximum(count - 1 - at, 0)
        return [step(found, at, at * (2 * count - at - 1) // 2, length)]

    return fresh(counted_loop(dims.maximum(count - 1, 0), [initial], advance)[0])


def _goes_by_rows(count: Dim) -> bool:
    return order.get() is None and not dims.nonnegative(_FEWEST_BY_ROWS - count)


def _pairs(count: Dim) -> tuple[Any, Any]:
    """The row and the column of each place above a diagonal, row by row."""
    total = dims.maximum(count * (count - 1) // 2, 0)
    left = fresh(counting(total))[::-1]  # From the end, the rows have 1, 2, 3, ... places.
    below = converted((np.sqrt(8.0 * left + 1) - 1) / 2, INDEX)
    last = python_int(count - 1)
    return last - 1 - below, last - left + ((below * (below + 1)) >> 1)


@implements_once_imported(_PACKAGE, "pdist")
def _pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    measure, (points,) = _prepared([_real(X, None, None)], metric, options)
    rows, columns = _pairs(count := points.dims[0])
    if not _goes_by_rows(count):
        return measure(take(points, rows), take(points, columns))

    def step(found: Value, at: Dim, start: Dim, length: Dim) -> Value:
        later = fresh(build.slice_axis(table, 0, at + 1, length))
        window = build.slice_window(found.shape, 0, start, length)
        return build.update(found, window, measure(later, fresh(row(table, at))).value)

    table = points.value
    return _row_by_row(count, build.full(rows.dims, 0, FLOAT64), step)


def _to_matrix(vector: Any) -> Any:
    (size,), entries = vector.dims, vector.value
    side = prefer_static(as_index(converted((1 + np.sqrt(8.0 * python_int(size) + 1)) / 2, INDEX)))
    message = "Incompatible vector size. It must be a binomial coefficient n choose 2"
    require(equal(side * (side - 1), 2 * size), ValueError, f"{message} for some integer n >= 2.")
    index = fresh(counting(dims.maximum(side, 1)))
    low, high = np.minimum(index[:, None], index), np.maximum(index[:, None], index)
    place = ((low * (2 * python_int(side) - 3 - low)) >> 1) + high - 1
    zeros = fresh(build.full(value_of(place).shape, 0, vector.dtype))

    def step(found: Value, at: Dim, start: Dim, length: Dim) -> Value:
        part, beyond = build.slice_axis(entries, 0, start, length), at + 1 + dims.axis(0)
        upper = build.update(found, Window.of((length,), (at, beyond)), part)
        return build.update(upper, Window.of((length,), (beyond, at)), part)

    if _goes_by_rows(side):
        return _row_by_row(side, zeros.value, step)

    def filled() -> Any:
        return np.where(low == high, zeros, take(vector, np.maximum(place, 0)))

    return regions.branch(build.at_most(1, size), filled, lambda: zeros)


@implements_once_imported(_PACKAGE, "squareform")
def _squareform(X: Any, force: Any = "no", checks: Any = True) -> Any:
    X = asarray(X)
    if X.ndim not in {"tomatrix": [1], "tovector": [2]}.get(force.lower(), [1, 2]):
        raise Unlowered
    if X.ndim == 1:
        return _to_matrix(X)
    matrix = fresh(fit(X.value, X.dims[:1] * 2, "The matrix argument must be square."))
    if static(checks):
        require_all(matrix == matrix.T, ValueError, "Distance matrix 'X' must be symmetric.")
        is_hollow = matrix.diagonal() == 0
        require_all(is_hollow, ValueError, "Distance matrix 'X' diagonal must be zero.")
    return take(matrix, *_pairs(X.dims[0]))
