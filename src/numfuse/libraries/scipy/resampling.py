"""`ndimage.map_coordinates`, and the filter that turns samples into a spline's coefficients.

A coordinate outside the array is first folded back into it, as its mode says. The result is then a
weighted sum of the `order + 1` nearest coefficients along each axis. See Unser, Aldroubi and Eden,
"Fast B-spline transforms for continuous image representation and interpolation", 1991.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.origins import cover
from numfuse.frontend.values.convert import require, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.operands import FLOAT64, converted, static, strong
from numfuse.libraries.scipy.ndimage import ROUTINES, store
from numfuse.libraries.scipy.recursive_filters import scan
from numfuse.libraries.scipy.splines import take
from numfuse.ops import build

# In the order of SciPy's codes.
_MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")
_MOST_TERMS = 256  # Each is written out.

cover("scipy.ndimage", "map_coordinates", "spline_filter", "spline_filter1d")


def _weights(offset: Any, order: int) -> list[Any]:
    """The B-splines on the integers that are not zero at a point, which is `offset` past a knot."""
    weights = [1.0]
    for degree in range(1, order + 1):
        pairs = enumerate(zip([0.0, *weights], [*weights, 0.0], strict=True))
        weights = [(offset + (degree - at)) * a + (at + 1 - offset) * b for at, (a, b) in pairs]
    return [weight * (1 / math.factorial(order)) for weight in weights]


def _poles(order: int) -> list[float]:
    """The roots inside the unit circle of the B-spline's samples, taken as a polynomial."""
    roots = np.roots(np.trim_zeros(_weights(0.0 if order % 2 else 0.5, order))).real
    return sorted(float(root) for root in roots if abs(root) < 1)


def _causal(x: Any, pole: float, first: Any) -> Any:
    """`y[i] = x[i] + pole * y[i - 1]`, where `y[0]` is `first`."""

    def step(sample: Value, state: Any) -> Any:
        y = build.add(sample, build.multiply(state[0], pole))
        return y, [y]

    return np.concatenate([first[None], fresh(scan(step, x[1:].value, [first.value])[0])])


def _reflects_exactly() -> bool:
    """Before 1.18, SciPy takes its own partial sum for the first sample. Short lines show that."""
    flat = imported("scipy.ndimage", "spline_filter1d")([1.0, 1.0], mode="reflect")
    return bool(abs(flat[0] - 1) < 1e-12)


def _both_ways(x: Any, z: float, mode: str) -> Any:
    """One pole, along the first axis. Each pass starts from what the mode puts beyond the end."""
    count = python_int(x.dims[0])
    powers = z ** converted(fresh(counting(x.dims[0])), FLOAT64)[(..., *[None] * (x.ndim - 1))]
    x, last = x * ((1 - z) * (1 - 1 / z)), z ** strong(count - 1)
    if mode == "grid-wrap":
        y = _causal(x, z, (x[0] + (powers[1:] * x[:0:-1]).sum(0)) / (1 - last * z))
        end = (y[-1] + (powers[1:] * y[:-1]).sum(0)) * z / (last * z - 1)
    elif mode in ("reflect", "nearest"):
        most = (powers[:-1] * (x[:-1] + last * z * x[:0:-1])).sum(0)
        whole = most + last * (x[-1] + last * z * (x[0] if _reflects_exactly() else most))
        y = _causal(x, z, x[0] + whole * z / (1 - (last * z) ** 2))
        end = y[-1] * z / (z - 1)
    else:
        y = _causal(x, z, (powers[:-1] * (x[:-1] + last * x[:0:-1])).sum(0) / (1 - last**2))
        end = (z * y[-2] + y[-1]) * z / (z * z - 1)
    return _causal(-z * y[::-1], z, end)[::-1]


