"""Distributions over floats, each a function of one uniform draw."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from numfuse.random._keys import Array, Key, Shape, bits, shape_for
from numfuse.random._quantile import normal_quantile


def float_type(dtype: DTypeLike) -> np.dtype[Any]:
    found = np.dtype(dtype)
    if found not in (np.float32, np.float64):
        raise TypeError(f"`dtype` must be float32 or float64, not {found}")
    return found


def unit(key: Key, shape: Shape, dtype: DTypeLike) -> Any:
    """Uniform over the multiples of the type's epsilon in [0, 1)."""
    dtype = float_type(dtype)
    if dtype == np.float32:
        return (bits(key, shape, np.uint32) >> 9).astype(np.int32).astype(dtype) * 2.0**-23
    return (bits(key, shape, np.uint64) >> 12).astype(np.int64).astype(dtype) * 2.0**-52


def _open_unit(key: Key, shape: Shape, dtype: DTypeLike) -> Any:
    """As `unit`, but never 0, so that its logarithm is finite."""
    draws = unit(key, shape, dtype)
    return np.maximum(draws, np.finfo(draws.dtype).tiny)


def _centred_unit(key: Key, shape: Shape, dtype: DTypeLike) -> Any:
    """Uniform over (-0.5, 0.5). Every step is exact."""
    draws = unit(key, shape, dtype)
    return draws - 0.5 + np.finfo(draws.dtype).eps / 4


def uniform(
    key: Key,
    shape: Shape = (),
    dtype: DTypeLike = np.float32,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Uniform over [minval, maxval). Rounding can reach `maxval` if `minval` is not 0."""
    draws = unit(key, shape_for(shape, minval, maxval), dtype)
    low, high = np.asarray(minval, dtype), np.asarray(maxval, dtype)
    return draws * (high - low) + low


def normal(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """Normal, with mean 0 and variance 1."""
    offset = _centred_unit(key, shape, dtype)
    return normal_quantile(offset, 0.5 - np.abs(offset))


def truncated_normal(
    key: Key,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: Shape | None = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """The standard normal distribution, restricted to the interval from `lower` to `upper`."""
    from scipy.special import ndtr  # SciPy is slow to import.

    low, high = np.asarray(lower, np.float64), np.asarray(upper, np.float64)
    if np.any(low >= high):
        raise ValueError("`lower` must be less than `upper`")
    share = _centred_unit(key, shape_for(shape, low, high), dtype).astype(np.float64) + 0.5
    # The mass on each side is found apart, since one minus the other is lost in a far tail.
    below = ndtr(low) * (1 - share) + ndtr(high) * share
    above = ndtr(-low) * (1 - share) + ndtr(-high) * share
    tail = np.maximum(np.minimum(below, above), np.finfo(np.float64).smallest_subnormal)
    return np.clip(normal_quantile((below - above) / 2, tail), low, high).astype(dtype)


def multivariate_normal(
    key: Key,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: Shape | None = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Normal vectors, of shape `(*shape, n)`. `cov` must be positive definite."""
    mean, cov = np.asarray(mean, float_type(dtype)), np.asarray(cov, dtype)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ValueError(
            f"`mean` and `cov` must have shapes (..., n) and (..., n, n), not {mean.shape} and "
            f"{cov.shape}"
        )
    sizes = (*shape_for(shape, mean[..., 0], cov[..., 0, 0]), mean.shape[-1])
    draws = normal(key, sizes, dtype)[..., None, :]
    return mean + (draws @ np.swapaxes(np.linalg.cholesky(cov), -1, -2))[..., 0, :]


def exponential(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """Exponential, with mean 1."""
    return -np.log1p(-unit(key, shape, dtype))


def gumbel(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """The standard Gumbel distribution."""
    return -np.log(-np.log(_open_unit(key, shape, dtype)))


def laplace(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """The standard Laplace distribution, with density `exp(-abs(x)) / 2`."""
    offset = _centred_unit(key, shape, dtype)
    return np.sign(offset) * np.log1p(-2 * np.abs(offset))


def logistic(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """The standard logistic distribution."""
    draws = _open_unit(key, shape, dtype)
    return np.log(draws) - np.log1p(-draws)


def cauchy(key: Key, shape: Shape = (), dtype: DTypeLike = np.float32) -> Array:
    """The standard Cauchy distribution."""
    draws = unit(key, shape, dtype)
    return np.tan(math.pi * (np.maximum(draws, np.finfo(draws.dtype).eps) - 0.5))
