"""The linear filters of `scipy.ndimage`.

SciPy's source makes the weights and the output, and calls one of three compiled routines, which
have lowerings here. They compute in double precision, whatever the dtypes.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.origins import cover
from numfuse.frontend.python.library_source import from_source
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import as_index, asarray, truth, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.specialisation import constant, prefer_constant, prefer_static
from numfuse.frontend.values.tracers import Traced, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, replaced
from numfuse.libraries.numpy.along import counting
from numfuse.libraries.numpy.operands import FLOAT64, converted, example, static, strong
from numfuse.libraries.scipy.convolutions import padded, window_sums
from numfuse.ops import build, tools
from numfuse.ops.elementwise import Cast
from numfuse.ops.slopes import differentiated_as
from numfuse.ops.stencils import Correlate

_PACKAGE = "scipy.ndimage"
ROUTINES = f"{_PACKAGE}._nd_image"
_MOST_TAPS = 65  # Each is written out.
_EPSILON = np.finfo(float).eps
# What `np.pad` calls SciPy's modes, in the order of their codes.
_BORDERS = ("edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant")
_FILTERS = """
    convolve correlate convolve1d correlate1d gaussian_filter gaussian_filter1d uniform_filter
    uniform_filter1d sobel prewitt laplace gaussian_laplace gaussian_gradient_magnitude
"""

cover(_PACKAGE, *_FILTERS.split())


def _is_fixed(widths: Any) -> bool:
    """Whether these are constants, as they are made if they follow from Python's arguments."""
    values = [width.value for width in structures.nested(widths) if isinstance(width, Traced)]
    for value in values:
        prefer_constant(value)
    return all(constant(value) is not None for value in values)


def _separable(name: str, key: str, least: float, /, *args: Any, **keywords: Any) -> Any:
    """The source lists the axes whose widths pass `least`, and needs that list while capturing."""
    source = imported(_PACKAGE, name)
    given = inspect.signature(source).bind(*args, **keywords).arguments
    if _is_fixed(given.get(key)):
        return from_source(source, *args, **keywords)
    if given.pop("output", None) is not None or given.pop("axes", None) is not None:
        raise Unlowered
    found = asarray(given.pop("input"))
    each = {name: item for name, item in given.items() if np.iterable(example(item))}
    each = {name: item for name, item in each.items() if not isinstance(item, str)}
    if any(len(item) != found.ndim for item in each.values()) or found.dtype.kind != "f":
        raise Unlowered
    for axis in range(found.ndim):
        options = given | {name: item[axis] for name, item in each.items()}
        along = imported(_PACKAGE, f"{name}1d")
        run = functools.partial(from_source, along, found, axis=axis, **options)
        found = regions.branch(truth(options[key] > least), run, found.copy)
    return found


for _name, _key, _least in (("gaussian_filter", "sigma", 1e-15), ("uniform_filter", "size", 1)):
    implements_once_imported(_PACKAGE, _name)(functools.partial(_separable, _name, _key, _least))


@implements_once_imported(_PACKAGE, "correlate1d")
def _with_dense_weights(input: Any, weights: Any, *args: Any, **keywords: Any) -> Any:
    """The source asks whether they are contiguous, which for a view may depend on its size."""
    source = imported(_PACKAGE, "correlate1d")
    return from_source(source, input, asarray(weights).copy(), *args, **keywords)


def store(x: Any, output: Any, compute: Callable[[Any], Value], is_exact: bool = False) -> None:
    """Fill `output` with what `compute` makes of `x`, unless that is empty.

    SciPy truncates to an integer output, which shows any rounding. So such sums must be exact.
    """
    is_whole = is_exact and x.dtype.kind in "biu" and output.dtype.kind in "iu"
    if not (x.dtype.kind in "biu" or x.dtype.char in "fd") or not x.ndim:
        raise Unlowered
    if not (is_whole or output.dtype.char in "fd"):
        raise Unlowered
    if x.cell is output.cell and (x.offset, x.byte_strides) != (output.offset, output.byte_strides):
        raise Unlowered  # SciPy may then read lines that it has written.

    def run() -> None:
        found = compute(converted(x, FLOAT64))
        if is_whole and output.dtype != np.int32:
            found = build.cast(found, INDEX)
        output[...] = fresh(build.cast(found, output.dtype))

    regions.branch(build.all_of(*(build.at_most(1, n) for n in x.dims)), run, lambda: None)


