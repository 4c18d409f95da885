"""Calls of `scipy.signal`, `ndimage`, `fft` and `spatial`."""

import numpy as np
from scipy import fft, ndimage


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def calls(large):
    x = noise(2**20 if large else 64)
    yield "fft.rfft", lambda x: fft.rfft(x), (x,)
    yield "ndimage.correlate1d", lambda x, w: ndimage.correlate1d(x, w), (x, noise(5))
