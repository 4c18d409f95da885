"""NumPy's functions that call the user's own."""

import numpy as np
import pytest
from harness import check
from numeric_samples import sample

import numfuse as nf

X, CUBE, VECTOR = sample(4, 5), sample(2, 3, 4), sample(9)


@np.vectorize
def collatz_steps(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def ramp(x, slope=1.0):
    return x * slope if x > 0 else 0.0


def vectorized(a, b):
    pair = np.vectorize(lambda x, y: (x + y, x > y))(a, b)
    narrow = np.vectorize(ramp, otypes=["f4"])(a, slope=b)
    lookup = np.vectorize(lambda x, table: x + table.sum(), excluded={1})(b, a)
    rows = np.vectorize(lambda u, v: (u * v, u.max()), signature="(n),(n)->(n),()")(a, b)
    return pair, narrow, lookup, rows, np.vectorize(ramp)(a[0, 0])


def from_python(a):
    smooth = np.frompyfunc(lambda old, new: 0.9 * old + 0.1 * new, 2, 1)
    running = smooth.accumulate(a, axis=1).astype(float), smooth.reduce(a).astype(float)
    return (
        running,
        smooth.reduce(a[0], initial=2.0),
        smooth(a, 1).astype("f4"),
        smooth.outer(a[0], a[1]).astype(float),
    )


def along_axes(a, kernel):
    spans = [np.apply_along_axis(lambda row: row.max() - row.min(), axis, a) for axis in (0, -1)]
    tables = np.apply_along_axis(lambda row: row[:, None] * row, 1, a)
    blurred = np.apply_along_axis(np.convolve, 2, a, kernel, mode="valid")
    return spans, tables, blurred, np.apply_along_axis(np.sum, 0, kernel)


def rows_are_views(a):
    def centre(row):
        row -= row.mean()
        return row[0]

    return np.apply_along_axis(centre, 1, a)


def pieces(x):
    return (
        np.piecewise(x, [x < 0, x > 1], [lambda v: -v, np.sqrt, 0.5]),
        np.piecewise(x, [x > 9], [lambda v, k: v - v.max() + k, lambda v, k: v * k], 2),
        np.piecewise(x[0], x[0] > 0, [1, 2]),
        np.select([x < 0, x < 1], [x * x, 3], default=-1),
        np.select([x > 0], [1]),
    )


def positive_part(x):
    if x < 0:
        return 0
    return x


def mixed_returns(a):
    """The dtype is that of the first result, so a negative first element truncates the rest."""
    return (
        np.vectorize(positive_part)(a),
        np.vectorize(positive_part, otypes=[float])(a),
        np.vectorize(lambda x: (positive_part(x), positive_part(-x)))(a),
        np.vectorize(lambda row: positive_part(row[0]), signature="(n)->()")(a[:, None]),
        np.apply_along_axis(lambda row: positive_part(row[0]), 1, a[:, None]),
    )


CASES = [
    ("an int comes first", mixed_returns, (np.array([-1.5, 2.5, -0.5]),)),
    ("a float comes first", mixed_returns, (np.array([1.5, -2.5, 0.5]),)),
    ("decorated", lambda n: collatz_steps(n), (np.arange(1, 13).reshape(3, 4),)),
    ("vectorize", vectorized, (X, X[1])),
    ("vectorize nothing", lambda a: np.vectorize(ramp)(a[a > 9]), (X,)),
    ("vectorize nothing with otypes", lambda a: np.vectorize(ramp, "d")(a[a > 9]), (X,)),
    ("frompyfunc", from_python, (X,)),
    ("apply_along_axis", along_axes, (CUBE, VECTOR[:2])),
    ("apply_along_axis writes", rows_are_views, (X,)),
    ("apply_along_axis of nothing", rows_are_views, (X[:0],)),
    ("apply_over_axes", lambda a: np.apply_over_axes(np.sum, a, [0, -1]), (CUBE,)),
    ("piecewise and select", pieces, (VECTOR,)),
    ("select needs bools", lambda x: np.select([x], [x]), (VECTOR,)),
]


@pytest.mark.parametrize(("name", "function", "args"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_numpy(name, function, args):
    check(function, *args)


def nothing_if_negative(x):
    if x < 0:
        return None
    return x


def test_a_result_that_may_be_no_number_is_refused():
    fast = nf.jit(lambda a: np.vectorize(nothing_if_negative)(a), strict=True)
    with pytest.raises(nf.CaptureError, match="vectorize"):
        fast(-abs(VECTOR))


def test_frompyfunc_says_that_its_results_vary():
    with pytest.raises(nf.CaptureError, match="vary in type"):
        nf.jit(lambda a: np.frompyfunc(positive_part, 1, 1)(a), strict=True)(VECTOR)


def test_the_loop_is_not_unrolled():
    fast = nf.jit(lambda a: np.apply_along_axis(np.sum, 1, np.vectorize(ramp)(a)))
    few, many = (fast.lower(np.ones((n, 3))).as_text("graph").count("\n") for n in (5, 5000))
    assert few == many


def test_an_object_array_can_be_returned():
    double = nf.jit(lambda a: np.frompyfunc(lambda x: 2 * x, 1, 1)(a))(VECTOR)
    assert double.dtype == object
    assert double.tolist() == (2 * VECTOR).tolist()
