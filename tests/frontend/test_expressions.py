"""Expressions that are compiled as statements: comprehensions in lambdas, and `:=` in a choice."""

import numpy as np
import pytest
from harness import agree

import numfuse as nf

SAMPLES = np.random.default_rng(0).normal(size=(2, 5000))  # Too long to unroll.


def with_defaults(x):
    above = [lambda k=k, *, scale=x[0]: scale * sum(v for v in x if v > k) for k in (0, 1)]
    return above[0](), above[1](scale=2), above[1](-1), above[0].__name__


def late_binding(x):
    count = lambda: len([v for v in x if v > limit])  # noqa: E731
    limit = 0.0
    first = count()
    limit = x[1]
    return first, count()


def as_a_key(x):
    return max([x[:2500], x[2500:]], key=lambda row: sum(1 for v in row if v > 0))


def in_a_loop(x):
    limit = 0.0
    while (lambda t: any(v > t for v in x))(limit):
        limit += 0.5
    return limit


def differentiated(x):
    slope = nf.grad(lambda y: sum(v * v for v in y if v > 0))(x)
    return slope


def assigned_if_reached(x):
    total, square = 0.0, -1.0
    for v in x:
        if v > 0 and (square := v * v) > 1:
            total += square
        total -= square / 8
    return total, square


def assigned_in_a_test(x):
    at = 0
    while at < len(x) and ((v := x[at]) < 2 or (v := v - 1) < 1.5):
        at += 1
    return at, v


def assigned_as_a_value(x):
    low = high = x[2]
    chosen = (low := x[0]) if x[0] < x[1] else (high := x[1])
    return chosen, x[0] > 0 and (low := low * 2), x[1] * 0 or (high := high + 1), low, high


def never_assigned(x):
    if x[0] > 100 and (v := x[1]) > 0:
        return v
    return v


def ranked(x):
    places = list(range(len(x)))
    places.sort(key=lambda at: round(x[at]), reverse=True)
    return places, sorted(range(len(x)), key=lambda at: -x[at])


PROGRAMS = [
    assigned_if_reached,
    assigned_in_a_test,
    assigned_as_a_value,
    never_assigned,
    ranked,
    lambda x: [y for v in x if v > 0 and (y := v * v) > 1],
    lambda x: x[0] > 0 and (y := x[1] * 2) > 0 and y < 1,
    lambda x: [v for v in x if v > 0],
    lambda x, limit=1: {int(v * 4): v for v in x if v > limit},
    lambda x: (lambda t: sum(v for v in x if v > t))(x[0]),
    lambda x: (len([last := v for v in x if v > 0]), last),
    with_defaults,
    late_binding,
    as_a_key,
    in_a_loop,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_a_native_loop(program):
    fast = nf.jit(program, backend="reference", strict=True)
    for sample in SAMPLES:
        agree(fast, program, sample)


def test_a_gradient_passes_through_it():
    got = nf.jit(differentiated, backend="reference")(SAMPLES[0])
    np.testing.assert_array_equal(got, 2 * np.maximum(SAMPLES[0], 0))


def test_one_that_is_returned_is_plain_python():
    def counter(limit):
        return lambda x, k=2: [v * k for v in x if v > limit]

    assert nf.jit(counter, backend="reference")(1)([1, 2, 3]) == [4, 6]
