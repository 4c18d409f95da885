"""A number keeps the type that it has on the path that ran."""

import collections
import math

import numpy as np
import pytest
from harness import BACKENDS, agree, check

import numfuse as nf

DTYPES = ["f8", "f4", "i8", "u1"]


def on_each_path(function, dtype, *others):
    """`function(x, n)`, compiled once, where a loop runs for none, some and all of `x`."""
    for backend in BACKENDS:
        fast = nf.jit(function, backend=backend, strict=True)
        for items in ([3, 0, 7, 200, 1], [0, 0, 0, 0, 0]):
            for count in (0, 1, 2, 5):
                agree(fast, function, np.array(items, dtype), np.array([count]), *others)


def running_values(x, n):
    total, least, scale, flag, last = 0, math.inf, 0.1, 0, -1
    for item in x[: n[0]]:
        total += max(0, item)
        least = min(least, item)
        scale = scale * 0.3 + item
        flag = item > 1
        if item:
            last = item
    return total, least, scale, ~flag, last * 2, isinstance(total, int), type(last) is int


def arithmetic(x, n):
    a = x[0] if n[0] > 1 else 0
    b = 1e-60 if n[0] % 2 else x[2]
    return a - 1, -a, a * b, a < b, b**2, abs(a), float(b), int(a), np.sqrt(a), x * b, round(b)


def division(x, n):
    total, count = 0, 0
    for item in x[: n[0]]:
        if item:
            total, count = total + item, count + 1
    return total / count


def conversions(x, n):
    a, b = (x[0], 0.5) if n[0] > 1 else (2, x[3])
    out = np.zeros((2, 2), np.float32)
    out[0] = a, b
    out[1, 0] = math.hypot(a, b)
    return out, np.array([a, b, a]), np.mean([a, a]), np.where(x > 1, x, a), np.clip(x, 0, b)


def containers(x, n):
    seen, table = [], collections.defaultdict(int)
    for at in range(n[0]):
        seen.append(x[at] if x[at] > 1 else 0.1)
        table[int(x[at]) % 2] += seen[-1]
    kept = [item for item in x[: n[0]]]
    return seen, table, np.array(seen), sum(seen), np.sum(kept), sum(kept), np.mean(kept)


def ordering(x, n):
    a = x[0] if n[0] > 1 else 2
    b = x[2] if n[0] % 2 else 0.5
    return sorted([a, x[4], a + 1]), max([a, b]), sum([a, b]), [a, b].index(b), f"{a!r} {b:.1f}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function", [running_values, arithmetic, division, conversions, containers, ordering]
)
def test_each_path_has_its_own_types(function, dtype):
    on_each_path(function, dtype)


def test_a_minimum_from_infinity_keeps_every_digit_and_indexes():
    def earliest(stamps, table):
        best = math.inf
        for stamp in stamps:
            best = min(best, stamp)
        return stamps - best, table[best % 3]

    check(earliest, np.array([89, 91, 1]) + 1_700_000_000_123_456_700, np.arange(3.0), exact=True)


def test_only_the_python_int_is_checked_for_overflow():
    def doubled(x):
        return (x[0] if x[1] else int(x[0])) * 2

    fast = check(doubled, np.array([2**62, 1]))
    with pytest.raises(OverflowError):
        fast(np.array([2**62, 0]))


def test_an_attribute_keeps_its_type():
    class Meter:
        peak = 0

    def note(meter, x):
        for item in x:
            if item > meter.peak:
                meter.peak = item

    check(note, Meter(), np.float32([-1, -2]))
    check(note, Meter(), np.float32([-1, 2]))


def loops_of(function, *args):
    return nf.jit(function, strict=True).lower(*args).as_text("loops")


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8"])
def test_a_tag_that_nothing_reads_costs_nothing(dtype):
    def rows(a, n):
        out = np.empty(len(a), a.dtype)
        for i in range(len(a)):
            total, peak = 0, 0
            for j in range(n[0]):
                total += max(0, a[i, j])
                peak = max(peak, a[i, j])
            out[i] = total + peak
        return out

    text = loops_of(rows, np.ones((100, 100), dtype), np.array([50]))
    assert "kernel" in text and "int8" not in text


def test_the_steady_state_of_a_loop_has_one_type():
    def least(x):
        best = math.inf
        for item in x:
            best = min(best, item)
        return best

    header, *body = loops_of(least, np.arange(100)).split("repeat")[-1].splitlines()
    assert not any(word in line for word in ("int8", "float64") for line in (header, *body))


def test_many_mixed_numbers_make_little_code():
    def moments(x):
        sums = [0] * 12
        for item in x:
            if item > 0:
                sums = [total + item**power for power, total in enumerate(sums)]
        return np.array(sums), sum(sums), max(sums), "%s " * 12 % tuple(sums)

    fast = check(moments, np.array([-1.0, 2.0]))
    agree(fast, moments, np.array([-1.0, -2.0]))
    assert len(fast.lower(np.ones(2)).as_text("loops").splitlines()) < 400


def hinge(x):
    total, peak = 0, -math.inf
    for item in x:
        if item > 0:
            total = total * 0.5 + item**2
        peak = max(peak, item)
    return np.array([total, 2 * total]).sum() + peak


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_transforms_take_the_promoted_type(dtype):
    rows = np.array([[1, -1, 2], [-3, -1, -2]], dtype)
    np.testing.assert_allclose(nf.vmap(hinge)(rows), [15.5, -1])
    slopes = nf.vmap(nf.grad(hinge))(rows)
    np.testing.assert_allclose(slopes, [[3, 0, 13], [0, 1, 0]])
    assert slopes.dtype == nf.vmap(lambda x: max(0, x))(rows[0]).dtype == dtype
