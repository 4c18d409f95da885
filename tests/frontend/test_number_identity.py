"""`is` and `in` see which object a Python float is."""

import math

import numpy as np
import pytest
from harness import assert_same

import numfuse as nf

MISSING = float("nan")
FILL = np.nan
FLOATS = [np.nan, MISSING, math.nan, float("nan"), 1.5, np.inf, float("inf"), np.nan]


def sentinels(x, fill):
    found = fill is np.nan, fill is not MISSING, fill is np.inf, fill + 0 is np.nan, x[0] is fill
    return found, fill in [1.5, np.nan], np.nan in (0.0, fill), [fill] == [MISSING]


@pytest.mark.parametrize("static", [(), ("fill",)])
def test_an_argument_is_told_from_an_equal_one(static):
    fast, x = nf.jit(sentinels, strict=True, static_argnames=static), np.array([np.nan])
    for fill in np.repeat(np.array(FLOATS, object), 5):  # Later calls are checked natively.
        assert_same(fast(x, fill), sentinels(x, fill))


def test_a_global_is_told_from_an_equal_one(monkeypatch):
    def f(x):
        return x * 2 if FILL is np.nan else x + (FILL in [math.nan])

    fast, x = nf.jit(f, strict=True), np.ones(2)
    for fill in np.repeat(np.array(FLOATS, object), 5):
        monkeypatch.setitem(globals(), "FILL", fill)
        assert_same(fast(x), f(x))


def test_two_arguments_and_small_ints():
    def f(a, b, values, count, zero=0):
        return a is b, a in values, values.count(np.nan), count is zero

    fast = nf.jit(f, strict=True)
    for args in [(np.nan, np.nan, [1.0, np.nan], 0), (MISSING, np.nan, [np.nan, np.nan], 3)]:
        assert_same(fast(*args), f(*args))


def test_an_identity_that_a_loop_has_lost_is_not_guessed():
    def f(x):
        found = np.nan
        for item in x:
            if item > 0:
                found = float(item) * 2
        return found is np.nan

    fast = nf.jit(f, strict=True)
    assert fast(np.ones(50)) is False
    with pytest.raises(nf.CaptureError, match="one object"):
        fast(np.zeros(50))
