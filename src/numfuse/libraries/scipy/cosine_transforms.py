"""The cosine and sine transforms of `scipy.fft`, through Fourier transforms.

Type 2 is a real transform of the even samples followed by the odd ones in reverse, with each
frequency then turned by a quarter of a sample (Makhoul, 1980). Type 3 undoes those steps. A sine
transform is a cosine one with one side reversed, and alternating signs on the other.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numfuse.frontend.values.convert import asarray, require, value_of
from numfuse.frontend.values.lowerings import Unlowered, implements_once_imported
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir.dims import Dim
from numfuse.libraries.numpy.along import as_size, counting
from numfuse.libraries.numpy.fourier import FORWARD_SCALINGS, resized
from numfuse.libraries.numpy.operands import FLOAT32, FLOAT64, converted, static, strong
from numfuse.ops import build

_RUN = 256
_TOO_FEW = "invalid number of data points ({}) specified"


def _complex(real: Any, imaginary: Any) -> Any:
    return fresh(build.apply("complex", real.value, imaginary.value))


def _turned(x: Any, step: Any, start: Any = 0.0) -> Any:
    """`x`, with element `k` of each row times `exp(1j * (start + k * step))`."""

    def turning(count: Dim, step: Any, start: Any) -> Any:
        angles = start + fresh(counting(count)) * step
        return _complex(np.cos(angles), np.sin(angles))

    if isinstance(count := x.dims[-1], int) and count > 16 * _RUN:  # Products cost less than sines.
        runs = turning(-(-count // _RUN), step * _RUN, start)
        turns = (runs[:, None] * turning(_RUN, step, 0.0)).ravel()[:count]
    else:
        turns = turning(count, step, start)
    return x * converted(turns, np.result_type(x.dtype, 1j))


def _interleaved(even: Any, odd: Any, like: Any) -> Any:
    found = np.empty_like(like, order="C")
    found[..., ::2], found[..., 1::2] = even, odd
    return found


def _type_1(x: Any, n: Any) -> Any:
    return np.fft.rfft(np.concatenate([x, x[..., -2:0:-1]], -1)).real


def _type_2(x: Any, n: Any) -> Any:
    spectrum = np.fft.rfft(np.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], -1))
    half = _turned(spectrum, -math.pi / (2 * n))
    return np.concatenate([2 * half.real, -2 * half.imag[..., 1 : (n + 1) // 2][..., ::-1]], -1)


def _type_3(x: Any, n: Any) -> Any:
    mirrored = np.concatenate([np.zeros_like(x[..., :1]), -x[..., ::-1][..., : n // 2]], -1)
    kept = build.slice_axis(x.value, x.ndim - 1, 0, value_of(mirrored).shape[-1])
    half = _turned(_complex(fresh(kept), mirrored), math.pi / (2 * n))
    found = np.fft.irfft(half, n, norm="forward")
    return _interleaved(found[..., : (n + 1) // 2], found[..., ::-1][..., : n // 2], x)


def _type_4(x: Any, n: Any) -> Any:
    """An even length needs a complex transform of only half of it."""
    step = -math.pi / n
    if isinstance(n, int) and n % 2 == 0:
        pairs = _turned(_complex(x[..., ::2], x[..., ::-2]), step, step / 4)
        found = 2 * _turned(np.fft.fft(pairs), step)
        return _interleaved(found.real, -found.imag[..., ::-1], x)
    found = 2 * _turned(np.fft.fft(_turned(x, step / 2)), step, step / 4).real
    return _interleaved(found[..., : (n + 1) // 2], -found[..., ::-1][..., : n // 2], x)


def _cosine(x: Any, kind: int, orthogonalize: bool) -> Any:
    n, place = python_int(x.dims[-1]), fresh(counting(x.dims[-1]))
    is_end = (place == 0) | ((place == n - 1) & (kind == 1))
    ends = converted(np.where(is_end, math.sqrt(2), 1), x.dtype)
    x = x * ends if orthogonalize and kind in (1, 3) else x
    found = (_type_1, _type_2, _type_3, _type_4)[kind - 1](x, n)
    return found / ends if orthogonalize and kind in (1, 2) else found


def _sine(x: Any, kind: int, orthogonalize: bool) -> Any:
    if kind == 1:
        zero = np.zeros_like(x[..., :1])
        return np.fft.rfft(np.concatenate([zero, -x, zero, x[..., ::-1]], -1)).imag[..., 1:-1]
    signs = converted(1 - 2 * (fresh(counting(x.dims[-1])) & 1), x.dtype)
    if kind == 2:
        return _cosine(x * signs, kind, orthogonalize)[..., ::-1]
    return _cosine(x[..., ::-1], kind, orthogonalize) * signs


def _along(name: str, x: Any, kind: int, size: Dim, axis: int, norm: Any, orthogonal: bool) -> Any:
    is_sine, scaling = "s" in name, FORWARD_SCALINGS[norm]
    if name.startswith("i"):
        kind, scaling = {2: 3, 3: 2}.get(kind, kind), 1 - scaling
    require(build.at_most(1, size), ValueError, _TOO_FEW, size)
    period = 2 * (size + (kind == 1) * (1 if is_sine else -1))
    require(build.at_most(1, period), RuntimeError, "zero-length FFT requested")
    rows = fresh(resized(np.moveaxis(x, axis, -1).value, size))
    found = (_sine if is_sine else _cosine)(rows, kind, orthogonal)
    factor = converted(strong(python_int(period)) ** -float(scaling), x.dtype)
    return np.moveaxis(found * factor if scaling else found, -1, axis)


def _is_count(workers: Any) -> bool:
    """Other negative numbers are counted back from the processors, and may be too low."""
    return workers is None or (count := operator.index(workers)) > 0 or count == -1


def _transform(
    name: str,
    /,
    x: Any,
    type: Any = 2,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
    overwrite_x: Any = False,
    workers: Any = None,
    orthogonalize: Any = None,
) -> Any:
    x, kind, orthogonalize = asarray(x), operator.index(type), static(orthogonalize)
    if kind not in (1, 2, 3, 4) or norm not in FORWARD_SCALINGS or not _is_count(workers):
        raise Unlowered
    s, axes = ([item] if item is not None and not np.iterable(item) else item for item in (s, axes))
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    try:
        axes = normalize_axis_tuple(tuple(map(operator.index, axes)), x.ndim)
    except ValueError:
        raise Unlowered from None
    sizes = [-1] * len(axes) if s is None else list(map(as_size, s))
    if not 0 < len(axes) == len(sizes) or (x.dtype.kind == "c" and orthogonalize is not None):
        raise Unlowered
    orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)

    def of_real(part: Any) -> Any:
        part = converted(part, FLOAT32 if part.dtype.char in "ef" else FLOAT64)
        for size, axis in zip(sizes, axes, strict=True):
            length = part.dims[axis] if size == -1 else size
            part = _along(name, part, kind, length, axis, norm, orthogonal)
        return part

    found = _complex(of_real(x.real), of_real(x.imag)) if x.dtype.kind == "c" else of_real(x)
    return fresh(found.value, layout_known=False)


def _transform_one_axis(
    name: str, /, x: Any, type: Any = 2, n: Any = None, axis: Any = -1, *rest: Any, **options: Any
) -> Any:
    if n is not None:  # Only `s` may hold -1.
        require(build.at_most(1, size := as_size(n)), ValueError, _TOO_FEW, size)
    return _transform(name, x, type, None if n is None else [n], [axis], *rest, **options)


for _name in ("dct", "idct", "dst", "idst"):
    implements_once_imported("scipy.fft", _name)(functools.partial(_transform_one_axis, _name))
    implements_once_imported("scipy.fft", f"{_name}n")(functools.partial(_transform, _name))
