"""Means and variances."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numfuse.frontend.values.convert import scalar_or_array, value_of
from numfuse.frontend.values.lowerings import implements, method
from numfuse.frontend.values.tracers import Traced, python_int
from numfuse.ir import dims
from numfuse.ir.types import INDEX
from numfuse.libraries.numpy.operands import (
    ABSENT,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    deliver,
    some_axes,
    strong,
)
from numfuse.libraries.numpy.reductions import reduce_with, reduced
from numfuse.libraries.numpy.ufuncs import apply_ufunc, as_mask, fitted
from numfuse.ops import build


def element_count(source: Traced, axis: Any, keepdims: Any, where: Any) -> Any:
    """How many elements each result of a reduction is made from."""
    axes = some_axes(axis, source.ndim)
    if where is ABSENT or (mask := as_mask(where)) is None:
        return python_int(dims.product(source.dims[axis] for axis in axes))
    count = build.reduce("add", build.cast(fitted(mask, source.dims), INDEX), axes)
    return reduced(count, source, axes, keepdims)


def divided(total: Traced, count: Any) -> Any:
    """`total / count`, in the dtype of `total`."""
    is_wide = total.dtype.kind in "fc" and total.dtype != FLOAT16
    dtype = total.dtype if is_wide else FLOAT64
    quotient = build.divide(build.cast(total.value, dtype), value_of(count, dtype))
    return scalar_or_array(build.cast(quotient, total.dtype), [total])


def squared_magnitude(array: Any) -> Any:
    value = array.value
    is_complex = value.dtype.kind == "c"
    parts = [build.apply(name, value) for name in ("real", "imag")] if is_complex else [value]
    squares = [build.multiply(part, part) for part in parts]
    return scalar_or_array(build.add(*squares) if squares[1:] else squares[0], [array])


def degrees_of_freedom(ddof: Any, correction: Any) -> Any:
    if correction is ABSENT:
        return ddof
    if isinstance(ddof, Traced) or ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return correction


@implements(np.mean)
@method("mean")
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    source = strong(a)
    count = element_count(source, axis, keepdims, where)
    is_half = dtype is None and source.dtype == FLOAT16
    if dtype is None and (is_half or source.dtype.kind in "biu"):
        dtype = FLOAT32 if is_half else FLOAT64
    result = divided(reduce_with(np.add, source, axis, dtype, out, keepdims, where=where), count)
    if is_half and out is None:
        return scalar_or_array(build.cast(result.value, FLOAT16), [result])
    return deliver(result, out)


@implements(np.var)
@method("var")
def _var(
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
    source = strong(a)
    free = element_count(source, axis, keepdims, where) - degrees_of_freedom(ddof, correction)
    free = apply_ufunc(np.maximum, free, 0) if isinstance(free, Traced) else max(free, 0)
    if dtype is None and source.dtype.kind in "biu":
        dtype = FLOAT64
    if mean is ABSENT or mean is None:
        total = reduce_with(np.add, source, axis, dtype, None, True, where=where)
        mean = divided(total, element_count(source, axis, True, where))
    squares = squared_magnitude(apply_ufunc(np.subtract, source, mean))
    total = reduce_with(np.add, squares, axis, dtype, out, keepdims, where=where)
    return deliver(divided(total, free), out)


def root_of(variance: Any) -> Any:
    """The square root, in the variance's own array or dtype."""
    if variance.python_type is np.ndarray:
        return apply_ufunc(np.sqrt, variance, out=variance)
    return scalar_or_array(build.cast(apply_ufunc(np.sqrt, variance).value, variance.dtype))


@implements(np.std)
@method("std")
@functools.wraps(_var)
def _std(*args: Any, **keywords: Any) -> Any:
    return root_of(_var(*args, **keywords))
