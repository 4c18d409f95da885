"""The interpolants of `scipy.interpolate`, and its regular grids. See `splines` for the rest.

Their classes are captured from SciPy's source, which checks the arguments and keeps the state in
whatever way its release does. Only the compiled routines that this source calls have lowerings.
Should a release call others, capture gives up there, and the user's call is left to Python.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.origins import cover
from numfuse.frontend.python.library_source import from_source
from numfuse.frontend.values.convert import asarray, truth
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.specialisation import constant
from numfuse.frontend.values.structures import Transparent
from numfuse.frontend.values.tracers import Choice, TracedArray, python_int
from numfuse.ir.types import INDEX, TAG
from numfuse.libraries.numpy.operands import FLOAT64, converted, require_all
from numfuse.libraries.scipy.splines import interval_of, take
from numfuse.ops import build

_GRIDS = "scipy.interpolate._rgi"

cover("scipy.interpolate", "interp1d", "RegularGridInterpolator", "interpn", "BSpline", "_BSpline")
cover("scipy.interpolate", "PPoly", "_PPoly", "CubicHermiteSpline", "CubicSpline")
cover("scipy.interpolate", "PchipInterpolator", "Akima1DInterpolator", "pchip_interpolate")


def _ask(module: str, name: str, /, namespace: Any) -> Any:
    """From 1.18 on, SciPy looks up the class that does the work for an array's library."""
    return imported(module, name)(namespace)


for _place in (("_interpolate", "_get_xp_ppoly_cls"), ("_bsplines", "_get_xp_bspline_cls")):
    _module, _name = f"scipy.interpolate.{_place[0]}", _place[1]
    implements_once_imported(_module, _name, creates=True)(functools.partial(_ask, _module, _name))


class _Ascending(tuple[Any, ...], Transparent):
    """Axes that `_ascending_axes` has given."""


@implements_once_imported(_GRIDS, "RegularGridInterpolator.__init__", creates=True)
def _make_grid(self: Any, points: Any, values: Any, *args: Any, **keywords: Any) -> Any:
    """A step of 1 or -1 reverses the values where an axis descends. A branch would copy them."""
    source = imported(_GRIDS, "RegularGridInterpolator.__init__")
    if not isinstance(values, TracedArray) or values.dtype.kind not in "fc":
        return from_source(source, self, points, values, *args, **keywords)
    axes, reversed_axes = _ascending_axes(points)
    if isinstance(reversed_axes, Choice):
        for at, axis in enumerate(points[: values.ndim]):
            falls = build.cast(truth(np.any(np.diff(converted(axis, FLOAT64)) < 0)), INDEX).dim
            start, size = falls * (values.dims[at] - 1), values.dims[at]
            values = values.windowed(
                build.slice_window(values.dims, at, start, size, 1 - 2 * falls)
            )
        points = _Ascending(axes)
    return from_source(source, self, points, values, *args, **keywords)


@implements_once_imported(_GRIDS, "_check_points", creates=True)
def _ascending_axes(points: Any) -> Any:
    """Each axis in ascending order, and the numbers of those that had to be reversed."""
    if isinstance(points, _Ascending):
        return tuple(points), ()
    axes, tag = [], build.constant(0, TAG)
    for at, given in enumerate(points):
        axis = asarray(given)
        if axis.ndim != 1 or axis.dtype.kind == "c":
            raise Unlowered
        axis = axis if axis.dtype == FLOAT64 else converted(axis, FLOAT64)
        rises, falls = np.all(axis[1:] > axis[:-1]), np.all(axis[1:] < axis[:-1])
        message = f"The points in dimension {at} must be strictly ascending or descending"
        require_all(rises | falls, ValueError, message)
        axes.append(regions.branch(truth(rises), axis.view, axis[::-1].copy))
        tag = build.add(build.multiply(tag, 2), build.cast(truth(~rises), TAG))
    cases = itertools.product((False, True), repeat=len(axes))
    options = [tuple(itertools.compress(range(len(axes)), case)) for case in cases]
    known = constant(tag)
    return tuple(axes), Choice(tag, options) if known is None else options[int(known)]


@implements_once_imported(_GRIDS, "_ndim_coords_from_arrays", creates=True)
def _as_points(points: Any, ndim: Any = None) -> Any:
    if isinstance(points, tuple) and len(points) == 1:
        (points,) = points
    if isinstance(points, tuple):
        columns = [converted(asarray(column), FLOAT64) for column in points]
        return np.stack(np.broadcast_arrays(*columns), -1)
    found = asarray(points)
    return found.reshape(-1, ndim or 1) if found.ndim == 1 else found


@implements_once_imported(_GRIDS, "find_indices")
def _find_cells(grid: Any, xi: Any) -> Any:
    """Along each axis, each point's cell and the share of its width at which the point lies."""
    cells, shares = [], []
    for at, axis in enumerate(grid):
        cell, is_flat = interval_of(axis, xi[at]), python_int(axis.dims[0]) == 1
        low, high = take(axis, np.maximum(cell, 0)), take(axis, cell + 1)
        cells.append(cell)  # An axis of one point has the cell -1.
        shares.append(np.where(is_flat, 0.0, (xi[at] - low) / (high - low)))
    return np.stack(cells), np.stack(shares)


@implements_once_imported(_GRIDS, "evaluate_linear_2d")
def _bilinear(values: Any, cells: Any, shares: Any, grid: Any, out: Any) -> Any:
    total: Any = 0.0
    for corner in itertools.product((0, 1), repeat=2):
        term = take(values, *(np.maximum(cells[at] + corner[at], 0) for at in (0, 1)))
        for at, is_far in enumerate(corner):
            is_absent = is_far and python_int(values.dims[at]) == 1
            term = np.where(is_absent, 0, term * (shares[at] if is_far else 1 - shares[at]))
        total = total + term
    out[...] = total
    return out
