"""`as_low_level_callable`, as each of SciPy's callers uses it."""

import gc
import math

import numpy as np
import pytest
from scipy import LowLevelCallable, integrate, ndimage, special, stats

import numfuse as nf

IMAGE = np.random.default_rng(0).standard_normal((6, 7))


def low_level(function, *examples, **options):
    made = nf.jit(function, **options).lower(*examples).as_low_level_callable()
    gc.collect()
    assert isinstance(made, LowLevelCallable)
    return made


def test_integrands():
    def wave(x):
        return special.j0(x) * stats.norm.pdf(x) if x > 0 else 0

    def surface(x, y, scale):
        return scale * math.exp(-x * y)

    assert integrate.quad(low_level(wave, 0.0), -1, 3)[0] == pytest.approx(
        integrate.quad(wave, -1, 3)[0], rel=1e-13
    )
    fast = low_level(surface, 0.0, 0.0, 0.0)
    got, want = (integrate.nquad(f, [(0, 1), (0, 2)], args=(3,))[0] for f in (fast, surface))
    assert got == pytest.approx(want, rel=1e-13)
    with pytest.raises(SystemError) as caught:
        integrate.quad(fast, 0, 1, args=(1,))
    assert "compiled for 3 numbers" in str(caught.value.__cause__)


def test_filters_and_their_errors():
    def spread(window):
        window.sort()
        if window[0] < -9:
            raise KeyError("too low")
        return window[-2] - window[1]

    fixed = low_level(spread, np.zeros(9))
    free = low_level(spread, np.zeros(9), dynamic_axes={"window": {0: "n"}})
    for fast, size in ((fixed, 3), (free, 2), (free, 5)):
        got, want = (ndimage.generic_filter(IMAGE, f, size) for f in (fast, spread))
        np.testing.assert_array_equal(got, want)
    with pytest.raises(ValueError, match="compiled for 9 elements"):
        ndimage.generic_filter(IMAGE, fixed, 2)
    with pytest.raises(KeyError, match="too low"):
        ndimage.generic_filter(IMAGE - 9, fixed, 3)


def test_lines_and_coordinates():
    def difference(line, out):
        out[:] = line[2:] - line[:-2]

    def shear(position):
        return position[0] + 0.3 * position[1], position[1]

    fast = low_level(difference, np.zeros(9), np.zeros(7))
    got, want = (ndimage.generic_filter1d(IMAGE, f, 3) for f in (fast, difference))
    np.testing.assert_array_equal(got, want)
    got, want = (ndimage.geometric_transform(IMAGE, f) for f in (low_level(shear, (0, 0)), shear))
    np.testing.assert_array_equal(got, want)


def test_other_signatures_are_refused():
    with pytest.raises(nf.CaptureError, match="no low-level callback"):
        low_level(lambda x: 2 * x, np.zeros(3))
