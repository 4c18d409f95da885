"""Elementwise activations. None overflows, and at a kink each has the slope that PyTorch gives."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from numfuse.api.custom import custom_jvp
from numfuse.nn._arguments import Array, floats


@custom_jvp
def _rectified(x: Array) -> Array:
    return np.maximum(x, 0)


@_rectified.defjvp
def _rectified_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope is read from the result, so that a backward pass need not keep the input too.
    result = _rectified(primals[0])
    return result, np.where(result <= 0, 0, tangents[0])[()]


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, with slope 0 at 0."""
    return _rectified(np.asarray(x))


def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`."""
    x = np.asarray(x)
    return np.where(x >= 6, 6, relu(x))[()]


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Array:
    """`x` above 0, and `negative_slope * x` below."""
    values = floats(x)
    return np.where(values > 0, values, float(negative_slope) * values)[()]


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    values = floats(x)
    below = float(alpha) * np.expm1(np.where(values > 0, 0, values))
    return np.where(values > 0, values, below)[()]


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return np.tanh(floats(x))


def _decay(x: Array) -> Array:
    """`exp(-abs(x))`, with the slope at 0 that the formulas for positive `x` need."""
    return np.exp(np.where(x < 0, x, -x))


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    values = floats(x)
    decay = _decay(values)
    return np.where(values < 0, decay, 1) / (1 + decay)


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`."""
    values = floats(x)
    return np.where(values < 0, 0, values) + np.log1p(_decay(values))


def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`."""
    return -softplus(-floats(x))


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also called swish."""
    values = floats(x)
    return values * sigmoid(values)


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the normal distribution function, or as in JAX by default its `tanh` form."""
    values = floats(x)
    if approximate:
        inner = math.sqrt(2 / math.pi) * (values + 0.044715 * (values * values * values))
        # This is `(1 + tanh(inner)) / 2`, with one exponential for both the value and its slope.
        return values * sigmoid(2 * inner)
    from scipy.special import erfc  # SciPy is slow to import.

    return 0.5 * values * erfc(values * -math.sqrt(0.5)).astype(values.dtype)
