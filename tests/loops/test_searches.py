"""`any`, `all` and `argmax` of bools stop at the first hit, and still give NumPy's answer."""

import numpy as np
import pytest
from harness import agree

import numfuse as nf


def searches(a, b, c, d):
    return np.argmax(a > 0), np.argmin(b <= 0), (c > 0).any(), (d[:, 1:] <= 0).all()


def by_rows(a, b):
    return np.argmax(a > 0, axis=1), (b <= 0).all(axis=1)


@pytest.mark.parametrize("dynamic_axes", [None, {name: {0: "n"} for name in "abcd"}])
def test_a_long_search_runs_in_rounds(dynamic_axes):
    fast = nf.jit(searches, strict=True, dynamic_axes=dynamic_axes)
    for hits in [], [0], [501, 90_001], [8191], [8192], [40_961, 40_962], [199_999]:
        x = np.zeros((2000, 100))
        x.flat[hits] = 1
        arguments = x, x.copy(), x.copy(), x.copy()
        agree(fast, searches, *arguments)
    assert fast.lower(*arguments).as_text("loops").count("repeat") == 4
    if dynamic_axes:
        agree(fast, searches, *(x[:0] for x in arguments))
        agree(fast, searches, *(x[-1:] for x in arguments))


def test_each_row_stops_by_itself():
    x = np.zeros((5, 9001))
    x[1, 0] = x[2, 4100] = x[2, 4097] = x[2, 8000] = x[3, -1] = 1
    agree(nf.jit(by_rows, strict=True), by_rows, x, x.copy())
