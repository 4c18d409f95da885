"""Conversions and checks that the functions share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# An array, or as in NumPy a scalar where there are no axes. NumPy's stubs make that `Any` too.
Array = Any


def floats(x: ArrayLike) -> Array:
    """`x` as an array of floats. Integers would wrap around when subtracted."""
    array = np.asarray(x)
    return array.astype(np.float64) if array.dtype.kind in "biu" else array


def per_channel(values: ArrayLike, channels: int, name: str) -> Array:
    array = np.asarray(values)
    if array.shape != (channels,):
        raise ValueError(f"`{name}` must have shape ({channels},), not {array.shape}")
    return array


def indexes(values: ArrayLike, count: int, name: str) -> Array:
    """Integers from 0 to `count - 1`. Indexing would let a negative one count from the end."""
    array = np.asarray(values)
    if array.dtype.kind not in "iu":
        raise TypeError(f"`{name}` must be integers, not {array.dtype}")
    if np.any((array < 0) | (array >= count)):
        raise IndexError(f"`{name}` must be from 0 to {count - 1}")
    return array
