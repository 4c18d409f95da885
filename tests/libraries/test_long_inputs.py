"""Functions that take another way to their answer when their inputs are long."""

import numpy as np
import pytest
from harness import check
from numeric_samples import sample

import numfuse as nf

MODES = ("full", "same", "valid")
RANDOM = np.random.default_rng(0)


def slid(a, v):
    return [function(a, v, mode) for function in (np.convolve, np.correlate) for mode in MODES]


@pytest.mark.parametrize("dtype", [float, complex, int, bool])
@pytest.mark.parametrize(("n", "m"), [(70, 70), (90, 41), (40, 91)])
def test_long_kernels(n, m, dtype):
    check(slid, sample(n, dtype=dtype), sample(m, dtype=dtype), backends=["reference"])


def test_long_kernels_keep_infinities_in_their_lags():
    a, v = sample(300), sample(140)
    a[0], v[-1] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        check(lambda a, v: (np.convolve(a, v), np.correlate(v, a, "same")), a, v)


def test_products_of_polynomials_of_any_degrees():
    a, v = sample(200), sample(150)
    for zeros in (0, 120, 199, 200):
        a[:zeros] = 0
        check(np.polymul, a, v, backends=["cpu" if zeros == 120 else "reference"])


def test_the_gradient_of_a_long_convolution():
    a, v, weights = sample(60), sample(45), sample(104)
    found = nf.grad(lambda a, v: np.convolve(a, v) @ weights, (0, 1))(a, v)
    np.testing.assert_allclose(found[0], np.correlate(weights, v), atol=1e-12)
    np.testing.assert_allclose(found[1], np.correlate(weights, a), atol=1e-12)


def distinct(a):
    return np.unique(a), np.unique(a, True, True, True), np.unique_inverse(a), np.unique_counts(a)


@pytest.mark.parametrize(
    "choices",
    [
        np.array([False, True]),
        np.arange(-128, 128, 3).astype(np.int8),
        np.array([7], np.uint16),
        np.array([-5, 0, 10**6], np.int32),
        np.array([-(2**63), 2**63 - 1]),
        np.array([-(2**63), 5 - 2**63]),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([2**63 - 2, 2**63 + 2], np.uint64),
        np.array([2**64 - 9, 2**64 - 1], np.uint64),
    ],
    ids=str,
)
def test_unique_integers(choices):
    check(distinct, RANDOM.choice(choices, (50, 60)), backends=["reference"], exact=True)


def test_unique_integers_of_a_run_time_count():
    def above(a, limit):
        return np.unique(a[a > limit], True, True, True)

    a = RANDOM.integers(-300, 300, 3000)
    a[0] = -(10**9)
    for limit in (-(10**10), -200, 300):
        check(above, a, limit, exact=True)


def popped(a, index):
    items = a.tolist()
    items.pop(index)
    return items


def replaced(a):
    items = a.tolist()
    items[3] = items[4]
    return items


def cleared_if(a):
    items = a.tolist()
    if a.sum() > -1e9:
        items.clear()
    return items


def listed_then_written(a):
    items = a.tolist()
    a += 1
    return items, items[:], items[1:], items[:-1], items[::-1], tuple(items)


@pytest.mark.parametrize("shape", [(300,), (300, 2), (70, 90)])
@pytest.mark.parametrize(
    "function",
    [
        *(lambda a: popped(a, 0), lambda a: popped(a, -1), lambda a: a.T.astype("f4").tolist()),
        *(replaced, cleared_if, listed_then_written),
    ],
)
def test_long_lists(function, shape):
    check(function, sample(*shape), backends=["reference"], exact=True)


def test_a_list_that_is_only_returned_needs_no_loop():
    fast = check(lambda a: a.tolist(), sample(300, 200), exact=True)
    assert "repeat" not in fast.lower(sample(300, 200)).as_text("loops")
