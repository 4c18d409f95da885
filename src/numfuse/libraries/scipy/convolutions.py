"""The convolutions and correlations of `scipy.signal`.

A direct one pads its signal, and sums products over each window of that. The other way is a
product of Fourier transforms. The choice between the two is captured from SciPy's source, since it
decides how far a NaN spreads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.control import regions
from numfuse.frontend.origins import cover
from numfuse.frontend.python.library_source import from_source
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import asarray, require, truth, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported, imported
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Choice, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.libraries.numpy.along import listed_axes
from numfuse.libraries.numpy.operands import FLOAT16, converted, strong
from numfuse.libraries.scipy.fft import next_fast_len
from numfuse.ops import build
from numfuse.ops.tools import row
from numfuse.ops.views import Window

_PACKAGE = "scipy.signal"
_MOST_UNROLLED_TAPS = 32
_MODES = ("valid", "same", "full")  # In the order of SciPy's codes.
_BOUNDARIES = {0: "constant", 4: "symmetric", 8: "wrap"}  # What `np.pad` calls those of its codes.

cover(_PACKAGE, "oaconvolve", "convolve2d", "correlate2d")
for _home in ("_lib", "_external"):  # With `at`, newer releases add up the overlaps.
    cover(f"scipy.{_home}.array_api_extra", "at")


def window_sums(
    signal: Value, weights: Value, product: Callable[[Value, Value], Value] = build.multiply
) -> Value:
    """`sum(product(weights, window))`, for each window of their shape that lies in `signal`."""
    taps: Any = weights.shape
    shape = tuple(dims.maximum(n - m + 1, 0) for n, m in zip(signal.shape, taps, strict=True))
    if all(isinstance(size, int) for size in taps) and math.prod(taps) <= _MOST_UNROLLED_TAPS:
        places = itertools.product(*map(range, taps))
        terms = (
            product(
                build.broadcast(row(weights, *at), shape), build.view(signal, Window.box(shape, at))
            )
            for at in places
        )
        return functools.reduce(build.add, terms)
    rank = signal.ndim
    index = [dims.axis(at) + dims.axis(rank + at) for at in range(rank)]
    windows = build.view(signal, Window.of((*shape, *taps), index))
    products = product(build.broadcast(weights, windows.shape), windows)
    return build.reduce("add", products, range(rank, 2 * rank))


def padded(x: Any, taps: Sequence[Dim], before: Sequence[Dim], mode: str, fill: Any) -> Value:
    """`x`, with borders that leave a window of `taps` for each element."""
    pairs = zip(taps, before, strict=True)
    widths = [(python_int(ahead), python_int(count - 1 - ahead)) for count, ahead in pairs]
    options = {"constant_values": fill} if mode == "constant" else {}
    return value_of(current().call(np.pad, x, widths, mode, **options))


def _direct(x: Any, weights: Any, mode: str, flips: bool, border: str, fill: Any) -> Any:
    dtype = np.result_type(x.dtype, weights.dtype)
    if dtype.kind == "b" or dtype == FLOAT16 or 0 in (*x.dims, *weights.dims):
        raise Unlowered
    x, taps = converted(x, dtype), weights.dims
    if mode == "valid":
        signal = x.value
    elif mode == "same":
        signal = padded(x, taps, [(n - 1 + flips) // 2 for n in taps], border, fill)
    else:
        signal = padded(x, [2 * n - 1 for n in taps], [n - 1 for n in taps], border, fill)
    return fresh(window_sums(signal, value_of(np.flip(weights) if flips else weights, dtype)))


def _operands(in1: Any, in2: Any, mode: Any) -> tuple[Any, Any]:
    """What SciPy does with an empty array varies, so that is left to it."""
    x, kernel = asarray(in1), asarray(in2)
    if not 0 < x.ndim == kernel.ndim or mode not in _MODES or 0 in (*x.dims, *kernel.dims):
        raise Unlowered
    is_empty = build.any_of(*(build.at_most(size, 0) for size in (*x.dims, *kernel.dims)))
    refuse_if(is_empty, "an array in this convolution is empty", "test for that first")
    return x, kernel


@implements_once_imported(f"{_PACKAGE}._sigtools", "_convolve2d")
def _direct_2d(in1: Any, in2: Any, flip: Any, mode: Any, boundary: Any, fillvalue: Any) -> Any:
    fill = strong(fillvalue)
    if fill.ndim or not np.can_cast(fill.dtype, np.result_type(in1.dtype, in2.dtype), "same_kind"):
        if type(fillvalue) is not int or fillvalue:
            raise Unlowered
    return _direct(in1, in2, _MODES[mode], bool(flip), _BOUNDARIES[boundary], fill)


def _directly(x: Any, kernel: Any, mode: str) -> Any:
    is_larger = truth(kernel.size > x.size)
    if x.ndim == 1 and mode != "same":
        return np.convolve(x, kernel, mode)  # type: ignore[call-overload]

    def plainly() -> Any:
        if x.ndim == 1:
            return np.convolve(x, kernel, "same")
        return _direct(x, kernel, mode, True, "constant", 0)

    def under_larger_kernel() -> Any:
        return _direct(*((x, kernel) if mode == "same" else (kernel, x)), mode, True, "constant", 0)

    return regions.branch(is_larger, under_larger_kernel, plainly)


def _require_nested(x: Any, kernel: Any, axes: Sequence[int]) -> None:
    sizes = [[array.dims[at] for at in axes] for array in (x, kernel)]
    ways = map(build.at_most, *sizes), map(build.at_most, *sizes[::-1])
    message = "For 'valid' mode, one must be at least as large as the other in every dimension"
    require(build.any_of(*(build.all_of(*way) for way in ways)), ValueError, message)


def _spectral(x: Any, kernel: Any, mode: str, axes: list[int], pending: Sequence[int]) -> Any:
    """Convolve along `axes`, and along those `pending` on which neither array has the size 1."""
    if pending:
        (at, *rest), go_on = pending, functools.partial(_spectral, x, kernel, mode)
        is_long = build.all_of(build.at_most(2, x.dims[at]), build.at_most(2, kernel.dims[at]))
        return regions.branch(is_long, lambda: go_on([*axes, at], rest), lambda: go_on(axes, rest))
    if mode == "valid":
        _require_nested(x, kernel, axes)
    pairs = [(python_int(n), python_int(m)) for n, m in zip(x.dims, kernel.dims, strict=True)]
    if axes:
        is_real, call = "c" not in (x.dtype.kind, kernel.dtype.kind), current().call
        names = ("rfftn", "irfftn") if is_real else ("fftn", "ifftn")
        forward, back = (imported("scipy.fft", name) for name in names)
        sizes = [next_fast_len(sum(pairs[at]) - 1, is_real) for at in axes]
        first, second = (call(forward, array, sizes, axes) for array in (x, kernel))
        found = call(back, first * second, sizes, axes)
    else:
        found = x * kernel
    crop = []
    for at, (n, m) in enumerate(pairs):
        full = n + m - 1 if at in axes else found.shape[at]
        size = n if mode == "same" else abs(n - m) + 1 if mode == "valid" and at in axes else full
        crop.append(slice((full - size) // 2, (full - size) // 2 + size))
    return found[tuple(crop)].copy()


@implements_once_imported(_PACKAGE, "fftconvolve")
def _fftconvolve(in1: Any, in2: Any, mode: Any = "full", axes: Any = None) -> Any:
    x, kernel = _operands(in1, in2, mode)
    axes = range(x.ndim) if axes is None else listed_axes(axes, x.ndim)
    if not axes:
        raise Unlowered
    return _spectral(x, kernel, mode, [], axes)


def _by_transforms(x: Any, kernel: Any, mode: str) -> Any:
    found = _spectral(x, kernel, mode, [], range(x.ndim))
    if current().may_break_here():
        message = "this convolution is not finite, and only SciPy can warn of that"
        refuse_if(truth(~np.isfinite(found[(0,) * x.ndim])), message, 'pass `method="direct"`')
    dtype = np.result_type(x.dtype, kernel.dtype)
    return converted(np.round(found) if dtype.kind in "iu" else found, dtype)


@implements_once_imported(_PACKAGE, "convolve")
def _convolve(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    (x, kernel), ways = _operands(in1, in2, mode), {"direct": _directly, "fft": _by_transforms}
    if method not in ("auto", *ways):
        raise Unlowered
    if mode == "valid":
        _require_nested(x, kernel, range(x.ndim))
    if method == "auto":
        method = from_source(imported(_PACKAGE, "choose_conv_method"), x, kernel, mode)
    if isinstance(method, Choice):
        return regions.for_each_option(method, lambda one: ways[one](x, kernel, mode))
    return ways[method](x, kernel, mode)


@implements_once_imported(_PACKAGE, "correlate")
def _correlate(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    return _convolve(in1, np.flip(asarray(in2)).conj(), mode, method)
