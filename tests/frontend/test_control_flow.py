"""Branches, loops and early exits on run-time values."""

import itertools
import math

import numpy as np
import pytest
from harness import BACKENDS, agree, check

import numfuse as nf

X = np.array([0.5, -1.25, 2.0, 0.0, 3.5, -0.75])
SAMPLES = [X, -X, np.abs(X) + 1, np.zeros(6), X[::-1].copy()]


def elif_chain(x):
    if x[0] > 1:
        y = x * 2
    elif x[1] > 0:
        y = x - 1
    elif x[2] == 0:
        y = x
    else:
        y = -x
    return y + 1


def expressions(x):
    a = x[0] if x[0] > x[1] else x[1]
    b = 0 < x[2] < x[4] <= 4
    c = x[3] or x[0]
    return a, bool(b), c, not x[0], bool((x[0] > 0 and x[1] < 0) or not x[2])


def short_circuit_guards_an_index(x):
    i = 0
    while i < len(x) and x[i] != 0:
        i += 1
    return i


def break_continue_else(x):
    total = np.float64(0)
    for value in x:
        if value < 0:
            continue
        if value > 3:
            break
        total += value
    else:
        total = -total
    return total


def while_else(x):
    i = 0
    while i < 4:
        if x[i] == 0:
            break
        i += 1
    else:
        return "ran out"
    return i


def return_from_nested_loops(x):
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            if x[i] + x[j] < -1.5:
                return i, j
    return None


def break_in_inner_else(x):
    count = 0
    for i in range(6):
        for j in range(i):
            if x[j] > x[i]:
                break
        else:
            count += 1
            continue
        count += 10
        if count > 25:
            break
    return count, i


def iterators(x):
    total = np.float64(0)
    for i, (a, b) in enumerate(zip(x, reversed(x[1:]), strict=False), start=2):
        total += i * a - b
    for i in reversed(range(1, 6, 2)):
        total = total * 0.5 + x[i]
    for i, j in itertools.product(range(3), range(2)):
        total += x[i] * j
    for a, b in itertools.pairwise(x):
        total += a * b
    return total


def none_until_set(x):
    best = None
    for i in range(len(x)):
        if x[i] > 0 and (best is None or x[i] > best):
            best = x[i]
    return best


def scalar_becomes_array(x):
    total = 0
    for i in range(5):
        total = total + x * i
    return total


def maybe_unbound(x):
    if x[0] > 0:
        y = x + 1
    return y.sum()


def strings_chosen_at_run_time(x):
    status = "flat"
    if x.sum() > 0:
        status = "up"
    elif x.sum() < 0:
        status = "down"
    return status, status == "up", status.upper()


def exact_return_types(x):
    if x[0] > 1:
        return -1
    if x[0] > 0:
        return 2.5
    return {"x": x * 2} if x[0] < 0 else [x[1]]


def _clamp(value, low, high):
    if value < low:
        return low
    return high if value > high else value


def helpers_closures_lambdas(x):
    count = 0

    def note(value):
        nonlocal count
        if value > 0:
            count += 1

    square = lambda v: v * v if v > 0 else v  # noqa: E731
    for i in range(len(x)):
        note(x[i])
        x[i] = square(_clamp(x[i], -1.0, 2.0))
    return count


def raises(x):
    assert x[0] >= 0, "negative"
    if x[1] > 2:
        raise KeyError(f"too large: {x[1]:.2f}")
    return x[0]


def scalar_functions(x):
    total, bits = 0.0, 1
    for i in range(len(x)):
        v = float(x[i])
        total += min(v, 1.0) + max(v, -1.0, 0.25) + abs(v) + round(v) + math.floor(v) + int(v)
        bits = ((bits << 3) ^ i) & 0xFFFF
    return total, bits


def mandelbrot(x):
    c, z = complex(float(x[0]) / 4, float(x[1]) / 4), 0j
    for n in range(50):
        z = z * z + c
        if abs(z) > 2:
            return n
    return -1


def shrinking_and_growing(x):
    kept = x[:0]
    while len(x) > 1:
        kept = np.concatenate([kept, x[:1] * len(x)])
        x = x[x > x.min()]
    return kept, x


def masks(x):
    x[x < 0] = x[x < 0] ** 2
    return x[x > 1].sum(), np.nonzero(x)[0], x[x > 100]


def walrus_and_do_while(x):
    i = 0
    while (value := x[i]) > 0 and i < 5:
        i += 1
    while True:
        y = x * value
        value = value / 2
        if abs(value) < 0.1:
            break
    return i, y


