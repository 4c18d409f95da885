"""The compiled routines under SciPy's piecewise polynomials and B-splines.

Each finds a point's interval by a binary search, and then reads the few coefficients that bear on
it. The search has no slope, so the derivatives in the points, knots and coefficients all follow.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.python.library_source import from_source
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, fit, require, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.operands import (
    FLOAT64,
    converted,
    one_axis,
    require_all,
    static,
    strong,
)
from numfuse.libraries.numpy.signals import neighbourhoods
from numfuse.ops import build
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.indexing.searching import insertion_points

_PACKAGE = "scipy.interpolate"
_HIGHEST_DEGREE = 16  # Each term is written out.
_END_DERIVATIVES = {None: 0, "not-a-knot": 0, "clamped": 1, "natural": 2}  # Which one is zero.


def take(table: Any, *indexes: Any) -> Any:
    """`table[indexes]`, for indexes that are known to be in range."""
    return scalar_or_array(Gather()(table.value, *(index.value for index in indexes)))


def interval_of(breaks: Any, x: Any) -> Any:
    """The interval that starts at or before each point. The first and the last have no end."""
    inner = breaks[1:-1]

    def search(within: tuple[Value, int] | None = None) -> Any:
        return scalar_or_array(insertion_points(inner.value, x.value, "right", within))

    if shortcut := neighbourhoods(inner, x):
        found = regions.branch(shortcut[0], lambda: search(shortcut[1]()), search)
    else:
        found = search()
    return np.minimum(found, python_int(breaks.dims[0] - 2))


def _degree(given: Any) -> int:
    if not 0 <= (degree := operator.index(given)) <= _HIGHEST_DEGREE:
        raise Unlowered
    return degree


def _locate(breaks: Any, x: Any, extrapolates: Any) -> tuple[Any, Any]:
    """Each point's piece, and whether it has one. The breakpoints may descend."""
    sign = np.where(breaks[-1] >= breaks[0], 1.0, -1.0)
    rising, point = breaks * sign, x * sign
    is_inside = (rising[0] <= point) & (point <= rising[-1])
    return interval_of(rising, point), is_inside | (strong(extrapolates) & (x == x))


def _power_sum(terms: list[Any], offset: Any, nu: int) -> Any:
    """The `nu`-th derivative of a polynomial, or for -1 its integral. The highest term is first."""
    total, power = np.zeros_like(terms[0]), offset if nu < 0 else 1.0
    for exponent, term in list(enumerate(terms[::-1]))[max(nu, 0) :]:
        factor = 1 / (exponent + 1) if nu < 0 else float(math.perm(exponent, nu))
        total, power = total + term * power * factor, power * offset
    return total


def _terms(c: Any) -> list[Any]:
    return [c[at] for at in range(_degree(len(c)))]


@implements_once_imported(f"{_PACKAGE}._ppoly", "evaluate")
def _evaluate_pieces(c: Any, x: Any, xp: Any, dx: Any, extrapolate: Any, out: Any) -> None:
    _require_pieces(c, x)
    piece, has_value = _locate(x, xp, extrapolate)
    terms, offset = [take(term, piece) for term in _terms(c)], xp - take(x, piece)
    total = _power_sum(terms, offset[:, None], _degree(dx))
    out[...] = np.where(has_value[:, None], total, np.nan)


def _require_pieces(c: Any, x: Any) -> None:
    """The user may have assigned anything to the attributes."""
    if x.dtype != FLOAT64 or x.ndim != 1 or c.dtype.char not in "dD":
        raise Unlowered
    fit(x.value, (c.dims[1] + 1,), "x and c have incompatible shapes")
    require(build.at_most(1, c.dims[1]), ValueError, "at least 2 breakpoints are needed")


@implements_once_imported(f"{_PACKAGE}._ppoly", "integrate")
def _integrate_pieces(c: Any, x: Any, a: Any, b: Any, extrapolate: Any, out: Any) -> None:
    _require_pieces(c, x)
    a, b, rises = converted(a, FLOAT64), converted(b, FLOAT64), x[-1] >= x[0]
    if a.ndim or b.ndim:
        raise Unlowered
    require_all(a <= b, ValueError, "Integral bounds not in order")
    ends = np.where(rises, np.stack([a, b]), np.stack([b, a]))
    (first, last), has_value = _locate(x, ends, extrapolate)
    piece = fresh(counting(c.dims[1]))
    starts = fresh(fit(x[:-1].value, piece.dims, "")), fresh(fit(x[1:].value, piece.dims, ""))
    low = np.where(piece == first, ends[0] - starts[0], 0)[:, None]
    high = (np.where(piece == last, ends[1], starts[1]) - starts[0])[:, None]
    areas = _power_sum(_terms(c), high, -1) - _power_sum(_terms(c), low, -1)
    total = np.where(((first <= piece) & (piece <= last))[:, None], areas, 0).sum(0)
    out[...] = np.where(has_value.all(), np.where(rises, total, -total), np.nan)


@implements_once_imported(f"{_PACKAGE}._ppoly", "fix_continuity")
def _join_pieces(c: Any, x: Any, order: Any) -> None:
    """Choose the lowest terms of each piece so that it continues the one before."""
    _require_pieces(c, x)
    widths = np.diff(x)[:-1, None]
    for nu in range(_degree(order), -1, -1):
        c[-1 - nu, 1:] = 0
        ends = _power_sum(_terms(c[:, :-1]), widths, nu) / math.factorial(nu)
        c[-1 - nu, 1:] = np.cumsum(ends, 0)


