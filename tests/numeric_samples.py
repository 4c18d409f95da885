"""Seeded inputs for the tables of arithmetic and statistics."""

import numpy as np

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan])


def sample(*shape, dtype=float, seed=0):
    """Small numbers of both signs."""
    random, kind = np.random.default_rng([seed, *shape]), np.dtype(dtype).kind
    if kind in "biu":
        low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 10)}[kind]
        return random.integers(low, high, shape).astype(dtype)
    real, imag = random.normal(size=(2, *shape))
    return np.array(real + 1j * imag if kind == "c" else real, dtype)


def with_nan(array):
    array = array.copy()
    array.flat[1::4] = np.nan
    return array
