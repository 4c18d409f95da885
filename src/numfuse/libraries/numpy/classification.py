"""Elementwise tests and repairs of special values, and the angle of a complex number."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import result_like
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import TracedArray
from numfuse.libraries.numpy.operands import converted, operand, static, strong
from numfuse.libraries.numpy.ufuncs import apply_ufunc


def _is_infinity(infinity: float, /, x: Any, out: Any = None) -> Any:
    source = strong(x)
    if source.dtype.kind == "c":
        raise TypeError("This operation is not supported for complex values: it is ambiguous.")
    return np.equal(source, infinity, out)


implements(np.isposinf)(functools.partial(_is_infinity, math.inf))
implements(np.isneginf)(functools.partial(_is_infinity, -math.inf))


@implements(np.isreal)
def _isreal(x: Any) -> Any:
    return np.imag(operand(x)) == 0


@implements(np.iscomplex)
def _iscomplex(x: Any) -> Any:
    return apply_ufunc(np.not_equal, np.imag(operand(x)), 0)


@implements(np.fix)
def _fix(x: Any, out: Any = None) -> Any:
    return apply_ufunc(np.trunc, x, out=out)


@implements(np.angle)
def _angle(z: Any, deg: Any = False) -> Any:
    source = strong(z)
    angle = np.arctan2(source.imag if source.dtype.kind == "c" else 0, source.real)
    return angle * (180 / math.pi) if static(deg) else angle


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    source = strong(x)
    if copy is False and not isinstance(x, TracedArray):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    is_reused = isinstance(x, TracedArray) and not static(copy)
    result = source if is_reused else result_like(source.value, [source])
    parts = {"f": [result], "c": [result.real, result.imag]}.get(source.dtype.kind, [])
    for part in parts:
        limits = np.finfo(part.dtype)
        repaired = np.where(np.isnan(part), converted(nan, part.dtype), part)
        for infinity, given, limit in (
            (math.inf, posinf, limits.max),
            (-math.inf, neginf, limits.min),
        ):
            filler = limit if given is None else converted(given, part.dtype)
            repaired = np.where(part == infinity, filler, repaired)
        part[...] = repaired
    return result if result.ndim else result[()]
