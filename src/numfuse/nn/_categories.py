"""Functions over a set of alternatives: softmax, its logarithm, and attention."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from numfuse.api.markers import stop_gradient
from numfuse.nn._arguments import Array, floats

Axes = int | tuple[int, ...] | None


def _peak(x: Array, axis: Axes) -> Array:
    """A shift that keeps `exp` in range. It cancels, so no gradient need pass through it."""
    peak = np.max(stop_gradient(x), axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


def logsumexp(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x), axis))`, without overflow."""
    values = floats(x)
    peak = _peak(values, axis)
    with np.errstate(divide="ignore", over="ignore"):
        result = np.log(np.sum(np.exp(values - peak), axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, axis)[()]


def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    values = floats(x)
    terms = np.exp(values - _peak(values, axis))
    return terms / np.sum(terms, axis, keepdims=True)


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`log(softmax(x, axis))`, accurate for small probabilities too."""
    values = floats(x)
    shifted = values - _peak(values, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def one_hot(x: ArrayLike, num_classes: int, *, dtype: DTypeLike = np.float32) -> Array:
    """A new last axis that is 1 at index `x`. An index out of range gives all zeros."""
    x = np.asarray(x)
    if x.dtype.kind not in "biu":
        raise TypeError(f"`x` must be integers, not {x.dtype}")
    if num_classes < 0:
        raise ValueError(f"`num_classes` must not be negative, but is {num_classes}")
    return (x[..., None] == np.arange(num_classes)).astype(dtype)


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(query @ key.mT * scale + bias) @ value`, on arrays `(..., length, features)`.

    Heads are batch axes. `mask` and `bias` broadcast to `(..., queries, keys)`. A query sees the
    keys where `mask` is true, and with `causal` only those up to its own index. One that sees
    none gives zeros. `scale` defaults to `1 / sqrt(features)`.
    """
    queries, keys, values = floats(query), floats(key), floats(value)
    if (
        min(queries.ndim, keys.ndim, values.ndim) < 2
        or queries.shape[-1] != keys.shape[-1]
        or keys.shape[-2] != values.shape[-2]
    ):
        raise ValueError(
            "`query`, `key` and `value` must have shapes (..., n, d), (..., m, d) and (..., m, e), "
            f"not {queries.shape}, {keys.shape} and {values.shape}"
        )
    scale = 1 / math.sqrt(queries.shape[-1]) if scale is None else float(scale)
    scores = queries @ np.swapaxes(keys, -1, -2) * scale
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        if np.asarray(mask).dtype != np.bool_:
            raise TypeError("`mask` must be bools: pass numbers to add to the scores as `bias`")
        scores = np.where(mask, scores, -np.inf)
    if causal:
        is_seen = np.arange(keys.shape[-2]) <= np.arange(queries.shape[-2])[:, None]
        scores = np.where(is_seen, scores, -np.inf)
    terms = np.exp(scores - _peak(scores, -1))
    total = np.sum(terms, -1, keepdims=True)
    return terms @ values / np.where(total == 0, 1, total)
