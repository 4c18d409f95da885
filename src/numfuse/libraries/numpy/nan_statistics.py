"""The reductions that skip NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.values.lowerings import implements
from numfuse.libraries.numpy.moments import degrees_of_freedom, divided, root_of, squared_magnitude
from numfuse.libraries.numpy.operands import ABSENT, converted, deliver, require_all, strong
from numfuse.libraries.numpy.reductions import extreme


def _replaced(a: Any, filler: float) -> Any:
    source = strong(a)
    return np.where(np.isnan(source), filler, source) if source.dtype.kind in "fc" else source


def _with_filler(
    function: Callable[..., Any], filler: int, /, a: Any, *args: Any, **keywords: Any
) -> Any:
    return function(_replaced(a, filler), *args, **keywords)


implements(np.nansum)(functools.partial(_with_filler, np.sum, 0))
implements(np.nanprod)(functools.partial(_with_filler, np.prod, 1))
implements(np.nancumsum)(functools.partial(_with_filler, np.cumsum, 0))
implements(np.nancumprod)(functools.partial(_with_filler, np.cumprod, 1))


implements(np.nanmax)(functools.partial(extreme, np.fmax))
implements(np.nanmin)(functools.partial(extreme, np.fmin))


def _position(
    find: Callable[..., Any],
    filler: float,
    /,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: Any = False,
) -> Any:
    source = strong(a)
    if source.dtype.kind in "fc":
        require_all(np.any(~np.isnan(source), axis), ValueError, "All-NaN slice encountered")
    return find(_replaced(source, filler), axis, out, keepdims=keepdims)


implements(np.nanargmax)(functools.partial(_position, np.argmax, -math.inf))
implements(np.nanargmin)(functools.partial(_position, np.argmin, math.inf))


def _require_inexact(dtype: Any, out: Any) -> None:
    for name, found in (("dtype", dtype), ("out", None if out is None else out.dtype)):
        if found is not None and np.dtype(found).kind not in "fc":
            raise TypeError(f"If a is inexact, then {name} must be inexact")


@implements(np.nanmean)
def _nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    source = strong(a)
    if source.dtype.kind not in "fc":
        return np.mean(source, axis, dtype, out, keepdims, where=where)
    _require_inexact(dtype, out)
    count = np.sum(~np.isnan(source), axis, keepdims=keepdims, where=where)
    total = np.sum(_replaced(source, 0), axis, dtype, out, keepdims, where=where)
    return deliver(divided(total, count), out)


@implements(np.nanvar)
def _nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = ABSENT,
    correction: Any = ABSENT,
) -> Any:
    source, ddof = strong(a), degrees_of_freedom(ddof, correction)
    if source.dtype.kind not in "fc":
        return np.var(source, axis, dtype, out, ddof, keepdims, where=where, mean=mean)
    _require_inexact(dtype, out)
    if mean is ABSENT:
        mean = _nanmean(source, axis, dtype, keepdims=True, where=where)
    is_number = ~np.isnan(source)
    squares = squared_magnitude(np.where(is_number, converted(source - mean, source.dtype), 0))
    free = np.sum(is_number, axis, keepdims=keepdims, where=where) - ddof
    total = np.sum(squares, axis, dtype, out, keepdims, where=where)
    return deliver(divided(total, np.where(free > 0, free, math.nan)), out)


@implements(np.nanstd)
@functools.wraps(_nanvar)
def _nanstd(*args: Any, **keywords: Any) -> Any:
    return root_of(_nanvar(*args, **keywords))
