"""Distributions that redraw each element until it has been accepted once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from numfuse.api.custom import custom_jvp
from numfuse.api.gradients import jvp
from numfuse.random._continuous import exponential, float_type, normal, unit
from numfuse.random._keys import Array, Key, Shape, fold_in, shape_for, split

_LARGEST_RATE = 1e9  # Counts then fit in int32, and rounding barely moves the acceptance test.
_SMALL_RATE = 10
_LEAST_BATCH, _BATCHES = 4096, 16
_MOST_FEW = 56  # At a small rate, more events are far rarer than one uniform draw can tell.
# Maps a key and an array of parameters to candidates, and which of them it accepts.
_Proposal = Callable[[Key, Array], tuple[Array, Array]]


def _first_accepted(propose: _Proposal, key: Key, parameter: Array) -> Array:
    """A batch of elements is drawn at a time. One that is accepted gives its place to the next.

    So little is drawn in vain, and the batch has a fixed size, which every transform can take.
    """
    size, parameters = parameter.size, parameter.ravel()
    waiting = min(size, max(_LEAST_BATCH, size // _BATCHES))  # The first that has had no place.
    draws, batch, attempt = np.zeros(size + 1), np.arange(waiting), 0
    while np.any(batch < size):
        own = parameters[np.minimum(batch, size - 1)]
        candidates, is_accepted = propose(fold_in(key, attempt), own)
        draws[np.minimum(batch, size)] = candidates
        ranks = np.cumsum(is_accepted)
        batch = np.where(is_accepted, waiting - 1 + ranks, batch)
        waiting, attempt = waiting + int(ranks[-1]), attempt + 1
    return draws[:size].reshape(parameter.shape)


def _concentration(values: ArrayLike, name: str) -> Array:
    array = np.asarray(values, np.float64)
    if not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"`{name}` must be positive and finite")
    return array


@custom_jvp
def _log_gamma(key: Key, a: Array) -> Array:
    """Marsaglia and Tsang's method (2000). For a small `a`, only the logarithm is in range."""
    centre = np.where(a < 1, a + 1, a) - 1 / 3

    def propose(key: Key, centre: Array) -> tuple[Array, Array]:
        keys = split(key)
        noise = normal(keys[0], centre.shape, np.float64)
        root = 1 + noise / np.sqrt(9 * centre)
        logarithm = 3 * np.log(np.where(root > 0, root, 1))
        limit = noise * noise / 2 + centre * (logarithm - np.expm1(logarithm))
        return logarithm, (root > 0) & (-exponential(keys[1], centre.shape, np.float64) <= limit)

    keys = split(key)
    shrinking = np.where(a < 1, exponential(keys[1], a.shape, np.float64) / a, 0)
    return _first_accepted(propose, keys[0], centre) + np.log(centre) - shrinking


@_log_gamma.defjvp
def _log_gamma_jvp(primals: Any, tangents: Any) -> Any:
    """The draw moves so as to keep its quantile. Following the accepted candidate would be biased.

    This differentiates the power series of the distribution function, term by term.
    """
    from scipy.special import gammaln  # SciPy is slow to import.

    key, a = primals
    logarithm = _log_gamma(key, a)
    draw, digamma = np.exp(logarithm), jvp(lambda x: gammaln(x), (a + 1,), (np.ones_like(a),))[1]
    term, gap, slope, count = 1 / a, digamma - logarithm, np.zeros_like(a)[()], 0
    while np.any(term * a > 1e-17):
        count += 1
        slope = slope + term * gap
        term, gap = term * draw / (a + count), gap + 1 / (a + count)
    return logarithm, slope * tangents[1]


def gamma(
    key: Key, a: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = np.float32
) -> Array:
    """The gamma distribution, with mean and variance `a`."""
    spread = np.broadcast_to(_concentration(a, "a"), shape_for(shape, a))
    return np.exp(_log_gamma(key, spread)).astype(float_type(dtype))


def dirichlet(
    key: Key, alpha: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = np.float32
) -> Array:
    """Vectors that sum to 1, of shape `(*shape, n)` for an `alpha` of shape `(..., n)`."""
    weights = _concentration(alpha, "alpha")
    if not weights.ndim or not weights.shape[-1]:
        raise ValueError(f"`alpha` needs a last axis of categories, but has shape {weights.shape}")
    sizes = (*shape_for(shape, weights[..., 0]), weights.shape[-1])
    logarithms = _log_gamma(key, np.broadcast_to(weights, sizes))
    parts = np.exp(logarithms - np.max(logarithms, -1, keepdims=True))
    return (parts / np.sum(parts, -1, keepdims=True)).astype(float_type(dtype))


def beta(
    key: Key, a: ArrayLike, b: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = np.float32
) -> Array:
    """The beta distribution, with mean `a / (a + b)`."""
    pair = np.broadcast_arrays(_concentration(a, "a"), _concentration(b, "b"))
    return dirichlet(key, np.stack(pair, axis=-1), shape, dtype)[..., 0].copy()[()]


def _few_events(key: Key, rate: Array) -> Array:
    """Take the probability of each count in turn from one uniform draw, until none is left."""
    mass, counts, count = np.exp(-rate), np.zeros(rate.shape), 0
    left = unit(key, rate.shape, np.float64) - mass
    while count < _MOST_FEW and np.any(left >= 0):
        for step in (1, 2, 3, 4, 5, 6, 7, 8):  # These share one pass over the arrays.
            counts = counts + (left >= 0)
            mass = mass * (rate * (1 / (count + step)))
            left = left - mass
        count += 8
    return counts


def _many_events(key: Key, rate: Array) -> Array:
    """Hörmann's transformed rejection (1993), which holds from a rate of 10."""
    from scipy.special import gammaln  # SciPy is slow to import.

    def propose(key: Key, rate: Array) -> tuple[Array, Array]:
        width = 0.931 + 2.53 * np.sqrt(rate)
        flare, height = 0.02483 * width - 0.059, 1.1239 + 1.1328 / (width - 3.4)
        keys = split(key)
        offset = unit(keys[0], rate.shape, np.float64) - 0.5
        margin = np.maximum(0.5 - np.abs(offset), 1e-100)
        counts = np.floor((2 * flare / margin + width) * offset + rate + 0.43)
        hat = np.log(height / (flare / (margin * margin) + width))
        level = hat - exponential(keys[1], rate.shape, np.float64)
        density = counts * np.log(rate) - rate - gammaln(np.maximum(counts, 0) + 1)
        return counts, (counts >= 0) & (level <= density)

    return _first_accepted(propose, key, rate)


def poisson(
    key: Key, lam: ArrayLike, shape: Shape | None = None, dtype: DTypeLike = np.int32
) -> Array:
    """Counts of events, with mean `lam`."""
    if np.dtype(dtype) not in (np.int32, np.int64):
        raise TypeError(f"`dtype` must be int32 or int64, not {np.dtype(dtype)}")
    rate = np.broadcast_to(np.asarray(lam, np.float64), shape_for(shape, lam))
    if not np.all((rate >= 0) & (rate <= _LARGEST_RATE)):
        raise ValueError(f"`lam` must be from 0 to {_LARGEST_RATE:.0e}")
    is_small: Array = rate < _SMALL_RATE
    keys = split(key)
    counts: Array = np.zeros(rate.shape)
    if np.any(is_small):
        counts[...] = _few_events(keys[0], np.where(is_small, rate, 0))
    if not np.all(is_small):
        counts[...] = np.where(
            is_small, counts, _many_events(keys[1], np.maximum(rate, _SMALL_RATE))
        )
    return counts.astype(dtype)[()]
