"""Keys and raw bits, from the Threefry-2x32 generator of Salmon, Moraes, Dror and Shaw (2011)."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = Any  # As in NumPy, a scalar where the shape is `()`.
Key = NDArray[np.uint32]
Shape = int | Sequence[int]

_EVEN, _ODD = (13, 15, 26, 6), (17, 29, 16, 24)  # The rotations in a group of four rounds.
_PARITY = 0x1BD11BDA


def threefry(key: Key, high: Any, low: Any) -> tuple[Array, Array]:
    """Encrypt counters, given as their two words, in 20 rounds."""
    if not isinstance(key, np.ndarray) or key.dtype != np.uint32:
        raise TypeError("expected a key, from `nf.random.key(seed)` or `nf.random.split(key)`")
    if key.shape != (2,):
        raise ValueError(
            f"expected one key, of shape (2,), but got shape {key.shape}: "
            "index the keys, or map over them with `nf.vmap`"
        )
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    # These are ufunc calls because the `+` of two NumPy scalars warns when it wraps around.
    first, second = np.add(high, words[0]), np.add(low, words[1])
    for group, rotations in ((1, _EVEN), (2, _ODD), (3, _EVEN), (4, _ODD), (5, _EVEN)):
        for distance in rotations:
            first = np.add(first, second)
            second = ((second << distance) | (second >> (32 - distance))) ^ first
        first = np.add(first, words[group % 3])
        second = np.add(second, np.add(words[(group + 1) % 3], group))
    return first, second


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes: Any = shape if isinstance(shape, Sequence | np.ndarray) else (shape,)
    return tuple(operator.index(size) for size in sizes)


def shape_for(shape: Shape | None, *parameters: Any) -> tuple[int, ...]:
    """The shape to draw. Were parameters to enlarge it, elements would share their bits."""
    shapes = [np.shape(parameter) for parameter in parameters]
    if shape is None:
        return np.broadcast_shapes(*shapes)
    sizes = as_shape(shape)
    for own in shapes:
        if own and np.broadcast_shapes(own, sizes) != sizes:
            raise ValueError(f"a parameter of shape {own} does not broadcast to shape {sizes}")
    return sizes


def _words(key: Key, shape: Shape) -> tuple[Array, Array]:
    """The 64 bits at each position of an array."""
    sizes = as_shape(shape)
    for size in sizes:
        if size < 0:
            raise ValueError(f"shape {sizes} has a negative size")
    count = math.prod(sizes)
    if count > 2**32:
        raise ValueError(f"one key gives at most 2**32 values, not {count}: split it")
    # Counting axis by axis, and not with a reshape, keeps the loops in the shape of their user's.
    position: Array = np.uint32(0)
    for size in sizes:
        position = position[..., None] * np.uint32(size % 2**32) + np.arange(size, dtype=np.uint32)
    return threefry(key, np.uint32(0), position)


def _integer(value: Any, name: str) -> Any:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"`{name}` must be a single integer of at most 64 bits")
    return np.asarray(value).astype(np.uint64)


def key(seed: int) -> Key:
    """The key for an integer seed: a `uint32` array of shape `(2,)`."""
    whole = _integer(seed, "seed")
    return np.stack([whole >> 32, whole]).astype(np.uint32)


def split(key: Key, num: Shape = 2) -> Key:
    """Independent new keys, as an array of shape `(num, 2)`. Do not draw from `key` as well."""
    return np.stack(_words(key, num), axis=-1)


def fold_in(key: Key, data: int) -> Key:
    """A new key for each value of the integer `data`, such as a step count."""
    whole = _integer(data, "data")
    return np.stack(threefry(key, (whole >> 32).astype(np.uint32), whole.astype(np.uint32)))


def bits(key: Key, shape: Shape = (), dtype: DTypeLike = np.uint32) -> Array:
    """Unsigned integers, uniform over the whole range of `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind != "u":
        raise TypeError(f"`dtype` must be an unsigned integer type, not {dtype}")
    first, second = _words(key, shape)
    if dtype.itemsize == 8:
        return (first.astype(dtype) << 32) | second.astype(dtype)
    return (first ^ second).astype(dtype, copy=False)
