"""Convolution, interpolation and window functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.values.convert import fit, require, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.choices import common_dtype
from numfuse.libraries.numpy.operands import (
    COMPLEX128,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    converted,
    dtype_of,
    require_all,
    strong,
)
from numfuse.ops import build
from numfuse.ops.build import repeat
from numfuse.ops.indexing import Gather
from numfuse.ops.indexing.searching import insertion_points
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.tools import row
from numfuse.ops.views import Window

_MOST_UNROLLED_TAPS = 16
_MOST_GATHERED_TAPS = 32
_RUN = 16  # Ascending points that share one full search. A power of two.
_FEWEST_IN_RUNS = 2**14  # Fewer points do not repay compiling the interpolation twice.


def _overlapping(signal: Value, taps: Value) -> Value:
    """The sum of products at each lag where `taps` lies wholly inside `signal`."""
    (width,), count = taps.shape, dims.maximum(signal.shape[0] - taps.shape[0] + 1, 0)
    if isinstance(width, int) and width <= _MOST_UNROLLED_TAPS:
        products = (
            build.multiply(build.slice_axis(signal, 0, k, count), row(taps, k))
            for k in range(width)
        )
        return functools.reduce(build.add, products)
    windows = build.view(signal, Window.of((count, width), [dims.axis(0) + dims.axis(1)]))
    return build.reduce("add", build.multiply(windows, build.broadcast(taps, windows.shape)), [1])


def _lag_by_lag(signal: Value, taps: Value, first: Dim, count: Dim) -> Value:
    """As `_overhanging`, by one inner product of the parts that overlap at each lag."""

    def step(index: Value, sums: Value) -> list[Value]:
        lag = first + index.dim
        start, skipped = dims.maximum(lag, 0), dims.maximum(-lag, 0)
        length = dims.maximum(dims.minimum(signal.shape[0] - start, taps.shape[0] - skipped), 0)
        products = build.multiply(
            build.slice_axis(signal, 0, start, length), build.slice_axis(taps, 0, skipped, length)
        )
        return [build.update(sums, Window.of((), (index.dim,)), build.reduce("add", products))]

    return repeat(count, [build.full((count,), 0, signal.dtype)], step)[0]


def _overhanging(signal: Value, taps: Value, first: Dim, count: Dim) -> Value:
    """The same from lag `first` on. Missing terms are left out: zeros would spoil infinities."""
    if not dims.nonnegative(_MOST_GATHERED_TAPS - taps.shape[0]):
        return _lag_by_lag(signal, taps, first, count)
    shape = (count, taps.shape[0])
    position = build.add(build.add(build.iota(shape, 0), build.iota(shape, 1)), first)
    nearest = build.apply("minimum", build.apply("maximum", position, 0), signal.shape[0] - 1)
    products = build.multiply(Gather()(signal, nearest), build.broadcast(taps, shape))
    return build.reduce(
        "add", build.select(build.apply("equal", position, nearest), products, 0), [1]
    )


def _sliding_products(a: Any, v: Any, mode: Any, is_correlation: bool) -> Any:
    dtype = common_dtype(a, v)
    signal, kernel = (value_of(item, FLOAT32 if dtype == FLOAT16 else dtype) for item in (a, v))
    if signal.ndim != 1 or kernel.ndim != 1:
        raise ValueError("both arrays must have one dimension")
    (n,), (m,) = signal.shape, kernel.shape
    require(build.all_of(build.at_most(1, n), build.at_most(1, m)), ValueError, "an array is empty")
    shorter, longer = dims.minimum(n, m), dims.maximum(n, m)
    margin = (shorter - 1) // 2
    if is_correlation:
        kernel = build.flip(build.apply("conjugate", kernel) if dtype.kind == "c" else kernel, 0)
        # NumPy swaps a shorter first array and reverses the result, which moves the centre.
        margin = (shorter - 1 + dims.minimum(dims.maximum(m - n, 0), 1)) // 2
    # What each mode drops from either end of the full result.
    dropped = {
        "valid": (shorter - 1, shorter - 1),
        "same": (margin, shorter - 1 - margin),
        "full": (0, 0),
    }
    mode = dict(enumerate(dropped)).get(mode, mode)
    if mode not in dropped:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    before, after = dropped[mode]
    if dims.nonnegative(m - n) or (isinstance(n, int) and not isinstance(m, int)):
        signal, kernel = kernel, signal
    taps = build.flip(kernel, 0)
    if taps.shape == (shorter,):

        def end(start: Dim, first: Dim, count: Dim) -> list[Value]:
            """It reads a slice, so that a sharded signal need not be gathered."""
            part = build.slice_axis(signal, 0, start, shorter)
            return [_overhanging(part, taps, first, count)] if count else []

        head = end(0, before + 1 - shorter, shorter - 1 - before)
        tail = end(longer - shorter, 1, shorter - 1 - after)
        result = build.concatenate([*head, _overlapping(signal, taps), *tail], 0)
    else:
        # Should the taps turn out to be the longer, the two ends make up the whole.
        middle, first = _overlapping(signal, taps), before + 1 - taps.shape[0]
        (inside,), (length,) = middle.shape, signal.shape
        rise = _overhanging(signal, taps, first, -first)
        fall = _overhanging(signal, taps, inside, length - after - inside)
        result = build.concatenate([rise, middle, fall], 0)
    return fresh(build.cast(result, dtype))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    return _sliding_products(np.atleast_1d(strong(a)), np.atleast_1d(strong(v)), mode, False)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    return _sliding_products(strong(a), strong(v), mode, True)


def _between(x: Any, xs: list[Any], ys: list[Any]) -> Value:
    slope = (ys[1] - ys[0]) / (xs[1] - xs[0])
    # Beside an infinite value, only the line from the other end is defined.
    line = slope * (x - xs[0]) + ys[0]
    result = np.where(np.isnan(line), slope * (x - xs[1]) + ys[1], line)
    result = np.where((np.isnan(result) & (ys[0] == ys[1])) | (x == xs[0]), ys[0], result)
    exact: Any = np.where(x == xs[1], ys[1], result)  # Only the last knot ends its segment.
    return differentiated_as(
        exact.value, lambda: value_of(np.where(np.isfinite(slope), line, exact), FLOAT64)
    )


def neighbourhoods(xp: Any, x: Any) -> tuple[Value, Callable[[], tuple[Value, int]]] | None:
    """A short part of `xp` to search for each point, and whether those parts are enough.

    Points usually ascend, and then each run of them lies between the places of its two ends.
    """
    if x.ndim != 1 or not isinstance(count := x.dims[0], int) or count < _FEWEST_IN_RUNS:
        return None
    if not isinstance(size := xp.dims[0], int):
        return None
    # Room for three times the average run, in a length that wastes no step of the search.
    length = 2 ** (3 * _RUN * size // count + 2).bit_length() - 1
    if size < 16 * length:  # Too few steps would be saved.
        return None
    ends: Any = np.concatenate([x[::_RUN], x[-1:]])
    places = fresh(insertion_points(xp.value, ends.value, "right"))
    is_enough: Any = np.all(x[:-1] <= x[1:]) & np.all(places[1:] - places[:-1] <= length)

    def parts() -> tuple[Value, int]:  # Called where they are used, so that they fuse with that.
        runs = build.apply("right_shift", build.iota(x.dims, 0), _RUN.bit_length() - 1)
        return build.apply("minimum", Gather()(places.value, runs), size - length), length

    return is_enough.value, parts


@implements(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = strong(x), strong(xp), strong(fp)
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise TypeError("Cannot cast array data from a complex dtype to dtype('float64') safely")
    if xp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    dtype = COMPLEX128 if fp.dtype.kind == "c" else FLOAT64
    x, xp = converted(x, FLOAT64), converted(xp, FLOAT64)
    fp = fresh(fit(value_of(fp, dtype), xp.dims, "fp and xp are not of the same length."))
    require(build.at_most(1, xp.dims[0]), ValueError, "array of sample points is empty")
    if period is not None:
        require_all(period != 0, ValueError, "period must be a non-zero value")
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, xp[order] % period, fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    left, right = (
        fp[at] if y is None else converted(y, dtype) for at, y in ((0, left), (-1, right))
    )

    def evaluate(within: tuple[Value, int] | None = None) -> Any:
        above = scalar_or_array(insertion_points(xp.value, x.value, "right", within))
        upper = np.minimum(np.maximum(above, 1), python_int(xp.dims[0] - 1))
        ends = [np.maximum(upper - 1, 0), upper]

        def at_ends(table: Any) -> list[Any]:
            return [scalar_or_array(Gather()(table.value, end.value)) for end in ends]

        parts = [fp.real, fp.imag] if dtype == COMPLEX128 else [fp]
        values = [_between(x, at_ends(xp), at_ends(part)) for part in parts]
        result: Any = scalar_or_array(build.apply("complex", *values) if values[1:] else values[0])
        result = np.where(np.isnan(x) & (python_int(xp.dims[0]) > 1), x, result)
        return scalar_or_array(np.where(x > xp[-1], right, np.where(x < xp[0], left, result)).value)

    if not (shortcut := neighbourhoods(xp, x)):
        return evaluate()
    is_enough, parts = shortcut
    return regions.branch(is_enough, lambda: evaluate(parts()), evaluate)


def _window(profile: Callable[[Any], Any], /, M: Any) -> Any:
    """`profile` at `M` even steps from -1 to 1."""
    if dtype_of(M).kind not in "iu":
        raise Unlowered
    size = dims.maximum(as_size(M), 0)
    span = strong(python_int(size - 1))
    steps = 2 * fresh(build.iota((size,), 0)) - span
    return np.where(span == 0, 1.0, profile(steps / span))


def _cosines(*weights: float) -> Callable[[Any], Any]:
    def profile(position: Any) -> Any:
        terms = (weight * np.cos(k * math.pi * position) for k, weight in enumerate(weights) if k)
        return sum(terms, weights[0])

    return profile


implements(np.hanning)(functools.partial(_window, _cosines(0.5, 0.5)))
implements(np.hamming)(functools.partial(_window, _cosines(0.54, 0.46)))
implements(np.blackman)(functools.partial(_window, _cosines(0.42, 0.5, 0.08)))
implements(np.bartlett)(functools.partial(_window, lambda position: 1 - abs(position)))


@implements(np.kaiser)
def _kaiser(M: Any, beta: Any) -> Any:
    np.kaiser(2, strong(beta).dtype.type(1))
    beta = converted(beta, np.result_type(strong(beta).dtype, FLOAT64))
    return _window(lambda position: np.i0(beta * np.sqrt(1 - position**2)) / np.i0(beta), M)