@implements_once_imported(ROUTINES, "spline_filter1d")
def _coefficients(input: Any, order: Any, axis: Any, output: Any, mode: Any) -> None:
    axis = operator.index(axis)

    def compute(x: Any) -> Value:
        def filtered() -> Any:
            lines = np.moveaxis(x, axis, 0)
            for pole in _poles(operator.index(order)):
                lines = _both_ways(lines, pole, _MODES[static(mode)])
            return np.moveaxis(lines, 0, axis)

        return value_of(regions.branch(build.at_most(2, x.dims[axis]), filtered, x.copy))

    store(input, output, compute)


def _folded(x: Any, size: Any, mode: str) -> Any:
    """A coordinate that gives the same value, and is less than a step outside the array."""
    if mode in ("nearest", "constant", "grid-constant"):
        return x
    periods = {"mirror": 2 * size - 2, "reflect": 2 * size, "wrap": size - 1, "grid-wrap": size}
    period, is_before = periods[mode], x < 0
    rest = abs(x) - period * np.floor(abs(x) / period)
    if mode == "mirror":
        found = np.where(rest >= np.where(is_before, size - 1, size), period - rest, rest)
    elif mode == "reflect":
        before = np.where(rest > size, period - rest, rest - 1)
        found = np.where(is_before, before, np.where(rest >= size, period - rest - 1, rest))
    else:
        found = np.where(is_before, period - rest, rest)
    return np.where(is_before | (x > size - 1), np.where(size > 1, found, 0), x)


def _taps(x: Any, size: Any, order: int, mode: str) -> list[tuple[Any, Any, Any]]:
    """Along one axis: each coefficient's index, its weight, and whether it is in the array."""
    x = _folded(x, size, mode) + (0 if order % 2 else 0.5)
    knot, taps = np.floor(x), []
    if order == 1 and mode == "constant":  # The last sample then has the slope from inside.
        knot = np.where(x == size - 1, knot - 1, knot)
    for at, weight in enumerate(_weights(x - knot, order)):
        place = knot + (at - order // 2)
        place = _folded(place, size, "mirror" if mode in ("constant", "wrap") else mode)
        place = np.where(place == size, 0, place) if mode == "grid-wrap" else place
        inside = np.where(place > 0, np.where(place < size, place, size - 1), 0)  # Even from NaN.
        taps.append((converted(inside, INDEX), weight, inside == place))
    return taps


@implements_once_imported(ROUTINES, "geometric_transform")
def _sample(
    input: Any,
    mapping: Any,
    coordinates: Any,
    matrix: Any,
    shift: Any,
    output: Any,
    order: Any,
    code: Any,
    cval: Any,
    margin: Any,
    *extras: Any,
) -> None:
    order, mode = operator.index(order), _MODES[static(code)]
    if coordinates is None or (order + 1) ** input.ndim > _MOST_TERMS or strong(cval).ndim:
        raise Unlowered
    if output.cell in (input.cell, coordinates.cell) or coordinates.dtype == np.float16:
        raise Unlowered
    require(build.at_most(1, input.value.type.size), ValueError, "the input is empty")
    fill, sizes = converted(cval, FLOAT64), [strong(python_int(n)) + 0.0 for n in input.dims]
    points = [converted(coordinates[at], FLOAT64) + margin for at in range(input.ndim)]
    axes = [_taps(x, size, order, mode) for x, size in zip(points, sizes, strict=True)]

    def total(indexes: list[Any], is_inside: Any) -> Any:
        if len(indexes) == input.ndim:
            value = converted(take(input, *indexes), FLOAT64)
            return np.where(is_inside, value, fill) if mode == "grid-constant" else value
        taps = axes[len(indexes)]
        return sum(w * total([*indexes, at], is_inside & holds) for at, w, holds in taps)

    found = total([], True)
    for x, size in zip(points, sizes, strict=True):
        if mode == "constant":
            found = np.where((x >= 0) & (x <= size - 1), found, fill)
        elif mode not in ("nearest", "grid-constant"):
            found = np.where(x == x, found, fill)
    store(input, output, lambda _: value_of(found))
