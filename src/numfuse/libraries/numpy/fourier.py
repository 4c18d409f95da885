"""`np.fft`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import broadcast_into
from numfuse.frontend.values.convert import asarray, equal, require
from numfuse.frontend.values.lowerings import Unlowered, implements, unsupported
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.numpy_release import NUMPY
from numfuse.libraries.numpy.along import as_size
from numfuse.libraries.numpy.creation import require_cpu
from numfuse.libraries.numpy.operands import FLOAT16, one_axis, output_array
from numfuse.ops import build
from numfuse.ops.fourier import Fourier
from numfuse.ops.sources import Iota

FORWARD_SCALINGS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
# A Hermitian transform is a real one in the other direction, with its spectrum conjugated.
_HERMITIAN = {"hfft": "irfft", "ihfft": "rfft"}


def resized(rows: Value, size: Dim) -> Value:
    """Cut short, or padded with zeros."""
    last, own = rows.ndim - 1, rows.shape[-1]
    kept = build.slice_axis(rows, last, 0, dims.minimum(own, size))
    if kept.shape[-1] == size:
        return kept
    padded = build.zeros(rows.type.with_shape((*rows.shape[:-1], size)))
    return build.update(padded, build.slice_window(padded.shape, last, 0, kept.shape[-1]), kept)


def _transform(
    name: str, /, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None
) -> Any:
    a = asarray(a)
    kind: Any = _HERMITIAN.get(name, name)
    if a.dtype == FLOAT16:
        raise Unlowered  # NumPy rounds its scale factor, and some results, to float16.
    axis = one_axis(axis, a.ndim)
    length = 2 * (a.dims[axis] - 1) if kind == "irfft" else a.dims[axis]
    length = length if n is None else as_size(n)
    message = "Invalid number of FFT data points ({}) specified."
    require(build.at_most(1, length), ValueError, message, length)
    if norm not in FORWARD_SCALINGS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if kind == "rfft" and a.dtype.kind == "c":
        raise TypeError(f"{name} needs a real array")
    scaling, length = FORWARD_SCALINGS[norm], dims.maximum(length, 0)
    op = Fourier(kind, length, 1 - scaling if name.startswith("i") else scaling)

    rows = build.move_axis(a.value, axis, a.ndim - 1)
    rows = build.cast(rows, np.result_type(a.dtype, 1.0 if kind == "rfft" else 1j))
    rows = resized(rows, dims.floordiv(length, 2) + 1 if kind == "irfft" else length)
    rows = op(build.apply("conjugate", rows) if name == "hfft" else rows)
    rows = build.apply("conjugate", rows) if name == "ihfft" else rows
    value = build.move_axis(rows, a.ndim - 1, axis)
    if (target := output_array(out)) is None:
        return fresh(value, a.order, layout_known=a.cell.layout_known)
    fits = target.ndim == a.ndim and equal(target.dims[axis], value.shape[axis])
    require(fits or build.constant(False), ValueError, "output array has wrong shape.")
    if not np.can_cast(value.dtype, target.dtype, "same_kind"):
        raise TypeError(f"Cannot cast the result of {name} from {value.dtype} to {target.dtype}")
    target.write(build.cast(broadcast_into(value, target.dims), target.dtype))
    return target


def _transform_axes(
    name: str, /, a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None
) -> Any:
    """A real transform takes the last of the axes, and complex ones take the others."""
    a = asarray(a)
    count = a.ndim if s is None else len(s)
    axes = list(map(operator.index, range(-count, 0) if axes is None else axes))
    if s is not None and len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    sizes = [-1] * len(axes) if s is None else s
    complex_name = name.replace("r", "")
    passes = [
        (complex_name, _length(size, a.dims[axis]), axis)
        for size, axis in zip(sizes, axes, strict=True)
    ]
    if name != complex_name:
        _, length, axis = passes.pop()
        passes.append((name, 2 * (length - 1) if s is None and name == "irfft" else length, axis))
    for done, (step, length, axis) in enumerate(passes if name == "irfft" else passes[::-1], 1):
        writes = done == len(passes) if NUMPY >= (2, 6) else name in (step, "rfft")
        a = _transform(step, a, length, axis, norm, out if writes else None)
    return a


def _length(size: Any, own: Dim) -> Any:
    """An item of `s=`, where -1 stands for the axis's own length."""
    if size is None:
        return None
    found = as_size(size)
    if isinstance(found, int) or dims.nonnegative(found):
        return python_int(own if found == -1 else found)
    return python_int(build.select(equal(found, -1), own, found).dim)


def _transform_plane(
    name: str, /, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None
) -> Any:
    return _transform_axes(name, a, s, axes, norm, out)


def _refusing_out(name: str, lowering: Callable[..., Any]) -> Callable[..., Any]:
    """For the functions in which some versions of NumPy ignore `out`."""

    @functools.wraps(lowering)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if (args[4] if len(args) > 4 else kwargs.get("out")) is not None:
            raise unsupported(f"`numpy.fft.{name}` with `out=`", "assign the result instead")
        return lowering(*args, **kwargs)

    return checked


def _register(name: str, lowering: Callable[..., Any]) -> None:
    ignores_out = name in ("hfft", "ifft2", "irfft2")
    implements(getattr(np.fft, name))(_refusing_out(name, lowering) if ignores_out else lowering)


for _name in ("fft", "ifft", "rfft", "irfft", *_HERMITIAN):
    _register(_name, functools.partial(_transform, _name))
    if _name not in _HERMITIAN:
        _register(f"{_name}2", functools.partial(_transform_plane, _name))
        _register(f"{_name}n", functools.partial(_transform_axes, _name))


def _frequencies(half: bool, /, n: Any, d: Any = 1.0, device: Any = None) -> Any:
    try:
        count = as_size(n)
    except TypeError:
        raise ValueError("n should be an integer") from None
    require_cpu(device)
    step = 1.0 / (n * d)
    if half:
        return fresh(Iota(dims.maximum(dims.floordiv(count, 2) + 1, 0))()) * step
    require(build.at_most(0, count), ValueError, "negative dimensions are not allowed")
    index = Iota(dims.maximum(count, 0))()
    is_positive = build.apply("less", index, dims.floordiv(count + 1, 2))
    return fresh(build.select(is_positive, index, build.subtract(index, count))) * step


def _shift(sign: int, /, x: Any, axes: Any = None) -> Any:
    x = asarray(x)
    if axes is None:
        axes = range(x.ndim)
    axes = axes if isinstance(axes, tuple | list | range) else np.atleast_1d(axes)
    axes = tuple(map(operator.index, axes))
    return np.roll(x, [python_int(sign * dims.floordiv(x.dims[axis], 2)) for axis in axes], axes)


for _name, _lowering in {
    "fftfreq": functools.partial(_frequencies, False),
    "rfftfreq": functools.partial(_frequencies, True),
    "fftshift": functools.partial(_shift, 1),
    "ifftshift": functools.partial(_shift, -1),
}.items():
    implements(getattr(np.fft, _name), creates=_name.endswith("freq"))(_lowering)
