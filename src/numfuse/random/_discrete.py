"""Distributions over bools and integers, and samples from arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from numfuse.random._continuous import gumbel, unit
from numfuse.random._keys import Array, Key, Shape, as_shape, bits, fold_in, shape_for, split

_SPARSE = 16  # With this many items for each pick, few picks are repeats.


def _precision(array: Any) -> Any:
    """The type of the draws to compare with `array`. A Python float asks for no more than 32."""
    return np.float64 if np.result_type(array, np.float32) == np.float64 else np.float32


def bernoulli(key: Key, p: ArrayLike = 0.5, shape: Shape | None = None) -> Array:
    """Bools, true with probability `p`."""
    p = p if isinstance(p, int | float) else np.asarray(p)
    return unit(key, shape_for(shape, p), _precision(p)) < p


def rademacher(key: Key, shape: Shape = (), dtype: DTypeLike = np.int32) -> Array:
    """-1 or 1, with equal probability."""
    if np.dtype(dtype).kind not in "if":
        raise TypeError(f"`dtype` must be a signed integer or float type, not {np.dtype(dtype)}")
    return bernoulli(key, 0.5, shape).astype(dtype) * 2 - 1


def randint(
    key: Key, shape: Shape, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike = np.int32
) -> Array:
    """Integers, uniform over [minval, maxval)."""
    dtype, low, high = np.dtype(dtype), np.asarray(minval), np.asarray(maxval)
    if dtype.kind not in "iu" or low.dtype.kind not in "iu" or high.dtype.kind not in "iu":
        raise TypeError("`dtype`, `minval` and `maxval` must all be integers")
    if np.any(low >= high):
        raise ValueError("`minval` must be less than `maxval`")
    limits = np.iinfo(dtype.name)
    if np.any(low < limits.min) or np.any(high - 1 > limits.max):
        raise ValueError(f"the range from `minval` to `maxval` does not fit in {dtype}")
    draws = bits(key, shape_for(shape, low, high), np.uint64)
    start = low.astype(np.uint64)
    span = np.subtract(high.astype(np.uint64), start)
    if dtype.itemsize == 8:
        # 32 more bits keep the bias below 2**-32, however wide the span.
        extra = bits(split(key)[1], draws.shape, np.uint32).astype(np.uint64)
        offsets = _scaled(draws, span, _scaled(extra << 32, span, 0))
    else:
        offsets = _scaled(draws, span, 0)
    return np.add(start, offsets).astype(dtype)


def _scaled(fraction: Any, span: Any, carry: Any) -> Any:
    """`(fraction * span + carry) >> 64`, in halves so that nothing overflows."""
    mask = 0xFFFFFFFF
    lowest = (fraction & mask) * (span & mask) + (carry & mask)
    middle = (fraction >> 32) * (span & mask) + (lowest >> 32) + (carry >> 32)
    upper = (fraction & mask) * (span >> 32) + (middle & mask)
    return (fraction >> 32) * (span >> 32) + (middle >> 32) + (upper >> 32)


def categorical(key: Key, logits: ArrayLike, axis: int = -1, shape: Shape | None = None) -> Array:
    """Indexes along `axis`, drawn with the probabilities `softmax(logits, axis)`."""
    logits = np.moveaxis(np.asarray(logits), axis, -1)
    if not logits.shape[-1]:
        raise ValueError("`logits` has no categories to choose from")
    sizes = shape_for(shape, logits[..., 0])
    if math.prod(sizes) <= math.prod(logits.shape[:-1]):
        return np.argmax(logits + gumbel(key, (*sizes, logits.shape[-1]), _precision(logits)), -1)
    # Draws that share their logits share one pass over them.
    scores = logits.astype(np.float64)
    top = np.max(scores, -1, keepdims=True)
    is_top = scores == top  # It may be infinite.
    totals = np.cumsum(np.exp(np.where(is_top, 0, scores) - np.where(is_top, 0, top)), -1)
    return _first_reaching(totals, totals[..., -1] * (1 - unit(key, sizes, np.float64)))


def _first_reaching(totals: Array, levels: Array) -> Array:
    """For each level, where its row of running totals first gets that high. The rows broadcast."""
    size = totals.shape[-1]
    if totals.ndim == 1:
        return np.minimum(np.searchsorted(totals, levels), size - 1)
    starts = np.arange(0, totals.size, size).reshape(totals.shape[:-1])
    flat, found, span = totals.ravel(), np.zeros(levels.shape, np.intp), size
    while span > 1:
        half = span // 2
        found += half * (flat[starts + found + (half - 1)] < levels)
        span -= half
    return found


def _population(items: Any, name: str) -> Array:
    if np.ndim(items):
        return np.asarray(items)
    if np.asarray(items).dtype.kind not in "iu":
        raise TypeError(f"`{name}` must be an array or an integer")
    if items < 0:
        raise ValueError(f"`{name}` must not be negative")
    return np.arange(int(items))


def permutation(key: Key, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """A copy of `x` shuffled along `axis`, or for an integer, a shuffled `np.arange(x)`.

    With `independent`, each line along the axis gets its own order.
    """
    x = _population(x, "x")
    # With 64 bits to sort by, ties are too rare to bias the order.
    if independent:
        return np.take_along_axis(x, np.argsort(bits(key, x.shape, np.uint64), axis), axis)
    return np.take(x, np.argsort(bits(key, np.size(x, axis), np.uint64)), axis)


def choice(
    key: Key,
    a: ArrayLike,
    shape: Shape = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """A sample of `a` along `axis`, or of `np.arange(a)`, in proportion to the weights `p`."""
    a, sizes = _population(a, "a"), as_shape(shape)
    size, count = np.size(a, axis), math.prod(sizes)
    if count and not size:
        raise ValueError("cannot choose from an empty `a`")
    if not replace and count > size:
        raise ValueError(f"cannot choose {count} of {size} items without replacement")
    if p is not None:
        chosen = _weighted(key, np.asarray(p, np.float64), size, count, replace)
    elif replace:
        chosen = randint(key, count, 0, max(size, 1), np.int64)
    elif count * _SPARSE <= size:
        chosen = _distinct(key, size, count)
    else:
        chosen = permutation(key, size)[:count]
    return np.take(a, chosen.reshape(sizes), axis)


def _distinct(key: Key, size: int, count: int) -> Array:
    """Redraws each pick that repeats an earlier one. That favours no item, so it is uniform."""
    picks, is_repeat, attempt = np.zeros(count, np.int64), np.ones(count, np.bool_), 0
    while np.any(is_repeat):
        fresh = randint(fold_in(key, attempt), count, 0, max(size, 1), np.int64)
        picks = np.where(is_repeat, fresh, picks)
        order = np.argsort(picks, kind="stable")
        is_repeat[order] = np.diff(picks[order], prepend=-1) == 0
        attempt += 1
    return picks


def _weighted(key: Key, weights: Array, size: int, count: int, replace: bool) -> Array:
    if weights.shape != (size,):
        raise ValueError(f"`p` must have shape ({size},), not {weights.shape}")
    if not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError("the weights `p` must be finite and not negative")
    if np.count_nonzero(weights) < (1 if replace else count):
        raise ValueError("too few of the weights `p` are above zero")
    if replace:
        totals = np.cumsum(weights)
        return np.searchsorted(totals, totals[-1] * (1 - unit(key, count, np.float64)))
    scores = np.log(np.where(weights > 0, weights, 1)) + gumbel(key, size, np.float64)
    return np.argsort(np.where(weights > 0, -scores, np.inf))[:count]
