"""The filters of `scipy.ndimage` along one axis. Whatever SciPy rejects is left for it to raise."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported
from numfuse.frontend.values.tracers import fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import replaced
from numfuse.libraries.numpy.operands import FLOAT64, converted, strong
from numfuse.ops import build
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.stencils import Correlate

_MOST_TAPS = 65  # Each is written out.
# What `np.pad` calls SciPy's modes.
_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def _as_used(weights: Any) -> Value:
    """SciPy mirrors the first half of weights that are within epsilon of being even or odd."""
    used, taps = weights, len(weights)
    for sign in (-1, 1) if taps % 2 else ():
        mirrored = np.where(np.arange(taps) > taps // 2, sign * weights[::-1], weights)
        used = np.where(np.any(abs(mirrored - weights) > np.finfo(float).eps), used, mirrored)
    return differentiated_as(used.value, lambda: weights.value)


def _filter(
    flips: bool,
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    x, weights = strong(input), strong(weights)
    if x.dtype.char not in "fd" or weights.dtype.kind == "c" or weights.ndim != 1:
        raise Unlowered
    (taps,), is_plain = weights.dims, output is None and isinstance(cval, int | float)
    if not (is_plain and type(taps) is type(axis) is type(origin) is int and type(mode) is str):
        raise Unlowered
    before = taps // 2 + origin
    fits = 0 <= before < taps <= _MOST_TAPS and -x.ndim <= axis < x.ndim
    if not (fits and mode in (*_MODES, "constant") and dims.nonnegative(x.dims[axis] - 1)):
        raise Unlowered
    axis, step = axis % x.ndim, -1 if flips else 1
    widths = replaced([(0, 0)] * x.ndim, axis, (before, taps - 1 - before)[::step])
    border: Any = {"constant_values": cval} if mode == "constant" else {"mode": _MODES[mode]}
    signal = strong(np.pad(converted(x, FLOAT64), widths, **border)).value
    used = _as_used(converted(weights, FLOAT64)[::step])
    spread = build.broadcast(used, replaced(x.dims, axis, taps), [axis])
    return fresh(build.cast(Correlate(axis, taps)(signal, spread), x.dtype))


implements_once_imported("scipy.ndimage", "correlate1d")(functools.partial(_filter, False))
implements_once_imported("scipy.ndimage", "convolve1d")(functools.partial(_filter, True))