def _are_whole(weights: Value) -> bool:
    if (known := constant(weights)) is not None:
        return bool(np.all(known == np.round(known)))
    while view := build.as_view(weights):
        weights = view[0]
    node = weights.producer
    return bool(node and isinstance(node.op, Cast) and node.operands[0].dtype.kind in "biu")


def _extended(x: Any, taps: Any, origins: Any, mode: Any, cval: Any) -> Value:
    if strong(cval).ndim or strong(cval).dtype.kind == "c":
        raise Unlowered
    pairs = zip(taps, origins, strict=True)
    before = [count // 2 + prefer_static(as_index(origin)) for count, origin in pairs]
    return padded(x, taps, before, _BORDERS[static(mode)], cval)


def _extended_along(x: Any, axis: int, taps: Dim, origin: Any, mode: Any, cval: Any) -> Value:
    ones, zeros = [1] * x.ndim, [0] * x.ndim
    return _extended(x, replaced(ones, axis, taps), replaced(zeros, axis, origin), mode, cval)


def _is_whole_border(mode: Any, cval: Any) -> bool:
    return _BORDERS[static(mode)] != "constant" or _are_whole(value_of(cval, FLOAT64))


def _as_used(weights: Any) -> Value:
    """SciPy mirrors the first half of weights that are within epsilon of being even or odd."""
    used, taps = weights, python_int(weights.dims[0])
    is_mirrored = (fresh(counting(weights.dims[0])) > taps // 2) & (taps % 2 == 1)
    for sign in (-1, 1):
        mirrored = np.where(is_mirrored, sign * weights[::-1], weights)
        used = np.where(np.any(abs(mirrored - weights) > _EPSILON), used, mirrored)
    return differentiated_as(used.value, lambda: weights.value)


@implements_once_imported(ROUTINES, "correlate1d")
def _correlate_along(
    input: Any, weights: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> None:
    axis, (taps,) = operator.index(axis), weights.dims

    def compute(x: Any) -> Value:
        signal, used = _extended_along(x, axis, taps, origin, mode, cval), _as_used(weights)
        if not isinstance(taps, int) or taps > _MOST_TAPS:
            return window_sums(signal, build.reshape(used, replaced([1] * x.ndim, axis, taps)))
        spread = build.broadcast(used, replaced(x.dims, axis, taps), [axis])
        return Correlate(axis, taps)(signal, spread)

    store(input, output, compute, _are_whole(weights.value) and _is_whole_border(mode, cval))


@implements_once_imported(ROUTINES, "correlate")
def _correlate(input: Any, weights: Any, output: Any, mode: Any, cval: Any, origins: Any) -> None:
    """SciPy skips weights within epsilon of zero, so a NaN under one does not spread."""
    if weights.ndim != input.ndim or 0 in weights.dims:
        raise Unlowered
    kept = value_of(np.where(abs(weights) > _EPSILON, weights, 0))

    def compute(x: Any) -> Value:
        signal = _extended(x, weights.dims, origins, mode, cval)
        return window_sums(signal, differentiated_as(kept, lambda: weights.value), tools.scale)

    store(input, output, compute, _are_whole(weights.value) and _is_whole_border(mode, cval))


@implements_once_imported(ROUTINES, "uniform_filter1d")
def _running_mean(
    input: Any, size: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> None:
    """SciPy keeps a running sum, so a NaN spoils the rest of its line."""
    axis, taps = operator.index(axis), dims.maximum(prefer_static(as_index(size)), 1)

    def compute(x: Any) -> Value:
        signal, rest = _extended_along(x, axis, taps, origin, mode, cval), x.dims[axis] - 1
        window, entering, leaving = (
            fresh(build.slice_axis(signal, axis, start, dims.maximum(count, 0)))
            for start, count in ((0, taps), (taps, rest), (0, rest))
        )
        changes = np.concatenate([window.sum(axis, keepdims=True), entering - leaving], axis)
        return value_of(np.cumsum(changes, axis) / python_int(taps))

    store(input, output, compute, _is_whole_border(mode, cval))
