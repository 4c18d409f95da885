"""What differs between releases of Python. Each test compares with the one that runs it."""

import functools
import heapq
import itertools
import math
import operator
import pickle
import sys
from fractions import Fraction

import numpy as np
import pytest
from harness import check

import numfuse as nf

since_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="new in Python 3.14")
REALS = [0.0, -0.0, 0.1, -2.5, 1e308, math.inf, -math.inf, math.nan]
COMPLEXES = list(itertools.starmap(complex, itertools.product(REALS, REALS)))
CANCELLING = np.array([1e100, 1.0, -1e100, *[0.1] * 37])
X = np.array([1.0, 2.0, 4.0])


def outcome(function, *args):
    """Its `repr` has every bit but a NaN's, and the type."""
    try:
        with np.errstate(all="ignore"):
            return repr(function(*args))
    except ArithmeticError as error:
        return type(error)


def assert_identical(function, cases, strict=True):
    fast = nf.jit(function, strict=strict)
    for args in cases:
        assert outcome(fast, *args) == outcome(function, *args), args


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_complex_arithmetic(function):
    for operands in [(COMPLEXES, COMPLEXES), (REALS, COMPLEXES), (COMPLEXES, [*REALS, 3])]:
        assert_identical(lambda a, b: function(a, b), itertools.product(*operands))


@pytest.mark.parametrize("exponent", [1, 2, 5, -2])
def test_whole_powers_of_complex_numbers(exponent):
    def power(z):
        try:
            return z**exponent
        except OverflowError:
            return -1j

    assert_identical(power, [(z,) for z in COMPLEXES])


def test_slopes_pass_through_complex_arithmetic_and_sums():
    def function(a):
        return sum([((a + 1j) ** 2 * (2 - a * 1j) / (a - 3j)).real] * 3 + [(a / (a + 2j)).imag])

    slope = (function(0.3 + 1e-6) - function(0.3 - 1e-6)) / 2e-6
    assert nf.grad(function)(0.3) == pytest.approx(slope, rel=1e-8)


@pytest.mark.parametrize(
    "items",
    [
        (0, *[0.1] * 10),
        (0, 1e100, 1.0, -1e100),
        (0, 1e100, 1, -1e100),
        (2**53, 1, 1.0, 1.0),
        (True, 1e100, 1.0, -1e100),
        (-0.0, -0.0),
        (0, 1e308, 1e308, 1.0),
        (0, 1e100, 1.0, -1e100, np.float64(1e100), 1.0, -1e100),
        (0, 1e100, 1.0, -1e100, 1e16j, 1j, 1e16, np.float64(1), -1e16j, -1e16),
    ],
    ids=str,
)
def test_a_short_sum(items):
    assert_identical(lambda start, *rest: sum(rest, start), [items])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x.tolist()),
        lambda x: sum(float(v) for v in x if v),
        lambda x: sum(v for v in x),
        lambda x: sum(map(float, x), np.float64(1)),
        lambda x: sum(complex(v, -v) for v in x),
        lambda x: sum(x, 1j),
    ],
)
def test_a_long_sum(function):
    assert_identical(function, [(CANCELLING,)])


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_a_sum_of_what_only_python_has():
    def unknown(item):
        return pickle.loads(pickle.dumps(item))

    for function in [
        lambda x: sum(unknown(float(v)) for v in x),
        lambda x: sum([float(x[0]), float(x[1]), unknown(float(x[2]))]),
        lambda x: sum([Fraction(0), *x[:3].tolist()]),
        lambda x: sum([unknown(Fraction(0)), *x[:3].tolist()]),
    ]:
        assert_identical(function, [(CANCELLING,)], strict=False)


@since_314
def test_placeholders():
    gap = functools.Placeholder
    less_one = functools.partial(np.subtract, gap, 1.0)
    check(lambda x: less_one(x), X)
    check(less_one, X)
    check(lambda x: functools.partial(lambda a, b, c, d: a - b * c / d, gap, gap, x)(1, 2, 3), X)
    check(lambda x: functools.partial(np.subtract, functools.Placeholder, x)(), X)


@since_314
@pytest.mark.parametrize("size", [3, 40])
def test_new_keywords(size):
    x = np.arange(float(size))
    check(lambda x: functools.reduce(operator.add, x, initial=2), x)
    for other in (x + 1, x[1:]):
        check(lambda x, y: sum(map(operator.mul, x, y, strict=True)), x, other)


@since_314
def test_max_heaps():
    def function(x):
        heap = x.tolist()
        heapq.heapify_max(heap)
        heapq.heappush_max(heap, 3.0)
        return heapq.heappop_max(heap), heap

    check(function, X, strict=False)