def _basis(t: Any, k: int, x: Any, nu: int) -> tuple[Any, list[Any]]:
    """The first of the `k + 1` B-splines that are not zero at each point, and their values.

    This is the recurrence of Cox and de Boor. Its last `nu` steps differentiate.
    """
    first = interval_of(t[k : python_int(t.dims[0] - k)], x)
    knots = {at: take(t, first + (k + at)) for at in range(1 - k, k + 1)}
    values: list[Any] = [np.ones_like(x)]
    for degree in range(1, k + 1):
        raised: list[Any] = [0.0]
        for at, value in enumerate(values, 1):
            low, high = knots[at - degree], knots[at]
            share = np.where(high == low, 0, value / (high - low))
            fall, rise = (-degree, degree) if degree > k - nu else (high - x, x - low)
            raised[-1:] = raised[-1] + share * fall, share * rise
        values = raised
    return first, values


@implements_once_imported(f"{_PACKAGE}._dierckx", "evaluate_spline")
def _evaluate_spline(
    t: Any, c: Any, k: Any, x: Any, nu: Any, extrapolate: Any, out: Any = None
) -> Any:
    """SciPy 1.15 passes `out`."""
    k, nu = _degree(k), _degree(nu)
    if nu > k or {t.dtype, c.dtype, x.dtype} != {FLOAT64} or t.ndim != 1:
        raise Unlowered
    count = t.dims[0] - k - 1
    fits = build.all_of(build.at_most(k + 1, count), build.at_most(count, c.dims[0]))
    require(fits, ValueError, "Knots, coefficients and degree are inconsistent.")
    first, values = _basis(t, k, x, nu)
    total = sum(take(c, first + at) * value[:, None] for at, value in enumerate(values))
    has_value = (t[k] <= x) & (x <= t[-1 - k]) | (strong(extrapolate) & (x == x))
    found = np.where(has_value[:, None], total, np.nan)
    if out is None:
        return found
    out[...] = found
    return None


@implements_once_imported(f"{_PACKAGE}._fitpack_impl", "splder")
def _derivative(tck: Any, n: Any = 1, xp: Any = None) -> Any:
    """The source finds repeated knots by a floating-point trap, which compiled code lacks."""
    if not isinstance(tck, tuple) or not 0 <= (n := operator.index(n)) <= _degree(tck[2]):
        raise Unlowered
    t, k, call = asarray(tck[0]), _degree(tck[2]), current().call
    c: Any = asarray(tck[1])
    for degree in range(k, k - n, -1):
        spans = (t[degree + 1 : -1] - t[1 : -1 - degree])[(..., *[None] * (c.ndim - 1))]
        message = f"The spline has internal repeated knots and is not differentiable {n} times"
        require_all(spans != 0, ValueError, message)
        slopes = np.diff(c[: -1 - degree], axis=0) * degree / spans
        t, c = t[1:-1], np.concatenate([slopes, call(np.zeros, (degree, *c.shape[1:]))])
    return t, c, k - n


def _knots(x: Any, k: int, has_end_conditions: bool) -> Any:
    inner = x[1:-1]
    if not has_end_conditions:
        inner = (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    return np.concatenate([x[:1]] * (k + 1) + [inner] + [x[-1:]] * (k + 1))


def _collocation(t: Any, k: int, x: Any, end_derivative: int) -> Any:
    """The B-splines at the points, a row for each, in the layout that `solve_banded` takes."""
    groups = [_basis(t, k, x, 0)]
    if end_derivative:
        start, end = (_basis(t, k, point, end_derivative) for point in (x[:1], x[-1:]))
        groups = [start, *groups, end]
    first = np.concatenate([first for first, _ in groups])
    entries = np.concatenate([np.stack(values, 1) for _, values in groups])
    columns = first[:, None] + fresh(counting(k + 1))
    diagonals = np.clip(k + fresh(counting(value_of(first).shape[0]))[:, None] - columns, 0, 2 * k)
    bands = build.full((2 * k + 1, t.dims[0] - k - 1), 0, FLOAT64)
    return fresh(Scatter()(bands, *map(value_of, (entries, diagonals, columns))))


@implements_once_imported(_PACKAGE, "make_interp_spline", creates=True)
def _interpolating_spline(
    x: Any,
    y: Any,
    k: Any = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: Any = 0,
    check_finite: Any = True,
) -> Any:
    k, call = _degree(k), current().call
    source = imported(_PACKAGE, "make_interp_spline")
    if t is not None or not isinstance(bc_type, str | None) or bc_type not in _END_DERIVATIVES:
        raise Unlowered
    if k < 2:
        return from_source(source, x, y, k, t, bc_type, axis, check_finite)
    x, y, end_derivative = asarray(x), asarray(y), _END_DERIVATIVES[bc_type]
    if x.ndim != 1 or x.dtype.kind == "c" or (end_derivative and k != 3):
        raise Unlowered
    from_source(source, x, y, 1, None, None, axis, check_finite)  # For its checks of the data.
    message = "The number of derivatives at boundaries does not match"
    require(build.at_most(2 if end_derivative else k + 1, x.dims[0]), ValueError, message)
    x, axis = converted(x, FLOAT64), one_axis(static(axis), y.ndim)
    y = np.moveaxis(converted(y, np.result_type(y.dtype, FLOAT64)), axis, 0)
    if end_derivative:
        y = np.concatenate([np.zeros_like(y[:1]), y, np.zeros_like(y[:1])])
    t = _knots(x, k, bool(end_derivative))
    bands, rows = _collocation(t, k, x, end_derivative), y.reshape(y.shape[0], -1)
    c = call(imported("scipy.linalg", "solve_banded"), (k, k), bands, rows, check_finite=False)
    c = asarray(c).reshape(y.shape).copy()
    return call(imported(_PACKAGE, "BSpline.construct_fast"), t, c, k, axis=axis)
