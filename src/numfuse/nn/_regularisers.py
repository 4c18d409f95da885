"""Normalisation and dropout."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from numfuse import random
from numfuse.nn._arguments import Array, floats, per_channel


def _with_channels(x: ArrayLike) -> Array:
    values = floats(x)
    if not values.ndim:
        raise ValueError("`x` needs a last axis, of channels or features")
    return values


def _inverse_deviation(variance: Array, eps: float) -> Array:
    """Taken once for each row or channel, so that elements need only be multiplied."""
    if eps < 0:
        raise ValueError(f"`eps` must not be negative, but is {eps}")
    return 1 / np.sqrt(variance + eps)


def _affine(x: Array, weight: ArrayLike | None, bias: ArrayLike | None) -> Array:
    if weight is not None:
        x = x * per_channel(weight, x.shape[-1], "weight")
    return x if bias is None else x + per_channel(bias, x.shape[-1], "bias")


def _mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    """In at least float32, since the squares of ordinary activations overflow float16."""
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return np.mean(wide * wide, axes)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-5) -> Array:
    """Scales each row, along the last axis, to a root mean square of 1, and then by `weight`."""
    values = _with_channels(x)
    factor = _inverse_deviation(_mean_square(values, (-1,)), eps).astype(values.dtype)
    return _affine(values * factor[..., None], weight, None)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """Gives each row, along the last axis, mean 0 and variance 1. Then `* weight + bias`."""
    values = _with_channels(x)
    return _affine(rms_norm(values - np.mean(values, -1, keepdims=True), eps=eps), weight, bias)


def batch_statistics(x: ArrayLike) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel, over all the other axes."""
    values = floats(x)
    if values.ndim < 2:
        raise ValueError(f"`x` needs a batch axis and a channel axis, but has shape {values.shape}")
    axes = tuple(range(values.ndim - 1))
    mean = np.mean(values, axes)
    return mean, _mean_square(values - mean, axes)


def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, for each channel.

    `mean` and `variance` default to `batch_statistics(x)`, as in training.
    """
    values = _with_channels(x)
    if mean is None and variance is None:
        mean, variance = batch_statistics(values)
    if mean is None or variance is None:
        raise ValueError("pass both `mean` and `variance`, or neither")
    centred = values - per_channel(mean, values.shape[-1], "mean")
    factor = _inverse_deviation(per_channel(variance, values.shape[-1], "variance"), eps)
    return _affine(centred, _affine(factor.astype(centred.dtype), weight, None), bias)


def dropout(key: Array, x: ArrayLike, rate: float = 0.5) -> Array:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean."""
    if not 0 <= rate <= 1:
        raise ValueError(f"`rate` must be from 0 to 1, not {rate}")
    values, share = floats(x), float(1 - rate)
    factor = 1 / share if share else 0.0
    return np.where(random.bernoulli(key, share, values.shape), values * factor, 0)[()]
