"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numfuse.frontend.values.lowerings import implements
from numfuse.libraries.numpy.moments import squared_magnitude
from numfuse.libraries.numpy.operands import inexact, one_axis, some_axes, static
from numfuse.libraries.numpy.reductions import reduced


def _of_vectors(x: Any, ord: Any, axes: tuple[int, ...], keepdims: Any) -> Any:
    if ord is None or ord == 2:
        return np.sqrt(np.sum(squared_magnitude(x), axes, keepdims=keepdims))
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    size = abs(x)
    if ord == math.inf:
        return np.max(size, axes, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return np.min(size, axes, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axes, size.dtype, keepdims=keepdims)
    total = np.sum(size ** float(ord), axes, keepdims=keepdims)
    return total ** (1 / float(ord))


def _of_matrices(x: Any, ord: Any, rows: int, columns: int) -> Any:
    if ord in (2, -2, "nuc"):
        lengths = np.linalg.svd(np.moveaxis(x, (rows, columns), (-2, -1)), compute_uv=False)
        axis = -1
    elif ord in (1, -1, math.inf, -math.inf):
        summed, axis = (rows, columns) if ord in (1, -1) else (columns, rows)
        lengths, axis = np.sum(abs(x), summed), axis - (axis > summed)
    else:
        raise ValueError("Invalid norm order for matrices.")
    if ord == "nuc":
        return np.sum(lengths, axis)
    return np.max(lengths, axis, initial=0) if ord > 0 else np.min(lengths, axis)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = inexact(x), static(ord)
    axes = some_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _of_vectors(x, ord, axes, keepdims)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if ord in (None, "fro", "f"):
        return _of_vectors(x, None, axes, keepdims)
    rows, columns = axes if axis is None else (one_axis(item, x.ndim) for item in axis)
    return reduced(_of_matrices(x, ord, rows, columns).value, x, axes, keepdims)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x = inexact(x)
    return _of_vectors(x, static(ord), some_axes(axis, x.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)