def insertion_sort(x):
    for i in range(1, len(x)):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j], x[j - 1]
            j -= 1


def tables(x):
    weights, moves = [1.0, 2.0, 4.0], [(0, 1), (1, 0)]
    total = np.float64(0)
    for i in range(100):
        total += weights[i % 3] * x[i % 6]
    a, b = moves[int(x[0] > 0)]
    return total, a, b, {0: "no", 1: "yes"}[int(x[1] > 0)], int(x[2]) in (1, 2)


def unrolled_for_a_list(x):
    layers, seen = [x, x * 2, x[:3]], []
    for i in range(3):
        seen.append(layers[i].sum())
    return seen


def break_in_an_unrolled_loop(x):
    total = np.float64(0)
    for part in (x[:2], x[1:], x):
        if part.sum() > 4:
            break
        total += part.sum()
    return total


def comprehensions_and_generators(x):
    def halves(n):
        for k in range(n):
            yield x / 2**k

    squares = [v * v for v in x]
    return sum(squares), max(squares), list(halves(2)), any(v > 3 for v in x), sum(x), min(x)


def static_try(x):
    try:
        y = {"a": 1}["b"]
    except KeyError:
        y = x * 2
    finally:
        z = x + 1
    with np.errstate(divide="ignore"):
        return y, z


def matching(x, mode="double"):
    match mode:
        case "double" if x.ndim == 1:
            if x[0] > 0:
                return x * 2
        case _:
            x = -x
    return x + 1


def explicit_forms(x):
    y = nf.cond(x[0] > 0, np.sin, lambda v: v * 2, x)
    n = nf.while_loop(lambda s: s[1].max() < 50, lambda s: (s[0] + 1, s[1] * 2 + 1), (0, abs(x)))
    z = nf.fori_loop(0, 5, lambda i, v: v + i * x, x)
    carry, ys = nf.scan(lambda c, v: (c + v, {"c": c * v}), np.float64(1), x, reverse=True)
    return y, n, z, carry, ys


PROGRAMS = [
    elif_chain, expressions, short_circuit_guards_an_index, break_continue_else, while_else,
    return_from_nested_loops, break_in_inner_else, iterators, none_until_set, scalar_becomes_array,
    maybe_unbound, strings_chosen_at_run_time, exact_return_types, helpers_closures_lambdas, raises,
    scalar_functions, mandelbrot, shrinking_and_growing, masks, walrus_and_do_while, insertion_sort,
    tables, unrolled_for_a_list, break_in_an_unrolled_loop, comprehensions_and_generators,
    static_try, matching, explicit_forms,
]  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_compile_serves_every_path(program, backend):
    fast = nf.jit(program, backend=backend, strict=True)
    for x in SAMPLES:
        agree(fast, program, x)
    assert fast.cache_info().compiles == 1


def test_a_loop_is_the_same_graph_at_any_length():
    def make(steps):
        def f(x):
            for i in range(steps):
                x[i % 6] += 1
            return x

        return nf.jit(f).lower(X).as_text("graph")

    assert len(make(100).splitlines()) == len(make(10_000_000).splitlines())


@pytest.mark.parametrize("bounds", [(0, 5, 1), (5, 0, -2), (3, 3, 1), (4, 0, 1), (1, 5, 0)])
def test_range_with_run_time_bounds(bounds):
    def f(x, start, stop, step):
        total = np.float64(0)
        for i in range(start, stop, step):
            total = total * 2 + x[i]
        return total

    check(f, X, *bounds)


def test_recursion_ends_on_a_python_argument():
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    check(power, X, 12)


def test_triangular_and_sparse_slices():
    def f(a, values, pointers):
        out = np.zeros(len(a))
        for i in range(len(a)):
            out[i] = a[i, :i] @ out[:i] + values[pointers[i] : pointers[i + 1]].sum()
        return out

    check(f, np.arange(16.0).reshape(4, 4), X, np.array([0, 2, 2, 5, 6]))


def test_a_run_time_error_keeps_its_message_and_line():
    with pytest.raises(KeyError, match=r"too large: 2\.25") as caught:
        nf.jit(raises, strict=True)(np.abs(X) + 1)
    assert "raise KeyError" in str(caught.traceback[-1].statement)


def test_python_ints_do_not_wrap():
    def f(n):
        for _ in range(70):
            n *= 2
        return n

    with pytest.raises(OverflowError):
        nf.jit(f, strict=True)(1)
