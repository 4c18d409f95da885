"""Weighted averages, covariance and correlation."""

from __future__ import annotations

from typing import Any

import numpy as np

from numfuse.frontend.values.broadcasting import stretch
from numfuse.frontend.values.convert import as_dtype, fit, scalar_or_array, value_of
from numfuse.frontend.values.lowerings import implements
from numfuse.frontend.values.tracers import Traced, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.types import is_bfloat16
from numfuse.libraries.numpy.moments import element_count
from numfuse.libraries.numpy.operands import (
    FLOAT64,
    converted,
    one_axis,
    require_all,
    static,
    strong,
)
from numfuse.ops import build
from numfuse.ops.slopes import differentiated_as


def aligned_weights(weights: Any, source: Traced, axis: Any) -> Any:
    """Weights for every element, or for those along `axis`, ready to broadcast."""
    value = strong(weights).value
    if axis is None or value.shape == source.dims:
        message = "Axis must be specified when shapes of a and weights differ."
        return scalar_or_array(fit(value, source.dims, message, kind=TypeError))
    axes = [one_axis(item, source.ndim) for item in (axis if np.iterable(axis) else [axis])]
    if value.ndim == source.ndim > len(axes):
        axes = list(range(source.ndim))
    message = "Shape of weights must be consistent with shape of a along specified axis."
    value = fit(value, tuple(source.dims[item] for item in axes), message)
    shape = tuple(size if item in axes else 1 for item, size in enumerate(source.dims))
    return fresh(build.broadcast(value, shape, axes))


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False
) -> Any:
    source, axis = strong(a), tuple(axis) if isinstance(axis, list) else axis
    if weights is None:
        result = np.mean(source, axis, keepdims=keepdims)
        scale = element_count(source, axis, keepdims, True)
    else:
        weights = aligned_weights(weights, source, axis)
        floor = [FLOAT64] if source.dtype.kind in "biu" else []
        dtype = np.result_type(source.dtype, weights.dtype, *floor)
        scale = np.sum(weights, axis, dtype, keepdims=keepdims)
        require_all(scale != 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
        result = np.sum(np.multiply(source, weights, dtype=dtype), axis, keepdims=keepdims) / scale
    if not static(returned):
        return result
    return result, scalar_or_array(stretch(value_of(scale, result.dtype), result.dims))


def _variables(name: str, item: Any, dtype: Any) -> Any:
    if item.ndim > 2:
        raise ValueError(f"{name} has more than 2 dimensions")
    return fresh(build.reshape(value_of(item, dtype), (1, 1, *item.dims)[-2:]))


def _observation_weights(name: str, weights: Any, count: dims.Dim) -> Any:
    message = f"incompatible numbers of samples and {name}"
    found = fresh(fit(value_of(weights, FLOAT64), (count,), message, kind=RuntimeError))
    if name == "fweights":
        require_all(found == np.rint(found), TypeError, "fweights must be integer")
    require_all(~(found < 0), ValueError, f"{name} cannot be negative")
    return found


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    ddof = int(static(bias) == 0) if ddof is None else static(ddof)
    if ddof != int(ddof):
        raise ValueError("ddof must be integer")
    given = [strong(item) for item in (m, y) if item is not None]
    dtype = as_dtype(
        np.result_type(FLOAT64, *(item.dtype for item in given)) if dtype is None else dtype
    )
    if dtype.kind not in "fc" and not is_bfloat16(dtype):
        raise TypeError(f"Cannot cast the deviations from the mean to {dtype!r}")
    table = _variables("m", given[0], dtype)
    table = table if rowvar or given[0].ndim == 1 else table.T
    if y is not None:
        more = _variables("y", given[1], dtype)
        table = np.concatenate([table, more if rowvar or more.dims[0] == 1 else more.T])
    count = table.dims[1]
    frequencies, importances = (
        None if item is None else _observation_weights(name, item, count)
        for name, item in (("fweights", fweights), ("aweights", aweights))
    )
    weights = importances if frequencies is None else frequencies
    if frequencies is not None and importances is not None:
        weights = frequencies * importances
    centred = converted(table - _average(table, 1, weights, keepdims=True), dtype)
    total = strong(python_int(count)) if weights is None else np.sum(weights)
    lost = ddof if importances is None else ddof * np.sum(weights * importances) / total
    products = centred @ (centred if weights is None else centred * weights).T.conj()
    result = converted(products * (1 / np.maximum(total - lost, 0.0)), products.dtype)
    return np.squeeze(result)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    result = covariance / spread[:, None] / spread
    # Rounding may carry a coefficient just past 1.
    exact = result.value
    result.real[...] = np.clip(result.real, -1, 1)
    if result.dtype.kind == "c":
        result.imag[...] = np.clip(result.imag, -1, 1)
    result.write(differentiated_as(result.value, lambda: exact))
    return result
